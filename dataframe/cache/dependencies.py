"""The dependencies of a cached column: the steps, which determine the cache name, and the inputs of each row."""

import os
import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.cache.fingerprint import DatasetKey, compute_digests, compute_fingerprint, get_file_version
from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.plan.logical_plan import Options, Plan, Step, StepKind
from feedframe.dataframe.plan.node import DatasetNode, FileReadNode, Node, NodeKind, StoredNode, collect_dependencies
from feedframe.dataframe.plan.planner import build_execution_plan
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.plan.versioned_node import VersionedNode
from feedframe.dataframe.values.column_values import Indices, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.io.urls import is_url

VersionTokens = NDArray[np.uint64]

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class CacheDependencies:
    """Computes a version token for each row, which changes when the row's files or stored values change."""

    def __init__(self, plan: Plan, target: Node, *, uses_versions: bool = True, pixel_node: Node | None = None) -> None:
        """Without `uses_versions`, the rows of a `VersionedNode` are identified by their content.

        `pixel_node` is the input of a `target` that only encodes it for the store.
        """
        self._uses_versions = uses_versions
        self._serial_plan = replace(plan, options=Options(workers=0))
        self.target = target
        self._row_count = plan.order.source_length
        self._required_nodes = set(collect_dependencies([target]))
        self._steps = _find_producing_steps(plan, self._required_nodes)
        self._inputs: dict[tuple[Node, str | None], None] = {}
        """Each input with its path pattern, if any. An input that is not versioned is evaluated even on a hit."""
        self._path_nodes: set[Node] = set()
        self._datasets: list[DatasetNode] = []
        self.has_unversioned_urls = False
        """Whether files are fetched from URLs that no listing versions, so that only their text identifies them."""
        self.calls_user_code = False
        """Whether a hit skips a user function or dataset, whose changes the version tokens cannot detect."""
        self._collect_inputs(target, set())
        self.calls_user_code &= not isinstance(pixel_node or target, FileReadNode)  # It depends only on the file.

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for node, _ in self._inputs if node not in self.versioned_nodes)

    @cached_property
    def versioned_nodes(self) -> list[VersionedNode]:
        return [node for node, _ in self._inputs if self._uses_versions and isinstance(node, VersionedNode)]

    @property
    def has_concat(self) -> bool:
        return any(node.kind is NodeKind.CONCAT for node in self._required_nodes)

    def create_chunk(self, rows: Indices, nodes: list[Node] | None = None) -> Chunk:
        """Return a chunk that computes `nodes`, by default the target, on the calling thread."""
        execution_plan = build_execution_plan(self._serial_plan, [self.target] if nodes is None else nodes)
        return Chunk(ExecutionContext(execution_plan), RowKeys.from_positions(rows, 0))

    def compute_digests(self) -> tuple[bytes, bytes]:
        """Return the direct and the extended digest of the steps.

        Version tokens ensure correctness. The first and last rows are included only to separate different datasets.
        """
        samples = [repr(value)[:4096].encode() for value in self._read_sample_inputs()]
        steps = [
            (step.name, step.arguments, [node in self._required_nodes for node in step.nodes])
            for step in self._steps
            if step.nodes[0].inputs or step.nodes[0].indirect_inputs
        ]
        datasets = [DatasetKey(node.dataset, node.column_names) for node in self._datasets]
        return compute_digests([self._row_count, samples, steps, datasets])

    @property
    def has_untracked_inputs(self) -> bool:
        """Whether a user function or dataset loads the pixels from a source that the version tokens do not cover."""
        if self._datasets or self._path_nodes:
            return bool(self._datasets)
        return self._row_count > 0 and not any(map(_may_contain_pixels, self._read_sample_inputs()))

    def _read_sample_inputs(self) -> list[Any]:
        """Return the stored inputs of the first and the last row, and the identity of each versioned input."""
        identities = [node.identity for node in self.versioned_nodes]
        stored_nodes = [node for node in self.nodes if _is_source_data(node)]
        chunk = self.create_chunk(np.array([0, self._row_count - 1][: self._row_count], np.int64), stored_nodes)
        return identities + [value for node in stored_nodes for value in to_rows(chunk[node])] if len(chunk) else []

    def compute_version_tokens(self, chunk: Chunk) -> VersionTokens:
        """Return a nonzero token for each row of `chunk`. Tokens are memoized for the duration of an iteration."""
        memoized_tokens = chunk.context.get_or_compute(self, lambda: np.zeros(self._row_count, np.uint64))
        tokens = memoized_tokens[chunk.rows]
        if not tokens.all():
            tokens[:] = 0
            for node, pattern in self._inputs:
                tokens = (tokens + self._compute_input_tokens(chunk, node, pattern).view(np.uint64)) * _HASH_MULTIPLIER
            tokens |= np.uint64(1)
            memoized_tokens[chunk.rows] = tokens
        return tokens

    def _compute_input_tokens(self, chunk: Chunk, node: Node, pattern: str | None) -> Indices:
        if self._uses_versions and isinstance(node, VersionedNode) and pattern is None:
            return node.get_version_tokens(chunk.rows)
        values = to_rows(chunk[node])
        values = values if pattern is None else list(map(pattern.format, values))
        compute_token = _compute_file_token if node in self._path_nodes else _compute_value_token
        return np.array(list(map(compute_token, values)), np.int64)

    def _collect_inputs(self, node: Node, visited: set[Node]) -> None:
        if node in visited:
            return
        visited.add(node)
        self.calls_user_code |= node.hints.calls_user_code
        inputs = node.inputs
        # If another `FileReadNode` fetches the files, its URLs identify them.
        if isinstance(node, FileReadNode) and not isinstance(inputs[0], FileReadNode):
            self._inputs[inputs[0], node.pattern] = None
            self._path_nodes.add(inputs[0])
            is_fetch, is_listed = node.hints.buffers_blocks, isinstance(inputs[0], VersionedNode) and not node.pattern
            self.has_unversioned_urls |= is_fetch and not is_listed
            inputs = inputs[1:]
        elif isinstance(node, DatasetNode):
            self._datasets.append(node)
        elif node.kind is NodeKind.CACHE:
            inputs += node.indirect_inputs
        elif node.indirect_inputs and not all(map(_is_source_data, collect_dependencies([node]))):
            raise InputError(f"cache cannot track the inputs of {node.label}; call cache before that step")
        elif node.indirect_inputs or isinstance(node, StoredNode) or _unwrap_conversion(node).kind is NodeKind.SOURCE:
            self._inputs[node, None] = None
        for input_node in inputs:
            self._collect_inputs(input_node, visited)


