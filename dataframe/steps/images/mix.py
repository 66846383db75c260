"""Steps that combine several images into one. Call them after `shuffle` and `shard`, and before `batch`."""

from dataclasses import replace
from functools import partial

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.annotations.masks import materialize_label_map
from feedframe.dataframe.steps.images.mix_sampler import MixGroup, MixSampler
from feedframe.dataframe.steps.images.parameters import Scheduled, create_size_schedule, require_fill, require_number
from feedframe.dataframe.steps.tensors.value_dispatch import as_flat
from feedframe.dataframe.values.column_values import Ragged, Values, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image.color_steps import Floats
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.validation import require_integer

# For each quadrant of a mosaic, whether its image ends at the center point along y and along x.
_ENDS_AT_CENTER = np.array([[1, 1], [1, 0], [0, 1], [0, 0]])


@row_step
def mosaic[Frame: FrameBase](
    self: Frame, column: str, size: Scheduled[int], *, fill: float | None = None, p: Scheduled[float] = 1.0
) -> Frame:
    """Arrange each image and three partner images around a random point, on a canvas of twice `size`.

    The result has the annotations of all four images. Partners come from a window of 16 consecutive rows, so each
    file is decoded about once per epoch.

    Args:
        column: The image column.
        size: The long side to which each image is resized, or a schedule of it by epoch.
        fill: The padding value, on the 0..1 scale. The default is gray.
        p: The probability that the step applies to a row, or a schedule of it by epoch. Otherwise only the row's
            image is placed, at the center.

    Returns:
        A new frame with the mosaics.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.shuffle().mosaic("image", 416, p={0: 1.0, 90: 0.0}).random_affine("image", size=416)
    """
    sampler, get_sides = MixSampler(self, "mosaic", column, 4, p), create_size_schedule(size)
    fill = 0 if fill is None and sampler.image.is_normalized else require_fill(fill)

    def get_transforms(chunk: Chunk, group: MixGroup, sizes: Sizes) -> list[GeometricTransform]:
        sides, is_applied = get_sides(chunk)[:, None], group.is_applied[:, None, None]
        scaled_sizes = transforms.scale_to_side(sizes, sides.max(axis=2).repeat(4), "long")
        row_sizes = scaled_sizes.reshape(-1, 4, 2)
        centers = (sides * (0.5 + group.random_values[:, None, :2])).astype(np.int64)
        # The row's image is in a random quadrant, so that its position is unbiased.
        quadrants = (np.arange(4) + (4 * group.random_values[:, 2:3]).astype(np.int64)) % 4
        # In rows without a mosaic, the three placeholders are moved off the canvas.
        unmixed_corners = sides - row_sizes // 2 + 4 * sides * np.array([0, 1, 1, 1])[:, None]
        corners = np.where(is_applied, centers - row_sizes * _ENDS_AT_CENTER[quadrants], unmixed_corners)
        canvas_sizes = 2 * sides[:, 0].repeat(4, axis=0)
        crop = transforms.create_crop(scaled_sizes, -corners.reshape(-1, 2), canvas_sizes, fill)
        return [transforms.create_resize(sizes, scaled_sizes), crop]

    transform_node = sampler.create_transform_node(get_transforms)
    layers = sampler.gather_layers(Recipe.flatten_layers)
    image_node = Node(NodeKind.RECIPE_TRANSFORM, "mosaic", partial(_composite_layers, 4), (layers, transform_node))
    return self.with_plan(sampler.build_plan(image_node, transform_node, {}))


