"""Steps that change pixel values but not geometry."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.crop_and_affine import WINDOW_RANDOM_VALUE_COUNT, sample_windows
from feedframe.dataframe.steps.images.parameters import (
    PerChannel,
    Range,
    Scheduled,
    broadcast_to_channels,
    require_per_channel,
    require_range,
    require_spread,
    scale_to_range,
)
from feedframe.dataframe.steps.images.transform_nodes import ParameterSampler
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.image import color_steps
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.validation import is_sequence, require_choice


@row_step
def color_jitter[Frame: FrameBase](
    self: Frame,
    column: str,
    brightness: float | Range = 0,
    contrast: float | Range = 0,
    saturation: float | Range = 0,
    hue: float | Range = 0,
    *,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Adjust brightness, contrast, saturation and hue in random order, like torchvision's `ColorJitter`.

    Args:
        column: The image column.
        brightness: The maximum deviation of the brightness factor from 1, or its (low, high) range.
        contrast: The maximum deviation of the contrast factor from 1, or its (low, high) range.
        saturation: The maximum deviation of the saturation factor from 1, or its (low, high) range.
        hue: The maximum hue shift, as a fraction of a full rotation, or its (low, high) range.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.color_jitter("image", brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
    """
    sampler = ParameterSampler(self, column, p, into)
    adjustments: list[tuple[Any, Range, float]] = [
        (color_steps.create_brightness_step, require_spread("brightness", brightness, 1), 1),
        (color_steps.create_contrast_step, require_spread("contrast", contrast, 1), 1),
        (color_steps.create_saturation_step, require_spread("saturation", saturation, 1), 1),
        (color_steps.create_hsv_step, require_spread("hue", hue, 0, -0.5, 0.5), 0),
    ]
    active_indices = [index for index, (_, bounds, neutral) in enumerate(adjustments) if bounds != (neutral, neutral)]

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        if not active_indices:
            return images
        is_applied, uniform = sampler.sample_parameters(chunk, 8)
        active = ((*adjustments[index][:2], uniform[:, index]) for index in active_indices)
        steps = [create_step(scale_to_range(bounds, values)) for create_step, bounds, values in active]
        order = uniform[:, 4 : 4 + len(active_indices)].argsort(axis=1)
        return _append_steps(images, is_applied, color_steps.reorder_steps(steps, order))

    return sampler.add_color_step("color_jitter", apply_step)


