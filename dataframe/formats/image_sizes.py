"""Reconciles a dataset's declared sizes and its EXIF convention with its image files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedframe.dataframe.formats.files import map_files, read_header
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.values.annotations import Annotations
from feedframe.dataframe.values.image_policy import Exif, ImagePolicy, Size, find_exif_evidence
from feedframe.ops.errors import InputError


class ImageGeometry(NamedTuple):
    size: Size
    """The size in the coordinate system of the annotations."""
    has_orientation: bool
    ignores_orientation: bool
    has_exif_evidence: bool
    """Whether `size` determines the EXIF convention of this image."""


def attach_image_policy(
    annotations: Annotations, options: DatasetOptions, read_other_splits: Callable[[], Iterable[Annotations]] = tuple
) -> Annotations:
    """Return `annotations` with the policy that `options` select. By default, this opens no image."""
    size_mismatch = options.get("size_mismatch") or "error"
    declared_sizes = _get_declared_sizes(annotations)
    infer_exif = partial(_infer_exif, annotations.paths, declared_sizes, read_other_splits)
    policy = ImagePolicy(options.get("exif") or annotations.declared_exif or infer_exif, size_mismatch)
    is_declared = declared_sizes.all(axis=1)
    old_sizes = annotations.sizes * annotations.sizes.all(axis=1, keepdims=True)
    is_selected = is_declared & (size_mismatch != "error")
    if annotations.is_size_measured is not None and (is_declared.any() or policy.exif == "ignore"):
        is_selected |= annotations.is_size_measured  # These sizes were measured with the orientation applied.

    if annotations.masks is not None:  # Masks are rasterized without their image.
        is_selected |= ~old_sizes.all(axis=1)

    def measure_image(item: tuple[str, list[int], list[int]]) -> Size:
        path, (height, width), old_size = item
        if isinstance(file := read_header(path), InputError):
            return old_size[0], old_size[1]
        policy.apply_exif_convention(file, (height, width))
        if size_mismatch == "rescale" and file.size == (width, height):
            policy.orient_and_validate(
                file, (height, width)
            )  # Swapped sides indicate a rotation, which rescaling cannot fix.
        return file.size

    sizes = old_sizes
    if len(indices := np.flatnonzero(is_selected)):
        columns = annotations.paths.take(indices).to_pylist(), declared_sizes[indices].tolist(), sizes[indices].tolist()
        sizes = old_sizes.copy()
        sizes[indices] = map_files(measure_image, list(zip(*columns, strict=True)))
        is_scaled = old_sizes.all(axis=1) & (annotations.is_normalized | (is_declared & (size_mismatch == "rescale")))
        image_scales = np.divide(sizes, old_sizes, out=np.ones(sizes.shape), where=is_scaled[:, None])
        annotations = annotations.scale_objects(image_scales[annotations.image_indices, ::-1])
    return replace(annotations, sizes=sizes, policies=np.full(len(sizes), policy, object))


def measure_images(annotations: Annotations) -> list[ImageGeometry | InputError]:
    """Read each image's header. A mismatch raises `InputError`; an unreadable file's error is returned."""

    def measure_image(item: tuple[str, list[int], ImagePolicy]) -> ImageGeometry | InputError:
        path, (height, width), policy = item
        if isinstance(file := read_header(path), InputError):
            return file
        orientation, has_evidence = file.orientation, find_exif_evidence(file, (height, width)) is not None
        policy.orient_and_validate(file, (height, width))
        return ImageGeometry(file.size, orientation != 1, file.orientation != orientation, has_evidence)

    columns = annotations.paths.to_pylist(), annotations.sizes.tolist(), annotations.get_policies()
    return map_files(measure_image, list(zip(*columns, strict=True)))


def _get_declared_sizes(annotations: Annotations) -> NDArray[np.int64]:
    """Return the sizes, with zeros where the dataset does not declare both sides."""
    is_declared = annotations.sizes.all(axis=1)
    if annotations.is_size_measured is not None:
        is_declared &= ~annotations.is_size_measured
    return np.where(is_declared[:, None], annotations.sizes, 0)


def _infer_exif(
    paths: pa.Array, declared_sizes: NDArray[np.int64], read_other_splits: Callable[[], Iterable[Annotations]]
) -> Exif:
    """Return the convention that the declared sizes imply, in this split or else in another one."""

    def iterate_splits() -> Iterator[tuple[pa.Array, NDArray[np.int64]]]:
        yield paths, declared_sizes
        if declared_sizes.any():
            yield from ((split.paths, _get_declared_sizes(split)) for split in read_other_splits())

    def find_evidence(item: tuple[str, list[int]]) -> Exif | None:
        path, (height, width) = item
        if not height or isinstance(file := read_header(path), InputError):
            return None
        return find_exif_evidence(file, (height, width))

    for split_paths, sizes in iterate_splits():
        items = list(zip(split_paths.to_pylist(), sizes.tolist(), strict=True))
        examples = {exif: path for (path, _), exif in zip(items, map_files(find_evidence, items), strict=True) if exif}
        if len(examples) > 1:
            raise InputError(
                f"the declared size of {examples['apply']} follows its EXIF orientation, but that of "
                f"{examples['ignore']} ignores it. Specify the dataset's convention (exif=, --exif): "
                '"apply", "ignore", or "per_image" to follow each declared size'
            )
        if examples:
            return next(iter(examples))
    return "apply"
