"""The `sample` step, which samples the rows of each epoch at random."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.row_order import RowKeys, RowOrder
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.steps.rows.index_selection import (
    compute_category_codes,
    compute_deterministic_column,
    get_unshuffled_plan,
)
from feedframe.dataframe.steps.rows.shuffle import RandomOrder
from feedframe.ops import counter_rng
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.validation import require_integer


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleOrder(RandomOrder):
    cumulative_probabilities: NDArray[np.float64] | None
    """None for uniform sampling without replacement."""

    def get_members(self) -> RowOrder:
        return replace(self, source_layout=None)

    def resolve_globally(self, keys: RowKeys) -> RowKeys:
        if self.cumulative_probabilities is None:
            parent_length = self.parent.length
            cycles, offsets = np.divmod(keys.rows, parent_length)
            global_cycles = keys.order_epochs * ceil_divide(self.length, parent_length) + cycles
            positions = counter_rng.permute(self.rng_key, parent_length, offsets, global_cycles)
        else:
            uniform = counter_rng.generate_uniform(self.rng_key, (keys.rows, keys.order_epochs), 1)[:, 0]
            ascending, positions = np.argsort(uniform), np.empty(len(keys), np.int64)
            # For ascending values, each search starts where the previous one ended.
            positions[ascending] = np.searchsorted(self.cumulative_probabilities, uniform[ascending], side="right")
        return self.parent.resolve(keys.with_repeat_id(keys.rows).with_rows(positions))


@step
def sample[Frame: FrameBase](
    self: Frame, n: int | None = None, *, weights: str | ArrayLike | None = None, balance: str | None = None
) -> Frame:
    """Sample `n` rows independently in each epoch.

    With `weights` or `balance`, sampling is with replacement. Otherwise, no row repeats before all rows have been
    used. Repeated rows are augmented independently.

    Args:
        n: The number of rows per epoch. The default is the length of the frame.
        weights: A column name, or a non-negative number for each row of the unshuffled frame.
        balance: A column whose distinct values are sampled with equal probability.

    Returns:
        A new frame with `n` rows.

    Raises:
        InputError: If the frame is empty, if the weights are invalid, or if `weights` or `balance` names a random
            column.

    Example:
        >>> frame.sample(balance="label")
    """
    plan, cumulative_probabilities = self.plan, None
    parent = plan.order
    if not parent.length:
        raise InputError("there are no rows to sample from")
    length = parent.length if n is None else require_integer("n", n)
    if weights is not None or balance is not None:
        unshuffled = get_unshuffled_plan(plan, "sample")
        parent, totals = unshuffled.order, np.cumsum(_compute_sampling_weights(unshuffled, weights, balance))
        cumulative_probabilities = totals / totals[-1]
    plan, rng_key = plan.with_rng_key("sample()")
    fields = parent.get_inherited_fields(length=length, is_epoch_dependent=True, membership_changed_by="sample")
    fields |= {"repeated_by": parent.repeated_by or "sample", "window_bytes": plan.order.window_bytes}
    order = SampleOrder(**fields, parent=parent, rng_key=rng_key, cumulative_probabilities=cumulative_probabilities)
    return self.with_plan(replace(plan, order=order))


def _compute_sampling_weights(plan: Plan, weights: Any, balance: str | None) -> NDArray[np.float64]:
    row_weights = np.ones(plan.order.length) if weights is None else _require_weights(plan, weights)
    if balance is None:
        return row_weights
    classes = compute_category_codes(plan, balance, "sample")
    totals = np.bincount(classes, row_weights)
    return np.asarray(row_weights / np.where(totals > 0, totals, 1)[classes])


def _require_weights(plan: Plan, weights: Any) -> NDArray[np.float64]:
    provided = compute_deterministic_column(plan, weights, "sample") if isinstance(weights, str) else weights
    requirement = f"weights must contain one number for each of the {plan.order.length} rows"
    try:
        values = np.asarray(provided, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{requirement}: {error}") from None
    if values.shape != (plan.order.length,):
        raise InputError(f"{requirement}, but has the shape {values.shape}")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        row = invalid_rows[0]
        raise InputError(f"weights must be finite and not negative, but row {row} has {values[row]}")
    if not values.any():
        raise InputError("weights must not all be zero")
    return np.asarray(values / values.max())
