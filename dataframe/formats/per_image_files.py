"""Assembles a dataset from one annotation file per image, as Pascal VOC and LabelMe store it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from feedframe.dataframe.formats.annotation_builder import LabeledImage, build_annotations, enumerate_classes
from feedframe.dataframe.formats.dataset_splits import DEFAULT_SPLIT, SPLIT_PATTERN, Dataset, group_by_split
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.image_resolver import ImageResolver
from feedframe.dataframe.formats.paths import get_image_stem, split_path
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import read_lines

_PRESENCE_FLAG = re.compile(r"\s+(-1|0|1)$")
"""The last column of a per-class list such as cat_train.txt."""


def open_per_image_files(
    format_name: str,
    read_file: Callable[[Path], LabeledImage],
    root: Path,
    files: Sequence[Path],
    images: Path | None,
    collector: DiagnosticCollector,
) -> Dataset:
    """The splits are the lists in ImageSets/Main, else directories such as train/, else lists in `root`."""
    resolver = ImageResolver(root, images)

    @cache
    def read_records() -> dict[Path, LabeledImage]:
        """Read the files of all splits, since the class indices depend on all their class names."""
        records = {}
        for file in files:
            try:
                records[file] = read_file(file)
            except InputError as error:
                collector.report_file_error(file, error)
        return records

    def read_split(split: str, split_files: Sequence[Path]) -> Annotations:
        records, resolved_images = read_records(), []
        for file in filter(records.__contains__, split_files):
            name = records[file].path
            # Renaming an image together with its annotation file leaves the declared name stale.
            is_current = get_image_stem(name.replace("\\", "/").rpartition("/")[2]) == file.stem
            names = [name] if is_current else [file.stem, *filter(None, [name])]
            resolved_images.append(replace(records[file], path=resolver.find_image(names, file, split)))
        return build_annotations(root, resolved_images, enumerate_classes(list(records.values()), collector), collector)

    def read_listed_split(split: str, lists: Sequence[Path]) -> Annotations:
        if not any(map(read_lines, lists)):
            raise InputError(f"{lists[0]}: the split {split} has no images")
        return read_split(split, _find_listed_files(lists, files, collector))

    default_view = {DEFAULT_SPLIT: partial(read_split, DEFAULT_SPLIT, files)}
    groups = group_by_split((file.relative_to(root).parts[:-1], file) for file in files)
    lists = _find_voc_lists(root, files)
    if not lists and list(groups) == [DEFAULT_SPLIT] and len(files) > 1:
        lists = _find_split_lists(root)
    if not lists:
        splits = {name: partial(read_split, name, group) for name, group in groups.items()}
        return Dataset(root, format_name, splits, default_view)
    splits = {name: partial(read_listed_split, name, paths) for name, paths in lists.items()}
    views = {"trainval": splits.pop("trainval")} if {"train", "val", "trainval"} <= set(splits) else {}
    return Dataset(root, format_name, splits, default_view | views)


def _find_voc_lists(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """Map each split to its lists. VoTT writes only per-class lists, which together define a split."""
    parents = [path for path in sorted({file.parent.parent for file in files} | {root}) if path.is_relative_to(root)]
    directories = list(filter(Path.is_dir, (path / "ImageSets/Main" for path in parents)))
    if len(directories) > 1:
        raise InputError(f"{root} contains multiple VOC datasets; pass one, such as {directories[0].parents[1]}")
    paths = {path.stem: path for directory in directories for path in sorted(directory.glob("[!.]*.txt"))}
    annotated_stems = {file.stem for file in files}
    lists = defaultdict(list)
    for stem, path in paths.items():
        class_prefix, _, split = stem.rpartition("_")
        if class_prefix and split in paths:
            continue
        has_flags = all(_PRESENCE_FLAG.search(text) and text not in annotated_stems for _, text in read_lines(path))
        if SPLIT_PATTERN.fullmatch(stem) or not has_flags:
            lists[stem].append(path)
        elif SPLIT_PATTERN.fullmatch(split):
            lists[split].append(path)
    return lists


def _find_split_lists(root: Path) -> dict[str, list[Path]]:
    for directory in (root / "ImageSets", root):
        if paths := [path for path in sorted(directory.glob("*.txt")) if SPLIT_PATTERN.fullmatch(path.stem)]:
            return {path.stem: [path] for path in paths}
    return {}


def _find_listed_files(lists: Sequence[Path], files: Sequence[Path], collector: DiagnosticCollector) -> list[Path]:
    """Return the `files` that `lists` refer to. A line is an image name or path, with optional suffix and flag."""
    index = defaultdict(list)
    for file in files:
        for directory_name in (None, file.parent.name):
            index[directory_name, get_image_stem(file.stem)].append(file)
    is_flat = len({file.parent for file in files}) == 1
    suffix = files[0].suffix

    def find_matches(text: str) -> list[Path]:
        *directories, name = split_path(text) or ("",)
        directory_name = directories[-1] if directories and not is_flat else None
        return index.get((directory_name, get_image_stem(name.removesuffix(suffix))), [])

    listed_files = []
    for path in lists:
        for line, text in read_lines(path):
            name = _PRESENCE_FLAG.sub("", text)
            matches = find_matches(text) or find_matches(name)
            if len(matches) == 1:
                listed_files += matches
            elif matches:
                message = f"{name[:200]} may be {matches[0]} or {matches[1]}; add its directory to the line"
                collector.report_error("bad-row", path, message, line)
            else:
                collector.report_error("missing-labels", path, f"there is no {name[:200]}{suffix}", line)
    return listed_files if len(lists) == 1 else list(dict.fromkeys(listed_files))
