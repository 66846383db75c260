"""A source for columns that are already in memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.logical_plan import Plan, Step
from feedframe.dataframe.plan.node import (
    LIGHTWEIGHT_CHUNK_ROWS,
    MAX_CHUNK_ROWS,
    MAX_LIGHTWEIGHT_ROW_BYTES,
    Node,
    NodeKind,
    SchedulingHints,
    StoredNode,
)
from feedframe.dataframe.plan.row_order import SequentialOrder
from feedframe.dataframe.values.column_storage import create_column_storage
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_seed

_CHUNK_BYTES = 16 << 20
_MIN_CHUNK_ROWS = 16


def create_source_hints(row_bytes: int) -> SchedulingHints:
    if row_bytes <= MAX_LIGHTWEIGHT_ROW_BYTES:
        return SchedulingHints(max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS, is_lightweight=True)
    return SchedulingHints(max_chunk_rows=min(MAX_CHUNK_ROWS, max(_MIN_CHUNK_ROWS, _CHUNK_BYTES // row_bytes)))


def create_source_node(name: str, sequence: Any) -> Node:
    read_rows, row_bytes, backing_array, arrow_column = create_column_storage(name, sequence)
    hints = replace(create_source_hints(row_bytes), returns_new_memory=backing_array is not None)
    return StoredNode(
        NodeKind.SOURCE,
        "source",
        lambda chunk: read_rows(chunk.rows),
        stored=backing_array,
        arrow_column=arrow_column,
        hints=hints,
    )


def build_plan_from_columns(sequences: Mapping[str, Any], seed: int, call: str) -> Plan:
    if not isinstance(sequences, Mapping) or not sequences:
        raise InputError("DataFrame requires a dict of at least one column, as in DataFrame({'path': paths})")
    nodes = {name: create_source_node(name, sequence) for name, sequence in sequences.items()}
    lengths = {name: len(sequence) for name, sequence in sequences.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"columns must have one length, but got the lengths {lengths}")
    return build_source_plan(nodes, lengths.popitem()[1], seed, call)


def build_source_plan(nodes: Mapping[str, Node], row_count: int, seed: int, call: str) -> Plan:
    order = SequentialOrder(length=row_count, source_length=row_count)
    plan = Plan(order, {}, require_seed(seed), steps=(Step(call, tuple(nodes.values())),))
    return plan.with_columns({name: Column(node) for name, node in nodes.items()})
