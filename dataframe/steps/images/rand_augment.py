"""RandAugment (Cubuk et al., 2019) and TrivialAugment (Müller and Hutter, 2021)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.augment_operations import OperationRunner
from feedframe.dataframe.steps.images.augment_policies import (
    RAND_AUGMENT_POLICIES,
    TRIVIAL_AUGMENT_POLICY,
    OperationChoice,
    PolicyName,
)
from feedframe.dataframe.steps.images.parameters import PerChannel, Scheduled, create_schedule, require_number
from feedframe.dataframe.steps.images.transform_nodes import (
    ParameterSampler,
    add_color_transform,
    add_geometric_transform,
)
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image.color_steps import Floats
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.validation import require_choice, require_integer

WarpInterpolation = Literal["bilinear", "bicubic", "cubic", "nearest"]


@row_step
def rand_augment[Frame: FrameBase](
    self: Frame,
    column: str,
    num_ops: int = 2,
    magnitude: Scheduled[float] = 9,
    *,
    magnitude_std: float = 0,
    policy: PolicyName = "torchvision",
    operation_p: Scheduled[float] | None = None,
    interpolation: WarpInterpolation = "bilinear",
    fill: PerChannel | None = None,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Apply `num_ops` randomly selected RandAugment operations to uint8 images.

    Geometric operations also transform annotations and bound images. Color operations change only `column`.

    Args:
        column: The image column.
        num_ops: The number of operations per image.
        magnitude: The strength of the operations, or a schedule of it by epoch: from 0 to 30 for torchvision's
            policy, and from 0 to 10 for timm's.
        magnitude_std: The standard deviation of each operation's magnitude, which is then clipped to its range. With
            `math.inf`, it is uniform between 0 and `magnitude`.
        policy: The operations and their arguments: torchvision's 14, or timm's 15 for a configuration string with
            `inc1` ("timm-inc1") or without it ("timm-inc0").
        operation_p: The probability that a selected operation is applied, or a schedule of it by epoch. The default
            is 1 for torchvision's policy, and 0.5 for timm's.
        interpolation: The filter of the geometric operations: "bilinear", "bicubic" or "nearest".
        fill: The padding value on the 0..1 scale: one number, or one per channel. The default is gray.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column. During iteration, if the
            images are not RGB or grayscale uint8.

    Example:
        >>> frame.random_resized_crop("image", 224).rand_augment("image", num_ops=2, magnitude=9)
        >>> frame.rand_augment("image", magnitude=7, magnitude_std=0.5, policy="timm-inc1", fill=MEAN)
    """
    sampler, num_ops = ParameterSampler(self, column, p, into), require_integer("num_ops", num_ops)
    require_choice("policy", policy, RAND_AUGMENT_POLICIES)
    runner = OperationRunner.from_arguments("rand_augment", RAND_AUGMENT_POLICIES[policy], interpolation, fill)
    max_magnitude = runner.policy.max_magnitude
    get_magnitudes = create_schedule("magnitude", magnitude, partial(require_number, high=max_magnitude))
    magnitude_std = require_number("magnitude_std", magnitude_std, 0, math.inf)
    operation_p = runner.policy.operation_p if operation_p is None else operation_p
    get_operation_p = create_schedule("operation_p", operation_p, partial(require_number, high=1))

    def sample_choice(index: int, chunk: Chunk) -> OperationChoice:
        is_applied, uniform = sampler.sample_parameters(chunk, 4 * num_ops)
        (selections, signs), (noise, skips) = uniform.T.reshape(2, num_ops, 2, -1)[:, index]
        magnitudes = _perturb_magnitudes(get_magnitudes(chunk), magnitude_std, noise)
        strengths = magnitudes.clip(0, max_magnitude) / max_magnitude
        is_applied &= skips < get_operation_p(chunk)
        return runner.policy.create_choice(selections, np.where(signs < 0.5, -strengths, strengths), is_applied)

    plan = sampler.plan
    for index in range(num_ops):
        plan = _add_operation(plan, column, into, runner, partial(sample_choice, index))
        column, into = into or column, None
    return self.with_plan(plan)


@row_step
def trivial_augment[Frame: FrameBase](
    self: Frame,
    column: str,
    *,
    interpolation: WarpInterpolation = "bilinear",
    fill: PerChannel | None = None,
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Apply one random operation at a random magnitude to uint8 images, like torchvision's `TrivialAugmentWide`.

    Geometric operations also transform annotations and bound images. Color operations change only `column`.

    Args:
        column: The image column.
        interpolation: The filter of the geometric operations: "bilinear", "bicubic" or "nearest".
        fill: The padding value on the 0..1 scale: one number, or one per channel. The default is gray.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column. During iteration, if the
            images are not RGB or grayscale uint8.

    Example:
        >>> frame.random_resized_crop("image", 176).trivial_augment("image")
    """
    sampler, policy = ParameterSampler(self, column, p, into), TRIVIAL_AUGMENT_POLICY
    runner = OperationRunner.from_arguments("trivial_augment", policy, interpolation, fill)

    def sample_choice(chunk: Chunk) -> OperationChoice:
        is_applied, uniform = sampler.sample_parameters(chunk, 3)
        strengths = np.floor(uniform[:, 2] * (policy.max_magnitude + 1)) / policy.max_magnitude
        return policy.create_choice(uniform[:, 0], np.where(uniform[:, 1] < 0.5, -strengths, strengths), is_applied)

    return self.with_plan(_add_operation(sampler.plan, column, into, runner, sample_choice))


def _perturb_magnitudes(magnitudes: Floats, std: float, uniform: Floats) -> Floats:
    if std in (0, math.inf):
        return magnitudes * uniform if std else magnitudes
    from scipy.special import ndtri  # Imported lazily, because it is slow to import.

    return np.asarray(magnitudes + std * ndtri(uniform))


def _add_operation(
    plan: Plan, column: str, into: str | None, runner: OperationRunner, sample_choice: Callable[[Chunk], Any]
) -> Plan:
    choices = Node(NodeKind.COMPUTE, runner.step_name, sample_choice, is_random=True)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        choice: Any = chunk[choices]
        return [runner.create_geometric_transform(choice, sizes)]

    def apply_color_operations(chunk: Chunk, images: Recipe, choice: OperationChoice) -> Recipe:
        return runner.apply_color_operations(choice, images)

    plan = add_geometric_transform(plan, runner.step_name, column, into, get_transforms, is_random=True)
    return add_color_transform(plan, runner.step_name, into or column, None, apply_color_operations, choices)
