"""Row orders: mappings from positions in a frame to source rows.

Columns are computed from row keys only, so selecting or permuting rows never evaluates a column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.plan.block_layout import DEFAULT_WINDOW_BYTES, BlockLayout
from feedframe.dataframe.plan.block_schedule import compute_partition_range
from feedframe.dataframe.values.column_values import Indices
from feedframe.ops.counter_rng import generate_uniform
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide

_REPEAT_ID_MULTIPLIER = 0x5851F42D4C957F2D
_MAX_ROW_COUNT = 1 << 53
_INITIAL_REPEAT_IDS = np.zeros(1, np.int64)


@dataclass(eq=False, slots=True)
class RowKeys:
    """All inputs on which the values of a set of rows may depend. A field of length 1 applies to every row."""

    rows: Indices
    """Positions, or source row indices after `RowOrder.resolve`."""
    repeat_ids: Indices
    """Distinguish the repeats of one source row within an epoch."""
    epoch: int
    order_epochs: Indices
    """The epoch of each row's order. It differs from `epoch` below a step that selects a fixed set of rows."""

    @classmethod
    def from_positions(cls, positions: Indices, epoch: int) -> RowKeys:
        return cls(positions, _INITIAL_REPEAT_IDS, epoch, np.array([epoch], np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[RowKeys]) -> RowKeys:
        rows, repeat_ids, order_epochs = np.concatenate([part.to_array() for part in parts], axis=1)
        return cls(rows, repeat_ids, parts[0].epoch, order_epochs)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | NDArray[Any]) -> RowKeys:
        return self._map_fields(self.rows[selection], lambda field: field[selection])

    def repeat(self, count: int, rows: Indices) -> RowKeys:
        """Repeat each key `count` times, and assign `rows` to the result."""
        return self._map_fields(rows, lambda field: field.repeat(count)[: len(rows)])

    def with_rows(self, rows: Indices) -> RowKeys:
        return RowKeys(rows, self.repeat_ids, self.epoch, self.order_epochs)

    def with_repeat_id(self, repeat_index: Indices | int) -> RowKeys:
        """Return the same rows with distinct random values for each `repeat_index`, also when calls are nested."""
        return replace(self, repeat_ids=self.repeat_ids * _REPEAT_ID_MULTIPLIER + repeat_index + 1)

    @property
    def differ_only_in_rows(self) -> bool:
        return len(self.repeat_ids) == len(self.order_epochs) == 1

    def to_array(self) -> Indices:
        """Return `rows`, `repeat_ids` and `order_epochs` as an array of shape (3, len(self))."""
        return np.array(np.broadcast_arrays(self.rows, self.repeat_ids, self.order_epochs))

    def generate_uniform(self, rng_key: int, count: int) -> NDArray[np.float64]:
        """Return (len(self), count) values in [0, 1) that depend only on `rng_key`, the row, repeat id and epoch."""
        return generate_uniform(rng_key, (self.rows, self.repeat_ids, self.epoch), count)

    def _map_fields(self, rows: Indices, transform: Callable[[Indices], Indices]) -> RowKeys:
        repeat_ids = self.repeat_ids if len(self.repeat_ids) == 1 else transform(self.repeat_ids)
        order_epochs = self.order_epochs if len(self.order_epochs) == 1 else transform(self.order_epochs)
        return RowKeys(rows, repeat_ids, self.epoch, order_epochs)


type SourceIdentity = BlockLayout | RowOrder
"""The layout that a source declared, or the order in which a source or a concat indexes its rows."""


class Partition(NamedTuple):
    rank: int
    world_size: int
    uses_layout: bool = True
    """If false, a sharded source is ordered like any other, as when a version 1 state was saved."""


