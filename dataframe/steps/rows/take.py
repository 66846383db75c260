"""The `take` step, which selects the first rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.row_order import DerivedOrder, RowKeys, RowOrder
from feedframe.dataframe.plan.step_recording import step
from feedframe.ops.validation import require_integer


@dataclass(frozen=True, eq=False, kw_only=True)
class PrefixOrder(DerivedOrder):
    max_length: int
    epoch: int

    @classmethod
    def from_parent(cls, parent: RowOrder, row_count: int, epoch: int) -> Self:
        length = min(row_count, parent.length)
        fields = parent.get_inherited_fields(length=length, is_epoch_dependent=False, membership_changed_by=None)
        return cls(**fields, parent=parent, max_length=row_count, epoch=epoch)

    def resolve(self, keys: RowKeys) -> RowKeys:
        return self.parent.resolve(RowKeys(keys.rows, keys.repeat_ids, keys.epoch, np.array([self.epoch], np.int64)))

    def with_parent(self, parent: RowOrder) -> RowOrder:
        return replace(self, parent=parent, length=min(self.max_length, parent.length))

    def get_layout(self) -> BlockLayout | None:
        layout = self.parent.get_layout()
        return layout and layout.slice_rows(0, self.length)


@step
def take[Frame: FrameBase](self: Frame, n: int) -> Frame:
    """Select the first `n` rows of epoch 0, or all rows if there are fewer.

    The rows and their order are the same in every epoch, but augmentation still varies. Call `shuffle` afterward to
    vary the order.

    Args:
        n: The maximum number of rows.

    Returns:
        A new frame with at most `n` rows.

    Raises:
        InputError: If `n` is not a non-negative integer.

    Example:
        >>> subset = frame.shuffle().take(1000).shuffle()
    """
    order = PrefixOrder.from_parent(self.plan.order, require_integer("n", n, minimum=0), epoch=0)
    return self.with_plan(replace(self.plan, order=order))
