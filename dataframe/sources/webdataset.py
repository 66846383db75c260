"""A source for WebDataset tar shards. Local shards are read in place, and remote ones in blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.formats.range_reader import LocalFile, fetch_range
from feedframe.dataframe.formats.shard_files import find_tar_files, require_complete_directories
from feedframe.dataframe.formats.shard_index import ShardIndex, open_indexes
from feedframe.dataframe.formats.shard_metadata import ShardMetadata, parse_shard_metadata
from feedframe.dataframe.formats.tar_fields import (
    COMPRESSED_ARRAY_EXTENSION,
    DECODERS,
    DECODING_ERRORS,
    DECOMPRESSED_ROW_BYTES,
    get_extension,
)
from feedframe.dataframe.formats.tar_index import KEY_FIELD, TarSummary, load_or_build_index, write_index_beside_shard
from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node
from feedframe.dataframe.sources.block_reader import BlockReader, group_rows, merge_groups
from feedframe.dataframe.sources.sharded import LoadedIndexes, RowVersions, build_sharded_plan, create_reader_node
from feedframe.dataframe.values.column_storage import create_column_storage
from feedframe.dataframe.values.column_values import Indices, Values, compute_offsets, to_rows
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_url
from feedframe.ops.log import logger
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.validation import normalize_names, require_choice

type Missing = Literal["error", "none"]
type _ReadMembers = Callable[[list[list[int]]], list[Any]]
"""Returns the content at each (offset, size), or None where the size is negative."""

_BLOCK_COLUMN = "members"
_TARGET_BLOCK_COUNT = 1 << 20
"""A shuffle takes time and memory for each block, so the blocks of a larger dataset are merged."""
_MAX_MERGE_FACTOR = 4
_LABEL_ROW_BYTES = 8
_INLINE_ROW_BYTES = 1024
_MISSING_FIELD_ADVICE = 'pass missing="none" to read it as None, or alternatives as in columns={"image": "jpg;png"}'


class _IndexTable(dict[str, Callable[[Indices], Any]]):
    """The function that reads rows from each column of one shard's index."""

    def __init__(self, payload: memoryview) -> None:
        self._table = pa.ipc.open_stream(pa.py_buffer(payload)).read_all()

    def __missing__(self, field: str) -> Callable[[Indices], Any]:
        return self.setdefault(field, create_column_storage(field, self._table[field]).read)


def _merge_blocks(encoded_bounds: bytes, merge_factor: int) -> Indices:
    bounds = np.frombuffer(encoded_bounds, "<i8")
    return bounds if merge_factor == 1 else np.concatenate([bounds[:-1:merge_factor], bounds[-1:]])


