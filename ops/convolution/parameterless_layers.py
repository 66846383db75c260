"""Layers without weights, and the loading of uint8 images into a feature map."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, task_kernel
from feedframe.ops.compiler.pointers import create_pointer, load, load_first, store, store_first
from feedframe.ops.compiler.simd import LANES, Pointer, Vector, exponential, maximum, minimum, splat
from feedframe.ops.convolution.base import split_evenly
from feedframe.ops.convolution.feature_map import NO_BORDER, FeatureMap, Grid, compute_pixel_offset, get_pixel_pointer
from feedframe.ops.convolution.task_scheduler import Task, create_arguments_reader
from feedframe.ops.rendering.color_kernels import LUMA
from feedframe.ops.runtime.memory import round_up


class ActivationKind(IntEnum):
    """The activations that cannot be fused and run as a separate pass."""

    LOGISTIC = 0
    SWISH = 1
    MISH = 2
    RELU6 = 3


class _KernelArguments(NamedTuple):
    source: Grid
    other: Grid
    target: Grid
    top: int
    bottom: int
    """`top` and `bottom` delimit the target rows that this task writes."""
    option0: int
    option1: int
    option2: int
    option3: int
    """`option0` to `option3` are integer parameters whose meaning depends on the kernel."""
    slope: float


_read_arguments = create_arguments_reader(_KernelArguments)


def _create_tasks(
    kernel: object, maps: list[FeatureMap], thread_count: int, *options: int, slope: float = 1.0, scratch_size: int = 0
) -> list[Task]:
    grids, padded = (maps[0].grid, maps[-2].grid, maps[-1].grid), (*options, 0, 0, 0, 0)[:4]
    bands = split_evenly(maps[-1].grid.height, thread_count)
    return [Task(kernel, (*grids, *rows, *padded, float(slope)), maps, scratch_size=scratch_size) for rows in bands]  # type: ignore[arg-type]


def create_max_pool_tasks(
    source: FeatureMap, target: FeatureMap, size: int, stride: int, padding: int, thread_count: int = 1
) -> list[Task]:
    image_count, *lengths, channel_count = source.values.shape
    source.validate_layout(source.values.shape)
    height, width = ((length + padding - size) // stride + 1 for length in lengths)
    target.validate_layout((image_count, height, width, channel_count))
    options, scratch_size = (size, stride, padding // 2), lengths[1] * round_up(channel_count, LANES)
    return _create_tasks(_max_pool, [source, target], thread_count, *options, scratch_size=scratch_size)


def create_average_pool_tasks(source: FeatureMap, target: FeatureMap, thread_count: int = 1) -> list[Task]:
    image_count, _, _, channel_count = source.values.shape
    source.validate_layout(source.values.shape)
    target.validate_layout((image_count, 1, 1, channel_count))
    return _create_tasks(_average_pool, [source, target], thread_count)


def create_copy_tasks(
    source: FeatureMap, target: FeatureMap, channels: range, thread_count: int = 1, start: int = 0, scale: int = 1
) -> list[Task]:
    """Copy `channels` to the target's channels from `start` on, upsampling by `scale` (nearest)."""
    image_count, height, width, _ = source.values.shape
    source.validate_layout(source.values.shape, is_padded=False)
    target.validate_layout((image_count, height * scale, width * scale, target.grid.channel_count), is_padded=False)
    if channels.stop > source.grid.channel_count or start + len(channels) > target.grid.channel_count:
        raise ValueError(f"cannot copy channels {channels} of {source.grid} to {target.grid}")
    return _create_tasks(_copy, [source, target], thread_count, channels.start, start, len(channels), scale)


def create_add_tasks(
    first: FeatureMap, second: FeatureMap, target: FeatureMap, slope: float, thread_count: int = 1
) -> list[Task]:
    """`second` may have any channel count. It is added in the leading channels that it shares with `first`."""
    for feature_map in (first, target):
        feature_map.validate_layout(target.values.shape)
    second.validate_layout((*target.values.shape[:3], second.grid.channel_count))
    return _create_tasks(_add, [first, second, target], thread_count, slope=slope)


def create_multiply_tasks(
    factors: FeatureMap, features: FeatureMap, target: FeatureMap, slope: float, thread_count: int = 1
) -> list[Task]:
    """`factors` is broadcast along its height, width and channels where those have length 1."""
    image_count, *lengths = target.values.shape
    for feature_map in (features, target):
        feature_map.validate_layout(target.values.shape)
    pairs = zip(factors.values.shape[1:], lengths, strict=True)
    factors.validate_layout((image_count, *(1 if actual == 1 else length for actual, length in pairs)))
    return _create_tasks(_multiply, [factors, features, target], thread_count, slope=slope)


