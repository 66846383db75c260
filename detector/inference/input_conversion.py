"""Converts the image types that the detector accepts to channels-last RGB."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.ops.codecs.image_decoder import apply_exif_orientation, read_image
from feedframe.ops.codecs.pixel_formats import convert_image
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.runtime.lazy_imports import is_tensor, torch

type ImageLike = StrPath | bytes | NDArray[Any] | torch.Tensor | Image.Image


def convert_to_rgb_array(image: ImageLike) -> NDArray[np.uint8]:
    """Return `image` as an (H, W, 3) uint8 array."""
    if isinstance(image, str | os.PathLike | bytes):
        return read_image(image)
    if isinstance(image, Image.Image):
        return convert_image(apply_exif_orientation(image))
    return view_channels_last(image, "an image", ("H", "W"))


def view_channels_last(pixels: Any, description: str, axes: tuple[str, ...]) -> NDArray[np.uint8]:
    """View RGB uint8 `pixels`, channels-first or channels-last, with the shape (*axes, 3)."""
    array = np.asarray(pixels.detach().cpu() if is_tensor(pixels) else pixels)
    return np.moveaxis(array, -3, -1) if _is_channels_first(array, description, axes) else array


def view_tensor_channels_last(pixels: Any, description: str, axes: tuple[str, ...]) -> torch.Tensor:
    """Like `view_channels_last`, but return a tensor on the device of `pixels`."""
    if is_tensor(pixels):
        return pixels.movedim(-3, -1) if _is_channels_first(pixels, description, axes) else pixels
    return torch.from_numpy(np.require(view_channels_last(pixels, description, axes), requirements=["C", "W"]))


def _is_channels_first(pixels: NDArray[Any] | torch.Tensor, description: str, axes: tuple[str, ...]) -> bool:
    shape = tuple(pixels.shape)
    is_uint8 = pixels.dtype == (torch.uint8 if is_tensor(pixels) else np.uint8)
    if is_uint8 and len(shape) == len(axes) + 1 and all(shape) and 3 in (shape[-1], shape[-3]):
        return shape[-1] != 3
    layouts = (", ".join(order) for order in ((*axes, "3"), (*axes[:-2], "3", *axes[-2:])))
    raise InputError(f"{description} must be RGB uint8 of shape ({') or ('.join(layouts)}), not {pixels.dtype} {shape}")
