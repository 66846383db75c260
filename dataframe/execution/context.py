"""Computes columns for a chunk of rows, running each node once."""

import copy
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.shared_reads import find_row_runs
from feedframe.dataframe.plan.node import ChunkEstimates, Node
from feedframe.dataframe.plan.planner import ExecutionPlan
from feedframe.dataframe.plan.row_order import RowKeys, RowOrder
from feedframe.dataframe.state.loop_progress import Skip
from feedframe.dataframe.state.profiler import Profile
from feedframe.dataframe.values.column_values import Values, take
from feedframe.ops.errors import InputError
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.runtime.memory import BufferPool
from feedframe.ops.runtime.thread_pool import CancellationToken, get_shared_thread_pool
from feedframe.ops.runtime.torch_modes import apply_torch_modes, get_torch_modes


class RowError(InputError):
    """Raised when a step fails on one row. The original exception is its `__cause__`."""

    def __init__(self, operation: str, row: int, error: BaseException | str) -> None:
        cause = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        super().__init__(f"{operation} failed on row {row}: {cause}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


@dataclass(eq=False)
class LoopCursor:
    """The rows that a loop has yet to compute, for sources that read ahead."""

    order: RowOrder
    epoch: int
    positions: range
    """From the most recently started chunk to the end of the loop."""


class RemoteNodes(Protocol):
    """The nodes that worker processes compute. See `process_client.py`."""

    def __contains__(self, node: Node) -> bool: ...

    def compute_group(self, chunk: Chunk, node: Node) -> dict[Node, Values]: ...

    def close(self) -> None: ...


class ExecutionContext:
    """The state that all chunks of one execution of a plan share."""

    def __init__(
        self,
        execution_plan: ExecutionPlan,
        profile: Profile | None = None,
        buffers: BufferPool | None = None,
        row_count: int = sys.maxsize,
    ) -> None:
        self.execution_plan, self.options, self.profile = execution_plan, execution_plan.options, profile
        self.row_count = row_count
        """An upper bound on the number of unbatched rows that the consumer receives."""
        self.skips: dict[tuple[int, ...], Skip] = {}
        self.buffers = buffers or BufferPool()
        self.thread_pool = get_shared_thread_pool(execution_plan.thread_count) if execution_plan.thread_count else None
        self.token = CancellationToken()
        self.torch_modes = get_torch_modes()
        """The consumer's grad and autocast modes at the start. User functions run under them on every thread."""
        self.estimates: ChunkEstimates = {}
        self.cursor: LoopCursor | None = None
        self.remote_nodes: RemoteNodes | None = None
        self.file_bytes, self.max_file_bytes = 0, sys.maxsize
        """The size of the opened image files, and its limit. Only spans set one, because they can retry in slices."""
        self._memo: dict[Hashable, Any] = {}

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Memoize `compute()` under `key`. Concurrent threads may each call it, but all receive the same result."""
        if key not in self._memo:
            self._memo.setdefault(key, compute())
        return self._memo[key]  # type: ignore[no-any-return]

    def with_local_skips(self) -> Self:
        """Return a copy with empty `skips`, so that a chunk's skips are reported when the consumer reaches it."""
        local_context = copy.copy(self)
        local_context.skips = {}
        return local_context

    def call_timed[Result](self, stage: str, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.profile.call_timed(stage, function, *arguments) if self.profile else function(*arguments)

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to `items` on the calling thread and on any idle workers."""
        pool, profile = self.thread_pool, self.profile
        if pool is None or len(items) < 2:
            return [function(item) for item in items]
        if profile is None:
            return pool.map(function, items, self.token)
        stage = profile.current_stage
        return profile.call_timed(None, pool.map, partial(profile.call_timed, stage, function), items, self.token)

    def stop(self) -> None:
        """Cancel running tasks at their next node or user function call, and release the thread pool."""
        self.token.cancel()
        if self.remote_nodes:
            self.remote_nodes.close()
        self.thread_pool = None


class Chunk:
    """A set of rows and the values computed for them so far. It is not thread-safe."""

    def __init__(self, context: ExecutionContext, keys: RowKeys, values: dict[Any, Values] | None = None) -> None:
        self.context, self.keys = context, keys
        self._memo: dict[Hashable, Any] = values or {}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def rows(self) -> NDArray[np.int64]:
        return self.keys.rows

    def __getitem__(self, node: Node) -> Values:
        if (remote_nodes := self.context.remote_nodes) and node in remote_nodes and node not in self._memo:
            self._memo.update(remote_nodes.compute_group(self, node).items())
        if node not in self._memo:
            context, inputs = self.context, [self[input_node] for input_node in node.inputs]
            context.token.raise_if_cancelled()
            if node in context.execution_plan.shared_reads and (runs := find_row_runs(self.keys)):
                inputs = [take(input_values, runs.starts) for input_values in inputs]
                values = runs.expand_values(Chunk(context, self.keys[runs.starts])._compute_node(node, inputs))
            else:
                values = self._compute_node(node, inputs)
            if isinstance(values, Recipe) and context.execution_plan.consumer_counts[node] > 1:
                values = values.with_shared_sources()
            self._memo[node] = values
        return self._memo[node]  # type: ignore[no-any-return]

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Memoize `compute()` under `key`, for results that several nodes share."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]  # type: ignore[no-any-return]

    def generate_uniform(self, rng_key: int, count: int) -> NDArray[np.float64]:
        return self.keys.generate_uniform(rng_key, count)

    def _compute_node(self, node: Node, inputs: list[Values]) -> Values:
        context = self.context
        with apply_torch_modes(context.torch_modes) if node.hints.calls_user_code else nullcontext():
            values = context.call_timed(node.label, node.compute, self, *inputs)
        if context.profile and isinstance(values, Recipe):
            values = context.profile.with_timed_decoding(values)
        return values


@contextmanager
def attribute_error_to_row(operation: str, chunk: Chunk, retry: Callable[[NDArray[np.int64]], Any]) -> Iterator[None]:
    """If the block raises `InputError`, call `retry` on each position and raise `RowError` for the failing row."""
    try:
        yield
    except InputError:
        for position, row in enumerate(chunk.rows.tolist()):
            try:
                retry(np.array([position]))
            except InputError as error:
                raise RowError(operation, row, error) from error
        raise
