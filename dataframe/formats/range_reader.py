"""Reads byte ranges of one version of a local file or a remote object."""

import io
import os
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from functools import cache

from feedframe.ops.io.files import MIB
from feedframe.ops.io.object_requests import ObjectInfo, StorageError, create_changed_error
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_url
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.thread_pool import ThreadPool, get_default_thread_count

_CORES_PER_DECODING_THREAD = 4
_LOCAL_BUFFER_BYTES = 16 << 10
_REMOTE_BUFFER_BYTES = 4 * MIB
_MAX_REQUEST_BYTES = 24 * MIB
"""A single connection to a bucket is slow, so a larger range is fetched with concurrent requests."""


class LocalFile:
    """Raises `ObjectChangedError` on leaving a `with` block if the file is not the version in `info`."""

    def __init__(self, info: ObjectInfo) -> None:
        self._info = info
        try:
            self._file = io.FileIO(info.location)
        except FileNotFoundError:
            raise create_changed_error(info.name) from None
        except OSError as error:
            raise StorageError(f"{info.name}: {error.strerror}") from None

    def __enter__(self) -> LocalFile:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file as file:
            status = os.fstat(file.fileno())
        if status.st_size != self._info.size or str(status.st_mtime_ns) != self._info.version:
            raise create_changed_error(self._info.name)

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


class BufferedRanges:
    """Serves small reads at increasing offsets from a buffer, and does not fetch the bytes that they skip."""

    def __init__(self, storage: Storage, info: ObjectInfo, file: LocalFile | None) -> None:
        self._storage, self._info, self._file = storage, info, file
        self._start = 0
        self._content: bytes | memoryview = b""

    def read(self, offset: int, size: int) -> bytes:
        start = offset - self._start
        if start < 0 or start + size > len(self._content):
            if offset >= self._info.size:
                return b""
            if self._file:
                self._content = self._file.read(offset, max(size, _LOCAL_BUFFER_BYTES))
            else:
                self._content = fetch_range(self._storage, self._info, offset, offset + max(size, _REMOTE_BUFFER_BYTES))
            self._start, start = offset, 0
        return bytes(self._content[start : start + size])


@contextmanager
def open_buffered_ranges(storage: Storage, info: ObjectInfo) -> Iterator[BufferedRanges]:
    if is_url(info.location):
        yield BufferedRanges(storage, info, None)
    else:
        with LocalFile(info) as file:
            yield BufferedRanges(storage, info, file)


def fetch_parts(storage: Storage, info: ObjectInfo, start: int, stop: int) -> list[Buffer]:
    """Return consecutive parts of a range. Not copying them keeps the allocator's memory per I/O thread small."""
    if stop - start <= _MAX_REQUEST_BYTES or not is_url(info.location):
        return [storage.read_buffer(info, start, stop)]

    def fetch_part(offset: int) -> Buffer:
        return storage.read_buffer(info, offset, min(offset + _MAX_REQUEST_BYTES, stop))

    return storage.thread_pool.map(fetch_part, range(start, min(stop, info.size), _MAX_REQUEST_BYTES))


def join_parts(parts: list[Buffer]) -> memoryview:
    return memoryview(parts[0] if len(parts) == 1 else b"".join(parts))


def fetch_range(storage: Storage, info: ObjectInfo, start: int, stop: int) -> memoryview:
    return join_parts(fetch_parts(storage, info, start, stop))


def call_on_decoding_thread[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """Allocators keep a heap for each thread, so the many I/O threads must not allocate the memory of blocks."""
    return _get_decoding_pool(os.getpid()).submit(function, item).result()


@cache
def _get_decoding_pool(process_id: int) -> ThreadPool:
    return ThreadPool(ceil_divide(get_default_thread_count(), _CORES_PER_DECODING_THREAD))
