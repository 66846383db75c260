"""Appends steps to an image column's recipe, and applies geometric transforms to its annotations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column, Scaling, with_source_geometry
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.steps.images.annotations.alignment import find_annotated_origin, reject_detached_annotations
from feedframe.dataframe.steps.images.annotations.bound_images import create_scaled_transform_node, reject_bound_image
from feedframe.dataframe.steps.images.annotations.coordinates import transform_annotations
from feedframe.dataframe.steps.images.parameters import Scheduled, create_schedule, require_number, require_output_name
from feedframe.dataframe.values.column_values import Values, as_recipe
from feedframe.dataframe.values.source_transform import compose_source_transforms
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image.background import ColorPaddedTransform
from feedframe.ops.image.recipe import Recipe

TransformSampler = Callable[[Chunk, Sizes], list[GeometricTransform]]
"""Computes a step's transforms from the image sizes. It runs once, and all columns use the result."""
ColorTransform = Callable[..., Recipe]


def as_image(column: Column) -> Column:
    """Return `column` with the nodes that image steps require."""
    if column.sizes:
        return column
    recipe = Node(NodeKind.RECIPE_CONVERSION, column.node.label, lambda _, values: as_recipe(values), (column.node,))
    return with_source_geometry(replace(column, node=recipe), lambda chunk, images: images.sizes)


def get_image_column(plan: Plan, operation: str, name: str) -> Column:
    column = plan.get_column(name)
    if column.role == "views":
        raise InputError(f"{name!r} holds the views of multi_view; call {operation} inside its branches")
    if column.role != "plain":
        advice = f"it annotates {column.image_column!r}, so pass that" if column.image_column else "it has no images"
        raise InputError(f"{operation} takes an image column, not {name!r}: {advice}")
    if column.node.kind is NodeKind.SOURCE and column.sizes:
        raise InputError(f"{operation} takes an image column, but {name!r} contains paths; call read_image first")
    return as_image(column)


def add_geometric_transform(
    plan: Plan,
    operation: str,
    name: str,
    into: str | None,
    get_transforms: TransformSampler,
    *,
    is_random: bool = False,
) -> Plan:
    sizes = get_image_column(plan, operation, name).sizes
    assert sizes
    transform_node = Node(NodeKind.COMPUTE, operation, get_transforms, (sizes,), is_random=is_random)
    return apply_geometric_transforms(plan, name, into, transform_node)


def apply_geometric_transforms(plan: Plan, name: str, into: str | None, transform_node: Node) -> Plan:
    """Apply `transform_node` to the image `name`. With `into`, the annotations remain bound to the original."""
    image, operation = as_image(plan.get_column(name)), transform_node.label
    if into not in (None, name):
        result = _transform_image(image, transform_node)
        return _add_image_copy(plan, into, replace(result, transformed_from=image.transformed_from or name))
    reject_bound_image(plan, operation, name)
    reject_detached_annotations(plan, operation, name)
    image = replace(image, transformed_from=image.transformed_from or find_annotated_origin(plan, name))
    return plan.with_columns(_transform_with_bound_columns(plan, name, image, transform_node))


def _transform_with_bound_columns(plan: Plan, name: str, image: Column, transform_node: Node) -> dict[str, Column]:
    assert image.sizes
    results, annotations = {name: _transform_image(image, transform_node)}, {}
    for bound_name, column in plan.get_annotation_columns(name).items():
        if column.role != "plain":
            annotations[bound_name] = column
            continue
        bound_image = as_image(column)
        assert bound_image.sizes
        scaled_node = create_scaled_transform_node(transform_node, name, image.sizes, bound_name, bound_image.sizes)
        results |= _transform_with_bound_columns(plan, bound_name, bound_image, scaled_node)
    return results | transform_annotations(annotations, transform_node.label, image.sizes, transform_node)


