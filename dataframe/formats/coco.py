"""Reads COCO JSON, including the variants from Roboflow, CVAT and custom scripts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedframe.dataframe.formats.coco_images import resolve_coco_images
from feedframe.dataframe.formats.coco_shapes import read_keypoints, read_segmentations
from feedframe.dataframe.formats.dataset_splits import Dataset, name_splits
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.files import decode_json, read_json_bytes
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.formats.shape_bounds import compute_rotated_bounds
from feedframe.dataframe.values.annotations import MAX_COORDINATE, Annotations, SourceLocations, is_integer_id
from feedframe.dataframe.values.column_values import Indices
from feedframe.dataframe.values.image_policy import Exif
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger

_Id = int | str
_SideLength = Annotated[int, msgspec.Meta(ge=-1, le=MAX_COORDINATE)]
"""Tools write 0 or -1 for an unknown size."""


# msgspec skips undeclared keys, notably the polygons, without allocating objects for them.
class _Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str
    height: _SideLength | None = None
    width: _SideLength | None = None


class _Object(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | float | None = None
    difficult: bool | float | None = None


class _CvatObject(_Object, gc=False):
    """Used only for files that contain "rotation", since these fields cost time and memory."""

    attributes: Any = None
    segmentation: Any = None


class _Category(msgspec.Struct, gc=False):
    id: _Id
    name: str | int
    supercategory: str | int | None = None


class _CocoFile[Object](msgspec.Struct, gc=False):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[Object] = []
    image_folder: str | None = None
    feedframe_exif: Exif | None = None


class _CategoryList(msgspec.Struct, gc=False):
    categories: list[_Category] = []


def open_coco(
    root: Path, files: Sequence[Path], images: Path | None, collector: DiagnosticCollector, options: DatasetOptions
) -> Dataset:
    """Each file is one split. All splits share the union of their classes, in the same order."""

    @cache
    def merge_classes() -> list[str]:
        class_lists = [_read_class_names(file, collector) for file in files]
        longest = max(class_lists, key=len)
        is_uniform = all(names == longest for names in class_lists)
        return longest if is_uniform else list(dict.fromkeys(chain(longest, *class_lists)))

    def read_split(split: str, file: Path) -> Annotations:
        if len(files) == 1:
            return read_coco(file, images, collector, options)
        directory = images / split if images and (images / split).is_dir() else images
        annotations = read_coco(file, directory, collector, options)
        return annotations.renumber_classes(merge_classes() or annotations.classes)

    splits = {name: partial(read_split, name, file) for name, file in name_splits(files).items()}
    return Dataset(root if len(files) > 1 else files[0], "COCO", splits)


def _read_class_names(path: Path, collector: DiagnosticCollector) -> list[str]:
    try:
        categories = _decode_file(path, read_json_bytes(path), _CategoryList).categories
        # The objects are decoded only if they determine whether category 0 is a placeholder.
        has_candidate = len(_normalize_categories(categories, [])) < len(categories)
        objects = _read_file(path, DiagnosticCollector(is_collecting=True))[0].annotations if has_candidate else []
    except InputError as error:
        collector.report_file_error(path, error)
        return []
    return [str(category.name) for category in _normalize_categories(categories, objects)]


def read_coco(
    file: StrPath,
    images: StrPath | None = None,
    collector: DiagnosticCollector | None = None,
    options: DatasetOptions | None = None,
) -> Annotations:
    """Read a COCO instances file without opening any image. Images keep their order; classes are sorted by id.

    File names are relative to the directory `images`. If it is None, the conventional directories near
    `file` are searched.
    """
    path, collector = Path(file), collector or DiagnosticCollector()
    dataset, image_lines, lines = _read_file(path, collector)
    objects = dataset.annotations
    if not objects:
        logger.warning('%s has no "annotations": all its images are read as background', path)

    categories = _normalize_categories(dataset.categories, objects)
    labels = _resolve_references(path, "category", categories, [item.category_id for item in objects], collector)
    image_indices = _resolve_references(path, "image", dataset.images, [item.image_id for item in objects], collector)
    boxes, area = _compute_boxes_and_areas(objects)
    difficult = np.array([item.difficult for item in objects], dtype=bool)
    crowd = np.array([item.iscrowd for item in objects], dtype=bool) | difficult
    is_in_range = ((boxes >= -MAX_COORDINATE) & (boxes <= MAX_COORDINATE)).all(axis=1)
    is_valid = (labels >= 0) & (image_indices >= 0) & is_in_range & (np.abs(area) <= float(MAX_COORDINATE) ** 2)
    for index in np.flatnonzero(~is_valid).tolist():
        message = _describe_invalid_object(objects[index], index, labels[index], image_indices[index])
        collector.report_error("bad-row", path, message, lines[index])
    order = np.flatnonzero(is_valid)[np.argsort(image_indices[is_valid], kind="stable")]
    sizes = [(image.height or 0, image.width or 0) for image in dataset.images]
    file_names = [image.file_name for image in dataset.images]
    directory, paths = resolve_coco_images(path, images, file_names, dataset.image_folder)
    annotations = Annotations(
        origin=path,
        classes=tuple(str(category.name) for category in categories),
        category_ids=tuple(category.id for category in categories),
        paths=paths,
        image_ids=pack_ids([image.id for image in dataset.images]),
        sizes=np.array(sizes, dtype=np.int64).reshape(-1, 2).clip(0),
        offsets=np.searchsorted(image_indices[order], np.arange(len(sizes) + 1)),
        boxes=boxes[order],
        labels=labels[order],
        area=area[order],
        crowd=crowd[order],
        difficult=difficult[order],
        image_directory=directory,
        declared_exif=dataset.feedframe_exif,
        locations=SourceLocations([str(path)] * len(sizes), image_lines, lines[order].tolist())
        if collector.is_collecting
        else None,
    )
    if options and options.get("masks"):
        annotations = _add_masks(annotations, objects, order, image_indices)
    if options and options.get("keypoints"):
        keypoints, counts, schema = read_keypoints(path, read_json_bytes(path))
        annotations = replace(
            annotations, keypoints=keypoints[order], keypoint_counts=counts[order], keypoint_schema=schema
        )
    return annotations


def _add_masks(annotations: Annotations, objects: list[_Object], order: Indices, image_indices: Indices) -> Annotations:
    """`objects` and `image_indices` are in file order, and `order` selects the objects of `annotations` from them."""
    path, area = annotations.origin, annotations.area.copy()
    masks = read_segmentations(path, read_json_bytes(path), annotations.sizes[image_indices])[order]
    has_no_area = np.array([item.area is None for item in objects], bool)[order]
    is_computed = has_no_area & masks.is_present
    area[is_computed] = masks[is_computed].compute_areas()
    return replace(annotations, masks=masks, area=area)


def _read_file(path: Path, collector: DiagnosticCollector) -> tuple[_CocoFile[_Object], list[int], NDArray[np.int64]]:
    """Return the dataset, and if collecting, the line numbers of its images and its well-formed objects."""
    content = read_json_bytes(path)
    object_type = _CvatObject if b'"rotation"' in content else _Object
    if not collector.is_collecting:
        dataset = _decode_file(path, content, _CocoFile[object_type])  # type: ignore[valid-type]
        return dataset, [], np.zeros(len(dataset.annotations), np.int64)
    dataset = _decode_file(path, content, _CocoFile[msgspec.Raw])
    decoder = msgspec.json.Decoder(object_type, strict=False)
    records, dataset.annotations, lines = dataset.annotations, [], []
    position, line = 0, 1
    for index, text in enumerate(map(bytes, records)):
        start = content.index(text, position)
        position, line = start + 1, line + content.count(b"\n", position, start)
        try:
            dataset.annotations.append(decoder.decode(text))
            lines.append(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            collector.report_error("bad-row", path, f"annotations[{index}]: {error}", line)
    return dataset, _find_image_lines(content, len(dataset.images)), np.array(lines, np.int64)


def _find_image_lines(content: bytes, image_count: int) -> list[int]:
    starts = [match.start() for match in re.finditer(rb'"file_name"\s*:', content)]
    newline_counts = (content.count(b"\n", *span) for span in pairwise([0, *starts]))
    return [1 + count for count in accumulate(newline_counts)] if len(starts) == image_count else [0] * image_count


def _describe_invalid_object(item: _Object, index: int, label: int, image_index: int) -> str:
    if label >= 0 and image_index >= 0:
        return f"annotations[{index}] is not finite, or too large: bbox {list(item.bbox)}, area {item.area}"
    kind, reference = ("category", item.category_id) if label < 0 else ("image", item.image_id)
    return f"annotations[{index}] has {kind}_id {reference!r}, but no {kind} has that id"


def _decode_file(path: Path, content: bytes, result_type: Any) -> Any:
    try:
        return decode_json(path, content, result_type)
    except msgspec.ValidationError as error:
        if str(error) == "Expected `object`, got `array`":
            raise InputError(
                f"{path} contains a JSON array, like a detector's results file. "
                'Ground truth is an object with "images", "annotations" and "categories".'
            ) from None
        raise InputError(f"{path} is not a COCO instances file: {error}") from None


def _normalize_categories(categories: list[_Category], objects: list[_Object]) -> list[_Category]:
    """Sort `categories` by integer id, and remove the unused parent category that Roboflow adds as id 0."""
    if all(is_integer_id(category.id) for category in categories):
        categories = sorted(categories, key=lambda category: int(category.id))
    if len(categories) < 2:
        return categories
    first, *remaining = categories
    is_placeholder = (
        (str(first.id), first.supercategory) == ("0", "none")
        and any(other.supercategory == first.name for other in remaining)
        and not any(item.category_id in (0, "0") for item in objects)
    )
    return remaining if is_placeholder else categories


def _resolve_references(
    path: Path, kind: str, records: Sequence[_Image | _Category], references: list[_Id], collector: DiagnosticCollector
) -> NDArray[np.int64]:
    """Return the index in `records` of each id in `references`, or -1. The ids 7 and "7" are equal."""
    ids = [str(record.id) for record in records]
    indices_by_id = {id_: index for index, id_ in enumerate(ids)}
    if len(indices_by_id) < len(ids):
        for id_, count in Counter(ids).items():
            if count > 1:
                collector.report_error("duplicate-id", path, f"the {kind} id {id_} is declared {count} times")
    return np.array([indices_by_id.get(str(reference), -1) for reference in references], dtype=np.int64)


@np.errstate(over="ignore", invalid="ignore")  # The caller rejects non-finite boxes.
def _compute_boxes_and_areas(objects: Sequence[_Object]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    coordinates = chain.from_iterable(item.bbox for item in objects)
    boxes = np.fromiter(coordinates, dtype=np.float64, count=4 * len(objects)).reshape(-1, 4)
    declared_area = np.array([item.area for item in objects], dtype=np.float64)  # None becomes NaN.
    area = np.where(np.isnan(declared_area), boxes[:, 2] * boxes[:, 3], declared_area)

    # A box drawn from right to left has a negative width.
    swapped_indices = np.flatnonzero((boxes[:, 2] < 0) | (boxes[:, 3] < 0))
    boxes[:, 2:] += boxes[:, :2]
    boxes[swapped_indices] = np.sort(boxes[swapped_indices].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    area[swapped_indices] = np.abs(area[swapped_indices])

    if objects and isinstance(objects[0], _CvatObject):
        for index, item in enumerate(objects):
            boxes[index] = compute_rotated_bounds(boxes[index].tolist(), _get_rotation(item))
    return boxes, area


def _get_rotation(item: _Object) -> float:
    """Return the angle that CVAT stores beside an unrotated bbox, or 0. Segmented objects need no rotation."""
    if isinstance(item, _CvatObject) and isinstance(item.attributes, dict) and not item.segmentation:
        degrees = item.attributes.get("rotation")
        if isinstance(degrees, int | float) and not isinstance(degrees, bool):
            return degrees % 360
    return 0


def pack_ids(ids: Sequence[_Id]) -> NDArray[np.int64] | pa.Array:
    integers = [id_ for id_ in ids if isinstance(id_, int)]
    if len(integers) == len(ids):
        low, high = min(integers, default=0), max(integers, default=0)
        if low >= -(2**63) and high < 2**63:
            return np.array(integers, dtype=np.int64)
        if low >= 0 and high < 2**64:
            return pa.array(integers, pa.uint64())
    return pa.array([str(id_) for id_ in ids], pa.string())
