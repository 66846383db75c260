"""Positions within epochs, and the progress of one loop over a frame."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_HISTORY_LENGTH = 100


class EpochPosition(NamedTuple):
    epoch: int
    row_count: int = 0
    """The number of unbatched rows of the epoch, over all ranks, before this position."""
    world_size: int = 0
    """The number of ranks that consumed those rows, or 0 to assume that of the next loop."""
    layout_digest: int = 0
    """Identifies the layout and window of a sharded source, or is 0 if the epoch's order does not depend on them."""
    history: tuple[tuple[int, int], ...] = ()
    """The (world size, row count) of the earlier parts of the epoch. Each part reads what its predecessor left."""

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.row_count or self.history)


class Skip(NamedTuple):
    """A source row that failed under `on_error="skip"`, and the row that replaced it."""

    row: int
    replacement: int
    error: str


@dataclass
class LoopProgress:
    """The progress of one loop over a frame."""

    length: int
    global_rows_per_step: int
    consumed_count: int
    skipped: list[Skip] = field(default_factory=list)
