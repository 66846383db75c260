"""Applies an image's geometric transforms to its boxes, keypoints and masks.

Each annotation passes from step to step as a lossless state (`Column.box_polygons`), which is converted to the
column's values only when they are required.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.steps.images.annotations.masks import (
    LabelMapTransformer,
    MaskTransformer,
    VectorMaskTransformer,
    drop_empty_masks,
)
from feedframe.dataframe.steps.images.annotations.transformer import (
    AnnotationTransformer,
    FieldTransformer,
    PolygonTransformer,
)
from feedframe.dataframe.values.column_values import Ragged, Values, compute_offsets
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.boxes import (
    clip_polygons,
    compute_bounding_boxes,
    convert_boxes_to_polygons,
    transform_keypoints,
    transform_points,
)
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes

_TOLERANCE = 1e-6


class _BoxTransformer(PolygonTransformer):
    """The state is polygons, each preceded by an extra vertex whose x is the visible fraction of the box."""

    def create_state(self, values: Values, sizes: Sizes) -> Ragged:
        boxes = super().create_state(values, sizes)
        if boxes.items.size and (boxes.items.shape[1:] != (4,) or boxes.items.dtype.kind not in "iuf"):
            raise InputError(f"{self.name!r} must hold xyxy boxes of shape (k, 4) in each row")
        corners = convert_boxes_to_polygons(boxes.items.reshape(-1, 4))
        return Ragged(np.concatenate([np.ones_like(corners[:, :1]), corners], axis=1), boxes.offsets)

    def apply_transform(self, state: Ragged, transform: GeometricTransform) -> Ragged:
        row_indices, visibility = state.row_indices, state.items[:, :1]
        corners = transform_points(state.items[:, 1:], transform.forward, row_indices)
        if transform.requires_box_centers is not None:
            centers = compute_bounding_boxes(corners).reshape(-1, 2, 2).mean(axis=1)
            is_inside = ((centers > 0) & (centers < transform.sizes[row_indices, ::-1])).all(axis=1)
            visibility = visibility * (is_inside | ~transform.requires_box_centers[row_indices])[:, None, None]
        if transform.crops:
            corners, remaining_fractions = clip_polygons(corners, transform.sizes.take(row_indices, axis=0))
            visibility = visibility * remaining_fractions[:, None, None]
        return Ragged(np.concatenate([visibility, corners], axis=1), state.offsets)

    def compute_visibility(self, chunk: Chunk, state: Ragged) -> Ragged:
        visibility = state.items[:, 0, 0]
        return Ragged((visibility >= self.column.min_visibility) & (visibility > 0), state.offsets)

    def convert_to_values(self, state: Ragged) -> Values:
        return Ragged(compute_bounding_boxes(state.items[:, 1:]).astype(np.float32), state.offsets)

    def refit_boxes(self, chunk: Chunk, state: Ragged, mask_bounds: Ragged) -> Ragged:
        """Return the boxes, with the nonempty `mask_bounds` for those that were clipped, rotated or sheared."""
        corners = state.items[:, 1:]
        boxes = compute_bounding_boxes(corners)
        distances = np.minimum(corners - boxes[:, None, :2], boxes[:, None, 2:] - corners)
        is_exact = (state.items[:, 0, 0] > 1 - _TOLERANCE) & (distances < _TOLERANCE).all(axis=(1, 2))
        bounds = mask_bounds.items[mask_bounds.items[:, 2] > 0]
        return Ragged(np.where(is_exact[:, None], boxes, bounds).astype(np.float32), state.offsets)


class _KeypointTransformer(FieldTransformer):
    """(objects, points, 2 or 3), where a third value is the visibility."""

    def create_state(self, values: Values, sizes: Sizes) -> Ragged:
        points = super().create_state(values, sizes)
        shape = points.items.shape
        if len(points.items) and (len(shape) != 3 or shape[2] not in (2, 3)):
            raise InputError(f"{self.name!r} must have the shape (objects, points, 2 or 3) in each row")
        if len(points.items) and (index := np.max(self.column.flip_pairs, initial=-1)) >= shape[1]:
            raise InputError(f"flip_pairs index {index} is out of range for the {shape[1]} points in {self.name!r}")
        return Ragged(points.items.astype(np.float64), points.offsets)

    def apply_transform(self, state: Ragged, transform: GeometricTransform) -> Ragged:
        if not len(state.items):
            return state
        row_indices = state.row_indices
        points = transform_keypoints(state.items, transform.forward, row_indices, self.column.flip_pairs)
        if transform.crops:
            is_inside = (points[..., :2] >= 0) & (points[..., :2] <= transform.sizes[row_indices, None, ::-1])
            points[..., 2:] *= is_inside.all(axis=-1, keepdims=True)
        return Ragged(points, state.offsets)

    def convert_to_values(self, state: Ragged) -> Values:
        return Ragged(state.items.astype(np.float32), state.offsets)


_TRANSFORMER_BY_ROLE: dict[str, type[AnnotationTransformer]] = {
    "per-object": FieldTransformer,
    "boxes": _BoxTransformer,
    "keypoints": _KeypointTransformer,
    "masks": MaskTransformer,
    "label-map": LabelMapTransformer,
}


@dataclass(frozen=True, eq=False)
class _MaskFilterNode(Node):
    """Drops the objects whose mask is empty. Its inputs are a state and the bounds of the masks."""


def create_transformer(name: str, column: Column) -> AnnotationTransformer:
    if column.has_vector_masks:
        return VectorMaskTransformer(name, column)
    return _TRANSFORMER_BY_ROLE[column.role](name, replace(column, mask_sources=()))


def transform_annotations(
    columns: Mapping[str, Column],
    operation: str,
    sizes: Node,
    transform_node: Node,
    group_size: int = 1,
    presence: Node | None = None,
) -> dict[str, Column]:
    """Return the annotation columns after `transform_node`, with each `group_size` rows merged into one.

    Objects are filtered by the visibility of their boxes, and then by their masks. Without boxes, `presence` selects
    the rows whose objects are retained.
    """
    if padded := [name for name, column in columns.items() if column.role not in _TRANSFORMER_BY_ROLE]:
        raise InputError(f"{padded} cannot be transformed by {operation}; pad them after the last geometric step")
    mask_name = _find_refitting_masks(columns)
    columns = _remove_mask_filters(columns) if mask_name else columns
    transformers = {name: create_transformer(name, column) for name, column in columns.items()}
    states = {name: _create_state_node(transformers[name], operation, sizes, transform_node) for name in columns}
    visible = None
    for name, transformer in transformers.items():
        if isinstance(transformer, _BoxTransformer) and visible is None:
            visible = Node(NodeKind.COMPUTE, operation, transformer.compute_visibility, (states[name],))
    output_sizes = Node(NodeKind.COMPUTE, operation, lambda _, steps: steps[-1].sizes[::group_size], (transform_node,))

    def create_column(transformer: AnnotationTransformer) -> Column:
        def expand_presence(chunk: Chunk, state: Any, presence: NDArray[np.bool_]) -> Ragged:
            counts = transformer.count_objects(state)
            return Ragged(presence.repeat(counts), compute_offsets(counts))

        def filter_and_merge(chunk: Chunk, state: Any, visible: Ragged | None = None) -> Any:
            state = state if visible is None else transformer.filter_objects(state, visible)
            return state if group_size == 1 else transformer.merge_rows(state, group_size)

        input_state, mask = states[transformer.name], visible
        if presence and not mask:
            mask = Node(NodeKind.COMPUTE, operation, expand_presence, (input_state, presence))
        state = Node(NodeKind.COMPUTE, operation, filter_and_merge, (input_state, mask) if mask else (input_state,))
        values = transformer.create_values_node(state, output_sizes, operation)
        return replace(transformer.column, node=values, box_polygons=state)

    results = {name: create_column(transformer) for name, transformer in transformers.items()}
    return results | _add_mask_filters(results, mask_name, operation, output_sizes) if mask_name else results


def _find_refitting_masks(columns: Mapping[str, Column]) -> str | None:
    """Return the name of the masks that decide which objects remain, and to which their boxes are refitted."""
    # Without boxes, the user's other per-object columns are not bound, so they could not be filtered.
    has_boxes = any(column.role == "boxes" for column in columns.values())
    masks = {name: column for name, column in columns.items() if column.role == "masks" and column.refits_boxes}
    return next((name for name, column in masks.items() if has_boxes or column.has_vector_masks), None)


def _remove_mask_filters(columns: Mapping[str, Column]) -> Mapping[str, Column]:
    """Continue from the states before the previous step's filter, so that only the last step rasterizes.

    This requires all states, because a column that `map` replaced lacks the objects that the filter dropped.
    """
    states = {name: column.box_polygons for name, column in columns.items() if column.is_per_object}
    filters = {name: state for name, state in states.items() if isinstance(state, _MaskFilterNode)}
    if len(filters) < len(states) or len({node.inputs[1] for node in filters.values()}) > 1:
        return columns
    return {**columns, **{name: replace(columns[name], box_polygons=node.inputs[0]) for name, node in filters.items()}}


def _add_mask_filters(columns: Mapping[str, Column], mask_name: str, operation: str, sizes: Node) -> dict[str, Column]:
    """Return the per-object columns without the objects whose mask is empty, and with refitted boxes."""
    masks = columns[mask_name]
    mask_transformer = create_transformer(mask_name, masks)
    assert masks.box_polygons and isinstance(mask_transformer, VectorMaskTransformer | MaskTransformer)
    # Arrays must be rendered to be measured, so the rendered pixels also become the column's values.
    shares_pixels = not masks.has_vector_masks and masks.mask_stride == 1
    if isinstance(mask_transformer, VectorMaskTransformer):
        bounds = Node(NodeKind.COMPUTE, "rasterize", mask_transformer.compute_bounds, (masks.box_polygons, sizes))
    elif shares_pixels:
        bounds = Node(NodeKind.COMPUTE, operation, mask_transformer.compute_bounds, (masks.node,))
    else:
        bounds = Node(NodeKind.COMPUTE, operation, mask_transformer.compute_state_bounds, (masks.box_polygons,))

    def create_column(name: str, column: Column) -> Column:
        transformer = create_transformer(name, column)

        def filter_objects(chunk: Chunk, state: Any, bounds: Ragged) -> Any:
            return transformer.filter_objects(state, Ragged(bounds.items[:, 2] > 0, bounds.offsets))

        assert column.box_polygons
        state = _MaskFilterNode(NodeKind.COMPUTE, operation, filter_objects, (column.box_polygons, bounds))
        if isinstance(transformer, _BoxTransformer):
            values = Node(NodeKind.COMPUTE, operation, transformer.refit_boxes, (state, bounds))
        elif name == mask_name and shares_pixels:
            values = Node(NodeKind.COMPUTE, operation, drop_empty_masks, (column.node, bounds))
        else:
            values = transformer.create_values_node(state, sizes, operation)
        return replace(column, node=values, box_polygons=state)

    return {name: create_column(name, column) for name, column in columns.items() if column.is_per_object}


def _create_state_node(transformer: AnnotationTransformer, operation: str, sizes: Node, transform_node: Node) -> Node:
    def apply_transforms(chunk: Chunk, state: Any, transforms: list[GeometricTransform]) -> Any:
        state = transformer.normalize_state(state)
        for transform in transforms:
            state = transformer.apply_transform(state, transform)
        return state

    state = transformer.get_state_node(sizes, operation)
    return Node(NodeKind.COMPUTE, operation, apply_transforms, (state, transform_node))
