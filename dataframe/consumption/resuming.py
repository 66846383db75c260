"""The saved state of a loop, and the plan that continues from it, also on another number of ranks.

A rank consumes a prefix of its order, and any rank can derive any other's order. The rows that an epoch has left are
therefore determined by the world size and row count of each of its earlier parts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.row_order import DerivedOrder, GroupOrder, Partition, RepartitionError, RowKeys, RowOrder
from feedframe.dataframe.state.loop_progress import MAX_HISTORY_LENGTH, EpochPosition
from feedframe.dataframe.steps.rows.concat import resolve_parts
from feedframe.dataframe.steps.rows.shard import ShardOrder
from feedframe.dataframe.values.column_values import Indices, compute_offsets
from feedframe.ops.counter_rng import derive_rng_key
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_integer

_STATE_VERSION = 2
_VERSION_1_KEYS = frozenset({"version", "epoch", "position", "rows", "seed", "world_size"})
_KEYS_BY_VERSION = {1: _VERSION_1_KEYS, 2: _VERSION_1_KEYS | {"layout", "history"}}
_MAX_WORLD_SIZE = 1 << 17


class LoopPlan(NamedTuple):
    plan: Plan
    start: EpochPosition
    positions: range


@dataclass(frozen=True, eq=False, kw_only=True)
class _RemainderOrder(DerivedOrder):
    """The rows of the orders of all ranks after the first `consumed_count` of each."""

    parts: tuple[RowOrder, ...]
    consumed_count: int
    interleaved_count: int
    """The number of further rows of each part that alternate between the parts. The other rows are concatenated."""
    tail_starts: Indices

    @classmethod
    def from_parts(cls, parts: list[RowOrder], consumed_count: int) -> _RemainderOrder:
        lengths = np.maximum([part.length - consumed_count for part in parts], 0)
        # Interleaving restores the order from before a strided shard. Blocks must stay with one rank instead.
        interleaved_count = 0 if parts[0].source_layout else int(lengths.min())
        return cls(
            **parts[0].get_inherited_fields(length=int(lengths.sum()), rank=0),
            parent=parts[0],
            parts=tuple(parts),
            consumed_count=consumed_count,
            interleaved_count=interleaved_count,
            tail_starts=compute_offsets(lengths - interleaved_count) + interleaved_count * len(parts),
        )

    def resolve(self, keys: RowKeys) -> RowKeys:
        positions, part_indices = np.divmod(keys.rows, len(self.parts))
        is_tail = keys.rows >= self.tail_starts[0]
        part_indices[is_tail] = self.tail_starts.searchsorted(keys.rows[is_tail], side="right") - 1
        positions[is_tail] = keys.rows[is_tail] - self.tail_starts[part_indices[is_tail]] + self.interleaved_count
        return resolve_parts(self.parts, keys.with_rows(positions + self.consumed_count), part_indices)


def create_position(plan: Plan, epoch: int, row_count: int = 0) -> EpochPosition:
    """Return the position after `row_count` rows in the order of `plan`."""
    order, _ = _unwrap_groups(plan.order)
    digest = order.source_layout and derive_rng_key(order.source_layout.digest, order.window_bytes) % (1 << 48) + 1
    return EpochPosition(epoch, row_count, plan.world_size, digest or 0)


def format_state(plan: Plan, position: EpochPosition) -> dict[str, Any]:
    if not position.is_mid_epoch:
        position = create_position(plan, position.epoch)
    return {
        "version": _STATE_VERSION,
        "epoch": position.epoch,
        "position": position.row_count,
        "rows": plan.unsharded_row_count or plan.total_row_count,
        "seed": plan.seed,
        "world_size": position.world_size or plan.world_size,
        "layout": position.layout_digest,
        "history": [list(part) for part in position.history],
    }


def parse_state(plan: Plan, state: Mapping[str, Any]) -> EpochPosition:
    version = state.get("version", _STATE_VERSION) if isinstance(state, Mapping) else _STATE_VERSION
    if version not in list(_KEYS_BY_VERSION):
        raise InputError(f"state has version {version!r}, but only versions up to {_STATE_VERSION} are supported")
    if not isinstance(state, Mapping) or not _KEYS_BY_VERSION[version] <= state.keys():
        raise InputError(f"state must be the result of state_dict(), but is {state!r:.100}")
    total_row_count = plan.total_row_count if version == 1 else plan.unsharded_row_count or plan.total_row_count
    for key, label, value in (("rows", "row count", total_row_count), ("seed", "seed", plan.seed)):
        if state[key] != value:
            raise InputError(
                f"cannot resume: the {label} was {state[key]!r} when the state was saved, but is {value} "
                "now. To restart an epoch, use set_epoch"
            )
    history = state.get("history", [])
    is_list = isinstance(history, list | tuple) and len(history) <= MAX_HISTORY_LENGTH
    if not is_list or not all(isinstance(part, list | tuple) and len(part) == 2 for part in history):
        raise InputError(f"history must have up to {MAX_HISTORY_LENGTH} pairs of integers, but is {history!r:.100}")
    *parts, (world_size, row_count) = (
        (require_integer("world_size", size, maximum=_MAX_WORLD_SIZE), require_integer("position", count, minimum=0))
        for size, count in (*history, (state["world_size"], state["position"]))
    )
    if version == 1 and world_size == 1 and not plan.is_sharded:
        world_size = 0  # Version 1 has the world size of this frame, even if a derived, sharded one was iterated.
    epoch, digest = (require_integer(key, state.get(key, 0), minimum=0) for key in ("epoch", "layout"))
    position = EpochPosition(epoch, row_count, world_size, digest, tuple(parts))
    return position if position.is_mid_epoch else EpochPosition(epoch)


def is_order_replaced(plan: Plan, position: EpochPosition) -> bool:
    """Whether the rows after `position` are not a suffix of the order of `plan`."""
    position = position._replace(world_size=position.world_size or plan.world_size)
    return position.is_mid_epoch and position != create_position(plan, position.epoch, position.row_count)


def plan_loop(plan: Plan, position: EpochPosition) -> LoopPlan:
    """Return the plan of a loop from `position`, that position in terms of the plan, and the positions to compute."""
    start = create_position(plan, position.epoch, position.row_count)
    if is_order_replaced(plan, position):
        own_digest = start.layout_digest
        start = position._replace(world_size=plan.world_size)
        if position.world_size not in (0, plan.world_size) and position.row_count:
            start = start._replace(row_count=0, history=(*start.history, (position.world_size, position.row_count)))
        plan = _replace_order(plan, start)
        if position.layout_digest not in (0, own_digest):
            raise InputError(
                "cannot resume: the source's shards or shuffle(window_bytes=) changed after the state was saved. "
                "To restart the epoch, use set_epoch"
            )
    first_step, remainder = divmod(start.row_count, plan.global_rows_per_step)
    if remainder:
        raise InputError(
            f"cannot resume after {start.row_count} rows in steps of {plan.global_rows_per_step}: "
            "use the batch size that the state was saved with, or restart the epoch with set_epoch"
        )
    if first_step > plan.order.length:
        raise _create_overrun_error(plan, start.row_count)
    return LoopPlan(plan, start, range(first_step, plan.order.length))


def _replace_order(plan: Plan, start: EpochPosition) -> Plan:
    if len(start.history) > MAX_HISTORY_LENGTH:
        raise InputError(
            f"the number of ranks can change at most {MAX_HISTORY_LENGTH} times in an epoch; use set_epoch"
        )
    rows, groups = _unwrap_groups(plan.order)
    try:
        order = _create_remaining_order(plan, start)
    except RepartitionError as error:
        world_size = start.history[-1][0] if start.history else plan.world_size
        raise InputError(
            f"cannot resume in the middle of an epoch that was saved with a world size of {world_size} on "
            f"{plan.world_size} ranks, because the pipeline has {error}. Call shard() once, after filter, split and "
            "sample, or restart the epoch with set_epoch"
        ) from None
    replaced_orders = {rows: order}
    for group in reversed(groups):
        order = GroupOrder.from_members(order, group.operation, group.size, group.drops_remainder)
        replaced_orders[group] = order
    return replace(plan, order=order, replaced_orders=replaced_orders)


def _create_remaining_order(plan: Plan, start: EpochPosition) -> RowOrder:
    """Return this rank's part of the rows that `start.history` left, before batching and mixing."""
    rows, groups = _unwrap_groups(plan.order)
    uses_layout = bool(start.layout_digest)
    own_rows = rows.repartition(Partition(rows.rank, plan.world_size, uses_layout))
    if own_rows.length != rows.length:
        raise RepartitionError("a concat of shards with different world sizes")
    if not start.history:
        return own_rows
    if not rows.shard_call_count:
        raise RepartitionError("no shard()")
    # If `shard` follows `batch`, one position of `rows` is several unbatched rows.
    unit = plan.global_rows_per_step // plan.world_size // int(np.prod([group.size for group in groups]))
    remainder = None
    for world_size, row_count in start.history:
        parts = [
            rows.repartition(Partition(rank, world_size, uses_layout))
            if remainder is None
            else ShardOrder.from_parent(remainder, rank, world_size, equal=False)
            for rank in range(world_size)
        ]
        # The rows that `equal=True` would have dropped may fit the new world size.
        parts = [part.rows if isinstance(part, ShardOrder) else part for part in parts]
        consumed_count, partial_count = divmod(row_count, world_size * unit)
        if partial_count:
            raise RepartitionError("another batch size before shard()")
        if consumed_count > parts[0].length:
            raise _create_overrun_error(plan, row_count)
        remainder = _RemainderOrder.from_parts(parts, consumed_count)
    assert remainder
    return ShardOrder.from_parent(remainder, rows.rank, plan.world_size, rows.has_equal_shards)


def _unwrap_groups(order: RowOrder) -> tuple[RowOrder, list[GroupOrder]]:
    """Return the order below the final batching and mixing steps, and the orders of those, from the last."""
    groups = []
    while isinstance(order, GroupOrder):
        groups.append(order)
        order = order.members
    return order, groups


def _create_overrun_error(plan: Plan, row_count: int) -> InputError:
    return InputError(
        f"cannot resume after {row_count} rows in a frame of {plan.total_row_count}: call "
        "load_state_dict only on the frame whose state was saved, or call set_epoch on this one"
    )
