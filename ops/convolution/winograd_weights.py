"""Transforms a convolution's kernels into the Winograd domain, one panel at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel
from feedframe.ops.compiler.pointers import get_pointer, load, store
from feedframe.ops.compiler.simd import LANES, splat
from feedframe.ops.convolution.base import CACHED_WEIGHT_BYTES
from feedframe.ops.convolution.matmul import select_panel_width
from feedframe.ops.convolution.quantize import compute_weight_scales, pack_int16_pairs, select_weight_dtype
from feedframe.ops.convolution.winograd_transforms import POSITIONS, WEIGHT_TRANSFORM
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import allocate_aligned_zeros, round_up
from feedframe.ops.runtime.thread_pool import map_in_parallel

_TAP_COUNT = 9


def transform_weights(
    kernels: NDArray[np.float32], is_quantized: bool
) -> tuple[NDArray[Any], NDArray[np.float32], NDArray[np.float32]]:
    """Return the (panels, positions, depth, panel width) weights, the filter scales and the position scales.

    An int16 weight's scale is the product of the two, so that the kernel can fuse each into an existing multiplication.
    """
    filter_count, channel_count = kernels.shape[:2]
    taps = np.require(kernels, np.float32, ["C", "W"]).reshape(filter_count, channel_count, _TAP_COUNT)
    width, depth = select_panel_width(filter_count), round_up(channel_count, LANES) if is_quantized else channel_count
    shape = (ceil_divide(filter_count, width), POSITIONS, depth, width)
    panels = allocate_aligned_zeros(shape, select_weight_dtype(is_quantized, depth, width))
    filter_scales, position_scales = np.ones((len(panels), width), np.float32), np.ones(POSITIONS, np.float32)

    def pack_panel(panel: int) -> None:
        transformed = np.empty(shape[1:], np.float32) if is_quantized else panels[panel]
        panel_taps = taps[panel * width : (panel + 1) * width]
        _transform_panel(panel_taps, WEIGHT_TRANSFORM, np.zeros((_TAP_COUNT, width), np.float32), transformed)
        if is_quantized:
            steps = compute_weight_scales(transformed)[:, 0]
            if panel == 0:
                position_scales[:] = np.sort(steps / steps.max(axis=0))[:, width // 2]
            filter_scales[panel] = (steps / position_scales[:, None]).max(axis=0)
            pack_int16_pairs(transformed, np.outer(position_scales, filter_scales[panel]), panels[panel])

    pack_panel(0)
    map_in_parallel(pack_panel, range(1, len(panels)), should_parallelize=panels.nbytes > CACHED_WEIGHT_BYTES)
    return panels, filter_scales, position_scales


@kernel
def _transform_panel(
    taps: NDArray[np.float32], matrix: NDArray[np.float32], by_tap: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """Multiply `taps` by `matrix`. BLAS is avoided because its rounding depends on the thread count."""
    _, depth, width = out.shape
    for channel in range(depth):
        for column in range(len(taps)):
            for tap in range(_TAP_COUNT):
                by_tap[tap, column] = taps[column, channel, tap] if channel < taps.shape[1] else 0
        for position in range(POSITIONS):
            for lane in range(0, width, LANES):
                total = splat(0)
                for tap in range(_TAP_COUNT):
                    total += matrix[position, tap] * load(get_pointer(by_tap) + (tap * width + lane))
                store(get_pointer(out) + ((position * depth + channel) * width + lane), total)
