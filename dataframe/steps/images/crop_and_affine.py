"""Steps that crop, flip or warp images."""

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.parameters import (
    Range,
    Scheduled,
    create_size_schedule,
    is_scheduled,
    require_fill,
    require_pair,
    require_range,
    require_spread,
    scale_to_range,
)
from feedframe.dataframe.steps.images.transform_nodes import ParameterSampler, add_geometric_transform
from feedframe.ops.codecs.image_decoder import MAX_PIXELS
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.transforms import GeometricTransform, Interpolation, Sizes
from feedframe.ops.validation import Size, require_integer

_ATTEMPT_COUNT = 10
WINDOW_RANDOM_VALUE_COUNT = 2 * _ATTEMPT_COUNT + 2


@row_step
def center_crop[Frame: FrameBase](
    self: Frame, column: str, size: Scheduled[Size], *, fill: float | None = None, into: str | None = None
) -> Frame:
    """Crop the center of each image. An image that is smaller than `size` is padded.

    Args:
        column: The image column.
        size: The output (height, width), one integer for a square, or a schedule of it by epoch.
        fill: The padding value, on the 0..1 scale. The default is gray.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.center_crop("image", 224)
    """
    get_sizes, fill = create_size_schedule(size), require_fill(fill)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        new_sizes = get_sizes(chunk)
        return [transforms.create_crop(sizes, _compute_center_offsets(sizes - new_sizes), new_sizes, fill)]

    plan = add_geometric_transform(self.plan, "center_crop", column, into, get_transforms, is_random=is_scheduled(size))
    return self.with_plan(plan)