@row_step
def mixup[Frame: FrameBase](
    self: Frame,
    column: str,
    label: str | None = None,
    *,
    alpha: float | None = None,
    classes: int | None = None,
    p: Scheduled[float] = 1.0,
) -> Frame:
    """Blend each image with a partner image of the same size. The result has the boxes of both.

    Args:
        column: The image column.
        label: The column of vectors or class indices, which becomes float32 vectors with the weights of the images.
            The default is "label", if it exists.
        alpha: The weight of the row's image is sampled from Beta(alpha, alpha). The default is 0.2, or 32 with
            boxes, so that both images remain visible.
        classes: The number of classes. By default, those of the label column, or else `frame.classes`.
        p: The probability that the step applies to a row, or a schedule of it by epoch.

    Returns:
        A new frame with the blended images and labels.

    Raises:
        InputError: If the image has a label map, or annotations but no boxes. During iteration, if the image sizes
            differ or a label is invalid.

    Example:
        >>> frame.shuffle().random_resized_crop("image", 224).mixup("image", "label", alpha=0.2)
    """
    sampler = MixSampler(self, "mixup", column, 2, p)
    roles = {name: annotation.role for name, annotation in self.plan.get_annotation_columns(column).items()}
    reject_annotations("mixup", {name: role for name, role in roles.items() if role == "label-map"})
    if roles and "boxes" not in roles.values():
        raise InputError(f"mixup selects objects by their boxes, but {column!r} has annotations and no boxes")
    default_alpha = 32 if roles else 0.2
    weights = _create_weight_node("mixup", sampler, default_alpha if alpha is None else alpha)

    def get_transforms(chunk: Chunk, group: MixGroup, sizes: Sizes) -> list[GeometricTransform]:
        require_equal_sizes("mixup", sizes)
        # In rows without blending, the placeholder is moved off the canvas, which drops its boxes.
        is_hidden = np.column_stack([np.zeros_like(group.is_applied), ~group.is_applied]).reshape(-1, 1)
        return [transforms.create_crop(sizes, 2 * sizes * is_hidden, sizes)]

    def blend_layers(chunk: Chunk, images: Recipe, weights: Floats, _: list[GeometricTransform]) -> Recipe:
        return images.merge_layers(2, np.column_stack([np.ones_like(weights), 1 - weights]))

    transform_node = sampler.create_transform_node(get_transforms)
    layers = sampler.gather_layers(Recipe.materialize_rows)
    image_node = Node(NodeKind.RECIPE_TRANSFORM, "mixup", blend_layers, (layers, weights, transform_node))
    labels = create_label_columns(self, sampler, label, classes, weights)
    return self.with_plan(sampler.build_plan(image_node, transform_node, labels))


@row_step
def cutmix[Frame: FrameBase](
    self: Frame,
    column: str,
    label: str | None = None,
    *,
    alpha: float = 1.0,
    classes: int | None = None,
    p: Scheduled[float] = 1.0,
) -> Frame:
    """Replace a random rectangle of each image with the same region of a partner image of the same size.

    Labels are weighted by the actual area of each image in the result. Label maps take the partner's values in the
    rectangle.

    Args:
        column: The image column.
        label: The column of vectors or class indices, which becomes float32 vectors with the weights of the images.
            The default is "label", if it exists.
        alpha: The rectangle's fraction of the area is sampled from Beta(alpha, alpha).
        classes: The number of classes. By default, those of the label column, or else `frame.classes`.
        p: The probability that the step applies to a row, or a schedule of it by epoch.

    Returns:
        A new frame with the mixed images and labels.

    Raises:
        InputError: If the image has annotations other than label maps. During iteration, if the image sizes differ or
            a label is invalid.

    Example:
        >>> frame.shuffle().random_resized_crop("image", 224).cutmix("image", "label")
    """
    annotations = self.plan.get_annotation_columns(column)
    label_maps = {name: annotation for name, annotation in annotations.items() if annotation.role == "label-map"}
    opaque_maps = {name: materialize_label_map(label_map, "cutmix") for name, label_map in label_maps.items()}
    sampler = MixSampler(self.with_plan(self.plan.with_columns(opaque_maps)), "cutmix", column, 2, p)
    reject_annotations("cutmix", {name: value.role for name, value in annotations.items() if name not in label_maps})

    def get_transforms(chunk: Chunk, group: MixGroup, sizes: Sizes, weights: Floats) -> list[GeometricTransform]:
        require_equal_sizes("cutmix", sizes)
        return create_cutmix_transforms(sizes, group.random_values[:, 1:3], weights)

    transform_node = sampler.create_transform_node(get_transforms, _create_weight_node("cutmix", sampler, alpha))
    layers = sampler.gather_layers(Recipe.materialize_rows)
    image_node = Node(NodeKind.RECIPE_TRANSFORM, "cutmix", partial(_composite_layers, 2), (layers, transform_node))
    weights = Node(NodeKind.COMPUTE, "cutmix", compute_area_weights, (transform_node,))
    labels = {} if (label or "label") in label_maps else create_label_columns(self, sampler, label, classes, weights)
    return self.with_plan(sampler.build_plan(image_node, transform_node, labels))


