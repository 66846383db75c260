"""Builds the index of a Parquet file: a summary of its row groups, with its footer as the payload."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedframe.dataframe.formats.shard_index import encode_index
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB
from feedframe.ops.io.object_requests import ObjectInfo, StorageError
from feedframe.ops.io.storage import Storage

MAX_FOOTER_BYTES = 256 * MIB

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
_SPECULATIVE_READ_BYTES = 64 << 10
_MIN_VALUE_BYTES = 8
"""Dictionary and run-length encoding make the stored size of a column smaller than its size in memory."""


class ParquetSummary(msgspec.Struct):
    schema: bytes
    group_row_counts: bytes
    """Little-endian int64, like `group_byte_counts`."""
    group_byte_counts: bytes
    column_byte_counts: dict[str, int]
    nullable_columns: list[str]
    """The columns that may have a null. For an image, which is a struct, only its `bytes` count."""
    payload_size: int


@contextmanager
def translate_arrow_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except StorageError, InputError, MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{subject} ({str(error).strip()})") from None


def build_index(storage: Storage, info: ObjectInfo) -> bytes:
    footer = _read_footer(storage, info)
    with translate_arrow_errors(f"{info.name}: not a Parquet file, or a corrupt one"):
        file = pq.ParquetFile(pa.BufferReader(footer))
        metadata, leaf_paths, schema = file.metadata, file.reader.column_paths, file.schema_arrow
        _validate_column_metadata(metadata, info.size)
        physical_types = [metadata.schema.column(index).physical_type for index in range(len(leaf_paths))]
        row_counts, byte_counts = np.zeros((2, metadata.num_row_groups), "<i8")
        column_byte_counts, nullable_columns = Counter[str](), set()
        for group_index in range(metadata.num_row_groups):
            group = metadata.row_group(group_index)
            row_counts[group_index] = group.num_rows
            for leaf_index, path in enumerate(leaf_paths):
                leaf = group.column(leaf_index)
                if leaf.physical_type != physical_types[leaf_index]:  # Its `statistics` would abort the process.
                    raise InputError(f"{info.name}: the Parquet footer is corrupt: column {path[0]!r} has two types")
                byte_count = max(leaf.total_uncompressed_size, _MIN_VALUE_BYTES * leaf.num_values)
                byte_counts[group_index] += byte_count
                column_byte_counts[path[0]] += byte_count
                if path[1:] in ([], ["bytes"]) and (leaf.statistics is None or leaf.statistics.null_count != 0):
                    nullable_columns.add(path[0])
    if row_counts.min(initial=0) < 0 or row_counts.sum() != metadata.num_rows:
        raise InputError(f"{info.name}: the Parquet footer is corrupt: its row counts are inconsistent")
    summary = ParquetSummary(
        schema=schema.serialize().to_pybytes(),
        group_row_counts=row_counts.tobytes(),
        group_byte_counts=byte_counts.tobytes(),
        column_byte_counts=column_byte_counts,
        nullable_columns=sorted(nullable_columns),
        payload_size=len(footer),
    )
    return encode_index(summary, footer)


class _DataRequestedError(Exception):
    pass


class _EmptyFile(io.RawIOBase):
    """A file of `size` bytes that raises `_DataRequestedError` when it is read."""

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        raise _DataRequestedError


def _validate_column_metadata(metadata: pq.FileMetaData, file_size: int) -> None:
    """`RowGroupMetaData.column` aborts the process on invalid metadata. A reader raises before it requests data."""
    with suppress(_DataRequestedError):
        file = pq.ParquetFile(_EmptyFile(file_size), metadata=metadata, pre_buffer=True)
        file.reader.read_all(use_threads=False)


def _read_footer(storage: Storage, info: ObjectInfo) -> bytes:
    """Return a Parquet file that has the footer of `info` and no data."""
    tail = storage.read_range(info, max(0, info.size - _SPECULATIVE_READ_BYTES), info.size)
    if not tail.endswith(_MAGIC):
        if storage.read_range(info, 0, len(_MAGIC)) == _MAGIC:
            raise InputError(f"{info.name}: the Parquet file is truncated: its {info.size:,} bytes have no footer")
        raise InputError(f"{info.name}: not a Parquet file, or an encrypted one")
    footer_size = int.from_bytes(tail[-_TRAILER_BYTES : -len(_MAGIC)], "little") + _TRAILER_BYTES
    if footer_size > min(info.size, MAX_FOOTER_BYTES):
        raise InputError(
            f"{info.name}: the Parquet footer of {footer_size:,} bytes exceeds the size of the file or the limit of "
            f"{MAX_FOOTER_BYTES // MIB} MiB"
        )
    return _MAGIC + storage.read_range(info, info.size - footer_size, info.size - len(tail)) + tail[-footer_size:]
