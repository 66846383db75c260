"""An inverted residual block: a 1x1 expansion, a depthwise convolution, a 1x1 projection and an optional shortcut.

Run separately, these layers are memory-bound, with large expanded maps and a low arithmetic intensity. Here
they run row by row in float32, in scratch memory. A row there has one *run* of pixels for each vector of channels, so
that the pixels of a tile are at constant offsets.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, subroutine, task_kernel
from feedframe.ops.compiler.pointers import clear_elements, create_pointer, load, prefetch, reinterpret, store
from feedframe.ops.compiler.simd import LANES, Pointer, splat
from feedframe.ops.convolution.base import Window, split_evenly, split_into_panels
from feedframe.ops.convolution.epilogue import Epilogue, EpilogueVectors, apply_epilogue
from feedframe.ops.convolution.feature_map import FeatureMap, Grid, get_pixel_pointer
from feedframe.ops.convolution.matmul import (
    DOUBLE_PANEL,
    ONE,
    add_elementwise_product,
    add_outer_product,
    compute_spaced_starts,
    create_zero_tile,
)
from feedframe.ops.convolution.task_scheduler import Address, Task, create_arguments_reader
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import allocate_aligned_zeros, round_up

STRIDES = (1, 2)
_TILE = 10
"""The accumulators of a tile: ten pixels of one vector, or five of two."""
_HALF_TILE = _TILE // 2

type Layer = tuple[NDArray[np.float32], Epilogue]
"""A convolution's kernels, as (filters, channels, height, width), and its epilogue."""


class _PackedLayer(NamedTuple):
    weights: Address
    biases: Address
    slope: float
    channel_count: int
    filter_count: int


class _KernelArguments(NamedTuple):
    source: Grid
    target: Grid
    expansion: _PackedLayer
    depthwise: _PackedLayer
    projection: _PackedLayer
    start_row: int
    end_row: int
    run_length: int
    row_length: int
    """Both lengths are in floats."""
    window_size: int
    stride: int
    padding: int
    has_shortcut: int


class InvertedResidual:
    """With `has_shortcut`, the block's input is added to its output. `window` is that of the depthwise layer."""

    def __init__(self, layers: list[Layer], window: Window, has_shortcut: bool) -> None:
        if window.stride[0] not in STRIDES or window.dilation != (1, 1):
            raise ValueError(f"an inverted residual block does not support {window}")
        self._window, self._has_shortcut = window, has_shortcut
        self._layers = [_pack_layer(*layer, count) for layer, count in zip(layers, (2, 1, 2), strict=True)]

    def create_tasks(self, source: FeatureMap, target: FeatureMap, thread_count: int = 1) -> list[Task]:
        (expansion, _, projection), (image_count, *input_size, _) = self._layers, source.values.shape
        height, width = map(self._window.compute_output_length, input_size, (0, 1), strict=True)
        source.validate_layout((image_count, *input_size, expansion.channel_count))
        target.validate_layout((image_count, height, width, projection.filter_count))
        if self._has_shortcut:
            source.validate_layout(target.values.shape)
        size, stride, padding = self._window.size[0], self._window.stride[0], self._window.padding[0]
        run_length = LANES * max(round_up(width, _TILE) * stride + size, round_up(input_size[1], _TILE) + 2 * padding)
        max_channel_count = max(expansion.channel_count, expansion.filter_count, projection.filter_count)
        row_length = ceil_divide(max_channel_count, LANES) * run_length
        geometry = run_length, row_length, size, stride, padding, int(self._has_shortcut)

        def create_task(rows: tuple[int, int]) -> Task:
            args = _KernelArguments._make((source.grid, target.grid, *self._layers, *rows, *geometry))
            return Task(_run_block, args, source, target, scratch_size=(size + 2) * row_length + 2 * size * size)

        return list(map(create_task, split_evenly(image_count * height, thread_count)))


def _pack_layer(kernels: NDArray[np.float32], epilogue: Epilogue, panel_vector_count: int) -> _PackedLayer:
    """The last panel may have fewer than `panel_vector_count` vectors."""
    filter_count, channel_count = kernels.shape[:2]
    vectors = split_into_panels(kernels, LANES, channel_count)
    starts = range(0, len(vectors), panel_vector_count)
    panels = [np.concatenate(vectors[start : start + panel_vector_count], axis=-1) for start in starts]
    weights, biases = allocate_aligned_zeros(vectors.size), allocate_aligned_zeros(len(vectors) * LANES)
    weights[:], biases[:filter_count] = np.concatenate(panels, axis=None), epilogue.biases
    return _PackedLayer(weights, biases, float(epilogue.slope), channel_count, filter_count)


_read_arguments = create_arguments_reader(_KernelArguments)


@inline
def _store_tile(tile: Any, layer: _PackedLayer, channel: int, run_length: int, output: Pointer) -> None:
    for vector in range(len(tile[0])):
        biases = load(create_pointer(layer.biases, np.float32) + (channel + vector * LANES))
        epilogue = EpilogueVectors(splat(1), biases, layer.slope)
        for row in range(len(tile)):
            store(output + (vector * run_length + row * LANES), apply_epilogue(tile[row][vector], epilogue))


