"""Reads detections from a COCO results list, or from a COCO dataset whose annotations have scores."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.formats.files import decode_json, read_json_bytes
from feedframe.dataframe.values.annotations import MAX_COORDINATE, Annotations
from feedframe.detector.evaluation.class_matching import UNSCORED, pair_classes
from feedframe.detector.evaluation.coco_results import SCORE, WRITTEN_RESULTS, ResultRecord, ResultRows
from feedframe.detector.evaluation.overlaps import MATCH_IOU, find_best_overlaps
from feedframe.detector.evaluation.shape_scoring import (
    DetectionShapes,
    ShapeFields,
    ShapeMetric,
    ShapeRecord,
    pack_shapes,
    remove_derived_box,
)
from feedframe.detector.models.coco_names import COCO_CATEGORY_IDS
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.validation import require_choice

IdScheme = Literal["dataset", "zero-based", "one-based", "coco"]

_SCHEME_DESCRIPTIONS: dict[IdScheme, str] = {
    "dataset": "the dataset's own ids",
    "zero-based": "file stems and class indices, as in YOLOv5",
    "one-based": "file stems and class indices plus 1, as in Ultralytics",
    "coco": "file stems and COCO's category ids, 1 to 90",
}
_SAMPLE_SIZE = 1000
"""The number of highest-scoring detections that are matched with the objects to compare two id schemes."""
_MISSING = -1

type _Indices = NDArray[np.int64]
type _IndexPair = tuple[_Indices, _Indices]
"""The image index and the class index of each record."""


class _Record(ResultRecord, gc=False):
    file_name: str | None = None


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str


class _Category(msgspec.Struct, gc=False):
    id: int | str
    name: str | int


class _ResultsDataset[Record](msgspec.Struct, gc=False):
    annotations: list[Record]
    images: list[_Image] = []
    categories: list[_Category] = []
    image_folder: str | None = None


def read_results(
    path: StrPath,
    annotations: Annotations,
    id_scheme: IdScheme | None,
    class_map: Mapping[str, str] | None,
    metric: ShapeMetric | None,
) -> tuple[list[ResultRows], list[DetectionShapes]]:
    """Return the rows of each image of `annotations` and, with a `metric`, their shapes. See `load_results`."""
    if id_scheme is not None:
        require_choice("id_scheme", id_scheme, get_args(IdScheme))
    content = read_json_bytes(path)
    try:
        record_type: Any = ShapeRecord if metric else _Record
        results: Any = decode_json(path, content, list[record_type] | _ResultsDataset[record_type])  # type: ignore[arg-type]
    except msgspec.ValidationError as error:
        raise InputError(
            f'{path} is not a COCO results file, a JSON list of {{"image_id", "category_id", "bbox", '
            f'"score"}}, or a COCO dataset with such "annotations": {error}'
        ) from None
    if isinstance(results, list):
        results = _ResultsDataset(results)
    shapes = _read_shapes(path, results.annotations, metric) if metric else []
    values = _read_values(path, results.annotations)
    if results.images and results.categories and id_scheme is None:
        images = _match_images(Path(path), results, annotations)
        labels = _match_categories(path, results, annotations, class_map)
    elif class_map:
        raise InputError(f"class_map (--class-map) maps class names, but {path} is read by category id")
    else:
        id_scheme = id_scheme or ("dataset" if WRITTEN_RESULTS.match(content) else None)
        images, labels = _resolve_ids(path, results.annotations, values, annotations, id_scheme)
    order = np.argsort(images, kind="stable")
    starts = np.searchsorted(images[order], np.arange(1, len(annotations)))
    rows = np.split(np.column_stack([values, labels])[order], starts)
    if metric is None:
        return rows, []
    for index, (fields, size) in enumerate(zip(shapes, annotations.sizes[images].tolist(), strict=True)):
        with _attribute_error_to_record(path, index):
            metric.resolve_mask(fields, size)
    return rows, np.split(pack_shapes(shapes)[order], starts)


@contextmanager
def _attribute_error_to_record(path: StrPath, index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{path}: record {index}: {error}") from None


def _read_shapes(path: StrPath, records: Sequence[ShapeRecord], metric: ShapeMetric) -> list[ShapeFields]:
    """Return the shape of each record, and give each record without a box that of its shape."""
    shapes = []
    for index, record in enumerate(records):
        with _attribute_error_to_record(path, index):
            shapes.append(fields := metric.convert_record(record))
            if len(record.bbox) not in (0, 4):
                raise ValueError(f"a bbox must be [x, y, width, height], not {list(record.bbox)}")
        if record.bbox:
            remove_derived_box(fields)
        else:
            record.bbox = fields["bbox"]
    return shapes


def _read_values(path: StrPath, records: Sequence[_Record]) -> NDArray[np.float64]:
    """Return an (n, 5) array of x, y, width, height and score."""
    values = np.fromiter(((*record.bbox, record.score) for record in records), (np.float64, 5), len(records))
    is_valid = (np.abs(values) <= MAX_COORDINATE).all(axis=1) & (values[:, 2:4] >= 0).all(axis=1)
    if len(invalid := np.flatnonzero(~is_valid)):
        raise InputError(
            f"{path}: record {invalid[0]} needs a finite score and a bbox of [x, y, width, height] with no "
            f"negative size, not {records[invalid[0]].score} and {list(records[invalid[0]].bbox)}"
        )
    return values


class _IdColumn:
    """One id field of all records, encoded so that each distinct id is looked up once."""

    def __init__(self, records: Sequence[_Record], field: str) -> None:
        codes: dict[int | str, int] = {}
        self._codes = np.array([codes.setdefault(getattr(record, field), len(codes)) for record in records], np.int64)
        self.distinct_ids = list(map(str, codes))

    def look_up(self, index_by_id: Mapping[str, int]) -> _Indices:
        """Return the index of each record's id, or `_MISSING`."""
        return np.array([index_by_id.get(id_, _MISSING) for id_ in self.distinct_ids], np.int64)[self._codes]


