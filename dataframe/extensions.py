"""The supported API for writing your own steps. Each function takes a frame and returns a new one.

A step's function runs on worker threads, on many rows at once. Its last argument is `uniform`: an array of
(rows, `random_count`) numbers in [0, 1) that depend only on the seed, the epoch, the row and the step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import describe_call, row_step
from feedframe.dataframe.steps.columns import map, projection
from feedframe.dataframe.steps.images.transform_nodes import (
    ParameterSampler,
    add_color_transform,
    add_geometric_transform,
)
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.image import color_steps
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.rendering.color_kernels import COLOR_STEP
from feedframe.ops.validation import require_integer

__all__ = [
    "ColorOperation",
    "adjust_brightness",
    "adjust_contrast",
    "adjust_hue",
    "adjust_saturation",
    "solarize",
    "transform_color",
    "transform_column",
    "transform_geometry",
]

type ColorOperation = NDArray[np.void]
"""An opaque value that describes one color change per image."""
type _Floats = NDArray[np.float64]
type _Sampler = Callable[[Chunk], tuple[NDArray[np.bool_], _Floats]]

_UNIFORM_COLUMN = "<uniform>"


@row_step
def transform_color[Frame: FrameBase](
    frame: Frame,
    column: str,
    function: Callable[[_Floats], ColorOperation | Sequence[ColorOperation]],
    *,
    random_count: int = 0,
    p: float = 1.0,
    into: str | None = None,
) -> Frame:
    """Add a color step, which is fused with adjacent image steps into one pass over the pixels.

    Args:
        frame: The frame to extend.
        column: The image column.
        function: Called as `function(uniform)`. It returns a color operation, or a list to apply in order.
        random_count: The number of random values per row.
        p: The probability that the step applies to a row.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the transformed images.

    Raises:
        InputError: If `random_count` or `p` is out of range, or, during iteration, if `function` returns an invalid
            result.

    Example:
        >>> transform_color(frame, "image", lambda uniform: adjust_brightness(0.5 + uniform[:, 0]), random_count=1)
    """
    label = describe_call("transform_color", function)
    plan, sample, is_random = _create_sampler(frame, into or column, random_count, p)

    def append_operations(chunk: Chunk, images: Recipe) -> Recipe:
        is_applied, uniform = sample(chunk)
        result = function(uniform)
        for operation in result if isinstance(result, list | tuple) else [result]:
            if getattr(operation, "dtype", None) != COLOR_STEP or len(operation) not in (1, len(chunk)):
                raise InputError(f"{label} must return color operations with 1 or {len(chunk)} values each")
            row_steps = np.broadcast_to(operation, (len(chunk), 1)).astype(COLOR_STEP, order="C")
            images = images.append_color_steps(color_steps.disable_unselected(is_applied, row_steps))
        return images

    plan = add_color_transform(plan, label, column, into, append_operations, is_random=is_random)
    return frame.with_plan(plan)


@row_step
def transform_geometry[Frame: FrameBase](
    frame: Frame,
    column: str,
    function: Callable[[NDArray[np.int64], _Floats], ArrayLike | tuple[ArrayLike, ArrayLike]],
    *,
    random_count: int = 0,
    p: float = 1.0,
    into: str | None = None,
) -> Frame:
    """Add an affine step with bilinear resampling. It also applies to annotations and `to_source`.

    Args:
        frame: The frame to extend.
        column: The image column.
        function: Called as `function(sizes, uniform)` with each image's (height, width). It returns (rows, 3, 3)
            matrices that map input (x, y, 1) to output pixel coordinates, or a tuple of those and the output
            (height, width). One matrix or one size applies to all rows.
        random_count: The number of random values per row.
        p: The probability that the step applies to a row.
        into: A new column for the result. The annotations then remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If `random_count` or `p` is out of range, or, during iteration, if `function` returns an invalid
            result.

    Example:
        >>> transpose = [[0, 1, 0], [1, 0, 0], [0, 0, 1]]
        >>> transform_geometry(frame, "image", lambda sizes, uniform: (transpose, sizes[:, ::-1]))
    """
    label = describe_call("transform_geometry", function)
    plan, sample, is_random = _create_sampler(frame, into or column, random_count, p)

    def compute_transforms(chunk: Chunk, sizes: transforms.Sizes) -> list[transforms.GeometricTransform]:
        is_applied, uniform = sample(chunk)
        result = function(sizes.copy(), uniform)
        matrices, output_sizes = result if isinstance(result, tuple) else (result, sizes)
        matrices, output_sizes = np.asarray(matrices, np.float64), np.asarray(output_sizes)
        _validate_transforms(label, matrices, output_sizes, len(chunk))
        matrices = np.where(is_applied[:, None, None], matrices, np.eye(3))
        output_sizes = np.where(is_applied[:, None], output_sizes.astype(np.int64), sizes)
        return [transforms.create_warp(matrices, output_sizes, transforms.select_filter("bilinear", antialias=True))]

    plan = add_geometric_transform(plan, label, column, into, compute_transforms, is_random=is_random)
    return frame.with_plan(plan)


@row_step
def transform_column[Frame: FrameBase](
    frame: Frame,
    column: str,
    function: Callable[[Any, _Floats], Any],
    *,
    random_count: int = 0,
    into: str | None = None,
) -> Frame:
    """Add a step that computes a column, like `map(batched=True)` but with vectorized random values.

    Args:
        frame: The frame to extend.
        column: The input column.
        function: Called as `function(values, uniform)`, where `values` is an array if the rows stack and otherwise
            a list. It returns one value per row.
        random_count: The number of random values per row.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the computed column.

    Raises:
        InputError: If `random_count` is negative, or, during iteration, if `function` returns an invalid result.

    Example:
        >>> transform_column(frame, "age", lambda ages, uniform: ages + uniform[:, 0], random_count=1)
    """
    plan, sample, is_random = _create_sampler(frame, into or column, random_count, 1.0)
    uniform = Node(NodeKind.COMPUTE, "transform_column", lambda chunk: sample(chunk)[1], is_random=is_random)
    frame = frame.with_plan(plan.with_columns({_UNIFORM_COLUMN: Column(uniform)}))
    frame = map.map(frame, function, column, _UNIFORM_COLUMN, into=into, batched=True)
    return projection.drop(frame, _UNIFORM_COLUMN)


def adjust_brightness(factor: ArrayLike) -> ColorOperation:
    """Multiply the pixel values by `factor`.

    Args:
        factor: One number, or one per row. 1 is the identity.

    Returns:
        An operation to return from the function of `transform_color`.

    Example:
        >>> transform_color(frame, "image", lambda uniform: adjust_brightness(1.2))
    """
    return color_steps.create_brightness_step(_to_vector(factor))


def adjust_contrast(factor: ArrayLike) -> ColorOperation:
    """Scale the distance from the image's mean gray level by `factor`.

    Args:
        factor: One number, or one per row. 1 is the identity.

    Returns:
        An operation to return from the function of `transform_color`.

    Example:
        >>> transform_color(frame, "image", lambda uniform: adjust_contrast(0.8))
    """
    return color_steps.create_contrast_step(_to_vector(factor))


def adjust_saturation(factor: ArrayLike) -> ColorOperation:
    """Scale the distance from each pixel's gray level by `factor`.

    Args:
        factor: One number, or one per row. 1 is the identity.

    Returns:
        An operation to return from the function of `transform_color`.

    Example:
        >>> transform_color(frame, "image", lambda uniform: adjust_saturation(0.5))
    """
    return color_steps.create_saturation_step(_to_vector(factor))


def adjust_hue(offset: ArrayLike) -> ColorOperation:
    """Rotate the hue by `offset`.

    Args:
        offset: One number, or one per row. 1 is a full rotation.

    Returns:
        An operation to return from the function of `transform_color`.

    Example:
        >>> transform_color(frame, "image", lambda uniform: adjust_hue(0.1))
    """
    return color_steps.create_hsv_step(_to_vector(offset))


def solarize(threshold: ArrayLike) -> ColorOperation:
    """Invert the pixel values at or above `threshold`.

    Args:
        threshold: One number, or one per row, on the 0..1 scale.

    Returns:
        An operation to return from the function of `transform_color`.

    Example:
        >>> transform_color(frame, "image", lambda uniform: solarize(0.5))
    """
    return color_steps.create_solarize_step(_to_vector(threshold))


def _to_vector(values: ArrayLike) -> _Floats:
    return np.asarray(values, np.float64).reshape(-1)


def _create_sampler(frame: FrameBase, output: str, random_count: int, p: float) -> tuple[Plan, _Sampler, bool]:
    """Return the plan with the step's RNG key, its sampler, and whether the step is random."""
    random_count = require_integer("random_count", random_count, minimum=0)
    if not random_count and p == 1:
        return frame.plan, lambda chunk: (np.ones(len(chunk), bool), np.empty((len(chunk), 0))), False
    sampler = ParameterSampler(frame, output, p)
    return sampler.plan, lambda chunk: sampler.sample_parameters(chunk, random_count), True


def _validate_transforms(label: str, matrices: _Floats, sizes: NDArray[Any], row_count: int) -> None:
    if matrices.shape not in ((3, 3), (row_count, 3, 3)) or sizes.shape not in ((2,), (row_count, 2)):
        raise InputError(
            f"{label} must return matrices of shape ({row_count}, 3, 3) and optionally sizes of shape "
            f"({row_count}, 2), got {matrices.shape} and {sizes.shape}"
        )
    is_affine = np.isfinite(matrices).all() and np.allclose(matrices[..., 2, :], (0, 0, 1), atol=1e-12)
    if not is_affine or not np.linalg.det(matrices).all():
        raise InputError(f"{label} must return finite, invertible matrices whose last row is (0, 0, 1)")
    if sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise InputError(f"{label} must return positive integer sizes, got {sizes.tolist()!r:.60}")