@row_step
def random_crop[Frame: FrameBase](
    self: Frame,
    column: str,
    size: Scheduled[Size],
    *,
    padding: int = 0,
    fill: float | None = None,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Crop each image at a random position.

    An image that is smaller than `size` is placed at a random position in the output.

    Args:
        column: The image column.
        size: The output (height, width), one integer for a square, or a schedule of it by epoch.
        padding: The number of pixels by which the crop may extend beyond each edge.
        fill: The padding value, on the 0..1 scale. The default is gray.
        p: The probability of a random position, or a schedule of it by epoch. Otherwise the crop is centered.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_crop("image", 32, padding=4, fill=0)
    """
    sampler = ParameterSampler(self, column, p, into)
    get_sizes, fill = create_size_schedule(size), require_fill(fill)
    padding = require_integer("padding", padding, minimum=0, maximum=MAX_PIXELS)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, 2)
        new_sizes = get_sizes(chunk)
        margins = sizes + 2 * padding - new_sizes
        corners = np.minimum(margins, 0) + (uniform * (np.abs(margins) + 1)).astype(np.int64) - padding
        corners = np.where(is_applied[:, None], corners, _compute_center_offsets(sizes - new_sizes))
        return [transforms.create_crop(sizes, corners, new_sizes, fill)]

    return sampler.add_geometric_step("random_crop", get_transforms)


@row_step
def random_resized_crop[Frame: FrameBase](
    self: Frame,
    column: str,
    size: Scheduled[Size],
    *,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    interpolation: Interpolation = "bilinear",
    antialias: bool = True,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Crop a random window, sampled as in torchvision, and resize it to `size`.

    Args:
        column: The image column.
        size: The output (height, width), one integer for a square, or a schedule of it by epoch.
        scale: The range of the window's area, as a fraction of the image's area.
        ratio: The range of the window's width divided by its height.
        interpolation: "bilinear", "bicubic" (or "cubic"), "area", "nearest" or "nearest-exact".
        antialias: Whether to low-pass filter when downscaling.
        p: The probability of cropping, or a schedule of it by epoch. Otherwise the entire image is resized.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_resized_crop("image", 224)
    """
    sampler, get_sizes = ParameterSampler(self, column, p, into), create_size_schedule(size)
    scale, ratio = require_range("scale", scale), require_range("ratio", ratio, 1e-6)
    transforms.select_filter(interpolation, antialias)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, WINDOW_RANDOM_VALUE_COUNT)
        is_valid, corners, windows = sample_windows(sizes, scale, ratio, uniform)
        is_sampled = (is_valid & is_applied)[:, None]
        if not is_sampled.all():
            # Fall back to the largest centered window with an aspect ratio within `ratio`.
            max_sizes = np.rint(sizes[:, ::-1] * [1 / ratio[0], ratio[1]]).astype(np.int64)
            fallback = np.where(is_applied[:, None], np.clip(max_sizes, 1, sizes), sizes)
            corners = np.where(is_sampled, corners, (sizes - fallback) // 2)
            windows = np.where(is_sampled, windows, fallback)
        resize = transforms.create_resize(windows, get_sizes(chunk), interpolation, antialias=antialias)
        return [transforms.create_crop(sizes, corners, windows), resize]

    return sampler.add_geometric_step("random_resized_crop", get_transforms)


@row_step
def random_flip[Frame: FrameBase](
    self: Frame, column: str, p: Scheduled[float] = 0.5, *, vertical: bool = False, into: str | None = None
) -> Frame:
    """Flip each image with probability `p`. The `flip_pairs` of keypoints are swapped.

    Args:
        column: The image column.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        vertical: If true, flip top and bottom instead of left and right.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_flip("image")
    """
    sampler, axes = ParameterSampler(self, column, p, into), np.array([vertical, not vertical], bool)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        return [transforms.create_flip(sizes, sampler.sample_parameters(chunk, 0)[0][:, None] & axes)]

    return sampler.add_geometric_step("random_flip", get_transforms)


@row_step
def random_affine[Frame: FrameBase](
    self: Frame,
    column: str,
    *,
    degrees: float | Range = 0,
    translate: float | tuple[float, float] = 0,
    scale: Range = (1.0, 1.0),
    shear: float | Range = 0,
    size: Scheduled[Size] | None = None,
    antialias: bool = True,
    fill: float | None = None,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Scale, rotate and shear each image about its center, then translate it, by random amounts.

    Args:
        column: The image column.
        degrees: The maximum rotation in either direction, or its counterclockwise (low, high) range.
        translate: The maximum translation as a fraction of the output size: one number, or (y, x), which is the
            reverse of torchvision's order.
        scale: The range of the scale factor.
        shear: The maximum shear along each axis in degrees, or its (low, high) range.
        size: The output (height, width), one integer for a square, or a schedule of it by epoch. The default is the
            input size.
        antialias: Whether to low-pass filter when downscaling.
        fill: The padding value, on the 0..1 scale. The default is gray.
        p: The probability that the step applies to a row, or a schedule of it by epoch. Otherwise the image is only
            centered.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.mosaic("image", 416).random_affine("image", translate=0.1, scale=(0.5, 1.5), size=416)
    """
    sampler, fill = ParameterSampler(self, column, p, into), require_fill(fill)
    angle_range = require_spread("degrees", degrees, 0, -360, 360)
    shear_range = require_spread("shear", shear, 0, -44, 44)
    scale = require_range("scale", scale, 1e-3, 1e3)
    max_shifts = np.array(require_pair("translate", translate, 1))
    get_sizes = None if size is None else create_size_schedule(size)
    resampling_filter = Filter.ANTIALIASED_LINEAR if antialias else Filter.LINEAR

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, 6)
        new_sizes = sizes if get_sizes is None else get_sizes(chunk)
        slopes = np.tan(np.radians(scale_to_range(shear_range, uniform[:, 2:4])))
        rotations = transforms.create_rotation_matrices(scale_to_range(angle_range, uniform[:, 0]))
        linear = transforms.create_shear_matrices(*slopes.T) @ rotations
        scales = scale_to_range(scale, uniform[:, 1, None, None])
        linear = np.where(is_applied[:, None, None], linear * scales, np.eye(2))
        random_shifts = (2 * uniform[:, 4:] - 1) * max_shifts * new_sizes
        shifts = np.where(is_applied[:, None], random_shifts, (sizes - new_sizes) % 2 / 2)
        matrices = transforms.create_centered_matrices(linear, sizes, new_sizes, shifts[:, ::-1])
        return [transforms.create_warp(matrices, new_sizes, resampling_filter, fill)]

    return sampler.add_geometric_step("random_affine", get_transforms)


def sample_windows(
    sizes: Sizes, scale: Range, ratio: Range, uniform: NDArray[np.float64]
) -> tuple[NDArray[np.bool_], Sizes, Sizes]:
    """Return whether any attempt fits, and the corner and size of the first that does. `ratio` is width / height."""
    areas = sizes.prod(axis=1, keepdims=True) * scale_to_range(scale, uniform[:, :_ATTEMPT_COUNT])
    ratios = np.exp(scale_to_range(np.log(ratio).tolist(), uniform[:, _ATTEMPT_COUNT : 2 * _ATTEMPT_COUNT]))
    heights, widths = np.rint(np.sqrt(areas / ratios)), np.rint(np.sqrt(areas * ratios))
    is_inside = (heights >= 1) & (heights <= sizes[:, :1]) & (widths >= 1) & (widths <= sizes[:, 1:])
    first_valid = np.arange(len(sizes)), is_inside.argmax(axis=1)
    windows = np.stack([heights[first_valid], widths[first_valid]], axis=1).astype(np.int64)
    return is_inside[first_valid], (uniform[:, -2:] * (sizes - windows + 1)).astype(np.int64), windows


def _compute_center_offsets(margins: Sizes) -> Sizes:
    """Halve `margins`, with torchvision's rounding."""
    return np.where(margins >= 0, np.rint(margins / 2), np.ceil(margins / 2)).astype(np.int64)
