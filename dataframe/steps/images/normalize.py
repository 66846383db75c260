"""The `normalize` step, for image recipes and for batches of tensors."""

from dataclasses import replace
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step, step
from feedframe.dataframe.steps.images.parameters import PerChannel, broadcast_to_channels, require_per_channel
from feedframe.dataframe.steps.images.transform_nodes import add_color_transform
from feedframe.dataframe.values.column_values import to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.image import color_steps
from feedframe.ops.image.color_steps import Floats
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.runtime.lazy_imports import is_tensor, torch

FLOAT32 = np.dtype(np.float32)


def normalize[Frame: FrameBase](
    self: Frame, column: str, mean: PerChannel = 0.0, std: PerChannel = 1.0, *, into: str | None = None
) -> Frame:
    """Convert images to float32 values of `(pixel - mean) / std`, with all three on the 0..1 scale.

    Args:
        column: The image column.
        mean: One number, or one per channel.
        std: One number, or one per channel.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the normalized images.

    Raises:
        InputError: If `mean` exceeds 1, if `std` is not positive, or if `column` is not an image column or is
            already normalized.

    Example:
        >>> frame.normalize("image", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    """
    has_tensors = self.plan.is_batched and self.plan.batching is None
    keywords = {} if into is None else {"into": into}
    operation = step(_normalize_batches) if has_tensors else row_step(_normalize_rows)
    return operation(self, column, mean=mean, std=std, **keywords)


class Normalization:
    def __init__(self, mean: PerChannel, std: PerChannel) -> None:
        self._mean, self._std = require_per_channel("mean", mean), require_per_channel("std", std)
        if (self._mean > 1).any():
            raise InputError(f"mean and std are on the 0..1 scale, but mean is {mean!r}; divide both by 255")
        if (self._std <= 0).any():
            raise InputError(f"std must be above 0, but is {std!r}")
        self.scaling = tuple(self._mean), tuple(self._std)

    def get_statistics(self, channel_count: int) -> tuple[Floats, Floats]:
        means = broadcast_to_channels("mean", self._mean, channel_count)
        return means, broadcast_to_channels("std", self._std, channel_count)

    def __call__(self, chunk: Chunk, images: Recipe) -> Recipe:
        steps = color_steps.create_normalize_step(len(images), *self.get_statistics(images.channels))
        return images.append_color_steps(steps, dtype=FLOAT32)


def _normalize_rows[Frame: FrameBase](
    self: Frame, column: str, mean: PerChannel, std: PerChannel, into: str | None = None
) -> Frame:
    normalization = Normalization(mean, std)
    plan = add_color_transform(self.plan, "normalize", column, into, normalization, scaling=normalization.scaling)
    return self.with_plan(plan)


def _normalize_batches[Frame: FrameBase](
    self: Frame, column: str, mean: PerChannel, std: PerChannel, into: str | None = None
) -> Frame:
    images, normalization = self.plan.get_column(column), Normalization(mean, std)
    if images.is_normalized or images.layout is None:
        raise InputError(f"normalize needs a column of images that are not yet normalized, and {column!r} is not")
    axis = -3 if images.layout == "NCHW" else -1

    def scale_batch(batch: Any) -> Any:
        if not is_tensor(batch):
            return type(batch)(map(scale_batch, batch))
        pixels = batch if batch.is_floating_point() else batch / (0xFFFF if batch.dtype == torch.uint16 else 0xFF)
        shape = (-1, 1, 1) if axis == -3 else (-1,)
        means, stds = map(pixels.new_tensor, normalization.get_statistics(batch.shape[axis]))
        return (pixels - means.view(shape)) / stds.view(shape)

    node = Node(NodeKind.COMPUTE, "normalize", lambda _, rows: list(map(scale_batch, to_rows(rows))), (images.node,))
    result = replace(images, node=node, is_normalized=True, scaling=normalization.scaling)
    return self.with_plan(self.plan.with_columns({into or column: result}))


_normalize_rows.__name__ = _normalize_batches.__name__ = "normalize"  # The step name that the plan records.
