"""A source for Arrow tables and for dataframes that implement the Arrow stream protocol."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from feedframe.dataframe.formats.hugging_face import read_class_names, read_column_classes
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.sources.memory import build_plan_from_columns
from feedframe.ops.errors import InputError


def build_plan_from_table(table: Any, seed: int, call: str) -> Plan:
    if not hasattr(table, "__arrow_c_stream__") or hasattr(table, "dtype"):
        raise InputError(f"from_arrow takes an Arrow table, or a pandas or polars frame, not {type(table).__name__}")
    try:
        table = table if isinstance(table, pa.Table) else pa.table(table)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise InputError(f"Arrow conversion failed ({error}); for object columns, use DataFrame(dict(table))") from None
    names = table.column_names
    if len(set(names)) < len(names):
        raise InputError(f"column names must be unique, but got {names}")
    # Exclude an unnamed pandas index, which is not user data.
    columns = {name: table[name] for name in names if not name.startswith("__index_level_")}
    plan = replace(build_plan_from_columns(columns, seed, call), classes=read_class_names(table.schema))
    return plan.with_column_classes(read_column_classes(table.schema))