def _unwrap_conversion(node: Node) -> Node:
    return node.inputs[0] if node.kind is NodeKind.RECIPE_CONVERSION else node


def _is_source_data(node: Node) -> bool:
    return _unwrap_conversion(node).kind in (NodeKind.SOURCE, NodeKind.CONCAT)


def _find_producing_steps(plan: Plan, required_nodes: set[Node]) -> list[Step]:
    """Return the steps that created any of `required_nodes`. These never include shuffle or shard."""
    steps: list[Step] = []
    remaining_nodes = set(required_nodes)
    for index, step in enumerate(plan.steps):
        if produced_nodes := remaining_nodes.intersection(collect_dependencies(step.nodes)):
            # A cache copies the nodes that use it, so its nodes may originate from any earlier step.
            if step.kind is StepKind.CACHE:
                steps = [earlier_step for earlier_step in plan.steps[:index] if earlier_step.nodes]
            steps.append(step)
            remaining_nodes -= produced_nodes
    return steps


def _may_contain_pixels(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return get_file_version(value) != 0
    return isinstance(value, bytes) or getattr(value, "ndim", 0) > 1


def _compute_file_token(value: Any) -> int:
    return _compute_value_token(value) if isinstance(value, bytes) or is_url(value) else get_file_version(value)


def _compute_value_token(value: Any) -> int:
    if isinstance(value, bytes):
        return hash((len(value), zlib.crc32(value)))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return hash((value.shape, value.dtype.num, zlib.crc32(np.ascontiguousarray(value).data)))
    file_version = get_file_version(value) if isinstance(value, str | os.PathLike) else 0
    return hash((int.from_bytes(compute_fingerprint(value)), file_version))
