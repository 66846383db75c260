"""Steps that simulate sensor noise and lossy compression."""

from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.parameters import (
    Range,
    Scheduled,
    require_integer_or_range,
    require_number_or_range,
    scale_to_integer_range,
    scale_to_range,
)
from feedframe.dataframe.steps.images.transform_nodes import ParameterSampler
from feedframe.ops.errors import InputError
from feedframe.ops.image import color_steps
from feedframe.ops.image.recipe import Recipe

_MAX_JPEG_SIDE = 65_500


@row_step
def random_noise[Frame: FrameBase](
    self: Frame, column: str, sigma: float | Range = 0.1, *, p: Scheduled[float] = 0.5, into: str | None = None
) -> Frame:
    """Add independent Gaussian noise to each value and clamp it to 0..1, with probability `p`.

    Args:
        column: The image column.
        sigma: The standard deviation on the 0..1 scale, or its (low, high) range.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.random_noise("image", sigma=(0.01, 0.05))
    """
    sampler = ParameterSampler(self, column, p, into)
    bounds = require_number_or_range("sigma, which is on the 0..1 scale,", sigma, 0, 1)

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, uniform = sampler.sample_parameters(chunk, 1 + color_steps.NOISE_SEED_COUNT)
        steps = color_steps.create_noise_step(uniform[:, 1:], scale_to_range(bounds, uniform[:, 0]), clamps=True)
        return images.append_color_steps(color_steps.disable_unselected(is_applied, steps))

    return sampler.add_color_step("random_noise", apply_step)


@row_step
def random_jpeg[Frame: FrameBase](
    self: Frame,
    column: str,
    quality: int | tuple[int, int] = (50, 95),
    *,
    p: Scheduled[float] = 0.5,
    into: str | None = None,
) -> Frame:
    """Compress uint8 images as JPEG, with 4:2:0 chroma subsampling, and decode them again, with probability `p`.

    Args:
        column: The image column.
        quality: The JPEG quality, from 1 to 100, or its inclusive (low, high) range.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.
            During iteration, if the images are not RGB or grayscale uint8, or have a side over 65,500 pixels.

    Example:
        >>> frame.random_jpeg("image", quality=(30, 90))
    """
    sampler, bounds = ParameterSampler(self, column, p, into), require_integer_or_range("quality", quality, 1, 100)

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        if images.dtype != np.uint8 or images.channels not in (1, 3):
            raise InputError(
                f"random_jpeg needs RGB or grayscale uint8, not {images.channels} channels of {images.dtype}"
            )
        if (side := images.sizes.max(initial=0)) > _MAX_JPEG_SIDE:
            raise InputError(f"random_jpeg supports sides of up to {_MAX_JPEG_SIDE:,} pixels, not {side:,}")
        is_applied, uniform = sampler.sample_parameters(chunk, 1)
        rows = np.flatnonzero(is_applied)
        if not len(rows):
            return images
        qualities = scale_to_integer_range(bounds, uniform[rows, 0]).astype(int).tolist()
        results = list(map(_recompress_image, images.take(rows).to_pixels(), qualities, strict=True))
        return images.with_rows(rows, Recipe.from_arrays(results))

    return sampler.add_color_step("random_jpeg", apply_step)


def _recompress_image(image: NDArray[Any], quality: int) -> NDArray[Any]:
    """Unlike Pillow, simplejpeg releases the GIL while it encodes."""
    colorspace, subsampling = ("RGB", "420") if image.shape[2] == 3 else ("GRAY", "Gray")
    encoded = simplejpeg.encode_jpeg(image, quality, colorspace, subsampling, fastdct=False)
    return np.asarray(simplejpeg.decode_jpeg(encoded, colorspace, fastdct=False, fastupsample=False))
