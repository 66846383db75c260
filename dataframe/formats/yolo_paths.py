"""Locates the images of each split that a data.yaml or a darknet .data file declares."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from feedframe.dataframe.formats.archives import get_extraction_directory
from feedframe.dataframe.formats.files import make_absolute
from feedframe.dataframe.formats.paths import (
    DATASET_IMAGE_SUFFIXES,
    PathMapping,
    infer_mapping,
    select_probes,
    split_path,
)
from feedframe.dataframe.formats.yolo_labels import find_yolo_images
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, read_bytes, read_lines


class _UltralyticsSettings(msgspec.Struct):
    datasets_dir: str


def find_yaml_roots(file: Path, declared_root: str | None) -> list[Path]:
    """Return the directories that the `path:` key of `file` can denote, most specific first."""
    if declared_root is None:
        return [file.parent]
    parts = split_path(os.path.expanduser(declared_root))  # noqa: PTH111
    # After a move, the last components of `path:` may exist beside the file.
    moved_roots = [file.parent.joinpath(*parts[index:]) for index in range(1, len(parts))][-8:]
    moved_roots = [path for path in moved_roots if ".." not in path.parts and os.path.isdir(path)]  # noqa: PTH112
    literal_root = file.parent.joinpath(*parts)
    if file.is_relative_to(get_extraction_directory()):  # An archive is self-contained.
        is_internal = os.path.isdir(literal_root) and make_absolute(literal_root).is_relative_to(file.parents[1])  # noqa: PTH112
        return [*([make_absolute(literal_root)] if is_internal else []), *moved_roots, file.parent]
    # YOLOv5 starts from the directory above data/; Ultralytics from the working directory or `datasets_dir`.
    bases = [file.parent, file.parent.parent, Path.cwd(), _read_datasets_directory()]
    roots = [make_absolute(path) for base in bases if os.path.isdir(path := base.joinpath(*parts))]  # noqa: PTH112
    return roots if os.path.isdir(literal_root) else [*roots, *moved_roots, file.parent]  # noqa: PTH112


def _read_datasets_directory() -> Path:
    """Return Ultralytics' `datasets_dir` setting, or its default."""
    default = {"darwin": "~/Library/Application Support", "win32": "~/AppData/Roaming"}.get(sys.platform)
    parent = os.environ.get("YOLO_CONFIG_DIR") or default or os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    with suppress(InputError, msgspec.DecodeError):
        content = read_bytes(Path(parent, "Ultralytics", "settings.json").expanduser(), MIB)
        return Path(msgspec.json.decode(content, type=_UltralyticsSettings).datasets_dir)
    return Path.cwd() / "datasets"


class SplitLocator:
    """Resolves all splits' entries through one `PathMapping`, inferred from the first entry that exists.

    A separate search for each entry could resolve a missing validation path to the training images.
    """

    def __init__(
        self, file: Path, entries: Mapping[str, Sequence[str]], roots: Sequence[Path], *, is_explicit: bool
    ) -> None:
        self.file, self.entries, self._roots, self._is_explicit = file, entries, roots, is_explicit
        self._all_entries = [entry for values in entries.values() for entry in values]

    def find_images(self, split: str) -> list[str]:
        paths = []
        for entry in dict.fromkeys(self.entries[split]):
            if (path := self._locate_entry(entry)) is None:
                raise InputError(
                    f"{self.file}: cannot find {entry[:200]}, starting from {self._mapping.root}; "
                    "correct the entry, or specify the directory that it is relative to (images=, --images)"
                )
            if not path.name:
                raise InputError(f"{self.file}: {split} is the file system's root, not a directory of images")
            if path.is_dir():
                paths += find_yolo_images(path)
            else:
                paths += self._read_list(path) if _is_image_list(path) else [str(path)]
        if not paths:
            raise InputError(f"{self.file}: the split {split} has no images")
        return paths

    @cached_property
    def _mapping(self) -> PathMapping:
        for entry in self._all_entries:
            mapping = infer_mapping([entry], self._roots, is_explicit=self._is_explicit)
            if mapping and not (mapping.prefix and self._is_declared(mapping.resolve(entry), mapping.root)):
                return mapping
        return PathMapping(self._roots[0])

    @cached_property
    def _list_prefix(self) -> tuple[str, ...]:
        """The former location of the dataset, according to the first entry that exists."""
        path = next(filter(None, map(self._locate_entry, self._all_entries)))
        if not _is_image_list(path):
            return self._mapping.prefix
        lines = [text for _, text in read_lines(path)]
        mapping = infer_mapping(lines, self._get_list_roots(path), is_explicit=self._is_explicit)
        return mapping.prefix if mapping else ()

    def _is_declared(self, path: Path, root: Path) -> bool:
        """Whether some entry denotes `path` exactly as written."""
        return path in map(PathMapping(root).resolve, self._all_entries)

    def _locate_entry(self, entry: str) -> Path | None:
        root = self._mapping.root
        # Ultralytics retries a missing entry without its leading "../".
        for mapping in (self._mapping, PathMapping(root, ("..",))):
            path = mapping.resolve(entry)
            is_literal = path == PathMapping(root).resolve(entry)
            if os.path.exists(path) and (is_literal or not self._is_declared(path, root)):  # noqa: PTH110
                return path
        return None

    def _get_list_roots(self, path: Path) -> list[Path]:
        explicit_roots = self._roots[:1] if self._is_explicit else []
        return list(dict.fromkeys([*explicit_roots, path.parent, *self._roots]))

    def _read_list(self, path: Path) -> list[str]:
        lines, roots = [text for _, text in read_lines(path)], self._get_list_roots(path)
        candidates = [PathMapping(root, prefix) for prefix in ((), self._list_prefix) for root in roots]
        probes = select_probes(lines)
        matches = (candidate for candidate in candidates if any(map(os.path.isfile, map(candidate.resolve, probes))))
        mapping = next(matches, PathMapping(roots[0], self._list_prefix))
        directories: dict[str, str] = {}
        paths = []
        for line in lines:
            directory, _, name = line.replace("\\", "/").rpartition("/")
            if directory not in directories:
                directories[directory] = str(mapping.resolve(line).parent)
            paths.append(f"{directories[directory]}{os.sep}{name}")
        return paths


def _is_image_list(path: Path) -> bool:
    return not path.is_dir() and not path.name.lower().endswith(DATASET_IMAGE_SUFFIXES)
