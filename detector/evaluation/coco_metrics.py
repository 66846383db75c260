"""COCO's metrics, with VOC's rule for difficult objects."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.annotations import Annotations
from feedframe.detector.evaluation import hotcoco_backend
from feedframe.detector.evaluation.coco_results import LABEL, SCORE, ResultRows
from feedframe.detector.evaluation.hotcoco_backend import DetectionTable, GroundTruth
from feedframe.detector.evaluation.overlaps import MATCH_IOU, compute_difficult_ious
from feedframe.detector.evaluation.shape_scoring import DetectionShapes, IouType, ShapeFields, ShapeMetric
from feedframe.ops.errors import InputError

_MAX_AREA = 1e10
"""COCO's metrics ignore larger objects."""

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
_IOU_75_INDEX = 5
_RECALL_LIMITS = (1, 10, 100)
_AREA_NAMES = ("small", "medium", "large")
"""Indices 1 to 3 of the curves' area axis. Index 0 is objects of any area."""


class Matches(NamedTuple):
    """The match status of each object and detection. Ignored ones appear in no field."""

    matched_objects: NDArray[np.int64]
    """Indices into the annotations' objects, like `missed_objects`."""
    missed_objects: NDArray[np.int64]
    true_positives: NDArray[np.float64]
    """`ResultRows` with the index into `detection_shapes`, if any, and last the image index. So is the next field."""
    false_positives: NDArray[np.float64]


