"""The `DataFrame` methods that configure, execute and inspect a plan."""

import operator
import pickle
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.consumption import trainers
from feedframe.dataframe.consumption.iteration import IterationMixin
from feedframe.dataframe.execution.executor import compute_column, iterate_rows
from feedframe.dataframe.output import explain, table_preview, tables
from feedframe.dataframe.output.schema import build_schema
from feedframe.dataframe.plan.logical_plan import StepKind
from feedframe.dataframe.plan.serialization import serialize_frame
from feedframe.dataframe.plan.step_recording import with_step
from feedframe.dataframe.state.profiler import Profile
from feedframe.dataframe.steps.rows.indexing import index_rows, validate_row_index
from feedframe.dataframe.steps.rows.take import PrefixOrder
from feedframe.dataframe.values.column_values import to_rows
from feedframe.dataframe.values.row import Row
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_choice, require_integer

if TYPE_CHECKING:
    from feedframe.dataframe.consumption.torch_dataset import FrameDataset

_PREVIEW_ROW_COUNT = 5
_PROFILED_BATCH_COUNT = 20
_PROFILED_ROW_COUNT = 1000


class ExecutionMixin(IterationMixin):
    schema = property(build_schema)
    to_arrow = tables.to_arrow
    to_pandas = tables.to_pandas
    value_counts = tables.value_counts

    def options(
        self,
        *,
        workers: int | None = None,
        prefetch: int | None = None,
        on_error: Literal["raise", "skip"] | None = None,
        max_skips: int | None = None,
        processes: int | None = None,
    ) -> Self:
        """Set the execution options. An argument that is None keeps its current value.

        Args:
            workers: The thread count. The default is the available cores, divided among the ranks on this machine.
                0 computes on the calling thread.
            prefetch: The number of batches, or chunks of rows, that are computed ahead of the consumer.
            on_error: "raise" (the default) or "skip", which replaces a failing row with another row of the frame,
                logs it and lists it in `skipped`.
            max_skips: The maximum number of skipped rows per epoch. The default is 1% of the rows, and at least 10.
            processes: The number of worker processes that run the pipeline, for many cores or for functions that hold
                the GIL. The default is 0, which uses only threads.

        Returns:
            A frame with the same row values and the same epoch counter.

        Raises:
            InputError: If a count is not an integer in its valid range, or `on_error` is unknown.

        Example:
            >>> frame = frame.options(workers=4, on_error="skip")
        """
        counts = {"workers": workers, "prefetch": prefetch, "max_skips": max_skips, "processes": processes}
        changes: dict[str, Any] = {}
        for name, count in counts.items():
            if count is not None:
                changes[name] = require_integer(name, count, minimum=1 if name == "prefetch" else 0)
        if on_error is not None:
            require_choice("on_error", on_error, ("raise", "skip"))
            changes["on_error"] = on_error
        return self.with_plan(replace(self.plan, options=replace(self.plan.options, **changes)))

    def __len__(self) -> int:
        return self.plan.order.length

    def __contains__(self, name: object) -> bool:
        """Whether the frame has a column `name`."""
        return isinstance(name, str) and name in self.plan.columns

    @overload
    def __getitem__(self, position: int | np.integer[Any]) -> Row: ...
    @overload
    def __getitem__(self, position: slice | Sequence[int] | NDArray[Any]) -> Self: ...
    def __getitem__(self, position: Any) -> Row | Self:
        """Compute the row at `position` in the next epoch, without advancing the epoch.

        A slice, a list of indices or a boolean mask instead selects rows as a new frame. As with `take`, they are
        those of epoch 0 in every epoch.
        """
        if isinstance(position, str):
            raise InputError(f"frame[index] returns a row. To read a column, use frame.column({position!r})")
        if isinstance(position, slice) or getattr(position, "ndim", isinstance(position, Sized)):
            return index_rows(self, position)
        validate_row_index(operator.index(position), len(self))
        position = operator.index(position) % len(self)
        trainers.validate_indexing(self)
        positions = range(position, position + 1)
        (row,) = iterate_rows(self.plan, self.next_epoch, positions, buffers=self.source_state.buffers)
        return row

    def column(self, name: str) -> Any:
        """Compute one column for all rows of the next epoch, without advancing the epoch.

        Args:
            name: The column name.

        Returns:
            A NumPy array if the values can be stacked, and otherwise a list.

        Raises:
            ColumnError: If the frame has no column `name`.

        Example:
            >>> DataFrame({"x": [1, 2, 3]}).column("x")
            array([1, 2, 3])
        """
        values = compute_column(self.plan, name, self.next_epoch)
        return values if isinstance(values, np.ndarray) else to_rows(values)

    def head(self, n: int = _PREVIEW_ROW_COUNT) -> Self:
        """Select the first rows of the next epoch, without advancing the epoch.

        Args:
            n: The maximum number of rows.

        Returns:
            A frame that is pinned to that epoch, and that prints as a table of its values.

        Raises:
            InputError: If `n` is not a non-negative integer.

        Example:
            >>> print(frame.head(3))
        """
        plan, epoch = self.plan, self.next_epoch
        order = PrefixOrder.from_parent(plan.order, require_integer("n", n, minimum=0), epoch)
        return with_step(self.epoch(epoch), StepKind.HEAD, f"head({n})", replace(plan, order=order), {"n": n})

    def to_dataset(self) -> "FrameDataset":
        """Wrap the frame as an iterable dataset for torch's `DataLoader`.

        The loader's workers partition the rows, and each loop takes the next epoch. The dataset shares the frame's
        values and epoch counter. After workers have run, `state_dict` raises, because the frame cannot observe how
        many of their batches the consumer has received.

        Returns:
            A `torch.utils.data.IterableDataset`.

        Raises:
            InputError: If `shard()` was called before the launcher started the other ranks.

        Example:
            >>> loader = DataLoader(frame.batch(64).to_dataset(), batch_size=None, num_workers=4)
        """
        from feedframe.dataframe.consumption.torch_dataset import FrameDataset

        return FrameDataset(self)

    def explain(self) -> str:
        """Describe the plan without computing any values.

        Returns:
            Text that lists the steps, marks those that are pruned or fused, and shows the execution options.

        Example:
            >>> print(frame.explain())
        """
        return explain.format_plan(self.plan)

    def profile(self, steps: int | None = None) -> Profile:
        """Time each stage over the first batches or rows of the next epoch, without advancing the epoch.

        The results are discarded immediately, so the consumer always waits. Use `profiling` to measure a real loop.

        Args:
            steps: The number of batches or rows to compute. The default is 20 batches, or 1,000 unbatched rows.

        Returns:
            The measurements, as a `Profile`.

        Raises:
            InputError: If `steps` is not a positive integer.

        Example:
            >>> print(frame.profile(50))
        """
        plan, profile = self.plan, Profile()
        default_step_count = _PROFILED_BATCH_COUNT if plan.is_batched else _PROFILED_ROW_COUNT
        positions = range(len(self))[: default_step_count if steps is None else require_integer("steps", steps)]
        rows = iterate_rows(plan, self.next_epoch, positions, None, profile, self.source_state.buffers)
        deque(profile.measure_iteration(rows), maxlen=0)
        return profile

    @contextmanager
    def profiling(self) -> Iterator[Profile]:
        """Profile the loops over this frame, or a derived one, that start inside a `with` block.

        Yields:
            A `Profile` that is updated as the loops run.

        Example:
            >>> with train.profiling() as profile:
            ...     for batch in train:
            ...         step(batch)
            >>> print(profile.waiting_share)
        """
        pipeline, profile = self.pipeline, Profile()
        outer_profiles = {derived: derived.profile for derived in pipeline.iterate_derived()}
        for derived in outer_profiles:
            derived.profile = profile
        try:
            yield profile
        finally:
            for derived in pipeline.iterate_derived():
                derived.profile = outer_profiles.get(derived, outer_profiles[pipeline])

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (serialize_frame(self),)

    def __repr__(self) -> str:
        return table_preview.format_text_table(self, len(self)) if self._is_head else explain.format_summary(self.plan)

    def _repr_html_(self) -> str:
        default_row_count = 1 if self.plan.is_batched else _PREVIEW_ROW_COUNT
        return table_preview.format_html_table(self, len(self) if self._is_head else default_row_count)

    @property
    def _is_head(self) -> bool:
        return self.plan.steps[-1].kind is StepKind.HEAD
