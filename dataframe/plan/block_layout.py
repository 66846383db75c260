"""The storage layout of a sharded source, from which `shuffle` and `shard` derive orders that read each block once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from feedframe.dataframe.values.column_values import Indices, compute_offsets
from feedframe.ops.numeric import ceil_divide

DEFAULT_WINDOW_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Divides consecutive rows into blocks, the units that a source fetches and holds in memory."""

    row_offsets: Indices
    """Block `i` has the rows `row_offsets[i]:row_offsets[i + 1]`. It starts at 0 and ends at the row count."""
    byte_counts: Indices
    """The memory that each block occupies while it is in use."""
    shard_indices: Indices
    """The shard of each block, in non-decreasing order."""
    max_open_shards: int = 64
    """The number of shards whose blocks `shuffle` interleaves."""
    is_sequential: bool = False
    """Whether the blocks of a shard must be read in order, as those of a video."""

    @classmethod
    def concatenate(cls, layouts: Sequence[BlockLayout]) -> Self:
        shard_starts = compute_offsets([layout.shard_indices.max(initial=-1) + 1 for layout in layouts])[:-1]
        return cls(
            compute_offsets(np.concatenate([np.diff(layout.row_offsets) for layout in layouts])),
            np.concatenate([layout.byte_counts for layout in layouts]),
            np.concatenate([layout.shard_indices + start for layout, start in zip(layouts, shard_starts, strict=True)]),
            min(layout.max_open_shards for layout in layouts),
            any(layout.is_sequential for layout in layouts),
        )

    @cached_property
    def total_bytes(self) -> int:
        return int(self.byte_counts.sum())

    @cached_property
    def digest(self) -> bytes:
        arrays = self.row_offsets, self.byte_counts, self.shard_indices
        return hashlib.sha256(np.concatenate(arrays, dtype=np.int64).data).digest()

    def with_row_offsets(self, row_offsets: Indices) -> Self:
        """Return the same blocks with other row ranges, without the blocks that become empty."""
        is_used = np.diff(row_offsets) > 0
        byte_counts, shard_indices = self.byte_counts[is_used], self.shard_indices[is_used]
        if self.is_sequential:  # Reading a block also loads the unused blocks before it in its shard.
            byte_offsets = compute_offsets(self.byte_counts)
            ends, shard_starts = byte_offsets[1:][is_used], byte_offsets[self.shard_indices.searchsorted(shard_indices)]
            byte_counts = np.minimum(np.diff(ends, prepend=0), ends - shard_starts)
        row_offsets = np.append(row_offsets[:-1][is_used], row_offsets[-1])
        return replace(self, row_offsets=row_offsets, byte_counts=byte_counts, shard_indices=shard_indices)

    def select_rows(self, ascending_rows: Indices) -> Self:
        return self.with_row_offsets(ascending_rows.searchsorted(self.row_offsets))

    def slice_rows(self, start: int, row_count: int) -> Self:
        return self.with_row_offsets(np.clip(self.row_offsets - start, 0, row_count))

    def create_similar(self, row_count: int) -> Self:
        """Return a layout of `row_count` rows whose blocks and shards have the mean size of this layout's."""
        block_count, shard_count = max(len(self.byte_counts), 1), max(len(np.unique(self.shard_indices)), 1)
        starts = np.arange(0, row_count, max(int(self.row_offsets[-1]) // block_count, 1))
        return replace(
            self,
            row_offsets=np.append(starts, row_count),
            byte_counts=np.full(len(starts), self.total_bytes // block_count),
            shard_indices=np.arange(len(starts)) // max(ceil_divide(block_count, shard_count), 1),
        )
