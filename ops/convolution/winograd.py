"""3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, instead of 144.

A block of input tiles is transformed into (36, tiles, channels). Each of the 36 positions is then an ordinary matrix
product, and the output transform converts (36, tiles, panel) into output pixels.

Tiles that cross the right or bottom edge need fewer positions, which saves a quarter of the work on a 13x13 map. A
block is sorted into right, inner, bottom and corner tiles, so that the tiles of each position are contiguous.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, subroutine, task_kernel
from feedframe.ops.compiler.pointers import create_pointer, load, reinterpret, store
from feedframe.ops.compiler.simd import LANES, Pointer, splat
from feedframe.ops.convolution.amx import STRIP_ROWS
from feedframe.ops.convolution.base import CACHED_WEIGHT_BYTES, PackedConvolution, TaskPartition, Window
from feedframe.ops.convolution.duplicate_tiles import copy_duplicate_pixels, is_duplicate_tile
from feedframe.ops.convolution.epilogue import Epilogue, PackedParameters
from feedframe.ops.convolution.feature_map import Border, FeatureMap, Grid, get_pixel_pointer
from feedframe.ops.convolution.matmul import ONE, ROW_OVERRUN, TILE_ROWS, MatmulBatch, RowSet, multiply
from feedframe.ops.convolution.quantize import multiply_quantized, quantize_rows
from feedframe.ops.convolution.task_scheduler import Address, Task, create_arguments_reader
from feedframe.ops.convolution.winograd_transforms import (
    POINTS,
    POSITIONS,
    TILE,
    compute_edge_correction,
    fold_edge,
    transform_output_tiles,
    transform_tile,
)
from feedframe.ops.convolution.winograd_weights import transform_weights
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import round_up

WINDOW = Window(size=(3, 3), padding=(1, 1))
_RIGHT, _INNER, _BOTTOM, _CORNER, _END = range(5)
_NO_NEIGHBOR, _LEFT, _ABOVE = range(3)
_ALL_POSITIONS: Any = np.int64(POSITIONS)
_PADDED_POSITIONS = round_up(POSITIONS, LANES)


class _Edge(NamedTuple):
    point_count: int
    """The number of points that the last tile along an axis needs."""
    correction: Address


class _ScratchLayout(NamedTuple):
    """Offsets in scratch memory, and the strides between positions, in floats."""

    product_stride: int
    inputs: int
    input_stride: int
    scales: int
    staging: int
    """Holds one float32 tile. During multiplication it is the scratch memory of AMX, which is smaller."""
    tile_lists: int


class _KernelArguments(NamedTuple):
    source: Grid
    target: Grid
    parameters: PackedParameters
    depth: int
    padded_channel_count: int
    position_scales: Address
    partition: TaskPartition
    corners: Address
    """(tiles, 3): the image, y and x of each tile's top-left output."""
    blocks: Address
    """(blocks, 5): where each kind of tile starts, and where the block ends."""
    block_count: int
    offsets: Address
    """Multiples of the padded channel count."""
    bottom: _Edge
    right: _Edge
    scratch: _ScratchLayout


