"""`combine` and `reduce`, the two ccv operations that aggregate several rows into one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from feedframe.dataframe.execution.batch_builder import compute_group_sizes, get_group_row_keys
from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.execution.scheduler import Scheduler
from feedframe.dataframe.plan.column import Column, Role
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import StepKind
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints, create_chunk_limit
from feedframe.dataframe.plan.row_order import GroupOrder
from feedframe.dataframe.plan.step_recording import create_batching, describe_call, record_step, step
from feedframe.dataframe.steps.batches.batch import batch
from feedframe.dataframe.steps.columns.user_function import call_function, to_arguments
from feedframe.dataframe.values.column_values import Values, as_numpy_rows, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.rendering.cpu_renderer import Layout
from feedframe.ops.runtime.lazy_imports import is_tensor, torch
from feedframe.ops.validation import normalize_names, require_integer


@record_step(StepKind.DELIVERY)
def combine[Frame: FrameBase](
    self: Frame,
    batch_count: int,
    group_count: int = 1,
    layout: Layout = "NCHW",
    *,
    dtype: torch.dtype | str | None = None,
    ragged: str | Iterable[str] = (),
    images: str | Iterable[str] | None = None,
) -> Frame:
    """Collate rows for several devices: each column becomes a tuple of `group_count` batches.

    The last tuple is filled by repeating its rows. The added column `valid` is false for the repeats.

    Args:
        batch_count: The number of rows per batch.
        group_count: The number of batches per tuple.
        layout: The axis order of images: "NCHW" or "NHWC".
        dtype: The dtype of images. Floating-point images are on the 0..1 scale until they are normalized.
        ragged: Columns to return as lists instead of stacking them.
        images: The columns to which `layout` and `dtype` apply. The default is the results of image steps, and
            rank-3 values whose last axis has at most 4 elements.

    Returns:
        A new frame whose values are tuples of batches.

    Raises:
        InputError: If an argument is invalid or, during iteration, if the values of a column cannot be stacked.

    Example:
        >>> left, right = frame.combine(32, 2)[0]["image"]
    """
    size, group_count = require_integer("batch_count", batch_count), require_integer("group_count", group_count)
    images = None if images is None else normalize_names(images)
    options: dict[str, Any] = {"dtype": dtype, "ragged": normalize_names(ragged), "images": images}
    plan = batch(self, size * group_count, layout, last="wrap", **options).plan

    group_slices = [slice(start, start + size) for start in range(0, size * group_count, size)]

    def split_batch(values: Any) -> Any:
        return values.tensor_split(group_count) if is_tensor(values) else tuple(values[rows] for rows in group_slices)

    def split_views(views: list[Any]) -> Any:
        return tuple(map(list, zip(*map(split_batch, views), strict=True)))

    def create_column(column: Column) -> Column:
        split = split_views if column.role == "views" else split_batch

        def compute(chunk: Chunk, batches: Values) -> Values:
            return list(map(split, to_rows(batches)))

        hints = SchedulingHints(is_lightweight=True)
        return replace(column, node=Node(NodeKind.COMBINE, "combine", compute, (column.node,), hints=hints))

    columns = {name: create_column(column) for name, column in plan.columns.items()}
    batching = create_batching(self.plan, combine, batch_count=size, group_count=group_count, layout=layout, **options)
    return self.with_plan(replace(plan, columns=columns, batching=batching))


@step
def reduce[Frame: FrameBase](self: Frame, fn: Callable[[list[Any]], Any], size: int) -> Frame:
    """Aggregate each group of `size` consecutive rows into one row.

    The last group may be smaller. An earlier `shuffle` changes the members of the groups, and a later one changes
    only their order.

    Args:
        fn: Called for each column with the list of a group's values.
        size: The number of rows per group.

    Returns:
        A new frame with one row per group.

    Raises:
        InputError: If `fn` is not callable or `size` is not a positive integer.

    Example:
        >>> [int(row["x"]) for row in DataFrame({"x": range(2, 10)}).reduce(sum, 3)]
        [9, 18, 17]
    """
    plan = self.plan
    if not callable(fn):
        raise InputError(f"reduce takes a function and then a size, as in reduce(sum, 3), but got {fn!r:.60}")
    size, operation = require_integer("size", size), describe_call("reduce", fn)
    sources = [column.node for column in plan.columns.values()]

    def compute_members(chunk: Chunk) -> list[dict[Node, list[Any]]]:
        """Evaluate all required columns of the member rows together, so that shared nodes run once."""
        context = chunk.context
        required_nodes = tuple(node for node in sources if node in context.execution_plan.required_nodes)

        def get_values(_offset: int, part: Chunk) -> dict[Node, list[Any]]:
            return {node: list(to_arguments(context, node, part[node])) for node in required_nodes}

        member_keys = get_group_row_keys(context.execution_plan.get_order(plan.order), chunk.keys, size)
        return Scheduler(context, plan, required_nodes).map_chunks(member_keys, get_values)

    def compute(source: Node, chunk: Chunk) -> Values:
        parts = chunk.get_or_compute(compute_members, lambda: compute_members(chunk))
        values = chain.from_iterable(part[source] for part in parts)
        group_sizes = compute_group_sizes(chunk.context.execution_plan.get_order(plan.order), chunk.rows, size).tolist()
        groups = [list(islice(values, group_size)) for group_size in group_sizes]
        results = call_function(operation, chunk, fn, [groups])
        return results if plan.is_batched else as_numpy_rows(results)

    def reduce_column(column: Column) -> Column:
        max_row_count = max(1, create_chunk_limit([column.node])({}) // size)
        hints = SchedulingHints(max_chunk_rows=max_row_count, calls_user_code=True)
        compute_column = partial(compute, column.node)
        node = Node(NodeKind.COMPUTE, operation, compute_column, indirect_inputs=(column.node,), hints=hints)
        role: Role = "plain" if column.role == "plain" else "not-an-image"
        return Column(node, role, is_normalized=column.is_normalized, replaced_sizes=column.latest_sizes)

    order = GroupOrder.from_members(plan.order, "reduce", size)
    columns = {name: reduce_column(column) for name, column in plan.columns.items()}
    # The dataset annotations describe single images, so they do not apply to groups.
    grouped = replace(plan, order=order, columns=columns, annotations=None, rng_salt=order.rank)
    return self.with_plan(replace(grouped, global_rows_per_step=plan.global_rows_per_step * size))
