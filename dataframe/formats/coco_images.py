"""Resolves the `file_name` values of a COCO file to paths."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from feedframe.dataframe.formats.dataset_splits import SPLIT_PATTERN, find_split_name
from feedframe.dataframe.formats.files import pack_paths
from feedframe.dataframe.formats.paths import infer_mapping, select_probes
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.urls import is_url
from feedframe.ops.log import logger

_LABEL_STUDIO_DIRECTORY = re.compile(r"^(.*label-studio/.*|(.*/)?upload/\d+|images/\d+(?=/[0-9a-f]{8}-))/")
"""Label Studio writes its server's directory into `file_name`, but exports the images into images/."""


def resolve_coco_images(
    file: Path, images: StrPath | None, file_names: Sequence[str], recorded_directory: str | None
) -> tuple[Path, pa.Array]:
    """Return the image directory and each image's path. `recorded_directory` is the one `to_coco` wrote."""
    names = [name.replace("\\", "/") for name in file_names]
    parent = file.absolute().parent
    if images is not None:
        if not Path(images).is_dir():
            raise InputError(f"Cannot read the images of {file}: {images} is not a directory")
        directories = [Path(images).absolute()]
    elif recorded_directory and os.path.isdir(parent / recorded_directory):  # noqa: PTH112
        directories = [(parent / recorded_directory).resolve()]
    else:
        splits = [match[0] for match in SPLIT_PATTERN.finditer(file.stem)]
        if len(splits) > 1:
            _reject_ambiguous_split(file, splits, names)
        # instances_val2017.json describes val2017/, and val_labels.json describes val/.
        directories = _list_conventional_directories(parent, [file.stem.rpartition("_")[2], *splits])

    directory = _find_directory(directories, names)
    if directory is None and names:
        short_names = _remove_former_directory(names, directories[0] if images is not None else None)
        if directory := _find_directory([*directories, directories[0] / "images"], short_names):
            names = short_names
        elif images is None and not is_url(names[0]):  # Evaluation does not decode images, so this is not an error.
            logger.warning("Found no images near %s; to read them, specify their directory (images=, --images)", file)
    keeps_urls = directory is None  # Local copies take precedence.
    directory = directory or (directories[0] if len(directories) == 1 else parent)
    root = str(directory)
    # Creating a Path per image would dominate the run time of this function.
    paths = [name if keeps_urls and is_url(name) else os.path.join(root, name) for name in names]  # noqa: PTH118
    return directory, pack_paths(paths)


def _reject_ambiguous_split(file: Path, splits: Sequence[str], names: Sequence[str]) -> None:
    """Raise if a `file` such as val_from_train.json matches the directories of several of its `splits`."""
    candidates = (_list_conventional_directories(file.absolute().parent, [split]) for split in splits)
    matches = {path.resolve() for directories in candidates if (path := _find_directory(directories, names))}
    if len(matches) > 1:
        choices = " or ".join(sorted(map(str, matches)))
        raise InputError(f"{file}: its images may be in {choices}; specify the directory (images=, --images)")


def _list_conventional_directories(parent: Path, splits: Sequence[str]) -> list[Path]:
    """The directories of `splits` come first, since another split may use the same file names."""
    names = [name for split in splits for name in (split, f"images/{split}")]
    names += [".", "images", "data", *(f"{split}/images" for split in splits)]
    directories = [base / name for name in names for base in (parent, parent.resolve().parent)]
    if find_split_name([parent.name]):  # A file in val/ describes val/images, not ../images.
        directories.sort(key=lambda directory: not directory.is_relative_to(parent))
    return directories


def _find_directory(directories: Sequence[Path], names: Sequence[str]) -> Path | None:
    probes = select_probes(names)
    return next((path for path in directories if any(map(os.path.isfile, map(path.joinpath, probes)))), None)


def _remove_former_directory(names: list[str], images: Path | None) -> list[str]:
    """Remove Label Studio's directory, or a prefix that all `names` share and that `images` replaces."""
    if _LABEL_STUDIO_DIRECTORY.match(names[0]):
        short_names = [_LABEL_STUDIO_DIRECTORY.sub("", name) for name in names]
    elif images and (mapping := infer_mapping(names, [images], is_explicit=True)):
        short_names = [os.path.relpath(mapping.resolve(name), images) for name in names]
    else:
        return names
    return short_names if len(set(short_names)) == len(set(names)) else names
