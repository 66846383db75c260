"""Triton functions that apply color steps. `ColorStepKind` documents the `values` of each."""

import math

import triton
import triton.language as tl

from feedframe.ops.gpu_rendering.descriptors import MEAN_SCALE
from feedframe.ops.gpu_rendering.triton_layers import Color
from feedframe.ops.gpu_rendering.triton_records import get_word_indices
from feedframe.ops.rendering.color_kernels import COLOR_STEP, LUMA, MIN_GAMMA_INPUT, ColorStepKind
from feedframe.ops.rendering.noise import ANGLE_BIT_COUNT, HASH_CONSTANTS, SEED_BIT_COUNT, X_STRIDE

KIND, _CLAMPS, _VALUES, STEP_WORDS = get_word_indices(COLOR_STEP, "kind", "clamps", "values")
_IDENTITY = tl.constexpr(ColorStepKind.IDENTITY.value)
_MATRIX = tl.constexpr(ColorStepKind.MATRIX.value)
CONTRAST = tl.constexpr(ColorStepKind.CONTRAST.value)
_HSV = tl.constexpr(ColorStepKind.HSV.value)
_SCALE = tl.constexpr(ColorStepKind.SCALE.value)
_FILL = tl.constexpr(ColorStepKind.FILL.value)
_SOLARIZE = tl.constexpr(ColorStepKind.SOLARIZE.value)
_POSTERIZE = tl.constexpr(ColorStepKind.POSTERIZE.value)
_GAMMA = tl.constexpr(ColorStepKind.GAMMA.value)
_NOISE = tl.constexpr(ColorStepKind.NOISE.value)
_MIN_GAMMA_INPUT = tl.constexpr(MIN_GAMMA_INPUT)
_CHANNEL_STRIDE, _ANGLE_BIT_COUNT, _X_STRIDE = map(tl.constexpr, (2**SEED_BIT_COUNT, ANGLE_BIT_COUNT, X_STRIDE))
_FIRST_SHIFT, _FIRST_MULTIPLIER, _SECOND_SHIFT, _SECOND_MULTIPLIER, _LAST_SHIFT = map(tl.constexpr, HASH_CONSTANTS)
_RADIUS_UNIT, _ANGLE_MASK = tl.constexpr(2.0 ** (ANGLE_BIT_COUNT - 32)), tl.constexpr(2**ANGLE_BIT_COUNT - 1)
_ANGLE_UNIT, _HALF_PI = tl.constexpr(math.pi / 2**ANGLE_BIT_COUNT), tl.constexpr(math.pi / 2)
_RED_LUMA, _GREEN_LUMA, _BLUE_LUMA = map(tl.constexpr, LUMA)
_MEAN_UNIT = tl.constexpr(1 / MEAN_SCALE)
_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)


@triton.jit
def clamp_to_unit(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, 0), 1)


@triton.jit
def round_to_level(values: tl.tensor) -> tl.tensor:
    """Return the nearest integer to `values` * 255, with ties to even. Adding the bias discards the fraction."""
    return values * 255 + _ROUNDING_BIAS - _ROUNDING_BIAS