@row_step
def random_hsv[Frame: FrameBase](
    self: Frame,
    column: str,
    hue: float | Range = 0.015,
    saturation: float | Range = 0.7,
    value: float | Range = 0.4,
    *,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Shift the hue, and scale the saturation and value, by random amounts.

    Args:
        column: The image column.
        hue: The maximum hue shift, as a fraction of a full rotation, or its (low, high) range.
        saturation: The maximum deviation of the saturation factor from 1, or its (low, high) range.
        value: The maximum deviation of the value factor from 1, or its (low, high) range.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.random_hsv("image", hue=0.015, saturation=0.7, value=0.4)
    """
    sampler = ParameterSampler(self, column, p, into)
    gain_ranges = require_spread("saturation", saturation, 1), require_spread("value", value, 1)
    bounds = require_spread("hue", hue, 0, -0.5, 0.5), *gain_ranges

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, uniform = sampler.sample_parameters(chunk, 3)
        steps = color_steps.create_hsv_step(*map(scale_to_range, bounds, uniform.T, strict=True))
        return _append_steps(images, is_applied, steps)

    return sampler.add_color_step("random_hsv", apply_step)


@row_step
def random_grayscale[Frame: FrameBase](
    self: Frame, column: str, p: Scheduled[float] = 0.1, *, into: str | None = None
) -> Frame:
    """Set all three channels to the luma, with probability `p`.

    Args:
        column: The image column.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.random_grayscale("image", p=0.2)
    """
    sampler = ParameterSampler(self, column, p, into)

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, _ = sampler.sample_parameters(chunk, 0)
        return _append_steps(images, is_applied, color_steps.create_saturation_step(np.zeros(len(chunk))))

    return sampler.add_color_step("random_grayscale", apply_step)


@row_step
def random_blur[Frame: FrameBase](
    self: Frame, column: str, sigma: float | Range = (0.1, 2.0), *, p: Scheduled[float] = 0.5, into: str | None = None
) -> Frame:
    """Apply a Gaussian blur, with probability `p`.

    The kernel radius is three standard deviations, and the borders are reflected.

    Args:
        column: The image column.
        sigma: The standard deviation in pixels, or its (low, high) range.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_blur("image", sigma=(0.1, 2.0), p=0.5)
    """
    sampler = ParameterSampler(self, column, p, into)
    bounds = require_range("sigma", sigma if is_sequence(sigma) else (sigma, sigma), 1e-3, 100)

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, uniform = sampler.sample_parameters(chunk, 1)
        sigmas = is_applied * scale_to_range(bounds, uniform[:, 0])
        return images.apply_transform(transforms.create_blur(images.sizes, sigmas))

    return sampler.add_color_step("random_blur", apply_step, allow_normalized=True)


@row_step
def random_erase[Frame: FrameBase](
    self: Frame,
    column: str,
    p: Scheduled[float] = 0.5,
    *,
    scale: Range = (0.02, 0.33),
    ratio: Range = (0.3, 3.3),
    value: PerChannel | Literal["random"] = 0,
    into: str | None = None,
) -> Frame:
    """Set a random rectangle to `value`, with probability `p`.

    Args:
        column: The image column.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        scale: The range of the rectangle's area, as a fraction of the image's area.
        ratio: The range of the rectangle's height divided by its width.
        value: One number, or one per channel. It is on the 0..1 scale, or on the normalized scale after
            `normalize`. "random" draws each pixel value from the standard normal distribution after `normalize`, as
            in timm and torchvision, and before it from one with mean 0.5 and standard deviation 0.25, clamped to 0..1.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.normalize("image", mean=MEAN, std=STD).random_erase("image", p=0.25, value="random")
    """
    sampler, is_normalized = ParameterSampler(self, column, p, into), self.plan.get_column(column).is_normalized
    if is_noise := isinstance(value, str):
        require_choice("value", value, ["random"])
    values = require_per_channel("value", 0 if is_noise else value)
    scale, ratio = require_range("scale", scale, 0, 1), require_range("ratio", ratio, 1e-6)
    if not is_normalized and not (values.min() >= 0 and values.max() <= 1):
        raise InputError(f"value is on the 0..1 scale, but is {value!r}; divide it by 255")

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, uniform = sampler.sample_parameters(chunk, WINDOW_RANDOM_VALUE_COUNT + color_steps.NOISE_SEED_COUNT)
        uniform, seeds = uniform[:, :WINDOW_RANDOM_VALUE_COUNT], uniform[:, WINDOW_RANDOM_VALUE_COUNT:]
        is_valid, corners, sizes = sample_windows(images.sizes, scale, (1 / ratio[1], 1 / ratio[0]), uniform)
        boxes = np.concatenate([corners[:, ::-1], (corners + sizes)[:, ::-1]], axis=1)
        if is_noise:
            mean, sigma = (0, 1) if is_normalized else (0.5, 0.25)
            steps = color_steps.create_noise_step(
                seeds, sigma, boxes, mean=mean, replaces=True, clamps=not is_normalized
            )
        else:
            steps = color_steps.create_fill_step(boxes, broadcast_to_channels("value", values, images.channels))
        return _append_steps(images, is_applied & is_valid, steps)

    return sampler.add_color_step("random_erase", apply_step, allow_normalized=True)


def _append_steps(images: Recipe, is_applied: NDArray[np.bool_], steps: color_steps.ColorSteps) -> Recipe:
    return images.append_color_steps(color_steps.disable_unselected(is_applied, steps))
