"""Exports the rows of a frame as a detection dataset."""

import os
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.execution.executor import compute_column
from feedframe.dataframe.formats.annotation_builder import create_image_ids
from feedframe.dataframe.formats.coco import pack_ids
from feedframe.dataframe.formats.files import pack_paths
from feedframe.dataframe.formats.image_export import ImageCopies
from feedframe.dataframe.formats.writers import measure_coco_images, write_coco, write_yolo
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import PIXEL_CHUNK_ROWS, Node, NodeKind, SchedulingHints, collect_dependencies
from feedframe.dataframe.steps.images.annotations.coordinates import create_transformer
from feedframe.dataframe.steps.rows.map_classes import ClassMapNode
from feedframe.dataframe.values.annotations import Annotations, compute_box_areas
from feedframe.dataframe.values.column_values import Indices, Ragged, Values, as_ragged, compute_offsets, take, to_rows
from feedframe.dataframe.values.keypoints import VISIBLE, KeypointSchema
from feedframe.dataframe.values.segmentations import Segmentations, encode_runs
from feedframe.dataframe.values.vector_masks import gather_masks
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import Sizes
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger
from feedframe.ops.validation import require_choice

_REQUIRED_COLUMNS = ("path", "boxes", "labels")


def to_coco(self: FrameBase, path: StrPath) -> None:
    """Write the frame's distinct images and their boxes as a COCO instances file.

    Integer image and category ids are preserved. Other ids are replaced by numbers that start at 1. Areas and
    crowd boxes are preserved if `boxes` and `labels` are unmodified. A `scores` column is also written, as are
    the masks and keypoints that are bound to the same image as the boxes.

    Args:
        path: The JSON file to write. An existing file is replaced only if Feedframe wrote it.

    Raises:
        InputError: If the frame is batched, its boxes are invalid or geometrically transformed, or `path` is a
            file that Feedframe did not write.

    Example:
        >>> frame.take(100).to_coco("small.json")
    """
    annotations, scores = _collect_annotations(self.plan, self.next_epoch, "to_coco")
    write_coco(annotations, path, scores)


def to_yolo(self: FrameBase, folder: StrPath, split: str = "train", *, images: ImageCopies = "copy") -> None:
    """Write the frame's distinct images and their boxes as one split of a YOLO dataset with a data.yaml.

    Masks become segment rows, with one polygon each, and keypoints become pose rows.
    Scores are not written, because YOLO trainers reject a sixth column.

    Args:
        folder: The output directory. It must be new or empty, or contain other splits that `to_yolo` wrote.
        split: The name of the split.
        images: "copy" copies the image files, and "link" links to them.

    Raises:
        InputError: If the frame is batched, its boxes are invalid or geometrically transformed, or `folder`
            contains other files or already has `split`.

    Example:
        >>> train.to_yolo("export", "train")
        >>> val.to_yolo("export", "val")
    """
    require_choice("images", images, ("copy", "link"))
    annotations, _ = _collect_annotations(self.plan, self.next_epoch, "to_yolo")
    write_yolo(annotations, folder, split, images)


def _collect_annotations(plan: Plan, epoch: int, operation: str) -> tuple[Annotations, NDArray[Any] | None]:
    if plan.is_batched:
        raise InputError(f"{operation} requires unbatched rows: call it before batch")
    columns = [plan.get_column(name) for name in _REQUIRED_COLUMNS]
    if _are_boxes_transformed(plan):
        raise InputError(f"{operation} requires boxes in image file coordinates: call it before geometric steps")
    source = plan.annotations
    siblings = plan.get_annotation_columns(columns[1].image_column or "path")
    shapes = {column.role: column for column in reversed(siblings.values()) if column.role in ("masks", "keypoints")}
    masks, keypoints = shapes.get("masks"), shapes.get("keypoints")
    is_unmodified = (
        "scores" not in plan.columns
        and all(_is_source_node(plan, column.node) for column in filter(None, [*columns, keypoints]))
        and (masks is None or masks.has_vector_masks)
    )
    if source is not None and is_unmodified:
        rows = plan.order.compute_source_rows(epoch)
        source = source.take(rows[_find_first_indices(rows)])
        schema = _get_schema(keypoints, source, None) if keypoints else None
        source = replace(source, masks=source.masks if masks else None, keypoint_schema=schema)
        return replace(source, keypoints=source.keypoints if keypoints else None), None
    if source is not None and source.crowd.any() and "crowd" not in plan.columns:
        logger.warning("%s: the columns omit crowd boxes; to export them, read the dataset with crowd=True", operation)
    annotations, scores, rows = _build_annotations(plan, epoch, operation)
    if keypoints:
        annotations = _add_keypoints(annotations, plan, keypoints, epoch, rows)
    return _add_masks(annotations, plan, masks, epoch, rows) if masks else annotations, scores


