"""Stores the columns of a source as flat arrays, and reads rows from them."""

from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from functools import partial
from itertools import chain
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedframe.dataframe.values.arrow_columns import CONVERSION_ERRORS
from feedframe.dataframe.values.arrow_conversion import convert_to_flat_array, is_file_struct, take_objects
from feedframe.dataframe.values.column_values import Indices, Ragged, Values, as_numpy, as_numpy_rows, take
from feedframe.dataframe.values.pillow_conversion import IMAGE_COLUMN, convert_index_arrays_to_rgb
from feedframe.dataframe.values.string_array import StringArray
from feedframe.ops.errors import InputError
from feedframe.ops.image.recipe import Recipe, is_image_stack
from feedframe.ops.runtime.lazy_imports import is_tensor, is_tensor_type

_OBJECT_ROW_BYTES = 1 << 14
"""The assumed size of a row that is stored as a Python object."""


class ColumnStorage(NamedTuple):
    read: Callable[[Indices], Values]
    """Returns the values at the provided row indices."""
    row_bytes: int
    """The average size of one row."""
    backing_array: Any = None
    """The flat array that holds the column, or None if its values are Python objects."""
    arrow_column: pa.ChunkedArray | None = None
    """The Arrow column whose values `read` converts to Python objects, if there is one."""


def create_column_storage(name: str, sequence: Any) -> ColumnStorage:
    """Create the storage of the column `name`. An array is referenced, not copied."""
    has_length = isinstance(sequence, Sized) and getattr(sequence, "ndim", 1) != 0
    if not has_length or isinstance(sequence, str | bytes | Mapping | set):
        raise InputError(f"column {name!r} must be a sequence with one value per row, not {type(sequence).__name__}")
    if name == IMAGE_COLUMN and isinstance(sequence, list | tuple):
        sequence = convert_index_arrays_to_rgb(as_numpy_rows(list(sequence)))
    return _create_storage(sequence)


def _create_storage(sequence: Any) -> ColumnStorage:
    if is_tensor(sequence):
        sequence = as_numpy(sequence)
    if isinstance(sequence, range):
        sequence = np.arange(sequence.start, sequence.stop, sequence.step)
    if isinstance(sequence, np.ndarray) and sequence.dtype.kind in "UST":
        return _create_flat_storage(lambda strings, rows: strings[rows].tolist(), sequence)
    if type(sequence) in (np.ndarray, np.memmap) and is_image_stack(sequence):  # Excludes masked arrays.
        return _create_flat_storage(Recipe.from_stack, sequence)
    if isinstance(sequence, Ragged) or (isinstance(sequence, np.ndarray) and sequence.dtype.kind != "O"):
        return _create_flat_storage(take, sequence)
    if isinstance(sequence, StringArray):
        return _create_flat_storage(StringArray.take, sequence)._replace(arrow_column=sequence.to_arrow())
    if isinstance(sequence, pa.Array | pa.ChunkedArray):
        return _create_arrow_storage(pa.chunked_array([sequence]) if isinstance(sequence, pa.Array) else sequence)
    if hasattr(sequence, "__arrow_c_stream__"):  # A pandas or polars series, unless it holds other objects.
        with suppress(*CONVERSION_ERRORS):
            return _create_arrow_storage(pa.chunked_array(sequence))
    if not isinstance(sequence, list):
        sequence = sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)
    flat_array = _flatten(sequence) if sequence else np.empty(0)
    if flat_array is not None:
        return _create_storage(flat_array)
    return ColumnStorage(partial(take, list(map(as_numpy, sequence))), _OBJECT_ROW_BYTES)


def _create_arrow_storage(column: pa.ChunkedArray) -> ColumnStorage:
    flat_array = convert_to_flat_array(column)
    if flat_array is None:
        row_bytes = max(_OBJECT_ROW_BYTES, column.nbytes // max(len(column), 1))
        return ColumnStorage(
            partial(take_objects, column), row_bytes, None, None if is_file_struct(column.type) else column
        )
    return _create_storage(flat_array)


def _create_flat_storage(read: Callable[[Any, Indices], Values], flat_array: Any) -> ColumnStorage:
    data = flat_array.items if isinstance(flat_array, Ragged) else flat_array
    return ColumnStorage(partial(read, flat_array), data.nbytes // max(len(flat_array), 1), flat_array)


def _flatten(values: list[Any]) -> Any:
    """Convert `values` to a flat array, or return None if their types do not allow it."""
    value_types = set(map(type, values))

    def have_type(expected_type: Any) -> bool:
        return all(issubclass(value_type, expected_type) for value_type in value_types)

    with suppress(*CONVERSION_ERRORS):
        if have_type(str | PathLike):
            return StringArray.from_strings(values if have_type(str) else list(map(fspath, values)))
        if value_types == {int}:
            return np.fromiter(values, np.int64, len(values))
        if have_type(int | float | np.number | np.bool_):
            array = np.array(values)
            # Integers past int64 would turn into floats or objects.
            return array if array.dtype.kind in "biu" or not have_type(int) else None
        if have_type(list | tuple) and type(next(chain.from_iterable(values), None)) in (int, float):
            return convert_to_flat_array(pa.chunked_array([values]))
        if all(map(is_tensor_type, value_types)) and all(value.ndim < 2 for value in values):
            return _flatten([as_numpy(value)[()] for value in values])
        if have_type(list | tuple | np.ndarray) and all(getattr(value, "ndim", 1) == 1 for value in values):
            ragged = Ragged.from_rows([np.asarray(value) for value in values])
            return ragged if ragged.items.dtype.kind in "biuf" else None
    return None
