"""Runs any network on a CUDA GPU by replaying captured graphs."""

import logging
import threading

import torch
from torch import Tensor

from feedframe.dataframe.execution.device_transfer import copy_to_device
from feedframe.detector.backends.half_precision import build_float16_module
from feedframe.detector.backends.precision_probe import FLOAT16_TOLERANCE, create_probe_images
from feedframe.detector.backends.torch_backend import build_inference_module
from feedframe.detector.network.graph import Network, Weights
from feedframe.detector.network.torch_module import NetworkModule
from feedframe.ops.runtime import gpu

# Shared by all detectors: a process can capture only one graph at a time, and has only one TF32 setting.
_ENQUEUE_LOCK = threading.Lock()


class GpuBackend:
    """Thread-safe. Threads enqueue their work under a lock and wait for it concurrently."""

    batch_size = 32
    """The batch size of the largest graph. The others are smaller powers of two, so there are at most six."""

    def __init__(self, network: Network, weights: Weights, precision: str, device: torch.device) -> None:
        self._network, self._device = network, device
        self._stream = gpu.get_device_streams(device).compute
        self._graphs = self._float32_graphs = _GraphCache(build_inference_module(network, weights), device)
        if precision == "auto":
            float16_graphs = _GraphCache(build_float16_module(network, weights), device)
            if self._measure_probe_error(float16_graphs) <= FLOAT16_TOLERANCE:
                self._graphs = float16_graphs

    def compute_heads(self, images: Tensor) -> list[Tensor]:
        """Return the raw heads, (N, channels, H, W) in float32 on the GPU, of an NHWC batch on any device."""
        images, graphs = copy_to_device(images, self._device), self._graphs
        self._stream.wait_stream(gpu.get_current_stream(self._device))
        with gpu.run_on_stream(self._stream), _ENQUEUE_LOCK, torch.inference_mode(False), torch.no_grad():
            heads = self._enqueue(graphs, images)
            # A sum is finite only if every term is, and float16 terms cannot overflow one in float32.
            total = torch.stack([head.sum() for head in heads]).sum().to("cpu", non_blocking=True)
        if graphs is self._float32_graphs or total.isfinite():
            return gpu.record_stream_usage(heads)
        logging.getLogger("feedframe").info("An image overflows float16, so the network runs in float32 from now on")
        self._graphs = self._float32_graphs
        return self.compute_heads(images)

    def _enqueue(self, graphs: _GraphCache, images: Tensor) -> list[Tensor]:
        shapes = [(len(images), *head.shape[1:], head.shape.channels) for head in self._network.heads]
        heads = [images.new_empty(shape, dtype=torch.float32).permute(0, 3, 1, 2) for shape in shapes]
        for start in range(0, len(images), self.batch_size):
            rows = slice(start, start + self.batch_size)
            for head, output in zip(heads, graphs.replay(images[rows]), strict=True):
                head[rows] = output
        return heads

    def _measure_probe_error(self, float16_graphs: _GraphCache) -> float:
        """Return the largest difference from float32 on the probe images: infinite or NaN if float16 overflows."""
        images = torch.from_numpy(create_probe_images(self._network)).to(self._device)
        with _ENQUEUE_LOCK, torch.no_grad():
            pairs = zip(float16_graphs.forward(images), self._float32_graphs.forward(images), strict=True)
            return float(torch.stack([(actual - expected).abs().max() for actual, expected in pairs]).max())


class _GraphCache:
    def __init__(self, module: NetworkModule, device: torch.device) -> None:
        self._module, self._device = module.to(device), device
        self._dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
        self._entries: dict[int, tuple[Tensor, torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def replay(self, images: Tensor) -> list[Tensor]:
        """Return the heads, in memory that the next replay overwrites."""
        image_count = len(images)
        graph_size = 1 << (image_count - 1).bit_length()
        if graph_size not in self._entries:
            zeros = images.new_zeros((graph_size, *images.shape[1:]))
            self._entries[graph_size] = zeros, *gpu.capture_graph(lambda: self.forward(zeros), self._device)
        inputs, graph, outputs = self._entries[graph_size]
        inputs[:image_count] = images
        graph.replay()
        return [output[:image_count] for output in outputs]

    def forward(self, images: Tensor) -> list[Tensor]:
        with gpu.disable_tf32(), torch.autocast(self._device.type, enabled=False):
            heads: list[Tensor] = self._module((images.permute(0, 3, 1, 2) / 255).to(self._dtype))
        return heads