def _is_source_node(plan: Plan, node: Node) -> bool:
    """Whether `node` has the values of `plan.annotations`."""
    if isinstance(node, ClassMapNode):
        return all(_is_source_node(plan, source) for source in node.inputs)
    return node in plan.steps[0].nodes


def _get_schema(column: Column, source: Annotations | None, point_count: int | None) -> KeypointSchema:
    """The names are those of `column` or else `source`, unless their number differs from `point_count`."""
    names = column.keypoint_names or (
        source.keypoint_schema.names if source is not None and source.keypoint_schema else ()
    )
    if point_count not in (None, len(names)):
        names = tuple(map(str, range(point_count or 0)))
    return KeypointSchema(names, column.skeleton, column.flip_pairs)


def _compute_node(plan: Plan, node: Node, epoch: int, rows: Indices) -> Values:
    return take(compute_column(plan.with_columns({"path": Column(node)}), "path", epoch), rows)


def _add_keypoints(annotations: Annotations, plan: Plan, column: Column, epoch: int, rows: Indices) -> Annotations:
    transformer = create_transformer("keypoints", column)
    points = transformer.create_state(_compute_node(plan, column.node, epoch, rows), annotations.sizes)
    if not np.array_equal(points.offsets, annotations.offsets) or not np.isfinite(points.items).all():
        raise InputError("Cannot export the keypoints: each box of every row needs one set of finite keypoints")
    schema = _get_schema(column, plan.annotations, points.items.shape[1] if len(points.items) else None)
    keypoints = np.full((len(points.items), len(schema.names), 3), float(VISIBLE))
    if len(keypoints):
        keypoints[..., : points.items.shape[2]] = points.items
    return replace(annotations, keypoints=keypoints, keypoint_schema=schema, keypoint_counts=None)


def _add_masks(annotations: Annotations, plan: Plan, column: Column, epoch: int, rows: Indices) -> Annotations:
    """A dataset's masks retain their polygons, and arrays become RLEs."""

    def encode_masks(chunk: Chunk, values: Values) -> Values:
        if any(np.size(row) and np.ndim(row) != 3 for row in to_rows(values)):
            raise InputError("Cannot export the masks: each row must have the shape (objects, H, W)")
        return [[([encode_runs(mask)], mask.shape) for mask in np.asarray(row)] for row in to_rows(values)]

    if column.box_polygons and column.has_vector_masks:
        state = as_ragged(
            _compute_node(plan, column.box_polygons, epoch, rows) if len(rows) else np.empty((0, 0, 1, 2))
        )
        masks, offsets = gather_masks(column.mask_sources, state), state.offsets
    else:
        hints = SchedulingHints(max_chunk_rows=PIXEL_CHUNK_ROWS)
        node = Node(NodeKind.COMPUTE, "encode_masks", encode_masks, (column.node,), hints=hints)
        objects = to_rows(_compute_node(plan, node, epoch, rows))
        masks, offsets = Segmentations.from_objects(chain(*objects)), compute_offsets(list(map(len, objects)))
        for path, row, size in zip(annotations.paths, objects, measure_coco_images(annotations)[0], strict=True):
            if row and row[0][1] != tuple(size):
                raise InputError(f"Cannot export masks of size {row[0][1]}: {path} has the size {tuple(size)}")
    if not np.array_equal(offsets, annotations.offsets):
        raise InputError("Cannot export the masks: each box of every row needs one mask")
    return replace(annotations, masks=masks, area=masks.compute_areas())


def _are_boxes_transformed(plan: Plan) -> bool:
    boxes = plan.get_column("boxes")
    image = plan.columns.get(boxes.image_column or "path")
    transform_nodes = collect_dependencies([image.source_transform]) if image and image.source_transform else []
    return boxes.box_polygons is not None or any(node.kind is NodeKind.SOURCE_TRANSFORM for node in transform_nodes)


