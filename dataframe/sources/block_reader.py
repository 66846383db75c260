"""Reads rows from blocks (ranges of a tar shard, or Parquet row groups), which I/O threads fetch ahead of the loop."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

from feedframe.dataframe.execution.context import Chunk, LoopCursor
from feedframe.dataframe.plan.block_layout import DEFAULT_WINDOW_BYTES, BlockLayout
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.sources.block_buffer import BlockBuffer, BufferedBlock
from feedframe.dataframe.values.column_values import Indices, Values, concatenate, take
from feedframe.ops.io.files import MIB
from feedframe.ops.io.storage import Storage
from feedframe.ops.runtime.thread_pool import ThreadPool, get_default_thread_count

_READ_AHEAD_BYTES_PER_CORE = 32 * MIB
_MAX_READ_AHEAD_CORES = 16
_MAX_READ_AHEAD_BLOCKS = 128
_SCAN_ROW_COUNT = 1024
_MAX_CURSOR_LAG_ROWS = 4096
"""How far the cursor of a loop may be behind the rows that are being read."""
_MAX_HORIZON_ROWS = 1 << 17
_BLOCK_OVERHEAD_BYTES = 4096

type RowGroups = list[tuple[int, Indices]]
"""The index of each partition that has requested rows, with the indices of those rows within it."""


def get_read_ahead_bytes() -> int:
    """Return the size of the blocks that may be in flight, or be fetched before their first row is read."""
    return _READ_AHEAD_BYTES_PER_CORE * min(max(2, get_default_thread_count()), _MAX_READ_AHEAD_CORES)


def group_rows(rows: Indices, offsets: Indices) -> tuple[RowGroups, Indices | None]:
    """Group `rows` by the partitions that start at `offsets`. Also return the permutation for `merge_groups`."""
    if not len(rows):
        return [], None
    first, last = (offsets.searchsorted((rows.min(), rows.max()), side="right") - 1).tolist()
    if first == last:
        return [(first, rows - offsets[first])], None
    order = rows.argsort()
    sorted_rows, inverse = rows[order], np.empty_like(order)
    inverse[order] = np.arange(len(rows))
    partitions = offsets.searchsorted(sorted_rows, side="right") - 1
    local_rows, starts = sorted_rows - offsets[partitions], np.flatnonzero(np.diff(partitions, prepend=-1))
    bounds = zip(partitions[starts].tolist(), starts.tolist(), [*starts[1:].tolist(), len(rows)], strict=True)
    return [(partition, local_rows[start:end]) for partition, start, end in bounds], inverse


def merge_groups(parts: Iterable[Values], inverse: Indices | None) -> Values:
    if (parts := list(parts)) and isinstance(parts[0], pa.Array):
        values: Values = pa.concat_arrays(parts)
    else:
        values = concatenate(parts) if parts else []
    return values if inverse is None else take(values, inverse)


class _ReadAhead:
    """The blocks that one loop will read next from one column. Offsets count the positions of the loop."""

    def __init__(self, cursor: LoopCursor, layout: BlockLayout, horizon_rows: int) -> None:
        self.lock = threading.Lock()
        self.pending: dict[int, tuple[int, int]] = {}
        """For each block that was fetched and is not read yet, its size and an offset by which it is needed."""
        self._cursor, self._layout, self._positions = cursor, layout, cursor.positions
        rows_per_position = max(1, len(self._find_rows(self._positions[:1])))
        self._scan_length = max(1, _SCAN_ROW_COUNT // rows_per_position)
        self._horizon = max(1, horizon_rows // rows_per_position)
        self._max_cursor_lag = max(1, _MAX_CURSOR_LAG_ROWS // rows_per_position)
        self._scan_end = 0
        self._queue: deque[int] = deque()
        self._skip_until = np.zeros(len(layout.byte_counts), np.int64)
        """A block that was just read is not fetched again, although the scan may find it behind the cursor."""

    @property
    def _offset(self) -> int:
        return len(self._positions) - len(self._cursor.positions)

    def mark_read(self, blocks: list[int]) -> None:
        self._skip_until[blocks] = self._offset + self._max_cursor_lag
        for block in blocks:
            self.pending.pop(block, None)

    def iterate_upcoming(self, get_byte_count: Callable[[int], int], max_bytes: int) -> Iterator[int]:
        """Yield the blocks to fetch now, in order of first use."""
        offset = self._offset
        # A cache hit leaves a fetched block unread.
        self.pending = {block: entry for block, entry in self.pending.items() if entry[1] > offset}
        pending_bytes = sum(byte_count for byte_count, _ in self.pending.values())
        if self._scan_end <= offset:
            self._queue.clear()
            self._scan_end = offset
        while pending_bytes < max_bytes and len(self.pending) < _MAX_READ_AHEAD_BLOCKS:
            if not self._queue:
                if self._scan_end >= min(offset + self._horizon, len(self._positions)):
                    return
                self._scan_positions()
            elif (block := self._queue.popleft()) not in self.pending and (
                self._skip_until[block] <= max(0, self._scan_end - self._scan_length)
            ):
                pending_bytes += (byte_count := get_byte_count(block))
                self.pending[block] = byte_count, self._scan_end
                yield block

    def _find_rows(self, positions: range) -> Indices:
        keys = RowKeys.from_positions(np.arange(positions.start, positions.stop, positions.step), self._cursor.epoch)
        return self._cursor.order.find_source_rows(keys, self._layout)

    def _scan_positions(self) -> None:
        rows = self._find_rows(self._positions[self._scan_end : self._scan_end + self._scan_length])
        self._scan_end += self._scan_length
        self._queue.extend(dict.fromkeys((self._layout.row_offsets.searchsorted(rows, side="right") - 1).tolist()))


class BlockReader:
    """Fetches each block of each column once while a shuffle window passes over it. It may be pickled or forked."""

    def __init__(
        self,
        layout: BlockLayout,
        storage: Storage,
        load_block: Callable[[str, int], Any],
        byte_fractions: Mapping[str, float],
    ) -> None:
        """`load_block(column, block)` runs on an I/O thread. `byte_fractions` has each column's part of a block."""
        self._layout, self._storage, self._load_block = layout, storage, load_block
        self._byte_fractions = byte_fractions
        self._max_block_bytes = int(layout.byte_counts.max(initial=0)) + len(byte_fractions) * _BLOCK_OVERHEAD_BYTES
        self._read_ahead_bytes = get_read_ahead_bytes()
        read_ahead_rows = self._read_ahead_bytes * int(layout.row_offsets[-1]) // max(1, int(layout.byte_counts.sum()))
        self._horizon_rows = min(_MAX_CURSOR_LAG_ROWS + read_ahead_rows, _MAX_HORIZON_ROWS)
        self._mean_block_bytes = int(layout.byte_counts.sum()) / max(1, len(layout.byte_counts))
        self._buffers: dict[int, BlockBuffer] = {}
        """Keyed by process id, because a fork copies locks and futures that no thread will release."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": {}}

    def read_rows(self, chunk: Chunk, column: str, extract: Callable[[int, Any, Indices], Values]) -> Values:
        """Merge the results of `extract(block index, loaded block, rows within the block)` for the rows of `chunk`."""
        groups, inverse = group_rows(chunk.rows, self._layout.row_offsets)
        buffer = self._buffers.get(os.getpid()) or self._buffers.setdefault(os.getpid(), BlockBuffer())
        cursor, first_read_time = chunk.context.cursor, chunk.context.get_or_compute(self, perf_counter)
        window_bytes = cursor.order.window_bytes if cursor else DEFAULT_WINDOW_BYTES
        # Blocks leave a window in nearly, but not exactly, the order of their first use.
        max_bytes = 5 * window_bytes // 4 + self._read_ahead_bytes + 2 * self._max_block_bytes
        requested: deque[BufferedBlock] = deque()
        parts: list[Values] = []
        for index, (block_index, rows) in enumerate(groups):
            if not requested:
                requested = self._request_blocks(buffer, column, groups[index:], window_bytes)
                if cursor and index + len(requested) == len(groups) and len(self._layout.byte_counts) > 1:
                    self._read_ahead(chunk, cursor, buffer, column, groups)
                buffer.evict(max_bytes, window_bytes // 16)
            block = requested.popleft()
            if block.start_time < first_read_time and block.future.exception():  # An earlier loop's request failed.
                block = self._request_block(buffer, column, block_index, is_upcoming=False)
            parts.append(extract(block_index, block.future.result(), rows))
            buffer.mark_read((column, block_index), block, rows)
        return merge_groups(parts, inverse)

    def _request_blocks(
        self, buffer: BlockBuffer, column: str, groups: RowGroups, max_bytes: int
    ) -> deque[BufferedBlock]:
        """Request only a prefix of `groups` if they exceed `max_bytes`, as the blocks of arbitrary rows may."""
        blocks: deque[BufferedBlock] = deque()
        for block_index, _ in groups:
            blocks.append(self._request_block(buffer, column, block_index, is_upcoming=False))
            if (max_bytes := max_bytes - blocks[-1].byte_count) <= 0:
                break
        return blocks

    def _read_ahead(
        self, chunk: Chunk, cursor: LoopCursor, buffer: BlockBuffer, column: str, groups: RowGroups
    ) -> None:
        """Only a read starts fetches, so a column that `cache` replaces is not fetched."""
        state = chunk.context.get_or_compute(
            (self, column), lambda: _ReadAhead(cursor, self._layout, self._horizon_rows)
        )
        with state.lock:
            state.mark_read([block_index for block_index, _ in groups])
            for block_index in state.iterate_upcoming(partial(self._get_byte_count, column), self._read_ahead_bytes):
                self._request_block(buffer, column, block_index, is_upcoming=True)

    def _get_thread_pool(self, column: str) -> ThreadPool:
        """Large blocks get few threads, because the allocator retains a response's worth of memory for each thread."""
        block_bytes = self._mean_block_bytes * self._byte_fractions[column] + _BLOCK_OVERHEAD_BYTES
        thread_count = 1 << max(1, int(self._read_ahead_bytes // block_bytes).bit_length() - 1)
        return self._storage.get_thread_pool(thread_count)

    def _get_byte_count(self, column: str, block_index: int) -> int:
        return int(self._layout.byte_counts.item(block_index) * self._byte_fractions[column]) + _BLOCK_OVERHEAD_BYTES

    def _request_block(self, buffer: BlockBuffer, column: str, block_index: int, *, is_upcoming: bool) -> BufferedBlock:
        offsets = self._layout.row_offsets
        return buffer.request(
            (column, block_index),
            self._get_byte_count(column, block_index),
            offsets.item(block_index + 1) - offsets.item(block_index),
            lambda: self._get_thread_pool(column).submit(partial(self._load_block, column), block_index),
            is_upcoming=is_upcoming,
        )
