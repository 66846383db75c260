"""The representations of a column's values for a chunk of rows.

Flat representations let one NumPy call process the whole chunk. A list is the fallback for all other values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.dataframe.values.pillow_conversion import convert_index_arrays_to_rgb, convert_pillow_image
from feedframe.dataframe.values.views import Views
from feedframe.ops.errors import InputError
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.runtime.lazy_imports import is_tensor, is_tensor_type, torch
from feedframe.ops.sequences import gather_runs

Indices = NDArray[np.int64]


def compute_offsets(lengths: Any) -> Indices:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Ragged:
    """Arrays that differ in length: row i is `items[offsets[i]:offsets[i + 1]]`."""

    items: NDArray[Any]
    offsets: Indices

    @classmethod
    def from_rows(cls, rows: Sequence[NDArray[Any]]) -> Self:
        # An empty row may have any type and shape, as `np.array([])` does.
        nonempty_rows = [row for row in rows if len(row)] or rows[:1] or [np.empty(0)]
        return cls(np.concatenate(nonempty_rows), compute_offsets([len(row) for row in rows]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def row_indices(self) -> Indices:
        """The row index of each item."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, rows: Indices) -> Self:
        starts = self.offsets[rows]
        offsets = compute_offsets(self.offsets[rows + 1] - starts)
        return type(self)(gather_runs(self.items, starts, offsets), offsets)

    def filter_items(self, keep: NDArray[np.bool_]) -> Self:
        """Return the same rows with only the items where `keep` is True."""
        return type(self)(self.items.compress(keep, axis=0), compute_offsets(keep)[self.offsets])


DeferredImages = Recipe | Views
Values = NDArray[Any] | Ragged | DeferredImages | list[Any]


def take(values: Values, rows: Indices) -> Values:
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    if isinstance(values, np.ndarray) and values.flags.c_contiguous:
        return values.take(rows, axis=0)  # Faster than indexing, but it would copy all of a strided array.
    return values[rows] if isinstance(values, np.ndarray) else values.take(rows)


def slice_rows(values: Values, rows: slice) -> Values:
    """Return the contiguous range `rows` of `values`, without copying."""
    if isinstance(values, Ragged):
        offsets = values.offsets[rows.start : rows.stop + 1]
        return Ragged(values.items[offsets[0] : offsets[-1]], offsets - offsets[0])
    return values.take(rows) if isinstance(values, DeferredImages) else values[rows]


def concatenate(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    chunks: list[Any] = list(parts)
    if all(isinstance(part, Recipe) for part in chunks) and len({(part.channels, part.dtype) for part in chunks}) == 1:
        return Recipe.concatenate(chunks)
    if all(isinstance(part, Views) for part in chunks):
        if len(view_counts := {len(part.recipes) for part in chunks}) > 1:
            raise InputError(f"all rows of a column must have the same number of views, not {sorted(view_counts)}")
        return Views(tuple(map(Recipe.concatenate, zip(*(part.recipes for part in chunks), strict=True))))
    if all(isinstance(part, np.ndarray) and _are_compatible(part, chunks[0]) for part in chunks):
        return np.concatenate(chunks)
    if all(isinstance(part, Ragged) and _are_compatible(part.items, chunks[0].items) for part in chunks):
        lengths = np.concatenate([part.lengths for part in chunks])
        return Ragged(np.concatenate([part.items for part in chunks]), compute_offsets(lengths))
    return list(chain.from_iterable(map(to_rows, parts)))


def _are_compatible(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether concatenation needs no type promotion, which would make a value depend on the rest of its chunk."""
    return (first.shape[1:], first.dtype) == (second.shape[1:], second.dtype)


def to_rows(values: Values) -> list[Any]:
    """Return a list with one value per row. Recipes are rendered."""
    if isinstance(values, Ragged):
        return [values.items[start:end] for start, end in pairwise(values.offsets.tolist())]
    return list(values.to_pixels() if isinstance(values, DeferredImages) else values)


def as_recipe(values: Values) -> Recipe:
    if isinstance(values, Recipe):
        return values
    if isinstance(values, np.ndarray):
        return Recipe.from_stack(values)
    return Recipe.from_arrays([np.asarray(row) for row in convert_index_arrays_to_rgb(to_rows(values))])


def as_ragged(values: Values) -> Ragged:
    if isinstance(values, Ragged):
        return values
    if isinstance(values, np.ndarray) and values.ndim > 1:
        row_count, length, *item_shape = values.shape
        return Ragged(values.reshape(row_count * length, *item_shape), np.arange(row_count + 1) * length)
    return Ragged.from_rows([np.asarray(row) for row in to_rows(values)])


def as_numpy(value: Any) -> Any:
    """Convert a tensor or a Pillow image to a NumPy array. Any other `value` is returned unchanged."""
    if is_tensor(value):
        try:
            return value.numpy()
        except TypeError, RuntimeError:  # It is bfloat16, on another device, or has a gradient.
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return convert_pillow_image(value) if isinstance(value, Image.Image) else value


def as_numpy_rows(values: list[Any]) -> list[Any]:
    types = set(map(type, values))
    needs_conversion = any(is_tensor_type(value_type) or issubclass(value_type, Image.Image) for value_type in types)
    return list(map(as_numpy, values)) if needs_conversion else values
