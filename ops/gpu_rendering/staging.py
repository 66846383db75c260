"""Packs a recipe into one pinned buffer, without the GIL: descriptors, filter taps and source windows."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, kernel, subroutine
from feedframe.ops.compiler.pointers import copy_elements, create_pointer
from feedframe.ops.errors import InputError
from feedframe.ops.gpu_rendering.descriptors import GROUP_CHANNEL_COUNT, ROW, STAGED_LAYER, Sections
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.rendering.color_kernels import ColorStepKind
from feedframe.ops.rendering.layer import LayerGeometry, compute_layer_geometry, is_projective
from feedframe.ops.rendering.render_kernel import ERROR_MESSAGES, check_limits
from feedframe.ops.rendering.taps import Axis, compute_taps, count_taps
from feedframe.ops.rendering.warp import compute_warp_filter
from feedframe.ops.runtime.gpu import allocate_pinned
from feedframe.ops.runtime.lazy_imports import TorchDevice
from feedframe.ops.runtime.memory import get_address, round_up

_ALIGNMENT = 8
_WORD_BYTES = 4
_PLANE_BYTES = 3 * _WORD_BYTES


class StagedRecipe(NamedTuple):
    buffer: NDArray[np.uint8]
    sections: Sections
    contrast_count: int
    """The maximum number of contrast steps in a row."""


def stage_recipe(recipe: Recipe, device_addresses: NDArray[np.int64], device: TorchDevice) -> StagedRecipe:
    """Pack `recipe`, whose sources are decoded and whose images have one size, for an upload to `device`.

    `device_addresses` has the address of each layer's source on `device`, or 0 if its pixels must be uploaded.
    """
    layers, planes, steps = np.ascontiguousarray(recipe.layers), np.ascontiguousarray(recipe.planes), recipe.steps
    rows, descriptors = np.zeros(len(recipe), ROW), np.zeros(layers.shape, STAGED_LAYER)
    rows["fill"], rows["contrast_count"] = recipe.fills, (steps["kind"] == ColorStepKind.CONTRAST).sum(axis=1)
    contrast_count = int(rows["contrast_count"].max())
    means = np.zeros((len(recipe), contrast_count, GROUP_CHANNEL_COUNT), np.int64)
    arrays: tuple[NDArray[Any], ...] = rows, descriptors, steps, means
    offsets = [0]
    for array in arrays:
        offsets.append(round_up(offsets[-1] + array.nbytes, _ALIGNMENT))

    height, width = recipe.sizes[0].tolist()
    arguments = layers, planes, height, width, recipe.channels, rows, descriptors
    byte_count = _describe_layers(*arguments, device_addresses, offsets[-1])
    if byte_count < 0:
        raise InputError(ERROR_MESSAGES[byte_count])
    buffer = allocate_pinned((byte_count,), np.dtype(np.uint8), device)
    for array, offset in zip(arrays, offsets[:-1], strict=True):
        buffer.data[offset : offset + array.nbytes] = array.tobytes()
    _write_layers(*arguments, get_address(buffer))
    return StagedRecipe(buffer, Sections(*offsets[1:-1]), contrast_count)


@inline
def _is_oblique(plane: NDArray[np.float64]) -> bool:
    """The other half-planes are part of the layer's output rectangle."""
    return bool(plane[0] != 0 and plane[1] != 0)


@inline
def _get_pixel_bytes(layer: LayerGeometry, channel_count: int) -> int:
    return channel_count * (_WORD_BYTES if layer.is_float else 1)


@subroutine
def _describe_axis(
    layer: LayerGeometry, axis: Axis, coefficients: NDArray[np.float64], offset: int, descriptor: np.void
) -> int:
    """Fill the `AXIS` record `descriptor`, with its taps at `offset`. Return the offset after them."""
    if layer.is_axis_aligned:
        tap_count = count_taps(layer.filter, axis)
        descriptor["taps_offset"] = offset
        offset += axis.end * (1 + tap_count) * _WORD_BYTES
    else:
        descriptor["radius"], tap_count = compute_warp_filter(layer.filter, coefficients)
    descriptor["start"], descriptor["end"], descriptor["tap_count"] = axis.start, axis.end, tap_count
    for index in range(3):
        descriptor["coefficients"][index] = coefficients[index]

    # The source range of the output rectangle, plus a margin for the taps, which may be shifted at the source's edges.
    x_terms = coefficients[0] * layer.x_axis.start, coefficients[0] * layer.x_axis.end
    y_terms = coefficients[1] * layer.y_axis.start, coefficients[1] * layer.y_axis.end
    low = math.floor(coefficients[2] + min(x_terms) + min(y_terms))
    high = math.ceil(coefficients[2] + max(x_terms) + max(y_terms))
    descriptor["source_start"] = max(axis.source_start, min(low, axis.source_end) - tap_count)
    descriptor["source_end"] = min(axis.source_end, max(high, axis.source_start) + tap_count)
    return offset


