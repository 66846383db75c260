"""Converts Pillow images to arrays: with their stored values, or to a requested mode and dtype."""

import sys
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

from feedframe.ops.errors import InputError
from feedframe.ops.validation import get_dtype_name, require_choice

Mode = Literal["RGB", "RGBA", "L", "LA"]
"""Pillow's mode names, with one letter per channel."""

_FULL_SCALE = {"uint8": 0xFF, "uint16": 0xFFFF, "float32": 1}
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def validate_format(mode: Mode, dtype: Any) -> str:
    """Check the `mode` and `dtype` arguments of `read_image`, and return the name of `dtype`."""
    require_choice("mode", mode, get_args(Mode))
    require_choice("dtype", name := get_dtype_name(dtype), _FULL_SCALE)
    return name


def is_high_depth(image: Image.Image) -> bool:
    """Whether `image` has one channel of 16-bit, 32-bit or float samples."""
    return image.mode.startswith(("I", "F"))


def get_stored_values(image: Image.Image) -> NDArray[Any]:
    """The samples or palette indices of `image` in native byte order. A 1-bit image gives 0 and 1."""
    values = np.asarray(image)
    if image.mode == "1":
        return np.minimum(values.view(np.uint8), 1)
    if image.mode == "I" and _get_tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,):
        return values.view(np.uint32).astype(np.int64)  # Pillow holds unsigned 32-bit samples as int32.
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def convert_image(image: Image.Image, mode: Mode = "RGB", dtype: str = "uint8") -> NDArray[Any]:
    """`image` as an HWC array of `mode` and `dtype`."""
    if is_high_depth(image):
        return convert_samples(get_stored_values(image), mode, dtype)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return _convert_dtype(np.atleast_3d(pixels), dtype)


def convert_samples(samples: NDArray[Any], mode: Mode, dtype: str) -> NDArray[Any]:
    """Convert gray, RGB or RGBA `samples` of more than 8 bits to an HWC array of `mode` and `dtype`."""
    samples = _convert_dtype(np.atleast_3d(samples), dtype)
    color, alpha = samples[..., :3], samples[..., 3:]
    if mode.startswith("RGB"):
        color = np.broadcast_to(color, (*color.shape[:2], 3))
    elif color.shape[2] == 3:
        luma = (color @ _LUMA_WEIGHTS)[..., None]
        color = (luma if dtype == "float32" else np.rint(luma)).astype(dtype)
    if not mode.endswith("A"):
        return np.ascontiguousarray(color)
    return np.dstack([color, alpha if alpha.size else np.full(color.shape[:2], _FULL_SCALE[dtype], dtype)])


def _convert_dtype(samples: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Map the full scale of `samples` to that of `dtype`. Integers wider than uint8 have the 16-bit scale."""
    if samples.dtype == dtype:
        return samples
    scale = _FULL_SCALE.get(samples.dtype.name, 0xFFFF)
    if dtype == "float32":
        return np.asarray(np.divide(samples, scale, dtype=np.float32))
    minimum, maximum = samples.min(), samples.max()
    if not 0 <= minimum <= maximum <= scale:
        raise InputError(
            f"values from {minimum:g} to {maximum:g} would saturate {dtype}, which represents 0 to {scale}. "
            "Read the file with read_image(dtype='float32'), or with read_mask for its unscaled values"
        )
    if scale == 0xFFFF:
        return (samples >> 8 if dtype == "uint8" else samples).astype(dtype)
    return np.asarray(np.rint(samples * (_FULL_SCALE[dtype] / scale)), dtype)


def get_ppm_maximum(image: Image.Image) -> int | None:
    """The maximum value in the header of an undecoded PGM or PPM file whose samples Pillow rescales."""
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.tile[0].codec_name.startswith("ppm"):
        arguments = image.tile[0].args
        return int(arguments[-1]) if isinstance(arguments, tuple) else None
    return None


def has_high_depth_color(image: ImageFile.ImageFile) -> bool:
    """Whether the undecoded `image` has several channels of which Pillow keeps only the high 8 bits."""
    if is_high_depth(image):
        return False
    if image.format == "PNG":
        return ";16" in str(image.tile[0].args)
    tiff_bits = _get_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE, (1,)) or (8,)
    return max(tiff_bits) > 8 or (get_ppm_maximum(image) or 0) > 0xFF


def decode_high_depth_color(image: ImageFile.ImageFile, duplicate: ImageFile.ImageFile) -> NDArray[np.uint16]:
    """Decode 16-bit RGB or RGBA from two undecoded instances of one file.

    Pillow keeps the high byte of each sample, so `duplicate` is decoded with the opposite byte order.
    """
    is_planar = _get_tiff_tag(image, TiffImagePlugin.PLANAR_CONFIGURATION, 1) == 2
    for index, tile in enumerate(duplicate.tile):
        raw_mode, *options = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if is_planar or str(raw_mode)[:-1] not in ("RGB;16", "RGBA;16", "RGBX;16"):
            raise InputError(
                "of files with several 16-bit channels, only interleaved RGB and RGBA in PNG or TIFF can be "
                "read at full depth; convert the file, or use read_image(dtype='uint8')"
            )
        swapped = str(raw_mode)[:-1] + _OPPOSITE_BYTE_ORDER[str(raw_mode)[-1]]
        duplicate.tile[index] = tile._replace(args=(swapped, *options))
    return np.asarray(np.asarray(image, np.uint16) << 8 | np.asarray(duplicate), np.uint16)


def _get_tiff_tag(image: Image.Image, tag: int, default: Any) -> Any:
    """The value of `tag`, `default` if a TIFF file lacks it, or None for any other image."""
    return image.tag_v2.get(tag, default) if isinstance(image, TiffImagePlugin.TiffImageFile) else None
