"""Transforms masks and label maps. Arrays become recipes with one channel per byte, which is exact for any dtype."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints
from feedframe.dataframe.steps.images.annotations.transformer import AnnotationTransformer, PolygonTransformer
from feedframe.dataframe.values.column_values import Indices, Ragged, Values, to_rows
from feedframe.dataframe.values.vector_masks import measure_masks, rasterize_masks, transform_mask_state
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.rasterization import compute_mask_bounds
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes, create_axis_matrices, create_warp
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.numeric import ceil_divide

EMPTY_LABEL = 255


def get_fill(column: Column, dtype: np.dtype[Any]) -> float:
    """The value in the padded areas of a mask `column` of `dtype`."""
    return _get_default_fill(column.role, dtype) if column.fill is None else column.fill


def _get_default_fill(role: str, dtype: np.dtype[Any]) -> float:
    return EMPTY_LABEL if role == "label-map" and dtype.kind != "f" else 0


def find_foreground(column: Column, masks: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the pixels of a mask `column` that are neither zero nor padding."""
    if fill := get_fill(column, masks.dtype):
        return np.asarray((masks != 0) & (masks != fill) & (masks == masks))
    return masks.astype(bool, copy=False)


def fill_padding(masks: NDArray[Any], is_padding: NDArray[np.bool_], role: str, fill: float | None) -> NDArray[Any]:
    """Return a copy of `masks` that has `fill`, or the default for `role`, where the (H, W) `is_padding` is true."""
    fill = _get_default_fill(role, masks.dtype) if fill is None else fill
    result = masks.astype(_widen_dtype(masks.dtype, fill), order="C")
    np.copyto(result, fill, "unsafe", is_padding)
    return result


@lru_cache
def _widen_dtype(dtype: np.dtype[Any], fill: float) -> np.dtype[Any]:
    """`dtype`, or a wider integer type if `dtype` cannot represent `fill`."""
    if dtype.kind == "b" and fill in (0, 1):
        return dtype
    if dtype.kind == "f":
        if not float(np.finfo(dtype).max) < abs(fill) < np.inf:
            return dtype
    elif isinstance(fill, int):
        for name in (dtype.name, "uint8", "int16", "int32", "int64"):
            candidate = np.dtype(name)
            is_wider = candidate.kind != "b" and np.can_cast(dtype, candidate)
            if is_wider and np.iinfo(candidate).min <= fill <= np.iinfo(candidate).max:
                return candidate
    raise InputError(f"fill={fill} cannot be represented in masks of type {dtype}")


class _MaskStack(NamedTuple):
    """One row's masks. Rows of one dtype share a recipe, so that a step transforms them in one call."""

    recipe: Recipe
    masks: Indices
    """The row indices of the masks in `recipe`."""
    dtype: np.dtype[Any]
    size: tuple[int, ...]


