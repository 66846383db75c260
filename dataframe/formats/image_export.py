"""Copies or links the images of a dataset into one flat directory."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from feedframe.dataframe.formats.files import map_files, pack_paths
from feedframe.dataframe.formats.image_sizes import ImageGeometry, measure_images
from feedframe.dataframe.formats.paths import DATASET_IMAGE_SUFFIXES
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import write_atomically

ImageCopies = Literal["copy", "link"]


def export_images(annotations: Annotations, directory: Path, stems: Sequence[str], mode: ImageCopies) -> Annotations:
    """Write each image under its stem, and return `annotations` with the new paths and the measured sizes."""
    paths = annotations.paths.to_pylist()
    geometries = [require_readable(geometry) for geometry in measure_images(annotations)]
    directory.mkdir(parents=True, exist_ok=True)

    def write_image(index: int) -> str:
        source, ignores_orientation = Path(paths[index]), geometries[index].ignores_orientation
        suffix = source.suffix if source.suffix.lower() in DATASET_IMAGE_SUFFIXES else ".jpg"
        target = directory.absolute() / (stems[index] + (".png" if ignores_orientation else suffix))
        if ignores_orientation:  # Other readers would apply the orientation that the boxes ignore.
            image = ImageFile(source)
            image.ignore_orientation()
            with write_atomically(target) as file:
                Image.fromarray(image.decode_pixels()).save(file, "PNG")
        elif mode == "link":
            target.symlink_to(source.absolute())
        else:
            with write_atomically(target) as file, source.open("rb") as original:
                shutil.copyfileobj(original, file)
        return str(target)

    new_paths = pack_paths(map_files(write_image, range(len(paths))))
    sizes = np.array([geometry.size for geometry in geometries], np.int64).reshape(-1, 2)
    return replace(annotations, paths=new_paths, sizes=sizes, policies=None, image_directory=directory.absolute())


def find_common_directory(paths: Sequence[str]) -> Path:
    return Path(os.path.commonpath({Path(path).absolute().parent for path in paths} or {Path.cwd()}))


def get_relative_names(directory: Path, paths: Sequence[str]) -> list[str]:
    prefix = os.path.join(directory, "")  # noqa: PTH118
    return [str(Path(path).absolute()).removeprefix(prefix).replace(os.sep, "/") for path in paths]


def create_unique_stems(paths: Sequence[str]) -> list[str]:
    """Return flat file stems that are unique even on case-insensitive file systems."""
    relative_names = get_relative_names(find_common_directory(paths), paths)
    names = [os.path.splitext(name)[0].replace("/", "_") for name in relative_names]  # noqa: PTH122
    if max(Counter(map(str.lower, names)).values(), default=1) > 1:
        return [f"{index}_{name}" for index, name in enumerate(names)]
    return names


def require_readable(geometry: ImageGeometry | InputError) -> ImageGeometry:
    if isinstance(geometry, InputError):
        raise geometry
    return geometry
