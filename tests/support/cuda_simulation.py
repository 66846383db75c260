"""Runs a test on a real CUDA GPU, if there is one, and on a CPU simulation of CUDA's synchronization hazards.

In the simulation, an asynchronous copy happens only when something waits for it, pinned memory is overwritten with
`POISON_VALUE` when it is released, and a graph replays the recorded operations on the recorded memory.
"""

import gc
import threading
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from feedframe.ops.runtime import gpu

POISON_VALUE = 77
NEEDS_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and `-m cuda`"),
]
_ORIGINAL_EMPTY, _ORIGINAL_TO = torch.empty, torch.Tensor.to


def get_storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


class Stream:
    def __init__(self, device):
        self.device, self.awaited = device, []

    def wait_stream(self, other):
        self.awaited.append(other)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.tf32 = [], set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is torch.ops.aten.convolution.default:
            self.tf32.add(torch.backends.cudnn.conv.fp32_precision)
        result = operation(*arguments, **(keywords or {}))
        if not operation.is_view:
            self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operation, arguments, keywords, result in self.calls:
            for recorded, replayed in zip(
                tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True
            ):
                recorded.copy_(replayed)


class StreamOrderMode(TorchDispatchMode):
    """Completes the pending copies of a stream before an operation reads their targets."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        input_addresses = {
            get_storage_address(tensor) for tensor in tree_leaves(arguments) if isinstance(tensor, torch.Tensor)
        }
        if not operation.is_view and any(
            get_storage_address(target) in input_addresses for target, _ in self.cuda.thread.pending
        ):
            self.cuda.finish_copies()
        return operation(*arguments, **(keywords or {}))


class ThreadState(threading.local):
    def __init__(self, default):
        self.stream, self.pending = default, []


class SimulatedCuda:
    Stream, CUDAGraph = Stream, Graph

    def __init__(self):
        self.default = Stream(torch.device("cpu"))
        self.thread = ThreadState(self.default)
        self.pinned, self.copies, self.claims, self.graphs, self.waits = {}, [], set(), [], []

    def device(self, device):
        return nullcontext()

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=4 * 10**9)

    def default_stream(self, device):
        return self.default

    def current_stream(self, device):
        return self.thread.stream

    @contextmanager
    def stream(self, stream):
        previous_stream, self.thread.stream = self.thread.stream, stream
        try:
            with StreamOrderMode(self):
                yield
        finally:
            self.thread.stream = previous_stream

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        assert capture_error_mode == "thread_local" and stream is not self.default
        assert not gc.isenabled(), "garbage collection of an earlier graph would invalidate this capture"
        self.graphs.append(graph)
        with graph:
            yield
        for *_, result in graph.calls:  # A capture computes nothing.
            tree_leaves(result)[0].fill_(POISON_VALUE)

    def Event(self, blocking):
        return self

    def record(self, stream):
        assert stream is self.thread.stream

    def synchronize(self):
        self.waits.append(threading.current_thread())
        self.finish_copies()

    def finish_copies(self):
        pending, self.thread.pending = self.thread.pending, []
        for target, source in pending:
            target.copy_(source)

    def empty(self, *shape, pin_memory=False, **options):
        if not pin_memory:
            return _ORIGINAL_EMPTY(*shape, **options)
        block = np.empty(*shape, np.uint8)
        self.pinned[block.ctypes.data] = block
        view = np.frombuffer(block.data, np.uint8)
        weakref.finalize(view, block.fill, POISON_VALUE)
        return torch.from_numpy(view)

    def to(self, tensor, *arguments, non_blocking=False, **options):
        if not non_blocking:
            return _ORIGINAL_TO(tensor, *arguments, **options)
        block = self.pinned.get(get_storage_address(tensor))
        self.copies.append((tensor.dtype, tuple(tensor.shape), block is not None, self.thread.stream))
        if block is not None:  # The copy engine reads the memory without holding a reference to it.
            layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
            tensor = torch.from_numpy(block).view(tensor.dtype).as_strided(*layout)
        target = torch.full_like(tensor, POISON_VALUE)
        self.thread.pending.append((target, tensor))
        return target


@contextmanager
def simulate_gpu():
    """Treat the CPU as a GPU within the context."""
    cuda = SimulatedCuda()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "cuda", cuda)
        patch.setattr(gpu, "is_gpu", lambda device: device.type == "cpu")
        patch.setattr(gpu, "get_device_streams", cache(gpu.get_device_streams.__wrapped__))
        patch.setattr(torch, "empty", cuda.empty)
        patch.setattr(torch.Tensor, "to", lambda *arguments, **options: cuda.to(*arguments, **options))
        patch.setattr(
            torch.Tensor, "record_stream", lambda tensor, stream: cuda.claims.add((get_storage_address(tensor), stream))
        )
        yield cuda


parametrize_gpu = pytest.mark.parametrize(
    "device", [pytest.param("cpu", id="simulated"), pytest.param("cuda", marks=NEEDS_CUDA)]
)


def use_as_gpu(device):
    return simulate_gpu() if device == "cpu" else nullcontext()


def queue_slow_work(device):
    """Queue slow work, so that later GPU operations are still pending when the host continues."""
    if device == "cuda":
        torch.cuda._sleep(50_000_000)
