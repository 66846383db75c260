"""Finds the images that a training split and a validation split have in common."""

import hashlib
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from feedframe.dataframe.formats.dataset_splits import Dataset
from feedframe.dataframe.formats.files import map_files
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger


def find_duplicates(paths: Iterable[str], reference_paths: Iterable[str]) -> set[str]:
    """Return the `paths` that are in `reference_paths`, or have the same content as one of them.

    Only files whose size occurs in both sets are read. A missing file is compared by path.
    """
    paths, reference_paths = set(paths), set(reference_paths)
    all_paths = list(paths | reference_paths)
    sizes = dict(zip(all_paths, map_files(_get_size, all_paths), strict=True))
    common_sizes = {sizes[path] for path in paths - reference_paths} & {sizes[path] for path in reference_paths}
    candidates = [path for path, size in sizes.items() if size and size in common_sizes]
    digests = dict(zip(candidates, map_files(_compute_digest, candidates), strict=True))
    reference_digests = {digest for path, digest in digests.items() if path in reference_paths}
    copies = {path for path, digest in digests.items() if digest in reference_digests}
    return paths & (reference_paths | copies)


def log_training_overlap(dataset: Dataset, split: str, paths: Iterable[str]) -> None:
    """Warn if `split`, whose images are `paths`, is the dataset's training split or shares images with it."""
    consequence = "the metrics of a model that was trained on them are inflated"
    if split in (training_splits := dataset.find_splits("train")):
        logger.warning("The split %r holds the training images: %s", split, consequence)
        return
    paths = set(paths)
    for training_split in training_splits:
        if duplicates := find_duplicates(paths, _read_paths(dataset, training_split)):
            message = "%d of the %d scored images are also in the training split %r: %s"
            logger.warning(message, len(duplicates), len(paths), training_split, consequence)


def _read_paths(dataset: Dataset, split: str) -> list[str]:
    """Return the image paths of `split`. Scoring does not need it, so its errors and warnings are suppressed."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return list(dataset.read(split).paths.to_pylist())
    except InputError, OSError:
        return []
    finally:
        logger.setLevel(level)


def _get_size(path: str) -> int:
    with suppress(OSError, ValueError):
        return Path(path).stat().st_size
    return 0


def _compute_digest(path: str) -> bytes:
    with suppress(OSError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return path.encode()
