"""Reads CSV files with a row for each box."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedframe.dataframe.formats.annotation_builder import (
    LabeledImage,
    LabeledObject,
    build_annotations,
    enumerate_classes,
    get_image_size,
    normalize_class_name,
    parse_declared_size,
    parse_finite_numbers,
)
from feedframe.dataframe.formats.dataset_splits import DEFAULT_SPLIT, Dataset, get_split_template, name_splits
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.files import file_contains, map_files
from feedframe.dataframe.formats.image_resolver import ImageResolver
from feedframe.dataframe.formats.options import BOX_FORMATS, DatasetOptions
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, read_bytes

_AXIS_COLUMN = rb"(?=.{0,2000}\b(bbox_)?(%b[ _-]?(min|1|tl)?|%b)\b)"
_BBOX_COLUMN = rb".{0,2000}[,;\t|] *\"?(bbox|bounding[ _]?box)\b|\W{0,4}bbox\b"
BOX_HEADER = rb"(?i)\A(%b%b|%b)" % (_AXIS_COLUMN % (b"x", b"left"), _AXIS_COLUMN % (b"y", b"top"), _BBOX_COLUMN)

_MAX_CSV_BYTES = 1024 * MIB
_MAX_OVERHANG_PIXELS = 1
_DEFAULT_CLASS = "object"
_TRUE_CELLS = ("1", "1.0", "true")


class _Table(NamedTuple):
    splits: dict[str, list[LabeledImage]]
    """Each object's `box` contains the four values as written, before conversion to corners."""
    box_format: str | None


def open_csv_boxes(
    root: Path, files: Sequence[Path], images: Path | None, collector: DiagnosticCollector, options: DatasetOptions
) -> Dataset:
    """Each file is one split, unless a single file has a `split` column."""
    resolver = ImageResolver(root, images)
    read_table = cache(partial(_read_table, options=options, collector=collector))
    related_files = files if len(files) > 1 else _find_related_files(files[0])

    def read_split(file: Path, split: str, column_split: str | None = None) -> Annotations:
        all_images = [image for path in related_files for rows in read_table(path).splits.values() for image in rows]
        classes = enumerate_classes(all_images, collector)
        selected_images = [
            replace(row, path=resolver.find_image([row.path], file, split))
            for name, rows in read_table(file).splits.items()
            for row in rows
            if column_split in (None, name)
        ]
        box_format = read_table(file).box_format or _infer_box_format(file, selected_images)
        for image in selected_images:
            image.objects = [item._replace(box=_convert_to_corners(item.box, box_format)) for item in image.objects]
        is_normalized = box_format.startswith("normalized_")
        return build_annotations(file, selected_images, classes, collector, is_normalized=is_normalized)

    splits = {name: partial(read_split, file, name) for name, file in name_splits(files).items()}
    if len(files) > 1:
        return Dataset(root, "CSV", splits)
    column_splits = {name: partial(read_split, files[0], name, name) for name in read_table(files[0]).splits}
    if (read_unassigned := column_splits.pop(DEFAULT_SPLIT, None)) and column_splits:
        column_splits["other"] = read_unassigned
    default_view = {DEFAULT_SPLIT: next(iter(splits.values()))}
    return Dataset(files[0], "CSV", column_splits or default_view, default_view | splits)


def _find_related_files(file: Path) -> list[Path]:
    """Return `file` and its sibling splits, so that they share class indices even if opened separately."""
    siblings = (path for path in file.parent.iterdir() if get_split_template(path) == get_split_template(file))
    # A competition's test.csv lists only images.
    return [file, *(path for path in siblings if path != file and file_contains(path, BOX_HEADER))]


