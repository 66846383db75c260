"""Applies color steps to a band. `feedframe.ops.image.color_steps` creates the steps."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler import simd
from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.pointers import get_pointer, load, store
from feedframe.ops.compiler.simd import LANES, Pointer, Vector, maximum, minimum, select_less, splat
from feedframe.ops.rendering.noise import create_row_states, generate_normal

type _Triple = tuple[np.float32, np.float32, np.float32]
_FALSE, _TRUE = np.array([False, True])

LUMA = (0.299, 0.587, 0.114)
MIN_GAMMA_INPUT = 1e-6
"""A gamma step maps smaller values to 0, because a small exponent would turn rounding errors into visible levels."""


class ColorStepKind(IntEnum):
    """The operation of a color step. Each member documents the layout of the step's `values`."""

    IDENTITY = 0
    MATRIX = 1
    """A 3x4 matrix on (red, green, blue, 1)."""
    CONTRAST = 2
    """The factor on the distance from the mean, then 1 to use the gray mean or 0 to use per-channel means."""
    HSV = 3
    """The hue shift as a fraction of the color circle, the saturation gain and the value gain."""
    SCALE = 4
    """A channel, its gain and its offset."""
    FILL = 5
    """A channel, its new value, and the rectangle x0, y0, x1, y1."""
    SOLARIZE = 6
    """The threshold at and above which values are inverted."""
    POSTERIZE = 7
    """The multiple of 1/255 to which values round down."""
    GAMMA = 8
    """The exponent."""
    NOISE = 9
    """The two seeds, the rectangle x0, y0, x1, y1, the mean, the standard deviation, then 1 to replace the values in
    the rectangle or 0 to add to them."""


COLOR_STEP = np.dtype([("kind", np.int32), ("clamps", np.int32), ("values", np.float32, 12)], align=True)


@inline
def load_rgb(pixel: Pointer, channel_stride: int) -> tuple[Vector, Vector, Vector]:
    return load(pixel), load(pixel + channel_stride), load(pixel + 2 * channel_stride)


@inline
def _mix_channels(rgb: tuple[Vector, Vector, Vector], row: tuple[float, ...], low: float, high: float) -> Vector:
    return minimum(high, maximum(low, row[3] + row[0] * rgb[0] + row[1] * rgb[1] + row[2] * rgb[2]))


@inline
def _clamp_to_unit(values: Vector) -> Vector:
    return maximum(minimum(values, 1), 0)


@subroutine
def _adjust_hsv(band: Pointer, width: int, values: Pointer) -> None:
    """Hue is in [0, 6). Each output channel is the value minus a hue-dependent fraction of the chroma."""
    shift, saturation_gain, value_gain = splat(6 * values[0]), splat(values[1]), splat(values[2])
    # Two loops keep the dependency chains short enough for the CPU to pipeline consecutive pixels.
    for x in range(width):
        pixel = band + x * 3 * LANES
        red, green, blue = load_rgb(pixel, LANES)
        value = maximum(maximum(red, green), blue)
        chroma = value - minimum(minimum(red, green), blue)
        green_or_blue_hue = select_less(green, value, 4 * chroma + red - green, 2 * chroma + blue - red)
        gain = minimum(value_gain, 1 / maximum(value, 1e-12))
        store(pixel + LANES, select_less(red, value, green_or_blue_hue, green - blue) / maximum(chroma, 1e-12) + shift)
        store(pixel + 2 * LANES, minimum(chroma * saturation_gain, value) * gain)
        store(pixel, value * gain)
    for x in range(width):
        pixel = band + x * 3 * LANES
        value, hue, chroma = load_rgb(pixel, LANES)
        hue = hue - 6 * simd.floor(hue * (1 / 6))
        store(pixel, value - chroma * _clamp_to_unit(2 - simd.absolute(hue - 3)))
        store(pixel + LANES, value - chroma * _clamp_to_unit(simd.absolute(hue - 2) - 1))
        store(pixel + 2 * LANES, value - chroma * _clamp_to_unit(simd.absolute(hue - 4) - 1))


@inline
def _scale_channel(start: Pointer, width: int, pixel_stride: int, terms: tuple[float, float, float, float]) -> None:
    """Apply `value * gain + offset`, clamped to [low, high]. `terms` is (gain, offset, low, high)."""
    gain, offset, low, high = splat(terms[0]), splat(terms[1]), splat(terms[2]), splat(terms[3])
    for x in range(width):
        pointer = start + x * pixel_stride
        store(pointer, minimum(high, maximum(low, load(pointer) * gain + offset)))


@inline
def _scale_rgb(band: Pointer, width: int, gains: _Triple, offsets: _Triple, clamps: bool) -> None:
    """Like `_scale_channel` for each of three channels, but in one pass."""
    for x in range(width):
        for channel in range(3):
            pointer = band + (3 * x + channel) * LANES
            value = load(pointer) * gains[channel] + offsets[channel]
            store(pointer, minimum(1, maximum(0, value)) if clamps else value)


@inline
def _is_diagonal(matrix: Pointer) -> bool:
    return bool(matrix[1] == matrix[2] == matrix[4] == matrix[6] == matrix[8] == matrix[9] == 0)


@inline
def _is_channel_scale(step: np.void, channel: int, clamps: bool) -> bool:
    return bool(step["kind"] == ColorStepKind.SCALE and step["values"][0] == channel and step["clamps"] == clamps)


