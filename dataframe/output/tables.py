"""Converts a frame to an Arrow table or a pandas frame, and counts the values of a column."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedframe.dataframe.execution.arrow_table import compute_table
from feedframe.dataframe.formats.hugging_face import create_class_feature, encode_features
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan, StepKind
from feedframe.dataframe.plan.step_recording import describe_call
from feedframe.dataframe.sources.memory import build_plan_from_columns
from feedframe.dataframe.values.arrow_columns import has_class_indices, lookup_class_names, normalize_keys
from feedframe.dataframe.values.arrow_conversion import is_list_type
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger
from feedframe.ops.validation import normalize_names


def to_arrow(self: FrameBase, *columns: str | Iterable[str], class_names: bool = False) -> pa.Table:
    """Compute the next epoch as an Arrow table, without advancing the epoch.

    Arrays become nested lists. With `on_error="skip"`, a failing row is omitted.

    Args:
        *columns: The columns to compute. The default omits images, masks and image files, with a warning.
        class_names: If true, class indices become dictionary-encoded names. Otherwise the table's metadata has the
            names, which `from_arrow` and Hugging Face's `datasets` read.

    Returns:
        A `pyarrow.Table` that shares no writable memory with the frame.

    Raises:
        InputError: If the frame is batched, or a column has no single Arrow type.

    Example:
        >>> polars.from_arrow(frame.to_arrow("path", "label"))
    """
    return _build_table(self, columns, class_names, "to_arrow")


def to_pandas(self: FrameBase, *columns: str | Iterable[str], class_names: bool = False) -> Any:
    """Compute the next epoch as a pandas frame, without advancing the epoch. It requires the `pandas` extra.

    Lists, bytes, and integers and booleans with missing values have a `pandas.ArrowDtype`.

    Args:
        *columns: As in `to_arrow`.
        class_names: If true, class indices become categorical names.

    Returns:
        A `pandas.DataFrame` whose index is the row position.

    Raises:
        InputError: If the frame is batched, or a column has no single Arrow type.

    Example:
        >>> frame.to_pandas(class_names=True).groupby("label").size()
    """
    if not find_spec("pandas"):
        raise InputError('to_pandas requires the pandas extra: run pip install ".[pandas]" in a clone of Feedframe')
    pandas, table = import_module("pandas"), _build_table(self, columns, class_names, "to_pandas")

    def convert_column(column: pa.ChunkedArray) -> Any:
        # By default, pandas would create an object for each row, or round large integers to floats.
        is_integral = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        has_objects = pa.types.is_nested(column.type) or pa.types.is_large_binary(column.type)
        uses_arrow = has_objects or pa.types.is_date(column.type) or (is_integral and column.null_count)
        return column.to_pandas(types_mapper=pandas.ArrowDtype if uses_arrow else None)

    return pandas.DataFrame({name: convert_column(table[name]) for name in table.column_names})


def _build_table(
    frame: FrameBase, columns: Iterable[str | Iterable[str]], class_names: bool, operation: str
) -> pa.Table:
    plan = frame.plan
    names = [name for group in columns for name in normalize_names(group)] or _get_default_names(plan, operation)
    table, features = compute_table(plan, names, frame.next_epoch, operation), {}
    for index, field in enumerate(table.schema):
        if (classes := plan.columns[field.name].classes) is None or not has_class_indices(field.type):
            continue
        if class_names:
            table = table.set_column(index, field.name, lookup_class_names(table[index], classes))
        else:
            features[field.name] = create_class_feature(classes, field.type)
    return table.replace_schema_metadata(encode_features(features) if features else None)


def _get_default_names(plan: Plan, operation: str) -> list[str]:
    image_names = [name for name, column in plan.columns.items() if column.has_images]
    if len(image_names) in (0, len(plan.columns)):
        return list(plan.columns)
    logger.warning("%s omits the images in %s; to choose the columns, pass their names", operation, image_names)
    return [name for name in plan.columns if name not in image_names]


def value_counts[Frame: FrameBase](self: Frame, column: str) -> Frame:
    """Count each value of one column in the next epoch, without advancing the epoch.

    The items of a list, such as the labels of an image's objects, are counted individually. Missing values are
    counted together, and a class that does not occur has the count 0.

    Args:
        column: The column name.

    Returns:
        A frame that prints as a table, sorted by descending count and then by value. Its columns are `column`,
        `class_name` if the values are class indices, and `count`.

    Raises:
        InputError: If the frame is batched, the values are not numbers, strings, dates or lists of those, or
            `column` has the name of another column of the result.

    Example:
        >>> print(frame.value_counts("labels"))
    """
    source = self.plan.get_column(column)
    if column == "count" or (column == "class_name" and source.classes):
        raise InputError(f"value_counts creates a column {column!r}, so rename that one first")
    requirement = "value_counts needs numbers, strings, dates or lists of those"
    if source.has_images:
        raise InputError(f"{requirement}, but {column!r} has images")
    values = compute_table(self.plan, [column], self.next_epoch, "value_counts")[0]
    items = normalize_keys(pc.list_flatten(values) if is_list_type(values.type) else values)
    if pa.types.is_nested(items.type):
        raise InputError(f"{requirement}, but {column!r} is {values.type}")
    classes = source.classes if has_class_indices(items.type) or pa.types.is_null(items.type) else None
    if classes is not None:  # One added occurrence lists each class.
        items = pa.chunked_array([*items.cast(pa.int64()).chunks, np.arange(len(classes))])
    distinct, counts = pc.value_counts(items).flatten()
    table = pa.table({"value": distinct, "count": counts})
    if classes is not None:
        names = lookup_class_names(table["value"], classes)
        table = pa.table(
            {"value": distinct, "class_name": names, "count": pc.subtract(counts, names.is_valid().cast(pa.int64()))}
        )
    table = table.sort_by([("count", "descending"), ("value", "ascending")])
    columns = dict(zip([column, *table.column_names[1:]], table.columns, strict=True))
    plan = build_plan_from_columns(columns, self.plan.seed, describe_call("value_counts", column))
    plan = replace(plan, steps=(replace(plan.steps[0], kind=StepKind.HEAD),), classes=classes)
    return self.from_plan(plan.with_column_classes({column: classes}))
