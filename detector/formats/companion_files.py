"""Finds the .cfg and the .names file that belong to a weights file."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

_CHECKPOINT_STEM = re.compile(r"(?P<base>.+)_(?:final|best|last|ema|\d+)")
"""When it trains obj.cfg, darknet writes checkpoints such as obj_1000.weights and obj_best.weights."""


def find_companion_file(weights_path: Path, extension: Literal["cfg", "names"]) -> Path | None:
    """Return the file with `extension` for `weights_path`, or None. Matches of equal priority raise InputError."""
    for candidates in _iterate_candidates(weights_path, extension):
        matches = sorted(path for path in candidates if path.is_file())
        if len(matches) > 1:
            raise InputError(
                f"{weights_path} matches {len(matches)} .{extension} files ({', '.join(map(str, matches))}). "
                f"Select one with {extension}= or --{extension}."
            )
        if matches:
            return matches[0]
    return None


def check_default_cfg(weights_path: Path) -> None:
    """Raise or warn if `weights_path` is a darknet checkpoint, whose anchors may differ from the built-in cfg's."""
    if not (checkpoint := _CHECKPOINT_STEM.fullmatch(weights_path.stem)):
        return
    unpaired_cfgs = sorted(
        path
        for directories in _list_directory_groups(weights_path)
        for directory in directories
        for path in directory.glob("[!.]*.cfg")
        if path.name != "setup.cfg" and not path.with_suffix(".weights").exists()
    )
    cause = f"{weights_path} stores no anchors, and there is no {checkpoint['base']}.cfg"
    if unpaired_cfgs:
        raise InputError(f"{cause}. Select its training cfg, such as {unpaired_cfgs[0]}, with cfg= or --cfg.")
    logger.warning("%s: using YOLOv3-tiny's default anchors. If it was trained with others, pass cfg= or --cfg", cause)


def _list_directory_groups(weights_path: Path) -> list[list[Path]]:
    directory = weights_path.absolute().parent
    if directory.name == "backup":  # Darknet's project layout: backup/, cfg/ and data/ in one root.
        return [[directory], [directory.parent / name for name in ("", "cfg", "data")]]
    return [[directory]]


def _iterate_candidates(weights_path: Path, extension: str) -> Iterator[list[Path]]:
    """Yield groups of candidate paths in descending priority."""
    yield [weights_path.with_suffix(f".{extension}")]
    if not (checkpoint := _CHECKPOINT_STEM.fullmatch(weights_path.stem)):
        return
    base = checkpoint["base"]
    for directories in _list_directory_groups(weights_path):
        # Darknet truncates the cfg's name at its first dot: obj-1.1.cfg gives obj-1_final.weights.
        for pattern in (f"{glob.escape(base)}.{extension}", f"{glob.escape(base)}.*.{extension}"):
            yield [path for candidate_directory in directories for path in candidate_directory.glob(pattern)]
