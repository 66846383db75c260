"""A source for Parquet files, which reads a column of a row group when one of its rows is needed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from feedframe.dataframe.execution.context import Chunk, RowError
from feedframe.dataframe.formats import hugging_face
from feedframe.dataframe.formats.hugging_face import OBJECTS_COLUMN
from feedframe.dataframe.formats.parquet import ParquetFooter, read_column_chunk, unify_schemas
from feedframe.dataframe.formats.parquet_files import find_parquet_files
from feedframe.dataframe.formats.parquet_index import ParquetSummary, build_index
from feedframe.dataframe.formats.shard_index import ShardIndex, open_indexes
from feedframe.dataframe.formats.shard_metadata import (
    PARQUET_METADATA_KEY,
    BoxFormat,
    ShardMetadata,
    parse_shard_metadata,
)
from feedframe.dataframe.formats.tar_fields import DECODING_ERRORS, DECOMPRESSED_ROW_BYTES, decode_compressed_array
from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import MAX_LIGHTWEIGHT_ROW_BYTES, ArrowReadNode, Node
from feedframe.dataframe.sources.block_reader import BlockReader
from feedframe.dataframe.sources.sharded import LoadedIndexes, RowVersions, build_sharded_plan, create_reader_node
from feedframe.dataframe.values.arrow_conversion import STRING_TYPES, is_file_struct, widen_offsets
from feedframe.dataframe.values.column_storage import ColumnStorage, create_column_storage
from feedframe.dataframe.values.column_values import Indices, Values, compute_offsets, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, StrPath
from feedframe.ops.io.object_requests import ObjectInfo
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_url
from feedframe.ops.validation import require_choice

_MAX_UNINDEXED_BYTES = 256 * MIB
"""The footers of a smaller local dataset are read each time, which leaves no files in the cache directory."""
_PARSED_FOOTER_EXPANSION = 8

type _BlockColumns = dict[str, ColumnStorage]
"""The rows of a row group, for each frame column that one stored column provides."""


class _ParquetDataset:
    def __init__(
        self,
        storage: Storage,
        indexes: list[ShardIndex[ParquetSummary]],
        summaries: list[ParquetSummary],
        schema: pa.Schema,
        partitions: Mapping[str, pa.ChunkedArray],
        box_format: BoxFormat | None,
    ) -> None:
        self._storage, self._indexes, self._schema = storage, indexes, schema
        self._partitions, self._box_format = partitions, box_format
        self.object_fields = hugging_face.name_object_columns(schema) if box_format else {}
        max_footer_bytes = _PARSED_FOOTER_EXPANSION * max(summary.payload_size for summary in summaries)
        self._footers = LoadedIndexes(indexes, ParquetFooter, max_footer_bytes)
        row_counts = [np.frombuffer(summary.group_row_counts, "<i8") for summary in summaries]
        group_counts = list(map(len, row_counts))
        self._first_blocks = compute_offsets(group_counts)
        self.layout = BlockLayout(
            row_offsets=compute_offsets(np.concatenate(row_counts)),
            byte_counts=np.frombuffer(b"".join(summary.group_byte_counts for summary in summaries), "<i8"),
            shard_indices=np.repeat(np.arange(len(indexes)), group_counts),
        )
        self._column_bytes = Counter[str]()
        for summary in summaries:
            self._column_bytes.update(summary.column_byte_counts)
        self._nullable_columns = {name for summary in summaries for name in summary.nullable_columns}

    def create_nodes(self, compressed_columns: Sequence[str]) -> dict[str, Node]:
        row_count, total_bytes = max(1, int(self.layout.row_offsets[-1])), max(1, self._column_bytes.total())
        # Exclude an unnamed pandas index, which is not user data.
        stored_names = [name for name in self._schema.names if not name.startswith("__index_level_")]
        column_bytes = {name: self._column_bytes[name] or 8 * row_count for name in stored_names}
        fractions = {name: byte_count / total_bytes for name, byte_count in column_bytes.items()}
        reader = BlockReader(self.layout, self._storage, self._load_block, fractions)
        versions = RowVersions(self._indexes, self.layout.row_offsets[self._first_blocks])
        nodes: dict[str, Node] = {}
        for stored_name in stored_names:
            # A string or a null `bytes` may stand for the path of a file, whose version `cache` must check.
            is_encoded = hugging_face.is_encoded_file((field := self._schema.field(stored_name)).type)
            is_versioned = is_encoded and stored_name not in self._nullable_columns
            for name in self.object_fields if stored_name == OBJECTS_COLUMN and self.object_fields else [stored_name]:
                read = partial(_read_rows, reader, stored_name, name)
                row_bytes = column_bytes[stored_name] // row_count
                if name in compressed_columns:
                    read, row_bytes = partial(_decompress_arrays, name, read), DECOMPRESSED_ROW_BYTES
                # Short binary values are hashes or ids.
                is_file = is_file_struct(field.type) or (is_encoded and row_bytes > MAX_LIGHTWEIGHT_ROW_BYTES)
                node = create_reader_node(
                    "from_parquet", read, row_bytes, buffers_blocks=True, reads_encoded_files=is_file
                )
                if _has_object_values(field):
                    node = ArrowReadNode(**vars(node), read_arrow=partial(_read_arrow, reader, field))
                nodes[name] = versions.create_node(node, name) if is_versioned else node
        return nodes

    def _load_block(self, name: str, block: int) -> _BlockColumns:
        shard = self.layout.shard_indices.item(block)
        info, footer, field = self._indexes[shard].info, self._footers.get(shard), self._schema.field(name)
        if name not in footer.leaf_indices:
            row_count = self.layout.row_offsets.item(block + 1) - self.layout.row_offsets.item(block)
            column = pa.chunked_array([pa.repeat(self._partitions[name][shard].cast(field.type), row_count)])
        else:
            column = read_column_chunk(self._storage, info, footer, block - self._first_blocks.item(shard), field)
        columns = self._split_objects(info, column) if name == OBJECTS_COLUMN and self.object_fields else {name: column}
        return {name: create_column_storage(name, values) for name, values in columns.items()}

    def _split_objects(self, info: ObjectInfo, objects: pa.ChunkedArray) -> dict[str, Any]:
        columns = {
            name: hugging_face.extract_object_field(objects, field) for name, field in self.object_fields.items()
        }
        assert self._box_format
        if (boxes := hugging_face.convert_boxes(columns["boxes"], self._box_format)) is None:
            raise InputError(f"{info.name}: each box in objects.{self.object_fields['boxes']} must have 4 numbers")
        return columns | {"boxes": boxes}


def _has_object_values(field: pa.Field) -> bool:
    """Whether the rows of a column may be read as Python objects, as strings, dates and nullable integers are."""
    has_text = pa.types.is_dictionary(field.type) and field.type.value_type in STRING_TYPES
    is_integral = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
    return has_text or is_integral or field.type in STRING_TYPES or pa.types.is_temporal(field.type)


def _read_rows(reader: BlockReader, stored_name: str, name: str, chunk: Chunk) -> Values:
    return reader.read_rows(chunk, stored_name, lambda _block, columns, rows: columns[name].read(rows))


def _read_arrow(reader: BlockReader, field: pa.Field, chunk: Chunk) -> pa.Array:
    def take_rows(_block: int, columns: _BlockColumns, rows: Indices) -> Any:
        storage = columns[field.name]
        if storage.arrow_column is None:  # The integers of a row group without nulls.
            return pa.array(storage.read(rows), field.type)
        return widen_offsets(storage.arrow_column.take(rows)).combine_chunks()

    return reader.read_rows(chunk, field.name, take_rows)


def _decompress_arrays(name: str, read: Callable[[Chunk], Values], chunk: Chunk) -> Values:
    arrays = []
    for row, content in zip(chunk.rows.tolist(), to_rows(read(chunk)), strict=True):
        try:
            arrays.append(decode_compressed_array(content))
        except DECODING_ERRORS as error:
            raise RowError("from_parquet", row, f"the column {name!r} has an invalid npy.gz file: {error}") from None
    return arrays


def build_plan_from_parquet(
    paths: StrPath | Iterable[StrPath],
    columns: Sequence[str] | None,
    split: str | None,
    box_format: BoxFormat | None,
    storage: Storage,
    seed: int,
    call: str,
) -> Plan:
    if box_format is not None:
        require_choice("box_format", box_format, ("xyxy", "xywh"))
    files, partitions = find_parquet_files(storage, paths, split)
    is_persistent = (
        any(is_url(info.location) for info in files) or sum(info.size for info in files) > _MAX_UNINDEXED_BYTES
    )
    build = partial(build_index, storage)
    indexes, summaries = open_indexes(
        files, ParquetSummary, build, storage.thread_pool.map, is_persistent=is_persistent
    )
    first_files: dict[bytes, ObjectInfo] = {}
    for info, summary in zip(files, summaries, strict=True):
        first_files.setdefault(summary.schema, info)
    schemas = {info: pa.ipc.read_schema(pa.py_buffer(content)) for content, info in first_files.items()}
    schema = unify_schemas({info.name: schema for info, schema in schemas.items()}, partitions, columns)
    contents = [(file_schema.metadata or {}).get(PARQUET_METADATA_KEY) for file_schema in schemas.values()]
    metadata = parse_shard_metadata(list(schemas), contents)
    dataset = _ParquetDataset(storage, indexes, summaries, schema, partitions, box_format)
    if not (nodes := dataset.create_nodes(metadata.compressed_columns)):
        raise InputError(f"{files[0].name}: the file has no columns")
    if box_format:
        metadata = _declare_objects(schema, dataset.object_fields)
    elif metadata.classes is None and (classes := hugging_face.read_class_names(schema)) is not None:
        metadata = msgspec.structs.replace(metadata, classes=list(classes))
    plan = build_sharded_plan(nodes, dataset.layout, metadata, seed, call)
    if declared_classes := hugging_face.read_column_classes(schema):
        # A column that only has a conventional name does not index the classes of another column.
        plan = plan.with_column_classes({"label": None, "cls": None, **declared_classes})
    return plan


def _declare_objects(schema: pa.Schema, object_fields: Mapping[str, str]) -> ShardMetadata:
    images = [field.name for field in schema if hugging_face.is_encoded_file(field.type)]
    if len(images) > 1 and "image" not in images:
        raise InputError(f"the boxes may annotate any of {images}; select one of them with columns=")
    classes = hugging_face.read_object_class_names(schema, object_fields.get("labels", ""))
    return ShardMetadata(
        classes=None if classes is None else list(classes),
        image="image" if "image" in schema.names else next(iter(images), None),
        roles={name: "boxes" if name == "boxes" else "per-object" for name in object_fields},
    )
