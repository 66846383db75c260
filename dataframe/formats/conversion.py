"""Converts all splits of a detection dataset to another format."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Unpack, get_args

from feedframe.dataframe.formats.dataset_splits import SPLIT_PATTERN, get_split_kind
from feedframe.dataframe.formats.format_detection import open_dataset
from feedframe.dataframe.formats.image_export import ImageCopies, create_unique_stems, export_images
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.formats.voc_writer import write_voc
from feedframe.dataframe.formats.writers import write_coco, write_yolo
from feedframe.dataframe.values.annotations import Annotations, validate_shapes
from feedframe.dataframe.values.class_mapping import map_annotation_classes, resolve_class_mapping
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.validation import require_choice

ExportFormat = Literal["coco", "yolo", "voc"]


def export_dataset(
    path: StrPath,
    output_directory: StrPath,
    format: ExportFormat,
    *,
    split: str | None = None,
    images: StrPath | None = None,
    class_mapping: Mapping[str, str | None] | None = None,
    link_images: bool = False,
    **options: Unpack[DatasetOptions],
) -> dict[str, int]:
    """Write a detection dataset with its images in another format. If this fails, it removes what it wrote.

    Args:
        path: The dataset's directory, its `.zip` file, or its annotation or configuration file.
        output_directory: A new or empty directory outside the dataset.
        format: "coco", "yolo" or "voc".
        split: The only split to write. By default, all are written.
        images: The directory or `.zip` file of the images. By default, they are searched for near `path`.
        class_mapping: Renames, merges and drops classes, as in `DataFrame.map_classes`.
        link_images: If True, create symbolic links to the images instead of copies.
        **options: `masks`, `keypoints`, `size_mismatch`, `exif`, `delimiter`, `decimal` and `box_format`, as in
            `DataFrame.from_annotations`.

    Returns:
        The image count of each split, by its name in the output.

    Raises:
        InputError: If the dataset or one of its images is invalid, `output_directory` is not empty, or `format` cannot
            represent a split's name, masks or keypoints.

    Example:
        >>> export_dataset("rubiks", "rubiks_coco", "coco")
        {'train': 6, 'val': 3, 'test': 3}
    """
    require_choice("format", format, get_args(ExportFormat))
    if format == "voc" and (options.get("masks") or options.get("keypoints")):
        raise InputError("format 'voc' stores only boxes; use 'coco' or 'yolo' for masks and keypoints")
    root = Path(output_directory)
    _validate_output(root, [path, images])
    dataset = open_dataset(path, images, **options)
    source_names = dataset.split_names if split is None else [dataset.resolve_split(split)]
    names = _name_splits(source_names, format)
    splits = {name: dataset.read(source_name) for name, source_name in zip(names, source_names, strict=True)}
    for name, annotations in splits.items():
        validate_shapes(annotations)
        if class_mapping:
            splits[name] = map_annotation_classes(
                annotations, *resolve_class_mapping(annotations.classes, class_mapping)
            )
    is_new = not root.exists()
    try:
        for name, annotations in splits.items():
            _WRITERS[format](annotations, root, name, "link" if link_images else "copy")
    except BaseException:
        for child in [root] if is_new else list(root.iterdir()):
            if child.is_file():
                child.unlink()
            shutil.rmtree(child, ignore_errors=True)
        raise
    return {name: len(annotations) for name, annotations in splits.items()}


def _validate_output(root: Path, sources: Sequence[StrPath | None]) -> None:
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root}: the output must be a new or empty directory")
    for source in filter(None, sources):
        if root.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"{root} would be read as a part of {source}; choose a directory outside it")


def _name_splits(names: Sequence[str], format: ExportFormat) -> list[str]:
    """Return names that are valid file names. YOLO trainers recognize only "train", "val" and "test"."""
    if format != "yolo":
        file_names = [re.sub(r"[^\w.-]+", "_", name).lstrip(".") or "_" for name in names]
    elif len(names) == 1 and not SPLIT_PATTERN.fullmatch(names[0]):
        return ["train"]
    elif invalid_names := [name for name in names if not SPLIT_PATTERN.fullmatch(name)]:
        raise InputError(
            f"a YOLO dataset cannot have the split {invalid_names[0]!r}; select one split (split=, --split)"
        )
    else:
        kinds = list(map(get_split_kind, names))
        file_names = [kind if kinds.count(kind) == 1 else name for name, kind in zip(names, kinds, strict=True)]
    if len(set(map(str.lower, file_names))) < len(names):
        raise InputError(f"the splits {', '.join(names)} would share a file name; select one split (split=, --split)")
    return file_names


def _write_coco_split(annotations: Annotations, root: Path, split: str, images: ImageCopies) -> None:
    stems = create_unique_stems(annotations.paths.to_pylist())
    annotations = export_images(annotations, root / "images" / split, stems, images)
    write_coco(annotations, root / "annotations" / f"instances_{split}.json")


_WRITERS = {"coco": _write_coco_split, "yolo": write_yolo, "voc": write_voc}
