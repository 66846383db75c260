"""Depthwise convolution: one filter per channel."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import task_kernel
from feedframe.ops.compiler.pointers import create_pointer, load, store
from feedframe.ops.compiler.simd import LANES, splat
from feedframe.ops.convolution.base import PackedConvolution, TaskPartition, Window, split_into_panels
from feedframe.ops.convolution.epilogue import Epilogue, PackedParameters, apply_epilogue, load_epilogue_vectors
from feedframe.ops.convolution.feature_map import FeatureMap, Grid, get_pixel_pointer
from feedframe.ops.convolution.quantize import pack_panels
from feedframe.ops.convolution.task_scheduler import Address, Task, create_arguments_reader


class _KernelArguments(NamedTuple):
    source: Grid
    target: Grid
    parameters: PackedParameters
    partition: TaskPartition
    stride_y: int
    stride_x: int
    taps: Address
    tap_count: int


class DepthwiseConvolution(PackedConvolution):
    """`kernels` are (channels, 1, height, width). Tasks are partitioned by output row. Pooling is not fused."""

    def __init__(self, kernels: NDArray[np.float32], window: Window, epilogue: Epilogue) -> None:
        if epilogue.is_pooled:
            raise ValueError("a depthwise convolution does not support is_pooled=True")
        weights, scales = pack_panels(split_into_panels(kernels, LANES, 1), is_quantized=False)
        super().__init__(weights, len(kernels), window, epilogue, scales)

    def _count_outputs(self, source: FeatureMap, target: FeatureMap) -> int:
        return target.grid.image_count * target.grid.height

    def _create_task(self, source: FeatureMap, target: FeatureMap, partition: TaskPartition) -> Task:
        taps = self.window.compute_tap_offsets(source.grid.row_stride, source.grid.pixel_stride)
        strides = self.window.stride
        args = _KernelArguments(source.grid, target.grid, self.parameters, partition, *strides, taps, taps.size)
        return Task(_convolve, args, source, target)


_read_arguments = create_arguments_reader(_KernelArguments)


@task_kernel
def _convolve(arguments_address: int, scratch_address: int) -> None:
    args = _read_arguments(arguments_address)
    source, target, taps = args.source, args.target, create_pointer(args.taps, np.int64)
    x_stride, last_x = args.stride_x * source.pixel_stride, target.width - 1
    for row in range(args.partition.start_index, args.partition.end_index):
        image, y = row // target.height, row % target.height
        # Four independent pixels hide the multiply-add latency. At the end of a row, the last one is repeated.
        for x in range(0, target.width, 4):
            xs = (x, min(x + 1, last_x), min(x + 2, last_x), min(x + 3, last_x))
            inputs = get_pixel_pointer(source, image, y * args.stride_y, 0)
            outputs = get_pixel_pointer(target, image, y, 0)
            for panel in range(args.partition.start_panel, args.partition.end_panel):
                channel = panel * LANES
                weights = create_pointer(args.parameters.weights, np.float32) + channel * args.tap_count
                a = b = c = d = splat(0)
                for tap in range(args.tap_count):
                    weight, start = load(weights + tap * LANES), inputs + (channel + taps[tap])
                    a += weight * load(start + xs[0] * x_stride)
                    b += weight * load(start + xs[1] * x_stride)
                    c += weight * load(start + xs[2] * x_stride)
                    d += weight * load(start + xs[3] * x_stride)
                sums, epilogue = (a, b, c, d), load_epilogue_vectors(args.parameters, channel)
                for index in range(4):
                    store(outputs + (channel + xs[index] * target.pixel_stride), apply_epilogue(sums[index], epilogue))
