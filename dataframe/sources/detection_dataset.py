"""A source for object detection datasets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.formats.archives import resolve_archive_path
from feedframe.dataframe.formats.coco import read_coco
from feedframe.dataframe.formats.format_detection import open_dataset
from feedframe.dataframe.formats.image_sizes import attach_image_policy
from feedframe.dataframe.formats.options import DatasetOptions, validate_options
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import MAX_CHUNK_ROWS, Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import describe_call
from feedframe.dataframe.sources.memory import build_plan_from_columns, create_source_node
from feedframe.dataframe.values.annotations import Annotations, validate_shapes
from feedframe.dataframe.values.column_values import Ragged, Values
from feedframe.dataframe.values.image_policy import Exif, SizeMismatch, create_declarations
from feedframe.dataframe.values.keypoints import KeypointSchema
from feedframe.dataframe.values.segmentations import Segmentations
from feedframe.dataframe.values.vector_masks import create_mask_state, rasterize_masks
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import Sizes
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger
from feedframe.ops.validation import normalize_names

_MASK_CHUNK_BYTES = 64 << 20


class DetectionSourceMixin(FrameBase):
    @classmethod
    def from_annotations(
        cls,
        path: StrPath,
        split: str | None = None,
        *,
        images: StrPath | None = None,
        classes: Iterable[str] | None = None,
        crowd: bool = False,
        masks: bool = False,
        keypoints: bool = False,
        size_mismatch: SizeMismatch | None = "error",
        exif: Exif | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        box_format: str | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a frame from an object detection dataset, detecting its format.

        All splits use the same class indices. The dataset's files are never modified.

        Args:
            path: A directory, a .zip archive or a file: COCO or LabelMe JSON, a YOLO data.yaml, a darknet .data
                file, Pascal VOC or CVAT XML, or a CSV file of boxes.
            split: The split to read. Required if the dataset has several.
            images: The image directory, if it cannot be found from the annotations.
            classes: The class names in label order. By default, those of the dataset.
            crowd: If True, include crowd and difficult boxes, flagged in the column `crowd`. Otherwise only
                evaluation uses them.
            masks: If True, add the column `masks`: (objects, H, W) booleans, from polygons or run-length encodings.
            keypoints: If True, add the column `keypoints`: (objects, points, 3) with x, y and visibility.
            size_mismatch: The policy for an image whose size differs from its declared size: "error" raises when
                the image is read, "rescale" scales its boxes, and "ignore" leaves them unchanged.
            exif: Whether the boxes "apply" or "ignore" EXIF orientations. By default this is inferred from the
                declared sizes for the entire dataset, and with "per_image" for each image.
            delimiter: The field separator of an ambiguous CSV file.
            decimal: The decimal separator of an ambiguous CSV file.
            box_format: The coordinate format of an ambiguous CSV file.
            seed: The seed of all random steps.

        Returns:
            A frame with the columns `path`, `image_id`, `boxes`, `labels` and `area`. Boxes are xyxy in pixels.
            They, the masks and the keypoints are transformed together with the image that is read from `path`.

        Raises:
            InputError: If the dataset is malformed or ambiguous, lacks the requested masks or keypoints, or `split`
                does not select one of its splits.

        Example:
            >>> train = DataFrame.from_annotations("rubiks", split="train").read_image("path")
        """
        dataset = open_dataset(
            path,
            images,
            masks=masks,
            keypoints=keypoints,
            size_mismatch=size_mismatch,
            exif=exif,
            delimiter=delimiter,
            decimal=decimal,
            box_format=box_format,
        )
        split = dataset.resolve_split(split)
        call = describe_call("from_annotations", str(path), split=split)
        return cls.from_plan(build_plan_from_annotations(dataset.read(split), call, classes, crowd, seed))

    @classmethod
    def from_coco(
        cls,
        annotations: StrPath,
        images: StrPath | None = None,
        *,
        classes: Iterable[str] | None = None,
        crowd: bool = False,
        masks: bool = False,
        keypoints: bool = False,
        size_mismatch: SizeMismatch | None = "error",
        exif: Exif | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a frame from a COCO detection file.

        Args:
            annotations: The JSON file. It can have any extension.
            images: The image directory, if it cannot be found from the annotations.
            classes: The class names in label order. By default, those of the dataset.
            crowd: If True, include crowd and difficult boxes, flagged in the column `crowd`. Otherwise only
                evaluation uses them.
            masks: If True, add the column `masks`: (objects, H, W) booleans, from polygons or run-length encodings.
            keypoints: If True, add the column `keypoints`: (objects, points, 3) with x, y and visibility.
            size_mismatch: The policy for an image whose size differs from its declared size: "error" raises when
                the image is read, "rescale" scales its boxes, and "ignore" leaves them unchanged.
            exif: Whether the boxes "apply" or "ignore" EXIF orientations. By default this is inferred from the
                declared sizes for the entire dataset, and with "per_image" for each image.
            seed: The seed of all random steps.

        Returns:
            A frame with the same columns as that of `from_annotations`.

        Raises:
            InputError: If `annotations` is not a valid COCO file, or lacks the requested masks or keypoints.

        Example:
            >>> frame = DataFrame.from_coco("instances_val2017.json", images="val2017")
        """
        call = describe_call("from_coco", str(annotations))
        options = DatasetOptions(masks=masks, keypoints=keypoints, size_mismatch=size_mismatch, exif=exif)
        validate_options(options)
        file = resolve_archive_path(annotations)
        if file.is_dir():
            raise InputError(f"from_coco reads one JSON file; open {annotations} with from_annotations")
        content = read_coco(file, None if images is None else resolve_archive_path(images), options=options)
        content = attach_image_policy(content, options)
        return cls.from_plan(build_plan_from_annotations(content, call, classes, crowd, seed))

    @property
    def category_ids(self) -> list[int | str] | None:
        """The id of each class in the annotation file, or None if the frame has no annotations."""
        return None if self.annotations is None else list(self.annotations.category_ids)

    @property
    def keypoint_schema(self) -> KeypointSchema | None:
        """The `names`, `skeleton` and `flip_pairs` of the dataset's keypoints, or None without `keypoints=True`."""
        if self.annotations is not None:
            return self.annotations.keypoint_schema
        column = next((column for column in self.plan.columns.values() if column.keypoint_names), None)
        return KeypointSchema(column.keypoint_names, column.skeleton, column.flip_pairs) if column else None

    @property
    def annotations(self) -> Annotations | None:
        """The complete annotations as declared in the dataset's files, or None. Evaluation uses them."""
        return self.plan.annotations


def build_plan_from_annotations(
    annotations: Annotations, call: str, classes: Iterable[str] | None = None, crowd: bool = False, seed: int = 0
) -> Plan:
    """The columns omit boxes with no area inside their image, and crowd boxes unless `crowd` is True."""
    if classes is not None:
        annotations = annotations.renumber_classes(normalize_names(classes))
    boxes = annotations.clip_boxes().astype(np.float32)
    is_usable = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    if empty_count := np.count_nonzero(~is_usable):
        message = "%s: boxes with no area inside their image are left out (%d); see `feedframe inspect`"
        logger.warning(message, annotations.origin, empty_count)
    validate_shapes(annotations)
    if annotations.masks is not None:
        is_usable &= annotations.masks.is_present
    areas = annotations.area.astype(np.float32)
    object_values: dict[str, Any] = {"boxes": boxes, "labels": annotations.labels, "area": areas}
    if annotations.keypoints is not None:
        object_values["keypoints"] = annotations.keypoints.astype(np.float32)
    if crowd:
        object_values["crowd"] = annotations.crowd
    else:
        is_usable &= ~annotations.crowd
    columns: dict[str, Any] = {"path": annotations.paths, "image_id": annotations.image_ids}
    for name, items in object_values.items():
        columns[name] = Ragged(items, annotations.offsets).filter_items(is_usable)
    plan = build_plan_from_columns(columns, seed, call)
    new_columns = {name: replace(plan.columns[name], role="per-object", image_column="path") for name in object_values}
    new_columns["boxes"] = replace(new_columns["boxes"], role="boxes")
    sizes, policies = annotations.sizes, annotations.get_policies()
    if schema := annotations.keypoint_schema:
        new_columns["keypoints"] = replace(
            new_columns["keypoints"],
            role="keypoints",
            flip_pairs=schema.flip_pairs,
            skeleton=schema.skeleton,
            keypoint_names=schema.names,
        )
    if annotations.masks is not None:
        objects = Ragged(np.arange(len(is_usable)), annotations.offsets).filter_items(is_usable)
        new_columns["masks"] = _create_mask_column(annotations.masks, objects, sizes)
    declarations = replace(
        create_source_node("sizes", sizes),
        compute=lambda chunk: create_declarations(sizes[chunk.rows], policies[chunk.rows]),
    )
    new_columns["path"] = replace(plan.columns["path"], sizes=declarations)
    return replace(plan.with_columns(new_columns).with_classes(annotations.classes), annotations=annotations)


def _create_mask_column(masks: Segmentations, objects: Ragged, sizes: Sizes) -> Column:
    """Create the column whose rows have the masks at the indices `objects`, for images of `sizes`."""

    def create_state(chunk: Chunk) -> Ragged:
        return create_mask_state(masks, objects.take(chunk.rows), sizes[chunk.rows])

    def rasterize(chunk: Chunk, state: Ragged) -> Values:
        return rasterize_masks([masks], state, sizes[chunk.rows])

    row_bytes = objects.lengths @ sizes.prod(axis=1, dtype=float) / max(len(objects), 1)
    chunk_row_count = int(np.clip(_MASK_CHUNK_BYTES // max(row_bytes, 1), 1, MAX_CHUNK_ROWS))
    hints = SchedulingHints(max_chunk_rows=chunk_row_count, returns_new_memory=True)
    state = Node(NodeKind.COMPUTE, "source", create_state)
    node = Node(NodeKind.COMPUTE, "rasterize", rasterize, (state,), hints=hints)
    return Column(node, "masks", "path", box_polygons=state, mask_sources=(masks,))
