"""The ground truth of a frame whose boxes or labels were edited with `map`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.executor import compute_column
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import IMAGE_SIZE_KINDS, Node, NodeKind, collect_dependencies
from feedframe.dataframe.steps.rows.map_classes import ClassMapNode
from feedframe.dataframe.values.annotations import MAX_COORDINATE, Annotations, compute_box_areas
from feedframe.dataframe.values.column_values import as_ragged, compute_offsets
from feedframe.ops.errors import InputError

_NO_MATCH = -1


class EditedObjects(NamedTuple):
    """A frame's per-object columns, flattened to one entry per object."""

    images: NDArray[np.int64]
    """Indices into the annotations' images."""
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    area: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    originals: NDArray[np.int64]
    """The index of the annotations' object that has the same box, or `_NO_MATCH`."""
    has_crowd_column: bool


def read_edited_objects(
    plan: Plan, epoch: int, images: Sequence[int], shape_role: str | None = None
) -> EditedObjects | None:
    """Return the objects of `plan`, whose rows are `images`, in file pixels, or None if `map` edited none.

    `shape_role` is the role of the masks or keypoints that are scored. Objects retain those of the file.
    """
    for name, candidate in plan.columns.items():
        if candidate.role == shape_role and _is_edited(_find_origin(candidate.node)):
            raise InputError(f"Cannot score against the edited {name!r}: pass the frame from before map")
    boxes_name = next((name for name, column in plan.columns.items() if column.role == "boxes"), "boxes")
    names = {"boxes": boxes_name, "labels": "labels", "area": "area", "crowd": "crowd"}
    nodes = {key: _find_origin(plan.columns[name].node) for key, name in names.items() if name in plan.columns}
    if not (edited := [key for key, node in nodes.items() if _is_edited(node)]):
        return None
    _validate_nodes(nodes, edited)
    assert plan.annotations is not None
    annotations = plan.annotations

    unique_images, rows = np.unique(np.array(images, np.int64), return_index=True)
    origin_plan = replace(plan, columns={key: Column(node) for key, node in nodes.items()})
    try:
        columns = {key: as_ragged(compute_column(origin_plan, key, epoch)).take(rows) for key in nodes}
        values = {key: column.items.astype(np.float64) for key, column in columns.items()}
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot score against {edited}: each row must be a numeric array: {error}") from None
    for key, column in columns.items():
        entry_shape = (4,) if key == "boxes" else ()
        has_wrong_shape = column.items.size and column.items.shape[1:] != entry_shape
        if has_wrong_shape or not np.array_equal(column.offsets, columns["boxes"].offsets):
            raise InputError(f"Cannot score against {key!r}: it needs an entry of shape {entry_shape} for each box")
    boxes = values["boxes"].reshape(-1, 4)
    _validate_values(boxes, values["labels"].ravel(), len(annotations.classes))

    object_images, labels = unique_images[columns["boxes"].row_indices], values["labels"].ravel().astype(np.int64)
    originals = _find_originals(annotations, object_images, boxes, labels)
    is_matched = originals != _NO_MATCH
    if shape_role and not is_matched.all():
        raise InputError(f"Cannot find the {shape_role} of boxes that map changed: pass the frame from before map")
    # Restore what the float32 columns lose for an unchanged box: its unclipped corners and its exact area.
    area, crowd = compute_box_areas(boxes), np.zeros(len(boxes), bool)
    for target, source in ((boxes, annotations.boxes), (area, annotations.area), (crowd, annotations.crowd)):
        target[is_matched] = source[originals[is_matched]]
    if "area" in edited:
        area = np.where(values["area"].ravel() == area.astype(np.float32), area, values["area"].ravel())
    if "crowd" in values:
        crowd = values["crowd"].ravel() != 0
    return EditedObjects(object_images, boxes, labels, area, crowd, originals, "crowd" in values)


