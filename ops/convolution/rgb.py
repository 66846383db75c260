"""A network's first layer: a 3x3 convolution of an image's three channels.

Pixels are stored without channel padding, so each row of the filter is one tap. The dot products are so short that
storing and reloading them would double the time, so pooling and the epilogue are applied in registers.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, task_kernel
from feedframe.ops.compiler.pointers import create_pointer, get_elements_per_word, store
from feedframe.ops.compiler.simd import LANES, Pointer, compute_maximum
from feedframe.ops.convolution.base import PackedConvolution, TaskPartition, Window, split_into_panels
from feedframe.ops.convolution.duplicate_tiles import copy_duplicate_pixels, is_duplicate_tile
from feedframe.ops.convolution.epilogue import Epilogue, PackedParameters, apply_epilogue, load_epilogue_vectors
from feedframe.ops.convolution.feature_map import Border, FeatureMap, Grid, get_pixel_pointer
from feedframe.ops.convolution.matmul import (
    NARROW_TILE_ROWS,
    RowSet,
    convert_to_floats,
    create_zero_tile,
    multiply_tile,
)
from feedframe.ops.convolution.quantize import pack_panels
from feedframe.ops.convolution.task_scheduler import Address, Task, create_arguments_reader

_RUN_LENGTH = 3 * NARROW_TILE_ROWS
"""This many pixels at a time are compared with the row above, and copied from it if their inputs are equal."""


class _KernelArguments(NamedTuple):
    source: Grid
    target: Grid
    parameters: PackedParameters
    partition: TaskPartition
    y_stride: int
    """The input offset between output rows. `x_stride` is the one between output columns."""
    x_stride: int
    patch_height: int
    """The number of input rows that one output pixel reads. `patch_width` is the element count of each."""
    patch_width: int
    offsets: Address
    """The input offset of each row of a tile, then the output offset of each, then the three taps."""


class RgbConvolution(PackedConvolution):
    """If quantized, it reads the pixel values losslessly from an int16 map. Tasks are partitioned by output row."""

    needs_vectors = False

    def __init__(
        self, kernels: NDArray[np.float32], window: Window, epilogue: Epilogue, *, is_quantized: bool = False
    ) -> None:
        by_row = kernels.transpose(0, 3, 1, 2).reshape(len(kernels), 9, 3, 1)
        weights, scales = pack_panels(split_into_panels(by_row, LANES, 10 if is_quantized else 9), is_quantized)
        super().__init__(weights, 3, window, epilogue, scales / 255 if is_quantized else scales)
        self.input_dtype = np.int16 if is_quantized else np.float32
        # The tenth element of a tap has zero weight, but must be readable.
        self.border = Border(max(window.padding), max(window.padding) + 1)

    def _count_outputs(self, source: FeatureMap, target: FeatureMap) -> int:
        return target.grid.image_count * target.grid.height

    def _create_task(self, source: FeatureMap, target: FeatureMap, partition: TaskPartition) -> Task:
        grid, pool_size = source.grid, 2 if self.epilogue.is_pooled else 1
        if grid.pixel_stride != 3:
            raise ValueError(f"an RGB convolution needs a feature map without channel padding, got {grid}")
        y_stride, x_stride = self.window.stride[0] * grid.row_stride, self.window.stride[1] * 3
        # In a map narrower than a tile, the last pixel is computed several times.
        tile_shape = NARROW_TILE_ROWS // pool_size**2, pool_size, pool_size
        pixels, y, x = np.unravel_index(np.arange(NARROW_TILE_ROWS), tile_shape)
        pixels = np.minimum(pixels, target.grid.width - 1)
        taps = self.window.compute_tap_offsets(grid.row_stride, 3)[:, 0]
        input_offsets = y * y_stride + (pixels * pool_size + x) * x_stride
        offsets = np.concatenate([input_offsets, pixels * target.grid.pixel_stride, taps])
        patch_height = 2 * self.window.dilation[0] + 1 + (pool_size - 1) * self.window.stride[0]
        geometry = pool_size * y_stride, pool_size * x_stride, patch_height, 9 + (pool_size - 1) * x_stride
        args = _KernelArguments(grid, target.grid, self.parameters, partition, *geometry, offsets)
        return Task(_convolve, args, source, target)


_read_arguments = create_arguments_reader(_KernelArguments)


@inline
def _pool_tile(tile: Any, first: int) -> Any:
    upper = convert_to_floats(tile[first][0]), convert_to_floats(tile[first + 1][0])
    return compute_maximum(
        upper[0], upper[1], convert_to_floats(tile[first + 2][0]), convert_to_floats(tile[first + 3][0])
    )


@inline
def _convolve_row(args: _KernelArguments, inputs: Pointer, weights: Pointer, output_row: int, panel: int) -> None:
    image, y = output_row // args.target.height, output_row % args.target.height
    can_copy = y > 0 and output_row > args.partition.start_index
    offsets, depth = create_pointer(args.offsets, np.int64), 8 + get_elements_per_word(weights)
    output_offsets, taps = offsets + NARROW_TILE_ROWS, offsets + 2 * NARROW_TILE_ROWS
    inputs += image * args.source.image_stride + y * args.y_stride
    weights += panel * 3 * depth * LANES
    epilogue, width = load_epilogue_vectors(args.parameters, panel * LANES), args.target.width
    step = NARROW_TILE_ROWS // 4 if args.parameters.is_pooled else NARROW_TILE_ROWS
    outputs, pixel_stride = get_pixel_pointer(args.target, image, y, 0) + panel * LANES, args.target.pixel_stride
    for first in range(0, width, _RUN_LENGTH):
        count = min(_RUN_LENGTH, width - first)
        patch, length = inputs + (taps[0] + first * args.x_stride), (count - 1) * args.x_stride + args.patch_width
        if can_copy and is_duplicate_tile(patch, args.y_stride, args.patch_height, args.source.row_stride, length):
            copy_duplicate_pixels(outputs + first * pixel_stride, args.target.row_stride, count, pixel_stride, LANES)
            continue
        next_x = first
        while next_x < first + count:
            x = max(0, min(next_x, width - step))
            rows = RowSet(inputs + x * args.x_stride, offsets, NARROW_TILE_ROWS, taps, 3, depth)
            tile = multiply_tile(create_zero_tile(NARROW_TILE_ROWS, 1, weights), rows, 0, weights, weights, 0)
            output = outputs + x * pixel_stride
            if args.parameters.is_pooled:
                store(output, apply_epilogue(_pool_tile(tile, 0), epilogue))
                store(output + output_offsets[4], apply_epilogue(_pool_tile(tile, 4), epilogue))
            else:
                for row in range(NARROW_TILE_ROWS):
                    store(output + output_offsets[row], apply_epilogue(convert_to_floats(tile[row][0]), epilogue))
            next_x += step


@task_kernel
def _convolve(arguments_address: int, scratch_address: int) -> None:
    args = _read_arguments(arguments_address)
    inputs, weights = args.source.address, args.parameters.weights
    for row in range(args.partition.start_index, args.partition.end_index):
        for panel in range(args.partition.start_panel, args.partition.end_panel):
            indices = (row, panel)
            if args.parameters.is_quantized:
                _convolve_row(args, create_pointer(inputs, np.int16), create_pointer(weights, np.int16), *indices)
            else:
                _convolve_row(args, create_pointer(inputs, np.float32), create_pointer(weights, np.float32), *indices)