class Outcomes(NamedTuple):
    """The result of matching at every IoU threshold. Images are indices into the scorer's `images`."""

    images: NDArray[np.int64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    is_true: NDArray[np.bool_]
    """(IoU, detection), like `is_false`. An ignored detection is neither."""
    is_false: NDArray[np.bool_]
    object_images: NDArray[np.int64]
    """The image of each object that counts toward recall, and in `object_labels` its class."""
    object_labels: NDArray[np.int64]


class CocoScorer:
    """Scores `detections` against the ground truth of `images`. Images and classes are indices into `annotations`."""

    def __init__(
        self,
        annotations: Annotations,
        images: Collection[int],
        classes: list[int],
        detections: Mapping[int, ResultRows],
        max_detections: int,
        metric: ShapeMetric | None = None,
        shapes: Mapping[int, DetectionShapes] | None = None,
    ) -> None:
        """With a `metric`, the `shapes` of `detections` are scored instead of their boxes."""
        self.metric, self.shapes = metric, shapes or {}
        self.iou_type: IouType = metric.iou_type if metric else "bbox"
        self.annotations, self.classes, self.max_detections = annotations, classes, max_detections
        # COCO breaks score ties by image id, so the renumbered ids preserve the order of the original ones.
        self.images = sorted(images, key=annotations.list_image_ids().__getitem__)
        self.detections = {image: detections[image] for image in self.images if image in detections}
        self._coco_image_ids = np.zeros(len(annotations), dtype=np.int64)
        self._coco_image_ids[self.images] = np.arange(1, len(self.images) + 1)
        is_scored = (self._coco_image_ids[annotations.image_indices] > 0) & np.isin(annotations.labels, classes)
        self._object_indices = np.flatnonzero(is_scored & ~annotations.difficult)
        self._is_ignored = annotations.crowd
        if self.iou_type == "keypoints":
            self._is_ignored = annotations.crowd | (annotations.count_keypoints() == 0)
        area = annotations.area[self._object_indices]
        if not (~self._is_ignored[self._object_indices] & (area >= 0) & (area <= _MAX_AREA)).any():
            raise InputError(
                f"AP is undefined: the {len(self.images)} selected images of {annotations.origin} "
                f"have no labeled object of a scored class with an area from 0 to {_MAX_AREA:.0e}"
            )

    def get_class_titles(self) -> list[str]:
        """Return a unique display name for each class of the dataset."""
        names, ids = self.annotations.classes, self.annotations.category_ids
        name_counts = Counter(names)
        return [name if name_counts[name] == 1 else f"{name} (id {id_})" for name, id_ in zip(names, ids, strict=True)]

    def count_objects(self) -> NDArray[np.int64]:
        """Return the number of objects of each of `classes` that count toward recall."""
        labels = self.annotations.labels[self._object_indices[~self._is_ignored[self._object_indices]]]
        return np.bincount(labels, minlength=len(self.annotations.classes))[self.classes]

    def compute_curves(self) -> tuple[NDArray[np.float64], dict[int, NDArray[np.float64]]]:
        """Return precision (IoU, recall, class, area), and recall (IoU, class, area) by detection limit.

        The class axis follows `classes`. An entry is -1 where there is no ground-truth object.
        """
        limits = [*(limit for limit in _RECALL_LIMITS if limit < self.max_detections), self.max_detections]
        truth, table = self._build_truth(), self._build_detection_table()
        precision, recall = hotcoco_backend.compute_curves(truth, table, self._plan_passes(), limits)
        return precision, {limit: recall[..., index] for index, limit in enumerate(limits)}

    def compute_metrics(self) -> dict[str, Any]:
        """Return the fields of a `Report`."""
        precision, recall_by_limit = self.compute_curves()
        recall, titles = recall_by_limit[self.max_detections], self.get_class_titles()
        curves = {
            "ap": precision[..., 0],
            "ap50": precision[0, ..., 0],
            "ap75": precision[_IOU_75_INDEX, ..., 0],
            **{f"ar{limit}": recall_by_limit.get(limit, recall)[..., 0] for limit in _RECALL_LIMITS},
        }
        for index, name in enumerate(_AREA_NAMES, 1):
            curves |= {f"ap_{name}": precision[..., index], f"ar_{name}": recall[..., index]}
        class_curves = {titles[label]: precision[:, :, index, 0] for index, label in enumerate(self.classes)}
        return {name: _compute_mean(curve) for name, curve in curves.items()} | {
            "iou_type": self.iou_type,
            "images": len(self.images),
            "detections": sum(map(len, self.detections.values())),
            "max_detections": self.max_detections,
            "ap_by_class": {title: _compute_mean(curve) for title, curve in class_curves.items()},
        }

    def compute_matches(self, threshold: float = -np.inf) -> Matches:
        """Match the detections whose score exceeds `threshold` to the objects, at `MATCH_IOU`."""
        truth, table, iou, limit = self._build_matching_arguments(threshold)
        matched, missed, true_positives, false_positives = hotcoco_backend.match_detections(truth, table, iou, limit)
        rows = np.column_stack([table[:, 1:], np.array(self.images)[table[:, 0].astype(np.int64) - 1]])
        objects = self._object_indices
        return Matches(objects[matched], objects[missed], rows[true_positives], rows[false_positives])

    def compute_outcomes(self) -> Outcomes:
        """Match the detections at each of COCO's IoU thresholds."""
        truth, table = self._build_truth(), self._build_detection_table()
        flags_by_pass = []
        for thresholds, mask in self._plan_passes():
            *flags, is_counted = hotcoco_backend.classify_detections(
                truth, table[mask], thresholds, self.max_detections
            )
            flags_by_pass.append(np.zeros((2, len(thresholds), len(table)), bool))
            flags_by_pass[-1][..., mask] = flags
        is_true, is_false = np.concatenate(flags_by_pass, axis=1)
        images, labels = table[:, 0].astype(np.int64) - 1, table[:, 1 + LABEL].astype(np.int64)
        objects = truth["image_ids"][is_counted] - 1, truth["category_ids"][is_counted]
        return Outcomes(images, labels, table[:, 1 + SCORE], is_true, is_false, *objects)

    def compute_tide_errors(self, threshold: float = -np.inf) -> dict[str, Any]:
        """Return the "counts" and "delta_ap" of each TIDE error type, for scores above `threshold`."""
        return hotcoco_backend.compute_tide_errors(*self._build_matching_arguments(threshold))

    def compute_confusion_matrix(self, threshold: float) -> NDArray[np.int64]:
        """Return counts by true class (rows) and detected class (columns), over `classes` and the background."""
        return hotcoco_backend.compute_confusion_matrix(*self._build_matching_arguments(threshold))

    def _plan_passes(self) -> list[tuple[list[float], NDArray[np.bool_]]]:
        """Group the IoU thresholds at which the same detections are scored, each group with their mask."""
        difficult_ious = self._compute_difficult_ious()
        groups = groupby(_IOU_THRESHOLDS, lambda threshold: np.count_nonzero(difficult_ious < threshold))
        threshold_lists = [list(thresholds) for _, thresholds in groups]
        return [(thresholds, difficult_ious < thresholds[0]) for thresholds in threshold_lists]

    def _build_matching_arguments(self, threshold: float) -> tuple[GroundTruth, DetectionTable, float, int]:
        table = self._build_detection_table()
        table = table[(table[:, 1 + SCORE] > threshold) & (self._compute_difficult_ious() < MATCH_IOU)]
        return self._build_truth(), table, MATCH_IOU, self.max_detections

    def _compute_difficult_ious(self) -> NDArray[np.float64]:
        """Return `compute_difficult_ious` for each row of the detection table."""
        if not (self.detections and self.annotations.difficult.any()):
            return np.zeros(sum(map(len, self.detections.values())))
        return np.concatenate([compute_difficult_ious(self.annotations, *item) for item in self.detections.items()])

    def _build_truth(self) -> GroundTruth:
        annotations, objects = self.annotations, self._object_indices
        boxes = annotations.boxes[objects]
        boxes[:, 2:] -= boxes[:, :2]
        truth: GroundTruth = {
            "images": [{"id": image_id} for image_id in range(1, len(self.images) + 1)],
            "categories": [{"id": label, "name": str(label)} for label in self.classes],
            "image_ids": self._coco_image_ids[annotations.image_indices[objects]],
            "category_ids": annotations.labels[objects],
            "boxes": boxes,
            "area": annotations.area[objects],
            "iscrowd": annotations.crowd[objects],
        }
        if self.metric:
            for record, (height, width) in zip(truth["images"], annotations.sizes[self.images].tolist(), strict=True):
                record |= {"height": height, "width": width}
            truth["shapes"] = self._shape_arguments
        return truth

    @cached_property
    def _shape_arguments(self) -> dict[str, Any]:
        assert self.metric
        return {
            "iou_type": self.iou_type,
            "sigmas": self.metric.sigmas,
            "object_fields": self.metric.format_objects(self.annotations, self._object_indices),
            "detection_fields": self.detection_shapes,
        }

    @cached_property
    def detection_shapes(self) -> list[ShapeFields]:
        return list(chain.from_iterable(self.shapes[image] for image in self.detections))

    def _build_detection_table(self) -> NDArray[np.float64]:
        """Concatenate all `ResultRows`, with the renumbered image id as the first column."""
        row_counts = [len(rows) for rows in self.detections.values()]
        table = np.empty((sum(row_counts), 7))
        table[:, 0] = np.repeat(self._coco_image_ids[list(self.detections)], row_counts)
        if self.detections:
            np.concatenate(list(self.detections.values()), out=table[:, 1:])
        return np.column_stack([table, np.arange(len(table))]) if self.metric else table


def _compute_mean(values: NDArray[np.float64]) -> float | None:
    defined = values[values >= 0]
    return float(defined.mean()) if defined.size else None