class WinogradConvolution(PackedConvolution):
    """A 3x3 convolution with stride 1 and padding 1."""

    def __init__(self, kernels: NDArray[np.float32], epilogue: Epilogue, *, is_quantized: bool = False) -> None:
        weights, scales, position_scales = transform_weights(kernels, is_quantized)
        self._position_scales = np.resize(position_scales, _PADDED_POSITIONS)
        super().__init__(weights, kernels.shape[1], WINDOW, epilogue, scales)
        self.border = Border(1, TILE)
        # Each block reads all the weights, so larger weights need larger blocks to amortize the loads.
        self._max_block_size = 18 if weights.nbytes <= 1 << 19 else 30 if weights.nbytes <= CACHED_WEIGHT_BYTES else 132

    def _count_outputs(self, source: FeatureMap, target: FeatureMap) -> int:
        return math.prod(_count_tiles(source.grid))

    def _create_task(self, source: FeatureMap, target: FeatureMap, partition: TaskPartition) -> Task:
        grid, tile_count = source.grid, partition.end_index - partition.start_index
        block_count = ceil_divide(tile_count, self._max_block_size)
        row_multiple = STRIP_ROWS if self.parameters.is_split else TILE_ROWS
        block_size = round_up(ceil_divide(tile_count, block_count), row_multiple)
        corners, blocks = _arrange_tiles(grid, partition, block_size)
        point_counts = [(length - 1) % TILE + 3 for length in (grid.height, grid.width)]
        bottom, right = (_Edge(count, compute_edge_correction(count)) for count in point_counts)
        channel_count = round_up(grid.channel_count, LANES)
        offsets = np.arange(max(block_size + ROW_OVERRUN, POSITIONS)) * channel_count

        # An odd vector count maps the 36 positions to different cache sets.
        row_count, values_per_float = block_size + ROW_OVERRUN, 4 // self.weights.itemsize
        product_stride = (row_count * self.parameters.panel_width // LANES | 1) * LANES
        input_stride = (ceil_divide(row_count * channel_count, values_per_float * LANES) | 1) * LANES
        sizes = [
            POSITIONS * product_stride,
            POSITIONS * input_stride,
            row_count * _PADDED_POSITIONS,
            POSITIONS * channel_count + _PADDED_POSITIONS * 2,
            2 * (_END + 1 + 5 * block_size),
        ]
        inputs, scales, staging, tile_lists, end = np.cumsum(sizes).tolist()
        layout = _ScratchLayout(product_stride, inputs, input_stride, scales, staging, tile_lists)
        weights = self.parameters, self.weights.shape[2], channel_count, self._position_scales
        args = _KernelArguments(
            grid, target.grid, *weights, partition, corners, blocks, len(blocks), offsets, bottom, right, layout
        )
        return Task(_convolve, args, source, target, scratch_size=end)


def _count_tiles(grid: Grid) -> tuple[int, int, int]:
    """Return the number of images, tile rows and tile columns."""
    return grid.image_count, ceil_divide(grid.height, TILE), ceil_divide(grid.width, TILE)


def _arrange_tiles(grid: Grid, partition: TaskPartition, block_size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    indices = np.arange(partition.start_index, partition.end_index)
    corners = np.column_stack(np.unravel_index(indices, _count_tiles(grid)))
    corners[:, 1:] *= TILE
    crosses_bottom, crosses_right = (corners[:, 1:] + TILE > (grid.height, grid.width)).T
    kinds = np.where(crosses_bottom, np.where(crosses_right, _CORNER, _BOTTOM), np.where(crosses_right, _RIGHT, _INNER))
    sort_keys = np.arange(len(corners)) // block_size * _END + kinds
    order = np.argsort(sort_keys, kind="stable")
    bounds = np.arange(ceil_divide(len(corners), block_size))[:, None] * _END + np.arange(_END + 1)
    return np.ascontiguousarray(corners[order], np.int64), np.searchsorted(sort_keys[order], bounds).astype(np.int64)


_read_arguments = create_arguments_reader(_KernelArguments)


@inline
def _transform_block(args: _KernelArguments, corners: Pointer, tile_count: int, scratch: Pointer) -> None:
    source, layout, channel_count = args.source, args.scratch, args.padded_channel_count
    offsets, position_scales = create_pointer(args.offsets, np.int64), create_pointer(args.position_scales, np.float32)
    staging = scratch + layout.staging
    inverses = staging + POSITIONS * channel_count
    for tile in range(tile_count):
        image, y, x = corners[3 * tile], corners[3 * tile + 1], corners[3 * tile + 2]
        patch = get_pixel_pointer(source, image, y - 1, x - 1)
        int16_inputs = reinterpret(scratch + layout.inputs, np.int16) + tile * channel_count
        scales = scratch + (layout.scales + tile * _PADDED_POSITIONS)
        output, stride = scratch + (layout.inputs + tile * channel_count), layout.input_stride
        if args.parameters.is_quantized:
            output, stride = staging, channel_count
        next_tile = corners + 3 * min(tile + 1, tile_count - 1)
        next_patch = get_pixel_pointer(source, next_tile[0], next_tile[1] - 1, next_tile[2] - 1)
        transform_tile(patch, next_patch, source, output, stride)
        if y + TILE > source.height:
            correction = create_pointer(args.bottom.correction, np.float32)
            fold_edge(output, POINTS * stride, stride, channel_count, args.bottom.point_count, correction)
        if x + TILE > source.width:
            correction = create_pointer(args.right.correction, np.float32)
            fold_edge(output, stride, POINTS * stride, channel_count, args.right.point_count, correction)
        if args.parameters.is_quantized:
            rows = RowSet(staging, offsets, _ALL_POSITIONS, offsets, ONE, channel_count)
            quantize_rows(rows, int16_inputs, 2 * layout.input_stride, scales, inverses)
            for position in range(0, POSITIONS, LANES):
                store(scales + position, load(scales + position) * load(position_scales + position))


@subroutine
def _multiply_positions(
    args: _KernelArguments, panel: int, position: int, count: int, bounds: Pointer, scratch: Pointer
) -> None:
    """Multiply `count` consecutive positions that the same tiles need, and zero the other tiles' products."""
    layout, width, offsets = args.scratch, args.parameters.panel_width, create_pointer(args.offsets, np.int64)
    includes_right = position % POINTS < args.right.point_count
    includes_bottom = position // POINTS < args.bottom.point_count
    first = bounds[_RIGHT if includes_right else _INNER]
    end = bounds[(_END if includes_right else _CORNER) if includes_bottom else _BOTTOM]
    inputs = scratch + (layout.inputs + position * layout.input_stride)
    products = scratch + position * layout.product_stride
    weight_offset = (panel * POSITIONS + position) * args.depth * width
    shape = (offsets + first, end - first, offsets, ONE, args.depth)  # The first offset is zero.
    if end > first and args.parameters.is_quantized:
        scales = (scratch + (layout.scales + first * _PADDED_POSITIONS + position), ONE * _PADDED_POSITIONS)
        rows, staging = RowSet(reinterpret(inputs, np.int16), *shape), scratch + layout.staging
        batch = MatmulBatch(count, 2 * layout.input_stride, layout.product_stride)
        multiply_quantized(rows, args.parameters, weight_offset, scales, products + first * width, batch, staging)
    elif end > first:
        float_weights = create_pointer(args.parameters.weights, np.float32) + weight_offset
        batch = MatmulBatch(count, layout.input_stride, layout.product_stride)
        multiply(RowSet(inputs, *shape), float_weights, width, None, products + first * width, batch)
    for matrix in range(count):
        for start, stop in ((0, first), (end, bounds[_END])):
            for index in range(start * width, stop * width, LANES):
                store(products + (matrix * layout.product_stride + index), splat(0))


@inline
def _find_duplicate_neighbor(args: _KernelArguments, image: int, y: int, x: int) -> int:
    """Return which neighbor of an inner tile, if any, has the same inputs and comes earlier in this task."""
    source, first = args.source, args.partition.start_index
    row_count, column_count = -(-source.height // TILE), -(-source.width // TILE)
    index = (image * row_count + y // TILE) * column_count + x // TILE
    patch = reinterpret(get_pixel_pointer(source, image, y - 1, x - 1), np.int32)
    shape = (POINTS, source.row_stride, POINTS * source.pixel_stride)
    if x > 0 and index > first and is_duplicate_tile(patch, TILE * source.pixel_stride, *shape):
        return _LEFT
    if y > 0 and index - column_count >= first and is_duplicate_tile(patch, TILE * source.row_stride, *shape):
        return _ABOVE
    return _NO_NEIGHBOR


@subroutine
def _remove_duplicates(
    args: _KernelArguments, block_bounds: Pointer, bounds: Pointer, corners: Pointer, duplicates: Pointer
) -> int:
    """Copy a block's bounds and corners, moving tiles that equal a neighbor to `duplicates`. Return their count."""
    index, count = 0, 0
    for kind in range(_END):
        bounds[kind] = index
        for tile in range(block_bounds[kind], block_bounds[kind + 1]):
            corner = create_pointer(args.corners, np.int64) + 3 * tile
            image, y, x = corner[0], corner[1], corner[2]
            neighbor = _find_duplicate_neighbor(args, image, y, x) if kind == _INNER else _NO_NEIGHBOR
            if neighbor == _NO_NEIGHBOR:
                corners[3 * index], corners[3 * index + 1], corners[3 * index + 2] = image, y, x
                index += 1
            else:
                duplicates[2 * count], duplicates[2 * count + 1] = tile, neighbor
                count += 1
    bounds[_END] = index
    return count


@subroutine
def _copy_duplicates(args: _KernelArguments, duplicates: Pointer, count: int) -> None:
    target, shift = args.target, args.parameters.is_pooled
    side, first = TILE >> shift, args.partition.start_panel * args.parameters.panel_width
    channel_count = min(args.partition.end_panel * args.parameters.panel_width, target.channel_count) - first
    for index in range(count):
        corner = create_pointer(args.corners, np.int64) + 3 * duplicates[2 * index]
        distance = side * (target.pixel_stride if duplicates[2 * index + 1] == _LEFT else target.row_stride)
        for row in range(side):
            start = get_pixel_pointer(target, corner[0], (corner[1] >> shift) + row, corner[2] >> shift) + first
            copy_duplicate_pixels(start, distance, side, target.pixel_stride, channel_count)


@task_kernel
def _convolve(arguments_address: int, scratch_address: int) -> None:
    args, scratch = _read_arguments(arguments_address), create_pointer(scratch_address, np.float32)
    bounds = reinterpret(scratch + args.scratch.tile_lists, np.int64)
    corners, product_stride = bounds + (_END + 1), args.scratch.product_stride
    for block in range(args.block_count):
        block_bounds = create_pointer(args.blocks, np.int64) + block * (_END + 1)
        duplicates = corners + 3 * (block_bounds[_END] - block_bounds[0])
        duplicate_count, tile_count = _remove_duplicates(args, block_bounds, bounds, corners, duplicates), bounds[_END]
        _transform_block(args, corners, tile_count, scratch)
        is_all_inner = bounds[_BOTTOM] - bounds[_INNER] == tile_count
        for panel in range(args.partition.start_panel, args.partition.end_panel):
            position = 0 * ONE
            while position < POSITIONS:
                column = position % POINTS
                count = POSITIONS if is_all_inner else POINTS - column if column else args.right.point_count
                _multiply_positions(args, panel, position, count, bounds, scratch)
                position += count
            transform_output_tiles(scratch, product_stride, corners, tile_count, args.parameters, panel, args.target)
        _copy_duplicates(args, duplicates, duplicate_count)
