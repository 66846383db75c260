"""Resolves path arguments to input and output files."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from feedframe.ops.codecs.image_decoder import find_images
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.overwrite_protection import reject_input_overwrite

_DRAWING_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def expand_images(arguments: Iterable[str]) -> list[str]:
    """Expand files, directories and globs to image paths, in order and without duplicates."""
    return list(dict.fromkeys(path for argument in arguments for path in _expand_argument(argument)))


def _expand_argument(argument: str) -> list[str]:
    is_pattern = glob.escape(argument) != argument and not Path(argument).exists()
    # Path.glob rejects absolute patterns.
    matches = sorted(glob.glob(argument, recursive=True)) if is_pattern else [argument]  # noqa: PTH207
    paths = [path for match in matches for path in (find_images(match) if Path(match).is_dir() else [match])]
    if not paths:
        raise InputError(f"{argument}: no images found")
    return paths


def get_drawing_paths(
    inputs: Sequence[str], output: str | None, suffixes: Sequence[str] = _DRAWING_SUFFIXES
) -> list[Path]:
    """Return each input's drawing path: `output` itself, or a path under it that mirrors the input tree."""
    output = output or (f"predictions{suffixes[0]}" if len(inputs) == 1 else "predictions")
    target = Path(output)
    if target.is_dir() or output.endswith(("/", os.sep)) or not target.suffix:
        return [_ensure_suffix(path, suffixes) for path in get_mirrored_paths(inputs, target)]
    if len(inputs) > 1:
        subject = "images" if suffixes is _DRAWING_SUFFIXES else "videos"
        raise InputError(f"{output}: {len(inputs)} {subject} require an output directory, such as {target.stem}/")
    if target != _ensure_suffix(target, suffixes):
        raise InputError(f"{output}: the output name must end in {', '.join(suffixes)}")
    return [target]


def get_mirrored_paths(images: Sequence[str], directory: Path) -> list[Path]:
    """Return each image's path relative to their common ancestor, joined to `directory`."""
    sources = [Path(os.path.normpath(Path(image).absolute())) for image in images]
    root = os.path.commonpath([source.parent for source in sources])
    return [directory / source.relative_to(root) for source in sources]


def _ensure_suffix(path: Path, suffixes: Sequence[str]) -> Path:
    return path if path.suffix.lower() in suffixes else path.with_name(path.name + suffixes[0])


def prepare_outputs(inputs: Iterable[StrPath | None], outputs: Sequence[Path]) -> None:
    """Create the parent directories. Raise InputError if an output is an input, a directory or a duplicate."""
    reject_input_overwrite(inputs, outputs)
    for output, count in Counter(map(Path.resolve, outputs)).items():
        if count > 1:
            raise InputError(f"{output}: {count} outputs would have this path")
        if output.is_dir():
            raise InputError(f"{output}: the output must be a file, but this is a directory")
    for directory in {output.parent for output in outputs}:
        directory.mkdir(parents=True, exist_ok=True)
