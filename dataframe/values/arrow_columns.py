"""Converts a column's values to Arrow, and class indices to class names."""

import math
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedframe.dataframe.values.arrow_conversion import is_list_type, widen_offsets
from feedframe.dataframe.values.column_values import Ragged, Values, as_numpy_rows, compute_offsets, to_rows

CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, pa.ArrowException)


def convert_to_arrow(values: Values) -> Any:
    """Convert arrays to nested lists. The result may share memory with `values`."""
    if isinstance(values, Ragged):
        return pa.ListArray.from_arrays(pa.array(values.offsets, pa.int32()), convert_to_arrow(values.items))
    if isinstance(values, np.ndarray) and values.dtype.kind != "O" and all(values.shape[1:]):
        array = pa.array(values.reshape(math.prod(values.shape)))
        for length in reversed(values.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, length)
        return array
    rows = as_numpy_rows(to_rows(values))
    row_types = set(map(type, rows))
    if any(issubclass(row_type, np.ndarray) for row_type in row_types):
        if all(getattr(row, "ndim", 0) for row in rows):
            return convert_arrays_to_lists(rows)
        rows = [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]
    if row_types <= {list, tuple} and isinstance(next(chain.from_iterable(rows), None), np.ndarray):  # Such as views.
        offsets = pa.array(compute_offsets(list(map(len, rows))), pa.int32())
        return pa.ListArray.from_arrays(offsets, convert_to_arrow(list(chain.from_iterable(rows))))
    if any(issubclass(row_type, os.PathLike) for row_type in row_types):
        rows = [os.fspath(row) if isinstance(row, os.PathLike) else row for row in rows]
    if any(hasattr(row_type, "to_list") for row_type in row_types):  # Such as `Detections`.
        rows = [row.to_list() if hasattr(row, "to_list") else row for row in rows]
    return widen_offsets(pa.array(rows))


def convert_arrays_to_lists(arrays: list[NDArray[Any]]) -> pa.Array:
    """Convert arrays of one rank to nested lists. An empty array may have any rank and dtype."""
    nonempty_arrays = [array for array in arrays if len(array)] or arrays[:1]
    rank = nonempty_arrays[0].ndim
    shapes = np.array([array.shape if len(array) else (0,) * rank for array in arrays])
    values = pa.array(np.concatenate(nonempty_arrays, axis=None))
    for axis in reversed(range(rank)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        values = pa.ListArray.from_arrays(pa.array(compute_offsets(lengths), pa.int32()), values)
    return values


def concatenate_arrow(parts: Sequence[Any]) -> pa.ChunkedArray:
    """Concatenate arrays, promoting their types where they differ."""
    if any(part.type != parts[0].type for part in parts):
        # Lists without items have an arbitrary item type, as `np.array([])` does.
        typed_parts = [part for part in parts if not is_list_type(part.type) or len(pc.list_flatten(part))] or parts
        schemas = [pa.schema({"values": part.type}) for part in typed_parts]
        arrow_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        parts = [
            pa.array(part.to_pylist(), arrow_type)
            if is_list_type(part.type) and not len(pc.list_flatten(part))
            else part.cast(arrow_type)
            for part in parts
        ]
    return pa.chunked_array(parts, parts[0].type if parts else pa.null())


def normalize_keys(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return values that Arrow can sort and hash: NaN becomes null, and -0.0 becomes 0.0."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        return pc.if_else(pc.is_nan(column), None, pc.add(column, pa.scalar(0, column.type)))
    return widen_offsets(column)


def has_class_indices(arrow_type: pa.DataType) -> bool:
    """Whether a column of this type can index classes. Mixed and one-hot labels are floats."""
    return bool(pa.types.is_integer(arrow_type.value_type if is_list_type(arrow_type) else arrow_type))


def lookup_class_names(indices: pa.ChunkedArray, classes: Sequence[str]) -> pa.ChunkedArray:
    """Return dictionary-encoded names. An index that is out of range, such as -1 for no label, becomes null."""
    names = pa.array(classes, pa.large_string()).dictionary_encode()

    def lookup_chunk(chunk: pa.Array) -> pa.Array:
        if is_list_type(chunk.type):
            offsets = compute_offsets(pc.list_value_length(chunk).fill_null(0).to_numpy())
            items = lookup_chunk(chunk.flatten())
            return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=chunk.is_null())
        is_valid = pc.and_(pc.greater_equal(chunk, 0), pc.less(chunk, len(names)))
        return names.take(pc.if_else(is_valid, chunk, None))

    return pa.chunked_array([lookup_chunk(chunk) for chunk in indices.chunks or [pa.array([], indices.type)]])
