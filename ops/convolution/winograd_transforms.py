"""The transforms of Winograd's F(4x4, 3x3), which turn 6x6 input tiles into 4x4 output tiles."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.pointers import load, prefetch, store
from feedframe.ops.compiler.simd import LANES, Pointer, Vector, compute_maximum
from feedframe.ops.convolution.epilogue import EpilogueVectors, PackedParameters, apply_epilogue, load_epilogue_vectors
from feedframe.ops.convolution.feature_map import Grid, get_pixel_pointer

TILE = 4
POINTS = 6
POSITIONS = POINTS * POINTS

# The polynomials are evaluated at 0, ±P, ±Q and infinity. With P * Q = 1, the transforms cost about as much as with the
# usual ±1 and ±2, and amplify rounding errors several times less.
P = 2 / 3
Q = 3 / 2


def _compute_weight_transform() -> NDArray[np.float32]:
    points = np.array([0, P, -P, Q, -Q])
    denominators = np.prod(points[:, None] - points + np.eye(5), axis=1)
    one_axis = np.vstack([np.vander(points, 3, increasing=True) / denominators[:, None], [0, 0, 1]])
    return np.kron(one_axis, one_axis).astype(np.float32)


WEIGHT_TRANSFORM = _compute_weight_transform()


@functools.cache
def compute_edge_correction(point_count: int) -> NDArray[np.float32]:
    """Return the (6, 6) matrix that lets an edge tile use only its first `point_count` points along an axis.

    Inputs that no valid output reads are arbitrary, so they can be chosen to make the remaining points zero. That is
    equivalent to adding this matrix times the remaining points to the retained ones.
    """
    transform = np.array(_evaluate.py_func(*np.eye(POINTS)))  # type: ignore[attr-defined]
    correction = np.zeros((POINTS, POINTS), np.float32)
    used, unused = slice(point_count), slice(point_count, None)
    correction[used, unused] = -transform[used, unused] @ np.linalg.inv(transform[unused, unused])
    return correction


@inline
def _evaluate(d0: Vector, d1: Vector, d2: Vector, d3: Vector, d4: Vector, d5: Vector) -> tuple[Vector, ...]:
    """The input transform along one axis."""
    even_p, odd_p = d4 - Q * Q * d2, d3 - Q * Q * d1
    even_q, odd_q = d4 - P * P * d2, d3 - P * P * d1
    return (
        d0 + d4 - (P * P + Q * Q) * d2,
        even_p + P * odd_p,
        even_p - P * odd_p,
        even_q + Q * odd_q,
        even_q - Q * odd_q,
        d1 + d5 - (P * P + Q * Q) * d3,
    )


@inline
def _interpolate(m0: Vector, m1: Vector, m2: Vector, m3: Vector, m4: Vector, m5: Vector) -> tuple[Vector, ...]:
    """The output transform along one axis."""
    even_p, odd_p, even_q, odd_q = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        m0 + even_p + even_q,
        P * odd_p + Q * odd_q,
        P * P * even_p + Q * Q * even_q,
        m5 + P * P * P * odd_p + Q * Q * Q * odd_q,
    )


@inline
def _load_points(start: Pointer, stride: int) -> tuple[Vector, ...]:
    return (
        load(start),
        load(start + stride),
        load(start + 2 * stride),
        load(start + 3 * stride),
        load(start + 4 * stride),
        load(start + 5 * stride),
    )


@inline
def _store_points(start: Pointer, stride: int, vectors: tuple[Vector, ...]) -> None:
    for row in range(POINTS):
        store(start + row * stride, vectors[row])


@subroutine
def transform_tile(patch: Pointer, next_patch: Pointer, source: Grid, transformed: Pointer, stride: int) -> None:
    """Transform the 6x6 pixels at `patch` into 36 rows of channels, and prefetch `next_patch`."""
    y_stride, x_stride, channel = source.row_stride, source.pixel_stride, 0
    while channel < source.channel_count:
        start = patch + channel
        for row in range(2, POINTS):  # Neighboring tiles have already loaded the first two rows and columns.
            for column in range(2, POINTS):
                prefetch(next_patch + (row * y_stride + column * x_stride + channel))
        a = _evaluate(*_load_points(start, x_stride))
        b = _evaluate(*_load_points(start + y_stride, x_stride))
        c = _evaluate(*_load_points(start + 2 * y_stride, x_stride))
        d = _evaluate(*_load_points(start + 3 * y_stride, x_stride))
        e = _evaluate(*_load_points(start + 4 * y_stride, x_stride))
        f = _evaluate(*_load_points(start + 5 * y_stride, x_stride))
        for i in range(POINTS):
            points = _evaluate(a[i], b[i], c[i], d[i], e[i], f[i])
            _store_points(transformed + (channel + i * stride), POINTS * stride, points)
        channel += LANES


@subroutine
def fold_edge(transformed: Pointer, stride: int, line_stride: int, depth: int, count: int, correction: Pointer) -> None:
    """Apply the matrix from `compute_edge_correction` to a transformed tile, along the axis with stride `stride`."""
    for line in range(POINTS):
        start = transformed + line * line_stride
        for point in range(count):
            a, b, c = (correction[point * POINTS + 3], correction[point * POINTS + 4], correction[point * POINTS + 5])
            for channel in range(0, depth, LANES):
                inputs = start + channel
                delta = a * load(inputs + 3 * stride) + b * load(inputs + 4 * stride) + c * load(inputs + 5 * stride)
                store(inputs + point * stride, load(inputs + point * stride) + delta)


@inline
def _interpolate_tile(start: Pointer, stride: int) -> tuple[tuple[Vector, ...], ...]:
    a = _interpolate(*_load_points(start, 6 * stride))
    b = _interpolate(*_load_points(start + stride, 6 * stride))
    c = _interpolate(*_load_points(start + 2 * stride, 6 * stride))
    d = _interpolate(*_load_points(start + 3 * stride, 6 * stride))
    e = _interpolate(*_load_points(start + 4 * stride, 6 * stride))
    f = _interpolate(*_load_points(start + 5 * stride, 6 * stride))
    return (
        _interpolate(a[0], b[0], c[0], d[0], e[0], f[0]),
        _interpolate(a[1], b[1], c[1], d[1], e[1], f[1]),
        _interpolate(a[2], b[2], c[2], d[2], e[2], f[2]),
        _interpolate(a[3], b[3], c[3], d[3], e[3], f[3]),
    )


@inline
def _store_tile(sums: Any, epilogue: EpilogueVectors, target: Grid, image: int, y: int, x: int, channel: int) -> None:
    corner = get_pixel_pointer(target, image, y, x) + channel
    for row in range(len(sums)):
        for column in range(len(sums)):
            if y + row < target.height and x + column < target.width:
                offset = row * target.row_stride + column * target.pixel_stride
                store(corner + offset, apply_epilogue(sums[row][column], epilogue))


@inline
def _pool_rows(upper: tuple[Vector, ...], lower: tuple[Vector, ...]) -> tuple[Vector, Vector]:
    left = compute_maximum(upper[0], upper[1], lower[0], lower[1])
    return left, compute_maximum(upper[2], upper[3], lower[2], lower[3])


@subroutine
def transform_output_tiles(
    products: Pointer, stride: int, corners: Pointer, count: int, packed: PackedParameters, panel: int, target: Grid
) -> None:
    """Convert one panel's (36, tiles, panel width) products into output pixels, and apply the epilogue."""
    first_channel = panel * packed.panel_width
    channel_count = min(packed.panel_width, target.channel_count - first_channel)
    for tile in range(count):
        image, y, x = corners[3 * tile], corners[3 * tile + 1], corners[3 * tile + 2]
        lane = 0
        while lane < channel_count:
            sums = _interpolate_tile(products + (tile * packed.panel_width + lane), stride)
            channel = first_channel + lane
            epilogue = load_epilogue_vectors(packed, channel)
            if packed.is_pooled:
                maxima = _pool_rows(sums[0], sums[1]), _pool_rows(sums[2], sums[3])
                _store_tile(maxima, epilogue, target, image, y >> 1, x >> 1, channel)
            else:
                _store_tile(sums, epilogue, target, image, y, x, channel)
            lane += LANES
