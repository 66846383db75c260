"""One epoch's order of a sharded source on one rank, as tables whose size is proportional to the number of blocks.

1. The shards are permuted, and the rank takes a contiguous range of their rows.
2. The blocks of `max_open_shards` shards at a time are interleaved.
3. Consecutive blocks form *groups*, and a window slides over the groups. The rows that are emitted at one window
   position are a *segment*: a random slice of each group in the window, in random order.

Saved iteration states depend on these values, so changing the algorithm changes every resumed run.
"""

import numpy as np

from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.values.column_values import Indices, compute_offsets
from feedframe.ops.counter_rng import derive_rng_key, generate_uniform, permute, permute_ranges
from feedframe.ops.numeric import ceil_divide

_GROUPS_PER_WINDOW = 8


def compute_partition_range(row_count: int, rank: int, world_size: int) -> range:
    """Return the contiguous rows of `rank`. The first ranks have one more row if there is a remainder."""
    size, remainder = divmod(row_count, world_size)
    start = rank * size + min(rank, remainder)
    return range(start, start + size + (rank < remainder))


class BlockSchedule:
    def __init__(self, layout: BlockLayout, rows: range, window_bytes: int, rng_key: int) -> None:
        """`rows` is the rank's range of the rows of all permuted shards. It must not be empty."""
        self._segment_key = derive_rng_key(rng_key, "segment", rows.start)
        self._group_key = derive_rng_key(rng_key, "group", rows.start)
        blocks, self._block_starts, row_counts = _order_blocks(layout, rows, rng_key)
        self._block_offsets = compute_offsets(row_counts)
        byte_offsets = compute_offsets(layout.byte_counts[blocks])
        group_bounds = _find_run_offsets(byte_offsets[:-1] // ceil_divide(window_bytes, _GROUPS_PER_WINDOW))
        self._group_offsets = self._block_offsets[group_bounds]
        self._create_slices(byte_offsets[group_bounds], window_bytes)

    def get_rows(self, positions: Indices) -> Indices:
        """Map `positions`, which count from the start of the rank's range, to rows of the layout."""
        positions = permute_ranges(self._segment_key, self._segment_offsets, positions)
        positions = _translate_ranges(positions, self._slice_offsets, self._slice_starts)
        positions = permute_ranges(self._group_key, self._group_offsets, positions)
        return _translate_ranges(positions, self._block_offsets, self._block_starts)

    def _create_slices(self, byte_offsets: Indices, window_bytes: int) -> None:
        """Divide each group's rows equally among the segments whose window contains the group."""
        group_count = len(byte_offsets) - 1
        # The window of segment `i` has the groups `i:window_ends[i]`.
        window_ends = byte_offsets.searchsorted(byte_offsets[:-1] + window_bytes, side="right") - 1
        window_ends = np.maximum(window_ends, np.arange(group_count) + 1)
        window_ends = window_ends[: window_ends.searchsorted(group_count) + 1]
        slice_counts = window_ends - np.arange(len(window_ends))
        segments = np.arange(len(window_ends)).repeat(slice_counts)
        groups = segments + _enumerate_runs(slice_counts)
        first_segments = window_ends.searchsorted(groups, side="right")
        segment_counts = np.minimum(groups + 1, len(window_ends)) - first_segments
        row_counts, slice_indices = np.diff(self._group_offsets)[groups], segments - first_segments
        starts = row_counts * slice_indices // segment_counts
        self._slice_starts = self._group_offsets[groups] + starts
        self._slice_offsets = compute_offsets(row_counts * (slice_indices + 1) // segment_counts - starts)
        self._segment_offsets = self._slice_offsets[compute_offsets(slice_counts)]


def _order_blocks(layout: BlockLayout, rows: range, rng_key: int) -> tuple[Indices, Indices, Indices]:
    """Return the index, first row and row count of the blocks in `rows`, in the order in which they are read."""
    shard_offsets = _find_run_offsets(layout.shard_indices)
    shard_count = len(shard_offsets) - 1
    shards = permute(rng_key, shard_count, np.arange(shard_count), 0)
    block_counts = np.diff(shard_offsets)[shards]
    blocks = shard_offsets[shards].repeat(block_counts) + _enumerate_runs(block_counts)
    if not layout.is_sequential:
        blocks = permute_ranges(derive_rng_key(rng_key, "block"), shard_offsets, blocks)

    offsets = compute_offsets(np.diff(layout.row_offsets)[blocks])
    clipped_offsets = offsets.clip(rows.start, rows.stop)
    selected = np.flatnonzero(np.diff(clipped_offsets))
    blocks, row_counts = blocks[selected], np.diff(clipped_offsets)[selected]
    starts = layout.row_offsets[blocks] + (clipped_offsets - offsets)[selected]

    # The blocks of each shard are spread evenly over the interval in which that shard is open.
    block_counts = np.diff(_find_run_offsets(layout.shard_indices[blocks]))
    shard_count = len(block_counts)
    intervals = np.arange(shard_count) * ceil_divide(shard_count, layout.max_open_shards) // shard_count
    jitter = generate_uniform(rng_key, (blocks,), 1)[:, 0]
    fractions = (_enumerate_runs(block_counts) + jitter) / block_counts.repeat(block_counts)
    order = np.argsort(intervals.repeat(block_counts) + fractions, kind="stable")
    return blocks[order], starts[order], row_counts[order]


def _find_run_offsets(values: Indices) -> Indices:
    """Return the start of each run of equal `values`, followed by their count."""
    return np.concatenate([[0], np.flatnonzero(np.diff(values)) + 1, [len(values)]])


def _enumerate_runs(lengths: Indices) -> Indices:
    """Return the concatenation of `range(length)` for all `lengths`."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)


def _translate_ranges(positions: Indices, offsets: Indices, starts: Indices) -> Indices:
    """Move each range `offsets[i]:offsets[i + 1]` of `positions` to begin at `starts[i]`."""
    indices = offsets.searchsorted(positions, side="right") - 1
    return positions - offsets[indices] + starts[indices]
