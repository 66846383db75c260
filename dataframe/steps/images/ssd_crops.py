"""The two geometric steps of SSD's augmentation: zooming out, and cropping around boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.annotations.coordinates import create_transformer
from feedframe.dataframe.steps.images.parameters import (
    Range,
    Scheduled,
    require_fill,
    require_number,
    require_range,
    scale_to_range,
)
from feedframe.dataframe.steps.images.transform_nodes import (
    ParameterSampler,
    apply_geometric_transforms,
    get_image_column,
)
from feedframe.dataframe.values.column_values import Values, as_ragged
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.iou_crop import WindowLimits, sample_iou_windows
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.validation import is_sequence


@row_step
def random_zoom_out[Frame: FrameBase](
    self: Frame,
    column: str,
    *,
    side_range: Range = (1.0, 4.0),
    fill: float | None = None,
    p: Scheduled[float] = 0.5,
    into: str | None = None,
) -> Frame:
    """Pad each image to a larger canvas at a random offset, sampled as in torchvision's `RandomZoomOut`.

    The canvas is never stored if a later step crops or resizes it.

    Args:
        column: The image column.
        side_range: The range of the canvas's sides, as multiples of the image's.
        fill: The padding value, on the 0..1 scale. The default is gray.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.random_zoom_out("image").random_iou_crop("image").resize("image", (300, 300))
    """
    sampler, fill = ParameterSampler(self, column, p, into), require_fill(fill)
    side_range = require_range("side_range", side_range, 1, 1e3)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, 3)
        factors = np.where(is_applied, scale_to_range(side_range, uniform[:, 0]), 1)
        canvas_sizes = (sizes * factors[:, None]).astype(np.int64)
        corners = ((canvas_sizes - sizes) * uniform[:, 1:]).astype(np.int64)
        return [transforms.create_crop(sizes, -corners, canvas_sizes, fill)]

    return sampler.add_geometric_step("random_zoom_out", get_transforms)


@row_step
def random_iou_crop[Frame: FrameBase](
    self: Frame,
    column: str,
    *,
    side_range: Range = (0.3, 1.0),
    ratio: Range = (0.5, 2.0),
    min_ious: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0),
    p: Scheduled[float] = 1.0,
    into: str | None = None,
) -> Frame:
    """Crop a random window that overlaps one of the image's boxes, sampled as in torchvision's `RandomIoUCrop`.

    Objects whose box center is outside the window are dropped. An image without boxes is not cropped, nor is one for
    which no window is found.

    Args:
        column: The image column, which must have boxes.
        side_range: The range of the window's height and of its width, as fractions of the image's.
        ratio: The range of the window's width divided by its height.
        min_ious: One of these is selected at random, and a box with its center in the window must have at least that
            IoU with it. The value 1 leaves the image uncropped. After 40 rejected windows, another is selected.
        p: The probability that the step applies to a row, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column with boxes.

    Example:
        >>> frame.random_iou_crop("image").resize("image", (300, 300))
    """
    operation, sampler = "random_iou_crop", ParameterSampler(self, column, p, into)
    limits = WindowLimits(*require_range("side_range", side_range, 0, 1), *require_range("ratio", ratio))
    if not is_sequence(min_ious) or not len(min_ious):
        raise InputError(f"min_ious must be a sequence of one or more numbers, but is {min_ious!r:.60}")
    thresholds = np.array([require_number("each of min_ious", value, 0, 1) for value in min_ious])
    image_sizes = get_image_column(self.plan, operation, column).sizes
    assert image_sizes
    annotations = self.plan.get_annotation_columns(column)
    boxes_name = next((name for name, annotation in annotations.items() if annotation.role == "boxes"), None)
    if boxes_name is None:
        raise InputError(f"{operation} needs boxes, but {column!r} has none; call with_boxes first")
    transformer = create_transformer(boxes_name, annotations[boxes_name])

    def get_transforms(chunk: Chunk, sizes: Sizes, box_state: Values) -> list[GeometricTransform]:
        is_applied, uniform = sampler.sample_parameters(chunk, 1)
        boxes = as_ragged(transformer.convert_to_values(transformer.normalize_state(box_state)))
        windows = sample_iou_windows(sizes, boxes.items, boxes.offsets, uniform[:, 0], thresholds, limits)
        is_cropped = is_applied & (windows[:, 2] > 0)
        corners, new_sizes = windows[:, :2] * is_cropped[:, None], np.where(is_cropped[:, None], windows[:, 2:], sizes)
        return [replace(transforms.create_crop(sizes, corners, new_sizes), requires_box_centers=is_cropped)]

    inputs = image_sizes, transformer.get_state_node(image_sizes, operation)
    transform_node = Node(NodeKind.COMPUTE, operation, get_transforms, inputs, is_random=True)
    return self.with_plan(apply_geometric_transforms(sampler.plan, column, into, transform_node))
