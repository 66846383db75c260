"""The `filter` step, which selects rows with a predicate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedframe.dataframe.execution.executor import compute_column
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import describe_call, step
from feedframe.dataframe.steps.columns.user_function import create_call_nodes
from feedframe.dataframe.steps.rows.index_selection import (
    get_unshuffled_plan,
    require_deterministic_column,
    select_rows,
)
from feedframe.ops.errors import InputError


@step
def filter[Frame: FrameBase](self: Frame, fn: Callable[..., Any], *columns: str, batched: bool = False) -> Frame:
    """Select the rows for which `fn` returns true.

    `fn` is evaluated once, during this call. A shuffled frame remains shuffled.

    Args:
        fn: The predicate, called with a row's values of `columns`.
        *columns: The input columns. They must not be random.
        batched: If true, `fn` receives many rows and returns a truth value for each.

    Returns:
        A new frame with the selected rows.

    Raises:
        InputError: If a column is random, if the set of rows already differs between epochs, or if `fn` does not
            return one truth value per row.

    Example:
        >>> frame.filter(lambda label: label < 10, "label")
    """
    plan, operation = get_unshuffled_plan(self.plan, "filter"), describe_call("filter", fn)
    (predicate_node,) = create_call_nodes(plan, operation, fn, columns, 1, batched=batched)
    for name in columns:
        require_deterministic_column(plan, name, "filter")
    results: Any = compute_column(plan.with_columns({operation: Column(predicate_node)}), operation, 0)
    try:
        is_vector = isinstance(results, np.ndarray) and results.ndim == 1
        positions = np.flatnonzero(results if is_vector else np.fromiter(map(bool, results), bool))
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{operation} must return one truth value per row: {error}") from None
    return self.with_plan(select_rows(self.plan, positions))
