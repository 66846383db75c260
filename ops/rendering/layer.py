"""The kernel's representation of a layer: one source of an image."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.simd import Vector
from feedframe.ops.rendering.taps import Axis, count_taps

LAYER = np.dtype(
    [
        ("address", np.int64),  # The address of the pixels, or 0 if they are not decoded.
        ("reducible", np.int64),  # Whether a decoded source can also provide reduced pixels.
        ("row_bytes", np.int64),
        ("is_float", np.int64),
        ("filter", np.int64),
        ("sigma", np.float64),  # The standard deviation for `Filter.GAUSSIAN`.
        ("opacity", np.float64),
        ("window", np.int64, 4),  # x0, y0, x1, y1: the source pixels that may be read.
        ("matrix", np.float64, (3, 3)),  # Maps output coordinates to source coordinates.
    ],
    align=True,
)


def are_lazy(layers: NDArray[np.void]) -> NDArray[np.bool_]:
    """Return whether each layer has a source that is not decoded yet."""
    return np.asarray((layers["address"] == 0) & (layers["window"][..., 2] > 0))


class LayerGeometry(NamedTuple):
    """A layer and the output rectangle that it can cover."""

    address: int
    row_bytes: int
    is_float: bool
    filter: int
    opacity: float
    x_axis: Axis
    y_axis: Axis
    is_axis_aligned: bool
    """Whether the matrix only scales and shifts and the visible region is a rectangle, so resampling is separable."""


@inline
def _clip_range(start: int, end: int, slope: float, offset: float) -> tuple[int, int]:
    """Clip the range `start:end` to the pixels whose center x satisfies `slope * x + offset > 0`."""
    edge = max(-1.0, min(-offset / slope - 0.5 - 1e-9, 1e9))
    return (max(start, math.ceil(edge)), end) if slope > 0 else (start, min(end, math.ceil(edge)))


@inline
def is_projective(matrix: NDArray[np.float64]) -> bool:
    return bool(matrix[2, 0] != 0 or matrix[2, 1] != 0 or matrix[2, 2] != 1)


@subroutine
def compute_layer_geometry(layer: np.void, planes: NDArray[np.float64], height: int, width: int) -> LayerGeometry:
    matrix, window = layer["matrix"], layer["window"]
    is_axis_aligned = matrix[0, 1] == 0 and matrix[1, 0] == 0 and not is_projective(matrix)
    left, right, top, bottom = 0, width, 0, height
    for index in range(len(planes)):
        a, b, c = planes[index, 0], planes[index, 1], planes[index, 2]
        if a != 0 and b != 0:
            is_axis_aligned = False
        elif a != 0:
            left, right = _clip_range(left, right, a, c)
        elif b != 0:
            top, bottom = _clip_range(top, bottom, b, c)
        elif c < 0:
            right = 0
    if layer["address"] == 0 or window[2] <= window[0] or window[3] <= window[1] or left >= right or top >= bottom:
        left = right = top = bottom = 0
    x_axis = Axis(matrix[0, 0], matrix[0, 2], left, right, window[0], window[2], layer["sigma"])
    y_axis = Axis(matrix[1, 1], matrix[1, 2], top, bottom, window[1], window[3], layer["sigma"])
    source = layer["address"], layer["row_bytes"], layer["is_float"] != 0
    return LayerGeometry(*source, layer["filter"], layer["opacity"], x_axis, y_axis, is_axis_aligned)


@inline
def compute_table_size(layer: LayerGeometry) -> int:
    """Return the size of the layer's tap tables in 4-byte words."""
    if not layer.is_axis_aligned or layer.y_axis.end == 0:
        return 0
    x_axis, y_axis = layer.x_axis, layer.y_axis
    return x_axis.end * (1 + count_taps(layer.filter, x_axis)) + y_axis.end * (1 + count_taps(layer.filter, y_axis))


@inline
def blend_over(background: Vector, foreground: Vector, opacity: float) -> Vector:
    return foreground if opacity == 1 else background + (foreground - background) * opacity
