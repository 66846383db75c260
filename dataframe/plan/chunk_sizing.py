"""Adapts the chunk size to costs that are measured at run time. No value depends on the chunk size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedframe.dataframe.plan.node import LIGHTWEIGHT_CHUNK_ROWS, PIXEL_CHUNK_ROWS, ChunkEstimates
from feedframe.ops.numeric import ceil_divide

_CHUNK_BYTES = 1 << 22
_CHUNK_SECONDS = 0.02
_MAX_GROWTH_FACTOR = 8
_SAMPLED_ROW_COUNT = 4
_MAX_TIMED_CHUNK_ROWS = 2048
"""The limit for user functions, whose later rows may be much larger or slower than the measured ones."""


@dataclass(frozen=True, eq=False)
class ChunkSizer:
    """Starts each execution with `min_rows` per chunk, and grows the chunks while rows are small and fast."""

    min_rows: int = PIXEL_CHUNK_ROWS
    max_bytes: int = _CHUNK_BYTES

    def get_chunk_rows(self, estimates: ChunkEstimates) -> int:
        return estimates.get(self, self.min_rows)

    def update_estimate(
        self, estimates: ChunkEstimates, row_count: int, columns: Iterable[Any], seconds: float = 0.0
    ) -> None:
        """Update `estimates` from a chunk of `row_count` rows that produced `columns` in `seconds` (0 if untimed)."""
        stride = ceil_divide(row_count, _SAMPLED_ROW_COUNT)
        samples = (column[:1] if isinstance(column, np.ndarray) else column[::stride] for column in columns)
        row_bytes = sum(max(map(_estimate_bytes, sample)) for sample in samples)
        max_row_count = min(
            self.max_bytes / max(row_bytes, 1),
            row_count * _CHUNK_SECONDS / max(seconds, 1e-9),
            _MAX_GROWTH_FACTOR * self.get_chunk_rows(estimates),
            _MAX_TIMED_CHUNK_ROWS if seconds else LIGHTWEIGHT_CHUNK_ROWS,
        )
        estimates[self] = max(self.min_rows, int(max_row_count))


def _estimate_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_estimate_bytes, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _estimate_bytes(value[0]) if value else 0
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)
