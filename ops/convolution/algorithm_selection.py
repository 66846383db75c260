"""Selects the algorithm for a convolution."""

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.convolution.base import PackedConvolution, Window
from feedframe.ops.convolution.depthwise import DepthwiseConvolution
from feedframe.ops.convolution.direct import DirectConvolution, Gate
from feedframe.ops.convolution.epilogue import Epilogue
from feedframe.ops.convolution.rgb import RgbConvolution
from feedframe.ops.convolution.winograd import WINDOW, WinogradConvolution

_MIN_WINOGRAD_CHANNELS = 8
# Below these counts, converting to int16 costs more time than it saves.
_MIN_INT16_CHANNELS = 16
_MIN_INT16_FILTERS = 32


def is_depthwise(kernels: NDArray[np.float32], group_count: int) -> bool:
    return group_count > 1 and kernels.shape[:2] == (group_count, 1)


def pack_convolution(
    kernels: NDArray[np.float32],
    window: Window,
    epilogue: Epilogue,
    group_count: int = 1,
    *,
    is_quantized: bool = False,
    reads_image: bool = False,
    allow_winograd: bool = True,
    gate: Gate | None = None,
) -> PackedConvolution:
    """Pack `kernels` for the fastest applicable algorithm.

    `is_quantized` allows int16 where it is faster. If `reads_image` is true, the result may require an unpadded or
    int16 input map. `gate` is a hint that only direct convolutions use.
    """
    filter_count, channel_count = kernels.shape[:2]
    if is_depthwise(kernels, group_count):
        return DepthwiseConvolution(kernels, window, epilogue)
    if reads_image and (channel_count, group_count, window.size, window.dilation[1]) == (3, 1, (3, 3), 1):
        return RgbConvolution(kernels, window, epilogue, is_quantized=is_quantized)
    is_quantized = is_quantized and channel_count >= _MIN_INT16_CHANNELS and filter_count >= _MIN_INT16_FILTERS
    if allow_winograd and (window, group_count) == (WINDOW, 1) and channel_count >= _MIN_WINOGRAD_CHANNELS:
        return WinogradConvolution(kernels, epilogue, is_quantized=is_quantized)
    return DirectConvolution(kernels, window, epilogue, group_count, is_quantized=is_quantized, gate=gate)