def _read_table(file: Path, options: DatasetOptions, collector: DiagnosticCollector) -> _Table:
    from feedframe.dataframe.formats.csv_box_columns import read_box_columns

    read_bytes(file, _MAX_CSV_BYTES)  # Enforces the size limit.
    columns = read_box_columns(file, options.get("delimiter"), options.get("decimal"))
    images: dict[tuple[str, str], LabeledImage] = {}
    for line, box, *values in zip(columns.lines, columns.boxes, *columns.cells.values(), strict=True):
        row = dict(zip(columns.cells, values, strict=True))
        if not row["image"]:
            if any(values):
                collector.report_error("bad-row", file, "this row has no image name", line)
            continue
        key = row.get("split") or DEFAULT_SPLIT, row["image"]
        if key not in images:
            size = parse_declared_size(row.get("height", ""), row.get("width", ""))
            images[key] = LabeledImage(row["image"], str(file), size=size, line=line)
        try:
            if any(box):  # A row without a box lists a background image.
                images[key].objects.append(_read_object(row, box, line))
        except ValueError as error:
            collector.report_error("bad-row", file, str(error), line)
    if not columns.lines:
        collector.report_error("bad-file", file, "there are no rows below the header")
    box_format = options.get("box_format") or columns.box_format
    coordinates = [value for image in images.values() for item in image.objects for value in item.box]
    # Normalized coordinates can slightly exceed 1, but pixel coordinates are never all below 2.
    if options.get("box_format") is None and coordinates and max(coordinates) < 2:
        if columns.is_open_images:
            box_format = "normalized_xyxy"
        else:
            fix = f"for fractions, specify one of {', '.join(BOX_FORMATS[3:])} (box_format=, --box-format)"
            collector.report_error("bad-file", file, f"all coordinates are below 2, but must be in pixels; {fix}")
    splits: dict[str, list[LabeledImage]] = {}
    for (split, _), image in images.items():
        splits.setdefault(split, []).append(image)
    return _Table(splits, box_format)


def _read_object(row: Mapping[str, str], box: Sequence[str], line: int) -> LabeledObject:
    if len(box) != 4:
        raise ValueError(f"a box has four numbers, but {row['box']!r:.60} has {len(box)}")
    if not all(box):
        raise ValueError("one of this box's four numbers is empty or not available")
    coordinates = parse_finite_numbers(box)
    if not (label := row.get("class", _DEFAULT_CLASS)):
        raise ValueError("this box has no class")
    difficult, crowd = (row.get(role, "").lower() in _TRUE_CELLS for role in ("difficult", "crowd"))
    return LabeledObject(normalize_class_name(label), coordinates, line, difficult, crowd)


def _convert_to_corners(box: Sequence[float], box_format: str) -> tuple[float, float, float, float]:
    """Return two opposite corners, which `build_annotations` sorts."""
    x1, y1, x2, y2 = box
    if box_format.endswith("cxcywh"):
        x1, y1 = x1 - x2 / 2, y1 - y2 / 2
    if box_format.endswith("wh"):
        x2, y2 = x1 + x2, y1 + y2
    return x1, y1, x2, y2


def _infer_box_format(file: Path, images: Sequence[LabeledImage]) -> str:
    """Return xyxy or xywh if only that one gives boxes that all lie inside their images."""
    boxes = np.array([item.box for image in images for item in image.objects]).reshape(-1, 4)
    sizes = [(np.inf, np.inf) if isinstance(size, InputError) else size for size in map_files(get_image_size, images)]
    limits = np.repeat(sizes, [len(image.objects) for image in images], axis=0).reshape(-1, 2)[:, ::-1]
    starts, limits = boxes[:, :2], limits + _MAX_OVERHANG_PIXELS
    ends_by_format = {"xyxy": boxes[:, 2:], "xywh": starts + boxes[:, 2:]}
    formats = [name for name, ends in ends_by_format.items() if ((ends >= starts) & (ends <= limits)).all()]
    if len(formats) == 1 or not len(boxes):
        return formats[0]
    cause = "both as xyxy and as xywh" if formats else "neither as xyxy nor as xywh"
    raise InputError(f"{file}: the boxes fit their images {cause}; specify the format (box_format=, --box-format)")
