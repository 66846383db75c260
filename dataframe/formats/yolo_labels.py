"""Reads YOLO's text labels: one file per image and one row per object, in fractions of the image's size."""

import os
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from feedframe.dataframe.formats.annotation_builder import LabeledImage, LabeledObject, parse_finite_numbers
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.formats.paths import find_uncommon_images
from feedframe.dataframe.formats.shape_bounds import Box, compute_polygon_bounds
from feedframe.ops.codecs.image_decoder import find_images
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, read_lines

_MAX_LABEL_BYTES = 16 * MIB
_MAX_NORMALIZED_COORDINATE = 1.5
"""Tools allow boxes to extend slightly beyond the image. Larger values are assumed to be pixels."""
_NON_LABEL_STEMS = ("classes", "labels", "train", "val", "valid", "test")


def find_yolo_images(directory: Path) -> list[str]:
    """Return the images under `directory`. One that Pillow cannot decode is included only if it has a label file."""
    paths = find_images(directory)
    for path in find_uncommon_images(directory, paths):
        if Path(path).suffix.lower() in Image.registered_extensions() or find_label_file(path):
            paths.append(path)
    return sorted(paths)


def find_label_file(image: str, directories: tuple[Path, Path] | None = None) -> str | None:
    """`directories` is an image directory and a label directory that mirrors it, which is tried last."""
    candidates = _get_label_paths(image)
    if directories and candidates[-1].startswith(prefix := f"{directories[0]}{os.sep}"):
        candidates.append(f"{directories[1]}{os.sep}{candidates[-1].removeprefix(prefix)}")
    return next(filter(os.path.isfile, candidates), None)


def require_label_files(origin: Path, images: Sequence[LabeledImage], collector: DiagnosticCollector) -> None:
    if all(image.file == image.path for image in images):
        first_path = images[0].path
        if os.path.exists(first_path):  # noqa: PTH110
            cause = f"the first image's is expected at {' or '.join(_get_label_paths(first_path))}"
        else:
            cause = f"the first image, {first_path}, is missing; specify the image directory (images=, --images)"
        collector.report_error("missing-labels", origin, f"none of the {len(images)} images has a label file; {cause}")


def _get_label_paths(image: str) -> list[str]:
    """Return the candidate paths: with the last image directory replaced by labels/, then beside `image`."""
    adjacent_path = os.path.splitext(image)[0] + ".txt"  # noqa: PTH122
    partitions = (adjacent_path.rpartition(f"{os.sep}{name}{os.sep}") for name in ("images", "JPEGImages"))
    mirrored_paths = [f"{head}{os.sep}labels{os.sep}{tail}" for head, separator, tail in partitions if separator]
    return [*mirrored_paths, adjacent_path]


def _report_unpaired_files(paths: Sequence[str], files: Sequence[str | None], collector: DiagnosticCollector) -> None:
    for path, file in zip(paths, files, strict=True):
        if file is None:
            collector.report_notice("missing-labels", path, "no label file, so the image is read as background")
    image_by_label_file = {Path(file): Path(path) for path, file in zip(paths, files, strict=True) if file}
    for label_directory, images in {file.parent: path.parent for file, path in image_by_label_file.items()}.items():
        # Another split may list the other images of this directory.
        stems = {entry.stem for entry in images.glob("*") if entry.suffix != ".txt"}
        for entry in sorted(label_directory.glob("[!.]*.txt")):
            if entry not in image_by_label_file and entry.stem not in stems and entry.stem not in _NON_LABEL_STEMS:
                collector.report_notice("missing-image", entry, f"no image in {images} has this label file's name")


