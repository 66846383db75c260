"""Bounding boxes under geometric transforms.

Each box is tracked as the polygon that remains of it after the transforms so far, and its bounds are computed from that
polygon. Consecutive rotations therefore do not inflate it, and cropped parts do not reappear. Polygon arrays are
(boxes, corners, 2), padded by repeating the last corner.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel

Floats = NDArray[np.float64]

MIN_DIVISOR = 1e-6
"""The lower bound of a projective transform's w. It is 0 on the horizon, where points have no finite position."""


def convert_boxes_to_polygons(boxes: NDArray[Any]) -> Floats:
    return np.asarray(boxes, np.float64)[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def compute_bounding_boxes(polygons: Floats) -> Floats:
    # Make the corner axis outermost, because NumPy is slow to reduce over a short inner axis.
    by_corner = np.ascontiguousarray(polygons.transpose(1, 0, 2))
    return np.concatenate([by_corner.min(axis=0), by_corner.max(axis=0)], axis=1)


def transform_points(points: NDArray[Any], matrices: Floats, row_indices: NDArray[np.int64]) -> Floats:
    """Transform (n, k, 2) `points`, applying `matrices[row_indices[i]]` to `points[i]`."""
    transformed = np.array(points, np.float64, order="C")
    is_out_of_range = row_indices.view(np.uint64).max(initial=0) >= max(len(matrices), 1)
    if transformed.shape[::2] != (len(row_indices), 2) or is_out_of_range:
        raise ValueError(f"row_indices must select one of {len(matrices)} matrices per row of {transformed.shape}")
    _transform_in_place(transformed, np.array(matrices, np.float64, order="C"), row_indices)
    return transformed


def transform_keypoints(
    keypoints: NDArray[Any], matrices: Floats, row_indices: NDArray[np.int64], flip_pairs: Iterable[tuple[int, int]]
) -> Floats:
    """Like `transform_points`, for points with any further values. A mirroring matrix swaps the `flip_pairs`."""
    points = keypoints.astype(np.float64)
    points[..., :2] = transform_points(points[..., :2], matrices, row_indices)
    mirrored_indices = np.flatnonzero(np.linalg.det(matrices)[row_indices] < 0)[:, None]
    for pair in flip_pairs:
        points[mirrored_indices, pair] = points[mirrored_indices, pair[::-1]]
    return points


@kernel
def _transform_in_place(points: Floats, matrices: Floats, row_indices: NDArray[np.int64]) -> None:
    for index in range(len(points)):
        matrix = matrices[row_indices[index]]
        for corner in range(points.shape[1]):
            x, y = points[index, corner, 0], points[index, corner, 1]
            scale = 1 / max(x * matrix[2, 0] + y * matrix[2, 1] + matrix[2, 2], MIN_DIVISOR)
            for axis in range(2):
                points[index, corner, axis] = (x * matrix[axis, 0] + y * matrix[axis, 1] + matrix[axis, 2]) * scale


def clip_polygons(polygons: Floats, sizes: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Clip each polygon to its (height, width). Return the polygons and the fraction of each area that remains."""
    polygon_count, corner_count, _ = polygons.shape
    if sizes.shape != (polygon_count, 2):
        raise ValueError(f"sizes must have shape ({polygon_count}, 2), but has {sizes.shape}")
    clipped, area_fractions = np.empty((polygon_count, corner_count + 4, 2)), np.empty(polygon_count)
    clipped[:, :corner_count] = polygons
    scratch = np.empty((corner_count + 4, 2))
    max_corner_count = _clip_in_place(clipped, corner_count, np.array(sizes, float, order="C"), area_fractions, scratch)
    return clipped[:, :max_corner_count], area_fractions


@kernel
def _compute_area(polygon: Floats, count: int) -> float:
    doubled_area = 0.0
    for i in range(count):
        doubled_area += polygon[i, 0] * polygon[(i + 1) % count, 1] - polygon[(i + 1) % count, 0] * polygon[i, 1]
    return abs(doubled_area) / 2


@kernel
def _clip_in_place(polygons: Floats, input_count: int, sizes: Floats, area_fractions: Floats, scratch: Floats) -> int:
    """Apply Sutherland-Hodgman clipping in place, and return the maximum corner count."""
    max_corner_count = 1
    for index in range(len(polygons)):
        polygon, corner_count = polygons[index], input_count
        original_area = _compute_area(polygon, corner_count)
        for edge in range(4):
            axis, sign = edge % 2, 1.0 if edge < 2 else -1.0
            limit = 0.0 if edge < 2 else sizes[index, 1 - axis]
            output_count = 0
            for i in range(corner_count):
                j = (i + 1) % corner_count
                distance, next_distance = sign * (polygon[i, axis] - limit), sign * (polygon[j, axis] - limit)
                if distance >= 0 and output_count < len(scratch):
                    scratch[output_count, 0], scratch[output_count, 1] = polygon[i, 0], polygon[i, 1]
                    output_count += 1
                if distance * next_distance < 0 and output_count < len(scratch):
                    t = distance / (distance - next_distance)
                    scratch[output_count, axis] = limit
                    scratch[output_count, 1 - axis] = polygon[i, 1 - axis] * (1 - t) + polygon[j, 1 - axis] * t
                    output_count += 1
            corner_count = output_count
            for i in range(corner_count):
                polygon[i, 0], polygon[i, 1] = scratch[i, 0], scratch[i, 1]
        area_fractions[index] = _compute_area(polygon, corner_count) / original_area if original_area > 0 else 0.0
        for i in range(max(corner_count, 1), len(polygon)):
            polygon[i, 0], polygon[i, 1] = polygon[i - 1, 0], polygon[i - 1, 1]
        max_corner_count = max(max_corner_count, corner_count)
    return max_corner_count
