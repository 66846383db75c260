"""Reads LabelMe JSON: one file per image, as LabelMe and X-AnyLabeling write it."""

import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from feedframe.dataframe.formats.annotation_builder import (
    LabeledImage,
    LabeledObject,
    normalize_class_name,
    parse_declared_size,
    parse_finite_numbers,
)
from feedframe.dataframe.formats.dataset_splits import Dataset
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.files import decode_json, read_json_bytes
from feedframe.dataframe.formats.per_image_files import open_per_image_files
from feedframe.dataframe.formats.shape_bounds import (
    compute_ellipse_bounds,
    compute_polygon_bounds,
    log_skipped_shapes,
    merge_groups,
)
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB

MAX_LABELME_BYTES = 256 * MIB
"""Large, since a file may embed its image as base64."""

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_IGNORED_LABEL = "__ignore__"
"""LabelMe's export scripts skip shapes with this label."""


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: float | None = None
    image_width: float | None = None


def open_labelme(root: Path, files: Sequence[Path], images: Path | None, collector: DiagnosticCollector) -> Dataset:
    skipped_types: list[str] = []

    def read_file(file: Path) -> LabeledImage:
        image = _read_file(file, skipped_types, collector)
        if file == files[-1]:  # One message for the dataset, not one per file.
            log_skipped_shapes(root, skipped_types)
        return image

    return open_per_image_files("LabelMe", read_file, root, files, images, collector)


def _read_file(file: Path, skipped_types: list[str], collector: DiagnosticCollector) -> LabeledImage:
    try:
        content = decode_json(file, read_json_bytes(file, MAX_LABELME_BYTES), _LabelMeFile)
    except msgspec.ValidationError as error:
        raise InputError(f"{file} is not a LabelMe file: {error}") from None
    shapes = []
    for index, shape in enumerate(content.shapes):
        shape_type, label = shape.shape_type or "polygon", normalize_class_name(str(shape.label).strip())
        if shape_type in _SHAPES_WITHOUT_AREA:
            skipped_types.append(shape_type)
        elif not label:
            collector.report_error("bad-row", file, f"shapes[{index}] has an empty label")
        elif label != _IGNORED_LABEL:
            try:
                item = LabeledObject(label, _compute_bounds(shape_type, shape.points), 0, bool(shape.difficult))
                shapes.append((item, shape.group_id if shape_type in ("polygon", "mask") else None))
            except ValueError as error:
                collector.report_error("bad-row", file, f"shapes[{index}]: {error}")
    size = parse_declared_size(str(content.image_height), str(content.image_width))
    return LabeledImage(content.image_path or "", str(file), merge_groups(shapes), size)


def _compute_bounds(shape_type: str, points: Sequence[tuple[float, float]]) -> Sequence[float]:
    coordinates = parse_finite_numbers([str(value) for point in points for value in point])
    left, top, right, bottom = compute_polygon_bounds(coordinates)
    match shape_type:
        case "rectangle" | "polygon" | "oriented_rectangle" | "rotation" | "quadrilateral":
            return left, top, right, bottom
        case "mask":  # The points are the first and the last pixel of the mask.
            return left, top, right + 1, bottom + 1
        case "circle":  # The points are the center and a point on the circumference.
            radius = math.dist(points[0], points[1])
            return compute_ellipse_bounds(*points[0], radius, radius)
    raise ValueError(f"shape_type {shape_type[:40]!r} is not supported")