@kernel
def _describe_layers(
    layers: NDArray[np.void],
    planes: NDArray[np.float64],
    height: int,
    width: int,
    channel_count: int,
    rows: NDArray[np.void],
    descriptors: NDArray[np.void],
    device_addresses: NDArray[np.int64],
    offset: int,
) -> int:
    """Describe the visible layers, with their data from `offset`. Return the buffer size or a negative error code."""
    for row in range(len(layers)):
        for index in range(layers.shape[1]):
            layer = compute_layer_geometry(layers[row, index], planes[row, index], height, width)
            matrix = layers[row, index]["matrix"]
            error_code = check_limits(layer, matrix)
            if error_code:
                return error_code
            if layer.y_axis.end == 0:
                continue
            descriptor = descriptors[row, rows[row]["layer_count"]]
            rows[row]["layer_count"] += 1
            descriptor["recipe_index"], descriptor["opacity"] = index, layer.opacity
            descriptor["is_float"], descriptor["is_axis_aligned"] = layer.is_float, layer.is_axis_aligned
            x_axis, y_axis = descriptor["axes"][0], descriptor["axes"][1]
            offset = _describe_axis(layer, layer.x_axis, matrix[0], offset, x_axis)
            offset = _describe_axis(layer, layer.y_axis, matrix[1], offset, y_axis)
            descriptor["filter"], descriptor["is_projective"] = layer.filter, is_projective(matrix)
            if is_projective(matrix):  # The output rectangle may contain the horizon, so it bounds no source range.
                x_axis["source_start"], x_axis["source_end"] = layer.x_axis.source_start, layer.x_axis.source_end
                y_axis["source_start"], y_axis["source_end"] = layer.y_axis.source_start, layer.y_axis.source_end
                for column in range(3):
                    descriptor["divisor"][column] = matrix[2, column]
            for plane in range(planes.shape[2]):
                descriptor["plane_count"] += _is_oblique(planes[row, index, plane])
            descriptor["planes_offset"] = offset
            offset += descriptor["plane_count"] * _PLANE_BYTES
            if device_addresses[row, index]:
                descriptor["is_resident"] = True
                descriptor["origin"], descriptor["row_bytes"] = device_addresses[row, index], layer.row_bytes
                continue
            pixel_bytes = _get_pixel_bytes(layer, channel_count)
            row_bytes = descriptor["row_bytes"] = (x_axis["source_end"] - x_axis["source_start"]) * pixel_bytes
            descriptor["origin"] = offset - y_axis["source_start"] * row_bytes - x_axis["source_start"] * pixel_bytes
            offset += (y_axis["source_end"] - y_axis["source_start"]) * row_bytes
            offset += -offset % _ALIGNMENT
    return offset


@inline
def _write_taps(filter_kind: int, axis: Axis, gain: float, address: int) -> None:
    weights = create_pointer(address + axis.end * _WORD_BYTES, np.float32)
    compute_taps(filter_kind, axis, gain, create_pointer(address, np.int32), weights)


@subroutine
def _copy_window(layer: LayerGeometry, descriptor: np.void, channel_count: int, buffer_address: int) -> None:
    x_axis, y_axis, row_bytes = descriptor["axes"][0], descriptor["axes"][1], descriptor["row_bytes"]
    left_bytes = x_axis["source_start"] * _get_pixel_bytes(layer, channel_count)
    for y in range(y_axis["source_start"], y_axis["source_end"]):
        target = create_pointer(buffer_address + descriptor["origin"] + y * row_bytes + left_bytes, np.uint8)
        copy_elements(target, create_pointer(layer.address + y * layer.row_bytes + left_bytes, np.uint8), row_bytes)


@kernel
def _write_layers(
    layers: NDArray[np.void],
    planes: NDArray[np.float64],
    height: int,
    width: int,
    channel_count: int,
    rows: NDArray[np.void],
    descriptors: NDArray[np.void],
    buffer_address: int,
) -> None:
    """Write the taps, half-planes and pixels of each layer at the offsets in its descriptor."""
    for row in range(len(layers)):
        for position in range(rows[row]["layer_count"]):
            descriptor = descriptors[row, position]
            index, axes = descriptor["recipe_index"], descriptor["axes"]
            layer_planes = planes[row, index]
            layer = compute_layer_geometry(layers[row, index], layer_planes, height, width)
            if layer.is_axis_aligned:
                gain = 1.0 if layer.is_float else 1 / 255
                _write_taps(layer.filter, layer.x_axis, 1.0, buffer_address + axes[0]["taps_offset"])
                _write_taps(layer.filter, layer.y_axis, gain, buffer_address + axes[1]["taps_offset"])
            target = create_pointer(buffer_address + descriptor["planes_offset"], np.float32)
            for plane in range(len(layer_planes)):
                if _is_oblique(layer_planes[plane]):
                    a, b, c = layer_planes[plane, 0], layer_planes[plane, 1], layer_planes[plane, 2]
                    target[0], target[1], target[2] = -b / a, c / a, a > 0
                    target += 3
            if not descriptor["is_resident"]:
                _copy_window(layer, descriptor, channel_count, buffer_address)