def _index_ids(ids: Sequence[object]) -> dict[str, int]:
    return {str(id_): index for index, id_ in enumerate(ids)}


def _index_category_ids(annotations: Annotations) -> dict[str, int]:
    """Include the ids from before `map_classes`. A dropped class has an index past the end, which is not scored."""
    labels: dict[str | None, int] = {name: label for label, name in enumerate(annotations.classes)}
    former_labels = {
        str(former.category_id): labels.get(former.new_name, len(annotations.classes))
        for former in annotations.former_classes
    }
    return former_labels | _index_ids(annotations.category_ids)


def _resolve_ids(
    path: StrPath,
    records: Sequence[_Record],
    values: NDArray[np.float64],
    annotations: Annotations,
    id_scheme: IdScheme | None,
) -> _IndexPair:
    """Return the image and class index of each record. Without `id_scheme`, raise if another scheme fits better."""
    image_ids, category_ids = _IdColumn(records, "image_id"), _IdColumn(records, "category_id")
    # Ultralytics adds "file_name" to each record, and takes "image_id" from its stem.
    is_from_ultralytics = all(
        record.file_name and str(record.image_id) in _get_stem_ids(record.file_name)
        for record in records[:_SAMPLE_SIZE]
    )
    by_id = image_ids.look_up(_index_ids(annotations.list_image_ids()))
    by_stem = image_ids.look_up(_index_stems(annotations))
    stem_images = by_id if _MISSING in by_stem else by_stem
    dataset_images = stem_images if is_from_ultralytics or _MISSING in by_id else by_id
    class_count = len(annotations.classes)
    coco_ids = COCO_CATEGORY_IDS if class_count == len(COCO_CATEGORY_IDS) else []
    indices_by_scheme: dict[IdScheme, _IndexPair] = {
        "dataset": (dataset_images, category_ids.look_up(_index_category_ids(annotations))),
        "zero-based": (stem_images, category_ids.look_up(_index_ids(range(class_count)))),
        "one-based": (stem_images, category_ids.look_up(_index_ids(range(1, class_count + 1)))),
        "coco": (stem_images, category_ids.look_up(_index_ids(coco_ids))),
    }
    valid_schemes = [name for name, pair in indices_by_scheme.items() if all(_MISSING not in column for column in pair)]
    is_zero_based = annotations.category_ids == tuple(range(class_count))
    prefers_one_based = is_from_ultralytics and is_zero_based and "one-based" in valid_schemes
    scheme: IdScheme = id_scheme or ("one-based" if prefers_one_based else "dataset")
    images, labels = indices_by_scheme[scheme]
    if scheme not in valid_schemes:
        field, indices = ("image_id", images) if _MISSING in images else ("category_id", labels)
        dataset_ids = annotations.list_image_ids() if field == "image_id" else annotations.category_ids
        raise InputError(
            f"{path} has the {field} {getattr(records[int(indices.argmin())], field)}, which matches nothing "
            f"in {annotations.origin} when read as {_SCHEME_DESCRIPTIONS[scheme]}. The dataset has ids "
            f"such as {', '.join(map(str, dataset_ids[:5]))}{_recommend_schemes(valid_schemes)}"
        )
    if id_scheme is not None:
        return images, labels
    is_better = partial(_is_better_match, default=(images, labels), values=values, annotations=annotations)
    if better_schemes := [name for name in valid_schemes if is_better(indices_by_scheme[name])]:
        raise InputError(
            f"the ids in {path} are ambiguous: id_scheme={better_schemes[0]!r} matches over twice as many boxes "
            f"to an object of their class as {scheme!r}{_recommend_schemes([*better_schemes, scheme])}"
        )
    return images, labels


def _recommend_schemes(schemes: Sequence[IdScheme]) -> str:
    options = "; ".join(f"{name!r} for {_SCHEME_DESCRIPTIONS[name]}" for name in schemes)
    return options and f". Specify the file's ids with id_scheme= (--id-scheme): {options}"


