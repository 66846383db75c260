"""Greedy per-class non-maximum suppression."""

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel, subroutine
from feedframe.ops.errors import InputError

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

_NO_SLOT = -1


def non_max_suppression(
    boxes: Floats,
    scores: Floats,
    *,
    threshold: float,
    iou: float,
    max_detections: int | None = None,
    diou_beta: float | None = None,
) -> tuple[Indices, Indices]:
    """Return the retained (box indices, class indices) by descending score, with ties in index order.

    `boxes` is (n, 4) xyxy and `scores` is (n, classes). A candidate is retained if its score exceeds `threshold` and
    its overlap with every higher-scoring retained box of its class is at most `iou`. With `diou_beta`, the overlap is
    Distance-IoU: IoU - (squared center distance / squared diagonal of the enclosing box) ** diou_beta.
    """
    boxes, scores = np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(scores, np.float32)
    if scores.ndim != 2 or boxes.shape != (len(scores), 4):
        raise InputError(f"expected boxes (n, 4) and scores (n, classes), not {boxes.shape} and {scores.shape}")
    flat_scores = scores.ravel()
    candidates = np.flatnonzero(flat_scores > threshold)
    max_count = len(candidates) if max_detections is None else min(len(candidates), max_detections)
    retained, links = np.empty((2, max_count), np.int64)
    heads = np.full(scores.shape[1], _NO_SLOT, np.int64)
    beta = np.nan if diou_beta is None else float(diou_beta)
    count = _suppress_overlaps(boxes, flat_scores, candidates, float(iou), beta, retained, links, heads)
    return np.divmod(retained[:count], scores.shape[1])


@kernel
def _suppress_overlaps(
    boxes: Floats,
    scores: Floats,
    candidates: Indices,
    iou: float,
    diou_beta: float,
    retained: Indices,
    links: Indices,
    heads: Indices,
) -> int:
    """Fill `retained` from `candidates`, each `box_index * class_count + class_index`, and return the count.

    A heap orders the candidates, so those beyond the limit are never sorted. The retained slots of each class form a
    linked list, from `heads[class_index]` through `links[slot]`, so other classes are not visited.
    """
    class_count, heap_size, count = len(heads), len(candidates), 0
    for root in range(heap_size // 2 - 1, -1, -1):
        _sift_down(candidates, root, heap_size, scores)
    while heap_size > 0 and count < len(retained):
        candidate = candidates[0]
        heap_size -= 1
        candidates[0] = candidates[heap_size]
        _sift_down(candidates, 0, heap_size, scores)
        box_index, class_index = divmod(candidate, class_count)
        box, slot = boxes[box_index], heads[class_index]
        while slot != _NO_SLOT and not _exceeds_overlap(box, boxes[retained[slot] // class_count], iou, diou_beta):
            slot = links[slot]
        if slot == _NO_SLOT:
            retained[count], links[count], heads[class_index] = candidate, heads[class_index], count
            count += 1
    return count


@subroutine
def _has_priority(first: int, second: int, scores: Floats) -> bool:
    return bool(scores[first] > scores[second] or (scores[first] == scores[second] and first < second))


@subroutine
def _sift_down(heap: Indices, parent: int, size: int, scores: Floats) -> None:
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _has_priority(heap[child + 1], heap[child], scores):
            child += 1
        if _has_priority(heap[parent], heap[child], scores):
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@subroutine
def _exceeds_overlap(a: Floats, b: Floats, iou: float, diou_beta: float) -> bool:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return False
    intersection = width * height
    overlap = intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)
    if np.isnan(diou_beta):
        return bool(overlap > iou)
    distance = ((a[0] + a[2] - b[0] - b[2]) ** 2 + (a[1] + a[3] - b[1] - b[3]) ** 2) / 4
    diagonal = (max(a[2], b[2]) - min(a[0], b[0])) ** 2 + (max(a[3], b[3]) - min(a[1], b[1])) ** 2
    return bool(overlap - (distance / diagonal) ** diou_beta > iou)
