"""Builds `Annotations` from per-image records, for the formats that have no image ids."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.files import map_files, pack_paths, read_header
from feedframe.dataframe.values.annotations import MAX_COORDINATE, Annotations, SourceLocations, compute_box_areas
from feedframe.dataframe.values.column_values import compute_offsets
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger


class LabeledObject(NamedTuple):
    label: int | str
    """The class id or class name, as written in the annotation file."""
    box: Sequence[float]
    line: int
    difficult: bool = False
    """A single object with VOC's `difficult` flag."""
    crowd: bool = False
    """A region of many objects: COCO's `iscrowd`, Open Images' `IsGroupOf`."""
    shape: Sequence[float] = ()
    """The values of a YOLO row's polygon or keypoints, if they are requested."""


@dataclass
class LabeledImage:
    path: str
    file: str
    """The annotation file that lists `objects`."""
    objects: list[LabeledObject] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)
    line: int = 0


def parse_finite_numbers(texts: Sequence[str]) -> list[float]:
    """Parse `texts`, or raise `ValueError` for the first one that is not finite or exceeds `MAX_COORDINATE`."""
    with suppress(ValueError):
        values = list(map(float, texts))
        if sum(map(abs, values)) <= MAX_COORDINATE:  # False for NaN.
            return values
    return list(map(_parse_finite_number, texts))


def _parse_finite_number(text: str) -> float:
    with suppress(ValueError):
        if abs(value := float(text)) <= MAX_COORDINATE:
            return value
    raise ValueError(f"{text[:40]!r} is not a number, or exceeds the limit of {MAX_COORDINATE:,}")


def parse_declared_size(height: str, width: str) -> tuple[int, int]:
    """Return (height, width), or (0, 0) if either is not positive, so that the image is measured instead."""
    try:
        sides = [round(side) for side in parse_finite_numbers([height, width])]
    except ValueError:
        return 0, 0
    return (sides[0], sides[1]) if min(sides) > 0 else (0, 0)


def get_image_size(image: LabeledImage) -> tuple[int, int] | InputError:
    """Return the declared (height, width), or else the file's after EXIF orientation, or the error of reading it."""
    if all(image.size):
        return image.size
    return file if isinstance(file := read_header(image.path), InputError) else file.size


def create_image_ids(paths: Sequence[str]) -> pa.Array:
    """Return the file stems, or the relative paths if the stems are not unique."""
    ids = [os.path.splitext(os.path.basename(path))[0] for path in paths]  # noqa: PTH119, PTH122
    if len(set(ids)) < len(ids):
        root = os.path.commonpath([Path(path).parent for path in paths])
        ids = [Path(path).relative_to(root).as_posix() for path in paths]
    return pa.array(ids, pa.string())


def build_annotations(
    origin: Path,
    images: Sequence[LabeledImage],
    classes: Mapping[int, str],
    collector: DiagnosticCollector,
    *,
    is_normalized: bool = False,
) -> Annotations:
    """`classes` maps ids to names, and a label is either. `is_normalized` boxes are fractions of the image size."""
    images = remove_duplicates(images, collector)
    is_size_measured = np.array([not all(image.size) for image in images], bool)
    sizes = np.array([image.size for image in images], np.int64).reshape(-1, 2)
    indices = np.flatnonzero(is_size_measured).tolist()
    for index, size in zip(indices, map_files(get_image_size, [images[index] for index in indices]), strict=True):
        if not isinstance(size, InputError):
            sizes[index] = size
        elif is_normalized and images[index].objects and not collector.is_collecting:  # Inspection reports it later.
            raise InputError(f"{size}. The boxes in {images[index].file} are fractions of this image's size")

    objects = [item for image in images for item in image.objects]
    object_counts = [len(image.objects) for image in images]
    corners = np.array([item.box for item in objects], np.float64).reshape(-1, 2, 2)
    boxes = np.sort(corners, axis=1).reshape(-1, 4)  # A box drawn from right to left has swapped corners.
    if is_normalized:
        boxes *= np.repeat(np.where(sizes > 0, sizes, np.nan)[:, [1, 0, 1, 0]], object_counts, axis=0)
    class_indices = {key: index for index, id_and_name in enumerate(classes.items()) for key in id_and_name}
    paths = [image.path for image in images]
    locations = SourceLocations(
        [image.file for image in images], [image.line for image in images], [item.line for item in objects]
    )
    return Annotations(
        origin=origin,
        classes=tuple(classes.values()),
        category_ids=tuple(classes),
        paths=pack_paths(paths),
        image_ids=create_image_ids(paths),
        sizes=sizes,
        offsets=compute_offsets(object_counts),
        boxes=boxes,
        labels=np.array([class_indices[item.label] for item in objects], np.int64),
        area=compute_box_areas(boxes),
        crowd=np.array([item.crowd or item.difficult for item in objects], bool),
        difficult=np.array([item.difficult for item in objects], bool),
        locations=locations if collector.is_collecting else None,
        is_size_measured=is_size_measured,
        is_normalized=is_normalized,
    )


def normalize_class_name(text: str) -> str:
    """Normalize to NFC, so that composed and decomposed accents denote the same class."""
    return unicodedata.normalize("NFC", text)


def enumerate_classes(images: Sequence[LabeledImage], collector: DiagnosticCollector) -> dict[int, str]:
    """Map ids, starting at 1 as in COCO, to the sorted class names that `images` use."""
    first_uses = {str(item.label): (image.file, item.line) for image in images[::-1] for item in image.objects[::-1]}
    spellings: dict[str, str] = {}
    for name in sorted(first_uses):
        similar_name = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if similar_name != name:
            file, line = first_uses[similar_name]
            message = f"{similar_name!r} and {name!r} are similar, but are read as two classes"
            collector.report_notice("similar-classes", file, message, line)
            if not collector.is_collecting:
                logger.warning("%s, line %d: %s", file, line, message)
    return dict(enumerate(sorted(first_uses), 1))


def remove_duplicates(images: Sequence[LabeledImage], collector: DiagnosticCollector) -> list[LabeledImage]:
    images_by_path: dict[str, LabeledImage] = {}
    for image in images:
        if (previous := images_by_path.get(image.path)) is None:
            images_by_path[image.path] = image
        elif previous.file == image.file and previous.objects != image.objects:
            message = f"{image.path} has two records with different boxes; one starts on line {previous.line}"
            collector.report_error("duplicate-image", image.file, message, image.line)
        elif previous.file == image.file:
            collector.report_notice("duplicate-image", image.path, "listed twice in one split; read once")
        else:
            collector.report_error("duplicate-image", image.file, f"{previous.file} also annotates {image.path}")
    return list(images_by_path.values())
