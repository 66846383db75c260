"""Lazy imports.

Importing torch takes over a second and hundreds of megabytes, and CPU detection and evaluation do not need it.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name
        self._module: Any = None

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Tools such as doctest probe every global.
            raise AttributeError(attribute)
        self._module = self._module or importlib.import_module(self._name)
        return getattr(self._module, attribute)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._name,)


if TYPE_CHECKING:
    import torch as torch
    from torch import cuda as cuda
    from torch import distributed as distributed
else:
    torch, cuda, distributed = map(_LazyModule, ("torch", "torch.cuda", "torch.distributed"))

# An alias for dataclass fields: dataclasses resolve dotted names in annotations, which would import torch.
type TorchDevice = torch.device


def is_torch_imported() -> bool:
    """If False, no tensors, devices or process groups can exist."""
    return "torch" in sys.modules


def is_tensor_type(value_type: type) -> bool:
    return issubclass(value_type, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def get_gpu_memory_error_type() -> type[Exception]:
    """Return the out-of-memory exception type for an `except` clause, without importing torch."""
    return torch.OutOfMemoryError if is_torch_imported() else MemoryError


def create_lazy_exports(
    package: str, module_by_name: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for `package`, which import each name from `module_by_name` on first use."""

    def import_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{package}.{module_by_name[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return import_attribute, lambda: sorted({*vars(sys.modules[package]), *module_by_name})