def create_activation_tasks(
    source: FeatureMap, target: FeatureMap, kind: ActivationKind, thread_count: int = 1
) -> list[Task]:
    """`source` and `target` may be the same map."""
    for feature_map in (source, target):
        feature_map.validate_layout(target.values.shape)
    return _create_tasks(_activate, [source, target], thread_count, kind)


def create_load_tasks(image: NDArray[np.uint8], target: FeatureMap, thread_count: int = 1) -> list[Task]:
    """Write an HWC image with any strides into `target`: unscaled if it is int16, or divided by 255 if float32.

    A float32 target with one channel receives the luma of an RGB image.
    """
    is_int16 = target.values.dtype == np.int16
    is_luma = image.shape[2:] == (3,) and target.grid.channel_count == 1 and not is_int16
    shape = (*image.shape[:2], 1) if is_luma else image.shape
    if (1, *shape) != target.values.shape or image.dtype != np.uint8:
        raise ValueError(f"a {image.dtype} image of shape {image.shape} does not match {target.grid}")
    source, kernel = FeatureMap(image[None], image.shape[2], NO_BORDER), _load_luma if is_luma else _load_image
    return _create_tasks(kernel, [source, target], thread_count, image.strides[2], is_int16)


@inline
def _reduce_maximum(start: Pointer, stride: int, count: int, length: int, outputs: Pointer) -> None:
    """Write the elementwise maximum of `count` arrays of `length` floats, which are `stride` apart."""
    if count == 2:
        for channel in range(0, length, LANES):
            store(outputs + channel, maximum(load(start + channel), load(start + (stride + channel))))
        return
    for channel in range(0, length, LANES):
        result = splat(-np.inf)
        for index in range(count):
            result = maximum(result, load(start + (index * stride + channel)))
        store(outputs + channel, result)


