"""Groups the members of a WebDataset shard into rows, and builds the shard's index.

The payload of the index is an Arrow table with a row per sample: its key, and for each field either the offset and
size of the member or, for small fields such as labels, its content, so that reading those needs no access to the shard.
"""

import os
import zlib
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from feedframe.dataframe.formats.range_reader import open_buffered_ranges
from feedframe.dataframe.formats.shard_index import INDEX_SUFFIX, InvalidIndexError, decode_index, encode_index
from feedframe.dataframe.formats.shard_metadata import TAR_METADATA_MEMBER
from feedframe.dataframe.formats.tar_fields import DECODERS, get_extension
from feedframe.dataframe.formats.tar_scanner import ReadRange, iterate_members
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, StrPath
from feedframe.ops.io.object_requests import ObjectInfo, ObjectNotFoundError, StorageError
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_http_url, is_url

KEY_FIELD = "__key__"
MAX_FIELD_COUNT = 256
MAX_METADATA_BYTES = 16 * MIB

_BLOCK_BYTES = 2 * MIB
_MAX_INLINE_FRACTION = 0.02
_MIN_INLINE_BYTES = 64 << 10
_MAX_INLINE_BYTES = 64 * MIB
_SAMPLE_BYTES = 64 << 10
_MAX_INDEX_BYTES = 2048 * MIB
_METADATA_PATH = TAR_METADATA_MEMBER.encode()


class TarSummary(msgspec.Struct):
    shard_size: int
    sample_checksum: int
    """The CRC-32 of the start and the end of the shard. Unlike a modification time, it is the same in a copy."""
    field_counts: dict[str, int]
    """The number of rows that have each field."""
    inline_fields: list[str]
    block_rows: bytes
    """The first row of each block and then the row count, as little-endian int64."""
    block_offsets: bytes
    """The offset of each block and then the end of the last one."""
    payload_size: int
    metadata: bytes | None


@dataclass(slots=True)
class _FieldBuilder:
    inline_capacity: int
    """The number of bytes that `contents` can still take, or a negative number if the field is not stored inline."""
    last_row: int = -1
    members: array[int] = field(default_factory=lambda: array("q"))
    """The row, offset and size of each member."""
    contents: list[bytes] = field(default_factory=list)

    def build_column(self, name: str, row_count: int) -> pa.Array:
        members = np.array(self.members, np.int64).reshape(-1, 3)
        if self.inline_capacity < 0:
            locations = np.full((row_count, 2), -1, np.int64)
            locations[members[:, 0]] = members[:, 1:]
            return pa.FixedSizeListArray.from_arrays(locations.ravel(), 2)
        values = pa.array(self.contents, pa.binary())
        if get_extension(name) == "cls":
            with suppress(ValueError, OverflowError):  # An invalid label is reported when its row is read.
                values = pa.array(list(map(int, self.contents)), pa.int64())
        indices = np.full(row_count, -1)
        indices[members[:, 0]] = np.arange(len(members))
        return values.take(pa.array(indices, mask=indices < 0))


class _IndexBuilder:
    def __init__(self, info: ObjectInfo, read: ReadRange) -> None:
        self._name, self._size = info.name, info.size
        self.keys: list[bytes] = []
        self.row_offsets = array("q")
        """The offset of the first member of each row, and then the end of the last member."""
        self.fields: dict[str, _FieldBuilder] = {}
        self.metadata: bytes | None = None
        self._fields_by_suffix: dict[bytes, _FieldBuilder] = {}
        self._add_members(read)

    def _add_members(self, read: ReadRange) -> None:
        keys, fields_by_suffix, current_key, row, end = self.keys, self._fields_by_suffix, None, -1, 0
        for path, offset, size in iterate_members(self._name, self._size, read):
            name_start = path.rfind(b"/") + 1
            dot = path.find(b".", name_start)
            if dot <= name_start or path.endswith(b"Thumbs.db") or _is_in_metadata_directory(path):
                if path == _METADATA_PATH:
                    self._set_metadata(read, offset, size)
                continue
            if (key := path[:dot]) != current_key:
                current_key, row = key, row + 1
                keys.append(key)
                self.row_offsets.append(offset)
            builder = fields_by_suffix.get(suffix := path[dot + 1 :]) or self._add_field(suffix)
            if builder.last_row == row:
                raise InputError(f"{self._name}: the member {self._decode_name(path)!r} occurs twice in one sample")
            builder.last_row, end = row, offset + size
            builder.members.extend((row, offset, size))
            if builder.inline_capacity >= 0:
                builder.inline_capacity -= size
                if builder.inline_capacity >= 0:
                    builder.contents.append(read(offset, size))
        self.row_offsets.append(end)

    def _add_field(self, suffix: bytes) -> _FieldBuilder:
        name = self._decode_name(suffix).lower()
        if name not in self.fields:
            if len(self.fields) == MAX_FIELD_COUNT or name == KEY_FIELD:
                raise InputError(
                    f"{self._name}: the field {name!r} is reserved or exceeds the limit of {MAX_FIELD_COUNT} fields. "
                    "A field is the text after the first dot of a file name, so remove the dots from the keys"
                )
            capacity = min(max(_MIN_INLINE_BYTES, int(_MAX_INLINE_FRACTION * self._size)), _MAX_INLINE_BYTES)
            self.fields[name] = _FieldBuilder(capacity if get_extension(name) in DECODERS else -1)
        return self._fields_by_suffix.setdefault(suffix, self.fields[name])

    def _set_metadata(self, read: ReadRange, offset: int, size: int) -> None:
        if size > MAX_METADATA_BYTES:
            limit = f"the limit of {MAX_METADATA_BYTES // MIB} MiB"
            raise InputError(f"{self._name}: the member {TAR_METADATA_MEMBER} exceeds {limit}")
        self.metadata = read(offset, size)

    def _decode_name(self, name: bytes) -> str:
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise InputError(f"{self._name}: the member name {name!r} is not UTF-8") from None

    def build_table(self) -> pa.Table:
        row_count = len(self.keys)
        has_missing_members = any(len(builder.members) < 3 * row_count for builder in self.fields.values())
        if has_missing_members and len(set(self.keys)) < row_count:
            self._reject_scattered_samples()
        keys = pa.array(list(map(self._decode_name, self.keys)), pa.large_string())
        columns = {name: builder.build_column(name, row_count) for name, builder in self.fields.items()}
        return pa.table({KEY_FIELD: keys} | columns)

    def _reject_scattered_samples(self) -> None:
        """A key may repeat in complete samples, but not in rows that have no field in common."""
        max_counts = Counter[bytes]()
        for builder in self.fields.values():
            max_counts |= Counter(self.keys[row] for row in builder.members[::3])
        if scattered_keys := Counter(self.keys) - max_counts:
            raise InputError(
                f"{self._name}: the members of the sample {self._decode_name(next(iter(scattered_keys)))!r} are not "
                "adjacent; create the shard with `tar --sort=name`"
            )