def _find_first_indices(values: Any) -> NDArray[np.int64]:
    """Return the index of the first occurrence of each value, in ascending order."""
    return np.sort(np.unique(values, return_index=True)[1])


def _build_annotations(plan: Plan, epoch: int, operation: str) -> tuple[Annotations, NDArray[Any] | None, Indices]:
    compute_values = partial(compute_column, plan, epoch=epoch)
    all_paths = [os.fspath(path) for path in to_rows(compute_values("path"))]
    rows = _find_first_indices(all_paths)
    paths = [all_paths[row] for row in rows]
    names = [name for name in ("boxes", "labels", "scores", "crowd") if name in plan.columns]
    object_columns = {name: as_ragged(compute_values(name)).take(rows) for name in names}
    boxes, labels = _validate_objects(object_columns, plan.get_classes("labels"), operation)
    source = plan.annotations
    classes = plan.get_classes("labels") or tuple(map(str, range(labels.max(initial=-1) + 1)))
    category_ids = source.category_ids if source is not None and source.classes == classes else None
    image_ids = create_image_ids([str(Path(path).absolute()) for path in paths])
    if "image_id" in plan.columns:
        id_values = to_rows(compute_values("image_id"))
        provided_ids = [value.item() if isinstance(value, np.generic) else value for value in id_values]
        if len({str(provided_ids[row]) for row in rows}) < len(rows):
            raise InputError(f"{operation}: different images share an image_id; drop that column to generate new ids")
        image_ids = pack_ids([provided_ids[row] for row in rows])
    sizes, policies = _get_declarations(plan, epoch, rows)
    crowd = object_columns["crowd"].items.astype(bool) if "crowd" in object_columns else np.zeros(len(boxes), bool)
    # The `crowd` column merges the crowd and difficult flags. Each image's annotation file uses only one of them.
    difficult_paths = set()
    if source is not None:
        difficult_paths = set(source.paths.take(source.image_indices[source.difficult]).to_pylist())
    has_difficult = np.array([path in difficult_paths for path in paths], bool)
    annotations = Annotations(
        origin=source.origin if source is not None else Path(),
        classes=classes,
        category_ids=category_ids or tuple(range(1, len(classes) + 1)),
        paths=pack_paths(paths),
        image_ids=image_ids,
        sizes=sizes,
        policies=policies,
        offsets=object_columns["boxes"].offsets,
        boxes=boxes,
        labels=labels,
        area=compute_box_areas(boxes),
        crowd=crowd,
        difficult=crowd & has_difficult[object_columns["boxes"].row_indices],
    )
    return annotations, object_columns["scores"].items if "scores" in object_columns else None, rows


def _get_declarations(plan: Plan, epoch: int, rows: Indices) -> tuple[Sizes, NDArray[np.object_] | None]:
    """Return the declared sizes and the policies of the images in `rows`."""
    path_column = plan.get_column("path")
    node = plan.columns.get(plan.get_column("boxes").image_column or "", path_column).declarations or path_column.sizes
    if node is None:
        return np.zeros((len(rows), 2), np.int64), None
    declarations = to_rows(_compute_node(plan, node, epoch, rows))
    sizes = np.array([declaration.declared_size for declaration in declarations], np.int64).reshape(-1, 2)
    return sizes, np.array([declaration.policy for declaration in declarations], np.object_)


def _validate_objects(
    object_columns: dict[str, Ragged], classes: tuple[str, ...] | None, operation: str
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    boxes, labels = object_columns["boxes"], object_columns["labels"].items
    for name, column in object_columns.items():
        if not np.array_equal(column.offsets, boxes.offsets):
            raise InputError(f"{operation}: {name!r} must have one value for each box of every row")
    if boxes.items.size and (boxes.items.shape[1:] != (4,) or not np.isfinite(boxes.items).all()):
        raise InputError(f"{operation}: each row's boxes must be finite, with the shape (k, 4)")
    class_count = len(classes) if classes else np.inf
    if labels.size and (labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= class_count):
        raise InputError(f"{operation}: labels must be class indices, but got {np.unique(labels)}")
    return boxes.items.astype(np.float64).reshape(-1, 4), labels.astype(np.int64)
