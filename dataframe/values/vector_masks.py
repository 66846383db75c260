"""Transforms a dataset's polygon and RLE masks without pixels, so that they are rasterized after the last step.

The state has one (6 + corners, 2) item per object: the key of its `Segmentations` and its index there, its flattened
3x3 matrix, and the convex polygon that remains of its image. A step therefore costs as much as it does for a box.
"""

import mmap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Ragged, Values, compute_offsets
from feedframe.dataframe.values.segmentations import MAX_MASK_PIXELS, Segmentations
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.boxes import clip_polygons, convert_boxes_to_polygons, transform_points
from feedframe.ops.geometry.rasterization import rasterize_shapes
from feedframe.ops.geometry.transforms import GeometricTransform, Matrices, Sizes, compose, create_axis_matrices
from feedframe.ops.numeric import ceil_divide

_REFERENCE = 0
_MATRIX = slice(1, 6)
_REGION = slice(6, None)
_MAX_ROW_BYTES = 4 << 30
_MIN_MAPPED_BYTES = 1 << 22
_MIN_SPARSE_MASK_BYTES = 1 << 15


def create_mask_state(masks: Segmentations, objects: Ragged, sizes: Sizes) -> Ragged:
    """Return the state of rows that have the masks at the indices `objects`, in images of `sizes`."""
    references = np.column_stack([np.full(len(objects.items), masks.key), objects.items])
    matrices = create_axis_matrices(masks.scales[objects.items, ::-1], 0)
    regions = convert_boxes_to_polygons(np.hstack([0 * sizes, sizes[:, ::-1]]))[objects.row_indices]
    return Ragged(_pack_items(references, matrices, regions), objects.offsets)


def _pack_items(references: NDArray[Any], matrices: Matrices, regions: NDArray[np.float64]) -> NDArray[np.float64]:
    entries = np.zeros((len(matrices), 10))
    entries[:, :9] = matrices.reshape(-1, 9)
    return np.concatenate([references[:, None], entries.reshape(-1, 5, 2), regions], axis=1)


def _unpack_matrices(items: NDArray[np.float64]) -> Matrices:
    return items[:, _MATRIX].reshape(-1, 10)[:, :9].reshape(-1, 3, 3)


def transform_mask_state(state: Ragged, transform: GeometricTransform) -> Ragged:
    row_indices, items = state.row_indices, state.items
    matrices = compose(transform.forward.take(row_indices, axis=0), _unpack_matrices(items))
    region = transform_points(items[:, _REGION], transform.forward, row_indices)
    if transform.crops:
        region, _ = clip_polygons(region, transform.sizes.take(row_indices, axis=0))
    return Ragged(_pack_items(items[:, _REFERENCE], matrices, region), state.offsets)


def gather_masks(sources: Sequence[Segmentations], state: Ragged) -> Segmentations:
    """Return the untransformed masks of the objects in `state`."""
    keys, indices = state.items[:, _REFERENCE].T.astype(np.int64, order="C")
    if len(sources) == 1:
        return sources[0][indices]
    sources = list({source.key: source for source in sources}.values())  # An unpickled copy has the same key.
    positions = [np.flatnonzero(keys == source.key) for source in sources]
    groups = [source[indices[group]] for source, group in zip(sources, positions, strict=True)]
    return Segmentations.concatenate(groups)[np.argsort(np.concatenate(positions))]


def measure_masks(sources: Sequence[Segmentations], state: Ragged, sizes: Sizes) -> Ragged:
    """Return the bounds of each object's pixels in images of `sizes`, without storing the pixels."""
    return Ragged(_rasterize(sources, state, sizes, 1, None), state.offsets)


def rasterize_masks(sources: Sequence[Segmentations], state: Ragged, sizes: Sizes, stride: int = 1) -> Values:
    """Return the (objects, H, W) masks of each row, in new memory, at 1 / `stride` of the image `sizes`."""
    shapes = np.column_stack([state.lengths, ceil_divide(sizes, stride)])
    if (row_bytes := shapes.prod(axis=1, dtype=float)).max(initial=0) > _MAX_ROW_BYTES:
        raise InputError(
            f"masks of shape {tuple(shapes[row_bytes.argmax()].tolist())} exceed the limit of "
            f"{_MAX_ROW_BYTES >> 30} GiB per row; resize the image, or pass stride= to with_masks"
        )
    offsets = compute_offsets(shapes.prod(axis=1)).tolist()
    pixels = _allocate_zeros(offsets[-1], len(state.items))
    _rasterize(sources, state, shapes[:, 1:], stride, pixels)
    rows = zip(pairwise(offsets), shapes.tolist(), strict=True)
    return [pixels[start:end].reshape(shape) for (start, end), shape in rows]


def _allocate_zeros(size: int, mask_count: int) -> NDArray[np.bool_]:
    """Most of a large mask is never written, and takes no memory in small pages. NumPy would request huge pages.

    A small mask touches most of its pages, and their page faults would cost more than drawing it.
    """
    if size < max(_MIN_MAPPED_BYTES, mask_count * _MIN_SPARSE_MASK_BYTES):
        return np.zeros(size, bool)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), bool)


def _rasterize(
    sources: Sequence[Segmentations], state: Ragged, sizes: Sizes, stride: int, output: NDArray[np.bool_] | None
) -> NDArray[Any]:
    object_sizes = sizes.take(state.row_indices, axis=0)
    if (pixel_count := object_sizes.prod(axis=1, dtype=float).max(initial=0)) > MAX_MASK_PIXELS:
        raise InputError(f"a mask of {pixel_count:,.0f} pixels exceeds the limit of {MAX_MASK_PIXELS:,}")
    matrices, regions = _unpack_matrices(state.items) / [[stride], [stride], [1]], state.items[:, _REGION] / stride
    return rasterize_shapes(gather_masks(sources, state).shapes, matrices, regions, object_sizes, output)
