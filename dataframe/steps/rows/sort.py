"""The `sort` step, which orders the rows by the values of columns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.index_order import IndexOrder
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.steps.rows.index_selection import compute_keys, get_unshuffled_plan
from feedframe.ops.errors import InputError
from feedframe.ops.validation import normalize_names


@step
def sort[Frame: FrameBase](
    self: Frame, *columns: str | Iterable[str], descending: bool | Sequence[bool] = False
) -> Frame:
    """Order the rows by the values of `columns`, which are computed once, during this call.

    The sort is stable, and missing values come last. It replaces an earlier `shuffle`.

    Args:
        *columns: The columns to compare, by priority. Each has one number, string or date per row, and is not random.
        descending: Whether the largest values come first, for all columns or for each.

    Returns:
        A new frame with the same order in every epoch.

    Raises:
        InputError: If a column is random or cannot be compared, the frame is batched, or the set of rows differs
            between epochs.

    Example:
        >>> frame.sort("label", "loss", descending=[False, True])
    """
    if not (names := [name for group in columns for name in normalize_names(group)]):
        raise InputError("sort needs at least one column")
    flags = list(descending) if isinstance(descending, Iterable) else [descending] * len(names)
    if len(flags) != len(names) or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise InputError(f"descending must be a bool, or one for each of {names}, but is {descending!r:.60}")
    plan = get_unshuffled_plan(self.plan, "sort")
    keys = compute_keys(plan, names, "sort")
    sort_keys = [(str(index), "descending" if flag else "ascending") for index, flag in enumerate(flags)]
    # Arrow would parse a name that starts with a dot as a path, and it sorts a single chunk faster.
    table = pa.table(keys, [name for name, _ in sort_keys]).combine_chunks()
    positions = pc.sort_indices(table, sort_keys=sort_keys).to_numpy().view(np.int64)
    return self.with_plan(replace(self.plan, order=IndexOrder.from_positions(plan.order, positions)))
