"""Scales the geometric transforms of an image to the resolution of an image that `with_images` bound to it."""

from dataclasses import replace
from functools import partial

from feedframe.dataframe.execution.context import Chunk, RowError
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes, compose, create_axis_matrices


def create_scaled_transform_node(
    transform_node: Node, image_name: str, image_sizes: Node, bound_name: str, bound_sizes: Node
) -> Node:
    compute = partial(_scale_transforms, transform_node.label, image_name, bound_name)
    return Node(NodeKind.COMPUTE, transform_node.label, compute, (transform_node, image_sizes, bound_sizes))


def reject_bound_image(plan: Plan, operation: str, name: str) -> None:
    """Raise if a geometric step on `name` would misalign it with the other images of its `with_images` call."""
    if (image_name := plan.columns[name].image_column) is None:
        return
    if image_name in plan.columns:
        raise InputError(
            f"{name!r} is bound to {image_name!r} by with_images, so {operation} cannot transform it alone. Pass "
            f"{image_name!r} to transform both, or pass into= for an unbound copy"
        )
    if siblings := [key for key in plan.get_annotation_columns(image_name) if key != name]:
        raise InputError(
            f"{operation} would transform {name!r} without {siblings}; keep {image_name!r}, to which they are bound, "
            "until after the last geometric step"
        )


def require_no_bound_images(plan: Plan, operation: str, name: str) -> None:
    """For a step that cannot transform several images alike, raise if `with_images` bound `name` to any other."""
    root = plan.columns[name].image_column or name
    names = [
        key for key, column in plan.columns.items() if column.role == "plain" and root in (key, column.image_column)
    ]
    if len(names) > 1:
        raise InputError(f"{operation} does not support the images {names}, which with_images bound; keep one of them")


def _scale_transforms(
    operation: str,
    image_name: str,
    bound_name: str,
    chunk: Chunk,
    transforms: list[GeometricTransform],
    image_sizes: Sizes,
    bound_sizes: Sizes,
) -> list[GeometricTransform]:
    # With integer factors, a crop of whole pixels is one in the bound image too, so neither is resampled.
    factors = bound_sizes[:, :1] // image_sizes[:, :1]
    if (is_mismatched := (bound_sizes != image_sizes * factors).any(axis=1)).any():
        index = int(is_mismatched.argmax())
        image_size, bound_size = (tuple(sizes[index].tolist()) for sizes in (image_sizes, bound_sizes))
        cause = (
            f"the size of {bound_name!r}, {bound_size}, must be an integer multiple of the size of {image_name!r}, "
            f"{image_size}. Pass the smallest image first to with_images, or resize or crop the images before it"
        )
        raise RowError(operation, int(chunk.rows[index]), cause)
    if (factors == 1).all():
        return transforms
    scaling = create_axis_matrices(factors, 0)
    divisors = scaling.diagonal(axis1=1, axis2=2)[:, None]  # Unlike multiplying by an inverse, this is exact.
    return [
        replace(
            transform,
            forward=compose(scaling, transform.forward) / divisors,
            sampling=compose(scaling, transform.sampling) / divisors,
            sizes=transform.sizes * factors,
        )
        for transform in transforms
    ]
