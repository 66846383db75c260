"""Reads Pascal VOC XML, with one file per image, including exports of labelImg, VoTT, CVAT and Roboflow."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from feedframe.dataframe.formats.annotation_builder import (
    LabeledImage,
    LabeledObject,
    normalize_class_name,
    parse_declared_size,
    parse_finite_numbers,
)
from feedframe.dataframe.formats.dataset_splits import Dataset
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.per_image_files import open_per_image_files
from feedframe.dataframe.formats.shape_bounds import compute_rotated_bounds
from feedframe.dataframe.formats.xml_files import Element, get_child_text, parse_xml
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB

_MAX_VOC_BYTES = 16 * MIB
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def open_voc(root: Path, files: Sequence[Path], images: Path | None, collector: DiagnosticCollector) -> Dataset:
    read_file = partial(_read_file, collector=collector)
    return open_per_image_files("Pascal VOC", read_file, root, files, images, collector)


def _read_file(file: Path, collector: DiagnosticCollector) -> LabeledImage:
    root = parse_xml(file, _MAX_VOC_BYTES)
    if root.tag != "annotation":
        raise InputError(f"{file}: the root element must be <annotation>, but is <{root.tag:.40}>")
    size = parse_declared_size(*(get_child_text(root.find("size"), side) for side in ("height", "width")))
    image = LabeledImage(get_child_text(root, "filename"), str(file), size=size)
    for element in root.iterchildren("object"):  # Direct children only: a <part> has a box too.
        try:
            image.objects.append(_read_object(element))
        except ValueError as error:
            collector.report_error("bad-row", file, str(error), element.sourceline)
    return image


def _read_object(element: Element) -> LabeledObject:
    children = {child.tag: child for child in reversed(element)}
    texts = {child.tag: (child.text or "").strip() for child in children.get("bndbox", ())}
    name, corners = get_child_text(element, "name"), [texts.get(corner, "") for corner in _CORNERS]
    if not (name and all(corners)):
        missing_tag = "bndbox/" + _CORNERS[corners.index("")] if name else "name"
        raise ValueError(f"this <object> has no <{missing_tag}>")
    box: Sequence[float] = parse_finite_numbers(corners)
    for attribute in children.get("attributes", ()):
        if get_child_text(attribute, "name") == "rotation":  # Written by CVAT, in degrees.
            box = compute_rotated_bounds(box, parse_finite_numbers([get_child_text(attribute, "value")])[0])
    is_difficult = get_child_text(element, "difficult").lower() in ("1", "1.0", "true")
    return LabeledObject(normalize_class_name(name), box, element.sourceline, is_difficult)
