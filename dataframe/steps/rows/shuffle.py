"""The `shuffle` step, which permutes the rows in each epoch."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np

from feedframe.dataframe.plan.block_layout import DEFAULT_WINDOW_BYTES
from feedframe.dataframe.plan.block_schedule import BlockSchedule, compute_partition_range
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.row_order import DerivedOrder, RowKeys, RowOrder
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.values.column_values import Indices
from feedframe.ops.counter_rng import derive_rng_key, permute
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_integer

_MAX_CACHED_EPOCH_COUNT = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockShuffleOrder(DerivedOrder):
    """The rows of one rank, scattered over a sliding window of blocks."""

    rng_key: int
    rows: range
    _schedules: dict[int, tuple[BlockSchedule, Indices | None]] = field(default_factory=dict, init=False)
    _lock: Lock = field(default_factory=Lock, init=False)

    def resolve(self, keys: RowKeys) -> RowKeys:
        positions = np.empty(len(keys), np.int64)
        epochs = np.broadcast_to(keys.order_epochs, len(keys))
        for epoch in np.unique(epochs).tolist():
            schedule, sorted_positions = self._get_schedule(epoch)
            is_selected = epochs == epoch
            indices = schedule.get_rows(keys.rows[is_selected])
            positions[is_selected] = indices if sorted_positions is None else sorted_positions[indices]
        return self.parent.resolve(keys.with_rows(positions))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedules": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=Lock())

    def _get_schedule(self, epoch: int) -> tuple[BlockSchedule, Indices | None]:
        with self._lock:
            if epoch not in self._schedules:
                if len(self._schedules) == _MAX_CACHED_EPOCH_COUNT:
                    del self._schedules[next(iter(self._schedules))]
                self._schedules[epoch] = self._create_schedule(epoch)
            return self._schedules[epoch]

    def _create_schedule(self, epoch: int) -> tuple[BlockSchedule, Indices | None]:
        """Also return the positions of `parent` in storage order, if they are not in that order already."""
        layout, sorted_positions = self.parent.get_layout(), None
        if layout is None:
            assert self.source_layout
            source_rows = self.parent.compute_source_rows(epoch)
            sorted_positions = np.argsort(source_rows, kind="stable")
            layout = self.source_layout.select_rows(source_rows[sorted_positions])
        return BlockSchedule(
            layout, self.rows, self.window_bytes, derive_rng_key(self.rng_key, epoch)
        ), sorted_positions


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomOrder(DerivedOrder):
    """An order that is random over all rows, unless that would fetch the blocks of a sharded source repeatedly."""

    rng_key: int

    def resolve(self, keys: RowKeys) -> RowKeys:
        return self._block_order.resolve(keys) if self.exceeds_window else self.resolve_globally(keys)

    def select_partition(self, rank: int, world_size: int) -> RowOrder:
        rows = compute_partition_range(self.length, rank, world_size)
        fields = self.get_inherited_fields(length=len(rows))
        return BlockShuffleOrder(**fields, parent=self.get_members(), rng_key=self.rng_key, rows=rows)

    @abstractmethod
    def resolve_globally(self, keys: RowKeys) -> RowKeys:
        """Resolve `keys` without regard to the layout."""

    @abstractmethod
    def get_members(self) -> RowOrder:
        """Return an order with the same rows in each epoch, in storage order if possible."""

    @cached_property
    def _block_order(self) -> RowOrder:
        return self.select_partition(0, 1)


class ShuffleOrder(RandomOrder):
    def resolve_globally(self, keys: RowKeys) -> RowKeys:
        positions = permute(self.rng_key, self.length, keys.rows, keys.order_epochs)
        return self.parent.resolve(keys.with_rows(positions))

    def get_members(self) -> RowOrder:
        return self.parent if self.membership_changed_by else self.get_unshuffled_order()

    def get_selection(self) -> Any:
        return self.parent.get_selection()

    def get_unshuffled_order(self) -> RowOrder:
        return self.parent.get_unshuffled_order()

    def with_parent(self, parent: RowOrder) -> RowOrder:
        return replace(self, parent=parent, length=parent.length, membership_changed_by=parent.membership_changed_by)


@step
def shuffle[Frame: FrameBase](self: Frame, *, window_bytes: int = DEFAULT_WINDOW_BYTES) -> Frame:
    """Permute the rows at random, as a function of only the seed and the epoch.

    The permutation is computed per index, so it requires no memory per row. For tar shards, Parquet files and videos,
    it permutes the shards and scatters the rows over a sliding window, so that each byte is read once per epoch.

    Args:
        window_bytes: The size of that window, which each rank holds in memory. A larger one mixes sorted data better.
            It has no effect on other sources.

    Returns:
        A new frame with a different row order in each epoch.

    Raises:
        InputError: If the call follows a mixing step, or `window_bytes` is not a positive integer.

    Example:
        >>> frame.shuffle().batch(64)
    """
    require_unmixed(self.plan.order, "shuffle")
    return self.with_plan(add_shuffle(self.plan, require_integer("window_bytes", window_bytes)))


def add_shuffle(plan: Plan, window_bytes: int) -> Plan:
    plan, rng_key = plan.with_rng_key("shuffle()")
    fields = plan.order.get_inherited_fields(is_epoch_dependent=True, window_bytes=window_bytes)
    return replace(plan, order=ShuffleOrder(**fields, parent=plan.order, rng_key=rng_key))


def require_unmixed(order: RowOrder, operation: str) -> None:
    if order.is_mixed:
        raise InputError(f"{operation} must come before {order.repeated_by}, which combines several rows into one")