def create_cutmix_transforms(sizes: Sizes, relative_centers: Floats, weights: Floats) -> list[GeometricTransform]:
    """Clip each partner image to a rectangle that has the area `1 - weights`, before the edges clip it."""
    image_sizes = sizes[::2]
    centers, half_sizes = image_sizes * relative_centers, image_sizes * np.sqrt(1 - weights)[:, None] / 2
    start, end = np.clip(np.rint([centers - half_sizes, centers + half_sizes]), 0, image_sizes).astype(np.int64)
    corners, windows = np.zeros_like(sizes), sizes.copy()
    corners[1::2], windows[1::2] = start, end - start
    return [transforms.create_crop(sizes, corners, windows), transforms.create_crop(windows, -corners, sizes)]


def compute_area_weights(chunk: Chunk, crops: list[GeometricTransform]) -> Floats:
    areas = crops[0].sizes.prod(axis=1)
    return np.asarray(1 - areas[1::2] / areas[::2])


def _composite_layers(layer_count: int, chunk: Chunk, images: Recipe, steps: list[GeometricTransform]) -> Recipe:
    return images.apply_transform(steps[0]).apply_transform(steps[1]).merge_layers(layer_count)


def _create_weight_node(operation: str, sampler: MixSampler, alpha: float) -> Node:
    """Return a node of the weight of each row's image relative to its partner."""
    from scipy.special import betaincinv  # Imported lazily, because it is slow to import.

    alpha = require_number("alpha", alpha, 1e-3)

    def sample_weights(chunk: Chunk, group: MixGroup) -> Values:
        return np.where(group.is_applied, betaincinv(alpha, alpha, group.random_values[:, 0]), 1)

    return Node(NodeKind.COMPUTE, operation, sample_weights, (sampler.group_node,))


def create_label_columns(
    frame: FrameBase, sampler: MixSampler, name: str | None, classes: int | None, weights: Node, smoothing: float = 0
) -> dict[str, Column]:
    if name is None and "label" not in frame.columns and not smoothing:
        return {}
    name = name or "label"
    column = frame.plan.get_column(name)
    class_count = len(frame.plan.get_classes(name) or ()) if classes is None else require_integer("classes", classes)

    def blend_labels(chunk: Chunk, values: Values, weights: Floats) -> Values:
        labels = as_flat(values if isinstance(values, np.ndarray) else to_rows(values))
        if isinstance(labels, Ragged):
            raise InputError(f"mixing needs the vectors in {name!r} to have one length")
        if labels.ndim == 1 and labels.dtype.kind != "f":
            if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= class_count:
                raise InputError(
                    f"mixing needs {name!r} to hold vectors, or class indices below classes= or "
                    f"the class count, which is {class_count}; call one_hot first, or pass classes="
                )
            labels = labels[:, None] == np.arange(class_count)
        if smoothing and labels.ndim == 1:
            raise InputError(f"label_smoothing needs class indices or vectors, but {name!r} holds single floats")
        weights = weights.reshape(-1, *[1] * (labels.ndim - 1))
        blended = np.asarray(weights * labels[::2] + (1 - weights) * labels[1::2], np.float32)
        return blended * (1 - smoothing) + smoothing / labels.shape[-1] if smoothing else blended

    node = Node(NodeKind.COMPUTE, weights.label, blend_labels, (sampler.gather_group_values(column.node), weights))
    return {name: replace(column, node=node)}


def reject_annotations(operation: str, roles: dict[str, str]) -> None:
    if roles:
        alternatives = "cutmix or mosaic" if set(roles.values()) == {"label-map"} else "mosaic"
        raise InputError(
            f"{operation} does not support the annotation columns {list(roles)}; drop them first, or use {alternatives}"
        )


def require_equal_sizes(operation: str, sizes: Sizes) -> None:
    if len(mismatched := np.flatnonzero((sizes[::2] != sizes[1::2]).any(axis=1))):
        size, partner_size = map(tuple, sizes[2 * mismatched[0] : 2 * mismatched[0] + 2].tolist())
        raise InputError(f"{operation} needs images of one size, but got {size} and {partner_size}; resize them first")
