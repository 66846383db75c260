"""Renders a rotated, sheared or projected layer into a band by gathering the taps of each pixel."""

import math

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler import simd
from feedframe.ops.compiler.jit import inline
from feedframe.ops.compiler.pointers import create_pointer, gather, gather_rgb_pairs, load, store
from feedframe.ops.compiler.simd import LANES, Pointer, Vector, maximum, minimum, select_less, splat
from feedframe.ops.geometry.boxes import MIN_DIVISOR
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.rendering.layer import LayerGeometry, blend_over, is_projective
from feedframe.ops.rendering.taps import Axis


@inline
def _find_visible_columns(planes: NDArray[np.float64], layer: LayerGeometry, ys: Vector) -> tuple[Vector, Vector]:
    """Return, per row, the x bounds between which a pixel center is visible."""
    left, right = splat(layer.x_axis.start), splat(layer.x_axis.end)
    for index in range(len(planes)):
        a, b, c = planes[index, 0], planes[index, 1], planes[index, 2]
        if a > 0 and b != 0:
            left = maximum(left, ys * (-b / a) - c / a)
        elif a < 0 and b != 0:
            right = minimum(right, ys * (-b / a) - c / a)
    return left, select_less(ys, layer.y_axis.start, 0, select_less(ys, layer.y_axis.end, right, 0))


@inline
def compute_warp_filter(filter_kind: int, coefficients: NDArray[np.float64]) -> tuple[float, int]:
    """Return the radius and tap count on the source axis whose matrix row is `coefficients`.

    If the matrix is projective, an antialiased filter has a radius per pixel instead.
    """
    radius = 0.5 if filter_kind <= Filter.NEAREST else 2.0 if filter_kind == Filter.CUBIC else 1.0
    if filter_kind >= Filter.ANTIALIASED_LINEAR:
        radius = max(1.0, math.hypot(coefficients[0], coefficients[1]))
    return radius, math.ceil(2 * radius - 1e-6)


@inline
def _compute_projected_filter(
    matrix: NDArray[np.float64], row: int, positions: Vector, scales: Vector, axis: Axis, scratch: Pointer
) -> tuple[Vector, Vector, int]:
    """Return each pixel's radius along matrix row `row`, its inverse, and their tap count. `scales` is 1 / w."""
    x_steps, y_steps = matrix[row, 0] - positions * matrix[2, 0], matrix[row, 1] - positions * matrix[2, 1]
    steps = simd.square_root(x_steps * x_steps + y_steps * y_steps) * scales
    radii = minimum(maximum(steps, 1), axis.source_end - axis.source_start)
    store(scratch, radii)
    max_radius = 1.0
    for lane in range(LANES):
        max_radius = max(max_radius, scratch[lane])
    return radii, 1 / radii, math.ceil(2 * max_radius)


@inline
def _compute_tap(
    center: Vector, radius: Vector, inverse_radius: Vector, tap: int, axis: Axis, is_cubic: bool
) -> tuple[Vector, Vector]:
    """Return the position and weight of one tap. A triangle is zero outside the source; a cubic repeats the edge."""
    unclamped = simd.floor(center - radius) + (tap + 1)
    position = minimum(maximum(unclamped, axis.source_start), axis.source_end - 1)
    distance = simd.absolute(unclamped - center)
    if is_cubic:
        inner = (distance * 1.25 - 2.25) * distance * distance + 1
        return position, select_less(distance, 1, inner, (((distance - 5) * distance + 8) * distance - 4) * -0.75)
    weight = maximum(1 - distance * inverse_radius, 1e-12)
    return position, select_less(unclamped, position, 0, select_less(position, unclamped, 0, weight))


@inline
def _gather_channel(layer: LayerGeometry, channel_count: int, channel: int, ys: Vector, xs: Vector) -> Vector:
    if layer.is_float:
        return gather(create_pointer(layer.address, np.float32) + channel, ys, xs, layer.row_bytes, 4 * channel_count)
    return gather(create_pointer(layer.address, np.uint8) + channel, ys, xs, layer.row_bytes, channel_count)


