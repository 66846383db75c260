"""Tracks the transform from each source image to its augmented version, so that predictions can be mapped back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Ragged, as_numpy, to_rows
from feedframe.dataframe.values.row import Row
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.boxes import (
    compute_bounding_boxes,
    convert_boxes_to_polygons,
    transform_keypoints,
    transform_points,
)
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.transforms import Matrices, Sizes, compose, create_axis_matrices, create_warp
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.lazy_imports import is_tensor, torch
from feedframe.ops.runtime.memory import copy_records

SOURCE_TRANSFORM = np.dtype([("matrix", np.float64, (3, 3)), ("source_size", np.int64, 2), ("size", np.int64, 2)])
"""`matrix` maps source pixel coordinates to those of the augmented image, whose (height, width) is `size`."""


def create_identity_transforms(sizes: Sizes) -> NDArray[np.void]:
    transforms = np.empty(len(sizes), SOURCE_TRANSFORM)
    transforms["matrix"], transforms["source_size"], transforms["size"] = np.eye(3), sizes, sizes
    return transforms


def compose_source_transforms(transforms: NDArray[np.void], matrices: Matrices) -> NDArray[np.void]:
    result = copy_records(transforms)
    result["matrix"] = compose(matrices, transforms["matrix"])
    return result


def to_source(
    boxes: Any,
    batch: Mapping[str, Any],
    column: str | None = None,
    *,
    clip: bool = True,
    flip_pairs: Iterable[tuple[int, int]] | None = None,
) -> Any:
    """Map boxes, keypoints or masks from augmented images back to the pixels of their source images.

    Masks cover the entire augmented image, at any resolution, and are returned at the size of the source image. Float
    masks are interpolated, and others use the nearest pixel. Regions that were cropped away are 0.

    Args:
        boxes: For a batch, one array or tensor per image: (k, 4) xyxy boxes, (k, points, 2 or 3) keypoints, or
            (k, H, W) masks. For a row, one such array or tensor.
        batch: The batch or row, exactly as the frame yielded it.
        column: The image column. Required if `batch` has several.
        clip: Whether to clip the boxes to the source images.
        flip_pairs: The pairs of keypoint indices to swap back in mirrored images. Required if there are any such
            images; pass `()` if the keypoints have no sides.

    Returns:
        The mapped values, in the same structure as `boxes`. The masks of a batch are always a list.

    Raises:
        InputError: If `batch` has no source transform for `column`, or `boxes` has the wrong length or shape.

    Example:
        >>> for batch in frame.letterbox("image", 416).batch(8):
        ...     boxes = to_source(model(batch["image"]), batch)
    """
    transforms = _get_source_transforms(batch, column)
    is_row = transforms.ndim == 0
    if not is_row and len(boxes) != len(transforms):
        raise InputError(f"the batch has {len(transforms)} images, but boxes has {len(boxes)} entries")
    inputs, transforms = ([boxes], transforms[None]) if is_row else (boxes, transforms)
    arrays = [np.asarray(as_numpy(values)) for values in inputs]
    first = next((array for array in arrays if array.size), arrays[0])
    is_mask = first.ndim == 3 and (first.dtype == bool or first.shape[2] not in (2, 3))
    if is_mask:
        results = list(map(_map_masks, arrays, transforms, strict=True))
    elif first.ndim == 3:
        results = _map_keypoints(arrays, first.shape[1:], transforms, flip_pairs)
    else:
        results = _map_boxes(arrays, transforms, clip)
    mapped: list[Any] = [
        torch.from_numpy(result).to(values.device) if is_tensor(values) else result
        for values, result in zip(inputs, results, strict=True)
    ]
    if is_row or is_mask:
        return mapped[0] if is_row else mapped
    if is_tensor(boxes):
        return torch.stack(mapped)
    return np.stack(mapped) if isinstance(boxes, np.ndarray) else mapped


def _get_source_transforms(batch: Mapping[str, Any], column: str | None) -> NDArray[np.void]:
    transforms_by_column = batch.source_transforms if isinstance(batch, Row) else {}
    if not transforms_by_column:
        raise InputError(
            f"to_source found no source transform in batch (a {type(batch).__name__}). Pass the row or batch that the "
            "frame yielded; copied dicts, mixed images and images that `map` replaced have no source transform"
        )
    if column is None and len(transforms_by_column) == 1:
        (column,) = transforms_by_column
    if column is None or column not in transforms_by_column:
        raise InputError(
            f"to_source needs column= to be one of {', '.join(map(repr, transforms_by_column))}, not {column!r}"
        )
    return np.asarray(transforms_by_column[column])


def _map_boxes(arrays: Sequence[NDArray[Any]], transforms: NDArray[np.void], clip: bool) -> list[Any]:
    for array in arrays:
        if array.size and (array.ndim != 2 or array.shape[1] != 4):
            raise InputError(f"the boxes of one image must have the shape (k, 4), not {array.shape}")
    ragged = Ragged.from_rows([array.reshape(-1, 4) for array in arrays])
    polygons, row_indices = convert_boxes_to_polygons(ragged.items), ragged.row_indices
    inverse_matrices = np.linalg.inv(transforms["matrix"])
    mapped = compute_bounding_boxes(transform_points(polygons, inverse_matrices, row_indices))
    if clip:
        mapped = np.minimum(np.maximum(mapped, 0), transforms["source_size"][:, [1, 0, 1, 0]][row_indices])
    return _split_coordinates(mapped, ragged)


def _split_coordinates(coordinates: NDArray[np.float64], original: Ragged) -> list[Any]:
    dtype = np.float64 if original.items.dtype == np.float64 else np.float32
    return to_rows(Ragged(coordinates.astype(dtype), original.offsets))


def _map_keypoints(
    arrays: Sequence[NDArray[Any]],
    shape: tuple[int, ...],
    transforms: NDArray[np.void],
    flip_pairs: Iterable[tuple[int, int]] | None,
) -> list[Any]:
    for array in arrays:
        if array.size and array.shape[1:] != shape:
            raise InputError(f"all keypoints must have the shape (k, {shape[0]}, {shape[1]}), not {array.shape}")
    is_mirrored = np.linalg.det(transforms["matrix"]) < 0
    if flip_pairs is None and is_mirrored.any():
        raise InputError(
            "the keypoints of a mirrored image have their sides swapped: pass "
            "flip_pairs=frame.keypoint_schema.flip_pairs, or flip_pairs=() if they have no sides"
        )
    ragged = Ragged.from_rows([array.reshape(-1, *shape) for array in arrays])
    pairs = list(flip_pairs or ())
    if not all(0 <= index < shape[0] for pair in pairs for index in pair):
        raise InputError(f"flip_pairs must hold indices from 0 to {shape[0] - 1}, but is {pairs}")
    inverse_matrices = np.linalg.inv(transforms["matrix"])
    return _split_coordinates(transform_keypoints(ragged.items, inverse_matrices, ragged.row_indices, pairs), ragged)


def _map_masks(masks: NDArray[Any], transform: np.void) -> NDArray[Any]:
    source_size, image_size = transform["source_size"], transform["size"]
    if not masks.size:
        return np.zeros((0, *source_size), masks.dtype)
    if masks.ndim != 3 or masks.dtype.kind not in "biuf":
        raise InputError(f"the masks of one image must be numbers of shape (k, H, W), not {masks.shape}")
    scales = image_size / masks.shape[1:]
    # With a stride, the sides are rounded up, so the mask may extend beyond the image.
    stride = max(1, round(scales[image_size.argmax()]))
    if tuple(ceil_divide(image_size, stride)) == masks.shape[1:]:
        scales = np.full(2, stride)
    forward = np.linalg.inv(transform["matrix"]) @ create_axis_matrices(np.tile(scales, (len(masks), 1)), 0)
    is_float = masks.dtype.kind == "f"
    pixels = np.ascontiguousarray(masks, np.float32 if is_float else None)[..., None]
    warp = create_warp(forward, np.tile(source_size, (len(masks), 1)), Filter.LINEAR if is_float else Filter.LABEL, 0)
    # With one channel per byte, nearest-neighbor sampling is exact for any dtype.
    recipe = Recipe.from_stack(pixels if is_float else pixels.view(np.uint8)).apply_transform(warp)
    return np.asarray(recipe.to_pixels()).view(pixels.dtype)[..., 0]
