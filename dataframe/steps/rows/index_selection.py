"""Shared logic of the steps that evaluate all rows once and then select rows by index."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from feedframe.dataframe.execution.arrow_table import compute_table
from feedframe.dataframe.execution.executor import compute_column
from feedframe.dataframe.plan.index_order import IndexOrder
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import collect_dependencies
from feedframe.dataframe.steps.rows.shuffle import add_shuffle, require_unmixed
from feedframe.dataframe.values.arrow_columns import normalize_keys
from feedframe.dataframe.values.column_values import Indices, Values, to_rows
from feedframe.ops.errors import InputError


def get_unshuffled_plan(plan: Plan, operation: str) -> Plan:
    """Return `plan` with an epoch-independent order and with `on_error="raise"`."""
    require_unmixed(plan.order, operation)
    if step := plan.order.membership_changed_by:
        raise InputError(f"{operation} must come before {step}, after which the rows differ between epochs")
    return replace(plan, order=plan.order.get_unshuffled_order(), options=replace(plan.options, on_error="raise"))


def select_rows(plan: Plan, positions: Indices) -> Plan:
    """Select `positions` of the unshuffled order. A shuffled plan remains shuffled."""
    selected = replace(plan, order=IndexOrder.from_positions(plan.order.get_unshuffled_order(), positions))
    return add_shuffle(selected, plan.order.window_bytes) if plan.order.is_epoch_dependent else selected


def require_deterministic_column(plan: Plan, name: str, operation: str) -> None:
    for node in collect_dependencies([plan.get_column(name).node]):
        if node.is_random:
            raise InputError(f"{operation} runs once, so it cannot use {name!r}, which {node.label} makes random")


def compute_deterministic_column(plan: Plan, name: str, operation: str) -> Values:
    require_deterministic_column(plan, name, operation)
    return compute_column(plan, name, 0)


def compute_keys(plan: Plan, names: Sequence[str], operation: str) -> list[pa.ChunkedArray]:
    """Return the columns `names` in a representation that Arrow can sort and hash."""

    def create_error(name: str, actual: object) -> InputError:
        requirement = "needs one number, string or date per row"
        return InputError(f"{operation} {requirement}, but {name!r} has {actual}. Create such a column with map")

    for name in names:
        require_deterministic_column(plan, name, operation)
        if plan.columns[name].has_images:
            raise create_error(name, "images")
    table = compute_table(plan, names, 0, operation)
    for field in table.schema:
        if pa.types.is_nested(field.type):
            raise create_error(field.name, f"the type {field.type}")
    return [normalize_keys(table[name]) for name in names]


def compute_category_codes(plan: Plan, name: str, operation: str) -> Indices:
    """Return a code for each row's value of column `name`, from 0, in order of first appearance."""
    values = compute_deterministic_column(plan, name, operation)
    try:
        array = pa.array(values if isinstance(values, np.ndarray) else to_rows(values))
        return np.asarray(array.dictionary_encode(null_encoding="encode").indices, np.int64)
    except pa.ArrowException:
        raise InputError(
            f"{operation} needs one number or string per row, but column {name!r} starts with "
            f"{to_rows(values)[0]!r:.60}. Create such a column with map"
        ) from None
