"""Selects the backend that runs a network, and its device."""

from typing import TYPE_CHECKING

from feedframe.detector.backends.cpu_backend import CpuBackend
from feedframe.detector.network.graph import Network, Weights
from feedframe.detector.ranks import choose_device
from feedframe.ops.errors import InputError
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.devices import Device
from feedframe.ops.runtime.lazy_imports import is_torch_imported, torch
from feedframe.ops.validation import require_choice, require_integer

if TYPE_CHECKING:
    from feedframe.detector.backends.cuda_backend import GpuBackend
    from feedframe.detector.backends.torch_backend import TorchBackend

_CHOICES = {"backend": ("auto", "cpu", "torch"), "precision": ("auto", "fp32")}

type Backend = CpuBackend | TorchBackend | GpuBackend
"""`compute_heads` is thread-safe. `batch_size` is the number of images that a frame's worker should pass per call."""


def check_options(thread_count: int | None, **options: str) -> None:
    for name, value in options.items():
        require_choice(name, value, _CHOICES[name])
    if thread_count is not None:
        require_integer("threads", thread_count)


def resolve_backend_device(backend: str, device: Device) -> torch.device:
    """Resolve `device`. With backend="cpu", device="auto" means the CPU."""
    resolved = choose_device("cpu" if backend == "cpu" and device == "auto" else device)
    if resolved.type not in ("cpu", "cuda"):
        raise InputError(f"device must be the CPU or a CUDA GPU, not {device!r}")
    if backend == "cpu" and gpu.is_gpu(resolved):
        raise InputError(f"backend 'cpu' cannot run on the device {resolved}; set backend or device to 'auto'")
    return resolved


def resolve_backend_gpu(backend: str, device: Device) -> torch.device | None:
    """Return the GPU to run on, or None for the CPU. Avoids importing torch if the result is certainly the CPU."""
    is_cpu = device == "cpu" or (device == "auto" and (backend == "cpu" or not gpu.may_have_gpu()))
    if is_cpu and not is_torch_imported():
        return None
    return resolved if gpu.is_gpu(resolved := resolve_backend_device(backend, device)) else None


def build_backend(
    name: str, network: Network, weights: Weights, thread_count: int | None, precision: str, device: torch.device | None
) -> Backend:
    """`device` is a GPU, or None for the CPU."""
    if name == "cpu":
        return CpuBackend(network, weights, thread_count, precision)
    from feedframe.detector.backends.cuda_backend import GpuBackend
    from feedframe.detector.backends.torch_backend import TorchBackend

    return TorchBackend(network, weights) if device is None else GpuBackend(network, weights, precision, device)
