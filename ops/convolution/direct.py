"""Convolution of any size, stride, dilation and grouping, as a matrix product that reads its input in place."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, task_kernel
from feedframe.ops.compiler.pointers import create_pointer, load, prefetch, reinterpret, store
from feedframe.ops.compiler.simd import LANES, Pointer, compute_maximum
from feedframe.ops.convolution.amx import get_scratch_float_count
from feedframe.ops.convolution.base import PackedConvolution, TaskPartition, Window, split_into_panels
from feedframe.ops.convolution.epilogue import Epilogue, PackedParameters, apply_epilogue, load_epilogue_vectors
from feedframe.ops.convolution.feature_map import FeatureMap, Grid, compute_pixel_offset, get_pixel_pointer
from feedframe.ops.convolution.matmul import (
    NARROW_TILE_ROWS,
    ONE,
    ROW_OVERRUN,
    SINGLE_MATMUL,
    TILE_ROWS,
    RowSet,
    multiply,
    select_panel_width,
)
from feedframe.ops.convolution.quantize import multiply_quantized, pack_panels, quantize_rows
from feedframe.ops.convolution.task_scheduler import Address, Task, create_arguments_reader
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import CACHE_LINE, round_up

_BLOCK_ROWS = 96
_LINE_FLOATS = CACHE_LINE // 4
_MAX_STREAMING_WEIGHT_BYTES = 256 << 10
"""With weights that the L2 cache holds, a layer is memory-bound, so it prefetches its maps between tiles."""
_PADDED_ROWS = round_up(_BLOCK_ROWS + ROW_OVERRUN, LANES)


class Gate(NamedTuple):
    """An early exit: where all of these few filters are below `floor[0]`, the other filters are not computed."""

    filter_indices: NDArray[np.int64]
    floor: NDArray[np.float32]


class _GateArguments(NamedTuple):
    parameters: PackedParameters
    filter_indices: Address
    filter_count: int
    floor: Address


class _KernelArguments(NamedTuple):
    source: Grid
    target: Grid
    parameters: PackedParameters
    gate: _GateArguments
    partition: TaskPartition
    y_stride: int
    """The input offset between output rows. `x_stride` is the one between output columns."""
    x_stride: int
    taps: Address
    tap_count: int
    depth: int
    first_channels: Address
    """The first input channel that each panel reads."""
    int16_offsets: Address
    """The offsets of the rows after quantization to int16."""
    part_row_count: int
    """The rows of a block that are multiplied at a time."""


class DirectConvolution(PackedConvolution):
    """`kernels` are (filters, channels / groups, height, width). Grouped convolutions always use float32."""

    def __init__(
        self,
        kernels: NDArray[np.float32],
        window: Window,
        epilogue: Epilogue,
        group_count: int = 1,
        *,
        is_quantized: bool = False,
        gate: Gate | None = None,
    ) -> None:
        filter_count, channel_count = len(kernels), kernels.shape[1] * group_count
        is_quantized = self.needs_vectors = is_quantized and group_count == 1
        width = select_panel_width(filter_count, None if group_count == 1 else filter_count // group_count)
        kernels, self._first_channels = _expand_groups(kernels, group_count, width)
        depth = round_up(channel_count, LANES) if is_quantized else kernels.shape[1]
        weights, weight_scales = pack_panels(split_into_panels(kernels, width, depth), is_quantized)
        super().__init__(weights, channel_count, window, epilogue, weight_scales)
        self._gate = _GateArguments(self.parameters, 0, 0, 0)
        if gate and len(gate.filter_indices) <= LANES < filter_count and group_count == 1 and not epilogue.is_pooled:
            indices = gate.filter_indices
            gate_epilogue = epilogue._replace(biases=epilogue.biases[indices])
            convolution = DirectConvolution(kernels[indices], window, gate_epilogue, is_quantized=is_quantized)
            self._gate = _GateArguments(convolution.parameters, indices, len(indices), gate.floor)

    def _create_task(self, source: FeatureMap, target: FeatureMap, partition: TaskPartition) -> Task:
        grid, depth = source.grid, self.weights.shape[2]
        taps = self.window.compute_tap_offsets(grid.row_stride, grid.pixel_stride).ravel()
        # The two extra vectors map consecutive rows to different cache sets.
        int16_offsets = np.arange(_PADDED_ROWS) * (len(taps) * depth + 2 * LANES)
        y_stride, x_stride = self.window.stride[0] * grid.row_stride, self.window.stride[1] * grid.pixel_stride
        input_layout = y_stride, x_stride, taps, len(taps), depth, self._first_channels, int16_offsets
        is_streaming = self.weights.nbytes <= _MAX_STREAMING_WEIGHT_BYTES and not self.parameters.is_split
        tile_rows = NARROW_TILE_ROWS if self.parameters.panel_width == LANES else TILE_ROWS
        part_row_count = 2 * tile_rows if is_streaming else _BLOCK_ROWS
        args = _KernelArguments(
            grid, target.grid, self.parameters, self._gate, partition, *input_layout, part_row_count
        )
        int16_row_size = int(int16_offsets[1]) // 2 * self.parameters.is_quantized
        scratch_size = _PADDED_ROWS * (6 + self.parameters.panel_width + int16_row_size)
        scratch_size += get_scratch_float_count(len(taps) * depth) * self.parameters.is_split
        return Task(_convolve, args, source, target, scratch_size=scratch_size)


def _expand_groups(kernels: NDArray[np.float32], group_count: int, width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Zero-pad each filter to the channel range that its panel reads. Also return each panel's first channel."""
    filter_count, group_size = kernels.shape[:2]
    if group_count == 1:
        return kernels, np.zeros(ceil_divide(filter_count, width), np.int64)
    group_starts = np.arange(filter_count) // (filter_count // group_count) * group_size
    panels = np.arange(filter_count) // width
    depth = int((group_starts - group_starts[::width][panels]).max()) + group_size
    starts = np.minimum(group_starts[::width], group_count * group_size - depth)
    expanded = np.zeros((filter_count, depth, *kernels.shape[2:]), np.float32)
    channel_indices = (group_starts - starts[panels])[:, None] + np.arange(group_size)
    expanded[np.arange(filter_count)[:, None], channel_indices] = kernels
    return expanded, starts


