"""Detects changes to a module's weights by content: torch does not track writes through `.data`."""

from typing import TYPE_CHECKING

from feedframe.ops.runtime.lazy_imports import torch

if TYPE_CHECKING:
    from feedframe.detector.network.torch_module import NetworkModule


class WeightSnapshot:
    """A bitwise copy of a module's weights. Each tensor's copy is on that tensor's device."""

    def __init__(self, module: NetworkModule) -> None:
        self._module = module
        tensors = module.get_weight_tensors()
        self._layouts = list(map(_get_layout, tensors))
        self._copies = [
            bytearray(content.numpy()) if content.is_cpu else content.clone() for content in map(_view_bytes, tensors)
        ]

    def is_current(self) -> bool:
        """Return whether the module's weights are bitwise equal to the snapshot."""
        tensors = self._module.get_weight_tensors()
        # A bytearray compares with memcmp, which is faster than torch.equal and starts no threads.
        return list(map(_get_layout, tensors)) == self._layouts and all(
            copy == content.numpy().data if isinstance(copy, bytearray) else torch.equal(copy, content)
            for copy, content in zip(self._copies, map(_view_bytes, tensors), strict=True)
        )


def _get_layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _view_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View `tensor` as flat uint8 in memory order, so that channels-last needs no copy and NaN equals itself."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(axes).contiguous().view(-1).view(torch.uint8)
