"""Finds the images that annotation files identify by a bare name or a partial path."""

import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

from feedframe.dataframe.formats.dataset_splits import SPLIT_PATTERN, find_split_kinds, find_split_name
from feedframe.dataframe.formats.paths import (
    IMAGE_DIRECTORY_NAMES,
    find_uncommon_images,
    get_image_stem,
    is_former_root,
)
from feedframe.ops.codecs.image_decoder import find_images
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

_ABSOLUTE_ROOT = re.compile(r"/+|\w+:")
"""The first component of an absolute path, a Windows path or a URL."""
_MASK_PATH = re.compile(r"/Segmentation|/masks/.*\.png$")
"""Segmentation masks are excluded, since they have the same stems as their images."""


class ImageResolver:
    """Searches `images`, or if that is None, `root` and the conventional image directories beside it.

    A missing image never resolves to an image of the same name that belongs to another directory or split.
    """

    def __init__(self, root: Path, images: Path | None) -> None:
        self._root, self._is_explicit = images or root, images is not None
        self._dataset_parent = root.parent
        self._root_split = find_split_name([root.name])
        self._has_warned = False
        self._is_eligible = cache(self._is_eligible_directory)
        self._get_expected_directory = cache(self._find_expected_directory)

    def find_image(self, names: list[str], file: Path, split: str | None) -> str:
        """Return the path of the first of `names` that has an image, else the path where it is expected."""
        declared = [PurePosixPath(name.replace("\\", "/")) for name in names]
        base = self._root if self._is_explicit else file.parent
        # A split name derived only from the dataset's name, such as training_data, excludes no directory.
        is_root_split = split == self._root_split and not find_split_name([file.stem])
        source = file.parent, file.suffix, None if is_root_split else split
        for name in declared:
            if os.path.isfile(base / name):  # noqa: PTH113
                return os.path.normpath(base / name)
            # Videos repeat frame names, so the directory of the same name is tried before all others.
            for directory_name in (name.parent.name or file.parent.name, None):
                paths = self._index.get((directory_name, get_image_stem(name.name)), ())
                if name.parent.parts:
                    candidates = [path for path in paths if self._matches_name(Path(path), name, file, source[2])]
                else:
                    candidates = [path for path in paths if self._is_eligible(path.rpartition(os.sep)[0], *source)]
                if candidates:
                    return _select_candidate(candidates, name, file, split)
        name = declared[0]
        if not self._has_warned and (other_paths := self._index.get((None, get_image_stem(name.name)))):
            message = "%s: %s is missing. If it is %s, specify that image's directory (images=, --images)"
            logger.warning(message, file, name, other_paths[0])
            self._has_warned = True
        return str((self._root if name.parent.parts else self._get_expected_directory(*source)) / name)

    @cached_property
    def _paths(self) -> list[str]:
        siblings = [] if self._is_explicit else [self._root.parent / name for name in IMAGE_DIRECTORY_NAMES]
        paths = []
        for directory in dict.fromkeys([self._root, *filter(Path.is_dir, siblings)]):
            common_images = find_images(directory)
            for path in (*common_images, *find_uncommon_images(directory, common_images)):
                if not _MASK_PATH.search(path.removeprefix(str(directory)).replace(os.sep, "/")):
                    paths.append(path)
        return paths

    @cached_property
    def _index(self) -> dict[tuple[str | None, str], list[str]]:
        """Map (directory name, stem) and (None, stem) to image paths."""
        index = defaultdict(list)
        for path in self._paths:
            *_, parent, name = path.rsplit(os.sep, 2)
            for key in (parent, None):
                index[key, get_image_stem(name)].append(path)
        return index

    def _get_relative_parts(self, directory: Path) -> tuple[str, ...]:
        return directory.relative_to(self._root if directory.is_relative_to(self._root) else self._root.parent).parts

    def _matches_name(self, path: Path, name: PurePosixPath, file: Path, split: str | None) -> bool:
        """Whether the directories in `name` agree with those of `path`."""
        declared = tuple(part for part in name.parent.parts if part != "..")
        if declared and path.parent.parts[-len(declared) :] == declared:
            base = path.parents[len(declared)]
            return not base.is_relative_to(self._root) or self._is_eligible(str(base), file.parent, file.suffix, split)
        if path.parent == file.parent and path.stem == file.stem:
            return True
        actual = self._get_relative_parts(path.parent)
        is_absolute = bool(_ABSOLUTE_ROOT.fullmatch(name.parts[0]))
        # A moved dataset may also have its images under a conventional directory such as images/.
        for tail in (actual, actual[1:]) if actual[:1] and actual[0] in IMAGE_DIRECTORY_NAMES else (actual,):
            prefix_length = len(declared) - len(tail)
            if prefix_length >= 0 and declared[prefix_length:] == tail:
                prefix = declared[:prefix_length]
                if not prefix or (self._is_explicit and not os.path.isdir(self._root / name.parent)):  # noqa: PTH112
                    return True
                if is_absolute and is_former_root(prefix, tail, self._root):
                    return True
        return False

    def _is_eligible_directory(self, directory: str, source: Path, suffix: str, split: str | None) -> bool:
        """Whether the `suffix` files in `source` may refer to images in `directory` by their bare names."""
        source_parts = source.relative_to(self._dataset_parent).parts
        parts = self._get_relative_parts(Path(directory))
        # The name of the root counts only if it is a split, as when data/val is opened.
        root_kinds = find_split_kinds(filter(SPLIT_PATTERN.fullmatch, source_parts[:1]))
        expected_kinds = find_split_kinds([*source_parts[1:], split or ""]) or root_kinds
        kinds = find_split_kinds(parts)
        if expected_kinds and kinds and not expected_kinds & kinds:
            return False
        # JPEGImages/one belongs to Annotations/one, so Annotations/two cannot refer to it.
        for name in set(parts) - {*source_parts, *IMAGE_DIRECTORY_NAMES}:
            for index in range(1, len(source_parts)):
                sibling = self._dataset_parent.joinpath(*source_parts[:index], name, *source_parts[index + 1 :])
                if any(sibling.glob(f"[!.]*{suffix}")):
                    return False
        return True

    def _find_expected_directory(self, source: Path, suffix: str, split: str | None) -> Path:
        """Return the directory in which to report a missing image: the eligible one with the most images."""
        counts = Counter(path.rpartition(os.sep)[0] for path in self._paths)
        candidates = (name for name, _ in counts.most_common() if self._is_eligible(name, source, suffix, split))
        return Path(next(candidates, self._root if self._is_explicit else source))


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second, strict=False)))


def _select_candidate(candidates: list[str], name: PurePosixPath, file: Path, split: str | None) -> str:
    def rank_candidate(path: str) -> tuple[int, ...]:
        parts = Path(path).parts
        return (
            _count_common_prefix(parts[-2::-1], name.parts[-2::-1]),
            _count_common_prefix(parts, file.parts),
            parts.count(split),
            parts[-1] == name.name,
            parts[-2] in IMAGE_DIRECTORY_NAMES,
        )

    if len(candidates) == 1:
        return candidates[0]
    best, second, *_ = sorted(candidates, key=rank_candidate, reverse=True)
    if rank_candidate(best) == rank_candidate(second):
        raise InputError(f"{file}: {name} may be {best} or {second}; specify the directory (images=, --images)")
    return best
