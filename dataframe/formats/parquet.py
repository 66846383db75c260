"""Reads one column of one row group from a Parquet file, fetching only its bytes."""

import io
import mmap
import tempfile
from collections.abc import Buffer, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedframe.dataframe.formats.hugging_face import is_encoded_file
from feedframe.dataframe.formats.parquet_index import translate_arrow_errors
from feedframe.dataframe.formats.range_reader import call_on_decoding_thread, fetch_parts, fetch_range, join_parts
from feedframe.dataframe.values.arrow_conversion import take_objects
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, get_cache_directory
from feedframe.ops.io.object_requests import ObjectInfo, StorageError
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_url

MAX_IN_MEMORY_BYTES = 256 * MIB
"""A larger column of a row group is decoded into a memory-mapped temporary file."""
_BATCH_BYTES = 32 * MIB
_MIN_CONVERTED_ROW_BYTES = 16 << 10
"""Converting a window of smaller rows would delay the first batch."""


class _RangeFile(io.RawIOBase):
    """A file whose reads are ranged requests, unless they lie within `content`, which is the range at `start`."""

    def __init__(self, storage: Storage, info: ObjectInfo, start: int = 0, content: Buffer = b"") -> None:
        self._storage, self._info, self._start, self._content = storage, info, start, memoryview(content)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size)[whence]
        return self._position

    def read_buffer(self, size: int) -> memoryview:
        """Arrow prefers this method to `read`, and does not copy its result."""
        position, start = self._position, self._position - self._start
        self._position = min(position + size, self._info.size)
        if 0 <= start <= len(self._content) - size:
            return self._content[start : start + size]
        return fetch_range(self._storage, self._info, position, position + size)

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._info.size if size < 0 else size))


class ParquetFooter:
    def __init__(self, content: memoryview) -> None:
        file = pq.ParquetFile(pa.BufferReader(pa.py_buffer(content)))
        self.metadata: pq.FileMetaData = file.metadata
        self.leaf_indices: dict[str, list[int]] = {}
        """The indices of the physical columns of each column. A nested column has several."""
        for index, path in enumerate(file.reader.column_paths):
            self.leaf_indices.setdefault(path[0], []).append(index)


def read_column_chunk(
    storage: Storage, info: ObjectInfo, footer: ParquetFooter, group_index: int, field: pa.Field
) -> pa.ChunkedArray | list[Any]:
    """Return the column `field` of a row group, converted to the type of `field`. Large files are a list of bytes."""
    subject = f"{info.name}: column {field.name!r} of row group {group_index} is corrupt"
    schema, leaf_indices = pa.schema([field]), footer.leaf_indices[field.name]

    def open_reader(source: _RangeFile, buffer_size: int = 0) -> Any:
        options = {"pre_buffer": False, "buffer_size": buffer_size, "page_checksum_verification": True}
        return pq.ParquetFile(source, metadata=footer.metadata, **options).reader

    def get_column(table: pa.Table) -> pa.ChunkedArray:
        table.validate(full=True)  # Arrow does not check that the strings of a Parquet file are UTF-8.
        if len(table) != group.num_rows:
            raise InputError(f"{subject} (it has {len(table)} rows, but the footer declares {group.num_rows})")
        return table.column(0)

    def decode_parts(parts: list[Buffer]) -> pa.ChunkedArray | list[Any]:
        reader = open_reader(_RangeFile(storage, info, start, join_parts(parts)))
        column = get_column(reader.read_row_group(group_index, leaf_indices, use_threads=False).cast(schema))
        # Rows then share their memory with the block, and Arrow's allocator reuses one buffer.
        is_converted = is_encoded_file(field.type) and decoded_bytes >= _MIN_CONVERTED_ROW_BYTES * len(column)
        return take_objects(column, np.arange(len(column))) if is_converted else column

    with translate_arrow_errors(subject):
        group = footer.metadata.row_group(group_index)
        leaves = list(map(group.column, leaf_indices))
        if (decoded_bytes := sum(leaf.total_uncompressed_size for leaf in leaves)) > MAX_IN_MEMORY_BYTES:
            batch_rows = max(1, group.num_rows * _BATCH_BYTES // max(_BATCH_BYTES, decoded_bytes))
            reader = open_reader(_RangeFile(storage, info), _BATCH_BYTES)
            batches = reader.iter_batches(batch_rows, [group_index], leaf_indices, use_threads=False)
            return get_column(_spill_to_disk((batch.cast(schema) for batch in batches), schema))
        start, stop = _find_byte_range(leaves)
        return call_on_decoding_thread(
            decode_parts, fetch_parts(storage, info, start, stop) if is_url(info.location) else []
        )


def _find_byte_range(leaves: list[pq.ColumnChunkMetaData]) -> tuple[int, int]:
    """Writers record a missing page as None or as the offset 0."""
    starts = [min(filter(None, (leaf.dictionary_page_offset, leaf.data_page_offset)), default=0) for leaf in leaves]
    return min(starts), max(start + leaf.total_compressed_size for start, leaf in zip(starts, leaves, strict=True))


def _spill_to_disk(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    # The system's temporary directory is often backed by memory.
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            file.flush()
            mapped_file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno is None:  # The input is at fault.
            raise
        raise StorageError(f"cannot decode a large row group into {directory}: {error.strerror}") from None
    return pa.ipc.open_stream(pa.py_buffer(mapped_file)).read_all()


def unify_schemas(
    schemas: Mapping[str, pa.Schema], partitions: Mapping[str, pa.ChunkedArray], columns: Sequence[str] | None
) -> pa.Schema:
    """Return the common schema of `columns`. `schemas` has each distinct schema, by the name of a file that has it."""
    complete_schemas = {}
    for file_name, schema in schemas.items():
        if len(set(schema.names)) < len(schema):
            raise InputError(f"{file_name}: column names must be unique, but got {schema.names}")
        for name, values in partitions.items():
            if name not in schema.names:
                schema = schema.append(pa.field(name, values.type))
        complete_schemas[file_name] = schema
    names = dict.fromkeys(columns or (name for schema in complete_schemas.values() for name in schema.names))
    selected_schemas = []
    for file_name, schema in complete_schemas.items():
        if missing_names := [name for name in names if name not in schema.names]:
            raise InputError(
                f"{file_name}: missing columns {missing_names}; pass columns= with a subset of {schema.names}"
            )
        selected_schemas.append(pa.schema(map(schema.field, names), schema.metadata))
    try:
        return pa.unify_schemas(selected_schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"{next(iter(schemas))} and the following files have incompatible column types ({error})"
        ) from None
