"""Writes `Annotations`, whether labels or predictions, as COCO JSON or YOLO text."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.formats.coco_shapes import format_schema, format_segmentation
from feedframe.dataframe.formats.dataset_splits import SPLIT_PATTERN, get_split_kind
from feedframe.dataframe.formats.files import map_files
from feedframe.dataframe.formats.image_export import (
    ImageCopies,
    create_unique_stems,
    export_images,
    find_common_directory,
    get_relative_names,
    require_readable,
)
from feedframe.dataframe.formats.image_sizes import ImageGeometry, measure_images
from feedframe.dataframe.formats.yolo import read_yaml
from feedframe.dataframe.formats.yolo_shapes import format_keypoint_config, format_shapes
from feedframe.dataframe.values.annotations import Annotations, is_integer_id
from feedframe.dataframe.values.image_policy import Exif, Size
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath, write_atomically
from feedframe.ops.io.overwrite_protection import reject_input_overwrite, reject_unrecognized_file
from feedframe.ops.log import logger

_FORMAT_VERSION = 1
_COCO_SIGNATURE = b'{"info":{"description":"Written by Feedframe"'
_DECIMAL_COUNT = 6
_YOLO_DIRECTORIES = ("images", "labels")


def write_coco(annotations: Annotations, path: StrPath, scores: NDArray[Any] | None = None) -> None:
    """Write a COCO instances file with integer ids, and a "score" for each object unless `scores` is None.

    File names are relative to the image directory, which the key "image_folder" stores relative to `path`.
    """
    target = Path(path)
    reject_input_overwrite([annotations.origin], [target])
    check_coco_target(target)
    paths, ids = annotations.paths.to_pylist(), _convert_to_integer_ids(annotations.list_image_ids())
    category_ids = _convert_to_integer_ids(annotations.category_ids)
    directory = annotations.image_directory or find_common_directory(paths)
    sizes, exif = measure_coco_images(annotations)
    images = [
        {"id": id_, "file_name": name, "height": height, "width": width}
        for id_, name, (height, width) in zip(ids, get_relative_names(directory, paths), sizes, strict=True)
    ]
    boxes = annotations.boxes
    fields = {
        "id": range(1, len(boxes) + 1),  # pycocotools treats id 0 as unmatched.
        "image_id": [ids[image] for image in annotations.image_indices.tolist()],
        "category_id": [category_ids[label] for label in annotations.labels.tolist()],
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(_DECIMAL_COUNT).tolist(),
        "area": annotations.area.tolist(),
        "iscrowd": annotations.crowd.astype(int).tolist(),
    }
    if annotations.difficult.any():
        fields["difficult"] = annotations.difficult.astype(int).tolist()
    if scores is not None:
        fields["score"] = scores.astype(np.float64).round(_DECIMAL_COUNT).tolist()
    if annotations.masks is not None:
        # Each object is encoded immediately, because Python floats take several times the memory of their text.
        fields["segmentation"] = (
            msgspec.Raw(msgspec.json.encode(format_segmentation(annotations.masks, index, sizes[image])))
            for index, image in enumerate(annotations.image_indices.tolist())
        )
    if annotations.keypoints is not None:
        points = annotations.keypoints.round(_DECIMAL_COUNT)
        rows = (row.ravel().tolist() for row in points)
        fields["keypoints"] = ([int(value) if value.is_integer() else value for value in row] for row in rows)
        fields["num_keypoints"] = annotations.count_keypoints().tolist()
    schema = format_schema(annotations.keypoint_schema) if annotations.keypoint_schema else {}
    categories = zip(category_ids, annotations.classes, strict=True)
    content = {
        "info": {"description": "Written by Feedframe", "version": str(_FORMAT_VERSION)},
        "image_folder": os.path.relpath(directory.resolve(), target.resolve().parent),
        **({"feedframe_exif": exif} if exif else {}),
        "categories": [{"id": id_, "name": name, **schema} for id_, name in categories],
        "images": images,
        "annotations": [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)],
    }
    _write_file(target, msgspec.json.encode(content))


def _convert_to_integer_ids(ids: Sequence[int | str]) -> list[int]:
    """Return `ids` as integers if they are distinct integers, or else sequential ids from 1."""
    integers = [int(id_) for id_ in ids if isinstance(id_, int) or (is_integer_id(id_) and int(id_) < 2**63)]
    return integers if len(set(integers)) == len(ids) else list(range(1, len(ids) + 1))


def check_coco_target(path: StrPath) -> None:
    """Reject overwriting a file that Feedframe did not write, such as another split with polygons."""
    reject_unrecognized_file(path, "a COCO dataset", _COCO_SIGNATURE)


def write_yolo(
    annotations: Annotations, directory: StrPath, split: str = "train", images: ImageCopies = "copy"
) -> None:
    """Write images/SPLIT, labels/SPLIT and data.yaml into `directory`, which is new or contains other splits.

    Boxes are clipped. Crowd boxes are omitted, since YOLO cannot represent them.
    """
    import yaml

    root = Path(directory)
    if annotations.masks is not None and annotations.keypoints is not None:
        raise InputError("a YOLO row cannot store both a mask and keypoints; drop one of the columns")
    config = _build_yolo_config(root, split, annotations)
    stems = create_unique_stems(annotations.paths.to_pylist())
    try:
        texts = format_yolo_labels(export_images(annotations, root / "images" / split, stems, images))
        label_paths = [root / "labels" / split / f"{stem}.txt" for stem in stems]
        map_files(lambda index: _write_file(label_paths[index], texts[index].encode()), range(len(stems)))
        _write_file(root / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode())
    except BaseException:  # An incomplete split would make a retry fail.
        for subdirectory in _YOLO_DIRECTORIES:
            shutil.rmtree(root / subdirectory / split, ignore_errors=True)
            with suppress(OSError):  # Not empty if it contains other splits.
                (root / subdirectory).rmdir()
        raise


def format_yolo_labels(annotations: Annotations) -> list[str]:
    """Return the content of each image's label file. All image sizes must be known."""
    boxes = annotations.clip_boxes() / annotations.sizes[:, [1, 0, 1, 0]][annotations.image_indices]
    centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    is_writable = ~annotations.crowd & (sides > 0).all(axis=1)
    texts = [
        "{:.7f} {:.7f} {:.7f} {:.7f}".format(*row) if should_write else ""
        for row, should_write in zip(np.column_stack([centers, sides]).tolist(), is_writable.tolist(), strict=True)
    ]
    texts = format_shapes(annotations, texts)
    if omitted_count := texts.count(""):
        logger.warning("Omitted %d crowd, difficult or empty boxes, which YOLO cannot represent", omitted_count)
    rows = [text and f"{label} {text}\n" for label, text in zip(annotations.labels.tolist(), texts, strict=True)]
    return ["".join(rows[start:end]) for start, end in pairwise(annotations.offsets.tolist())]


