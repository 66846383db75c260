"""Copies an image that is only cropped or flipped, without converting its values."""

import math

import numpy as np

from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.pointers import create_pointer
from feedframe.ops.compiler.simd import Pointer
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.rendering.layer import LayerGeometry
from feedframe.ops.rendering.taps import Axis


@inline
def _get_first_pixel(axis: Axis) -> int:
    return math.floor(axis.scale / 2 + axis.shift)


@inline
def _is_axis_copy(axis: Axis, length: int) -> bool:
    if abs(axis.scale) != 1 or axis.shift != math.floor(axis.shift) or axis.end - axis.start != length:
        return False
    ends = _get_first_pixel(axis), _get_first_pixel(axis) + int(axis.scale) * (length - 1)
    return axis.source_start <= min(ends) and max(ends) < axis.source_end


@subroutine
def is_copy(layer: LayerGeometry, height: int, width: int) -> bool:
    is_unfiltered = layer.filter == Filter.COPY and layer.is_axis_aligned and layer.opacity == 1
    return is_unfiltered and _is_axis_copy(layer.x_axis, width) and _is_axis_copy(layer.y_axis, height)


@inline
def _copy_rgb(source: Pointer, step: int, target: Pointer, pixel_stride: int, plane_stride: int, width: int) -> None:
    for x in range(width):
        red, green, blue = source[x * step], source[x * step + 1], source[x * step + 2]
        pixel = target + x * pixel_stride
        pixel[0], pixel[plane_stride], pixel[2 * plane_stride] = red, green, blue


@inline
def _copy_row(source: Pointer, step: int, target: Pointer, plane_stride: int, width: int, channel_count: int) -> None:
    """Branches with constant strides let the compiler emit vector shuffles."""
    if step > 0 and (plane_stride == 1 or channel_count == 1):
        for index in range(width * channel_count):
            target[index] = source[index]
    elif step == 3:
        _copy_rgb(source, 3, target, 1, plane_stride, width)
    elif step == -3 and plane_stride == 1:
        _copy_rgb(source, -3, target, 3, 1, width)
    elif step == -3:
        _copy_rgb(source, -3, target, 1, plane_stride, width)
    else:
        pixel_stride = channel_count if plane_stride == 1 else 1
        for channel in range(channel_count):
            for x in range(width):
                target[x * pixel_stride + channel * plane_stride] = source[x * step + channel]


def copy_layer(layer: LayerGeometry, address: int, channel_count: int, is_planar: int) -> None:
    """Copy `layer` to the image at `address`, which has the source's dtype."""
    height, width = layer.y_axis.end, layer.x_axis.end
    item_size = 4 if layer.is_float else 1
    step = int(layer.x_axis.scale) * channel_count
    plane_stride, row_length = (height * width, width) if is_planar else (1, width * channel_count)
    for y in range(height):
        row_address = layer.address + (_get_first_pixel(layer.y_axis) + int(layer.y_axis.scale) * y) * layer.row_bytes
        source = row_address + _get_first_pixel(layer.x_axis) * channel_count * item_size
        target = address + y * row_length * item_size
        layout = (plane_stride, width, channel_count)
        if layer.is_float:
            _copy_row(create_pointer(source, np.uint32), step, create_pointer(target, np.uint32), *layout)
        else:
            _copy_row(create_pointer(source, np.uint8), step, create_pointer(target, np.uint8), *layout)