def _get_stem_ids(file_name: str) -> set[str]:
    """YOLO tools use the stem as the image id, and write a numeric one as an integer."""
    stem = os.path.splitext(os.path.basename(file_name))[0]  # noqa: PTH119, PTH122
    return {stem, stem.lstrip("0") or "0"} if stem.isdecimal() else {stem}


def _index_stems(annotations: Annotations) -> dict[str, int]:
    """Map each stem id to its image index, or to `_MISSING` if multiple images have it."""
    index_by_id: dict[str, int] = {}
    for index, path in enumerate(annotations.paths.to_pylist()):
        for id_ in _get_stem_ids(path):
            index_by_id[id_] = _MISSING if id_ in index_by_id else index
    return index_by_id


def _is_better_match(
    candidate: _IndexPair, default: _IndexPair, values: NDArray[np.float64], annotations: Annotations
) -> bool:
    """Return whether the records that differ match over twice as many objects under `candidate` as `default`."""
    differing = np.flatnonzero((candidate[0] != default[0]) | (candidate[1] != default[1]))
    sample = differing[np.argsort(-values[differing, SCORE], kind="stable")[:_SAMPLE_SIZE]]

    def count_hits(images: _Indices, labels: _Indices) -> int:
        images, rows = images[sample], np.column_stack([values[sample], labels[sample]])
        overlaps = (find_best_overlaps(annotations, image, rows[images == image]) for image in set(images.tolist()))
        return sum(int(np.count_nonzero(ious >= MATCH_IOU)) for _, ious in overlaps)

    return count_hits(*candidate) > 2 * count_hits(*default)


def _look_up_declared(
    path: StrPath, records: Sequence[_Record], field: str, declared: Sequence[_Image | _Category]
) -> _Indices:
    """Return the index into `declared` of each record's `field`."""
    index_by_id = _index_ids([entry.id for entry in declared])
    if len(index_by_id) < len(declared):
        ((repeated_id, _),) = Counter(str(entry.id) for entry in declared).most_common(1)
        raise InputError(f"{path} declares the {field} {repeated_id} more than once")
    indices = _IdColumn(records, field).look_up(index_by_id)
    if _MISSING in indices:
        undeclared_id = getattr(records[int(indices.argmin())], field)
        raise InputError(f"{path} uses the {field} {undeclared_id} without declaring it")
    return indices


def _match_images(path: Path, results: _ResultsDataset[Any], annotations: Annotations) -> _Indices:
    """Return the dataset's image index for each record, by the longest common path suffix."""
    declared_indices = _look_up_declared(path, results.annotations, "image_id", results.images)
    image_paths = annotations.paths.to_pylist()
    # Indexing every suffix makes each lookup independent of the image count.
    images_by_suffix: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, image_path in enumerate(image_paths):
        parts = tuple(os.path.normpath(image_path).split(os.sep))  # noqa: PTH206
        for start in range(len(parts)):
            images_by_suffix[parts[start:]].append(index)
    directory = path.resolve().parent / (results.image_folder or "")
    matches = np.full(len(results.images), _MISSING)
    file_name_by_match: dict[int, str] = {}
    for index in np.unique(declared_indices).tolist():
        file_name = results.images[index].file_name.replace("\\", "/")
        parts = tuple(os.path.normpath(directory / file_name).split(os.sep))  # noqa: PTH206
        candidates = next(filter(None, (images_by_suffix.get(parts[start:]) for start in range(len(parts)))), [])
        if len(candidates) == 1 and _have_different_sizes(directory / file_name, image_paths[candidates[0]]):
            candidates = []  # Another split may use the same file names.
        if len(candidates) != 1 or file_name_by_match.setdefault(candidates[0], file_name) != file_name:
            cause = "does not identify one image" if candidates else "matches no image"
            raise InputError(
                f"{path}: the file_name {file_name!r} {cause} of {annotations.origin}. If both files use "
                "the same image and category ids, pass id_scheme='dataset' (--id-scheme)"
            )
        matches[index] = candidates[0]
    return matches[declared_indices]


def _have_different_sizes(first: Path, second: str) -> bool:
    """Return False unless both files exist."""
    with suppress(OSError, ValueError):
        return first.stat().st_size != Path(second).stat().st_size
    return False


def _match_categories(
    path: StrPath, results: _ResultsDataset[Any], annotations: Annotations, class_map: Mapping[str, str] | None
) -> _Indices:
    """Return the dataset's class index for each record, matched by name, or `UNSCORED`."""
    names = [str(category.name) for category in results.categories]
    matches = pair_classes(names, annotations, class_map)
    labels = matches[_look_up_declared(path, results.annotations, "category_id", results.categories)]
    # Some tools declare only the classes that they detected, so a missing class alone is no error.
    missing = [annotations.classes[label] for label in np.setdiff1d(annotations.labels, matches)]
    if missing and UNSCORED in labels and not class_map:
        unknown = [name for name, match in zip(names, matches, strict=True) if match == UNSCORED]
        raise InputError(
            f"{path} has no category for the dataset's classes {', '.join(missing)}, but has "
            f"{', '.join(unknown)}. Map them with class_map={{file's name: dataset's name}} (--class-map)"
        )
    return labels