class LabelReader:
    """Parses rows of a class, a box or polygon, and then optionally a score, a track id, or both.

    A row of even length that ends in 0 or 1 has either a polygon's last y or a track id there. The other rows
    decide which, so each reader is used for one call of `read_images`. Pose rows have `keypoint_value_count`
    values after the box. With the option `masks` or `keypoints`, objects retain those values as their `shape`.
    """

    def __init__(
        self,
        classes: Mapping[int, str],
        keypoint_value_count: int,
        collector: DiagnosticCollector,
        options: DatasetOptions,
    ) -> None:
        self._reads_masks, self._reads_keypoints = options.get("masks"), options.get("keypoints")
        self._classes, self._keypoint_value_count, self._collector = classes, keypoint_value_count, collector
        self._has_polygons = self._has_scored_tracks = False
        self._ambiguous_rows: list[tuple[str, list[LabeledObject], int, list[float]]] = []

    def read_images(self, paths: Sequence[str], directories: tuple[Path, Path] | None = None) -> list[LabeledImage]:
        """Read the labels of the images at `paths`. See `find_label_file` for `directories`."""
        files = [find_label_file(path, directories) for path in paths]
        if self._collector.is_collecting and any(files):
            _report_unpaired_files(paths, files, self._collector)
        pairs = zip(paths, files, strict=True)
        images = [LabeledImage(path, file or path, self._read_file(file) if file else []) for path, file in pairs]
        self._resolve_ambiguous_rows()
        return images

    def _read_file(self, file: str) -> list[LabeledObject]:
        try:
            lines = read_lines(file, _MAX_LABEL_BYTES)
        except InputError as error:
            self._collector.report_file_error(file, error)
            return []
        objects: list[LabeledObject] = []
        for line, text in lines:
            try:
                label, *values = parse_finite_numbers(text.split())
                if label not in self._classes:
                    class_range = f"{min(self._classes)} to {max(self._classes)}"
                    raise ValueError(f"class {label:g} is not among the dataset's classes, {class_range}")
                coordinates = values if len(values) == 4 else self._select_coordinates(values)
                box = _compute_bounds(coordinates)
                if len(coordinates) == len(values) > 4:
                    if values[-1] in (0, 1) and 0 <= values[-2] <= 1:
                        self._ambiguous_rows.append((file, objects, len(objects), values))
                    else:
                        self._has_polygons = True
                shape = self._select_shape(values, coordinates) if self._reads_masks or self._reads_keypoints else ()
                objects.append(LabeledObject(int(label), box, line, False, False, shape))
            except ValueError as error:
                self._collector.report_error("bad-row", file, str(error), line)
        return objects

    def _select_shape(self, values: list[float], coordinates: list[float]) -> Sequence[float]:
        if self._reads_masks:
            return array("d", coordinates) if len(coordinates) > 4 else ()
        if not 0 <= len(values) - 4 - self._keypoint_value_count <= 2:
            raise ValueError(
                f"kpt_shape requires a box and {self._keypoint_value_count} keypoint values, "
                f"but the row has {len(values)} numbers after the class"
            )
        return array("d", values[4 : 4 + self._keypoint_value_count])

    def _resolve_ambiguous_rows(self) -> None:
        for file, objects, index, values in reversed(self._ambiguous_rows):
            if self._has_scored_tracks and not self._has_polygons:
                shape = objects[index].shape[:-2] if len(values) > 6 else ()
                objects[index] = objects[index]._replace(box=_compute_bounds(values[:-2]), shape=shape)
            elif len(values) == 6 and self._has_scored_tracks == self._has_polygons:
                message = (
                    f"this row is either a triangle or a box with a score and track id {values[-1]:g}; "
                    "remove the last two columns, or repeat the triangle's first point"
                )
                self._collector.report_error("bad-row", file, message, objects.pop(index).line)

    def _select_coordinates(self, values: list[float]) -> list[float]:
        value_count = len(values)
        if value_count < 4:
            raise ValueError(
                "expected a class followed by x, y, width and height or by polygon points, "
                f"but the row has {value_count} numbers after the class"
            )
        if self._keypoint_value_count and 0 <= value_count - 4 - self._keypoint_value_count <= 2:
            return values[:4]
        last_value = values[-1]
        visibilities = values[6::3] if value_count % 3 == 1 else []
        if visibilities and set(visibilities) <= {0, 1, 2} and (value_count % 2 or 2 in visibilities):
            raise ValueError("this row has keypoints; declare their kpt_shape in a data.yaml")
        if value_count % 2:
            if not (0 <= last_value <= 1 or (last_value.is_integer() and last_value >= -1)):
                raise ValueError(f"the last column, {last_value:g}, is neither a score nor a track id")
            return values[:-1]
        is_track_id = (last_value > _MAX_NORMALIZED_COORDINATE or last_value == -1) and last_value.is_integer()
        if is_track_id and 0 <= values[-2] <= 1:
            self._has_scored_tracks = True
            return values[:-2]
        return values


def _compute_bounds(values: list[float]) -> Box:
    if max(values) > _MAX_NORMALIZED_COORDINATE or min(values) < -_MAX_NORMALIZED_COORDINATE:
        largest = max(values, key=abs)
        raise ValueError(f"{largest:g} looks like pixels; YOLO's coordinates are fractions of the image's size")
    if len(values) == 4:
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return compute_polygon_bounds(values)
