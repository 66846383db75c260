"""Captures thread-local torch state (grad, inference and autocast modes, current GPU) and applies it elsewhere."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from feedframe.ops.runtime.lazy_imports import is_torch_imported, torch

_AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


class TorchModes(NamedTuple):
    is_grad_enabled: bool
    is_inference_enabled: bool
    autocast_dtypes: dict[str, str]
    """By device type, where autocast is enabled. Dtypes are names, so that unpickling imports no torch."""
    gpu_index: int | None = None
    """The GPU that "cuda" refers to, which is 0 on a new thread. None if CUDA is not initialized."""


def get_torch_modes() -> TorchModes | None:
    """Return the calling thread's modes, or None if torch has not been imported."""
    if not is_torch_imported():
        return None
    autocast_dtypes = {
        device_type: str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")
        for device_type in _AUTOCAST_DEVICE_TYPES
        if torch.is_autocast_enabled(device_type)
    }
    gpu_index = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
    return TorchModes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtypes, gpu_index)


@contextmanager
def apply_torch_modes(modes: TorchModes | None) -> Iterator[None]:
    """Run the block under `modes`. No-op if `modes` is None or this process has not imported torch."""
    with ExitStack() as stack:
        if modes and (current := get_torch_modes()) and current != modes:
            if modes.gpu_index is not None:
                stack.enter_context(torch.cuda.device(modes.gpu_index))
            # inference_mode also sets the grad mode, so it is entered first.
            stack.enter_context(torch.inference_mode(modes.is_inference_enabled))
            stack.enter_context(torch.set_grad_enabled(modes.is_grad_enabled))
            for device_type in current.autocast_dtypes | modes.autocast_dtypes:
                name = modes.autocast_dtypes.get(device_type)
                dtype: Any = name and getattr(torch, name)
                stack.enter_context(torch.autocast(device_type, dtype, enabled=name is not None))
        yield
