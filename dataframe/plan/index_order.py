"""The order that selects an arbitrary list of positions."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.row_order import DerivedOrder, RowKeys, RowOrder
from feedframe.dataframe.values.column_values import Indices


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexOrder(DerivedOrder):
    positions: Indices
    repeat_indices: Indices | None = None
    """0 for the first occurrence of a position, and distinct for its later ones. None if no position repeats."""

    @classmethod
    def from_positions(cls, parent: RowOrder, positions: Indices) -> Self:
        return cls(**parent.get_inherited_fields(length=len(positions)), parent=parent, positions=positions)

    def resolve(self, keys: RowKeys) -> RowKeys:
        if self.repeat_indices is not None:
            indices = self.repeat_indices.take(keys.rows)
            keys = replace(keys, repeat_ids=np.where(indices, keys.with_repeat_id(indices).repeat_ids, keys.repeat_ids))
        return self.parent.resolve(keys.with_rows(self.positions.take(keys.rows)))

    def get_layout(self) -> BlockLayout | None:
        layout = self.parent.get_layout()
        return layout.select_rows(self.positions) if layout and self._is_ascending else None

    def get_selection(self) -> bytes:
        return self._positions_digest

    @cached_property
    def _is_ascending(self) -> bool:
        return bool((self.positions[1:] >= self.positions[:-1]).all())

    @cached_property
    def _positions_digest(self) -> bytes:
        return hashlib.sha256(self.positions.data).digest()
