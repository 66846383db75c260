"""Detects the format of a dataset from its file or directory."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from feedframe.dataframe.formats.archives import resolve_archive_path
from feedframe.dataframe.formats.coco import open_coco
from feedframe.dataframe.formats.csv_boxes import BOX_HEADER, open_csv_boxes
from feedframe.dataframe.formats.cvat import open_cvat
from feedframe.dataframe.formats.dataset_splits import Dataset, Reader, get_split_template
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.files import file_contains
from feedframe.dataframe.formats.image_sizes import attach_image_policy
from feedframe.dataframe.formats.labelme import MAX_LABELME_BYTES, open_labelme
from feedframe.dataframe.formats.options import CSV_OPTIONS, SHAPE_OPTIONS, DatasetOptions, validate_options
from feedframe.dataframe.formats.voc import open_voc
from feedframe.dataframe.formats.xml_files import read_root_tag
from feedframe.dataframe.formats.yolo import open_darknet, open_yaml
from feedframe.dataframe.formats.yolo_classes import open_class_lists
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.codecs.image_decoder import is_visible_directory
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger

_Opener = Callable[..., Dataset]
"""Takes the root directory, the annotation files, the image directory or None, and a `DiagnosticCollector`."""

_MAX_SEARCH_DEPTH = 3
_SUPPORTED_FORMATS = (
    "COCO or LabelMe JSON, Pascal VOC or CVAT XML, a YOLO data.yaml or classes.txt, a darknet .data or a CSV of boxes"
)
_COCO_KEY = rb'"file_name"'
_LABELME_KEY = rb'"shapes"\s*:'
_YAML_KEY = rb"(?m)^\W{0,3}(train|val|valid|validation|test)\W{0,2}:"
_JSON_END = rb"[}\]]\s*\Z"
_STANDARD_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "obj.data")


def _create_single_file_opener(open_file: Callable[..., Dataset]) -> _Opener:
    def open_files(root: Path, files: Sequence[Path], *arguments: Any) -> Dataset:
        min_depth = min(len(file.parts) for file in files)
        files = [file for file in files if len(file.parts) == min_depth]
        files = [file for file in files if file.name in _STANDARD_NAMES] or files
        if len(files) > 1:
            raise InputError(f"{root} contains multiple datasets; pass one of {', '.join(map(str, files[:8]))}")
        return open_file(files[0], *arguments)

    return open_files


def _select_voc_files(files: list[Path]) -> list[Path]:
    return _select_by_directory(files, lambda file: read_root_tag(file) == "annotation")


def _select_cvat_files(files: list[Path]) -> list[Path]:
    return sorted(filter(_is_cvat, set(files) - set(_select_voc_files(files))))


def _select_labelme_files(files: list[Path]) -> list[Path]:
    """A complete JSON file without "shapes" belongs to another tool."""
    candidates = _select_by_directory(files, _is_labelme)
    return [file for file in candidates if file_contains(file, _LABELME_KEY) or not file_contains(file, _JSON_END)]


def _select_by_directory(files: list[Path], is_match: Callable[[Path], bool]) -> list[Path]:
    """Select all `files` in a directory that has a match, so that a corrupt one is reported, not skipped."""
    directories: set[Path] = set()
    for file in files:
        if file.parent not in directories and file.is_file() and is_match(file):
            directories.add(file.parent)
    return [file for file in files if file.parent in directories]


def _select_by_content(pattern: bytes, files: list[Path]) -> list[Path]:
    return [file for file in files if file_contains(file, pattern)]


def _select_split_files(pattern: bytes, files: list[Path]) -> list[Path]:
    # COCO stores caption and keypoint files beside its instance files.
    instances = [file for file in files if file.name.startswith("instances_")]
    matches = instances or [file for file in files if ".coco." in file.name or file_contains(file, pattern)]
    # A truncated train.csv must be reported, or test.csv would be read as the entire dataset.
    templates = set(map(get_split_template, matches))
    siblings = (file for file in files if get_split_template(file) in templates)
    return sorted({*matches, *filter(_is_empty_or_truncated, siblings)})


def _is_empty_or_truncated(file: Path) -> bool:
    is_truncated = file.suffix == ".json" and not file_contains(file, _JSON_END)
    return is_truncated or not file_contains(file, rb"\S")


def _is_cvat(file: Path) -> bool:
    return file.is_file() and read_root_tag(file) == "annotations"


def _is_labelme(file: Path) -> bool:
    is_candidate = file.stat().st_size <= MAX_LABELME_BYTES and not file_contains(file, _COCO_KEY)
    return is_candidate and file_contains(file, _LABELME_KEY) and file_contains(file, rb'"imagePath"')


class _Format(NamedTuple):
    kind: str
    """The suffix or complete name of the format's files."""
    select_files: Callable[[list[Path]], list[Path]]
    open_files: _Opener
    """The openers of CSV files and of the formats with masks and keypoints also take `DatasetOptions`."""
    is_variant: Callable[[Path], bool] | None = None
    """Recognizes a file of this format if an earlier format has the same `kind`."""

    @property
    def has_shapes(self) -> bool:
        """Whether masks and keypoints can be read, as from COCO and YOLO files."""
        return self.kind not in (".xml", ".csv") and self.is_variant is None


