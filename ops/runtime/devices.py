"""Resolves a `device` argument to an available torch device."""

from contextlib import suppress

from feedframe.ops.errors import InputError
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import torch

type Device = torch.device | str | int


def resolve_device(device: Device) -> torch.device:
    """Return `device` with an explicit index, because the current device is thread-local."""
    if str(device) == "cpu":
        return torch.device("cpu")
    resolved = _require_available(device)
    if gpu.is_gpu(resolved):
        _require_usable(resolved)
    return resolved


def _require_available(device: Device) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if accelerator:
        available += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    with suppress(RuntimeError, AssertionError, TypeError, ImportError):
        specifier = int(device) if isinstance(device, str) and device.isdigit() else device
        resolved = torch.empty(0, device=specifier).device
        if resolved.type == "meta" or str(resolved) in available:
            return resolved
    raise InputError(f"device must be one of those present ({', '.join(available)}), not {device!r}")


def _require_usable(device: torch.device) -> None:
    """Raise InputError if `device` is out of memory or too old for torch's kernels. Torch still lists it."""
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"torch cannot run on {device} ({cause}); pass another device, such as 'cpu'") from error