def _write_file(path: Path, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def _build_yolo_config(root: Path, split: str, annotations: Annotations) -> dict[str, Any]:
    """Return the content of data.yaml with `split` added."""
    if not isinstance(split, str) or not SPLIT_PATTERN.fullmatch(split):
        raise InputError(f"split must be a name such as 'train', 'val' or 'test', but is {split!r}")
    key = get_split_kind(split) if split.isalpha() else split  # Ultralytics requires "val", not "valid".
    classes, keypoint_config = annotations.classes, format_keypoint_config(annotations)
    existing_config: dict[str, Any] = {}
    if root.exists() and any(root.iterdir()):
        existing_config = read_yaml(root / "data.yaml") if (root / "data.yaml").is_file() else {}
        if existing_config.get("feedframe") != str(_FORMAT_VERSION):
            raise InputError(f"{root}: the directory must be new, empty, or contain other splits from to_yolo")
        has_files = any(os.path.lexists(root / subdirectory / split) for subdirectory in _YOLO_DIRECTORIES)
        if has_files or {split, key} & set(existing_config):
            raise InputError(f"{root} already has the split {split}; choose another directory or split")
        if existing_config.get("names") != list(classes):
            raise InputError(f"{root}: the classes of its existing splits differ from {list(classes)}")
        if existing_config.get("kpt_shape", []) != list(map(str, keypoint_config.get("kpt_shape", []))):
            raise InputError(f"{root}: the keypoints of its existing splits differ from those of {split}")
    config = {"feedframe": _FORMAT_VERSION, "names": list(classes), key: f"images/{split}"}
    return existing_config | config | keypoint_config


def measure_coco_images(annotations: Annotations) -> tuple[list[Size], Exif | None]:
    """Return the sizes, and the EXIF convention to record if the boxes ignore any image's orientation."""
    if annotations.policies is None and annotations.sizes.all():  # Detections already have measured sizes.
        return annotations.sizes.tolist(), None
    geometries = measure_images(annotations)
    sizes = [
        declared if isinstance(geometry, InputError) and all(declared) else require_readable(geometry).size
        for geometry, declared in zip(geometries, annotations.sizes.tolist(), strict=True)
    ]
    oriented = [geometry for geometry in geometries if isinstance(geometry, ImageGeometry) and geometry.has_orientation]
    ignored = [geometry for geometry in oriented if geometry.ignores_orientation]
    if len(ignored) in (0, len(oriented)):
        return sizes, "ignore" if ignored else None
    if not all(geometry.has_exif_evidence for geometry in ignored):
        raise InputError("one COCO file cannot store datasets with different EXIF conventions; use to_yolo")
    return sizes, "per_image"