_read_arguments = create_arguments_reader(_KernelArguments)


@inline
def _fill_offsets(args: _KernelArguments, first: int, pixel_count: int, inputs: Pointer, outputs: Pointer) -> int:
    """Write the input and output offsets of a block's pixels. Return its row count: four per pixel if pooled."""
    target, y_stride, x_stride = args.target, args.y_stride, args.x_stride
    output_row, x = first // target.width, first % target.width
    image, y = output_row // target.height, output_row % target.height
    index = 0
    while index < pixel_count:
        run_length = min(pixel_count - index, target.width - x)
        output, start = compute_pixel_offset(target, image, y, x), y * y_stride + x * x_stride
        start = image * args.source.image_stride + (2 * start if args.parameters.is_pooled else start)
        end = index + run_length
        while index < end:
            outputs[index] = output
            if args.parameters.is_pooled:
                inputs[4 * index], inputs[4 * index + 1] = start, start + x_stride
                inputs[4 * index + 2], inputs[4 * index + 3] = start + y_stride, start + y_stride + x_stride
                start += 2 * x_stride
            else:
                inputs[index] = start
                start += x_stride
            output += target.pixel_stride
            index += 1
        x, y = 0, y + 1
        if y == target.height:
            y, image = 0, image + 1
    row_count = 4 * pixel_count if args.parameters.is_pooled else pixel_count
    for row in range(row_count, row_count + ROW_OVERRUN):
        inputs[row] = inputs[0]
    return row_count


@inline
def _store_outputs(args: _KernelArguments, panel: int, products: Pointer, outputs: Pointer, pixel_count: int) -> None:
    width = args.parameters.panel_width
    for lane in range(0, min(width, args.target.channel_count - panel * width), LANES):
        channel = panel * width + lane
        epilogue = load_epilogue_vectors(args.parameters, channel)
        start, row = get_pixel_pointer(args.target, 0, 0, 0) + channel, products + lane
        for index in range(pixel_count):
            sums = load(row)
            if args.parameters.is_pooled:
                sums = compute_maximum(sums, load(row + width), load(row + 2 * width), load(row + 3 * width))
                row += 3 * width
            row += width
            store(start + outputs[index], apply_epilogue(sums, epilogue))


@inline
def _apply_gate(
    args: _KernelArguments, products: Pointer, offsets: Pointer, outputs: Pointer, scales: Pointer, pixel_count: int
) -> int:
    """Write the gate's filters, remove the pixels below its floor from the lists, and return the remaining count."""
    gate, count = args.gate, 0
    epilogue, filter_indices = load_epilogue_vectors(gate.parameters, 0), create_pointer(gate.filter_indices, np.int64)
    for index in range(pixel_count):
        values, is_above_floor = products + index * LANES, False
        store(values, apply_epilogue(load(values), epilogue))
        for lane in range(gate.filter_count):
            get_pixel_pointer(args.target, 0, 0, 0)[outputs[index] + filter_indices[lane]] = values[lane]
            is_above_floor |= values[lane] >= create_pointer(gate.floor, np.float32)[0]
        offsets[count], outputs[count], scales[count] = offsets[index], outputs[index], scales[index]
        count += is_above_floor
    return count


