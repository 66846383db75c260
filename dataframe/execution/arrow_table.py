"""Computes columns of a plan as an Arrow table."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.execution.executor import compute_chunks
from feedframe.dataframe.execution.isolation import isolate_values
from feedframe.dataframe.plan.index_order import IndexOrder
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import ArrowReadNode, JoinNode, Node, StoredNode
from feedframe.dataframe.values.arrow_columns import CONVERSION_ERRORS, concatenate_arrow, convert_to_arrow
from feedframe.dataframe.values.arrow_conversion import widen_offsets
from feedframe.dataframe.values.column_values import Indices, take
from feedframe.ops.errors import InputError


def compute_table(plan: Plan, names: Iterable[str], epoch: int, operation: str) -> pa.Table:
    """Compute the columns `names` in one pass. With `on_error="skip"`, a failing row is omitted."""
    require_unbatched(plan, operation)
    nodes = {name: plan.get_column(name).node for name in names}
    computed_nodes = {name: node for name, node in nodes.items() if not is_stored(node)}
    if computed_nodes:
        columns, rows = _compute_columns(plan, computed_nodes, epoch, operation)
    else:
        columns, rows = {}, plan.order.compute_source_rows(epoch)
    for name in nodes.keys() - columns.keys():
        with _translate_conversion_errors(operation, name):
            columns[name] = _take_stored(nodes[name], rows)
    return pa.table({name: columns[name] for name in nodes})


def require_unbatched(plan: Plan, operation: str) -> None:
    if plan.is_batched:
        raise InputError(f"{operation} requires unbatched rows: call it before batch")


def is_stored(node: Node) -> bool:
    """Whether the values of `node` are one array in memory, or are joined from one."""
    if isinstance(node, JoinNode):
        return is_stored(node.indirect_inputs[0])
    return isinstance(node, StoredNode) and (node.stored is not None or node.arrow_column is not None)


def compute_arrow(chunk: Chunk, node: Node) -> Any:
    if isinstance(node, ArrowReadNode):
        return node.read_arrow(chunk)
    return convert_to_arrow(isolate_values(chunk.context, node, chunk[node], is_output=True))


def expand_matches(matches: Any, is_matched: Any) -> Any:
    """Return a value for each element of `is_matched`: the next of `matches` where it is true, and otherwise null."""
    return (
        matches
        if len(matches) == len(is_matched) and is_matched.all()
        else matches.take(pa.array(is_matched.cumsum() - 1, mask=~is_matched))
    )


def _take_stored(node: Node, rows: Indices) -> Any:
    if isinstance(node, JoinNode):
        is_matched = (rows := node.matched_rows.take(rows)) >= 0
        return expand_matches(_take_stored(node.indirect_inputs[0], rows[is_matched]), is_matched)
    assert isinstance(node, StoredNode)
    if node.arrow_column is not None:
        return widen_offsets(node.arrow_column).take(rows)
    return widen_offsets(convert_to_arrow(take(node.stored, rows)))


def _compute_columns(plan: Plan, nodes: dict[str, Node], epoch: int, operation: str) -> tuple[dict[str, Any], Indices]:
    """Return the columns, and the source rows that they have."""
    order, inverse = plan.order, None
    if plan.options.on_error == "skip":  # A replacement would be a permanent duplicate.
        plan = replace(plan, options=replace(plan.options, on_error="omit"))
    elif order.source_layout and not order.is_mixed and order.get_layout() is None:
        # Storage order reads each block once.
        positions = np.argsort(order.compute_source_rows(epoch))
        plan, inverse = replace(plan, order=IndexOrder.from_positions(order, positions)), np.empty_like(positions)
        inverse[positions] = np.arange(len(positions))

    def convert_chunk(chunk: Chunk) -> tuple[Indices, dict[str, Any]]:
        arrays = {}
        for name, node in nodes.items() if len(chunk) else ():
            with _translate_conversion_errors(operation, name):
                arrays[name] = compute_arrow(chunk, node)
        return chunk.rows, arrays

    parts = compute_chunks(plan, list(nodes.values()), epoch, convert_chunk)
    rows, columns = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in parts)]), {}
    for name in nodes:
        with _translate_conversion_errors(operation, name):
            column = concatenate_arrow([arrays.pop(name) for _, arrays in parts if arrays])
            columns[name] = column if inverse is None else column.take(inverse)
    return columns, rows if inverse is None else rows[inverse]


@contextmanager
def _translate_conversion_errors(operation: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except CONVERSION_ERRORS as error:
        raise InputError(
            f"{operation}: the column {name!r} has no single Arrow type ({error!s:.200}); convert it with map"
        ) from None
