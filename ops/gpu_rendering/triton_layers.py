"""Triton functions that resample and composite layers. A color is three vectors, with one element per output pixel."""

import triton
import triton.language as tl

from feedframe.ops.geometry.boxes import MIN_DIVISOR
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.gpu_rendering.descriptors import AXIS, STAGED_LAYER
from feedframe.ops.gpu_rendering.triton_records import get_word_indices

_START, _END, _SOURCE_START, _SOURCE_END, _TAP_COUNT, _RADIUS, _COEFFICIENTS, _TAPS_OFFSET, _AXIS_WORDS = (
    get_word_indices(
        AXIS, "start", "end", "source_start", "source_end", "tap_count", "radius", "coefficients", "taps_offset"
    )
)
_ORIGIN, _ROW_BYTES, _IS_RESIDENT, _IS_FLOAT, _IS_AXIS_ALIGNED, _ = get_word_indices(
    STAGED_LAYER, "origin", "row_bytes", "is_resident", "is_float", "is_axis_aligned"
)
_OPACITY, _PLANE_COUNT, _PLANES_OFFSET, _AXES, LAYER_WORDS = get_word_indices(
    STAGED_LAYER, "opacity", "plane_count", "planes_offset", "axes"
)
_IS_PROJECTIVE, _FILTER, _DIVISOR, _ = get_word_indices(STAGED_LAYER, "is_projective", "filter", "divisor")
_CUBIC, _ANTIALIASED_LINEAR = tl.constexpr(int(Filter.CUBIC)), tl.constexpr(int(Filter.ANTIALIASED_LINEAR))
_MIN_DIVISOR = tl.constexpr(MIN_DIVISOR)

type Color = tuple[tl.tensor, tl.tensor, tl.tensor]


@triton.jit
def _load_int64(words: tl.tensor) -> tl.tensor:
    return tl.load(words.to(tl.pointer_type(tl.int64)))


