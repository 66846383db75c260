"""Selects the training and validation images of a run, and builds the augmentation pipeline."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from logging import INFO, WARNING
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats.format_detection import open_dataset
from feedframe.dataframe.formats.image_sizes import measure_images
from feedframe.dataframe.formats.options import DatasetOptions, validate_options
from feedframe.detector import ranks
from feedframe.detector.evaluation.evaluator import Evaluator
from feedframe.detector.evaluation.leakage import find_duplicates
from feedframe.detector.inference.preprocessing import resize_to_input
from feedframe.detector.network.graph import ResizeMode
from feedframe.detector.training.anchors import Sizes
from feedframe.detector.training.config import TrainingConfig
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger

DIGEST_LENGTH = 16
"""The number of hexadecimal digits of each digest in run.json."""

_REQUIRED_COLUMNS = ("path", "boxes", "labels")
_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_IMAGE_COUNT = 2000
_MIN_STEPS_PER_EPOCH = 12
"""A smaller dataset is repeated, because the default epoch count would give too few steps to converge."""
_MOSAIC_EPOCH_FRACTION = 0.8
"""The remaining epochs train on single images, which match the inputs at inference."""
_MAX_MEASURED_IMAGE_COUNT = 5000


@dataclass(frozen=True)
class Splits:
    train: DataFrame
    validation: DataFrame
    classes: tuple[str, ...]

    def describe(self) -> dict[str, str]:
        """Return the entries of run.json that identify the data."""
        return {"training_data": _compute_digest(self.train), "validation_data": _compute_digest(self.validation)}


def open_splits(
    dataset: StrPath | DataFrame,
    validation: DataFrame | None,
    images: StrPath | None,
    split: str | None,
    seed: int,
    description: Mapping[str, Any] | None = None,
    **options: Unpack[DatasetOptions],
) -> Splits:
    """`description` is the run.json of a run to resume. The other arguments are those of `train`."""
    dataset_validation = None
    if isinstance(dataset, DataFrame):
        if images or split:
            raise InputError("images= and split= apply only if dataset is a path, but it is a frame")
        validate_options(options)
        if options:
            raise InputError(f"{', '.join(options)}: pass this to from_annotations, since dataset is a frame")
        train = dataset
    else:
        train, dataset_validation = _read_splits(dataset, images, split, options)
    _validate_frame(train, "training")
    if validation is not None:
        _validate_frame(validation, "validation")
    frames = train, dataset_validation, validation
    splits, notices = _separate_splits(*frames, seed, by_content=True)
    if description is not None and not splits.describe().items() <= description.items():
        # A resumed run keeps its original splits, even if it detected duplicates only by path.
        splits_by_path, notices_by_path = _separate_splits(*frames, seed, by_content=False)
        if splits_by_path.describe().items() <= description.items():
            splits, notices = splits_by_path, notices_by_path
    for level, notice in notices:
        logger.log(level, "%s", notice)
    if not any(map(len, splits.train.column("labels"))):
        raise InputError("the training images have no boxes; see `feedframe inspect`")
    if not any(map(len, splits.validation.column("labels"))):
        raise InputError("the validation images have no boxes; label more images, or try another seed")
    _validate_image_sizes(splits.train)
    Evaluator(splits.validation, splits.classes)  # Reject invalid validation data before the first epoch.
    return splits


def _separate_splits(
    train: DataFrame, dataset_validation: DataFrame | None, validation: DataFrame | None, seed: int, *, by_content: bool
) -> tuple[Splits, list[tuple[int, str]]]:
    """Choose the validation images and exclude them from `train`. Also returns (log level, notice) pairs."""
    notices = []
    # Many data.yaml files use the same directory for both splits.
    if dataset_validation is not None and (validation is None or not by_content):
        remaining = _exclude_duplicates(train, dataset_validation, by_content)
        if not len(remaining):
            notices.append((WARNING, "The validation split contains all the training images, so it is not used"))
        elif not by_content:
            train = remaining
        validation = dataset_validation if validation is None and len(remaining) else validation
    train = train.with_plan(replace(train.plan, seed=seed, classes=train.plan.get_classes("labels")))
    if validation is None:
        image_count = len(train)
        train, validation = _split_off_validation(train)
        notices.append((INFO, f"No validation split; holding out {len(validation)} of {image_count} images"))
    remaining = _exclude_duplicates(train, validation, by_content=True)
    if duplicate_count := len(train) - len(remaining):
        if by_content and len(remaining):
            train, notice = remaining, "Not training on {} images that are in the validation split too"
        else:
            notice = "{} training images are also validation images, so the score will be too high"
        notices.append((WARNING, notice.format(duplicate_count)))
    assert train.classes is not None
    return Splits(train, validation, tuple(train.classes)), notices


def _exclude_duplicates(train: DataFrame, validation: DataFrame, by_content: bool) -> DataFrame:
    paths, validation_paths = (set(map(os.fspath, frame.column("path"))) for frame in (train, validation))
    duplicates = find_duplicates(paths, validation_paths) if by_content else paths & validation_paths
    return train.filter(lambda path: os.fspath(path) not in duplicates, "path") if duplicates else train


def _read_splits(
    path: StrPath, images: StrPath | None, split: str | None, options: DatasetOptions
) -> tuple[DataFrame, DataFrame | None]:
    dataset = open_dataset(path, images, **options)
    if split is None:
        non_test_splits = [name for name in dataset.split_names if name not in dataset.find_splits("test")]
        candidates = dataset.find_splits("train") or non_test_splits
        if len(candidates) != 1:
            names = ", ".join(dataset.split_names)
            raise InputError(f"{path} has no unique training split among {names}: pass split= (--split)")
        split = candidates[0]
    split = dataset.resolve_split(split)
    # A view such as VOC's trainval includes the validation images.
    validation_splits = [] if split in dataset.views else [name for name in dataset.find_splits("val") if name != split]
    train = DataFrame.from_annotations(path, split, images=images, **options)
    if not validation_splits:
        return train, None
    return train, DataFrame.from_annotations(path, validation_splits[0], images=images, **options)


def _validate_frame(frame: DataFrame, split_name: str) -> None:
    if not frame.classes or not set(_REQUIRED_COLUMNS) <= set(frame.columns):
        raise InputError(f"the {split_name} frame needs classes and {', '.join(_REQUIRED_COLUMNS)} columns")
    if frame.plan.is_batched or frame.plan.world_size > 1 or "image" in frame.columns:
        raise InputError(f"pass the {split_name} frame as it was before read_image, shard and batch")


def _validate_image_sizes(frame: DataFrame) -> None:
    """Raise InputError if an image of `frame` differs from its declared size, before run.json records a digest."""
    if (annotations := frame.annotations) is not None:
        paths = set(map(os.fspath, frame.column("path")))
        measure_images(annotations.take(np.flatnonzero([path in paths for path in annotations.paths.to_pylist()])))


def _split_off_validation(frame: DataFrame) -> Sequence[DataFrame]:
    if len(frame) < 2:
        raise InputError(f"training needs at least 2 images, one of them for validation, but got {len(frame)}")
    validation_count = min(math.ceil(len(frame) * _VALIDATION_FRACTION), _MAX_VALIDATION_IMAGE_COUNT)
    # Stratified, so that a dataset of mostly background still has boxes in both splits.
    flagged_frame = frame.map(lambda labels: len(labels) > 0, "labels", into="has_boxes")
    return flagged_frame.split([1 - validation_count / len(frame), validation_count / len(frame)], stratify="has_boxes")


def _compute_digest(frame: DataFrame) -> str:
    """Hash the annotations and the file names and sizes, so that moving the dataset does not change the digest."""
    digest = hashlib.sha256(repr(frame.classes).encode())
    policies = () if frame.annotations is None else frame.annotations.get_policies()
    for policy in dict.fromkeys(policies):
        if policy.exif in ("ignore", "per_image"):  # These change the pixels, but not the boxes.
            digest.update(policy.exif.encode())
    for path, boxes, labels in zip(*(frame.epoch(0).column(name) for name in _REQUIRED_COLUMNS), strict=True):
        digest.update(ascii((Path(path).name, Path(path).stat().st_size, len(labels))).encode())
        digest.update(np.asarray(boxes, np.float32).tobytes() + np.asarray(labels, np.int64).tobytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def compute_box_sizes(frame: DataFrame, size: tuple[int, int], resize_mode: ResizeMode) -> Sizes:
    """Return the sizes of a sample of boxes, after the images are resized to the network input `size`."""
    frame = frame.shuffle().take(_MAX_MEASURED_IMAGE_COUNT).read_image("path")
    frame = resize_to_input(frame, "image", "image", size, resize_mode)
    boxes = np.concatenate(frame.column("boxes"), dtype=np.float64)
    return boxes[:, 2:] - boxes[:, :2]


def _compute_long_side(frame: DataFrame, size: tuple[int, int], resize_mode: ResizeMode) -> int:
    """Return the long side of a typical image at inference. A non-square letterbox can make it less than max(size)."""
    side = max(size)
    if resize_mode == "stretch" or min(size) == side:
        return side
    actual_size = np.median(compute_box_sizes(frame, size, resize_mode))
    square_size = np.median(compute_box_sizes(frame, (side, side), resize_mode))
    return round(float(side * actual_size / square_size))


def build_training_frame(
    frame: DataFrame, size: tuple[int, int], resize_mode: ResizeMode, config: TrainingConfig
) -> DataFrame:
    """Return this rank's augmented training rows at the network input `size`."""
    side = _compute_long_side(frame, size, resize_mode)
    repeat_count = math.ceil(_MIN_STEPS_PER_EPOCH * config.batch_size * ranks.get_group_size() / len(frame))
    frame = frame.select(*_REQUIRED_COLUMNS).shuffle().repeat(repeat_count).shard(equal=True).read_image("path")
    if resize_mode == "stretch":
        frame = frame.resize("image", size)
    return (
        frame.cache("image", max_side=side)
        .mosaic("image", side, p={0: 1.0, math.ceil(config.epochs * _MOSAIC_EPOCH_FRACTION - 0.5): 0.0})
        .random_affine("image", translate=0.1, scale=(0.7, 1.3), size=size)
        .random_flip("image", p=0.5 * config.flip)
        .random_hsv("image", hue=0.015, saturation=0.5, value=0.3)
        .select("image", "boxes", "labels")
    )
