"""Rejects annotations whose coordinates would not match their image."""

from dataclasses import replace
from typing import Any

import numpy as np

from feedframe.dataframe.execution.collator import MAX_INFERRED_CHANNELS
from feedframe.dataframe.execution.context import Chunk, RowError
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import FileReadNode, Node, NodeKind, collect_dependencies
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.ops.errors import InputError


def validate_alignment(plan: Plan, image_name: str, name: str, column: Column, transformed: bool) -> Column:
    """Return the annotation `column`, with a per-row check if its image was transformed before binding."""
    image = plan.get_column(image_name)
    untracked = _find_missed_transforms(image.replaced_sizes, column)
    missed = _find_missed_transforms(image.sizes, column) + untracked
    prefix = f"{name!r} would not fit {image_name!r}"
    for transform in missed:
        if any(node.is_random for node in collect_dependencies([transform])):
            raise InputError(f"{prefix} after the random {transform.label}; add annotations before that step")
    if transformed or not (missed or image.replaced_sizes):
        return column
    operation = missed[0].label if missed else "map"
    message = f"{prefix}, which {operation} has transformed; add annotations before that step"
    if column.role in ("masks", "label-map"):
        image = image if missed else replace(image, source_transform=None)
        return replace(column, node=_create_mask_check(image, column.node, operation, message))
    if not missed:
        return column
    message += ", or pass transformed=True if the coordinates refer to the transformed image"
    if untracked or not image.source_transform:
        raise InputError(message)

    def check_identity(chunk: Chunk, values: Values, source_transforms: Any) -> Values:
        if len(rows := chunk.rows[_are_transformed(source_transforms)]):
            raise RowError(operation, int(rows[0]), message)
        return values

    node = Node(NodeKind.COMPUTE, operation, check_identity, (column.node, image.source_transform))
    return replace(column, node=node)


def require_same_random_transforms(plan: Plan, image_name: str, other_name: str) -> None:
    """Raise if a random step transformed one of two images, but not the other."""
    for name, missing_name in ((image_name, other_name), (other_name, image_name)):
        column, missing_column = plan.get_column(name), plan.get_column(missing_name)
        shared = {id(node.compute) for node in collect_dependencies([missing_column.node])}
        sizes = (column.sizes, column.replaced_sizes)
        missed = [transform for node in sizes for transform in _find_missed_transforms(node, missing_column)]
        for node in collect_dependencies(missed):
            if node.is_random and id(node.compute) not in shared:
                raise InputError(
                    f"{missing_name!r} would not fit {name!r} after the random {node.label}; call with_images before "
                    "that step"
                )


def _find_missed_transforms(sizes: Node | None, annotation: Column) -> list[Node]:
    """Return the geometric transforms of an image's `sizes` node that `annotation` does not depend on."""
    # `cache` copies nodes, so they are compared by their functions.
    applied = {id(node.compute) for node in collect_dependencies([annotation.node])}
    size_nodes = collect_dependencies([sizes] if sizes else [])
    transforms = [node.inputs[0] for node in size_nodes if node.kind is NodeKind.TRANSFORMED_SIZE]
    return [transform for transform in transforms if id(transform.compute) not in applied]


def _are_transformed(source_transforms: Any) -> Any:
    return ~np.isclose(source_transforms["matrix"], np.eye(3)).all(axis=(1, 2))


def _get_image_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The (height, width) of an HW, HWC or CHW `shape` that `map` returned."""
    return shape[1:] if len(shape) == 3 and shape[0] <= MAX_INFERRED_CHANNELS < shape[2] else shape[:2]


def _create_mask_check(image: Column, masks: Node, operation: str, message: str) -> Node:
    """Return a node that yields `masks` if their size is unambiguously that of the transformed `image`."""

    def get_sizes(chunk: Chunk, images: Values) -> Values:
        return np.array([_get_image_size(np.shape(pixels)) for pixels in to_rows(images)])

    def check_sizes(chunk: Chunk, values: Values, sizes: Any, source_transforms: Any = None) -> Values:
        is_ambiguous = np.zeros(len(chunk), bool)
        if source_transforms is not None:
            is_ambiguous = _are_transformed(source_transforms) & (source_transforms["source_size"] == sizes).all(axis=1)
        rows = to_rows(values)
        for index, (mask, size) in enumerate(zip(rows, map(tuple, sizes.tolist()), strict=True)):
            if np.size(mask) and (np.shape(mask)[-2:] != size or is_ambiguous[index]):
                cause = f"{message} (mask shape {np.shape(mask)}, image size {size})"
                raise RowError(operation, int(chunk.rows[index]), cause)
        return rows

    sizes = image.sizes or Node(NodeKind.COMPUTE, operation, get_sizes, (image.node,))
    return Node(NodeKind.COMPUTE, operation, check_sizes, (masks, sizes, *filter(None, [image.source_transform])))


def reject_detached_annotations(plan: Plan, operation: str, image_name: str) -> None:
    """Raise if `operation` would transform an unannotated image while annotations are bound to no image."""
    if plan.get_annotation_columns(image_name):
        return
    dependencies = collect_dependencies([plan.get_column(image_name).node])
    path_nodes = set(collect_dependencies(node.inputs[0] for node in dependencies if isinstance(node, FileReadNode)))
    for name, column in plan.columns.items():
        if not (column.is_geometric and column.image_column):
            continue
        target = plan.columns.get(column.image_column)
        if target is None or (not target.is_image and (target.sizes or target.node in path_nodes)):
            state = "is no longer in the frame" if target is None else "has not been read"
            raise InputError(
                f"{operation} would transform {image_name!r} without {name!r}, which is bound to "
                f"{column.image_column!r}, a column that {state}. Read the image from {column.image_column!r} "
                f"(map(..., keeps_geometry=True) can rewrite its paths), drop {name!r}, or bind it to "
                f"{image_name!r} with with_boxes, with_keypoints or with_masks"
            )


def find_annotated_origin(plan: Plan, image_name: str) -> str | None:
    """The name of the annotated image from which the unannotated `image_name` was computed."""
    if plan.get_annotation_columns(image_name):
        return None
    dependencies = set(collect_dependencies([plan.get_column(image_name).node]))
    annotated = (column.image_column for column in plan.columns.values() if column.is_geometric and column.image_column)
    return next((name for name in annotated if name in plan.columns and plan.columns[name].node in dependencies), None)