@inline
def _prefetch_rows(args: _KernelArguments, panel: int, next_inputs: Pointer, outputs: Pointer, row_count: int) -> None:
    """Prefetch the outputs of these rows, and this panel's fraction of their counterparts in the next block."""
    width, partition = args.parameters.panel_width, args.partition
    for channel in range(panel * width, (panel + 1) * width, _LINE_FLOATS):
        for index in range(row_count // 4 if args.parameters.is_pooled else row_count):
            prefetch(get_pixel_pointer(args.target, 0, 0, 0) + (outputs[index] + channel))
    line_count = -(-args.depth // _LINE_FLOATS)
    for line in range(
        panel - partition.start_panel, args.tap_count * line_count, partition.end_panel - partition.start_panel
    ):
        start = next_inputs + (
            create_pointer(args.taps, np.int64)[line // line_count] + line % line_count * _LINE_FLOATS
        )
        for row in range(row_count):
            prefetch(start + row * args.x_stride)


@task_kernel
def _convolve(arguments_address: int, scratch_address: int) -> None:
    args, offsets = _read_arguments(arguments_address), create_pointer(scratch_address, np.int64)
    parameters, partition, taps = args.parameters, args.partition, create_pointer(args.taps, np.int64)
    outputs = offsets + _PADDED_ROWS
    scales = reinterpret(outputs + _PADDED_ROWS, np.float32)
    products = scales + 2 * _PADDED_ROWS
    int16_inputs = reinterpret(products + _PADDED_ROWS * parameters.panel_width, np.int16)
    int16_offsets, length = create_pointer(args.int16_offsets, np.int64), args.tap_count * args.depth
    scratch = int16_inputs + _PADDED_ROWS * int16_offsets[1]
    pool_area = 4 if parameters.is_pooled else 1
    block_size = _BLOCK_ROWS // pool_area
    has_gate = args.gate.filter_count > 0 and create_pointer(args.gate.floor, np.float32)[0] > -np.inf
    for first in range(partition.start_index, partition.end_index, block_size):
        pixel_count = min(block_size, partition.end_index - first)
        row_count = _fill_offsets(args, first, pixel_count, offsets, outputs)
        inputs = get_pixel_pointer(args.source, 0, 0, 0)
        next_inputs = inputs + (offsets[0] + _BLOCK_ROWS * args.x_stride)  # Approximate at the end of a row.
        if parameters.is_quantized:
            rows = RowSet(inputs, offsets, row_count, taps, args.tap_count, args.depth)
            quantize_rows(rows, int16_inputs, int16_offsets[1], scales, scales + _PADDED_ROWS)
            for row in range(row_count + ROW_OVERRUN):
                offsets[row] = int16_offsets[row]
        # With a gate, an extra first iteration computes the gate's filters.
        for step in range(partition.start_panel - has_gate, partition.end_panel):
            active, panel = (args.gate.parameters, 0 * ONE) if step < partition.start_panel else (parameters, step)
            is_gate = step < partition.start_panel
            part_size = row_count if is_gate else args.part_row_count
            for start in range(0, row_count, max(1, part_size)):
                count = min(part_size, row_count - start)
                if args.part_row_count < _BLOCK_ROWS and not is_gate:
                    _prefetch_rows(
                        args, panel, next_inputs + start * args.x_stride, outputs + start // pool_area, count
                    )
                if parameters.is_quantized:
                    int16_rows = RowSet(int16_inputs, offsets + start, count, int16_offsets, ONE, length)
                    first_weight, row_scales = panel * length * active.panel_width, (scales + start, ONE)
                    multiply_quantized(int16_rows, active, first_weight, row_scales, products, SINGLE_MATMUL, scratch)
                else:
                    weights = create_pointer(active.weights, np.float32) + panel * length * active.panel_width
                    group_inputs = inputs + create_pointer(args.first_channels, np.int64)[panel]
                    rows = RowSet(group_inputs, offsets + start, count, taps, args.tap_count, args.depth)
                    multiply(rows, weights, active.panel_width, None, products, SINGLE_MATMUL)
                if not is_gate:
                    _store_outputs(args, panel, products, outputs + start // pool_area, count // pool_area)
            if is_gate:
                row_count = _apply_gate(args, products, offsets, outputs, scales, pixel_count)
