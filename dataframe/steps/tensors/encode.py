"""The `encode` step, which converts class names to indices."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from itertools import chain, filterfalse, repeat
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.execution.executor import compute_column
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import JoinNode, Node, NodeKind, StoredNode, collect_dependencies
from feedframe.dataframe.plan.planner import build_execution_plan
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.sources.memory import create_source_node
from feedframe.dataframe.steps.tensors.value_dispatch import Flat, create_rowwise_node
from feedframe.dataframe.values.column_values import Ragged, Values, compute_offsets, to_rows
from feedframe.dataframe.values.string_array import StringArray
from feedframe.ops.errors import InputError

_STORED_CHUNK_ROWS = 1 << 16
_SEQUENCE_TYPES = (list, tuple, np.ndarray)


@row_step
def encode[Frame: FrameBase](
    self: Frame, column: str, classes: Iterable[Any] | None = None, *, into: str | None = None
) -> Frame:
    """Replace each class name, or list of names, by its int64 index, and set `frame.classes`.

    Args:
        column: The column of class names.
        classes: The class names in index order. The default is the sorted values of the entire source, so all
            splits and ranks use the same indices.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the encoded column.

    Raises:
        InputError: If `classes` has duplicates, if a value is missing or not in `classes`, or if `column` is random
            and `classes` is None.

    Example:
        >>> DataFrame.from_csv("train.csv").encode("breed")
    """
    plan = self.plan
    source = plan.get_column(column)
    if isinstance(classes, str | set | frozenset) or not isinstance(classes, Iterable | None):
        raise InputError(f"classes must be a list of names, in their order, but is {classes!r:.60}")
    stored = source.node.stored if isinstance(source.node, StoredNode) else None
    dictionary = stored.dictionary_encode() if isinstance(stored, StringArray) else None
    get_distinct = cache(lambda: _collect_distinct_values(plan, source.node) if dictionary is None else dictionary[0])
    class_values = _sort_classes(source.node, column, get_distinct) if classes is None else classes
    names = tuple(map(_format_class_name, class_values))
    class_indices: dict[Any, int] = {name: index for index, name in enumerate(names)}
    if len(class_indices) < len(names):
        duplicate = next(name for index, name in enumerate(names) if class_indices[name] != index)
        raise InputError(f"classes must be unique, but {duplicate!r} occurs twice")

    def encode_values(chunk: Chunk, values: Values) -> Flat:
        items, offsets = _flatten_values(values)
        present_values = filterfalse(_is_missing, set(items))
        lookup = {value: class_indices.get(_format_class_name(value), -1) for value in present_values}
        indices = np.fromiter(map(lookup.get, items, repeat(-1)), np.int64, len(items))
        if indices.min(initial=0) < 0:
            raise _create_unknown_class_error(column, items[indices.argmin()], names)
        return indices if offsets is None else Ragged(indices, offsets)

    node = create_rowwise_node(plan, "encode", source.node, encode_values)
    if dictionary is not None and class_indices.keys() >= set(dictionary[0]):
        # Encode the dictionary here, so that no Python string is created per row.
        table = np.array([class_indices[value] for value in dictionary[0]], np.int64)
        node = replace(create_source_node(column, table.take(dictionary[1])), kind=NodeKind.COMPUTE, label="encode")
    encoded = Column(node, source.role, source.image_column, classes=names)
    frame = self.with_plan(replace(plan.with_columns({into or column: encoded}), classes=names))
    is_checkable = classes is not None and source.node.kind is NodeKind.SOURCE and plan.options.on_error == "raise"
    if is_checkable and any(
        _is_missing(value) or _format_class_name(value) not in class_indices for value in get_distinct()
    ):
        compute_column(frame.plan, into or column, 0)  # Raises here if an invalid value is in a row of this frame.
    return frame


def _create_unknown_class_error(column: str, value: Any, names: tuple[str, ...]) -> InputError:
    if _is_missing(value):
        return InputError(f"a value is missing from column {column!r}; filter such rows out first")
    preview = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return InputError(f"{value!r} in column {column!r} is not among the classes {preview}")


def _is_missing(value: Any) -> bool:
    return value is None or value != value


def _format_class_name(value: Any) -> str:
    """Format 3.0 as "3", because pandas converts an integer column with missing values to floats."""
    return str(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)


def _flatten_values(values: Values) -> tuple[list[Any], Any]:
    """Return all items, and the row offsets if the rows are lists."""
    if isinstance(values, Ragged):
        return values.items.tolist(), values.offsets
    rows = values.tolist() if isinstance(values, np.ndarray) else to_rows(values)
    if not any(issubclass(row_type, _SEQUENCE_TYPES) for row_type in set(map(type, rows))):
        return rows, None
    lists = [row if isinstance(row, _SEQUENCE_TYPES) else [] if row is None else [row] for row in rows]
    return list(chain.from_iterable(lists)), compute_offsets(list(map(len, lists)))


def _collect_distinct_values(plan: Plan, node: Node) -> set[Any]:
    """Scan all source rows, including those that the frame does not select."""
    row_count = plan.order.source_length
    while isinstance(node, JoinNode):  # Otherwise the classes would depend on the rows that were joined.
        row_count, node = node.other_source_length, node.indirect_inputs[0]
    context = ExecutionContext(build_execution_plan(plan, [node]))
    is_stored = node.kind is NodeKind.SOURCE
    chunk_size = _STORED_CHUNK_ROWS if is_stored else context.execution_plan.get_chunk_rows(context.estimates)

    def scan_chunk(start: int) -> set[Any]:
        keys = RowKeys.from_positions(np.arange(start, min(start + chunk_size, row_count)), epoch=0)
        try:
            return set(_flatten_values(Chunk(context, keys)[node])[0])
        except TypeError as error:
            raise InputError(f"encode takes names or numbers, or lists of them ({error})") from None

    try:
        return set().union(*context.map(scan_chunk, range(0, row_count, chunk_size)))
    finally:
        context.stop()


def _sort_classes(node: Node, column: str, get_distinct: Callable[[], Iterable[Any]]) -> list[Any]:
    if any(dependency.is_random for dependency in collect_dependencies([node])):
        raise InputError(f"column {column!r} is random, so its classes cannot be listed; pass classes=[...]")
    values = [value for value in get_distinct() if not _is_missing(value)]
    return sorted(values, key=lambda value: (isinstance(value, str), value))
