"""The methods of `Detector` that work with every kind of model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

import feedframe.detector
from feedframe.dataframe import DataFrame
from feedframe.detector.evaluation.class_matching import find_labels
from feedframe.detector.inference.detection_model import InputSpec
from feedframe.detector.inference.detections import Detections
from feedframe.detector.inference.input_conversion import ImageLike, convert_to_rgb_array
from feedframe.detector.inference.postprocessing import DETECT_THRESHOLD, EVALUATE_THRESHOLD, NMS_IOU, PostprocessConfig
from feedframe.detector.inference.predictor import Predictor
from feedframe.detector.inference.preprocessing import resize_for_model
from feedframe.detector.inference.runner import Runner
from feedframe.detector.inference.tiling import TILE_OVERLAP, Tiling
from feedframe.detector.ranks import all_gather_object
from feedframe.ops.runtime.fork_safety import call_fork_safely
from feedframe.ops.validation import Size, require_size

Classes = Sequence[str | int] | None

_SOURCE_COLUMN = "_detector_source"
"""A temporary column, so that `predict` adds no image column to its input frame."""


class DetectionMixin:
    def __init__(self, runner: Runner, thread_count: int | None) -> None:
        self._runner, self._thread_count = runner, thread_count
        self.name, self.names, self.files = runner.name, runner.names, runner.files

    def detect(
        self,
        image: ImageLike,
        threshold: float = DETECT_THRESHOLD,
        *,
        iou: float = NMS_IOU,
        max_detections: int | None = None,
        classes: Classes = None,
        tile: Size | None = None,
        tile_overlap: float = TILE_OVERLAP,
    ) -> Detections:
        """Detect the objects in one image.

        Args:
            image: A path, encoded bytes, a PIL image, or an RGB uint8 array or tensor (HWC or CHW).
            threshold: The score, from 0 to 1, that a detection must exceed.
            iou: The IoU threshold of per-class non-maximum suppression (NMS).
            max_detections: The maximum number of detections per image, or None for no limit.
            classes: The names or indices of the classes to keep, or None for all.
            tile: The size of overlapping tiles in image pixels, as an int or (height, width). The model runs on each
                tile and on the entire image, which finds small objects in large images.
            tile_overlap: The minimum overlap of adjacent tiles, as a fraction of their size.

        Returns:
            The `Detections` of the image.

        Raises:
            InputError: If `image` cannot be read or an argument is invalid.

        Example:
            >>> detector.detect("dog.jpg", classes=["dog"]).names
            ['dog']
        """
        predictor = self._create_predictor(threshold, iou, max_detections, classes, tile, tile_overlap)
        return predictor.detect_image(convert_to_rgb_array(image))

    def stream(
        self,
        images: Iterable[ImageLike],
        threshold: float = DETECT_THRESHOLD,
        *,
        iou: float = NMS_IOU,
        max_detections: int | None = None,
        classes: Classes = None,
        tile: Size | None = None,
        tile_overlap: float = TILE_OVERLAP,
    ) -> Iterator[Detections]:
        """Detect the objects in each image of an iterable.

        `images` is not read ahead, so a camera may reuse its buffer.

        Args:
            images: An iterable of the inputs that `detect` accepts.
            threshold: The score, from 0 to 1, that a detection must exceed.
            iou: The IoU threshold of per-class non-maximum suppression (NMS).
            max_detections: The maximum number of detections per image, or None for no limit.
            classes: The names or indices of the classes to keep, or None for all.
            tile: The size of overlapping tiles in image pixels, as an int or (height, width). The model runs on each
                tile and on the entire image, which finds small objects in large images.
            tile_overlap: The minimum overlap of adjacent tiles, as a fraction of their size.

        Returns:
            An iterator with one `Detections` per image.

        Raises:
            InputError: If an argument is invalid or, during iteration, an image cannot be read.

        Example:
            >>> for detections in detector.stream(["dog.jpg", "horses.jpg"]):
            ...     print(detections.names)
        """
        predictor = self._create_predictor(threshold, iou, max_detections, classes, tile, tile_overlap)
        return (predictor.detect_image(convert_to_rgb_array(image)) for image in images)

    def predict(
        self,
        frame: DataFrame,
        threshold: float = DETECT_THRESHOLD,
        *,
        iou: float = NMS_IOU,
        max_detections: int | None = None,
        classes: Classes = None,
        batch_size: int | None = None,
        tile: Size | None = None,
        tile_overlap: float = TILE_OVERLAP,
    ) -> DataFrame:
        """Add a lazy `detections` column to a frame.

        Args:
            frame: A frame with an `image` column, or else a `path` column.
            threshold: The score, from 0 to 1, that a detection must exceed.
            iou: The IoU threshold of per-class non-maximum suppression (NMS).
            max_detections: The maximum number of detections per image, or None for no limit.
            classes: The names or indices of the classes to keep, or None for all.
            batch_size: The number of images per forward pass. By default, the backend selects it.
            tile: The size of overlapping tiles in image pixels, as an int or (height, width). The model runs on each
                tile and on the entire image, which finds small objects in large images.
            tile_overlap: The minimum overlap of adjacent tiles, as a fraction of their size.

        Returns:
            `frame` with a column that holds one `Detections` per row.

        Raises:
            InputError: If an argument is invalid or, during iteration, an image cannot be read.

        Example:
            >>> for row in detector.predict(DataFrame.from_folder("photos")):
            ...     print(row["path"], row["detections"].names)
        """
        predictor = self._create_predictor(threshold, iou, max_detections, classes, tile, tile_overlap, batch_size)
        return self._add_detections(frame, predictor)

    def evaluate(
        self,
        frame: DataFrame,
        threshold: float = EVALUATE_THRESHOLD,
        *,
        iou: float = NMS_IOU,
        max_detections: int | Literal["auto"] | None = "auto",
        batch_size: int | None = None,
        class_map: Mapping[str, str] | None = None,
        progress: bool = False,
        tile: Size | None = None,
        tile_overlap: float = TILE_OVERLAP,
    ) -> feedframe.detector.Report:
        """Compute COCO's box metrics on an annotated frame.

        Classes are matched by name. In a process group, every rank must call this with `frame.shard()`, and all receive
        the same report.

        Args:
            frame: An unbatched frame with annotations, such as `DataFrame.from_coco` returns.
            threshold: The score, from 0 to 1, that a detection must exceed.
            iou: The IoU threshold of per-class non-maximum suppression (NMS).
            max_detections: The limit for both detection and scoring. "auto" is 100, or the largest object count of an
                image if that is higher. None keeps all detections, and scores like "auto".
            batch_size: The number of images per forward pass. By default, the backend selects it.
            class_map: Maps the detector's class names to the dataset's, and overrides matching by name.
            progress: Whether to show a progress bar on a terminal.
            tile: The size of overlapping tiles in image pixels, as an int or (height, width). The model runs on each
                tile and on the entire image, which finds small objects in large images.
            tile_overlap: The minimum overlap of adjacent tiles, as a fraction of their size.

        Returns:
            The `Report`.

        Raises:
            InputError: If `frame` has no annotations or no object to score, the detector lacks one of its classes and
                there is no `class_map`, or an image cannot be read.

        Example:
            >>> report = detector.evaluate(DataFrame.from_coco("instances_val2017.json", images="val2017"))
            >>> print(report.ap, report.ap50)
        """
        from tqdm import tqdm

        from feedframe.detector.evaluation.evaluator import Evaluator

        tiling = Tiling.from_arguments(tile, tile_overlap)
        frame = frame.epoch(frame.next_epoch)  # Score all rows, even if a loaded state skips some.
        limit = None if max_detections == "auto" else max_detections
        evaluator = Evaluator(frame, names=self.names, class_map=class_map, max_detections=limit)
        if max_detections == "auto":
            limit = max(all_gather_object(evaluator.max_detections))
        labels = np.asarray(evaluator.scored_labels, np.int64)
        config = PostprocessConfig(threshold, iou, limit, None if len(labels) == len(self.names) else labels)
        predictor = Predictor(self._runner, self.names, config, tiling, batch_size, self._thread_count)

        def record_detections() -> None:
            rows = self._add_detections(frame, predictor).select("image_id", "detections")
            for row in tqdm(rows, unit="image", leave=False, disable=None if progress else True):
                detections = row["detections"]
                evaluator.update([row["image_id"]], [detections.boxes], [detections.scores], [detections.labels])

        call_fork_safely(record_detections)
        spec = self._runner.input_spec
        settings = {
            "size": spec.size and "x".join(map(str, require_size("size", spec.size))),
            "fit": spec.size and spec.fit,
            "backend": self._runner.backend,
            "precision": getattr(self._runner, "options", {}).get("precision"),
            "threshold": float(threshold),
            "iou": float(iou),
            "tile": tiling and "x".join(map(str, tiling.size)),
            "tile_overlap": tiling and float(tile_overlap),
            "class_map": dict(class_map) if class_map else None,
        }
        provided_settings = {name: value for name, value in settings.items() if value is not None}
        return evaluator.compute(model=self.name, settings=provided_settings)

    def prepare(self, frame: DataFrame) -> DataFrame:
        """Resize the images of a frame to the model's input size.

        Args:
            frame: A frame with an `image` column, or else a `path` column.

        Returns:
            `frame` with an `image` column that is resized according to `fit`.

        Example:
            >>> batch = next(iter(detector.prepare(frame).batch(8)))
        """
        frame, spec = self._ensure_image_column(frame, "image")[0], self._runner.input_spec
        return frame if spec.size is None else self._resize_images(frame, spec)

    def _resize_images(self, frame: DataFrame, spec: InputSpec) -> DataFrame:
        return resize_for_model(frame, "image", "image", spec)

    def _create_predictor(
        self,
        threshold: float,
        iou: float,
        max_detections: int | None,
        classes: Classes,
        tile: Size | None = None,
        tile_overlap: float = TILE_OVERLAP,
        batch_size: int | None = None,
    ) -> Predictor:
        labels = None if classes is None else find_labels(self.names, classes)
        config = PostprocessConfig(threshold, iou, max_detections, labels)
        tiling = Tiling.from_arguments(tile, tile_overlap)
        return Predictor(self._runner, self.names, config, tiling, batch_size, self._thread_count)

    def _ensure_image_column(self, frame: DataFrame, into: str) -> tuple[DataFrame, str]:
        """Return `frame` and its image column: "image" if that exists, or else `into`, which is read from `path`."""
        # With on_error="skip", the detections of a replacement row would be reported for the unreadable file.
        frame = frame.options(on_error="raise")
        if self._thread_count is not None:
            frame = frame.options(workers=self._thread_count)
        return (frame, "image") if "image" in frame.columns else (frame.read_image("path", into=into), into)

    def _add_detections(self, frame: DataFrame, predictor: Predictor) -> DataFrame:
        frame, column = self._ensure_image_column(frame, _SOURCE_COLUMN)
        frame = predictor.add_detections(frame, column)
        if column != _SOURCE_COLUMN:
            return frame
        annotations = frame.plan.get_annotation_columns(column)  # `read_image` took them from the paths.
        rebound = {name: replace(annotation, image_column="path") for name, annotation in annotations.items()}
        return frame.with_plan(frame.plan.with_columns(rebound)).drop(column)
