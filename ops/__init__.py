"""Image and convolution kernels that operate on NumPy arrays."""

from typing import TYPE_CHECKING

from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import create_lazy_exports

if TYPE_CHECKING:
    from feedframe.ops.codecs.image_decoder import read_image
    from feedframe.ops.convolution.conv2d import conv2d
    from feedframe.ops.image.interpolation import interpolate
    from feedframe.ops.io.object_requests import StorageError

__all__ = ["InputError", "StorageError", "conv2d", "interpolate", "read_image"]

# Exported lazily, so that importing a small submodule does not import Numba.
__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "StorageError": "io.object_requests",
        "conv2d": "convolution.conv2d",
        "interpolate": "image.interpolation",
        "read_image": "codecs.image_decoder",
    },
)
