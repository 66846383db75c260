"""Pads recipes with a color, since a recipe's own fill is one value for all channels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import GeometricTransform, create_resize
from feedframe.ops.image.recipe import Recipe

_PLACEHOLDER_FILL = -1.0
"""Marks the rows that a transform padded. It differs from every valid fill, so earlier padding is rendered first."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ColorPaddedTransform(GeometricTransform):
    fill_color: NDArray[np.float64]
    """The padding value of each channel on the 0..1 scale. It replaces `fill`."""

    def apply_to_images(self, images: Recipe) -> Recipe:
        """Transform `images`, and insert a bottom layer of `fill_color` in the rows that need padding."""
        if len(self.fill_color) != images.channels:
            raise InputError(f"fill has {len(self.fill_color)} values, but the images have {images.channels} channels")
        images = images.apply_transform(replace(self, fill=_PLACEHOLDER_FILL))
        rows = np.flatnonzero(images.fills == _PLACEHOLDER_FILL)
        if not len(rows):
            return images
        padded = images.take(rows)
        color = np.rint(255 * self.fill_color) if images.dtype == np.uint8 else self.fill_color
        background = Recipe.from_stack(color.astype(images.dtype).reshape(1, 1, 1, -1), np.zeros(len(rows), np.int64))
        background = background.apply_transform(create_resize(background.sizes, padded.sizes, "nearest-exact"))
        unbounded_planes = np.full_like(padded.planes[:, :1], (0, 0, 1))
        layered = replace(
            padded,
            sources=np.hstack([background.sources, padded.sources]),
            layers=np.concatenate([background.layers, padded.layers], axis=1, dtype=padded.layers.dtype),
            planes=np.hstack([unbounded_planes, padded.planes]),
            fills=background.fills,
        )
        return images.with_rows(rows, layered)