def apply_edits(annotations: Annotations, edits: Sequence[EditedObjects]) -> Annotations:
    """Return `annotations` with the objects of `edits`, one per rank, plus the crowd objects that no frame had."""
    is_assigned = np.zeros(len(annotations), bool)
    parts = []
    for edit in edits:  # An image may occur on multiple ranks.
        parts.append([field[~is_assigned[edit.images]] for field in edit[:-1]])
        is_assigned[edit.images] = True
    images, boxes, labels, area, crowd, originals = map(np.concatenate, zip(*parts, strict=True))
    is_matched = originals != _NO_MATCH
    matched = originals[is_matched]
    difficult = crowd & annotations.difficult.any()
    difficult[is_matched] &= annotations.difficult[matched] | ~annotations.crowd[matched]

    is_hidden = annotations.crowd & (not edits[0].has_crowd_column)
    is_hidden[matched] = False
    label_map = _infer_label_map(annotations.labels[matched], labels[is_matched], len(annotations.classes))
    images = np.concatenate([images, annotations.image_indices[is_hidden]])
    order = np.argsort(images, kind="stable")
    sources = np.concatenate([originals, np.flatnonzero(is_hidden)])[order]
    return replace(
        replace(annotations, **annotations.select_objects(sources))
        if is_matched.all()
        else replace(annotations, masks=None, keypoints=None, keypoint_counts=None),
        offsets=compute_offsets(np.bincount(images, minlength=len(annotations))),
        boxes=np.concatenate([boxes, annotations.boxes[is_hidden]])[order],
        labels=np.concatenate([labels, label_map[annotations.labels[is_hidden]]])[order],
        area=np.concatenate([area, annotations.area[is_hidden]])[order],
        crowd=np.concatenate([crowd, annotations.crowd[is_hidden]])[order],
        difficult=np.concatenate([difficult, annotations.difficult[is_hidden]])[order],
        locations=None,
    )


def _find_origin(node: Node) -> Node:
    """Return the last `map`, `map_classes`, `concat` or source node of a column, skipping the geometric steps after it.

    The first input of a geometric step is the column's previous node.
    """
    while node.inputs and node.kind is not NodeKind.MAP and not isinstance(node, ClassMapNode):
        node = node.inputs[0]
    return node


def _is_edited(origin: Node) -> bool:
    sources = origin.inputs + origin.indirect_inputs
    return origin.kind is NodeKind.MAP or any(_is_edited(_find_origin(node)) for node in sources)


def _validate_nodes(nodes: dict[str, Node], edited: list[str]) -> None:
    if not {"boxes", "labels"} <= nodes.keys():
        raise InputError(f"Cannot score against the edited {edited} without both 'boxes' and 'labels' columns")
    for node in collect_dependencies(nodes.values()):
        # Only a geometric step makes annotations depend on the image size.
        if node.is_random or node.kind in IMAGE_SIZE_KINDS:
            cause = "a random step" if node.is_random else "a geometric step"
            raise InputError(
                f"Cannot score against {edited}, which map edited together with or after {cause}. "
                "Ground truth must be deterministic and in file pixels: pass the frame from before that step"
            )


def _validate_values(boxes: NDArray[np.float64], labels: NDArray[np.float64], class_count: int) -> None:
    is_valid = (np.abs(boxes) <= MAX_COORDINATE).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    advice = "To score against the file's annotations, pass the frame from before map"
    if not is_valid.all():
        raise InputError(f"Edited boxes must be finite xyxy, but one is {boxes[~is_valid][0].tolist()}. {advice}")
    if len(invalid := labels[~np.isin(labels, np.arange(class_count))]):
        raise InputError(f"Edited labels must be 0 to {class_count - 1}, but one is {invalid[0]:g}. {advice}")


def _find_originals(
    annotations: Annotations, images: NDArray[np.int64], boxes: NDArray[np.float64], labels: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the index of each edited object's original: same image and box, and preferably the same class."""
    original_keys = np.column_stack([annotations.image_indices, annotations.clip_boxes().astype(np.float32)])
    keys = np.concatenate([original_keys, np.column_stack([images, boxes])])
    box_ids = np.unique(keys.view(np.dtype((np.void, keys.itemsize * 5))).ravel(), return_inverse=True)[1]
    labeled_box_ids = box_ids * len(annotations.classes) + np.concatenate([annotations.labels, labels])
    originals, original_count = np.full(len(boxes), _NO_MATCH), len(original_keys)
    for ids in (box_ids, labeled_box_ids):
        _, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
        candidates = first_indices[inverse[original_count:]]
        originals = np.where(candidates < original_count, candidates, originals)
    return originals


def _infer_label_map(
    old_labels: NDArray[np.int64], new_labels: NDArray[np.int64], class_count: int
) -> NDArray[np.int64]:
    """Map each class to the new label that all of its objects received, or to itself if there is none."""
    label_map = np.arange(class_count)
    label_map[old_labels] = new_labels
    split_classes = old_labels[label_map[old_labels] != new_labels]
    label_map[split_classes] = split_classes
    return label_map
