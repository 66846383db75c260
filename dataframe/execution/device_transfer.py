"""Copies a batch's values to a device."""

from collections.abc import Callable
from typing import Any

from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import is_tensor, torch


def copy_to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, ready for use on the calling thread's stream."""
    if gpu.is_gpu(device):
        with gpu.run_on_stream(gpu.get_device_streams(device).copy):
            uploaded = _map_tensors(value, lambda item: item.to(device, non_blocking=True) if item.is_cpu else item)
        value = gpu.record_stream_usage(uploaded)
    # A tensor that is already on a GPU may have pending writes, so it is not copied on the copy stream.
    return _map_tensors(value, lambda tensor: tensor.to(device), coalesce=False)


def _map_tensors(value: Any, transfer: Callable[[torch.Tensor], torch.Tensor], coalesce: bool = True) -> Any:
    if is_tensor(value):
        return transfer(value)
    if isinstance(value, dict):
        return {key: _map_tensors(item, transfer, coalesce) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if coalesce and type(value) is list and _can_concatenate(value):  # One transfer for the list.
        return list(torch.split(transfer(torch.cat(value)), [len(item) for item in value]))
    parts = [_map_tensors(item, transfer, coalesce) for item in value]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


def _can_concatenate(values: list[Any]) -> bool:
    if not all(is_tensor(item) and item.is_cpu and item.ndim in (1, 2) for item in values):
        return False
    return len({(item.dtype, item.shape[1:]) for item in values}) == 1
