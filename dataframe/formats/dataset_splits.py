"""A detected dataset whose splits are read on demand, and the naming rules for splits."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath

DEFAULT_SPLIT = "all"
"""The name of the only split of a dataset that has none."""

SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing|-dev)?)(\d*)(?![a-z])", re.IGNORECASE
)
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}

Reader = Callable[[], Annotations]


@dataclass(frozen=True)
class Dataset:
    origin: Path
    format: str
    splits: Mapping[str, Reader]
    views: Mapping[str, Reader] = field(default_factory=dict)
    """Selectable subsets that overlap `splits`, such as VOC's trainval."""

    @property
    def split_names(self) -> list[str]:
        return sort_splits(self.splits)

    def find_splits(self, split: str) -> list[str]:
        names = [*self.split_names, *self.views]
        if split in names:
            return [split]
        kind = get_split_kind(split) if split.isalpha() else None
        return [name for name in names if split.lower() == name.lower() or get_split_kind(name) == kind]

    def resolve_split(self, split: str | None) -> str:
        """Return the dataset's name for `split`. None selects the only split."""
        names = ", ".join(self.split_names)
        if split is None:
            if len(self.splits) > 1:
                raise InputError(f"{self.origin} has the splits {names}: select one (split=, --split)")
            return self.split_names[0]
        matches = self.find_splits(str(split))
        if len(matches) != 1:
            raise InputError(f"{self.origin}: split must be one of {names}, but is {split!r}")
        return matches[0]

    def read(self, split: str | None) -> Annotations:
        return {**self.views, **self.splits}[self.resolve_split(split)]()


def get_split_kind(name: str) -> str:
    """Return the canonical kind of a split, such as "val" for "Valid" and "val2017"."""
    split = match[1].lower() if (match := SPLIT_PATTERN.fullmatch(name)) else name
    return _SYNONYMS.get(split, split)


def find_split_name(parts: Iterable[str]) -> str | None:
    """Return the first split name that occurs in the file or directory names `parts`."""
    return next((match[0] for part in parts if (match := SPLIT_PATTERN.search(part))), None)


def get_split_template(file: Path) -> str:
    """Return the file name with its split replaced by `*`, which the files of sibling splits share."""
    return SPLIT_PATTERN.sub("*", file.name)


def sort_splits(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_SPLIT_ORDER.get(get_split_kind(name), 3), name))


def find_split_kinds(names: Iterable[str]) -> set[str]:
    """Return the split kinds that occur in `names`. "trainval" also counts as "train" and "val"."""
    kinds = {get_split_kind(match[0]) for name in names for match in SPLIT_PATTERN.finditer(name)}
    return kinds | {"train", "val"} if "trainval" in kinds else kinds


def group_by_split[Item](items: Iterable[tuple[Sequence[str], Item]]) -> dict[str, list[Item]]:
    """Group (directory names, item) pairs by the split that the names mention."""
    groups: dict[str, list[Item]] = {}
    for directory_names, item in items:
        # In training_data/test, the directory whose whole name is a split decides.
        exact_names = filter(SPLIT_PATTERN.fullmatch, directory_names)
        groups.setdefault(find_split_name([*exact_names, *directory_names]) or DEFAULT_SPLIT, []).append(item)
    if len(groups) > 1 and DEFAULT_SPLIT in groups:
        groups["other"] = groups.pop(DEFAULT_SPLIT)
    return groups


def name_splits(files: Sequence[Path]) -> dict[str, Path]:
    """Key each annotation file by the split in its path if that is unique, or else by its relative path."""
    if len(files) == 1:
        return {find_split_name([files[0].stem, files[0].parent.name]) or DEFAULT_SPLIT: files[0]}
    root = os.path.commonpath(files)
    paths = [file.relative_to(root).with_suffix("") for file in files]
    split_names = [find_split_name(reversed(path.parts)) for path in paths]
    return {
        split if split and split_names.count(split) == 1 else path.as_posix(): file
        for split, path, file in zip(split_names, paths, files, strict=True)
    }


def find_split_kind(name: str) -> str | None:
    """Return "train", "val", "test" or "trainval" for a name such as `seg_train` or `Valid`, else None."""
    return get_split_kind(match[0]) if (match := SPLIT_PATTERN.search(name)) else None


def select_split(root: StrPath, names: Collection[str], split: str) -> list[str]:
    """Return `[split]` if it is in `names`, or else the `names` of the same split kind."""
    if split in names:
        return [split]
    if SPLIT_PATTERN.fullmatch(split) and split.isalpha():
        matches = sorted(name for name in names if find_split_kind(name) == find_split_kind(split))
        # `train1` and `train2` are shards, but `test_matched` and `test_mismatched` are distinct splits.
        if len({name.rstrip("0123456789") for name in matches}) == 1:
            return matches
    raise InputError(f"{root}: split must be one of {', '.join(sorted(names)):.300}, but is {split!r}")