def apply_color_steps(
    steps: NDArray[np.void], band: Pointer, top: int, width: int, channel_count: int, means: Pointer
) -> None:
    """Apply `steps` in place. In an RGB image, those that only scale each channel take one pass."""
    index = 0
    while index < len(steps):
        kind, values, clamps = steps[index]["kind"], get_pointer(steps[index]["values"]), steps[index]["clamps"]
        step_count, is_rgb = 1, channel_count == 3
        if is_rgb and kind == ColorStepKind.MATRIX and _is_diagonal(values):
            gains, offsets = (values[0], values[5], values[10]), (values[3], values[7], values[11])
        elif is_rgb and kind == ColorStepKind.CONTRAST:
            gains = values[0], values[0], values[0]
            offsets = (
                _compute_contrast_offset(values, means, 0),
                _compute_contrast_offset(values, means, 1),
                _compute_contrast_offset(values, means, 2),
            )
        elif (
            is_rgb
            and index + 3 <= len(steps)
            and _is_channel_scale(steps[index], 0, clamps)
            and _is_channel_scale(steps[index + 1], 1, clamps)
            and _is_channel_scale(steps[index + 2], 2, clamps)
        ):
            green, blue, step_count = steps[index + 1]["values"], steps[index + 2]["values"], 3
            gains, offsets = (values[1], green[1], blue[1]), (values[2], green[2], blue[2])
        else:
            _apply_color_step(steps[index], band, top, width, channel_count, means)
            index += 1
            continue
        if clamps:
            _scale_rgb(band, width, gains, offsets, _TRUE)
        else:
            _scale_rgb(band, width, gains, offsets, _FALSE)
        index += step_count


@inline
def _compute_contrast_offset(values: Pointer, means: Pointer, channel: int) -> np.float32:
    mean = LUMA[0] * means[0] + LUMA[1] * means[1] + LUMA[2] * means[2] if values[1] else means[channel]
    return np.float32((1.0 - values[0]) * mean)


@subroutine
def _apply_gamma(band: Pointer, length: int, gamma: float) -> None:
    for index in range(0, length, LANES):
        value = load(band + index)
        power = simd.exponential(simd.logarithm(maximum(value, MIN_GAMMA_INPUT)) * gamma)
        store(band + index, select_less(value, MIN_GAMMA_INPUT, 0, power))


@subroutine
def _apply_noise(
    band: Pointer, top: int, width: int, channel_count: int, values: Pointer, low: float, high: float
) -> None:
    y0, y1, mean, sigma, replaces = values[3], values[5], values[6], values[7], values[8]
    if y1 <= top or top + LANES <= y0:
        return
    ys = simd.get_lane_indices() + top
    for channel in range(channel_count):
        row_states = create_row_states(ys, channel, int(values[0]), int(values[1]))
        for x in range(max(0, int(values[2])), min(width, int(values[4]))):
            pointer = band + (x * channel_count + channel) * LANES
            original, noise = load(pointer), generate_normal(row_states, x) * sigma + mean
            result = minimum(high, maximum(low, noise if replaces else original + noise))
            store(pointer, select_less(ys, y0, original, select_less(ys, y1, result, original)))


@subroutine
def _apply_color_step(step: np.void, band: Pointer, top: int, width: int, channel_count: int, means: Pointer) -> None:
    """Apply `step` in place. Steps that mix channels require a `channel_count` of 3, or 1 for gray."""
    kind, values = step["kind"], get_pointer(step["values"])
    low, high = (0.0, 1.0) if step["clamps"] else (-np.inf, np.inf)
    pixel_stride = channel_count * LANES
    channel_stride = LANES if channel_count == 3 else 0
    if kind == ColorStepKind.MATRIX:
        red_row = values[0], values[1], values[2], values[3]
        green_row = values[4], values[5], values[6], values[7]
        blue_row = values[8], values[9], values[10], values[11]
        for x in range(width):
            pixel = band + x * pixel_stride
            rgb = load_rgb(pixel, channel_stride)
            store(pixel + 2 * channel_stride, _mix_channels(rgb, blue_row, low, high))
            store(pixel + channel_stride, _mix_channels(rgb, green_row, low, high))
            store(pixel, _mix_channels(rgb, red_row, low, high))
    elif kind == ColorStepKind.CONTRAST:
        _scale_channel(band, width, pixel_stride, (np.float64(values[0]), (1.0 - values[0]) * means[0], low, high))
    elif kind == ColorStepKind.HSV and channel_count == 3:
        _adjust_hsv(band, width, values)
    elif kind == ColorStepKind.HSV:
        _scale_channel(band, width, pixel_stride, (np.float64(values[2]), 0.0, -np.inf, 1.0))
    elif kind == ColorStepKind.SCALE:
        coefficients = (np.float64(values[1]), np.float64(values[2]), low, high)
        _scale_channel(band + int(values[0]) * LANES, width, pixel_stride, coefficients)
    elif kind == ColorStepKind.FILL:
        ys = simd.get_lane_indices() + top
        for x in range(max(0, int(values[2])), min(width, int(values[4]))):
            pointer = band + (x * channel_count + int(values[0])) * LANES
            original = load(pointer)
            store(pointer, select_less(ys, values[3], original, select_less(ys, values[5], values[1], original)))
    elif kind == ColorStepKind.GAMMA:
        _apply_gamma(band, width * pixel_stride, values[0])
    elif kind == ColorStepKind.NOISE:
        _apply_noise(band, top, width, channel_count, values, low, high)
    elif kind != ColorStepKind.IDENTITY:
        for index in range(0, width * pixel_stride, LANES):
            # Solarize and posterize are discontinuous, so they operate on the rounded uint8 level.
            value = load(band + index)
            level = simd.round_to_integer(value * 255)
            if kind == ColorStepKind.SOLARIZE:
                store(band + index, select_less(level, values[0] * 255 - 1e-3, value, 1 - value))
            else:
                store(band + index, simd.floor(level / values[0]) * (values[0] / 255))
