"""Stores an index for each shard (a tar or Parquet file) in the cache directory, so that a shard is scanned once.

An index file has a header, a summary and a payload. Opening a dataset reads only the summaries. A payload is
memory-mapped when its shard's rows are read.
"""

import hashlib
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock
from tqdm import tqdm

from feedframe.ops.io.files import get_cache_directory, write_atomically
from feedframe.ops.io.object_requests import ObjectInfo
from feedframe.ops.io.urls import is_url
from feedframe.ops.log import logger

INDEX_VERSION = 1
INDEX_SUFFIX = ".ffindex"

_MAGIC = b"feedframe index\n"
_HEADER = struct.Struct("<16s2I3Q")
_ALIGNMENT = 8
_MAX_VERIFIED_BYTES = 4 << 20
"""A larger index is synced when it is written instead, so that the first batch need not read all of it."""
_PROGRESS_DELAY_SECONDS = 0.5


class InvalidIndexError(Exception):
    pass


class _Header(NamedTuple):
    magic: bytes
    version: int
    checksum: int
    """The CRC-32 of everything after the header."""
    summary_end: int
    payload_start: int
    file_size: int


def encode_index(summary: msgspec.Struct, payload: bytes) -> bytes:
    encoded_summary = msgspec.msgpack.encode(summary)
    padding = bytes(-len(encoded_summary) % _ALIGNMENT)
    body, summary_end = b"".join([encoded_summary, padding, payload]), _HEADER.size + len(encoded_summary)
    sizes = summary_end, summary_end + len(padding), _HEADER.size + len(body)
    return _HEADER.pack(_MAGIC, INDEX_VERSION, zlib.crc32(body), *sizes) + body


def _parse_header(content: bytes | memoryview, file_size: int) -> _Header:
    if len(content) < _HEADER.size or (header := _Header(*_HEADER.unpack_from(content))).magic != _MAGIC:
        raise InvalidIndexError("it is not a Feedframe index")
    if header.version != INDEX_VERSION:
        raise InvalidIndexError(f"it has version {header.version}, but only {INDEX_VERSION} is supported")
    if not _HEADER.size <= header.summary_end <= header.payload_start <= header.file_size == file_size:
        raise InvalidIndexError("it is truncated")
    return header


def _decode_summary[Summary](content: bytes | memoryview, summary_type: type[Summary]) -> Summary:
    try:
        return msgspec.msgpack.decode(content, type=summary_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidIndexError(f"it is corrupt ({error})") from None


def decode_index[Summary](content: bytes | mmap.mmap, summary_type: type[Summary]) -> tuple[Summary, memoryview]:
    """Verify the checksum of `content`, and return its summary and a view of its payload."""
    header = _parse_header(view := memoryview(content), len(content))
    if zlib.crc32(view[_HEADER.size :]) != header.checksum:
        raise InvalidIndexError("its checksum does not match")
    return _decode_summary(view[_HEADER.size : header.summary_end], summary_type), view[header.payload_start :]


@dataclass(eq=False)
class ShardIndex[Summary]:
    info: ObjectInfo
    summary_type: type[Summary]
    build: Callable[[ObjectInfo], bytes]
    """Returns the content of the index file of a shard."""
    directory: Path | None
    """None if the index is held in memory."""
    _content: bytes | None = None
    _is_verified: bool = False

    @cached_property
    def digest(self) -> bytes:
        """Identifies this version of the shard."""
        identity = self.summary_type.__name__, self.info.name, self.info.size, self.info.version
        return hashlib.blake2b(repr(identity).encode(), digest_size=16).digest()

    @property
    def path(self) -> str:
        return f"{self.directory}{os.sep}v{INDEX_VERSION}-{self.digest.hex()}{INDEX_SUFFIX}"

    def read_stored_summary(self) -> Summary | None:
        with suppress(OSError, InvalidIndexError):
            if self.directory is not None:
                with open(self.path, "rb") as file:  # noqa: PTH123
                    header = _parse_header(file.read(_HEADER.size), os.fstat(file.fileno()).st_size)
                    return _decode_summary(file.read(header.summary_end - _HEADER.size), self.summary_type)
        return None

    def create_file(self, *, overwrite: bool = False) -> Summary:
        """Build and store the index. The processes of a machine take a lock, so that only one scans the shard."""
        with ExitStack() as stack:
            if self.directory is not None:
                with suppress(OSError, NotImplementedError):  # A read-only file system, or one without locks.
                    stack.enter_context(FileLock(f"{self.path}.lock"))
            if not overwrite and (summary := self.read_stored_summary()) is not None:
                return summary
            self._content = content = self.build(self.info)
            if self.directory is not None:
                with suppress(OSError):
                    with write_atomically(self.path, sync=len(content) > _MAX_VERIFIED_BYTES) as file:
                        file.write(content)
                    self._content = None
            return decode_index(content, self.summary_type)[0]

    @property
    def is_stored(self) -> bool:
        return self._content is None

    def load_payload(self) -> memoryview:
        """Return the payload. An index that was deleted or is corrupt is built again."""
        try:
            return self._map_payload()
        except OSError, ValueError, InvalidIndexError:
            self.create_file(overwrite=True)
            return self._map_payload()

    def _map_payload(self) -> memoryview:
        content: bytes | mmap.mmap | None = self._content
        if content is None:
            with open(self.path, "rb") as file:  # noqa: PTH123
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        if not self._is_verified and len(content) <= _MAX_VERIFIED_BYTES:
            decode_index(content, self.summary_type)
            self._is_verified = True
        return (view := memoryview(content))[_parse_header(view, len(view)).payload_start :]


def open_indexes[Summary](
    objects: Sequence[ObjectInfo],
    summary_type: type[Summary],
    build: Callable[[ObjectInfo], bytes],
    map_in_parallel: Callable[..., list[Summary]],
    *,
    is_persistent: bool = True,
    overwrite: bool = False,
) -> tuple[list[ShardIndex[Summary]], list[Summary]]:
    """Return the index and the summary of each of `objects`, calling `build` for those that have no stored index."""
    directory = (get_cache_directory() / "indexes").absolute()
    indexes = [
        # Without a version, a stored index could belong to other content.
        ShardIndex(_make_absolute(info), summary_type, build, directory if is_persistent and info.version else None)
        for info in objects
    ]
    summaries = {index: None if overwrite else index.read_stored_summary() for index in indexes}
    if missing := [index for index, summary in summaries.items() if summary is None]:
        options = {"desc": "Indexing", "unit": "shard", "leave": False, "delay": _PROGRESS_DELAY_SECONDS}
        with tqdm(total=len(missing), disable=None, **options) as progress:  # type: ignore[call-overload]

            def create_file(index: ShardIndex[Summary]) -> Summary:
                summary = index.create_file(overwrite=overwrite)
                progress.update()
                return summary

            summaries.update(zip(missing, map_in_parallel(create_file, missing), strict=True))
        if any(index.directory and not index.is_stored for index in missing):
            logger.warning("Cannot write to %s, so shard indexes are held in memory; set FEEDFRAME_CACHE", directory)
    return indexes, [summary for summary in summaries.values() if summary is not None]


def _make_absolute(info: ObjectInfo) -> ObjectInfo:
    """Rows are read later, when the working directory may differ."""
    is_absolute = is_url(info.location) or os.path.isabs(info.location)  # noqa: PTH117
    return info if is_absolute else replace(info, location=str(Path(info.location).absolute()))
