"""Accumulates the detections of any detector, on any number of ranks, and scores them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats.image_sizes import measure_images
from feedframe.dataframe.values.column_values import as_numpy
from feedframe.detector.evaluation.class_matching import UNSCORED, match_classes
from feedframe.detector.evaluation.coco_metrics import CocoScorer
from feedframe.detector.evaluation.coco_results import LABEL, ResultRows
from feedframe.detector.evaluation.edited_truth import apply_edits, read_edited_objects
from feedframe.detector.evaluation.report import Report
from feedframe.detector.evaluation.results_reader import IdScheme, read_results
from feedframe.detector.evaluation.shape_scoring import (
    KEYPOINT_DETECTIONS,
    DetectionShapes,
    IouType,
    ShapeMetric,
    pack_shapes,
    remove_derived_box,
)
from feedframe.detector.inference.postprocessing import EVALUATE_DETECTIONS
from feedframe.detector.ranks import all_gather_object
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger
from feedframe.ops.runtime.distributed import has_process_group
from feedframe.ops.runtime.lazy_imports import is_tensor, torch
from feedframe.ops.validation import require_integer

type PerImage = Collection[Any] | torch.Tensor
"""A list, array or tensor with one entry per image."""


class Evaluator:
    """Computes COCO's box, mask or keypoint metrics for the detections of any detector.

    The ground truth is the annotations of the images in `frame`, including any edits by `map`.

    Args:
        frame: An unbatched frame with annotations, such as `DataFrame.from_coco` returns.
        names: The detector's class names, which are matched to the dataset's. By default, labels are indices into
            `frame.classes`.
        class_map: Maps the detector's class names to the dataset's, and overrides matching by name.
        max_detections: The number of highest-scoring detections that are scored per image and class. By default 100 (20
            for keypoints), or the largest object count of an image if that is higher.
        iou_type: "bbox" scores boxes. "segm" scores masks and needs a frame that was opened with `masks=True`.
            "keypoints" scores object keypoint similarity (OKS) and needs `keypoints=True`.
        keypoint_sigmas: The OKS tolerance of each keypoint, relative to its object's scale. The default is COCO's,
            which requires 17 keypoints.

    Raises:
        InputError: If `frame` is batched, lacks the annotations to score or has edits that cannot be ground truth, or
            if `names` lacks one of its classes and there is no `class_map`.

    Example:
        >>> evaluator = Evaluator(frame)
        >>> evaluator.update(image_ids, boxes, scores, labels)
        >>> print(evaluator.compute())
    """

    def __init__(
        self,
        frame: DataFrame,
        names: Sequence[str] | None = None,
        class_map: Mapping[str, str] | None = None,
        *,
        max_detections: int | None = None,
        iou_type: IouType = "bbox",
        keypoint_sigmas: Sequence[float] | None = None,
    ) -> None:
        if frame.annotations is None:
            raise InputError("Scoring needs a frame with annotations, such as DataFrame.from_coco returns")
        if frame.plan.is_batched:
            raise InputError("Scoring needs an unbatched frame: pass the frame from before `batch`")
        self._annotations = annotations = frame.annotations
        self._metric = metric = ShapeMetric.create(iou_type, annotations, keypoint_sigmas)
        self._index_by_id = {_format_image_id(id_): image for image, id_ in enumerate(annotations.list_image_ids())}
        images = [self._index_by_id[_format_image_id(id_)] for id_ in frame.column("image_id")]
        self._images = set(images)
        # Validate the image sizes here, because the caller's code may never call `read_image`.
        measure_images(annotations.take(np.unique(np.array(images, np.int64))))
        self._edits = edits = read_edited_objects(
            frame.plan, frame.next_epoch, images, metric.column if metric else None
        )
        labels = annotations.labels if edits is None else edits.labels
        names = annotations.classes if names is None else names
        self._class_matches = match_classes(names, annotations, labels, class_map)
        self._scored_classes = np.unique(self._class_matches[self.scored_labels])
        self._is_scored_class = np.isin(np.arange(len(annotations.classes) + 1), self._scored_classes)
        if max_detections is None:
            truth = annotations if edits is None else apply_edits(annotations, [edits])
            minimum = KEYPOINT_DETECTIONS if iou_type == "keypoints" else EVALUATE_DETECTIONS
            max_detections = int(np.diff(truth.offsets)[images].max(initial=minimum))
        self.max_detections = require_integer("max_detections", max_detections)
        """The detection limit for this rank's images. `compute` uses the maximum over all ranks."""
        self._detections: dict[int, ResultRows] = {}
        self._shapes: dict[int, DetectionShapes] = {}
        self._results_name: str | None = None

    @property
    def scored_labels(self) -> NDArray[np.int64]:
        """The detector's labels that match a class of the dataset. `update` drops detections with other labels."""
        return np.flatnonzero(self._class_matches != UNSCORED)

    def update(
        self,
        image_ids: PerImage,
        boxes: PerImage | None,
        scores: PerImage,
        labels: PerImage,
        *,
        masks: PerImage | None = None,
        keypoints: PerImage | None = None,
    ) -> None:
        """Record the detections of one or more images.

        Each argument is a list, array or tensor with one entry per image. Passing an image again replaces its
        detections. A call that raises records nothing.

        Args:
            image_ids: Values of the frame's `image_id` column.
            boxes: An (n, 4) array per image: xyxy in the pixels of the image file. With masks or keypoints, boxes
                only determine the size range of a false positive, and None uses the area of the shape instead.
            scores: An (n,) array per image.
            labels: An (n,) array per image: indices into `names`, or into `frame.classes` without `names`.
            masks: With `iou_type="segm"`, a binary (n, H, W) or (n, 1, H, W) array per image, of the file's size.
            keypoints: With `iou_type="keypoints"`, an (n, points, 2 or 3) array per image, in the file's pixels.

        Raises:
            InputError: If an id is not in the frame, or a shape, box, score, label, mask or keypoint is invalid.

        Example:
            >>> evaluator.update([139], [[[10, 20, 50, 80]]], [[0.9]], [[0]])
        """
        shape_arguments = {"masks": masks, "keypoints": keypoints}
        column = self._metric.column if self._metric else None
        for name, values in shape_arguments.items():
            if (values is None) == (name == column):
                iou_type = self._metric.iou_type if self._metric else "bbox"
                raise InputError(
                    f"With iou_type={iou_type!r}, update {'needs' if values is None else 'takes no'} {name}="
                )
        try:
            absent = [None] * len(image_ids)
            optional: Any = (
                absent if boxes is None and column else boxes,
                shape_arguments[column] if column else absent,
            )
            entries = list(zip(image_ids, scores, labels, *optional, strict=True))
        except TypeError, ValueError:
            raise InputError(
                "update takes four sequences of equal length, with an entry for each image; "
                "for a single image, pass [image_id], [boxes], [scores], [labels]"
            ) from None
        results = {self._get_image_index(id_): self._convert_detections(id_, *arrays) for id_, *arrays in entries}
        for image, (rows, shapes) in results.items():
            self._record_detections(image, rows, shapes)

    def load_results(
        self, path: StrPath, *, id_scheme: IdScheme | None = None, class_map: Mapping[str, str] | None = None
    ) -> None:
        """Replace all recorded detections with those in a file.

        An image that is absent from the file has no detections. Images outside the frame are ignored.

        Args:
            path: A COCO results list, or a COCO dataset whose annotations have a score. A dataset is matched by file
                name and class name.
            id_scheme: How the file identifies images and classes. "dataset" means the dataset's ids. The others
                identify an image by its file stem, and a class by its "zero-based" or "one-based" index or its "coco"
                category id. By default, it is "dataset", or "one-based" for a recognized Ultralytics file.
            class_map: Maps the class names of a COCO dataset file to the frame's.

        Raises:
            InputError: If the file is malformed, an id or name has no match, or `id_scheme` is None and the boxes match
                the objects much better under another scheme.

        Example:
            >>> evaluator.load_results("predictions.json", id_scheme="one-based")
        """
        rows, shapes = read_results(path, self._annotations, id_scheme, class_map, self._metric)
        self._detections, self._shapes = {}, {}
        for image in self._images:
            self._record_detections(image, rows[image], shapes[image] if shapes else None)
        self._results_name = Path(path).name

    def compute(self, *, model: str | None = None, settings: Mapping[str, Any] | None = None) -> Report:
        """Score all recorded detections.

        In a process group, every rank must call this, and all receive the same report.

        Args:
            model: The detector's name in the report. By default, the name of the file that `load_results` read.
            settings: JSON-serializable values that the report lists with that name, such as the input size.

        Returns:
            The `Report`.

        Raises:
            InputError: If the images contain no object of a scored class, so that AP is undefined.

        Example:
            >>> print(evaluator.compute().ap)
        """
        images: set[int] = set()
        detections: dict[int, ResultRows] = {}
        shapes: dict[int, DetectionShapes] = {}
        rank_states = all_gather_object(
            (self._images, self._detections, self._shapes, self._edits, self.max_detections)
        )
        for rank_images, rank_detections, rank_shapes, _, _ in rank_states:
            images |= rank_images
            detections |= rank_detections
            shapes |= rank_shapes
        if missing_count := len(images - detections.keys()):
            message = "%d of %d images were not passed to update: their objects count as false negatives"
            logger.warning(message, missing_count, len(images))
        edits = [rank_edits for *_, rank_edits, _ in rank_states if rank_edits is not None]
        truth = apply_edits(self._annotations, edits) if edits else self._annotations
        max_detections = max(limit for *_, limit in rank_states)
        classes = self._scored_classes.tolist()
        scorer = CocoScorer(truth, images, classes, detections, max_detections, self._metric, shapes)
        model = model or self._results_name
        return Report(**scorer.compute_metrics(), model=model, settings=dict(settings or {}), scorer=scorer)

    def _get_image_index(self, image_id: object) -> int:
        image = self._index_by_id.get(_format_image_id(image_id))
        # A shuffled shard has different images in each epoch, so a rank may receive any image of the dataset.
        if image is None or not (image in self._images or has_process_group()):
            raise InputError(
                f"No image in the frame has the id {_format_image_id(image_id)}; "
                f"its `image_id` column holds the ids of {self._annotations.origin}"
            )
        return image

    def _record_detections(self, image: int, rows: ResultRows, shapes: DetectionShapes | None) -> None:
        """Store the detections of one image that have a scored class."""
        # The last flag is False, and is selected by UNSCORED and by the classes that `map_classes` dropped.
        is_scored = self._is_scored_class[rows[:, LABEL].astype(np.int64)]
        self._detections[image] = rows.compress(is_scored, axis=0)
        if shapes is not None:
            self._shapes[image] = shapes[is_scored]

    def _convert_detections(
        self, image_id: object, scores: Any, labels: Any, boxes: Any, shape_values: Any
    ) -> tuple[ResultRows, DetectionShapes | None]:
        shapes = None
        try:
            if self._metric:
                size = self._annotations.sizes[self._get_image_index(image_id)].tolist()
                shapes = pack_shapes(self._metric.convert_arrays(shape_values, size))
                if len(shapes) != len(scores):
                    raise ValueError(f"there are {len(scores)} scores, but {len(shapes)} {self._metric.column}")
                if boxes is None:
                    boxes = np.reshape([fields["bbox"] for fields in shapes], (-1, 2, 2)).cumsum(axis=1).reshape(-1, 4)
                else:
                    for fields in shapes:
                        remove_derived_box(fields)
            boxes, scores, labels = (np.asarray(as_numpy(values), np.float64) for values in (boxes, scores, labels))
            boxes = boxes if boxes.size else boxes.reshape(0, 4)
            _validate_detections(boxes, scores, labels, len(self._class_matches))
        except (TypeError, ValueError) as error:
            raise InputError(f"Invalid detections for image {_format_image_id(image_id)}: {error}") from None
        classes = self._class_matches[labels.astype(np.int64)]
        rows = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores, classes])
        return rows, shapes


def _validate_detections(boxes: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any], class_count: int) -> None:
    if boxes.shape[1:] != (4,) or not scores.shape == labels.shape == boxes.shape[:1]:
        raise ValueError(
            "boxes, scores and labels must have shapes (n, 4), (n,) and (n,), "
            f"not {boxes.shape}, {scores.shape} and {labels.shape}"
        )
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise ValueError("boxes and scores must be finite")
    inverted = boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)]
    if len(inverted):
        raise ValueError(f"boxes must be (x1, y1, x2, y2), but {inverted[0].tolist()} has x2 < x1 or y2 < y1")
    invalid_labels = labels[(labels < 0) | (labels >= class_count) | (labels != labels.round())]
    if len(invalid_labels):
        raise ValueError(
            f"labels must be class indices from 0 to {class_count - 1}, not category ids; found {invalid_labels[0]:g}"
        )


def _format_image_id(image_id: object) -> str:
    """Convert a Python, numpy, Arrow or torch id to its canonical string."""
    return str(image_id.tolist() if is_tensor(image_id) else image_id)
