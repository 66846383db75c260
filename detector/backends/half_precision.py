"""Converts a network to float16 with a small error in its heads."""

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.backends.torch_backend import build_inference_module
from feedframe.detector.network.graph import Network, Weights
from feedframe.detector.network.torch_module import NetworkModule


def build_float16_module(network: Network, weights: Weights) -> NetworkModule:
    """Build the module in float16. Bfloat16 would not overflow, but its rounding error is eight times larger."""
    module = build_inference_module(network, weights)
    for parameter in module.parameters():
        if parameter.ndim == 4:
            kernels = parameter.detach().numpy()
            kernels[...] = _round_preserving_sums(kernels)
    return module.half()


def _round_preserving_sums(kernels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round to float16, preserving each kernel window's sum by adding the total error to its smallest tap.

    Neighboring pixels are correlated, so the sum affects the output most.
    """
    taps = kernels.reshape(*kernels.shape[:2], -1)
    with np.errstate(all="ignore"):  # The precision probe detects overflows.
        rounded = taps.astype(np.float16).astype(np.float32)
        is_smallest = np.arange(taps.shape[-1]) == np.abs(taps).argmin(-1, keepdims=True)
        rounded += is_smallest * (taps - rounded).sum(-1, keepdims=True)
    return rounded.reshape(kernels.shape)
