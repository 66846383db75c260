"""Steps that change the camera's viewpoint: perspective distortion and quarter turns."""

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.parameters import Scheduled, require_fill, require_number
from feedframe.dataframe.steps.images.transform_nodes import ParameterSampler
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes

_UNIT_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_MAX_DEPTH_RATIO = 32
"""The limit of the farthest corner's depth divided by the nearest's. It is infinite once three corners are in line."""


@row_step
def random_perspective[Frame: FrameBase](
    self: Frame,
    column: str,
    distortion_scale: float = 0.5,
    *,
    antialias: bool = True,
    fill: float | None = None,
    p: Scheduled[float] = 0.5,
    into: str | None = None,
) -> Frame:
    """Move each corner of an image inward by a random distance, sampled as in torchvision's `RandomPerspective`.

    Args:
        column: The image column.
        distortion_scale: The maximum distance along each axis, as a fraction of half the image's side. Above 0.6, the
            corners may fold the image over or nearly so, and such a row is left unchanged.
        antialias: Whether to low-pass filter where the image shrinks.
        fill: The padding value, on the 0..1 scale. The default is gray.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_perspective("image", 0.3)
    """
    sampler, fill = ParameterSampler(self, column, p, into), require_fill(fill)
    distortion_scale = require_number("distortion_scale", distortion_scale, 0, 1)
    resampling_filter = transforms.select_filter("bilinear", antialias)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, 8)
        sides = sizes[:, None, ::-1]
        distances = np.floor(uniform.reshape(-1, 4, 2) * (np.floor(distortion_scale * (sides // 2)) + 1))
        corners = _UNIT_CORNERS * (sides - 1) + (1 - 2 * _UNIT_CORNERS) * distances
        is_applied &= distances.any(axis=(1, 2)) & _are_convex(corners)
        matrices = np.tile(np.eye(3), (len(sizes), 1, 1))
        matrices[is_applied] = transforms.create_perspective_matrices(sides[is_applied, 0] - 1, corners[is_applied])
        # The crop changes no pixel. It clips the boxes, whose parts outside the image may be beyond the horizon.
        crop = transforms.create_crop(sizes, np.zeros_like(sizes), sizes)
        return [crop, transforms.create_warp(matrices, sizes, resampling_filter, fill)]

    return sampler.add_geometric_step("random_perspective", get_transforms)


@row_step
def random_rotate90[Frame: FrameBase](
    self: Frame, column: str, *, p: Scheduled[float] = 1.0, into: str | None = None
) -> Frame:
    """Rotate each image by 0, 90, 180 or 270 degrees, with equal probabilities. No pixel is resampled.

    An odd number of turns swaps the height and width. With `random_flip`, all eight orientations are equally likely.

    Args:
        column: The image column.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_crop("image", 512).random_rotate90("image").random_flip("image")
    """
    sampler = ParameterSampler(self, column, p, into)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, 1)
        return [transforms.create_quarter_turns(sizes, (4 * uniform[:, 0] * is_applied).astype(np.int64))]

    return sampler.add_geometric_step("random_rotate90", get_transforms)


def _are_convex(corners: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The triangle at each corner has an area proportional to the depth of the opposite corner."""
    edges = np.roll(corners, -1, axis=1) - corners
    next_edges = np.roll(edges, -1, axis=1)
    areas = edges[..., 0] * next_edges[..., 1] - edges[..., 1] * next_edges[..., 0]
    return np.asarray(areas.min(axis=1) * _MAX_DEPTH_RATIO > np.abs(areas).max(axis=1))
