"""Rasterizes polygons and run-length encodings (RLEs) under projective transforms, and measures masks.

A polygon covers the same pixels as in pycocotools: its vertices are rounded to a grid of `_SUBPIXELS` per pixel, and
the even-odd rule applies. Each edge toggles one cell in every column that it crosses, and a running XOR down the
columns fills the interior, so that the inner loops process contiguous rows.

A window is (left, top, right, bottom) in pixels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel, subroutine
from feedframe.ops.compiler.pointers import clear_elements, create_pointer, get_pointer
from feedframe.ops.geometry.boxes import MIN_DIVISOR, Floats
from feedframe.ops.runtime.memory import get_address

type _Integers = NDArray[np.int64]
type _Bytes = NDArray[np.uint8]
type _Window = tuple[int, int, int, int]

_SUBPIXELS = 5
_MAX_POSITION = 1e15
"""Clamps transformed coordinates to the range in which float64 represents every integer."""


class Shapes(NamedTuple):
    """Objects that are each a union of polygons or one RLE, as flat arrays."""

    values: Floats
    """The x, y pairs of polygons, and the run lengths of RLEs: column-major, starting with the background."""
    value_offsets: _Integers
    """The range of `values` of each part, which is a polygon or an RLE."""
    part_offsets: _Integers
    """The range of parts of each object."""
    rle_sizes: _Integers
    """(objects, 2): the (height, width) of an RLE, or zeros for polygons."""


def rasterize_shapes(
    shapes: Shapes, matrices: Floats, regions: Floats, sizes: _Integers, output: NDArray[np.bool_] | None = None
) -> _Integers:
    """Return the xyxy bounds of each object's pixels, which are zeros if it has none.

    Args:
        shapes: The objects.
        matrices: (objects, 3, 3) transforms to pixel coordinates.
        regions: (objects, corners, 2) convex polygons in pixel coordinates. Pixels outside them are omitted.
        sizes: (objects, 2) mask sizes, as (height, width).
        output: A zeroed flat array that receives the masks consecutively, or None to compute only the bounds.
    """
    object_count, pixel_counts = len(sizes), sizes.prod(axis=1)
    lengths = {len(shapes.part_offsets) - 1, len(shapes.rle_sizes), len(matrices), len(regions)}
    is_output_valid = output is None or (output.shape == (pixel_counts.sum(),) and output.flags.c_contiguous)
    if lengths != {object_count} or matrices.shape[1:] != (3, 3) or regions.shape[2] != 2 or not is_output_valid:
        raise ValueError(f"shapes, matrices, regions and output must match the {object_count} sizes")
    bounds = np.zeros((object_count, 4), np.int64)
    if object_count:
        height, width = sizes.max(axis=0).tolist()
        scratch = (
            np.empty(pixel_counts.max() + width, np.uint8),
            np.empty(shapes.rle_sizes.prod(axis=1).max(), np.uint8),
            np.empty((height, 2), np.int64),
            np.empty(width, np.uint8),
        )
        # Writable C arrays, so that the kernel has one signature.
        inputs = [np.require(array, requirements=["C", "W"]) for array in (*shapes, matrices, regions, sizes)]
        arguments: list[Any] = [*inputs, 0 if output is None else get_address(output), bounds, *scratch]
        _rasterize(*arguments)
    return bounds


def compute_mask_bounds(masks: NDArray[np.bool_]) -> _Integers:
    """Return the xyxy bounds of the true pixels in each of (objects, H, W) `masks`, or zeros if there are none."""
    bounds = np.zeros((len(masks), 4), np.int64)
    _measure_masks(np.require(masks, bool, ["C", "W"]).view(np.uint8), bounds, np.empty(masks.shape[2], np.uint8))
    return bounds


def compute_shape_areas(shapes: Shapes) -> Floats:
    """Return the area of each object: its pixel count, or the sum of its polygons' areas."""
    areas = np.zeros(len(shapes.rle_sizes))
    _sum_areas(*shapes, areas)
    return areas


