"""Renders one image: composites the layers, applies the color steps and writes the output."""

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler import simd
from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.pointers import (
    get_pointer,
    store,
)
from feedframe.ops.compiler.simd import LANES, Pointer, select_less, splat
from feedframe.ops.rendering.color_kernels import ColorStepKind, load_rgb
from feedframe.ops.rendering.copy_kernel import is_copy
from feedframe.ops.rendering.layer import LayerGeometry, compute_layer_geometry, compute_table_size
from feedframe.ops.rendering.output_kernel import OutputDtype, OutputLayout
from feedframe.ops.rendering.separable import STRIP, fill_tables, render_axis_aligned
from feedframe.ops.rendering.stages import Stage, call_color, call_copy, call_warp, call_write

ERROR_COORDINATE_RANGE = -1
ERROR_WARP_SOURCE_SIZE = -2
"""Error codes of `render_image`, for layers that exceed the limits below."""
MISSING_STAGE = -200
"""The status `MISSING_STAGE - index` requires a call of `compile_stage(index)`."""

_MAX_STEP = 2.0**27
_MAX_SHIFT = 2.0**40
_MAX_WARP_STEP = 2.0**12
# Warped layers are sampled at float32 coordinates and int32 byte offsets.
_MAX_WARP_SIDE = 1 << 22
_MAX_WARP_BYTES = (1 << 31) - 1

ERROR_MESSAGES = {
    ERROR_COORDINATE_RANGE: f"cannot render an image that is downscaled or translated too far: the maximum factor is "
    f"{_MAX_STEP:,.0f} ({_MAX_WARP_STEP:,.0f} with rotation or shear), and the maximum shift {_MAX_SHIFT:,.0f} pixels",
    ERROR_WARP_SOURCE_SIZE: f"cannot rotate or shear an image of 2 GiB or more, or with a side over {_MAX_WARP_SIDE:,}",
}


@inline
def _find_covered_columns(
    layers: NDArray[np.void], planes: NDArray[np.float64], output: OutputLayout, top: int
) -> tuple[int, int]:
    """Return a range of columns in which opaque layers replace the whole band, so that it needs no fill."""
    start = end = 0
    for index in range(len(layers)):
        layer = compute_layer_geometry(layers[index], planes[index], output.height, output.width)
        x_axis, y_axis = layer.x_axis, layer.y_axis
        if layer.is_axis_aligned and layer.opacity == 1 and y_axis.start <= top and y_axis.end >= top + LANES:
            if start == end:
                start, end = x_axis.start, x_axis.end
            elif x_axis.start <= end and x_axis.end >= start:
                start, end = min(start, x_axis.start), max(end, x_axis.end)
    return start, end


@subroutine
def _render_band(
    layers: NDArray[np.void],
    planes: NDArray[np.float64],
    fill: float,
    output: OutputLayout,
    top: int,
    band: Pointer,
    tables: Pointer,
    workspace: Pointer,
    warp_address: int,
) -> None:
    covered_start, covered_end = _find_covered_columns(layers, planes, output, top)
    for start, end in ((0, covered_start), (covered_end, output.width)):
        for element in range(start * output.channel_count, end * output.channel_count):
            store(band + element * LANES, splat(fill))
    for index in range(len(layers)):
        layer = compute_layer_geometry(layers[index], planes[index], output.height, output.width)
        y_axis = layer.y_axis
        if top == 0 and compute_table_size(layer):
            fill_tables(layer, tables)
        if y_axis.start < top + LANES and top < y_axis.end:
            if layer.is_axis_aligned:
                render_axis_aligned(layer, tables, output.width, output.channel_count, top, band, workspace)
            else:
                geometry = layer, layers[index]["matrix"], planes[index]
                call_warp(warp_address, geometry + (output.channel_count, top, band, workspace))  # noqa: RUF005
        tables += compute_table_size(layer)


@subroutine
def _add_to_means(band: Pointer, top: int, output: OutputLayout, means: Pointer, workspace: Pointer) -> None:
    """`output` has three channels or one."""
    pixel_stride, channel_stride = output.channel_count * LANES, LANES if output.channel_count == 3 else 0
    for block_start in range(0, output.width, 256):  # Summing in blocks limits float32 rounding error.
        red = green = blue = splat(0)
        for x in range(block_start, min(block_start + 256, output.width)):
            rgb = load_rgb(band + x * pixel_stride, channel_stride)
            red, green, blue = red + rgb[0], green + rgb[1], blue + rgb[2]
        for channel in range(output.channel_count):
            store(workspace, select_less(simd.get_lane_indices(), output.height - top, (red, green, blue)[channel], 0))
            total = 0.0
            for lane in range(LANES):
                total += workspace[lane]
            means[channel] += total / (output.height * output.width)


@inline
def _find_contrast_step(steps: NDArray[np.void], start: int) -> int:
    while start < len(steps) and steps[start]["kind"] != ColorStepKind.CONTRAST:
        start += 1
    return start