@triton.jit
def _find_taps(
    buffer: tl.tensor, axis: tl.tensor, positions: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the first source pixel of each of `positions`, the pointers to their weights, and the tap count."""
    starts = (buffer + _load_int64(axis + _TAPS_OFFSET)).to(tl.pointer_type(tl.int32))
    weights = (starts + tl.load(axis + _END)).to(tl.pointer_type(tl.float32))
    tap_count = tl.load(axis + _TAP_COUNT)
    return tl.load(starts + positions, mask, 0), weights + positions * tap_count, tap_count


@triton.jit
def _sample_axis_aligned(
    buffer: tl.tensor,
    axes: tl.tensor,
    source: tl.tensor,
    row_stride: tl.tensor,
    xs: tl.tensor,
    ys: tl.tensor,
    mask: tl.tensor,
    channels: tl.tuple,
    CHANNEL_COUNT: tl.constexpr,
) -> Color:
    lefts, x_weights, x_tap_count = _find_taps(buffer, axes, xs, mask)
    tops, y_weights, y_tap_count = _find_taps(buffer, axes + _AXIS_WORDS, ys, mask)
    corners = source + tops * row_stride + lefts.to(tl.int64) * CHANNEL_COUNT
    zeros = tl.full(xs.shape, 0, tl.float32)
    red, green, blue = zeros, zeros, zeros
    # The inner loop is vertical, because the threads of a warp mostly share their vertical weights.
    for tap_x in range(x_tap_count):
        pixels = corners + tap_x * CHANNEL_COUNT
        column_red, column_green, column_blue = zeros, zeros, zeros
        for tap_y in range(y_tap_count):
            y_weight = tl.load(y_weights + tap_y, mask, 0)
            column_red += y_weight * tl.load(pixels + channels[0], mask, 0).to(tl.float32)
            column_green += y_weight * tl.load(pixels + channels[1], mask, 0).to(tl.float32)
            column_blue += y_weight * tl.load(pixels + channels[2], mask, 0).to(tl.float32)
            pixels += row_stride
        x_weight = tl.load(x_weights + tap_x, mask, 0)
        red += x_weight * column_red
        green += x_weight * column_green
        blue += x_weight * column_blue
    return red, green, blue


@triton.jit
def _evaluate_row(row: tl.tensor, xs: tl.tensor, ys: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """Return the product of a matrix `row` and the pixel centers, plus `OFFSET`, rounded as in `rendering/warp.py`."""
    x_terms = tl.load(row) * (xs.to(tl.float64) + 0.5) + tl.load(row + 2) + OFFSET
    return (ys + 0.5) * tl.load(row + 1).to(tl.float32) + x_terms.to(tl.float32)


@triton.jit
def _compute_warp_filter(
    layer: tl.tensor, axis: tl.tensor, xs: tl.tensor, ys: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the source coordinates, in which pixel j has its center at j, the filter radii and the tap count."""
    row = (axis + _COEFFICIENTS).to(tl.pointer_type(tl.float64))
    start, end, tap_count = tl.load(axis + _SOURCE_START), tl.load(axis + _SOURCE_END), tl.load(axis + _TAP_COUNT)
    centers = _evaluate_row(row, xs, ys, -0.5)
    radii = tl.full(xs.shape, 0, tl.float32) + tl.load(axis + _RADIUS).to(tl.float32, bitcast=True)
    if tl.load(layer + _IS_PROJECTIVE) != 0:
        divisor = (layer + _DIVISOR).to(tl.pointer_type(tl.float64))
        # Hidden pixels, which may be at the horizon, must not raise the tap count.
        scales = tl.where(mask, 1 / tl.maximum(_evaluate_row(divisor, xs, ys, 0.0), _MIN_DIVISOR), 0)
        positions = (centers + 0.5) * scales
        if tl.load(layer + _FILTER) >= _ANTIALIASED_LINEAR:
            x_steps = tl.load(row).to(tl.float32) - positions * tl.load(divisor).to(tl.float32)
            y_steps = tl.load(row + 1).to(tl.float32) - positions * tl.load(divisor + 1).to(tl.float32)
            steps = tl.sqrt(x_steps * x_steps + y_steps * y_steps) * scales
            radii = tl.minimum(tl.maximum(steps, 1.0), (end - start).to(tl.float32))
            tap_count = tl.max(tl.ceil(2 * radii).to(tl.int32), 0)
        centers = positions - 0.5
    return tl.minimum(tl.maximum(centers, start - 0.49), end - 0.51), radii, tap_count


@triton.jit
def _compute_warp_tap(
    axis: tl.tensor, centers: tl.tensor, radii: tl.tensor, tap: tl.tensor, is_cubic: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the position and weight of one tap. A triangle is zero outside the source; a cubic repeats the edge."""
    unclamped = tl.floor(centers - radii).to(tl.int32) + (tap + 1)
    positions = tl.minimum(tl.maximum(unclamped, tl.load(axis + _SOURCE_START)), tl.load(axis + _SOURCE_END) - 1)
    distances = tl.abs(unclamped - centers)
    if is_cubic:
        inner = (distances * 1.25 - 2.25) * distances * distances + 1
        weights = tl.where(distances < 1, inner, (((distances - 5) * distances + 8) * distances - 4) * -0.75)
    else:
        weights = tl.where(positions == unclamped, tl.maximum(1 - distances * (1 / radii), 1e-12), 0)
    return positions, weights


@triton.jit
def _sample_warped(
    layer: tl.tensor,
    source: tl.tensor,
    row_stride: tl.tensor,
    xs: tl.tensor,
    ys: tl.tensor,
    mask: tl.tensor,
    channels: tl.tuple,
    CHANNEL_COUNT: tl.constexpr,
    GAIN: tl.constexpr,
) -> Color:
    x_axis, y_axis, is_cubic = layer + _AXES, layer + _AXES + _AXIS_WORDS, tl.load(layer + _FILTER) == _CUBIC
    us, x_radii, x_tap_count = _compute_warp_filter(layer, x_axis, xs, ys, mask)
    vs, y_radii, y_tap_count = _compute_warp_filter(layer, y_axis, xs, ys, mask)
    total = tl.full(xs.shape, 0, tl.float32)
    red, green, blue = total, total, total
    for tap_y in range(y_tap_count):
        rows, y_weight = _compute_warp_tap(y_axis, vs, y_radii, tap_y, is_cubic)
        for tap_x in range(x_tap_count):
            columns, x_weight = _compute_warp_tap(x_axis, us, x_radii, tap_x, is_cubic)
            pixels, weight = source + rows * row_stride + columns * CHANNEL_COUNT, x_weight * y_weight
            red += weight * tl.load(pixels + channels[0], mask, 0).to(tl.float32)
            green += weight * tl.load(pixels + channels[1], mask, 0).to(tl.float32)
            blue += weight * tl.load(pixels + channels[2], mask, 0).to(tl.float32)
            total += weight
    scale = GAIN / total
    return red * scale, green * scale, blue * scale


@triton.jit
def _sample_layer(
    buffer: tl.tensor,
    layer: tl.tensor,
    xs: tl.tensor,
    ys: tl.tensor,
    mask: tl.tensor,
    channels: tl.tuple,
    CHANNEL_COUNT: tl.constexpr,
    IS_FLOAT: tl.constexpr,
) -> Color:
    address = _load_int64(layer + _ORIGIN) + tl.where(tl.load(layer + _IS_RESIDENT) != 0, 0, buffer.to(tl.int64))
    source = address.to(tl.pointer_type(tl.float32 if IS_FLOAT else tl.uint8))
    axes, row_stride = layer + _AXES, _load_int64(layer + _ROW_BYTES) // (4 if IS_FLOAT else 1)
    if tl.load(layer + _IS_AXIS_ALIGNED) != 0:
        red, green, blue = _sample_axis_aligned(buffer, axes, source, row_stride, xs, ys, mask, channels, CHANNEL_COUNT)
    else:
        red, green, blue = _sample_warped(
            layer, source, row_stride, xs, ys, mask, channels, CHANNEL_COUNT, 1.0 if IS_FLOAT else 1 / 255
        )
    return red, green, blue


@triton.jit
def _find_visible_pixels(buffer: tl.tensor, layer: tl.tensor, xs: tl.tensor, ys: tl.tensor) -> tl.tensor:
    x_axis, y_axis = layer + _AXES, layer + _AXES + _AXIS_WORDS
    mask = (xs >= tl.load(x_axis + _START)) & (xs < tl.load(x_axis + _END))
    mask &= (ys >= tl.load(y_axis + _START)) & (ys < tl.load(y_axis + _END))
    plane = (buffer + _load_int64(layer + _PLANES_OFFSET)).to(tl.pointer_type(tl.float32))
    for _ in range(tl.load(layer + _PLANE_COUNT)):
        # Only a left edge includes the pixel centers on it, so adjacent layers leave no gap.
        mask &= (xs + 0.5 >= (ys + 0.5) * tl.load(plane) - tl.load(plane + 1)) == (tl.load(plane + 2) != 0)
        plane += 3
    return mask


@triton.jit
def composite_layer(
    buffer: tl.tensor,
    layer: tl.tensor,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    xs: tl.tensor,
    ys: tl.tensor,
    channels: tl.tuple,
    CHANNEL_COUNT: tl.constexpr,
) -> Color:
    """Blend the `STAGED_LAYER` at `layer` over the color of the output pixels (`xs`, `ys`)."""
    mask = _find_visible_pixels(buffer, layer, xs, ys)
    if tl.max(mask.to(tl.int32), 0) != 0:
        if tl.load(layer + _IS_FLOAT) != 0:
            new_red, new_green, new_blue = _sample_layer(buffer, layer, xs, ys, mask, channels, CHANNEL_COUNT, True)
        else:
            new_red, new_green, new_blue = _sample_layer(buffer, layer, xs, ys, mask, channels, CHANNEL_COUNT, False)
        opacity = tl.load(layer + _OPACITY).to(tl.float32, bitcast=True)
        if opacity != 1:  # An opaque layer may cover a fill of NaN.
            new_red = red + (new_red - red) * opacity
            new_green = green + (new_green - green) * opacity
            new_blue = blue + (new_blue - blue) * opacity
        red = tl.where(mask, new_red, red)
        green = tl.where(mask, new_green, green)
        blue = tl.where(mask, new_blue, blue)
    return red, green, blue