def render_warped(
    layer: LayerGeometry,
    matrix: NDArray[np.float64],
    planes: NDArray[np.float64],
    channel_count: int,
    top: int,
    band: Pointer,
    sums: Pointer,
) -> None:
    ys = simd.get_lane_indices() + (top + 0.5)
    left, right = _find_visible_columns(planes, layer, ys)
    store(sums, left)
    store(sums + LANES, right)
    start, end = layer.x_axis.end, 0
    for lane in range(LANES):
        if sums[lane] < sums[LANES + lane]:
            start, end = min(start, int(sums[lane])), max(end, math.ceil(sums[LANES + lane]))

    radius, x_tap_count = compute_warp_filter(layer.filter, matrix[0])
    radius_x, inverse_x = splat(radius), splat(1 / radius)
    radius, y_tap_count = compute_warp_filter(layer.filter, matrix[1])
    radius_y, inverse_y = splat(radius), splat(1 / radius)
    has_perspective, is_cubic = is_projective(matrix), layer.filter == Filter.CUBIC
    source_bytes = (layer.y_axis.source_end - 1) * layer.row_bytes + 3 * layer.x_axis.source_end
    is_rgb8 = channel_count == 3 and not layer.is_float and source_bytes >= 8
    source = create_pointer(layer.address, np.uint8)
    gain = 1.0 if layer.is_float else 1 / 255

    for x in range(start, end):
        # In these coordinates, source pixel j has its center at j.
        us, vs = _evaluate_row(matrix, 0, x, ys, -0.5), _evaluate_row(matrix, 1, x, ys, -0.5)
        if has_perspective:
            scales = 1 / maximum(_evaluate_row(matrix, 2, x, ys, 0.0), MIN_DIVISOR)
            # Hidden pixels, which may be at the horizon, must not raise the tap counts.
            scales = select_less(x + 0.5, left, 0, select_less(x + 0.5, right, scales, 0))
            us, vs = (us + 0.5) * scales, (vs + 0.5) * scales
            if layer.filter >= Filter.ANTIALIASED_LINEAR:
                radius_x, inverse_x, x_tap_count = _compute_projected_filter(matrix, 0, us, scales, layer.x_axis, sums)
                radius_y, inverse_y, y_tap_count = _compute_projected_filter(matrix, 1, vs, scales, layer.y_axis, sums)
            us, vs = us - 0.5, vs - 0.5
        us, vs = _clamp_centers(us, layer.x_axis), _clamp_centers(vs, layer.y_axis)
        total = red = green = blue = splat(0)
        for channel in range(0 if is_rgb8 else channel_count):
            store(sums + channel * LANES, total)
        for tap_y in range(y_tap_count):
            rows, weight_y = _compute_tap(vs, radius_y, inverse_y, tap_y, layer.y_axis, is_cubic)
            for tap_x in range(0, x_tap_count, 2 if is_rgb8 else 1):
                columns, weight_x = _compute_tap(us, radius_x, inverse_x, tap_x, layer.x_axis, is_cubic)
                weight = weight_x * weight_y
                if is_rgb8:
                    next_columns, next_weight = _compute_tap(us, radius_x, inverse_x, tap_x + 1, layer.x_axis, is_cubic)
                    next_weight = next_weight * weight_y if tap_x + 1 < x_tap_count else splat(0)
                    total += weight + next_weight
                    # At the source's left edge, both taps read the first pixel.
                    weight = select_less(columns, next_columns, weight, weight + next_weight)
                    next_weight = select_less(columns, next_columns, next_weight, 0)
                    pair = gather_rgb_pairs(source, rows, columns, layer.row_bytes, source_bytes)
                    red += weight * pair[0] + next_weight * pair[3]
                    green += weight * pair[1] + next_weight * pair[4]
                    blue += weight * pair[2] + next_weight * pair[5]
                else:
                    total += weight
                    for channel in range(channel_count):
                        target = sums + channel * LANES
                        samples = _gather_channel(layer, channel_count, channel, rows, columns)
                        store(target, load(target) + weight * samples)
        if is_rgb8:
            store(sums, red)
            store(sums + LANES, green)
            store(sums + 2 * LANES, blue)
        scale = gain / total
        for channel in range(channel_count):
            target = band + (x * channel_count + channel) * LANES
            blended = blend_over(load(target), load(sums + channel * LANES) * scale, layer.opacity)
            blended = select_less(x + 0.5, right, blended, load(target))
            store(target, simd.prevent_folding(select_less(x + 0.5, left, load(target), blended)))


@inline
def _evaluate_row(matrix: NDArray[np.float64], row: int, x: int, ys: Vector, offset: float) -> Vector:
    return ys * matrix[row, 1] + (matrix[row, 0] * (x + 0.5) + matrix[row, 2] + offset)


@inline
def _clamp_centers(centers: Vector, axis: Axis) -> Vector:
    """Clamp `centers` to the source, so that at least one tap has a nonzero weight."""
    return minimum(maximum(centers, axis.source_start - 0.49), axis.source_end - 0.51)
