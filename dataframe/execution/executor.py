"""Runs a plan, and delivers its rows or one of its columns."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from itertools import repeat
from time import perf_counter

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.execution.isolation import isolate_values
from feedframe.dataframe.execution.process_client import ProcessClient
from feedframe.dataframe.execution.scheduler import Scheduler
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, StoredNode
from feedframe.dataframe.plan.planner import build_execution_plan
from feedframe.dataframe.plan.process_partition import find_process_groups
from feedframe.dataframe.plan.row_order import SequentialOrder
from feedframe.dataframe.state.loop_progress import LoopProgress
from feedframe.dataframe.state.profiler import Profile
from feedframe.dataframe.values.column_values import Values, concatenate, take, to_rows
from feedframe.dataframe.values.row import Row
from feedframe.ops.numeric import is_numeric_dtype
from feedframe.ops.runtime.gpu import synchronize_consumer_stream
from feedframe.ops.runtime.memory import BufferPool


def iterate_rows(
    plan: Plan,
    epoch: int,
    positions: range,
    progress: LoopProgress | None = None,
    profile: Profile | None = None,
    buffers: BufferPool | None = None,
) -> Generator[Row]:
    """Yield the rows of `epoch` at `positions`. `progress` counts rows when they are yielded, not when computed."""
    if progress is None and profile is None:  # Indexing and previews would not amortize sending the plan.
        plan = replace(plan, options=replace(plan.options, processes=0))
    progress = progress or LoopProgress(len(positions), plan.global_rows_per_step, 0)
    execution_plan = build_execution_plan(plan, stride=positions.step)
    context = ExecutionContext(execution_plan, profile, buffers, len(positions) * plan.global_rows_per_step)
    gpus, sizer = execution_plan.gpus, execution_plan.output_sizer

    def compute_rows(chunk: Chunk) -> list[Row]:
        if not len(chunk):  # An export has omitted all of its rows.
            return []
        start_time = perf_counter()
        rows = _build_rows(chunk, plan.columns)
        if sizer:
            # A request to a process also waits in a queue, so the process measures its own durations.
            seconds = perf_counter() - start_time if execution_plan.is_timed and not context.remote_nodes else 0
            sizer.update_estimate(context.estimates, len(rows), [rows], seconds)
        return rows

    chunks = _create_scheduler(context, plan).iterate_chunks(epoch, positions, compute_rows, progress.skipped)
    try:
        for rows in chunks:
            rows.reverse()
            while rows:  # Drop the reference to each yielded row, so that its memory can be reused.
                progress.consumed_count += 1
                yield synchronize_consumer_stream(rows.pop(), gpus) if gpus else rows.pop()
    except BaseException:
        context.buffers.release()
        raise
    else:
        context.buffers.release(only_unused=True)  # Retain the other buffers to avoid page faults in the next epoch.
    finally:
        chunks.close()


def compute_column(plan: Plan, name: str, epoch: int) -> Values:
    node = plan.get_column(name).node
    array = node.stored if isinstance(node, StoredNode) else None
    if isinstance(array, np.ndarray) and is_numeric_dtype(array.dtype) and array.ndim == 1:
        is_source_order = isinstance(plan.order, SequentialOrder)
        return array.copy() if is_source_order else take(array, plan.order.compute_source_rows(epoch))

    def compute_values(chunk: Chunk) -> Values:
        return _compute_output(chunk, node)

    parts = compute_chunks(plan, [node], epoch, compute_values)
    return concatenate(parts) if parts else []


def compute_chunks[Result](plan: Plan, nodes: list[Node], epoch: int, task: Callable[[Chunk], Result]) -> list[Result]:
    """Return `task(chunk)` for each chunk of `epoch` in order. `task` may evaluate `nodes`."""
    context = ExecutionContext(build_execution_plan(plan, nodes))
    parts = list(_create_scheduler(context, plan).iterate_chunks(epoch, range(plan.order.length), task, []))
    if gpus := context.execution_plan.gpus:
        synchronize_consumer_stream(parts, gpus)
    return parts


def _create_scheduler(context: ExecutionContext, plan: Plan) -> Scheduler:
    if groups := find_process_groups(context.execution_plan):
        context.remote_nodes = ProcessClient(context, plan, groups)
    return Scheduler(context, plan, context.execution_plan.outputs)


def _compute_output(chunk: Chunk, node: Node) -> Values:
    context = chunk.context
    if context.remote_nodes and node in context.remote_nodes and context.execution_plan.consumer_counts[node] == 1:
        return chunk[node]  # The worker process has isolated it.
    return isolate_values(context, node, chunk[node], is_output=True)


def _build_rows(chunk: Chunk, columns: Mapping[str, Column]) -> list[Row]:
    nodes = [column.node for column in columns.values()]
    values = [to_rows(_compute_output(chunk, node)) for node in nodes]
    rows = list(map(Row, map(zip, repeat(list(columns)), zip(*values, strict=True))))
    transforms = {name: chunk[column.source_transform] for name, column in columns.items() if column.source_transform}
    if transforms:
        for row, *row_transforms in zip(rows, *map(to_rows, transforms.values()), strict=True):
            row.source_transforms = dict(zip(transforms, row_transforms, strict=True))
    return rows