class _TarDataset:
    def __init__(self, storage: Storage, indexes: list[ShardIndex[TarSummary]], summaries: list[TarSummary]) -> None:
        self._storage, self._indexes = storage, indexes
        self._tables = LoadedIndexes(indexes, _IndexTable, max(summary.payload_size for summary in summaries))
        self._fields = [
            ({KEY_FIELD, *summary.field_counts}, {KEY_FIELD, *summary.inline_fields}) for summary in summaries
        ]
        block_count = sum(len(summary.block_rows) for summary in summaries) // np.dtype("<i8").itemsize
        merge_factor = min(ceil_divide(block_count, _TARGET_BLOCK_COUNT), _MAX_MERGE_FACTOR)
        block_rows = [_merge_blocks(summary.block_rows, merge_factor) for summary in summaries]
        block_offsets = [_merge_blocks(summary.block_offsets, merge_factor) for summary in summaries]
        self.shard_offsets = compute_offsets([rows[-1] for rows in block_rows])
        self._block_starts = np.concatenate([offsets[:-1] for offsets in block_offsets])
        first_rows = [rows[:-1] + start for rows, start in zip(block_rows, self.shard_offsets, strict=False)]
        self.layout = BlockLayout(
            row_offsets=np.concatenate([*first_rows, self.shard_offsets[-1:]]),
            byte_counts=np.concatenate([offsets[1:] for offsets in block_offsets]) - self._block_starts,
            shard_indices=np.repeat(np.arange(len(indexes)), list(map(len, first_rows))),
        )
        self._is_remote = any(is_url(index.info.location) for index in indexes)

    def create_nodes(self, columns: Mapping[str, tuple[str, ...]], missing: Missing) -> dict[str, Node]:
        reader = BlockReader(self.layout, self._storage, self._fetch_block, {_BLOCK_COLUMN: 1})
        versions = RowVersions(self._indexes, self.shard_offsets)
        sample_bytes = int(self.layout.byte_counts.sum()) // int(self.shard_offsets[-1])
        nodes: dict[str, Node] = {}
        for name, fields in columns.items():
            extensions = set(map(get_extension, fields))
            is_inline = all((present & set(fields)) <= inline for present, inline in self._fields)
            row_bytes = _LABEL_ROW_BYTES if extensions <= {"cls", KEY_FIELD} else _INLINE_ROW_BYTES
            column = _TarColumn(self, fields, missing)
            is_buffered = self._is_remote and not is_inline
            read = partial(column.read_from_blocks, reader) if is_buffered else column.read_in_place
            if COMPRESSED_ARRAY_EXTENSION in extensions:
                row_bytes = max(sample_bytes, DECOMPRESSED_ROW_BYTES)
            elif not is_inline:
                row_bytes = sample_bytes
            is_image = any(f".{extension.lower()}" in IMAGE_SUFFIXES for extension in extensions)
            node = create_reader_node(
                "from_webdataset", read, row_bytes, buffers_blocks=is_buffered, reads_encoded_files=is_image
            )
            # Other values may identify a file, whose version `cache` must check.
            is_encoded_file = not extensions & {"cls", "txt", "json", KEY_FIELD}
            nodes[name] = versions.create_node(node, ";".join(fields)) if is_encoded_file else node
        return nodes

    def _fetch_block(self, _column: str, block: int) -> memoryview:
        start, info = self._block_starts.item(block), self._indexes[self.layout.shard_indices[block]].info
        return fetch_range(self._storage, info, start, start + self.layout.byte_counts.item(block))

    def read_local_members(self, shard: int, locations: list[list[int]]) -> list[Any]:
        with LocalFile(self._indexes[shard].info) as file:
            return [file.read(offset, size) if size >= 0 else None for offset, size in locations]

    def locate_block_rows(self, block: int, content: memoryview, rows: Indices) -> tuple[int, Indices, _ReadMembers]:
        """Return the shard of `block`, the indices of its `rows` in the shard, and a reader of its `content`."""
        shard, start = self.layout.shard_indices.item(block), self._block_starts.item(block)

        def read_members(locations: list[list[int]]) -> list[Any]:
            return [content[offset - start :][:size].tobytes() if size >= 0 else None for offset, size in locations]

        return shard, rows + (self.layout.row_offsets.item(block) - self.shard_offsets.item(shard)), read_members

    def read_field(self, field: str, shard: int, rows: Indices, read_members: _ReadMembers) -> Values:
        """Return the decoded `field` of `rows` of `shard`, with None for a row that lacks it."""
        present_fields, inline_fields = self._fields[shard]
        if field not in present_fields:
            return [None] * len(rows)
        values: Values = self._tables.get(shard)[field](rows)
        if field not in inline_fields:
            values = read_members(np.asarray(values).tolist())
        if not isinstance(values, list) or (decode := DECODERS.get(get_extension(field))) is None:
            return values
        for index, value in enumerate(values):
            try:
                values[index] = decode(value) if isinstance(value, bytes) else value
            except DECODING_ERRORS as error:
                sample = self.describe_sample(shard, rows[index])
                raise InputError(f"{sample} has an invalid field {field!r}: {error}") from None
        return values

    def has_field(self, field: str, shard: int, rows: Indices) -> NDArray[np.bool_]:
        present_fields, inline_fields = self._fields[shard]
        if field not in present_fields:
            return np.zeros(len(rows), bool)
        values = self._tables.get(shard)[field](rows)
        return np.array([value is not None for value in values], bool) if field in inline_fields else values[:, 1] >= 0

    def describe_sample(self, shard: int, row: int) -> str:
        return (
            f"{self._indexes[shard].info.name}: the sample {self._tables.get(shard)[KEY_FIELD](np.array([row]))[0]!r}"
        )


