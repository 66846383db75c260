"""Runs any network with torch, on the CPU."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray

from feedframe.detector.network.graph import Network, Weights, fold_batch_norms
from feedframe.detector.network.torch_module import NetworkModule


def build_inference_module(network: Network, weights: Weights) -> NetworkModule:
    """Build a module in eval mode, with batch norm folded into channels-last kernels."""
    module = NetworkModule(network, fold_batch_norms(weights)).eval()
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return module


class TorchBackend:
    batch_size = 4
    """Small, since every waiting worker holds its batch in float32."""

    def __init__(self, network: Network, weights: Weights) -> None:
        self._module = build_inference_module(network, weights)
        # One forward pass already uses all of torch's threads, so concurrent passes would oversubscribe the cores.
        self._lock = threading.Lock()

    def compute_heads(self, images: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        """Return the raw heads, (N, channels, H, W), of an NHWC batch."""
        scaled = np.divide(images, np.float32(255), order="C")
        with self._lock, torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return [head.numpy() for head in self._module(torch.from_numpy(scaled).permute(0, 3, 1, 2))]