def _transform_image(image: Column, transform_node: Node) -> Column:
    operation, transform_pixels = transform_node.label, partial(_transform_pixels, image.is_normalized)
    node = Node(NodeKind.RECIPE_TRANSFORM, operation, transform_pixels, (image.node, transform_node))
    sizes = Node(NodeKind.TRANSFORMED_SIZE, "sizes", lambda _, transforms: transforms[-1].sizes, (transform_node,))
    current = image.source_transform
    composed = current and Node(
        NodeKind.SOURCE_TRANSFORM, "source_transform", _compose_transforms, (current, transform_node)
    )
    return replace(image, node=node, sizes=sizes, source_transform=composed)


def add_color_transform(
    plan: Plan,
    operation: str,
    name: str,
    into: str | None,
    transform: ColorTransform,
    *inputs: Node,
    is_random: bool = False,
    scaling: Scaling | None = None,
    allow_normalized: bool = False,
) -> Plan:
    """Add a step that preserves geometry, computed as `transform(chunk, recipe, *input_values)`."""
    image = get_image_column(plan, operation, name)
    if image.is_normalized and not allow_normalized:
        raise InputError(f"{name!r} is already normalized, but {operation} needs pixels on the 0..1 scale")

    def compute(chunk: Chunk, images: Values, *input_values: Any) -> Recipe:
        return transform(chunk, as_recipe(images), *input_values)

    node = Node(NodeKind.RECIPE_TRANSFORM, operation, compute, (image.node, *inputs), is_random=is_random)
    result = replace(
        image, node=node, is_normalized=image.is_normalized or bool(scaling), scaling=image.scaling or scaling
    )
    return plan.with_columns({name: result}) if into in (None, name) else _add_image_copy(plan, into, result)


class ParameterSampler[Frame: FrameBase]:
    """Samples the random values of a step, and whether the step applies to each row."""

    def __init__(self, frame: Frame, column: str, p: Scheduled[float], into: str | None = None) -> None:
        self._frame, self._column, self._into = frame, column, into
        self.plan, self._rng_key = frame.plan.with_rng_key(into or column)
        self._get_probabilities = create_schedule("p", p, lambda name, value: require_number(name, value, 0, 1))

    def sample_parameters(self, chunk: Chunk, value_count: int) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Return whether the step applies to each row, and (rows, `value_count`) values in [0, 1)."""
        uniform = chunk.generate_uniform(self._rng_key, value_count + 1)
        return uniform[:, 0] < self._get_probabilities(chunk), uniform[:, 1:]

    def add_color_step(self, operation: str, transform: ColorTransform, **options: Any) -> Frame:
        plan = add_color_transform(self.plan, operation, self._column, self._into, transform, is_random=True, **options)
        return self._frame.with_plan(plan)

    def add_geometric_step(self, operation: str, get_transforms: TransformSampler) -> Frame:
        plan = add_geometric_transform(self.plan, operation, self._column, self._into, get_transforms, is_random=True)
        return self._frame.with_plan(plan)


def _add_image_copy(plan: Plan, into: Any, image: Column) -> Plan:
    name = require_output_name(into)
    if annotations := list(plan.get_annotation_columns(name)):
        raise InputError(f"into={name!r} would replace the image that {annotations} annotate")
    return plan.with_columns({name: replace(image, image_column=None)})


def _transform_pixels(is_normalized: bool, chunk: Chunk, images: Values, steps: list[GeometricTransform]) -> Recipe:
    recipe = as_recipe(images)
    for step in steps:
        if isinstance(step, ColorPaddedTransform):
            recipe = step.apply_to_images(recipe)
            continue
        # The neutral fill is the mean, which is zero after normalization.
        recipe = recipe.apply_transform(replace(step, fill=0) if is_normalized and step.fill is None else step)
    return recipe


def _compose_transforms(chunk: Chunk, source_transforms: Any, transforms: list[GeometricTransform]) -> Any:
    for transform in transforms:
        source_transforms = compose_source_transforms(source_transforms, transform.forward)
    source_transforms["size"] = transforms[-1].sizes
    return source_transforms
