"""Converts the Pillow images that sources and functions return to the arrays that rows hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.ops.codecs.image_decoder import apply_exif_orientation
from feedframe.ops.codecs.pixel_formats import convert_image, get_stored_values, is_high_depth

IMAGE_COLUMN = "image"
"""The column whose 8-bit Pillow images are converted to RGB immediately."""


class IndexArray(np.ndarray):
    """The (H, W) values of a 1-bit, gray or palette image, which may be either a mask or an input image.

    Image steps convert `source_image` to RGB. Arrays derived from this one have no `source_image`.
    """

    source_image: Image.Image | None = None

    def copy(self, order: Any = "C") -> Any:
        """User code receives copies, which are plain arrays."""
        return np.array(self, order=order)

    def __reduce__(self) -> Any:
        if self.source_image is None:
            return np.asarray(self).__reduce__()
        return _create_index_array, (self.source_image,)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy() if self.source_image is None else _create_index_array(self.source_image)


def _create_index_array(image: Image.Image) -> IndexArray:
    indices = get_stored_values(image).view(IndexArray)
    indices.source_image = image
    return indices


def convert_pillow_image(image: Image.Image) -> NDArray[Any]:
    """Apply the EXIF orientation, and return the stored values of one channel or RGB for several."""
    oriented = apply_exif_orientation(image)
    if is_high_depth(oriented):
        return get_stored_values(oriented)
    return _create_index_array(oriented) if oriented.mode in ("1", "L", "P") else convert_image(oriented)


def convert_index_arrays_to_rgb[Values](values: Values) -> Values | list[Any]:
    """Convert each `IndexArray` in the `values` of a chunk to RGB pixels. Other values are unchanged."""
    if isinstance(values, list) and IndexArray in set(map(type, values)):
        images = (value.source_image if isinstance(value, IndexArray) else None for value in values)
        return [value if image is None else convert_image(image) for value, image in zip(values, images, strict=True)]
    return values
