"""The `split` step, which partitions the rows, for example into training and validation sets."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import StepKind
from feedframe.dataframe.plan.step_recording import describe_call, with_step
from feedframe.dataframe.steps.rows.index_selection import compute_category_codes, get_unshuffled_plan, select_rows
from feedframe.dataframe.values.column_values import Indices
from feedframe.ops.counter_rng import derive_rng_key, permute
from feedframe.ops.errors import InputError


def split[Frame: FrameBase](
    self: Frame, fractions: Iterable[float], *, stratify: str | None = None, group: str | None = None
) -> tuple[Frame, ...]:
    """Partition the rows at random, as a function of only the seed.

    A row belongs to the same part in every epoch, and each part has its own epoch counter. Parts retain the frame's
    order, or are shuffled if the frame is.

    Args:
        fractions: The relative size of each part. They must add up to 1.
        stratify: A column whose values are distributed over the parts in proportion.
        group: A column whose rows with equal values go to the same part. For `stratify`, a group has the value of
            its first row.

    Returns:
        One frame per fraction.

    Raises:
        InputError: If `fractions` is invalid, if a part would be empty, or if the call follows a step that repeats
            rows or changes the set of rows between epochs.

    Example:
        >>> train, validation = frame.split([0.9, 0.1], stratify="label")
    """
    part_fractions = _require_fractions(fractions)
    if repeating_step := self.plan.order.repeated_by:
        raise InputError(f"split must come before {repeating_step}, or one row could occur in several parts")
    plan = get_unshuffled_plan(self.plan, "split")
    groups = np.arange(plan.order.length) if group is None else compute_category_codes(plan, group, "split")
    strata = None if stratify is None else compute_category_codes(plan, stratify, "split")
    rng_key = derive_rng_key(plan.seed, "split", sum(step.kind is StepKind.SPLIT for step in plan.steps))
    part_indices = _assign_parts(groups, strata, part_fractions, rng_key)

    keywords = {name: value for name, value in (("stratify", stratify), ("group", group)) if value is not None}
    frames = []
    for index, fraction in enumerate(part_fractions.tolist()):
        positions = np.flatnonzero(part_indices == index)
        if fraction and not len(positions):
            quantity = f"{len(groups)} rows" if group is None else f"{len(np.unique(groups))} groups"
            raise InputError(f"{quantity} are too few to split: the part of {fraction:g} would be empty")
        call = f"{describe_call('split', part_fractions.tolist(), **keywords)}[{index}]"
        identity = {"fractions": part_fractions, "index": index, **keywords}
        frames.append(with_step(self, StepKind.SPLIT, call, select_rows(self.plan, positions), identity))
    return tuple(frames)


def _require_fractions(fractions: Any) -> NDArray[np.float64]:
    values = list(fractions) if isinstance(fractions, Iterable) else []
    if not all(isinstance(value, Real) and float(value) >= 0 for value in values) or abs(sum(values) - 1) > 1e-6:
        raise InputError(f"fractions must be numbers that add up to 1, as in [0.9, 0.1], but are {fractions!r}")
    return np.array(values, np.float64)


def _assign_parts(
    groups: Indices, strata: Indices | None, fractions: NDArray[np.float64], rng_key: int
) -> NDArray[Any]:
    """Return each row's part index. The groups are permuted, then divided at the cumulative `fractions`."""
    sizes = np.bincount(groups)
    permutation = permute(rng_key, len(sizes), np.arange(len(sizes)), 0)
    if strata is not None:
        if len(sizes) < len(groups):  # Otherwise the group indices equal the row indices.
            strata = strata[np.unique(groups, return_index=True)[1]]
        permutation = permutation[_interleave_strata(strata[permutation], sizes[permutation])]
    ordered_sizes = sizes[permutation]
    midpoints = np.cumsum(ordered_sizes) - ordered_sizes / 2
    boundaries = np.searchsorted(midpoints, np.cumsum(fractions)[:-1] * len(groups), side="right")
    parts = np.empty(len(sizes), np.min_scalar_type(len(fractions)))
    for index, group_indices in enumerate(np.split(permutation, boundaries)):
        parts[group_indices] = index
    return parts[groups]


def _interleave_strata(strata: Indices, sizes: Indices) -> Indices:
    """Return a permutation that distributes each stratum uniformly over the sequence."""
    stratum_order = _argsort_stable(strata)
    totals = np.bincount(strata, sizes)
    ordered_strata, ordered_sizes = strata[stratum_order], sizes[stratum_order]
    midpoints = np.cumsum(ordered_sizes) - ordered_sizes / 2 - (np.cumsum(totals) - totals)[ordered_strata]
    sort_keys = np.empty(len(strata), np.int64)
    # The relative position in the stratum, in the bits that `_argsort_stable` does not use for the index.
    sort_keys[stratum_order] = midpoints / totals[ordered_strata] * (1 << (63 - len(strata).bit_length()))
    return _argsort_stable(sort_keys)


def _argsort_stable(keys: Indices) -> Indices:
    """Store each index in its key's low bits, because `np.sort` uses SIMD and a stable `argsort` does not."""
    index_bit_count = len(keys).bit_length()
    return np.sort(keys << index_bit_count | np.arange(len(keys))) & ((1 << index_bit_count) - 1)
