"""The `shard` step, which partitions the rows among the ranks of a distributed job."""

from dataclasses import dataclass, replace

from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import StepKind
from feedframe.dataframe.plan.row_order import DerivedOrder, Partition, RepartitionError, RowKeys, RowOrder, SliceOrder
from feedframe.dataframe.plan.step_recording import record_step
from feedframe.dataframe.steps.rows.shuffle import require_unmixed
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.distributed import get_rank, get_world_size
from feedframe.ops.validation import require_integer


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardOrder(DerivedOrder):
    rows: RowOrder
    """The rank's rows, including the one that `equal=True` may drop."""

    @classmethod
    def from_parent(cls, parent: RowOrder, rank: int, world_size: int, equal: bool) -> ShardOrder:
        if world_size == 1:
            rows = parent
        elif parent.source_layout:
            rows = parent.select_partition(rank, world_size)
        else:
            rows = SliceOrder.from_range(parent, range(rank, parent.length, world_size))
        changes_membership = world_size > 1 and parent.is_epoch_dependent
        fields = parent.get_inherited_fields(
            length=parent.length // world_size if equal else rows.length,
            membership_changed_by=parent.membership_changed_by or ("shard" if changes_membership else None),
            rank=parent.rank * world_size + rank,
            shard_call_count=parent.shard_call_count + 1,
            has_equal_shards=equal,
        )
        return cls(**fields, parent=parent, rows=rows)

    def resolve(self, keys: RowKeys) -> RowKeys:
        return self.rows.resolve(keys)

    def repartition(self, partition: Partition) -> RowOrder:
        if self.parent.shard_call_count:
            raise RepartitionError("a second shard")
        parent = self.parent.repartition(partition)
        return self.from_parent(parent, partition.rank, partition.world_size, self.has_equal_shards)

    def get_layout(self) -> BlockLayout | None:
        layout = self.rows.get_layout()
        return layout and layout.slice_rows(0, self.length)

    def get_unshuffled_order(self) -> RowOrder:
        if not self.is_epoch_dependent:
            return self
        # With several ranks, the membership of a shuffled shard differs between epochs.
        return self.from_parent(self.parent.get_unshuffled_order(), 0, 1, self.has_equal_shards)


@record_step(StepKind.SHARD)
def shard[Frame: FrameBase](
    self: Frame, rank: int | None = None, world_size: int | None = None, *, equal: bool = False
) -> Frame:
    """Select this rank's partition of the rows. Each row belongs to exactly one rank.

    The defaults come from torch.distributed, or else from the launcher: torchrun, Lightning, Accelerate, srun or
    mpirun. A rank gets every `world_size`-th row or, of tar shards, Parquet files and videos, whole shards apart from
    those at the ends of its range.

    Args:
        rank: The index of this process.
        world_size: The number of ranks.
        equal: If true, the remainder is dropped so that all ranks take the same number of steps, as training
            requires.

    Returns:
        A new frame with the rows of `rank`.

    Raises:
        InputError: If `rank` is out of range or cannot be inferred, or if the call follows a mixing step.

    Example:
        >>> frame.shuffle().shard(equal=True)
    """
    plan, parent = self.plan, self.plan.order
    require_unmixed(parent, "shard")
    if world_size is None:
        world_size = get_world_size()
        plan = replace(plan, detected_world_size=world_size)
    world_size = require_integer("world_size", world_size)
    rank = _get_default_rank(world_size) if rank is None else require_integer("rank", rank, minimum=0)
    if rank >= world_size:
        raise InputError(f"rank must be less than world_size, but is {rank} of {world_size}")
    order = ShardOrder.from_parent(parent, rank, world_size, equal)
    plan = replace(plan, unsharded_row_count=plan.unsharded_row_count or plan.total_row_count)
    plan = replace(plan, order=order, world_size=plan.world_size * world_size)
    return self.with_plan(replace(plan, global_rows_per_step=plan.global_rows_per_step * world_size))


def _get_default_rank(world_size: int) -> int:
    if world_size == 1:
        return 0
    if world_size != (job_size := get_world_size()):
        raise InputError(f"shard(world_size={world_size}) needs rank= too, as this job has {job_size} ranks")
    return get_rank()
