"""The parts of a plan that the tar and Parquet sources share."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.formats.shard_index import ShardIndex
from feedframe.dataframe.formats.shard_metadata import ShardMetadata
from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.versioned_node import VersionedNode
from feedframe.dataframe.sources.memory import build_source_plan, create_source_hints
from feedframe.dataframe.values.column_values import Indices, Values
from feedframe.dataframe.values.image_policy import ImagePolicy, create_declarations
from feedframe.ops.io.files import MIB

_MAX_LOADED_INDEX_BYTES = 128 * MIB
_MIN_LOADED_INDEX_COUNT = 80
"""More than the number of shards that a shuffle interleaves."""
_MAX_LOADED_INDEX_COUNT = 1024


class LoadedIndexes[Loaded]:
    """Parses the payloads of `indexes` on demand, and retains the most recently used ones."""

    def __init__(
        self, indexes: Sequence[ShardIndex[Any]], parse: Callable[[memoryview], Loaded], max_index_bytes: int
    ) -> None:
        self._arguments = indexes, parse, max_index_bytes
        count = np.clip(_MAX_LOADED_INDEX_BYTES // max_index_bytes, _MIN_LOADED_INDEX_COUNT, _MAX_LOADED_INDEX_COUNT)
        self.get: Callable[[int], Loaded] = lru_cache(int(count))(lambda shard: parse(indexes[shard].load_payload()))

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedIndexes, self._arguments


class RowVersions:
    """Identifies the content of a row by its shard's version and its index in the shard, without reading it."""

    def __init__(self, indexes: Sequence[ShardIndex[Any]], shard_offsets: Indices) -> None:
        self._shard_offsets = shard_offsets
        self._tokens = np.frombuffer(b"".join(index.digest[:8] for index in indexes), np.int64) - shard_offsets[:-1]
        self._dataset_name = f"{indexes[0].info.name} {indexes[-1].info.name}"

    def create_node(self, node: Node, stored_name: str) -> VersionedNode:
        """Return `node`, which reads the field or column `stored_name`, with version tokens."""
        identity = hashlib.blake2b(f"{self._dataset_name} {stored_name}".encode(), digest_size=16).digest()
        salt = int.from_bytes(identity[:7])

        def get_version_tokens(rows: Indices) -> Indices:
            return (self._tokens[self._shard_offsets.searchsorted(rows, side="right") - 1] + rows) ^ salt

        return VersionedNode(**vars(node), identity=identity, get_version_tokens=get_version_tokens)


def create_reader_node(
    label: str, read: Callable[[Chunk], Values], row_bytes: int, *, buffers_blocks: bool, reads_encoded_files: bool
) -> Node:
    hints = replace(create_source_hints(row_bytes), buffers_blocks=buffers_blocks)
    return Node(NodeKind.SOURCE, label, read, hints=hints, reads_encoded_files=reads_encoded_files)


def build_sharded_plan(
    nodes: Mapping[str, Node], layout: BlockLayout, metadata: ShardMetadata, seed: int, call: str
) -> Plan:
    """Return a source plan with the classes of `metadata`, and its annotation columns bound to its image column."""
    plan = build_source_plan(nodes, int(layout.row_offsets[-1]), seed, call)
    classes = None if metadata.classes is None else tuple(metadata.classes)
    plan = replace(plan, order=replace(plan.order, source_layout=layout)).with_classes(classes)
    if (image := metadata.image) is None or image not in nodes:
        return plan
    columns = {
        name: replace(plan.columns[name], role=role, image_column=image)
        for name, role in metadata.roles.items()
        if name in nodes and name != image
    }
    for name, column in columns.items():
        if pairs := metadata.keypoint_pairs.get(name):
            columns[name] = replace(
                column, flip_pairs=pairs.flip_pairs, skeleton=pairs.skeleton, keypoint_names=pairs.names
            )
    if metadata.exif != "apply":
        declaration = create_declarations(np.zeros((1, 2), np.int64), [ImagePolicy(metadata.exif)])
        declarations = Node(NodeKind.SOURCE, "declarations", lambda chunk: declaration * len(chunk))
        columns[image] = replace(plan.columns[image], sizes=declarations)
    return plan.with_columns(columns)