def _group_indices(keys: Iterable[Any]) -> list[list[int]]:
    """Return the positions of each distinct key."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return list(positions.values())


def _split_indices(counts: list[int]) -> list[Indices]:
    indices = np.arange(sum(counts))
    return [indices[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]


def _gather_masks(stacks: list[_MaskStack]) -> Recipe:
    """Return the concatenated masks of `stacks`, which must share a recipe."""
    return stacks[0].recipe.take(np.concatenate([stack.masks for stack in stacks]))


def _transform_stacks(state: list[_MaskStack], transform: Callable[[Recipe, Indices], Recipe]) -> list[_MaskStack]:
    """Call `transform` with the masks of all rows that share a recipe, and the row index of each mask."""
    result = list(state)
    for rows in _group_indices(id(stack.recipe) for stack in state):
        counts = [len(state[row].masks) for row in rows]
        recipe = transform(_gather_masks([state[row] for row in rows]), np.repeat(rows, counts))
        for row, masks in zip(rows, _split_indices(counts), strict=True):
            result[row] = _MaskStack(recipe, masks, *state[row][2:])
    return result


def drop_empty_masks(chunk: Chunk, rows: Values, bounds: Ragged) -> Values:
    flags = to_rows(Ragged(bounds.items[:, 2] > 0, bounds.offsets))
    return [masks if keep.all() else masks[keep] for masks, keep in zip(to_rows(rows), flags, strict=True)]


def materialize_label_map(column: Column, operation: str) -> Column:
    """Return `column` with its padding rendered, so that it is opaque as a layer over another map."""

    def materialize(chunk: Chunk, state: list[_MaskStack]) -> list[_MaskStack]:
        return _transform_stacks(state, lambda recipe, _: recipe.flatten_layers())

    state = column.box_polygons
    return replace(column, box_polygons=state and Node(NodeKind.COMPUTE, operation, materialize, (state,)))


class MaskTransformer(AnnotationTransformer):
    """Transforms (objects, H, W) masks."""

    _shape_name = "(objects, H, W)"

    def create_state(self, values: Values, sizes: Sizes) -> list[_MaskStack]:
        arrays = list(map(self._require_masks, to_rows(values), map(tuple, sizes.tolist()), strict=True))
        stacks = {}
        for rows in _group_indices(masks.dtype for masks in arrays):
            dtype = arrays[rows[0]].dtype
            recipe = Recipe.from_stacks([self._xor_fill(arrays[row][..., None].view(np.uint8), dtype) for row in rows])
            for row, masks in zip(rows, _split_indices([len(arrays[row]) for row in rows]), strict=True):
                stacks[row] = _MaskStack(recipe, masks, dtype, arrays[row].shape[1:])
        return [stacks[row] for row in range(len(arrays))]

    def _require_masks(self, row: Any, size: tuple[int, ...]) -> NDArray[Any]:
        masks = self._as_stack(np.asarray(row), size)
        if masks.shape[1:] != size or masks.dtype.kind not in "biuf":
            cause = f"{self.name!r} must be {self._shape_name} like its {size} image, not {np.shape(row)}"
            if masks.shape[1:] == size[::-1] != size:
                cause += '; if it ignores EXIF, pass exif="ignore" to read_image, or where a dataset is opened'
            raise InputError(cause)
        return np.ascontiguousarray(masks, _widen_dtype(masks.dtype, get_fill(self.column, masks.dtype)))

    def _xor_fill(self, raw_bytes: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[np.uint8]:
        """Swap the fill value with zero, because a recipe has one fill value for all channels."""
        fill = get_fill(self.column, dtype)
        return raw_bytes ^ np.array([fill], dtype).view(np.uint8) if fill else raw_bytes

    def _as_stack(self, masks: NDArray[Any], size: tuple[int, ...]) -> NDArray[Any]:
        return masks if masks.size else masks.reshape(0, *size)

    def count_objects(self, state: list[_MaskStack]) -> Indices:
        return np.array([len(stack.masks) for stack in state], np.int64)

    def apply_transform(self, state: list[_MaskStack], transform: GeometricTransform) -> list[_MaskStack]:
        stacks = _transform_stacks(
            state, lambda recipe, rows: recipe.apply_transform(transform.create_mask_transform(rows))
        )
        sizes = map(tuple, transform.sizes.tolist())
        return [_MaskStack(*stack[:3], size) for stack, size in zip(stacks, sizes, strict=True)]

    def filter_objects(self, state: list[_MaskStack], visible: Ragged) -> list[_MaskStack]:
        self._validate_object_counts(state, visible)
        return [stack._replace(masks=stack.masks[flags]) for stack, flags in zip(state, to_rows(visible), strict=True)]

    def merge_rows(self, state: list[_MaskStack], group_size: int) -> list[_MaskStack]:
        merged = []
        for start in range(0, len(state), group_size):
            stacks = [stack for stack in state[start : start + group_size] if len(stack.masks)] or [state[start]]
            if len(dtypes := {str(stack.dtype) for stack in stacks}) > 1:
                names = " and ".join(sorted(dtypes))
                raise InputError(f"cannot mix images whose {self.name!r} are {names}; convert to one dtype with map")
            if all(stack.recipe is stacks[0].recipe for stack in stacks):
                merged.append(stacks[0]._replace(masks=np.concatenate([stack.masks for stack in stacks])))
            else:
                recipe = Recipe.concatenate([_gather_masks([stack]) for stack in stacks])
                merged.append(stacks[0]._replace(recipe=recipe, masks=np.arange(len(recipe))))
        return merged

    def compute_bounds(self, chunk: Chunk, rows: Values) -> Ragged:
        """Return the bounds of the pixels in each rendered mask that are neither zero nor padding."""
        return Ragged.from_rows(list(map(self._measure_masks, to_rows(rows))))

    def compute_state_bounds(self, chunk: Chunk, state: list[_MaskStack]) -> Ragged:
        """Like `compute_bounds` at stride 1. Only one row has full-resolution pixels at a time."""
        return Ragged.from_rows([self._measure_masks(self._render_stacks([stack])[0]) for stack in state])

    def _measure_masks(self, masks: NDArray[Any]) -> NDArray[Any]:
        is_binary = masks.itemsize == 1 and not get_fill(self.column, masks.dtype)  # Any nonzero byte counts.
        return compute_mask_bounds(masks.view(bool) if is_binary else find_foreground(self.column, masks))

    def convert_to_values(self, state: list[_MaskStack]) -> Values:
        if (stride := self.column.mask_stride) > 1:
            sizes = ceil_divide(np.array([stack.size for stack in state]), stride)
            matrices = create_axis_matrices(np.full(sizes.shape, 1 / stride), 0)
            state = self.apply_transform(state, create_warp(matrices, sizes, Filter.LABEL))
        return self._render_stacks(state)

    def _render_stacks(self, state: list[_MaskStack]) -> list[NDArray[Any]]:
        results = {}
        for rows in _group_indices((id(stack.recipe), stack.size) for stack in state):
            recipe = _gather_masks([state[row] for row in rows])
            _, _, dtype, size = state[rows[0]]
            raw_bytes = np.asarray(recipe.to_pixels(), np.uint8).reshape(len(recipe), *size, dtype.itemsize)
            masks, start = self._xor_fill(raw_bytes, dtype).view(dtype)[..., 0], 0
            for row in rows:
                results[row] = masks[start : start + len(state[row].masks)]
                start += len(results[row])
        return [results[row] for row in range(len(state))]


class VectorMaskTransformer(PolygonTransformer):
    """Transforms the polygons and RLEs of a dataset. See `values/vector_masks.py`."""

    def apply_transform(self, state: Ragged, transform: GeometricTransform) -> Ragged:
        return transform_mask_state(state, transform)

    def compute_bounds(self, chunk: Chunk, state: Ragged, sizes: Sizes) -> Ragged:
        return measure_masks(self.column.mask_sources, state, sizes)

    def create_values_node(self, state: Node, sizes: Node, operation: str) -> Node:
        def rasterize(chunk: Chunk, state: Values, sizes: Sizes) -> Values:
            column = self.column
            return rasterize_masks(column.mask_sources, self.normalize_state(state), sizes, column.mask_stride)

        hints = SchedulingHints(returns_new_memory=True)
        return Node(NodeKind.COMPUTE, "rasterize", rasterize, (state, sizes), hints=hints)


class LabelMapTransformer(MaskTransformer):
    """Transforms one (H, W) map of classes or depths per row."""

    _shape_name = "(H, W)"

    def _as_stack(self, masks: NDArray[Any], size: tuple[int, ...]) -> NDArray[Any]:
        return masks[None]

    def filter_objects(self, state: list[_MaskStack], visible: Ragged) -> list[_MaskStack]:
        return state

    def merge_rows(self, state: list[_MaskStack], group_size: int) -> list[_MaskStack]:
        merged = super().merge_rows(state, group_size)
        for rows in _group_indices(id(stack.recipe) for stack in merged):
            recipe = _gather_masks([merged[row] for row in rows]).merge_layers(group_size)
            for row, masks in zip(rows, _split_indices([1] * len(rows)), strict=True):
                merged[row] = merged[row]._replace(recipe=recipe, masks=masks)
        return merged

    def convert_to_values(self, state: list[_MaskStack]) -> Values:
        return list(chain.from_iterable(to_rows(super().convert_to_values(state))))
