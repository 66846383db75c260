"""Reads YOLO dataset configurations: data.yaml (Ultralytics, Roboflow) and .data (darknet, CVAT)."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from feedframe.dataframe.formats.dataset_splits import SPLIT_PATTERN, Dataset, Reader, sort_splits
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.files import MAX_NESTING_DEPTH
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.formats.paths import infer_mapping
from feedframe.dataframe.formats.yolo_classes import read_class_names
from feedframe.dataframe.formats.yolo_labels import LabelReader, require_label_files
from feedframe.dataframe.formats.yolo_paths import SplitLocator, find_yaml_roots
from feedframe.dataframe.formats.yolo_shapes import KeypointLayout, build_yolo_annotations, parse_keypoint_layout
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, read_lines, read_text

_MAX_ALIAS_COUNT = 100
_MAX_CLASS_COUNT = 100_000
_NULL_SCALARS = ("", "~", "null", "Null", "NULL", "None")
_ROBOFLOW_SPLITS = ("train", "valid", "test")
_ROBOFLOW_PREFIX = re.compile(rf"^\.\./(?=({'|'.join(_ROBOFLOW_SPLITS)})/)")


def open_yaml(file: Path, images: Path | None, collector: DiagnosticCollector, options: DatasetOptions) -> Dataset:
    """Only path and class keys are read, so `download:` is never executed."""
    config = read_yaml(file)
    declared_root = config.get("path")
    roots = find_yaml_roots(file, declared_root if isinstance(declared_root, str) else None)
    classes = _parse_classes(file, config.get("names"), config.get("nc"), [*roots, file.parent])
    keypoint_shape = _parse_strings(file, "kpt_shape", config.get("kpt_shape", []))
    dimensions = [_parse_count(file, "kpt_shape", text) for text in keypoint_shape[:2]]
    keypoint_value_count = math.prod(dimensions) if dimensions else 0
    entries, roots = _get_split_entries(file, config), [images] if images else roots
    if "roboflow" in config and any(os.path.isdir(roots[0] / name) for name in _ROBOFLOW_SPLITS):  # noqa: PTH112
        # Roboflow's ../train/images is inside the export, even if the parent directory has one too.
        entries = {split: [_ROBOFLOW_PREFIX.sub("", entry) for entry in values] for split, values in entries.items()}
    locator = SplitLocator(file, entries, roots, is_explicit=images is not None)
    layout = parse_keypoint_layout(file, config, options)
    return Dataset(file, "YOLO", _create_readers(locator, classes, keypoint_value_count, collector, options, layout))


def open_darknet(file: Path, images: Path | None, collector: DiagnosticCollector, options: DatasetOptions) -> Dataset:
    pairs = (text.partition("=") for _, text in read_lines(file, MIB) if text[0] not in "#;")
    values = ((key.strip(), value.partition(" #")[0].strip().strip("\"'")) for key, _, value in pairs)
    config = {key: value for key, value in values if value}
    roots = [file.parent, file.parent.parent]  # darknet runs in the parent of data/ or cfg/.
    classes = _parse_classes(file, config.get("names"), config.get("classes"), roots)
    entries = _get_split_entries(file, config)
    locator = SplitLocator(file, entries, [images, *roots] if images else roots, is_explicit=bool(images))
    layout = parse_keypoint_layout(file, {}, options)
    return Dataset(file, "darknet", _create_readers(locator, classes, 0, collector, options, layout))


def read_yaml(file: Path) -> dict[str, Any]:
    """Parse all scalars as strings, so that `no`, `1` and `007` are valid class names."""
    import yaml

    text = read_text(file, MIB)
    depth = alias_count = 0
    try:
        for event in yaml.parse(text, yaml.CBaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            alias_count += isinstance(event, yaml.AliasEvent)
            if depth > MAX_NESTING_DEPTH or alias_count > _MAX_ALIAS_COUNT:
                raise InputError(f"{file}: exceeds {MAX_NESTING_DEPTH} levels or {_MAX_ALIAS_COUNT} aliases")
        config = yaml.load(text, yaml.CBaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{file}: not valid YAML: {cause}") from None
    if not isinstance(config, dict):
        raise InputError(f"{file}: a dataset's YAML must be a mapping with keys such as train:, val: and names:")
    return {key: value for key, value in config.items() if value not in _NULL_SCALARS}


def _get_split_entries(file: Path, config: Mapping[str, Any]) -> dict[str, list[str]]:
    """Map each split, training first, to its directories and lists."""
    splits = sort_splits(key for key, value in config.items() if SPLIT_PATTERN.fullmatch(key) and value)
    if not splits:
        raise InputError(f"{file}: no splits are declared; add a train, val or test entry")
    return {split: _parse_strings(file, split, config[split]) for split in splits}


def _create_readers(
    locator: SplitLocator,
    classes: Mapping[int, str],
    keypoint_value_count: int,
    collector: DiagnosticCollector,
    options: DatasetOptions,
    layout: KeypointLayout | None,
) -> dict[str, Reader]:
    def read_split(split: str) -> Annotations:
        images = LabelReader(classes, keypoint_value_count, collector, options).read_images(locator.find_images(split))
        require_label_files(locator.file, images, collector)
        return build_yolo_annotations(locator.file, images, classes, collector, options, layout)

    return {split: partial(read_split, split) for split in locator.entries}


def _parse_strings(file: Path, key: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise InputError(f"{file}: {key} must be one value or a flat list of them")
    return [item.strip() for item in values]


def _parse_count(file: Path, key: str, text: Any) -> int:
    if not isinstance(text, str) or not text.isdecimal() or len(text) > 9 or int(text) > _MAX_CLASS_COUNT:
        actual = repr(text[:40]) if isinstance(text, str) else "a collection"
        raise InputError(f"{file}: {key} must be a non-negative integer up to {_MAX_CLASS_COUNT:,}, but is {actual}")
    return int(text)


def _parse_classes(file: Path, names: Any, count: Any, roots: Sequence[Path]) -> dict[int, str]:
    count = None if count is None else _parse_count(file, "the class count", count)
    if isinstance(names, dict):
        class_ids = [_parse_count(file, "a key of names", key) for key in names]
        classes = dict(sorted(zip(class_ids, _parse_strings(file, "names", list(names.values())), strict=True)))
    elif isinstance(names, str):
        if not (mapping := infer_mapping([names], roots) or infer_mapping([names], [file.parent], is_explicit=True)):
            raise InputError(f"{file}: cannot find the class list {names[:200]}, starting from {file.parent}")
        classes = dict(enumerate(read_class_names(mapping.resolve(names), count)))
    else:
        classes = dict(enumerate(_parse_strings(file, "names", names) if names else map(str, range(count or 0))))
    if not classes:
        raise InputError(f"{file}: no classes are declared; add a names entry")
    if count not in (None, len(classes)):
        raise InputError(f"{file}: the class count is {count}, but names has {len(classes)} entries")
    return classes
