"""Lets adjacent repeats of a row share one read and one decode of its file."""

from typing import NamedTuple

import numpy as np

from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.values.column_values import Indices, Values, take
from feedframe.ops.image.recipe import Recipe


class RowRuns(NamedTuple):
    """The runs of consecutive positions of a chunk that have the same source row."""

    starts: Indices
    lengths: Indices

    def expand_values(self, values: Values) -> Values:
        """Repeat the value of each run for all of its positions."""
        if isinstance(values, Recipe):
            values = values.with_shared_sources(self.lengths)
        return take(values, np.arange(len(self.lengths)).repeat(self.lengths))


def find_row_runs(keys: RowKeys) -> RowRuns | None:
    """Return None if no row is repeated at the next position."""
    is_repeated = keys.rows[1:] == keys.rows[:-1]
    if not is_repeated.any():
        return None
    bounds = np.flatnonzero(np.concatenate([[True], ~is_repeated, [True]]))
    return RowRuns(bounds[:-1], np.diff(bounds))