@dataclass(frozen=True, eq=False)
class _TarColumn:
    dataset: _TarDataset
    fields: tuple[str, ...]
    """A row has the value of the first of these that its sample has."""
    missing: Missing

    def read_in_place(self, chunk: Chunk) -> Values:
        groups, inverse = group_rows(chunk.rows, self.dataset.shard_offsets)
        read_members = self.dataset.read_local_members
        return merge_groups((self._read(shard, rows, partial(read_members, shard)) for shard, rows in groups), inverse)

    def read_from_blocks(self, reader: BlockReader, chunk: Chunk) -> Values:
        return reader.read_rows(
            chunk, _BLOCK_COLUMN, lambda *block: self._read(*self.dataset.locate_block_rows(*block))
        )

    def _read(self, shard: int, rows: Indices, read_members: _ReadMembers) -> Values:
        values = self.dataset.read_field(self.fields[0], shard, rows, read_members)
        if not isinstance(values, list) or type(None) not in set(map(type, values)):
            return values
        absent = np.flatnonzero(~self.dataset.has_field(self.fields[0], shard, rows))
        for field in self.fields[1:]:
            is_present = self.dataset.has_field(field, shard, rows[absent])
            indices, absent = absent[is_present], absent[~is_present]
            alternatives = to_rows(self.dataset.read_field(field, shard, rows[indices], read_members))
            for index, value in zip(indices.tolist(), alternatives, strict=True):
                values[index] = value
        if len(absent) and self.missing == "error":
            sample = self.dataset.describe_sample(shard, rows[absent[0]])
            raise InputError(f"{sample} has no field {';'.join(self.fields)!r}; {_MISSING_FIELD_ADVICE}")
        return values


def build_plan_from_webdataset(
    shards: StrPath | Iterable[StrPath],
    columns: str | Iterable[str] | Mapping[str, str] | None,
    missing: Missing,
    write_index: bool,
    storage: Storage,
    seed: int,
    call: str,
) -> Plan:
    require_choice("missing", missing, ("error", "none"))
    objects = find_tar_files(storage, shards)
    build = partial(write_index_beside_shard if write_index else load_or_build_index, storage)
    indexes, summaries = open_indexes(objects, TarSummary, build, storage.thread_pool.map, overwrite=write_index)
    require_complete_directories(
        storage, (info for info, summary in zip(objects, summaries, strict=True) if summary.metadata)
    )
    field_counts = Counter[str]()
    for summary in summaries:
        field_counts.update(summary.field_counts)
    if not field_counts:
        raise InputError(f"{objects[0].name}: there are no samples, which are files with names such as 0001.jpg")
    metadata = parse_shard_metadata(objects, [summary.metadata for summary in summaries])
    selected = _select_fields(objects[0].name, list(field_counts), metadata, columns)
    dataset = _TarDataset(storage, indexes, summaries)
    row_count = int(dataset.shard_offsets[-1])
    for fields in selected.values():
        count = sum(field_counts[field] for field in fields)
        if missing == "error" and count < row_count and fields != (KEY_FIELD,):
            message = "%s: %d of %d samples have no field %r, so reading it will fail; %s"
            logger.warning(message, call, row_count - count, row_count, ";".join(fields), _MISSING_FIELD_ADVICE)
    nodes = dataset.create_nodes(selected, missing)
    return build_sharded_plan(nodes, dataset.layout, _rename_columns(metadata, selected), seed, call)


def _select_fields(
    shard_name: str, fields: list[str], metadata: ShardMetadata, columns: str | Iterable[str] | Mapping[str, str] | None
) -> dict[str, tuple[str, ...]]:
    """Return the alternative fields of each column."""
    column_names = {field: name for name, field in metadata.fields.items()}
    available = {"key": KEY_FIELD}
    for field in fields:
        name = column_names.get(field, field)
        available[f".{field}" if name in available else name] = field
    if not isinstance(columns, Mapping):
        columns = {name: name for name in (available if columns is None else normalize_names(columns))}
    if not columns:
        raise InputError(f"columns= is empty; the shards have {list(available)}")
    selected = {}
    for name, alternatives in columns.items():
        names = [alternatives] if str(alternatives) in available else str(alternatives).split(";")
        selected[name] = tuple(available[name] for name in names if name in available)
        if not selected[name]:
            raise InputError(
                f"{shard_name}: no sample has the field {alternatives!r}; columns= accepts {list(available)}"
            )
    return selected


def _rename_columns(metadata: ShardMetadata, selected: Mapping[str, tuple[str, ...]]) -> ShardMetadata:
    """Return `metadata` with the column names that the caller chose."""
    column_names = {field: name for name, fields in reversed(list(selected.items())) for field in fields}

    def rename(name: str) -> str | None:
        return column_names.get(metadata.fields.get(name, name))

    def rename_keys[Value](values: Mapping[str, Value]) -> dict[str, Value]:
        return {new_name: value for name, value in values.items() if (new_name := rename(name))}

    return msgspec.structs.replace(
        metadata,
        image=metadata.image and rename(metadata.image),
        roles=rename_keys(metadata.roles),
        keypoint_pairs=rename_keys(metadata.keypoint_pairs),
    )