_FORMATS = (
    _Format(".yaml", partial(_select_by_content, _YAML_KEY), _create_single_file_opener(open_yaml)),
    _Format(".data", partial(_select_by_content, rb"\b(train|valid)[ \t]*="), _create_single_file_opener(open_darknet)),
    _Format(".json", partial(_select_split_files, _COCO_KEY), open_coco),
    _Format(".xml", _select_voc_files, open_voc),
    _Format(".csv", partial(_select_split_files, BOX_HEADER), open_csv_boxes),
    _Format("classes.txt", partial(_select_by_content, rb"\S"), open_class_lists),
    _Format(".xml", _select_cvat_files, open_cvat, _is_cvat),
    _Format(".json", _select_labelme_files, open_labelme, _is_labelme),
)
"""In order of precedence, for a directory that contains multiple formats."""
_KINDS = {format_.kind: format_.kind for format_ in _FORMATS}
_KINDS |= {".yml": ".yaml", ".tsv": ".csv", "_darknet.labels": "classes.txt"}


def open_dataset(
    path: StrPath,
    images: StrPath | None = None,
    collector: DiagnosticCollector | None = None,
    **options: Unpack[DatasetOptions],
) -> Dataset:
    """Detect the format and splits of a dataset. `path` and `images` may be .zip files, or paths into them."""
    validate_options(options)
    dataset = _find_dataset(path, images, collector or DiagnosticCollector(), options)
    absolute_paths = Path(path).absolute(), None if images is None else Path(images).absolute()

    def read_split(name: str, reader: Reader) -> Annotations:
        return attach_image_policy(reader(), options, partial(_read_other_splits, *absolute_paths, options, name))

    splits = {name: partial(read_split, name, reader) for name, reader in dataset.splits.items()}
    views = {name: partial(read_split, name, reader) for name, reader in dataset.views.items()}
    return replace(dataset, splits=splits, views=views)


def _read_other_splits(path: Path, images: Path | None, options: DatasetOptions, split: str) -> Iterator[Annotations]:
    """Yield the readable splits except `split`. Reopens the dataset, so that frames retain no reader state."""
    options = options | DatasetOptions(masks=False, keypoints=False)
    with suppress(InputError):
        dataset = _find_dataset(path, images, DiagnosticCollector(is_collecting=True), options)
        for name in dataset.split_names:
            with suppress(InputError):
                if name != split:
                    yield dataset.read(name)


def _find_dataset(
    path: StrPath, images: StrPath | None, collector: DiagnosticCollector, options: DatasetOptions
) -> Dataset:
    source = resolve_archive_path(path)
    if not source.exists():
        raise InputError(f"{path}: No such file or directory")
    image_directory = None if images is None else resolve_archive_path(images)
    if image_directory is not None and not image_directory.is_dir():
        raise InputError(f"Cannot read the images of {path}: {images} is not a directory")
    if source.is_dir():
        root, (format_, files) = source, _search_directory(source, path)
    else:
        root, format_, files = source.parent, _identify_format(source, path), [source]
    if not format_.has_shapes and (shape_names := [name for name in SHAPE_OPTIONS if options.get(name)]):
        raise InputError(f"{shape_names[0]}=True needs COCO or YOLO annotations, but they are in {files[0]}")
    if format_.kind == ".csv":
        return format_.open_files(root, files, image_directory, collector, options)
    if unused_names := [name for name in CSV_OPTIONS if options.get(name) is not None]:
        raise InputError(f"{unused_names[0]} applies only to a CSV of boxes, but the annotations are in {files[0]}")
    return format_.open_files(root, files, image_directory, collector, *([options] if format_.has_shapes else []))


def _get_kind(name: str) -> str | None:
    return _KINDS.get(name) or _KINDS.get("." + name.rpartition(".")[2].lower())


def _identify_format(file: Path, path: StrPath) -> _Format:
    for format_ in _FORMATS[::-1]:
        if format_.kind == _get_kind(file.name) and (format_.is_variant is None or format_.is_variant(file)):
            return format_
    raise InputError(f"{path}: unrecognized file name; expected {_SUPPORTED_FORMATS}")


def _search_directory(root: Path, path: StrPath) -> tuple[_Format, list[Path]]:
    candidates = defaultdict(list)
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        is_deepest = len(Path(parent).parts) - len(root.parts) == _MAX_SEARCH_DEPTH
        subdirectories[:] = [] if is_deepest else filter(is_visible_directory, subdirectories)
        for name in names:
            if name[0] != "." and (kind := _get_kind(name)):
                candidates[kind].append(Path(parent, name))
        if parent == str(root) and (configs := [file for file in candidates[".yaml"] if file.name in _STANDARD_NAMES]):
            return _FORMATS[0], configs
    selections = ((format_, format_.select_files(sorted(candidates[format_.kind]))) for format_ in _FORMATS)
    matches = [(format_, files) for format_, files in selections if files]
    if not matches:
        raise InputError(f"{path}: found no annotations; expected {_SUPPORTED_FORMATS}")
    if len(matches) > 1 and all(file.name == "classes.txt" for file in root.rglob("*.txt")):
        # Without label files, classes.txt is only the class list of another format.
        matches = [match for match in matches if match[0].kind != "classes.txt"]
    if len(matches) > 1:
        message = "%s contains multiple annotation formats; reading %s. To read another, pass a file such as %s"
        logger.warning(message, path, matches[0][1][0], matches[1][1][0])
    return matches[0]