@kernel
def _sum_areas(
    values: Floats, value_offsets: _Integers, part_offsets: _Integers, rle_sizes: _Integers, areas: Floats
) -> None:
    for index in range(len(areas)):
        for part in range(part_offsets[index], part_offsets[index + 1]):
            items, total = values[value_offsets[part] : value_offsets[part + 1]], 0.0
            for i in range(0, len(items) - 1, 2):
                total += (
                    items[i + 1] if rle_sizes[index, 0] else (items[i - 2] * items[i + 1] - items[i] * items[i - 1]) / 2
                )
            areas[index] += abs(total)


@kernel
def _measure_masks(masks: _Bytes, bounds: _Integers, column_hits: _Bytes) -> None:
    _, height, width = masks.shape
    for index in range(len(masks)):
        clear_elements(get_pointer(column_hits), width)
        for y in range(height):
            row = get_pointer(masks) + (index * height + y) * width
            _record_row(row, get_pointer(column_hits), width, y, bounds[index])
        _record_columns(column_hits, width, bounds[index])


@kernel
def _rasterize(
    values: Floats,
    value_offsets: _Integers,
    part_offsets: _Integers,
    rle_sizes: _Integers,
    matrices: Floats,
    regions: Floats,
    sizes: _Integers,
    address: int,
    bounds: _Integers,
    coverage: _Bytes,
    bitmap: _Bytes,
    spans: _Integers,
    column_hits: _Bytes,
) -> None:
    """Each part is drawn into `coverage`, which has the width of its window, and then merged into the mask."""
    for index in range(len(sizes)):
        height, width, matrix = sizes[index, 0], sizes[index, 1], matrices[index]
        clear_elements(get_pointer(column_hits), width)
        for part in range(part_offsets[index], part_offsets[index + 1]):
            part_values = values[value_offsets[part] : value_offsets[part + 1]]
            if rle_sizes[index, 0]:
                window = _draw_runs(part_values, rle_sizes[index, 0], matrix, height, width, bitmap, coverage)
            else:
                window = _draw_polygon(part_values, matrix, height, width, coverage)
            _find_spans(regions[index], window, spans)
            left, top, right, bottom = window
            for y in range(top, bottom):
                start, length = spans[y, 0], spans[y, 1] - spans[y, 0]
                row = get_pointer(coverage) + (y - top) * (right - left) + (start - left)
                _record_row(row, get_pointer(column_hits) + start, length, y, bounds[index])
                if address:
                    target = create_pointer(address + y * width + start, np.uint8)
                    for x in range(length):
                        target[x] |= row[x]
        _record_columns(column_hits, width, bounds[index])
        if address:
            address += height * width


@subroutine
def _record_row(row: Any, column_hits: Any, length: int, y: int, bounds: _Integers) -> None:
    has_pixels = np.uint8(0)
    for x in range(length):
        column_hits[x] |= row[x]
        has_pixels |= row[x]
    if has_pixels:
        bounds[1] = min(bounds[1], y) if bounds[3] else y
        bounds[3] = max(bounds[3], y + 1)


@subroutine
def _record_columns(column_hits: _Bytes, width: int, bounds: _Integers) -> None:
    left, right = 0, width
    if bounds[3]:
        while not column_hits[left]:
            left += 1
        while not column_hits[right - 1]:
            right -= 1
        bounds[0], bounds[2] = left, right


@subroutine
def _evaluate_row(matrix: Floats, row: int, x: float, y: float) -> float:
    return float(x * matrix[row, 0] + y * matrix[row, 1] + matrix[row, 2])


@subroutine
def _transform_point(matrix: Floats, x: float, y: float) -> tuple[float, float]:
    scale = 1 / max(_evaluate_row(matrix, 2, x, y), MIN_DIVISOR)
    return _evaluate_row(matrix, 0, x, y) * scale, _evaluate_row(matrix, 1, x, y) * scale


