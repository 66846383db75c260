"""Finds the object with the highest IoU for each detection, as VOC's rule for difficult objects requires."""

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.annotations import Annotations, compute_box_areas
from feedframe.detector.evaluation.coco_results import LABEL, ResultRows

MATCH_IOU = 0.5
"""The minimum IoU of a true positive, for F1 and the error analysis."""

_MAX_PAIR_COUNT = 1 << 20
"""The maximum number of (detection, object) pairs whose IoU is computed at once."""


def find_best_overlaps(
    annotations: Annotations, image: int, rows: ResultRows
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each of `rows`, the index of the same-class object in `image` with the highest IoU, and that IoU.

    The IoU is 0, and the index has no meaning, if no such object overlaps the detection.
    """
    start, stop = annotations.offsets[image : image + 2].tolist()
    indices, best_ious = np.zeros(len(rows), np.int64), np.zeros(len(rows))
    if start == stop:
        return indices, best_ious
    boxes, labels = annotations.boxes[start:stop], annotations.labels[start:stop]
    areas, chunk_size = compute_box_areas(boxes), max(1, _MAX_PAIR_COUNT // len(boxes))
    for offset in range(0, len(rows), chunk_size):
        chunk = slice(offset, offset + chunk_size)
        corners, sizes = rows[chunk, None, :2], rows[chunk, None, 2:4]
        sides = np.minimum(corners + sizes, boxes[:, 2:]) - np.maximum(corners, boxes[:, :2])
        intersections = sides.clip(0).prod(axis=2) * (rows[chunk, LABEL, None] == labels)
        unions = sizes.prod(axis=2) + areas - intersections
        ious = np.divide(intersections, unions, out=np.zeros_like(unions), where=intersections > 0)
        indices[chunk], best_ious[chunk] = start + ious.argmax(axis=1), ious.max(axis=1)
    return indices, best_ious


def compute_difficult_ious(annotations: Annotations, image: int, rows: ResultRows) -> NDArray[np.float64]:
    """For each of `rows`, its IoU with the object that it overlaps most if that one is difficult, else 0.

    VOC ignores the detection at every IoU threshold up to this value.
    """
    if not annotations.difficult[annotations.offsets[image] : annotations.offsets[image + 1]].any():
        return np.zeros(len(rows))
    indices, ious = find_best_overlaps(annotations, image, rows)
    return np.where(annotations.difficult[indices], ious, 0)
