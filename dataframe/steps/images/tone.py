"""Steps that apply a tone curve to each channel."""

from collections.abc import Callable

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
from feedframe.ops.image import color_steps
from feedframe.ops.image.color_steps import ColorSteps, Floats
from feedframe.ops.image.recipe import Recipe


@row_step
def random_solarize[Frame: FrameBase](
    self: Frame, column: str, threshold: float | Range = 0.5, *, p: Scheduled[float] = 0.5, into: str | None = None
) -> Frame:
    """Invert the values at or above `threshold`, with probability `p`.

    Args:
        column: The image column.
        threshold: The threshold on the 0..1 scale, or its (low, high) range. The default inverts the uint8 levels
            from 128.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.random_solarize("image", p=0.2)
    """
    bounds = require_number_or_range("threshold, which is on the 0..1 scale,", threshold, 0, 1)
    return _add_tone_curve(
        ParameterSampler(self, column, p, into),
        "random_solarize",
        lambda uniform: color_steps.create_solarize_step(scale_to_range(bounds, uniform)),
    )


@row_step
def random_posterize[Frame: FrameBase](
    self: Frame, column: str, bits: int | tuple[int, int] = 4, *, p: Scheduled[float] = 0.5, into: str | None = None
) -> Frame:
    """Keep only the highest `bits` bits of each value's uint8 level, with probability `p`.

    Args:
        column: The image column.
        bits: The number of bits, from 0 to 8, or its inclusive (low, high) range.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.random_posterize("image", bits=(3, 6))
    """
    bounds = require_integer_or_range("bits", bits, 0, 8)
    return _add_tone_curve(
        ParameterSampler(self, column, p, into),
        "random_posterize",
        lambda uniform: color_steps.create_posterize_step(scale_to_integer_range(bounds, uniform)),
    )


@row_step
def random_gamma[Frame: FrameBase](
    self: Frame, column: str, gamma: float | Range = (0.8, 1.2), *, p: Scheduled[float] = 0.5, into: str | None = None
) -> Frame:
    """Raise each value, on the 0..1 scale, to the power `gamma`, with probability `p`.

    Args:
        column: The image column.
        gamma: The exponent, from 0.05 to 20, or its (low, high) range. An exponent above 1 darkens the image.
            Albumentations' `gamma_limit` is 100 times as large.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column or is already normalized.

    Example:
        >>> frame.random_gamma("image", gamma=(0.7, 1.5))
    """
    bounds = require_number_or_range("gamma", gamma, 0.05, 20)
    return _add_tone_curve(
        ParameterSampler(self, column, p, into),
        "random_gamma",
        lambda uniform: color_steps.create_gamma_step(scale_to_range(bounds, uniform)),
    )


def _add_tone_curve[Frame: FrameBase](
    sampler: ParameterSampler[Frame], operation: str, create_steps: Callable[[Floats], ColorSteps]
) -> Frame:
    """Add a step whose `create_steps` takes one value in [0, 1) per row."""

    def apply_step(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, uniform = sampler.sample_parameters(chunk, 1)
        return images.append_color_steps(color_steps.disable_unselected(is_applied, create_steps(uniform[:, 0])))

    return sampler.add_color_step(operation, apply_step)
