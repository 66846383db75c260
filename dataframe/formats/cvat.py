"""Reads the "CVAT for images" XML format: one file for a job, a task or a project."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from feedframe.dataframe.formats.annotation_builder import (
    LabeledImage,
    LabeledObject,
    build_annotations,
    enumerate_classes,
    normalize_class_name,
    parse_declared_size,
    parse_finite_numbers,
)
from feedframe.dataframe.formats.dataset_splits import DEFAULT_SPLIT, Dataset, name_splits
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.image_resolver import ImageResolver
from feedframe.dataframe.formats.shape_bounds import (
    compute_ellipse_bounds,
    compute_polygon_bounds,
    compute_rotated_bounds,
    log_skipped_shapes,
    merge_groups,
)
from feedframe.dataframe.formats.xml_files import Element, get_child_text, iterate_xml
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB

_MAX_CVAT_BYTES = 1024 * MIB
_SHAPES_WITHOUT_AREA = ("points", "polyline", "skeleton")
_CUBOID_ATTRIBUTES = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


@dataclass
class _CvatFile:
    classes: list[str] = field(default_factory=list)
    subsets: dict[str, list[LabeledImage]] = field(default_factory=lambda: defaultdict(list))
    """Keyed by the `subset` attribute, or by "" for images that have none."""


def open_cvat(root: Path, files: Sequence[Path], images: Path | None, collector: DiagnosticCollector) -> Dataset:
    """The splits are the subsets of a project, or else the files. Classes keep the order that `<meta>` declares."""
    resolver = ImageResolver(root, images)
    contents = {file: _read_file(file, collector) for file in files}
    records = [image for content in contents.values() for group in content.subsets.values() for image in group]
    declared_classes = [name for content in contents.values() for name in content.classes]
    classes = dict(enumerate(dict.fromkeys([*declared_classes, *enumerate_classes(records, collector).values()]), 1))

    def read_split(split: str, file: Path, subset: str) -> Annotations:
        # A project export stores each subset's images in images/SUBSET.
        directory = images or file.parent / "images"
        has_subdirectories = any((directory / name).is_dir() for name in contents[file].subsets if name)
        prefix = f"{subset}/" if subset and has_subdirectories else ""
        resolved_images = [
            replace(image, path=resolver.find_image([prefix + image.path], file, split))
            for image in contents[file].subsets[subset]
        ]
        return build_annotations(file, resolved_images, classes, collector)

    splits = {}
    for file_split, file in name_splits(files).items():
        subsets = contents[file].subsets
        for subset in subsets:
            if len(files) == 1:
                name = subset or (file_split if len(subsets) == 1 else "other")
            else:
                name = file_split if len(subsets) == 1 else f"{file_split}/{subset or DEFAULT_SPLIT}"
            splits[name] = partial(read_split, name, file, subset)
    return Dataset(root if len(files) > 1 else files[0], "CVAT", splits)


def _read_file(file: Path, collector: DiagnosticCollector) -> _CvatFile:
    content = _CvatFile()
    skipped_types: list[str] = []
    for element in iterate_xml(file, _MAX_CVAT_BYTES, ("meta", "image", "track")):
        if element.tag == "track":
            raise InputError(f'{file}: the "CVAT for video" format is not supported; export "CVAT for images" instead')
        if element.tag == "meta":
            content.classes = [
                normalize_class_name(name)
                for label in element.iterfind("*/labels/label")
                if (name := get_child_text(label, "name"))
                and get_child_text(label, "type") not in ("tag", *_SHAPES_WITHOUT_AREA)
            ]
        elif not element.get("name"):
            collector.report_error("bad-row", file, "this <image> has no name attribute", element.sourceline)
        else:
            image = _read_image(file, element, skipped_types, collector)
            content.subsets[element.get("subset", "")].append(image)
    if not content.subsets:
        raise InputError(f"{file}: a CVAT file must contain <image> elements, but this file has none")
    log_skipped_shapes(file, skipped_types)
    return content


def _read_image(file: Path, element: Element, skipped_types: list[str], collector: DiagnosticCollector) -> LabeledImage:
    shapes = []
    for shape in element.iterchildren("*"):
        if shape.tag in _SHAPES_WITHOUT_AREA:
            skipped_types.append(shape.tag)
        elif shape.tag != "tag" and shape.get("outside") != "1":
            try:
                label = normalize_class_name(_get_attribute(shape, "label"))
                group_id = shape.get("group_id") if shape.tag in ("polygon", "mask") else None
                shapes.append((LabeledObject(label, _compute_bounds(shape), shape.sourceline), group_id))
            except ValueError as error:
                collector.report_error("bad-row", file, str(error), shape.sourceline)
    size = parse_declared_size(element.get("height", ""), element.get("width", ""))
    return LabeledImage(element.get("name"), str(file), merge_groups(shapes), size, element.sourceline)


def _compute_bounds(shape: Element) -> Sequence[float]:
    def parse_attributes(*names: str) -> list[float]:
        return parse_finite_numbers([_get_attribute(shape, name) for name in names])

    [rotation] = parse_finite_numbers([shape.get("rotation", "0")])
    match shape.tag:
        case "box":
            return compute_rotated_bounds(parse_attributes("xtl", "ytl", "xbr", "ybr"), rotation)
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            return compute_ellipse_bounds(x, y, radius_x, radius_y, rotation)
        case "polygon":
            points = _get_attribute(shape, "points")
            return compute_polygon_bounds(parse_finite_numbers(points.replace(";", ",").split(",")))
        case "cuboid":
            return compute_polygon_bounds(parse_attributes(*_CUBOID_ATTRIBUTES))
        case "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            return left, top, left + width, top + height
    raise ValueError(f"<{shape.tag:.40}> is not a CVAT shape")


def _get_attribute(shape: Element, name: str) -> str:
    value: str = shape.get(name, "").strip()
    if not value:
        raise ValueError(f"this <{shape.tag:.40}> has no {name} attribute")
    return value
