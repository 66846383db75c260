"""The `mixup_or_cutmix` step, which selects one of the two mixing methods for each row."""

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images import mix
from feedframe.dataframe.steps.images.mix_sampler import MixGroup, MixSampler
from feedframe.dataframe.steps.images.parameters import Scheduled, create_schedule, require_number
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image.color_steps import Floats
from feedframe.ops.image.recipe import Recipe

_OPERATION = "mixup_or_cutmix"


@row_step
def mixup_or_cutmix[Frame: FrameBase](
    self: Frame,
    column: str,
    label: str | None = None,
    *,
    mixup_alpha: float = 0.2,
    cutmix_alpha: float = 1.0,
    cutmix_p: Scheduled[float] = 0.5,
    label_smoothing: float = 0.0,
    classes: int | None = None,
    p: Scheduled[float] = 1.0,
) -> Frame:
    """Apply either `mixup` or `cutmix` to each row, like timm's `Mixup(mode="elem")`.

    A blended pixel has no single class, so for an image with a label map, use `cutmix`.

    Args:
        column: The image column.
        label: The column of vectors or class indices, which becomes float32 vectors with the weights of the images.
            The default is "label", if it exists.
        mixup_alpha: The `alpha` of `mixup`.
        cutmix_alpha: The `alpha` of `cutmix`.
        cutmix_p: The probability that a mixed row uses `cutmix`, or a schedule of it by epoch.
        label_smoothing: The fraction of each label that is spread evenly over all classes, also in unmixed rows.
        classes: The number of classes. By default, those of the label column, or else `frame.classes`.
        p: The probability that the step mixes a row, or a schedule of it by epoch.

    Returns:
        A new frame with the mixed images and labels.

    Raises:
        InputError: If an argument is out of range, the image has annotations, or there is no label to smooth. During
            iteration, if the image sizes differ or a label is invalid.

    Example:
        >>> frame.shuffle().random_resized_crop("image", 224).mixup_or_cutmix("image", "label", label_smoothing=0.1)
    """
    from scipy.special import betaincinv  # Imported lazily, because it is slow to import.

    sampler = MixSampler(self, _OPERATION, column, 2, p)
    annotations = self.plan.get_annotation_columns(column)
    mix.reject_annotations(_OPERATION, {name: annotation.role for name, annotation in annotations.items()})
    mixup_alpha = require_number("mixup_alpha", mixup_alpha, 1e-3)
    cutmix_alpha = require_number("cutmix_alpha", cutmix_alpha, 1e-3)
    label_smoothing = require_number("label_smoothing", label_smoothing, 0, 1)
    get_cutmix_p = create_schedule("cutmix_p", cutmix_p, lambda name, value: require_number(name, value, 0, 1))

    def select_mixup_rows(chunk: Chunk, group: MixGroup) -> NDArray[np.bool_]:
        return group.is_applied & (group.random_values[:, 3] >= get_cutmix_p(chunk))

    def sample_weights(chunk: Chunk, group: MixGroup, is_mixup: NDArray[np.bool_]) -> Floats:
        alphas = np.where(is_mixup, mixup_alpha, cutmix_alpha)
        return np.where(group.is_applied, betaincinv(alphas, alphas, group.random_values[:, 0]), 1)

    def get_transforms(
        chunk: Chunk, group: MixGroup, sizes: Sizes, is_mixup: NDArray[np.bool_], weights: Floats
    ) -> list[GeometricTransform]:
        mix.require_equal_sizes(_OPERATION, sizes)
        # For mixup, the rectangle is the entire image, and the partner is translucent.
        centers = np.where(is_mixup[:, None], 0.5, group.random_values[:, 1:3])
        return mix.create_cutmix_transforms(sizes, centers, np.where(is_mixup, 0, weights))

    is_mixup = Node(NodeKind.COMPUTE, _OPERATION, select_mixup_rows, (sampler.group_node,))
    weights = Node(NodeKind.COMPUTE, _OPERATION, sample_weights, (sampler.group_node, is_mixup))
    inputs = sampler.create_transform_node(get_transforms, is_mixup, weights), is_mixup, weights
    layers = sampler.gather_layers(Recipe.materialize_rows)
    image_node = Node(NodeKind.RECIPE_TRANSFORM, _OPERATION, _composite_layers, (layers, *inputs))
    label_weights = Node(NodeKind.COMPUTE, _OPERATION, _compute_label_weights, inputs)
    labels = mix.create_label_columns(self, sampler, label, classes, label_weights, label_smoothing)
    return self.with_plan(sampler.build_plan(image_node, inputs[0], labels))


def _composite_layers(
    chunk: Chunk, images: Recipe, crops: list[GeometricTransform], is_mixup: NDArray[np.bool_], weights: Floats
) -> Recipe:
    opacities = np.column_stack([np.ones_like(weights), np.where(is_mixup, 1 - weights, 1)])
    return images.apply_transform(crops[0]).apply_transform(crops[1]).merge_layers(2, opacities)


def _compute_label_weights(
    chunk: Chunk, crops: list[GeometricTransform], is_mixup: NDArray[np.bool_], weights: Floats
) -> Floats:
    return np.where(is_mixup, weights, mix.compute_area_weights(chunk, crops))