def _is_in_metadata_directory(path: bytes) -> bool:
    """WebDataset reserves the top-level directories named like `__meta__`."""
    return path[:2] == b"__" and path.partition(b"/")[0].endswith(b"__")


def build_index(storage: Storage, info: ObjectInfo) -> bytes:
    """Scan the shard `info`, and return the content of its index file."""
    with open_buffered_ranges(storage, info) as ranges:
        builder = _IndexBuilder(info, ranges.read)
    table, stream = builder.build_table(), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    payload = stream.getvalue().to_pybytes()
    row_offsets = np.array(builder.row_offsets, "<i8")
    first_rows = np.flatnonzero(np.diff(row_offsets[:-1] // _BLOCK_BYTES, prepend=-1))
    block_rows = np.append(first_rows, len(table)).astype("<i8")
    summary = TarSummary(
        shard_size=info.size,
        sample_checksum=_compute_sample_checksum(storage, info),
        field_counts={name: len(field.members) // 3 for name, field in builder.fields.items()},
        inline_fields=[name for name, field in builder.fields.items() if field.inline_capacity >= 0],
        block_rows=block_rows.tobytes(),
        block_offsets=row_offsets[block_rows].tobytes(),
        payload_size=len(payload),
        metadata=builder.metadata,
    )
    return encode_index(summary, payload)


def build_index_file(path: StrPath) -> bytes:
    """Return the index of the local shard `path`, to be stored beside it under its name plus `INDEX_SUFFIX`."""
    storage = Storage()
    return build_index(storage, storage.get_info(path))


def _compute_sample_checksum(storage: Storage, info: ObjectInfo) -> int:
    tail_start = max(_SAMPLE_BYTES, info.size - _SAMPLE_BYTES)
    return zlib.crc32(storage.read_range(info, 0, _SAMPLE_BYTES) + storage.read_range(info, tail_start, info.size))


def load_or_build_index(storage: Storage, info: ObjectInfo) -> bytes:
    """Return the index that lies beside the shard `info`, or else scan the shard."""
    if is_http_url(info.location) and "?" in info.location:  # A signed URL grants access to only one object.
        return build_index(storage, info)
    try:
        index_info, content = storage.read_object(info.location + INDEX_SUFFIX, _MAX_INDEX_BYTES)
    except ObjectNotFoundError, StorageError:  # Without the permission to list, a missing object is "denied".
        return build_index(storage, info)
    try:
        summary, _ = decode_index(content, TarSummary)
        if summary.shard_size != info.size:
            raise InvalidIndexError(f"the shard has {info.size:,} bytes, but had {summary.shard_size:,} when indexed")
        if summary.sample_checksum != _compute_sample_checksum(storage, info) or (
            _is_modified_later(info, index_info) and build_index(storage, info) != content
        ):
            raise InvalidIndexError("the shard was changed after it was indexed")
    except InvalidIndexError as error:
        raise InputError(
            f"{index_info.name}: stale or invalid index: {error}. If the shard is intact, delete the index or pass "
            "write_index=True to rebuild it"
        ) from None
    return content


def _is_modified_later(shard: ObjectInfo, index: ObjectInfo) -> bool:
    """Whether a local shard is newer than its index, after an edit or because the index was copied first."""
    return not is_url(shard.location) and os.path.getmtime(shard.location) > os.path.getmtime(index.location)  # noqa: PTH204


def write_index_beside_shard(storage: Storage, info: ObjectInfo) -> bytes:
    content = build_index(storage, info)
    with storage.write_atomically(info.location + INDEX_SUFFIX) as file:
        file.write(content)
    return content
