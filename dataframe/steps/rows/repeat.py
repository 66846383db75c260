"""The `repeat` step, which iterates over the rows several times per epoch."""

from dataclasses import dataclass, replace

from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.row_order import DerivedOrder, RowKeys, RowOrder
from feedframe.dataframe.plan.step_recording import step
from feedframe.ops.validation import require_integer


@dataclass(frozen=True, eq=False, kw_only=True)
class RepeatOrder(DerivedOrder):
    count: int

    def resolve(self, keys: RowKeys) -> RowKeys:
        repeat_indices = keys.rows // self.parent.length
        rows, epochs = keys.rows - repeat_indices * self.parent.length, keys.order_epochs * self.count + repeat_indices
        return self.parent.resolve(replace(keys.with_repeat_id(repeat_indices), rows=rows, order_epochs=epochs))

    def with_parent(self, parent: RowOrder) -> RowOrder:
        length = parent.length * self.count
        return replace(self, parent=parent, length=length, membership_changed_by=parent.membership_changed_by)

    def get_layout(self) -> BlockLayout | None:
        layout = self.parent.get_layout()
        return layout and BlockLayout.concatenate([layout] * self.count)

    def get_unshuffled_order(self) -> RowOrder:
        return replace(self, parent=self.parent.get_unshuffled_order(), is_epoch_dependent=False)


class AdjacentRepeatOrder(RepeatOrder):
    def resolve(self, keys: RowKeys) -> RowKeys:
        rows = keys.rows // self.count
        return self.parent.resolve(keys.with_repeat_id(keys.rows - rows * self.count).with_rows(rows))

    def get_layout(self) -> BlockLayout | None:
        layout = self.parent.get_layout()
        return layout and layout.with_row_offsets(layout.row_offsets * self.count)


@step
def repeat[Frame: FrameBase](self: Frame, count: int, *, adjacent: bool = False) -> Frame:
    """Iterate over the rows `count` times per epoch.

    Each repetition is augmented independently and, unless `adjacent` is true, shuffled independently.

    Args:
        count: The number of repetitions.
        adjacent: If true, the repeats of a row follow each other and share one decode of its image, which is known as
            repeated augmentation. Call `shuffle` and `shard` first, because they would separate the repeats.

    Returns:
        A new frame with `count` times as many rows.

    Raises:
        InputError: If `count` is not a positive integer.

    Example:
        >>> frame.shuffle().repeat(10)
        >>> frame.shuffle().shard(equal=True).repeat(3, adjacent=True)
    """
    parent, count = self.plan.order, require_integer("count", count)
    fields = parent.get_inherited_fields(length=parent.length * count, repeated_by=parent.repeated_by or "repeat")
    fields["has_adjacent_repeats"] |= bool(adjacent)
    order_type = AdjacentRepeatOrder if adjacent else RepeatOrder
    return self.with_plan(replace(self.plan, order=order_type(**fields, parent=parent, count=count)))
