"""Resolves the paths that a dataset declares, which may date from before the dataset was moved."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from feedframe.dataframe.formats.dataset_splits import SPLIT_PATTERN
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES, is_visible_directory

IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages", "img", "imgs")
UNCOMMON_IMAGE_SUFFIXES = (
    *(".jp2", ".j2k", ".jpeg2000", ".jxl", ".heic", ".heif", ".dng"),
    *(".tga", ".pcx", ".pbm", ".pnm", ".qoi", ".exr", ".dcm"),
)
"""Not listed by `find_images`. An annotated image of these types belongs to its dataset even if undecodable."""
DATASET_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, *UNCOMMON_IMAGE_SUFFIXES)

_MAX_PREFIX_LENGTH = 32
_PROBE_COUNT = 16


class PathMapping(NamedTuple):
    """Resolves declared paths against `root`, after removing `prefix` from those that start with it."""

    root: Path
    prefix: tuple[str, ...] = ()

    def resolve(self, declared_path: str) -> Path:
        parts = split_path(declared_path)
        if parts[: len(self.prefix)] == self.prefix:
            parts = parts[len(self.prefix) :]
        return Path(os.path.normpath(self.root.joinpath(*parts)))


def infer_mapping(
    declared_paths: Sequence[str], roots: Sequence[Path], *, is_explicit: bool = False
) -> PathMapping | None:
    """Return the mapping with the shortest prefix under which some of `declared_paths` exist.

    `is_explicit` means that the user passed `roots[0]`, so it may replace any prefix.
    """
    probes = [(path, split_path(path)) for path in select_probes(declared_paths)]
    for length in range(_MAX_PREFIX_LENGTH):
        for root in roots:
            for path, parts in probes:
                prefix, remainder = parts[:length], parts[length:]
                mapping = PathMapping(root, prefix)
                if (prefix and not remainder) or not os.path.exists(mapping.resolve(path)):  # noqa: PTH110
                    continue
                if (is_explicit and root == roots[0]) or is_former_root(prefix, remainder, root):
                    return mapping
    return None


def is_former_root(prefix: Sequence[str], remainder: Sequence[str], root: Path) -> bool:
    """Whether `prefix` can be the previous location of `root`, as opposed to a different directory."""
    names = [name for name in prefix if name not in ("..", "/")]
    if not names:
        return True
    if os.path.isdir(directory := root.joinpath(*prefix)):  # noqa: PTH112
        return directory.samefile(root)
    if names[-1] == root.name:
        return True
    # val/images must not become images, and val/a.jpg must not become a.jpg.
    parent_name = next((name for name in reversed(names) if name not in IMAGE_DIRECTORY_NAMES), "")
    retains_split = any(map(SPLIT_PATTERN.fullmatch, [root.name, *remainder]))
    return (retains_split or not SPLIT_PATTERN.fullmatch(parent_name)) and tuple(remainder) != ("images",)


def select_probes(paths: Sequence[str]) -> Sequence[str]:
    """Return evenly spaced samples of `paths`, so that a few missing images do not disqualify a directory."""
    return paths[:: len(paths) // _PROBE_COUNT + 1]


def split_path(declared_path: str) -> tuple[str, ...]:
    return PurePosixPath(declared_path.replace("\\", "/")).parts


def get_image_stem(name: str) -> str:
    """Return `name` without its image suffix, in NFC, since macOS may store accents decomposed."""
    stem = name.rpartition(".")[0] if name.lower().endswith(DATASET_IMAGE_SUFFIXES) else name
    return unicodedata.normalize("NFC", stem)


def find_uncommon_images(directory: Path, common_images: Sequence[str]) -> list[str]:
    """Return the files with `UNCOMMON_IMAGE_SUFFIXES` under `directory`, except those converted to `common_images`."""
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = filter(is_visible_directory, subdirectories)
        for name in names:
            if name.lower().endswith(UNCOMMON_IMAGE_SUFFIXES) and not name.startswith("."):
                paths.append(f"{parent}{os.sep}{name}")
    converted_stems = {path.rpartition(".")[0] for path in common_images} if paths else set()
    return sorted(path for path in paths if path.rpartition(".")[0] not in converted_stems)
