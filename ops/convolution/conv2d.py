"""Convolution of NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.ops.compiler.simd import LANES
from feedframe.ops.convolution.algorithm_selection import pack_convolution
from feedframe.ops.convolution.base import Window
from feedframe.ops.convolution.epilogue import Epilogue
from feedframe.ops.convolution.feature_map import NO_BORDER, FeatureMap
from feedframe.ops.convolution.parameterless_layers import create_copy_tasks
from feedframe.ops.convolution.task_scheduler import Schedule
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.memory import BufferPool, round_up
from feedframe.ops.runtime.thread_pool import get_default_thread_count, get_shared_thread_pool, is_worker_thread

Pair = int | tuple[int, int]
Floats = NDArray[np.float32]

_MAX_VALUE_COUNT = 1 << 36
_MIN_PARALLEL_PRODUCTS = 8_000_000
"""Fewer multiplications than this finish before another thread wakes up."""
_MIN_WINOGRAD_PIXELS = 2000
"""Transforming the weights for Winograd takes as long as convolving this many pixels."""
_MAX_CACHED_BYTES = 32 << 20
_MAX_CACHED_CALLS = 32
_MAX_POOLED_BYTES = 16 << 20

_result_pool = BufferPool(_MAX_POOLED_BYTES)
_call_cache: dict[tuple[Any, ...], "_PreparedCall"] = {}
"""An LRU cache, least recently used first. A call removes its entry while it runs, so threads never share one."""


def conv2d(
    images: ArrayLike,
    kernels: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> NDArray[np.float32]:
    """Cross-correlate a batch of images with kernels, in float32.

    The parameters have the same meaning as in `torch.nn.functional.conv2d`. Packed weights and buffers are cached for
    later calls with the same shapes and weights, up to 64 MB in total. A NaN or infinity may spread further than in
    torch: over a 4 x 4 tile of outputs, and to neighboring groups.

    Args:
        images: An NCHW array. A view of channels-last memory is the fastest.
        kernels: An array of shape (filters, channels / groups, height, width).
        bias: One value per filter, or None for no bias.
        stride: The step between outputs, as an integer or a (y, x) pair.
        padding: The number of zeros added on each side, as an integer or a (y, x) pair.
        dilation: The spacing between kernel elements, as an integer or a (y, x) pair.
        groups: The number of independent channel groups. It must divide the channel count and the filter count.

    Returns:
        A float32 NCHW view of channels-last memory.

    Raises:
        InputError: If the shapes are incompatible, a parameter is out of range, or the size limit is exceeded.

    Example:
        >>> conv2d([[[[1, 2, 3]]]], [[[[1, -1]]]]).tolist()
        [[[[-1.0, -1.0]]]]
    """
    images, kernels = np.asarray(images, np.float32), np.asarray(kernels, np.float32)
    if images.ndim != 4 or kernels.ndim != 4 or not (images.size and kernels.size):
        raise InputError(f"images and kernels must be non-empty and 4-D, got shapes {images.shape} and {kernels.shape}")
    channel_count, filter_count = images.shape[1], len(kernels)
    if not isinstance(groups, int) or groups < 1 or filter_count % groups or kernels.shape[1] * groups != channel_count:
        raise InputError(f"kernels of shape {kernels.shape} with groups={groups} do not match {channel_count} channels")
    biases = np.zeros(filter_count, np.float32) if bias is None else np.asarray(bias, np.float32)
    if biases.shape != (filter_count,):
        raise InputError(f"bias must have one value for each of {filter_count} filters, got shape {biases.shape}")
    pairs = _parse_pair("stride", stride, 1), _parse_pair("padding", padding, 0), _parse_pair("dilation", dilation, 1)

    key = images.shape, kernels.shape, pairs, is_worker_thread()
    weights = kernels.tobytes(), biases.tobytes()
    prepared = cached = _call_cache.pop(key, None)
    if prepared is None or prepared.weights != weights:
        window = Window((kernels.shape[2], kernels.shape[3]), *pairs)
        prepared = _PreparedCall(images.shape, kernels, biases, window, weights)
    result = prepared.run(np.ascontiguousarray(images.transpose(0, 2, 3, 1)))
    if prepared.nbytes <= _MAX_CACHED_BYTES:
        _call_cache[key] = prepared
        if prepared is not cached:
            _evict_oldest()
    return result.transpose(0, 3, 1, 2)


def _evict_oldest() -> None:
    _result_pool.release()
    total_bytes = 0
    for count, (key, prepared) in enumerate(reversed(_call_cache.copy().items()), 1):
        total_bytes += prepared.nbytes
        if total_bytes > _MAX_CACHED_BYTES or count > _MAX_CACHED_CALLS:
            _call_cache.pop(key, None)


class _PreparedCall:
    """The packed weights, the padded input buffer and the tasks for NCHW images of one shape."""

    def __init__(
        self, shape: tuple[int, ...], kernels: Floats, biases: Floats, window: Window, weights: object
    ) -> None:
        image_count, channel_count, height, width = shape
        pixel_count = image_count * _count_outputs(shape, len(kernels), window)
        group_count, allow_winograd = channel_count // kernels.shape[1], pixel_count > _MIN_WINOGRAD_PIXELS
        convolution = pack_convolution(
            kernels, window, Epilogue(biases), group_count, reads_image=True, allow_winograd=allow_winograd
        )
        is_serial = is_worker_thread() or pixel_count * kernels.size < _MIN_PARALLEL_PRODUCTS
        self._thread_count = 1 if is_serial else get_default_thread_count()
        self.weights, self.nbytes = weights, kernels.nbytes + convolution.weights.nbytes

        # The input and target buffers are placeholders for addresses and strides, and are never accessed.
        input_shape = image_count, height, width, channel_count
        unpadded = source = FeatureMap(np.empty(input_shape, np.float32), channel_count, NO_BORDER)
        stages = []
        if convolution.border != NO_BORDER or channel_count % LANES:
            source = FeatureMap.zeros(input_shape, convolution.border, is_unpadded=not convolution.needs_vectors)
            stages.append(create_copy_tasks(unpadded, source, range(channel_count), thread_count=self._thread_count))
            self.nbytes += source.storage.nbytes
        *leading_shape, self._filter_count = convolution.compute_output_shape(source)
        self._shape = (*leading_shape, round_up(self._filter_count, LANES))
        target = FeatureMap(np.empty(self._shape, np.float32), self._filter_count, NO_BORDER)
        self._allocate: Any = _result_pool.allocate if target.storage.nbytes <= _MAX_POOLED_BYTES else np.empty
        self.nbytes += unpadded.storage.nbytes + target.storage.nbytes
        self._schedule = Schedule([*stages, convolution.create_tasks(source, target, self._thread_count)])
        self._set_input, self._set_output = map(self._schedule.create_relocator, (unpadded.storage, target.storage))

    def run(self, pixels: Floats) -> Floats:
        """Convolve contiguous NHWC `pixels` and return an NHWC result."""
        result: Floats = self._allocate(self._shape, np.float32)
        self._set_input(pixels)
        self._set_output(result)
        self._schedule.run(get_shared_thread_pool(self._thread_count) if self._thread_count > 1 else None)
        return result[..., : self._filter_count]


def _count_outputs(shape: tuple[int, ...], filter_count: int, window: Window) -> int:
    """Return the pixel count of one output image, after checking that it is positive and within the limit."""
    image_count, channel_count, height, width = shape
    output_height, output_width = window.compute_output_length(height, 0), window.compute_output_length(width, 1)
    if min(output_height, output_width) < 1:
        raise InputError(f"kernel size {window.size} with dilation={window.dilation} exceeds {height} x {width} images")
    padded_area = (height + 2 * window.padding[0]) * (width + 2 * window.padding[1])
    if image_count * max(filter_count, channel_count) * padded_area > _MAX_VALUE_COUNT:
        raise InputError(f"including padding, this convolution exceeds the limit of {_MAX_VALUE_COUNT:,} values")
    return output_height * output_width


def _parse_pair(name: str, value: Any, minimum: int) -> tuple[int, int]:
    if type(value) is int and value >= minimum:
        return value, value
    pair = np.asarray(value)
    if pair.shape not in ((), (2,)) or pair.dtype.kind not in "iu" or pair.min() < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum} or a pair of them, got {value!r}")
    y, x = np.broadcast_to(pair, 2).tolist()
    return y, x