@inline
def _round_up_to_lanes(float_count: int) -> int:
    return -(-float_count // LANES) * LANES


@subroutine
def check_limits(layer: LayerGeometry, matrix: NDArray[np.float64]) -> int:
    step = abs(matrix[0, 0]) + abs(matrix[0, 1]) + abs(matrix[1, 0]) + abs(matrix[1, 1])
    if not (step <= _MAX_STEP and abs(matrix[0, 2]) + abs(matrix[1, 2]) <= _MAX_SHIFT):
        return ERROR_COORDINATE_RANGE
    if layer.is_axis_aligned or layer.y_axis.end == 0:
        return 0
    width, height = layer.x_axis.source_end, layer.y_axis.source_end
    if max(width, height) > _MAX_WARP_SIDE or height * layer.row_bytes > _MAX_WARP_BYTES:
        return ERROR_WARP_SOURCE_SIZE
    return ERROR_COORDINATE_RANGE if step > _MAX_WARP_STEP else 0


@inline
def _has_color_steps(steps: NDArray[np.void]) -> bool:
    for step in range(len(steps)):  # noqa: SIM110
        if steps[step]["kind"] != ColorStepKind.IDENTITY:
            return True
    return False


@inline
def _can_copy(layers: NDArray[np.void], layer: LayerGeometry, output: OutputLayout) -> bool:
    """Whether rendering without color steps would not change the values of the first layer, `layer`."""
    for index in range(1, len(layers)):
        if layers[index]["address"]:
            return False
    source_dtype = OutputDtype.FLOAT32 if layer.is_float else OutputDtype.UINT8
    keeps_values = output.dtype == source_dtype and not (layer.is_float and output.is_quantized)
    return keeps_values and is_copy(layer, output.height, output.width)


@subroutine
def render_image(
    layers: NDArray[np.void],
    planes: NDArray[np.float64],
    steps: NDArray[np.void],
    fill: float,
    output: OutputLayout,
    address: int,
    scratch: NDArray[np.float32],
    stages: NDArray[np.int64],
) -> int:
    """Render one row of a recipe to `address`.

    `stages` is `STAGE_ADDRESSES`. Return 0 on success, a negative error code, or what a retry needs: a missing stage,
    or the float count of `scratch`.
    """
    channel_count = output.channel_count
    band_size = _round_up_to_lanes(output.width) * channel_count * LANES
    band_count = -(-output.height // LANES)
    has_color_steps, write_stage = _has_color_steps(steps), Stage.WRITE.value + output.dtype
    layer = compute_layer_geometry(layers[0], planes[0], output.height, output.width)
    if not has_color_steps and _can_copy(layers, layer, output):
        if not stages[Stage.COPY.value]:
            return MISSING_STAGE - Stage.COPY.value
        call_copy(stages[Stage.COPY.value], (layer, address, channel_count, output.is_planar))
        return 0
    if not stages[write_stage]:
        return MISSING_STAGE - write_stage
    if has_color_steps and not stages[Stage.COLOR.value]:
        return MISSING_STAGE - Stage.COLOR.value
    table_size = max_source_width = 0
    for index in range(len(layers)):
        layer = compute_layer_geometry(layers[index], planes[index], output.height, output.width)
        error_code = check_limits(layer, layers[index]["matrix"])
        if error_code:
            return error_code
        if not layer.is_axis_aligned and not stages[Stage.WARP.value]:
            return MISSING_STAGE - Stage.WARP.value
        table_size += compute_table_size(layer)
        max_source_width = max(max_source_width, layer.x_axis.source_end - layer.x_axis.source_start)
    # Contrast needs the mean of the entire image, so all bands are retained. Otherwise one band buffer is reused.
    end_step = _find_contrast_step(steps, 0)
    buffer_count = band_count if end_step < len(steps) else 1
    canvas_offset = _round_up_to_lanes(2 * channel_count) + _round_up_to_lanes(table_size)
    workspace_offset = canvas_offset + buffer_count * band_size
    required_size = workspace_offset + (STRIP + (max_source_width + 1) * channel_count + LANES) * LANES
    if required_size > scratch.size:
        return required_size
    means = get_pointer(scratch)
    next_means, tables, workspace = means + channel_count, means + 2 * channel_count, means + workspace_offset

    start_step, is_composited = 0, False
    while True:
        for channel in range(channel_count):
            means[channel], next_means[channel] = next_means[channel], 0
        for band_index in range(band_count):
            top = band_index * LANES
            band = get_pointer(scratch) + (canvas_offset + band_index % buffer_count * band_size)
            if not is_composited:
                _render_band(layers, planes, fill, output, top, band, tables, workspace, stages[Stage.WARP.value])
            if has_color_steps:
                call_color(
                    stages[Stage.COLOR.value],
                    (steps[start_step:end_step], band, top, output.width, channel_count, means),
                )
            if end_step < len(steps):
                _add_to_means(band, top, output, next_means, workspace)
            else:
                call_write(stages[write_stage], (band, top, output, address, workspace))
        if end_step == len(steps):
            break
        start_step, end_step, is_composited = end_step, _find_contrast_step(steps, end_step + 1), True
    return 0
