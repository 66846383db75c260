"""CUDA pinned memory, streams and graphs.

A call that queues work on a side stream synchronizes before it returns. No host buffer is therefore released during a
copy, and other streams need no events. The blocked thread is a worker, not the consumer.
"""

from __future__ import annotations

import ctypes
import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.runtime.lazy_imports import cuda, is_tensor, is_torch_imported, torch

_WARM_UP_RUN_COUNT = 2


class Streams(NamedTuple):
    copy: cuda.Stream
    compute: cuda.Stream
    capture: cuda.Stream
    render: cuda.Stream


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def may_have_gpu() -> bool:
    """Return False only if no NVIDIA or AMD driver is installed. This check does not import torch."""
    if is_torch_imported() or sys.platform == "win32" or Path("/dev/kfd").exists() or Path("/dev/dxg").exists():
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def get_memory_bytes(device: torch.device) -> int:
    return int(cuda.get_device_properties(device).total_memory)


@cache
def get_device_streams(device: torch.device) -> Streams:
    """The streams are cached, because torch's allocator keeps a separate free list per stream."""
    return Streams(*(cuda.Stream(device) for _ in Streams._fields))  # type: ignore[no-untyped-call]


def allocate_pinned(shape: tuple[int, ...], dtype: np.dtype[Any], device: torch.device) -> NDArray[Any]:
    """Allocate from torch's pinned memory pool. The block returns to the pool when it is unreferenced."""
    with cuda.device(device):  # A new thread defaults to GPU 0 and would create a context there.
        byte_count = math.prod(shape) * dtype.itemsize
        block = torch.empty(byte_count, dtype=torch.uint8, device="cpu", pin_memory=True)
    return block.numpy().view(dtype).reshape(shape)


def allocate_on_stream(shape: tuple[int, ...], dtype: torch.dtype, stream: cuda.Stream) -> torch.Tensor:
    """Allocate from the pool of `stream`. A block from another pool could still be in use by that stream's work."""
    with cuda.device(stream.device), cuda.stream(stream):
        return torch.empty(shape, dtype=dtype, device=stream.device)


@contextmanager
def run_on_stream(stream: cuda.Stream) -> Iterator[None]:
    """Queue the block's work on `stream`, then wait for it without the GIL, even if the block raises."""
    with cuda.device(stream.device), cuda.stream(stream):
        try:
            yield
        finally:
            event = cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record(stream)
            event.synchronize()


def get_current_stream(device: torch.device) -> cuda.Stream:
    return cuda.current_stream(device)


def record_stream_usage[Value](value: Value) -> Value:
    """Prevent reuse of the memory of GPU tensors in `value` until the current stream has finished with them."""
    if is_tensor(value):
        if is_gpu(value.device) and value.layout == torch.strided:
            value.record_stream(cuda.current_stream(value.device))
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            record_stream_usage(item)
    return value


def synchronize_consumer_stream[Value](value: Value, devices: Iterable[torch.device]) -> Value:
    """Make the current stream wait for the default stream, which runs the steps after a copy.

    Call this on the consumer thread, because the current stream is thread-local.
    """
    for device in devices:
        current_stream, default_stream = cuda.current_stream(device), cuda.default_stream(device)
        if current_stream != default_stream:
            current_stream.wait_stream(default_stream)
    return record_stream_usage(value)


def capture_graph[Value](function: Callable[[], Value], device: torch.device) -> tuple[cuda.CUDAGraph, Value]:
    """Capture `function`. Return the graph and the outputs that each replay overwrites. Not thread-safe."""
    stream, graph = get_device_streams(device).capture, cuda.CUDAGraph()
    stream.wait_stream(cuda.current_stream(device))
    with run_on_stream(stream):  # cuDNN initializes on first use, which is not allowed during capture.
        for _ in range(_WARM_UP_RUN_COUNT):
            function()
    # The default capture mode would make allocations and synchronization fail on other threads.
    with _disable_gc(), cuda.device(device), cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = function()
    return graph, outputs


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Collecting an unreferenced graph would invalidate a capture in progress on the same thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32 convolutions process-wide. A graph captured in the block keeps its float32 kernels."""
    settings: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = previous
