"""Holds the blocks that a source has fetched, within a memory budget."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Indices


@dataclass(eq=False, slots=True)
class BufferedBlock:
    future: Future[Any]
    byte_count: int
    is_row_read: NDArray[np.bool_]
    unread_count: int
    start_time: float = field(default_factory=perf_counter)


class BlockBuffer:
    """Evicts blocks in the order in which they entered, as a shuffle window passes them. It is thread-safe.

    A block whose rows have all been read is retired. It is retained only briefly, for other columns, for mosaic
    partners and for recomputed chunks.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active: OrderedDict[Hashable, BufferedBlock] = OrderedDict()
        self._retired: OrderedDict[Hashable, BufferedBlock] = OrderedDict()
        self._active_bytes = self._retired_bytes = 0

    def request(
        self, key: Hashable, byte_count: int, row_count: int, fetch: Callable[[], Future[Any]], *, is_upcoming: bool
    ) -> BufferedBlock:
        """Return the block `key`, calling `fetch` if it is absent. With `is_upcoming`, it enters again."""
        with self._lock:
            if (block := self._active.get(key)) and block.future.done() and block.future.exception():
                self._remove(key)  # The failure may be transient.
            elif block:
                if is_upcoming:
                    self._active.move_to_end(key)
                return block
            if (block := self._retired.get(key)) and not is_upcoming:
                self._retired.move_to_end(key)
                return block
            self._remove(key)
            future = block.future if block else fetch()
            block = self._active[key] = BufferedBlock(future, byte_count, np.zeros(row_count, bool), row_count)
            self._active_bytes += byte_count
            return block

    def mark_read(self, key: Hashable, block: BufferedBlock, rows: Indices) -> None:
        with self._lock:
            if self._active.get(key) is not block:
                return
            block.unread_count -= len(rows) - int(np.count_nonzero(block.is_row_read[rows]))
            block.is_row_read[rows] = True
            if block.unread_count <= 0 and block.is_row_read.all():  # `rows` may have duplicates.
                self._remove(key)
                self._retired[key] = block
                self._retired_bytes += block.byte_count

    def evict(self, max_bytes: int, max_retired_bytes: int) -> None:
        with self._lock:
            while len(self._retired) > 1 and self._retired_bytes > max_retired_bytes:
                self._remove(next(iter(self._retired)))
            while self._active_bytes + self._retired_bytes > max_bytes:
                self._remove(next(iter(self._retired or self._active)))

    def _remove(self, key: Hashable) -> None:
        if block := self._active.pop(key, None):
            self._active_bytes -= block.byte_count
        elif block := self._retired.pop(key, None):
            self._retired_bytes -= block.byte_count