@subroutine
def _round_clamped(value: float, low: float, high: float) -> int:
    """Round half up. NaN becomes `low`."""
    return math.floor((min(value, high) if value > low else low) + 0.5)


@subroutine
def _find_window(points: Any, matrix: Floats, height: int, width: int) -> _Window:
    """Return a window that contains the transformed x, y pairs `points`, with a margin for rounding."""
    min_x = min_y = np.inf
    max_x = max_y = -np.inf
    for index in range(len(points) // 2):
        if _evaluate_row(matrix, 2, points[2 * index], points[2 * index + 1]) < MIN_DIVISOR:
            return 0, 0, width, height  # A shape that crosses the horizon is unbounded.
        x, y = _transform_point(matrix, points[2 * index], points[2 * index + 1])
        min_x, min_y, max_x, max_y = min(min_x, x), min(min_y, y), max(max_x, x), max(max_y, y)
    left, top = _round_clamped(min_x - 1, 0.0, width), _round_clamped(min_y - 1, 0.0, height)
    return left, top, _round_clamped(max_x + 1, left, width), _round_clamped(max_y + 1, top, height)


@subroutine
def _snap_vertex(matrix: Floats, x: float, y: float) -> tuple[int, int]:
    x, y = _transform_point(matrix, x, y)
    limit = _MAX_POSITION
    return _round_clamped(_SUBPIXELS * x, -limit, limit), _round_clamped(_SUBPIXELS * y, -limit, limit)


@subroutine
def _draw_polygon(points: Floats, matrix: Floats, height: int, width: int, coverage: _Bytes) -> _Window:
    window = left, top, right, bottom = _find_window(points, matrix, height, width)
    cells, stride, vertex_count = get_pointer(coverage), right - left, len(points) // 2
    if vertex_count and stride and bottom > top:
        clear_elements(cells, (bottom - top + 1) * stride)
        _toggle_outline(points, matrix, window, cells)
        for y in range(1, bottom - top):
            row, previous_row = cells + y * stride, cells + (y - 1) * stride
            for x in range(stride):
                row[x] ^= previous_row[x]
    return window


@subroutine
def _toggle_outline(points: Floats, matrix: Floats, window: _Window, cells: Any) -> None:
    """Toggle the polygon's edges. A part that was cropped away may cross a later transform's horizon, so clip there."""
    first = previous = (0, 0)
    has_vertex, vertex_count = False, len(points) // 2
    x0, y0 = points[2 * vertex_count - 2], points[2 * vertex_count - 1]
    distance0 = _evaluate_row(matrix, 2, x0, y0) - MIN_DIVISOR
    for index in range(vertex_count):
        x1, y1 = points[2 * index], points[2 * index + 1]
        distance1 = _evaluate_row(matrix, 2, x1, y1) - MIN_DIVISOR
        # Pass 0 adds the point where the edge crosses the horizon, and pass 1 adds its end.
        for is_end in range(int((distance0 < 0) == (distance1 < 0)), 1 + int(distance1 >= 0)):
            t = 0.0 if is_end else distance1 / (distance1 - distance0)
            vertex = _snap_vertex(matrix, x1 + (x0 - x1) * t, y1 + (y0 - y1) * t)
            if has_vertex:
                _toggle_edge(previous[0], previous[1], vertex[0], vertex[1], window, cells)
            first, previous, has_vertex = first if has_vertex else vertex, vertex, True
        x0, y0, distance0 = x1, y1, distance1
    _toggle_edge(previous[0], previous[1], first[0], first[1], window, cells)


@subroutine
def _toggle_edge(x0: int, y0: int, x1: int, y1: int, window: _Window, cells: Any) -> None:
    """Toggle the first cell below the edge in each column. The edge is a digital line on the subpixel grid."""
    left, top, right, bottom = window
    center = _SUBPIXELS // 2  # A column is crossed between its subpixels `center` and `center + 1`.
    start = max(left, (min(x0, x1) + center) // _SUBPIXELS)
    stop = min(right, (max(x0, x1) + center) // _SUBPIXELS)
    is_steep = abs(y1 - y0) > abs(x1 - x0)
    if (y0 > y1) if is_steep else (x0 > x1):
        x0, y0, x1, y1 = x1, y1, x0, y0
    slope = (x1 - x0) / (y1 - y0) if is_steep else (y1 - y0) / (x1 - x0)
    for column in range(start, stop):
        x = column * _SUBPIXELS + center
        if is_steep:  # Find the last step before the crossing. The estimate may be one too high or too low.
            step = math.floor((x + 0.5 - x0) / slope) + 1
            for _ in range(2):
                step -= (math.floor(x0 + slope * step + 0.5) > x) == (slope > 0)
            y = y0 + step
        else:
            y = math.floor(y0 + slope * (x - x0 + (slope < 0)) + 0.5)
        row = min(max((y + center) // _SUBPIXELS, top), bottom)
        cells[(row - top) * (right - left) + column - left] ^= 1


@subroutine
def _draw_runs(
    runs: Floats, rle_height: int, matrix: Floats, height: int, width: int, bitmap: _Bytes, coverage: _Bytes
) -> _Window:
    """Decode the foreground's range of `runs` into `bitmap`, and sample it at the pixel centers."""
    if len(runs) < 2:
        return 0, 0, 0, 0
    first = end = min(max(int(runs[0]), 0), len(bitmap))
    min_y, max_y = rle_height, 0
    for index in range(1, len(runs) // 2 * 2):
        length = min(max(int(runs[index]), 0), len(bitmap) - end)
        run = get_pointer(bitmap) + end
        for offset in range(length):
            run[offset] = index % 2
        if index % 2:
            y = end % rle_height
            min_y, max_y = (0, rle_height) if y + length > rle_height else (min(min_y, y), max(max_y, y + length))
        end += length
    min_x, max_x = first // rle_height, end // rle_height + 1
    corners = (min_x, min_y, max_x, min_y, max_x, max_y, min_x, max_y)
    window = left, top, right, bottom = _find_window(corners, matrix, height, width)
    for y in range(top, bottom):
        for x in range(left, right):
            source_x, source_y = _find_source_point(matrix, x + 0.5, y + 0.5)
            is_inside = 0 <= source_x < max_x and 0 <= source_y < rle_height
            position = int(source_x) * rle_height + int(source_y) if is_inside else -1
            coverage[(y - top) * (right - left) + x - left] = bitmap[position] if first <= position < end else 0
    return window


@subroutine
def _find_source_point(matrix: Floats, x: float, y: float) -> tuple[float, float]:
    """Return the point that `matrix` maps to (`x`, `y`), by Cramer's rule."""
    a, b, e = matrix[0, 0] - x * matrix[2, 0], matrix[0, 1] - x * matrix[2, 1], x * matrix[2, 2] - matrix[0, 2]
    c, d, f = matrix[1, 0] - y * matrix[2, 0], matrix[1, 1] - y * matrix[2, 1], y * matrix[2, 2] - matrix[1, 2]
    determinant = a * d - b * c
    return (e * d - b * f) / determinant, (a * f - e * c) / determinant


@subroutine
def _find_spans(region: Floats, window: _Window, spans: _Integers) -> None:
    """For each row of `window`, store the range of columns whose centers are inside the convex polygon `region`."""
    left, top, right, bottom = window
    for y in range(top, bottom):
        spans[y, 0], spans[y, 1] = right, left
    for index in range(len(region)):
        x0, y0, x1, y1 = region[index - 1, 0], region[index - 1, 1], region[index, 0], region[index, 1]
        slope = (x1 - x0) / (y1 - y0)
        for y in range(_round_clamped(min(y0, y1), top, bottom), _round_clamped(max(y0, y1), top, bottom)):
            x = _round_clamped(x0 + slope * (y + 0.5 - y0), left, right)
            spans[y, 0], spans[y, 1] = min(spans[y, 0], x), max(spans[y, 1], x)
