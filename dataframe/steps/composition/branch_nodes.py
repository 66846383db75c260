"""Rewrites the nodes of branches so that each computes only its own rows, and merges their results.

Every node receives its values through `inputs`, like those outside a branch. So a later `cache` can substitute the
nodes before the branches, and a recipe that passes through them has one consumer.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.node import LIGHTWEIGHT_CHUNK_ROWS, Node, NodeKind, SchedulingHints, collect_dependencies
from feedframe.dataframe.values.column_values import Indices, Values, as_recipe, concatenate, take

ROUTING_HINTS = SchedulingHints(max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS, is_lightweight=True)


class BranchRouter:
    """`selection` yields the branch index of each row. `input_nodes` are those of the frame before the branches."""

    def __init__(self, selection: Node, branch_count: int, input_nodes: Iterable[Node]) -> None:
        self._selection, self._branch_count = selection, branch_count
        self._input_nodes = set(collect_dependencies(input_nodes))
        self._chunk_keys = [object() for _ in range(branch_count)]
        self._split_nodes: dict[Node, Node] = {}
        self._restricted_nodes: dict[tuple[Node, int], Node] = {}

    def merge_nodes(self, nodes: Sequence[Node], kind: NodeKind = NodeKind.COMPUTE) -> Node:
        """Return a node in which each row has the value of `nodes[its branch index]`."""
        if set(nodes) == {nodes[0]} and nodes[0] in self._input_nodes:
            return nodes[0]
        inputs = [self._restrict_node(node, index) for index, node in enumerate(nodes)]
        return self._create_node(kind, partial(_merge_values, kind is NodeKind.RECIPE_TRANSFORM), *inputs)

    def _restrict_node(self, node: Node, index: int) -> Node:
        """Return a copy of `node` whose values cover only the rows of branch `index`."""
        if (node, index) in self._restricted_nodes:
            return self._restricted_nodes[node, index]
        if node in self._input_nodes:
            kind = NodeKind.RECIPE_CONVERSION if node.is_fusible else NodeKind.COMPUTE
            if node not in self._split_nodes:
                self._split_nodes[node] = self._create_node(kind, partial(_split_values, self._branch_count), node)
            result = self._create_node(kind, partial(_get_branch_values, index), self._split_nodes[node])
        else:
            inputs = (*(self._restrict_node(input_node, index) for input_node in node.inputs), self._selection)
            compute = partial(_compute_on_branch, node.compute, self._chunk_keys[index], index)
            result = replace(node, compute=compute, inputs=inputs)
        self._restricted_nodes[node, index] = result
        return result

    def _create_node(self, kind: NodeKind, compute: Callable[..., Any], *inputs: Node) -> Node:
        return Node(kind, self._selection.label, compute, (*inputs, self._selection), hints=ROUTING_HINTS)


def _split_values(branch_count: int, chunk: Chunk, values: Values, branch_indices: Indices) -> list[Values]:
    return [take(values, np.flatnonzero(branch_indices == index)) for index in range(branch_count)]


def _get_branch_values(index: int, chunk: Chunk, parts: list[Values], branch_indices: Indices) -> Values:
    return parts[index]


def _compute_on_branch(compute: Callable[..., Values], key: object, index: int, chunk: Chunk, *inputs: Any) -> Values:
    *input_values, branch_indices = inputs
    branch_chunk = chunk.get_or_compute(key, lambda: Chunk(chunk.context, chunk.keys[branch_indices == index]))
    return compute(branch_chunk, *input_values) if len(branch_chunk) else []


def _merge_values(is_recipe: bool, chunk: Chunk, *inputs: Any) -> Values:
    *branch_values, branch_indices = inputs
    # Concatenating recipes with arrays would render them, so fusion would depend on the other rows of the chunk.
    parts = [as_recipe(values) if is_recipe else values for values in branch_values if len(values)]
    if len(parts) < 2:
        return parts[0] if parts else []
    return take(concatenate(parts), branch_indices.argsort(kind="stable").argsort())
