"""Computes filter taps: the source pixels and weights that contribute to each output pixel along one axis."""

import math
from typing import NamedTuple

import numpy as np

from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.simd import Pointer
from feedframe.ops.geometry.filters import Filter

_ZERO = np.float32(0)
_ONE = np.float32(1)


class Axis(NamedTuple):
    """Output pixel i in `start:end` has its center at source coordinate `scale * (i + 0.5) + shift`."""

    scale: float
    shift: float
    start: int
    end: int
    source_start: int
    source_end: int
    sigma: float


@inline
def _evaluate_cubic(distance: float, a: float) -> float:
    if distance < 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


@inline
def _compute_radius(filter_kind: int, axis: Axis) -> float:
    scale = abs(axis.scale)
    if filter_kind == Filter.GAUSSIAN:
        return math.ceil(3 * axis.sigma) + 0.5
    if filter_kind <= Filter.NEAREST:
        return 0.5
    if filter_kind == Filter.AREA:
        return (scale + 1) / 2
    radius = 2.0 if filter_kind == Filter.CUBIC or filter_kind == Filter.ANTIALIASED_CUBIC else 1.0
    return radius * scale if filter_kind >= Filter.ANTIALIASED_LINEAR and scale > 1 else radius


@inline
def count_taps(filter_kind: int, axis: Axis) -> int:
    """Return the tap count per output pixel. Unused taps have zero weight, so inner loops have a fixed length."""
    return min(math.ceil(2 * _compute_radius(filter_kind, axis) - 1e-9), axis.source_end - axis.source_start)


@inline
def _scale_weights(weights: Pointer, tap_count: int, factor: np.float32) -> None:
    for tap in range(tap_count):
        weights[tap] *= factor


@subroutine
def compute_taps(filter_kind: int, axis: Axis, gain: float, starts: Pointer, weights: Pointer) -> None:
    """Fill `starts[i]` and `weights[i, tap]` for i in `axis.start:axis.end`. Each pixel's weights sum to `gain`."""
    tap_count = count_taps(filter_kind, axis)
    radius = _compute_radius(filter_kind, axis)
    inverse_radius = 1 / radius
    is_triangle = (filter_kind == Filter.LINEAR or filter_kind == Filter.ANTIALIASED_LINEAR) and tap_count >= 2 * radius
    low, high = axis.source_start, axis.source_end - 1
    for i in range(axis.start, axis.end):
        # In these coordinates, source pixel j has its center at j.
        center = axis.scale * (i + 0.5) + axis.shift - 0.5
        # The epsilon makes a center on a pixel boundary independent of rounding error.
        leftmost = math.floor(center - radius + 1e-9) + 1
        start = max(low, min(leftmost, high + 1 - tap_count))
        starts[i] = start
        pixel_weights = weights + i * tap_count
        if tap_count == 1:
            pixel_weights[0] = gain
            continue
        if start == leftmost and is_triangle:  # Fast path: all taps are inside the source.
            first_distance, slope = np.float32((start - center) * inverse_radius), np.float32(inverse_radius)
            weight_sum = _ZERO
            for tap in range(tap_count):
                pixel_weights[tap] = max(_ZERO, _ONE - abs(first_distance + np.float32(tap) * slope))
                weight_sum += pixel_weights[tap]
            _scale_weights(pixel_weights, tap_count, np.float32(gain) / weight_sum)
            continue
        for tap in range(tap_count):
            pixel_weights[tap] = 0
        total = 0.0
        for j in range(leftmost, math.ceil(center + radius - 1e-9)):
            if filter_kind != Filter.CUBIC and filter_kind != Filter.GAUSSIAN and not low <= j <= high:
                continue
            distance = abs(j - center)
            if filter_kind == Filter.AREA:
                weight = min(radius - distance, 1.0, abs(axis.scale))
            elif filter_kind == Filter.GAUSSIAN:
                weight = math.exp(-0.5 * (distance / axis.sigma) ** 2)
                j = high - abs(high - low - abs(j - low))
            elif filter_kind == Filter.CUBIC:
                weight = _evaluate_cubic(distance, -0.75)
            elif filter_kind == Filter.ANTIALIASED_CUBIC:
                weight = _evaluate_cubic(2 * distance * inverse_radius, -0.5)
            else:
                weight = 1 - distance * inverse_radius
            pixel_weights[max(0, min(j - start, tap_count - 1))] += weight
            total += weight
        if total == 0:  # All taps are outside the source: use the edge pixel.
            pixel_weights[0 if center < low else tap_count - 1] = total = 1.0
        _scale_weights(pixel_weights, tap_count, np.float32(gain / total))
