"""Selects rows by slice, index list or boolean mask, for `frame[...]`."""

from dataclasses import replace
from typing import Any

import numpy as np

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.index_order import IndexOrder
from feedframe.dataframe.plan.logical_plan import StepKind
from feedframe.dataframe.plan.row_order import RowOrder, SliceOrder
from feedframe.dataframe.plan.step_recording import describe_call, with_step
from feedframe.dataframe.steps.rows.take import PrefixOrder
from feedframe.dataframe.values.column_values import Indices, as_numpy
from feedframe.ops.errors import InputError

_STEP_NAME = "index"


def index_rows[Frame: FrameBase](frame: Frame, selection: Any) -> Frame:
    """Like `take`, this indexes one fixed epoch, so that disjoint selections of a shuffled frame remain disjoint."""
    plan, length = frame.plan, frame.plan.order.length
    parent = PrefixOrder.from_parent(plan.order, length, frame.pipeline.pinned_epoch or 0)
    order: RowOrder
    if isinstance(selection, slice):
        selection = identity = range(length)[selection]
        order = SliceOrder.from_range(parent, selection)
    else:
        identity = None  # `IndexOrder.get_selection` identifies the positions.
        order = IndexOrder.from_positions(parent, positions := _resolve_positions(selection, length))
        if (occurrences := _count_earlier_occurrences(positions)) is not None:
            # The offset separates these repeats from those of an earlier call.
            offset = sum(step.name == _STEP_NAME for step in plan.steps) << 32
            repeat_indices = np.where(occurrences, occurrences + offset, 0)
            repeated_by = order.repeated_by or "an index list with duplicates"
            order = replace(order, repeat_indices=repeat_indices, repeated_by=repeated_by)
    call = describe_call(_STEP_NAME, selection)
    return with_step(frame, StepKind.TRANSFORM, call, replace(plan, order=order), {"range": identity})


def _resolve_positions(selection: Any, length: int) -> Indices:
    requirement = "frame[...] takes an integer, a slice, a list of integers or a boolean mask"
    if isinstance(selection, tuple | FrameBase):  # A tuple is frame[rows, columns].
        raise InputError(f"{requirement}, not a {type(selection).__name__}. To select columns, use select")
    try:
        indices = np.asarray(as_numpy(selection))
    except ValueError:
        raise InputError(f"{requirement}, not {selection!r:.60}") from None
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iub"):
        advice = ". To select columns, use select" if indices.dtype.kind == "U" else ""
        raise InputError(f"{requirement}, not {selection!r:.60}{advice}")
    if indices.dtype.kind == "b":
        if len(indices) != length:
            raise IndexError(f"a mask of {len(indices)} values does not fit a frame of {length} rows")
        return np.flatnonzero(indices)
    for index in (indices.min().item(), indices.max().item()) if indices.size else ():
        validate_row_index(index, length)
    positions = indices.astype(np.int64)
    return np.where(positions < 0, positions + length, positions)


def validate_row_index(index: int, length: int) -> None:
    if not -length <= index < length:
        raise IndexError(f"row index {index} is out of range for a frame of {length} rows")


def _count_earlier_occurrences(positions: Indices) -> Indices | None:
    """Return None if `positions` has no duplicates."""
    sorted_positions = np.sort(positions)
    is_first = np.diff(sorted_positions, prepend=-1) > 0
    if is_first.all():
        return None
    occurrences, indices = np.empty_like(positions), np.arange(len(positions))
    occurrences[np.argsort(positions, kind="stable")] = indices - np.maximum.accumulate(indices * is_first)
    return occurrences
