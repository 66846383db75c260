"""Splits rows into chunks, runs them on the worker threads, and recovers from their errors."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext, LoopCursor
from feedframe.dataframe.execution.error_recovery import compute_or_replace, record_skips
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, create_chunk_limit
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.state.loop_progress import Skip
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.thread_pool import ThreadPool, is_worker_thread


class _CoalescedChunkError(Exception):
    """Its arguments are the original error and the positions of the batches in the failed chunk."""


@dataclass(frozen=True, eq=False)
class Scheduler:
    """Schedules the computation of `nodes` on rows of `plan`, within `context`."""

    context: ExecutionContext
    plan: Plan
    nodes: tuple[Node, ...]

    def map_chunks[Result](self, keys: RowKeys, task: Callable[[int, Chunk], Result]) -> list[Result]:
        """Return `task(offset in keys, chunk)` for each chunk of `keys`. Idle workers compute some of the chunks."""
        limit = self.context.get_or_compute((create_chunk_limit, self.nodes), lambda: create_chunk_limit(self.nodes))
        chunk_size = limit(self.context.estimates)

        def compute_chunk(start: int) -> Result:
            chunk_keys = keys[start : start + chunk_size]
            return compute_or_replace(self.context, self.plan, self.nodes, chunk_keys, partial(task, start))

        return self.context.map(compute_chunk, range(0, len(keys), chunk_size))

    def iterate_chunks[Result](
        self, epoch: int, positions: range, task: Callable[[Chunk], Result], skipped: list[Skip]
    ) -> Generator[Result]:
        """Yield `task(chunk)` for each chunk of `positions` in order, with prefetching, and then stop the context."""
        context, execution_plan = self.context, self.context.execution_plan
        cursor = context.cursor = LoopCursor(self.plan.order, epoch, positions)

        def compute_chunk(chunk_positions: range) -> tuple[Result, Iterable[Skip]]:
            remaining = range(chunk_positions.start, positions.stop, positions.step)
            if remaining.start > cursor.positions.start:  # Chunks may start out of order.
                cursor.positions = remaining
            indices = np.arange(chunk_positions.start, chunk_positions.stop, chunk_positions.step)
            keys = self.plan.order.resolve(RowKeys.from_positions(indices, epoch))
            chunk_context = context if context.options.on_error == "raise" else context.with_local_skips()
            try:
                result = compute_or_replace(chunk_context, self.plan, self.nodes, keys, task)
            except InputError as error:
                if execution_plan.is_coalescing and len(chunk_positions) > 1:
                    raise _CoalescedChunkError(error, chunk_positions) from None
                raise
            return result, chunk_context.skips.values()

        def report_skips(outcome: tuple[Result, Iterable[Skip]]) -> Result:
            result, skips = outcome
            record_skips(self.plan, skips, skipped)
            return result

        ranges = self._split_positions(positions)
        # A worker that waited for other workers could deadlock.
        if context.thread_pool is None or self._get_chunk_rows(positions) >= len(positions) or is_worker_thread():
            results = (compute_chunk(chunk_positions) for chunk_positions in ranges)
        else:
            results = _prefetch_results(context.thread_pool, compute_chunk, ranges, execution_plan.prefetch_depth)
        try:
            try:
                yield from map(report_skips, results)  # Unlike a loop variable, this retains no result.
                return
            except _CoalescedChunkError as failure:
                error, failed_positions = failure.args
            # Recompute one batch at a time, so that the batches before the failing one are yielded.
            for position in failed_positions[:-1]:
                yield report_skips(compute_chunk(range(position, position + 1)))
            raise error
        finally:
            results.close()
            context.stop()

    def _get_chunk_rows(self, positions: range) -> int:
        """Return the planned chunk size, limited so that `positions` has a chunk for every thread."""
        execution_plan = self.context.execution_plan
        rows_per_thread = ceil_divide(len(positions), max(1, execution_plan.thread_count))
        return min(execution_plan.get_chunk_rows(self.context.estimates), rows_per_thread)

    def _split_positions(self, positions: range) -> Iterator[range]:
        remaining = positions
        while remaining:
            # Smaller chunks at the end let the threads finish together.
            row_count = max(self._get_chunk_rows(remaining), self._get_chunk_rows(positions) // 2)
            yield remaining[:row_count]
            remaining = remaining[row_count:]


def _prefetch_results[Result](
    pool: ThreadPool, task: Callable[[range], Result], items: Iterator[range], depth: int
) -> Generator[Result]:
    """Yield `task(item)` for each item in order, with up to `depth` later items submitted to `pool`."""
    in_flight: deque[tuple[range, Future[Result]]] = deque()
    cancelled: deque[range] = deque()
    try:
        while True:
            while len(in_flight) <= depth and (item := cancelled.popleft() if cancelled else next(items, None)):
                in_flight.append((item, pool.submit(task, item)))
            if not in_flight:
                return
            # If other loops' tasks occupy every worker, they may be blocked on this thread, so compute here.
            if not pool.wait_until_started(in_flight[0][1]):
                while in_flight and in_flight[-1][1].cancel():
                    cancelled.appendleft(in_flight.pop()[0])
            yield in_flight.popleft()[1].result() if in_flight else task(cancelled.popleft())
    finally:
        while in_flight:
            in_flight.pop()[1].cancel()
