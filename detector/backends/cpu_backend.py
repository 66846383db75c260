"""The optimized CPU backend: runs a network's `CpuProgram` on the shared thread pool."""

import copy
import threading

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.backends.cpu_program import CpuProgram
from feedframe.detector.backends.cpu_workspace import Workspace
from feedframe.detector.backends.precision_probe import INT16_TOLERANCE, create_probe_images, shrink_network
from feedframe.detector.network.graph import Network, Weights
from feedframe.detector.network.head_decoding import compute_log_odds
from feedframe.ops.compiler.simd import HAS_INT16_MULTIPLY_ADD, LANES
from feedframe.ops.convolution.base import split_evenly
from feedframe.ops.log import logger
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import BufferPool, round_up
from feedframe.ops.runtime.thread_pool import get_default_thread_count, get_shared_thread_pool, is_worker_thread


class CpuBackend:
    """Thread-safe. An image's heads are bitwise identical for any batch and any thread count."""

    batch_size = 8
    """The number of images that share one pass over the weights of the deferred steps."""

    def __init__(self, network: Network, weights: Weights, thread_count: int | None, precision: str) -> None:
        is_quantized = precision == "auto" and HAS_INT16_MULTIPLY_ADD
        self._program = CpuProgram(network, weights, is_quantized)
        self._unverified_weights = weights if is_quantized else None
        self._verification_lock = threading.Lock()
        self._thread_count = thread_count or get_default_thread_count()
        self._thread_pool = get_shared_thread_pool(self._thread_count)
        self._buffers = BufferPool()
        self._idle_workspaces: list[Workspace] = []

    def compute_heads(self, images: NDArray[np.uint8], threshold: float = 0) -> list[NDArray[np.float32]]:
        """Return the raw heads of uint8 NHWC `images`, as (N, channels, H, W) views of channels-last memory.

        In a cell where no objectness reaches `threshold`, the other channels are undefined.
        """
        if self._unverified_weights is not None:
            self._verify_precision()
        floor = compute_log_odds(threshold)
        image_count = len(images)
        heads = _allocate_heads(self._program, image_count, self._buffers)
        self._thread_pool = get_shared_thread_pool(self._thread_count)  # A forked child needs a new pool.
        # On a frame's worker thread, the other workers are processing other rows.
        thread_count = 1 if is_worker_thread() else self._thread_count

        def run_group(group: tuple[int, int], is_parallel: bool = False) -> None:
            start, end = group
            if start == end:
                return
            try:
                workspace = self._idle_workspaces.pop()
            except IndexError:
                workspace = Workspace(self._program, self.batch_size)
            outputs = [head[start:end] for head in heads]
            workspace.run(images[start:end], outputs, floor, self._thread_pool if is_parallel else None)
            self._idle_workspaces.append(workspace)

        # Splitting by image needs no synchronization, but is unbalanced for small, indivisible batches.
        if thread_count > 1 and (image_count % thread_count == 0 or image_count > 4 * thread_count):
            round_count = ceil_divide(image_count, thread_count * self.batch_size)
            self._thread_pool.map(run_group, split_evenly(image_count, round_count * thread_count))
        else:
            for group in split_evenly(image_count, ceil_divide(image_count, self.batch_size)):
                run_group(group, is_parallel=thread_count > 1)
        return _view_heads(self._program, heads)

    def _verify_precision(self) -> None:
        """Switch to float32 if int16 fails the probe. Deferred to first use, since it compiles kernels."""
        with self._verification_lock:
            if (weights := self._unverified_weights) is None:
                return
            if not (error := _measure_probe_error(self._program, weights)) <= INT16_TOLERANCE:  # Or NaN.
                message = "int16 changes this network's heads by %.2g (limit %g), so it runs in float32"
                logger.info(message, error, INT16_TOLERANCE)
                self._program = CpuProgram(self._program.network, weights, is_quantized=False)
            self._unverified_weights = None


def _allocate_heads(program: CpuProgram, image_count: int, buffers: BufferPool) -> list[NDArray[np.float32]]:
    """Allocate NHWC heads, with the channels padded to a multiple of the vector width."""
    return [
        buffers.allocate((image_count, height, width, round_up(channels, LANES)), np.float32)
        for channels, height, width in map(program.network.get_output_shape, program.heads)
    ]


def _view_heads(program: CpuProgram, padded_heads: list[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
    """Return NCHW views without the padded channels."""
    pairs = zip(padded_heads, program.network.heads, strict=True)
    return [padded[..., : head.shape.channels].transpose(0, 3, 1, 2) for padded, head in pairs]


def _measure_probe_error(program: CpuProgram, weights: Weights) -> float:
    """The largest difference between the heads of `program` and those in float32, on the probe images."""
    network = shrink_network(program.network)
    images = create_probe_images(network)

    def compute_heads(probed_program: CpuProgram) -> NDArray[np.float32]:
        heads = _allocate_heads(probed_program, len(images), BufferPool())
        Workspace(probed_program, len(images)).run(images, heads, -np.inf, None)
        return np.concatenate(_view_heads(probed_program, heads), axis=None)

    # Steps take their sizes from the maps that they are bound to, so the packed weights are reused.
    shrunk_program = copy.copy(program)
    shrunk_program.network = network
    expected = compute_heads(CpuProgram(network, weights, is_quantized=False, allow_winograd=False))
    with np.errstate(invalid="ignore"):
        return float(np.abs(compute_heads(shrunk_program) - expected).max())