@task_kernel
def _max_pool(arguments_address: int, scratch_address: int) -> None:
    """The window is separable: the maxima of one row's columns go to scratch memory first."""
    source, _, target, top, bottom, size, stride, padding, _, _ = _read_arguments(arguments_address)
    maxima, length = create_pointer(scratch_address, np.float32), -(-source.channel_count // LANES) * LANES
    for image in range(target.image_count):
        for y in range(top, bottom):
            start_y, end_y = max(0, y * stride - padding), min(source.height, y * stride - padding + size)
            for x in range(source.width):
                start = get_pixel_pointer(source, image, start_y, x)
                _reduce_maximum(start, source.row_stride, end_y - start_y, length, maxima + x * length)
            for x in range(target.width):
                start_x, end_x = max(0, x * stride - padding), min(source.width, x * stride - padding + size)
                outputs = get_pixel_pointer(target, image, y, x)
                _reduce_maximum(maxima + start_x * length, length, end_x - start_x, length, outputs)


@task_kernel
def _average_pool(arguments_address: int, scratch_address: int) -> None:
    source, _, target, _, _, _, _, _, _, _ = _read_arguments(arguments_address)
    for image in range(target.image_count):
        outputs = get_pixel_pointer(target, image, 0, 0)
        for channel in range(0, source.channel_count, LANES):
            total = splat(0)
            for y in range(source.height):
                row_total = splat(0)  # Summing by row limits the rounding error of large maps.
                for x in range(source.width):
                    row_total += load(get_pixel_pointer(source, image, y, x) + channel)
                total += row_total
            store(outputs + channel, total / (source.height * source.width))


@task_kernel
def _copy(arguments_address: int, scratch_address: int) -> None:
    source, _, target, top, bottom, source_channel, target_channel, count, scale, _ = _read_arguments(arguments_address)
    tail = count - count % LANES
    for image in range(target.image_count):
        for y in range(top, bottom):
            for x in range(target.width):
                inputs = get_pixel_pointer(source, image, y // scale, x // scale if scale > 1 else x) + source_channel
                outputs = get_pixel_pointer(target, image, y, x) + target_channel
                for channel in range(0, tail, LANES):
                    store(outputs + channel, load(inputs + channel))
                if tail < count:
                    store_first(outputs + tail, load_first(inputs + tail, count - tail), count - tail)


@task_kernel
def _add(arguments_address: int, scratch_address: int) -> None:
    args = _read_arguments(arguments_address)
    shared_count = min(args.target.channel_count, args.other.channel_count)
    # The last vector may be loaded whole only if its surplus channels are the zero padding of `other`.
    vector_end = shared_count - shared_count % LANES if args.other.channel_count > shared_count else shared_count
    for image in range(args.target.image_count):
        for y in range(args.top, args.bottom):
            for x in range(args.target.width):
                a, b = get_pixel_pointer(args.source, image, y, x), get_pixel_pointer(args.other, image, y, x)
                outputs, channel = get_pixel_pointer(args.target, image, y, x), 0
                while channel < args.target.channel_count:
                    sums = load(a + channel)
                    if channel < vector_end:
                        sums += load(b + channel)
                    elif channel < shared_count:
                        sums += load_first(b + channel, shared_count - channel)
                    store(outputs + channel, maximum(sums, sums * args.slope))
                    channel += LANES


@task_kernel
def _multiply(arguments_address: int, scratch_address: int) -> None:
    factors, features, target, top, bottom, _, _, _, _, slope = _read_arguments(arguments_address)
    for image in range(target.image_count):
        for y in range(top, bottom):
            for x in range(target.width):
                a = get_pixel_pointer(factors, image, min(y, factors.height - 1), min(x, factors.width - 1))
                b, outputs = get_pixel_pointer(features, image, y, x), get_pixel_pointer(target, image, y, x)
                for channel in range(0, target.channel_count, LANES):
                    products = load(b + channel) * (splat(a[0]) if factors.channel_count == 1 else load(a + channel))
                    store(outputs + channel, maximum(products, products * slope))


@inline
def _apply_activation(x: Vector, kind: int) -> Vector:
    if kind == ActivationKind.RELU6:
        return minimum(maximum(x, 0), 6)
    if kind == ActivationKind.MISH:
        # tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2). In float32 it saturates at 1 well before x = 20.
        e = exponential(minimum(x, 20))
        n = e * (e + 2)
        return x * n / (n + 2)
    return (x if kind == ActivationKind.SWISH else splat(1)) / (1 + exponential(0 - x))


@task_kernel
def _activate(arguments_address: int, scratch_address: int) -> None:
    source, _, target, top, bottom, kind, _, _, _, _ = _read_arguments(arguments_address)
    tail = target.channel_count - target.channel_count % LANES
    for image in range(target.image_count):
        for y in range(top, bottom):
            for x in range(target.width):
                inputs, outputs = get_pixel_pointer(source, image, y, x), get_pixel_pointer(target, image, y, x)
                for channel in range(0, tail, LANES):
                    store(outputs + channel, _apply_activation(load(inputs + channel), kind))
                if tail < target.channel_count:  # The padded channels must stay zero.
                    activated = _apply_activation(load(inputs + tail), kind)
                    store_first(outputs + tail, activated, target.channel_count - tail)


@inline
def _load_row(row: Pointer, x_stride: int, channel_stride: int, outputs: Pointer, target: Grid, scale: float) -> None:
    if channel_stride == 1 and x_stride == target.pixel_stride == target.channel_count:
        for index in range(target.width * x_stride):
            outputs[index] = row[index] * scale
    elif x_stride == 1 and target.pixel_stride == target.channel_count == 3:
        # A constant stride lets the compiler vectorize the interleaving.
        for x in range(target.width):
            outputs[3 * x] = row[x] * scale
            outputs[3 * x + 1] = row[x + channel_stride] * scale
            outputs[3 * x + 2] = row[x + 2 * channel_stride] * scale
    else:
        for x in range(target.width):
            for channel in range(target.channel_count):
                outputs[x * target.pixel_stride + channel] = row[x * x_stride + channel * channel_stride] * scale


@task_kernel
def _load_image(arguments_address: int, scratch_address: int) -> None:
    image, _, target, top, bottom, channel_stride, is_int16, _, _, _ = _read_arguments(arguments_address)
    x_stride = image.pixel_stride
    for y in range(top, bottom):
        row = create_pointer(image.address + y * image.row_stride, np.uint8)
        if is_int16:
            outputs = create_pointer(target.address, np.int16) + compute_pixel_offset(target, 0, y, 0)
            _load_row(row, x_stride, channel_stride, outputs, target, np.uint8(1))  # type: ignore[arg-type]
        else:
            _load_row(row, x_stride, channel_stride, get_pixel_pointer(target, 0, y, 0), target, np.float32(1 / 255))  # type: ignore[arg-type]


@task_kernel
def _load_luma(arguments_address: int, scratch_address: int) -> None:
    image, _, target, top, bottom, channel_stride, _, _, _, _ = _read_arguments(arguments_address)
    for y in range(top, bottom):
        row = create_pointer(image.address + y * image.row_stride, np.uint8)
        outputs = get_pixel_pointer(target, 0, y, 0)
        for x in range(target.width):
            pixel = row + x * image.pixel_stride
            luma = LUMA[0] * pixel[0] + LUMA[1] * pixel[channel_stride] + LUMA[2] * pixel[2 * channel_stride]
            outputs[x * target.pixel_stride] = luma * (1 / 255)
