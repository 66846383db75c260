"""The `DataFrame` methods that iterate epochs, and that save and restore the position within one."""

import dis
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Self

from feedframe.dataframe.consumption import trainers
from feedframe.dataframe.consumption.resuming import format_state, parse_state, plan_loop
from feedframe.dataframe.execution.executor import iterate_rows
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.state.loop_progress import EpochPosition, LoopProgress, Skip
from feedframe.dataframe.state.pipeline import Loop
from feedframe.dataframe.values.row import Row
from feedframe.ops.validation import require_integer


class IterationMixin(FrameBase):
    def __iter__(self) -> Iterator[Row]:
        """Iterate the next epoch, or the rest of a restored one. The epoch is selected at the first `next` call."""
        return iterate_epoch(self)

    def epoch(self, number: int) -> Self:
        """Pin the frame to one epoch.

        Args:
            number: The epoch number, from 0.

        Returns:
            A frame that yields this epoch in every loop. Iterating it does not change the original frame's state.

        Raises:
            InputError: If `number` is not a non-negative integer.

        Example:
            >>> first_row = frame.shuffle().epoch(3)[0]
        """
        pipeline = self.pipeline.pin(require_integer("epoch", number, minimum=0))
        return self.with_plan(self.plan, pipeline)

    def set_epoch(self, number: int) -> None:
        """Make the next loop over this frame, and over each derived frame, start at the beginning of an epoch.

        Args:
            number: The epoch number, from 0.

        Raises:
            InputError: If `number` is not a non-negative integer, or the frame is pinned to another epoch.

        Example:
            >>> train.set_epoch(5)
        """
        self.pipeline.reset(EpochPosition(require_integer("epoch", number, minimum=0)))

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the first row that the consumer has not received. Prefetched rows are not counted.

        A frame that was not iterated itself returns the state of the one derived pipeline that was.

        Returns:
            A JSON-serializable dict for `load_state_dict`.

        Raises:
            InputError: If several derived pipelines were iterated, or a `DataLoader` with workers has read the frame.

        Example:
            >>> torch.save({"model": model.state_dict(), "data": train.state_dict()}, "checkpoint.pt")
        """
        return format_state(self.plan, self.pipeline.get_resume_position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop resume at a saved position, without computing the earlier batches.

        If the number of ranks has changed, the rows that no rank had received are divided among the current ranks.

        Args:
            state: The result of `state_dict`, from any rank.

        Raises:
            InputError: If `state` is invalid, or was saved with a different row count or seed.

        Example:
            >>> train.load_state_dict(checkpoint["data"])
            >>> for epoch in range(checkpoint["data"]["epoch"], 90):
            ...     for batch in train:
            ...         step(batch)
        """
        position = parse_state(self.plan, state)
        self.pipeline.reset(position)
        if state["world_size"] != self.plan.world_size:
            trainers.adjust_lightning_progress(self.plan, position)

    @property
    def skipped(self) -> list[Skip]:
        """The rows that `on_error="skip"` replaced in the latest loop, as (row, replacement, error) tuples."""
        return [skip for pipeline in self.pipeline.find_iterated() for skip in pipeline.get_skips()]


def iterate_epoch(frame: FrameBase, count_received: Callable[[int], int] = int) -> Iterator[Row]:
    """Validate `frame` immediately, and start the loop at the first `next` call. See `Loop.count_received`."""
    trainers.validate_ranks(frame.plan)
    next_position = frame.pipeline.get_next_position()
    plan, trainer_position = trainers.follow_lightning(frame.plan, next_position)
    plan_loop(plan, trainer_position or next_position)
    return _generate_rows(frame.with_plan(plan), trainer_position, count_received)


def _generate_rows(
    frame: FrameBase, trainer_position: EpochPosition | None, count_received: Callable[[int], int]
) -> Generator[Row]:
    pipeline, profile = frame.pipeline, frame.pipeline.profile
    start = pipeline.apply_pin(trainer_position) if trainer_position else pipeline.get_next_position()
    plan, start, positions = plan_loop(frame.plan, start)
    progress = LoopProgress(plan.order.length, plan.global_rows_per_step, positions.start)
    loop = Loop(start, progress, _is_called_by_for_statement(), count_received)
    pipeline.start_loop(loop)
    try:
        rows = iterate_rows(plan, start.epoch, positions, progress, profile, frame.source_state.buffers)
        yield from profile.measure_iteration(rows) if profile else rows
        loop.is_exhausted = True
    finally:
        pipeline.close_loop(loop)


def _is_called_by_for_statement() -> bool:
    """Whether the generator that calls this was resumed by a `for` statement, rather than by `next`."""
    consumer = sys._getframe(1).f_back
    return consumer is not None and dis.opname[consumer.f_code.co_code[consumer.f_lasti]] == "FOR_ITER"
