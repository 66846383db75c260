"""Converts Arrow columns to flat arrays, without copying where the Arrow layout allows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Indices, Ragged, compute_offsets
from feedframe.dataframe.values.string_array import StringArray

STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def convert_to_flat_array(column: pa.ChunkedArray) -> NDArray[Any] | Ragged | StringArray | None:
    """Convert numbers to an array, lists of numbers to `Ragged` and strings to `StringArray`, or return None.

    A null float becomes NaN and a null list becomes empty. Integers with nulls return None, so that they stay exact.
    """
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type):
        if arrow_type.value_type in STRING_TYPES:
            column = column.cast(pa.dictionary(arrow_type.index_type, pa.large_string()))
        return convert_to_flat_array(column.cast(column.type.value_type))
    if arrow_type in STRING_TYPES:
        return StringArray(column.cast(pa.large_string()) if arrow_type == pa.string_view() else column)
    if pa.types.is_decimal(arrow_type):
        return convert_to_flat_array(column.cast(pa.float64()))
    is_integral = pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    if pa.types.is_floating(arrow_type) or (is_integral and not column.null_count):
        return np.asarray(column.to_numpy())
    if isinstance(arrow_type, pa.FixedShapeTensorType) and not column.null_count:
        return np.asarray((column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()).to_numpy_ndarray())
    return _convert_lists(column) if is_list_type(arrow_type) else None


def widen_offsets(column: Any) -> Any:
    """Cast strings and bytes to the types with 64-bit offsets, which `take` can fill beyond 2 GiB."""
    if column.type in (pa.binary(), pa.binary_view()):
        return column.cast(pa.large_binary())
    return column.cast(pa.large_string()) if column.type in STRING_TYPES else column


def is_list_type(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_file_struct(arrow_type: pa.DataType) -> bool:
    """Whether it is the type of a Hugging Face image."""
    return pa.types.is_struct(arrow_type) and {field.name for field in arrow_type} == {"bytes", "path"}


def take_objects(column: pa.ChunkedArray, rows: Indices) -> list[Any]:
    """Convert only `rows` of `column` to Python objects."""
    values = [column[row].as_py() for row in rows.tolist()]
    if is_file_struct(column.type):
        return [value and (value["bytes"] or value["path"]) for value in values]
    return values


def _convert_lists(column: pa.ChunkedArray) -> NDArray[Any] | Ragged | None:
    flattened = pc.list_flatten(column)
    is_untyped_empty = pa.types.is_null(flattened.type) and not len(flattened)
    items = np.empty(0, np.int64) if is_untyped_empty else convert_to_flat_array(flattened)
    if isinstance(items, Ragged):  # Nested lists, such as boxes, need inner lists of equal length.
        widths = np.unique(items.lengths).tolist() or [0]
        if len(widths) > 1:
            return None
        items = items.items.reshape(len(items), widths[0], *items.items.shape[1:])
    if not isinstance(items, np.ndarray):
        return None
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        return items.reshape(len(column), column.type.list_size, *items.shape[1:])
    return Ragged(items, compute_offsets(pc.list_value_length(column).fill_null(0).to_numpy()))