@triton.jit
def _mix_channels(row: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return tl.load(row + 3) + tl.load(row) * red + tl.load(row + 1) * green + tl.load(row + 2) * blue


@triton.jit
def _adjust_contrast(values: tl.tensor, means: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> Color:
    red_mean = tl.load(means).to(tl.float32) * _MEAN_UNIT
    green_mean = tl.load(means + 1).to(tl.float32) * _MEAN_UNIT
    blue_mean = tl.load(means + 2).to(tl.float32) * _MEAN_UNIT
    if tl.load(values + 1) != 0:
        gray_mean = red_mean * _RED_LUMA + green_mean * _GREEN_LUMA + blue_mean * _BLUE_LUMA
        red_mean, green_mean, blue_mean = gray_mean, gray_mean, gray_mean
    factor = tl.load(values)
    weight = 1 - factor
    return red * factor + red_mean * weight, green * factor + green_mean * weight, blue * factor + blue_mean * weight


@triton.jit
def _adjust_hsv(values: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> Color:
    """Hue is in [0, 6). Each output channel is the value minus a hue-dependent fraction of the chroma."""
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    green_or_blue_hue = tl.where(green < value, 4 * chroma + red - green, 2 * chroma + blue - red)
    hue = tl.where(red < value, green_or_blue_hue, green - blue) / tl.maximum(chroma, 1e-12) + 6 * tl.load(values)
    hue -= 6 * tl.floor(hue * (1 / 6))
    gain = tl.minimum(tl.load(values + 2), 1 / tl.maximum(value, 1e-12))
    chroma = tl.minimum(chroma * tl.load(values + 1), value) * gain
    value *= gain
    red = value - chroma * clamp_to_unit(2 - tl.abs(hue - 3))
    green = value - chroma * clamp_to_unit(tl.abs(hue - 2) - 1)
    return red, green, value - chroma * clamp_to_unit(tl.abs(hue - 4) - 1)


@triton.jit
def _is_in_rectangle(rectangle: tl.tensor, xs: tl.tensor, ys: tl.tensor) -> tl.tensor:
    is_inside = (xs >= tl.load(rectangle)) & (xs < tl.load(rectangle + 2))
    return is_inside & (ys >= tl.load(rectangle + 1)) & (ys < tl.load(rectangle + 3))


@triton.jit
def _hash_counter(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = state.to(tl.uint32) + counter.to(tl.uint32)
    bits = (bits ^ (bits >> _FIRST_SHIFT)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> _SECOND_SHIFT)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> _LAST_SHIFT)


@triton.jit
def _generate_normal(seeds: tl.tensor, channel: tl.tensor, xs: tl.tensor, ys: tl.tensor) -> tl.tensor:
    """Compute the values of `feedframe.ops.rendering.noise`."""
    row_states = _hash_counter(ys, tl.load(seeds))
    row_states = _hash_counter(row_states, tl.load(seeds + 1).to(tl.int32) + channel * _CHANNEL_STRIDE)
    bits = _hash_counter(row_states, xs.to(tl.uint32) * _X_STRIDE)
    uniform = ((bits >> _ANGLE_BIT_COUNT).to(tl.float32) + 0.5) * _RADIUS_UNIT
    angle = ((bits & _ANGLE_MASK).to(tl.float32) + 0.5) * _ANGLE_UNIT - _HALF_PI
    return tl.sqrt(-2 * tl.log(uniform)) * tl.sin(angle)


@triton.jit
def _adjust_channel(step: tl.tensor, pixels: tl.tensor, channel: tl.tensor, xs: tl.tensor, ys: tl.tensor) -> tl.tensor:
    """Apply a step that does not mix channels to `pixels`, the values of `channel`."""
    kind, values = tl.load(step + KIND), (step + _VALUES).to(tl.pointer_type(tl.float32))
    first_value = tl.load(values)
    if kind == _SOLARIZE:
        pixels = tl.where(round_to_level(pixels) < first_value * 255 - 1e-3, pixels, 1 - pixels)
    elif kind == _POSTERIZE:
        pixels = tl.floor(tl.div_rn(round_to_level(pixels), first_value)) * tl.div_rn(first_value, 255.0)
    elif kind == _GAMMA:
        power = tl.exp(tl.log(tl.maximum(pixels, _MIN_GAMMA_INPUT)) * first_value)
        pixels = tl.where(pixels < _MIN_GAMMA_INPUT, 0, power)
    elif kind == _NOISE:
        result = _generate_normal(values, channel, xs, ys) * tl.load(values + 7) + tl.load(values + 6)
        if tl.load(values + 8) == 0:
            result += pixels
        if tl.load(step + _CLAMPS) != 0:
            result = clamp_to_unit(result)
        pixels = tl.where(_is_in_rectangle(values + 2, xs, ys), result, pixels)
    elif first_value == channel:
        if kind == _SCALE:
            pixels = pixels * tl.load(values + 1) + tl.load(values + 2)
            if tl.load(step + _CLAMPS) != 0:
                pixels = clamp_to_unit(pixels)
        elif kind == _FILL:
            pixels = tl.where(_is_in_rectangle(values + 2, xs, ys), tl.load(values + 1), pixels)
    return pixels


@triton.jit
def apply_color_step(
    step: tl.tensor,
    means: tl.tensor,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    xs: tl.tensor,
    ys: tl.tensor,
    channels: tl.tuple,
    CHANNEL_COUNT: tl.constexpr,
) -> Color:
    """Apply the `COLOR_STEP` at `step`. Only a contrast step reads `means`."""
    kind, values = tl.load(step + KIND), (step + _VALUES).to(tl.pointer_type(tl.float32))
    if kind == _HSV:
        red, green, blue = _adjust_hsv(values, red, green, blue)
    elif (kind == _MATRIX) | (kind == CONTRAST):
        if kind == _MATRIX:
            red, green, blue = (
                _mix_channels(values, red, green, blue),
                _mix_channels(values + 4, red, green, blue),
                _mix_channels(values + 8, red, green, blue),
            )
        else:
            red, green, blue = _adjust_contrast(values, means, red, green, blue)
        if tl.load(step + _CLAMPS) != 0:
            red, green, blue = clamp_to_unit(red), clamp_to_unit(green), clamp_to_unit(blue)
    elif kind != _IDENTITY:
        red = _adjust_channel(step, red, channels[0], xs, ys)
        green = _adjust_channel(step, green, channels[1], xs, ys)
        blue = _adjust_channel(step, blue, channels[2], xs, ys)
    if CHANNEL_COUNT == 1:
        green, blue = red, red
    return red, green, blue