@inline
def _add_run(tile: Any, run: Pointer, lane_count: int, weights: Pointer) -> Any:
    starts = compute_spaced_starts(tile, run, LANES)
    for lane in range(lane_count):
        tile = add_outer_product(tile, starts, lane, weights + lane * len(tile[0]) * LANES)
    return tile


@inline
def _multiply_panel(
    zeros: Any, layer: _PackedLayer, channel: int, run_length: int, width: int, inputs: Pointer, output: Pointer
) -> None:
    panel, step = create_pointer(layer.weights, np.float32) + channel * layer.channel_count, len(zeros[0]) * LANES
    x = 0
    while x < width:
        tile, weights, run, remaining_count = zeros, panel, inputs + x * LANES, layer.channel_count
        while remaining_count >= LANES:
            tile = _add_run(tile, run, ONE * LANES, weights)
            weights, run, remaining_count = weights + LANES * step, run + run_length, remaining_count - LANES
        tile = _add_run(tile, run, remaining_count, weights)
        _store_tile(tile, layer, channel, run_length, output + x * LANES)
        x += len(zeros)


@subroutine
def _convolve_pointwise(layer: _PackedLayer, run_length: int, width: int, inputs: Pointer, output: Pointer) -> None:
    """Reads `inputs` and writes `output` up to a tile beyond `width`."""
    for channel in range(0, layer.filter_count, DOUBLE_PANEL):
        operands = layer, channel, run_length, width, inputs, output + channel // LANES * run_length
        if channel + LANES < layer.filter_count:
            _multiply_panel(create_zero_tile(_HALF_TILE, 2, inputs), *operands)
        else:
            _multiply_panel(create_zero_tile(_TILE, 1, inputs), *operands)


@inline
def _convolve_depthwise(args: _KernelArguments, inputs: Pointer, taps: Pointer, stride: int, output: Pointer) -> None:
    tap_count = args.window_size * args.window_size
    for channel in range(0, args.depthwise.filter_count, LANES):
        weights = create_pointer(args.depthwise.weights, np.float32) + channel * tap_count
        run = channel // LANES * args.run_length
        for x in range(0, args.target.width, _TILE):
            tile = create_zero_tile(_TILE, 1, weights)
            starts = compute_spaced_starts(tile, inputs + (run + x * stride * LANES), stride * LANES)
            for tap in range(tap_count):
                tile = add_elementwise_product(tile, starts, taps[tap], load(weights + tap * LANES))
            _store_tile(tile, args.depthwise, channel, args.run_length, output + (run + x * LANES))


@inline
def _expand_row(args: _KernelArguments, pixels: Pointer, inputs: Pointer, output: Pointer) -> None:
    source, run_length = args.source, args.run_length
    for vector in range(-(-source.channel_count // LANES)):
        for x in range(source.width):
            pixel = pixels + (x * source.pixel_stride + vector * LANES)
            store(inputs + (vector * run_length + x * LANES), load(pixel))
            prefetch(pixel + source.row_stride)
    _convolve_pointwise(args.expansion, run_length, source.width, inputs, output + args.padding * LANES)
    for run in range(0, args.row_length, run_length):  # The last tile may have overwritten the padding.
        for x in range(args.padding + source.width, 2 * args.padding + source.width):
            store(output + (run + x * LANES), splat(0))


@inline
def _write_row(args: _KernelArguments, results: Pointer, image: int, y: int) -> None:
    source, target = args.source, args.target
    for channel in range(0, target.channel_count, LANES):
        run = results + channel // LANES * args.run_length
        shortcut, output = get_pixel_pointer(source, image, y, 0), get_pixel_pointer(target, image, y, 0)
        for x in range(target.width):
            values = load(run + x * LANES)
            if args.has_shortcut:
                values += load(shortcut + (x * source.pixel_stride + channel))
            store(output + (x * target.pixel_stride + channel), values)
            prefetch(output + (x * target.pixel_stride + channel + target.row_stride))


@task_kernel
def _run_block(arguments_address: int, scratch_address: int) -> None:
    args, expanded = _read_arguments(arguments_address), create_pointer(scratch_address, np.float32)
    size, padding, row_length = args.window_size, args.padding, args.row_length
    filtered, row_buffer = expanded + size * row_length, expanded + (size + 1) * row_length
    taps = reinterpret(row_buffer + row_length, np.int64)
    clear_elements(expanded, (size + 2) * row_length)
    end_y = 0  # Row y of the padded input is in the slot `y % size` of `expanded`.
    for row in range(args.start_row, args.end_row):
        image, output_y = row // args.target.height, row % args.target.height
        start_y = output_y * args.stride
        for y in range(max(start_y, end_y) if output_y else 0, start_y + size):
            slot = expanded + y % size * row_length
            if padding <= y < args.source.height + padding:
                _expand_row(args, get_pixel_pointer(args.source, image, y - padding, 0), row_buffer, slot)
            else:
                clear_elements(slot, row_length)
        end_y = start_y + size
        for tap_y in range(size):
            for tap_x in range(size):
                taps[tap_y * size + tap_x] = (start_y + tap_y) % size * row_length + tap_x * LANES
        if args.stride == 1:
            _convolve_depthwise(args, expanded, taps, ONE, filtered)
        else:
            _convolve_depthwise(args, expanded, taps, 2 * ONE, filtered)
        _convolve_pointwise(args.projection, args.run_length, args.target.width, filtered, row_buffer)
        _write_row(args, row_buffer, image, output_y)
