"""The adapter from a frame to torch's `DataLoader`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch.utils.data import IterableDataset, get_worker_info

from feedframe.dataframe.consumption import trainers
from feedframe.dataframe.consumption.iteration import IterationMixin, iterate_epoch
from feedframe.dataframe.consumption.resuming import plan_loop
from feedframe.dataframe.execution.executor import iterate_rows
from feedframe.dataframe.state.loop_progress import EpochPosition
from feedframe.dataframe.values.row import Row


class FrameDataset(IterableDataset[Row]):
    """Each worker has a copy of the dataset, and computes every n-th row of the epoch."""

    def __init__(self, frame: IterationMixin) -> None:
        trainers.validate_sharding(frame.plan)
        self._frame = frame
        self._worker_epochs = frame.pipeline.get_worker_epochs()
        self._iterator_count = 0
        """The number of times that this copy has been iterated in a worker."""
        self._is_position_external = False
        """Whether a trainer sets the workers' position before each epoch, so that loops do not advance it."""

    def __len__(self) -> int:
        if get_worker_info() is None:
            self._is_position_external |= trainers.attach_to_lightning(self._frame, self)
        return self._frame.plan.order.length

    def set_epoch(self, number: int) -> None:
        plan, (loader, is_iterating) = self._frame.plan, trainers.find_accelerate_loader()
        if loader is None:
            self._frame.set_epoch(number)
            return
        position = self._frame.pipeline.get_next_position()
        trainers.validate_accelerate_loader(plan, loader, position)
        # Accelerate calls this before each loop with a counter that its checkpoints do not restore.
        if not is_iterating and number != position.epoch and self._frame.pipeline.pinned_epoch is None:
            self._frame.pipeline.reset(EpochPosition(number))
        elif is_iterating and loader.skip_batches and position.row_count:
            self._frame.pipeline.reset(EpochPosition(position.epoch))  # The loader skips those rows itself.

    def __iter__(self) -> Iterator[Row]:
        plan, worker = self._frame.plan, get_worker_info()
        if worker is None:
            loader, _ = trainers.find_accelerate_loader()
            return iterate_epoch(self._frame, int if loader is None else partial(trainers.count_received_steps, loader))
        trainers.validate_sharding(plan)
        # The workers of one iterator share a base seed, which persistent workers keep for later iterators.
        self._iterator_count += 1
        key = worker.seed - worker.id, self._iterator_count
        start = self._worker_epochs.join_iterator(key, worker.num_workers, not self._is_position_external)
        plan, start, positions = plan_loop(plan, self._frame.pipeline.apply_pin(start))
        positions = positions[worker.id :: worker.num_workers]
        # The DataLoader's processes already occupy the cores.
        serial_plan = replace(plan, options=replace(plan.options, workers=0, processes=0))
        return iterate_rows(serial_plan, start.epoch, positions, buffers=self._frame.source_state.buffers)