class RepartitionError(Exception):
    """Raised if an order cannot be derived for another rank. Its argument names the step that prevents it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RowOrder(ABC):
    length: int
    source_length: int
    is_epoch_dependent: bool = False
    """Whether the order differs from epoch to epoch."""
    membership_changed_by: str | None = None
    """The name of the step that makes the set of rows differ between epochs, if any."""
    repeated_by: str | None = None
    """The name of the step after which a source row may occur more than once, if any."""
    has_adjacent_repeats: bool = False
    """Whether `repeat(adjacent=True)` was called, so that consecutive positions may have the same source row."""
    is_mixed: bool = False
    """Whether each row combines several source rows, as after `mixup`."""
    rank: int = 0
    """The shard index."""
    shard_call_count: int = 0
    has_equal_shards: bool = False
    source_layout: BlockLayout | None = None
    """The blocks of the source rows, or None if reading them in any order costs the same."""
    window_bytes: int = DEFAULT_WINDOW_BYTES
    """The maximum size of the blocks that are partly consumed at any position. A source sizes its buffer from it."""

    def __post_init__(self) -> None:
        if self.length > _MAX_ROW_COUNT:
            raise InputError(f"a frame has at most {_MAX_ROW_COUNT:,} rows, but the result would have {self.length:,}")

    @abstractmethod
    def resolve(self, keys: RowKeys) -> RowKeys:
        """Map the positions in `keys` to source rows."""

    @abstractmethod
    def repartition(self, partition: Partition) -> RowOrder:
        """Return the order that the same calls create on the rank of `partition`, or raise `RepartitionError`."""

    @abstractmethod
    def expand_source_keys(self, keys: RowKeys, source: SourceIdentity) -> Indices:
        """Like `find_source_rows`, for `keys` that are resolved."""

    def find_source_rows(self, keys: RowKeys, source: SourceIdentity) -> Indices:
        """Return the rows of `source` that the positions in `keys` read, for read-ahead."""
        return self.expand_source_keys(self.resolve(keys), source)

    @property
    def exceeds_window(self) -> bool:
        return self.source_layout is not None and self.source_layout.total_bytes > self.window_bytes

    def get_layout(self) -> BlockLayout | None:
        """Return the blocks of this order's positions, or None if the rows of a block are not consecutive."""
        return None

    def select_partition(self, rank: int, world_size: int) -> RowOrder:
        """Return rows of `rank` that share few blocks with those of other ranks."""
        return SliceOrder.from_range(self, compute_partition_range(self.length, rank, world_size))

    def compute_source_rows(self, epoch: int) -> Indices:
        return self.resolve(RowKeys.from_positions(np.arange(self.length), epoch)).rows

    def get_unshuffled_order(self) -> RowOrder:
        """Return the same rows without shuffling. Requires `membership_changed_by` to be None."""
        return self

    def get_selection(self) -> Any:
        """Return the values, other than the arguments of the creating call, that determine this order's rows."""
        return self.rank, self.length

    def get_inherited_fields(self, **changes: Any) -> dict[str, Any]:
        """Return the base class fields with `changes` applied, for an order that wraps this one."""
        return {name: getattr(self, name) for name in RowOrder.__dataclass_fields__} | changes


class SequentialOrder(RowOrder):
    def resolve(self, keys: RowKeys) -> RowKeys:
        return keys

    def repartition(self, partition: Partition) -> RowOrder:
        return self if partition.uses_layout else replace(self, source_layout=None)

    def expand_source_keys(self, keys: RowKeys, source: SourceIdentity) -> Indices:
        return keys.rows if source is self or source is self.source_layout else keys.rows[:0]

    def get_layout(self) -> BlockLayout | None:
        return self.source_layout


@dataclass(frozen=True, eq=False, kw_only=True)
class DerivedOrder(RowOrder):
    """An order that selects or permutes the positions of `parent`."""

    parent: RowOrder

    def repartition(self, partition: Partition) -> RowOrder:
        parent = self.parent.repartition(partition)
        return self if parent is self.parent else replace(self.with_parent(parent), source_layout=parent.source_layout)

    def with_parent(self, parent: RowOrder) -> RowOrder:
        """Apply the same step to `parent`. This default is for steps that depend on the values of the rows."""
        if self.shard_call_count:
            raise RepartitionError("filter, split or sample")
        return replace(self, parent=parent)

    def expand_source_keys(self, keys: RowKeys, source: SourceIdentity) -> Indices:
        return self.parent.expand_source_keys(keys, source)


@dataclass(frozen=True, eq=False, kw_only=True)
class SliceOrder(DerivedOrder):
    positions: range

    @classmethod
    def from_range(cls, parent: RowOrder, positions: range) -> SliceOrder:
        return cls(**parent.get_inherited_fields(length=len(positions)), parent=parent, positions=positions)

    def resolve(self, keys: RowKeys) -> RowKeys:
        return self.parent.resolve(keys.with_rows(keys.rows * self.positions.step + self.positions.start))

    def get_layout(self) -> BlockLayout | None:
        layout = self.parent.get_layout() if self.positions.step == 1 else None
        return layout and layout.slice_rows(self.positions.start, self.length)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupOrder(SequentialOrder):
    """The order of a frame in which each row is computed from `size` consecutive positions of `members`."""

    members: RowOrder
    operation: str
    size: int
    drops_remainder: bool

    @classmethod
    def from_members(
        cls, members: RowOrder, operation: str, size: int = 1, drops_remainder: bool = False
    ) -> GroupOrder:
        length = members.length // size if drops_remainder else ceil_divide(members.length, size)
        layout = members.get_layout()
        if layout:
            layout = layout.with_row_offsets(np.minimum((layout.row_offsets + size - 1) // size, length))
        elif members.source_layout:  # The members are scattered, so the groups do not divide into blocks.
            layout = BlockLayout(np.array([0, length]), np.array([members.source_layout.total_bytes]), np.array([0]))
        fields = members.get_inherited_fields(
            length=length,
            source_length=length,
            membership_changed_by=operation if members.is_epoch_dependent else None,
            source_layout=layout,
        )
        return cls(**fields, members=members, operation=operation, size=size, drops_remainder=drops_remainder)

    def repartition(self, partition: Partition) -> RowOrder:
        # Nodes refer to `members`, so they would not follow a change of it.
        if self.shard_call_count or (self.exceeds_window and not partition.uses_layout):
            raise RepartitionError(f"a row step after {self.operation}")
        return super().repartition(partition)

    def expand_source_keys(self, keys: RowKeys, source: SourceIdentity) -> Indices:
        keys = keys.repeat(self.size, (keys.rows[:, None] * self.size + np.arange(self.size)).ravel())
        return self.members.find_source_rows(keys[keys.rows < self.members.length], source)
