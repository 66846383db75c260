"""AP on resamples of the images. Detections are matched once, and a resample only changes each image's weight."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from feedframe.dataframe.values.column_values import Indices, compute_offsets
from feedframe.detector.evaluation.coco_metrics import Outcomes
from feedframe.ops.compiler.jit import kernel
from feedframe.ops.runtime.thread_pool import map_in_parallel

Floats = NDArray[np.float64]

_RECALLS = np.linspace(0, 1, 101)


class WeightedScorer:
    """Computes the AP of each of `classes` as if every image occurred as many times as its weight. Thread-safe."""

    def __init__(self, outcomes: Outcomes, classes: Sequence[int]) -> None:
        """`classes` is sorted, and contains the label of every object."""
        selected = np.flatnonzero(np.isin(outcomes.labels, classes))
        order = selected[np.lexsort((outcomes.images[selected], -outcomes.scores[selected], outcomes.labels[selected]))]
        class_indices = np.searchsorted(classes, outcomes.labels[order])
        self._class_count, self._iou_count = len(classes), len(outcomes.is_true)
        self._images = outcomes.images[order]
        self._class_starts = compute_offsets(np.bincount(class_indices, minlength=len(classes)))
        # Most detections are false positives, which a running sum counts. Only the others are visited per IoU.
        iou_indices, self._event_ranks = np.nonzero(~outcomes.is_false[:, order])
        self._event_ranks = np.ascontiguousarray(self._event_ranks)
        self._is_true = outcomes.is_true[iou_indices, order[self._event_ranks]]
        curve_indices = iou_indices * len(classes) + class_indices[self._event_ranks]
        self._curve_starts = compute_offsets(np.bincount(curve_indices, minlength=self._iou_count * len(classes)))
        self._object_images = outcomes.object_images
        self._object_classes = np.searchsorted(classes, outcomes.object_labels)

    def compute_aps(self, image_weights: Indices) -> Floats:
        """Return (IoU, class) APs, with NaN for a class whose objects all have the weight 0."""
        object_counts = np.bincount(self._object_classes, image_weights[self._object_images], self._class_count)
        cumulative_weights = compute_offsets(image_weights[self._images])
        aps = np.empty((self._iou_count, self._class_count))
        curves = self._curve_starts, self._event_ranks, self._is_true
        scratch = np.empty_like(_RECALLS)
        _integrate_curves(curves, self._class_starts, cumulative_weights, object_counts, _RECALLS, scratch, aps)
        return aps


@kernel
def _integrate_curves(
    curves: tuple[Indices, Indices, NDArray[np.bool_]],
    class_starts: Indices,
    cumulative_weights: Indices,
    object_counts: NDArray[np.float64],
    recalls: Floats,
    precisions: Floats,
    aps: Floats,
) -> None:
    """Fill `aps` with COCO's mean of the interpolated precision at `recalls`.

    Detections are ranked by class and descending score. Each (IoU, class) curve lists the ranks of its true positives
    and ignored detections. `precisions[i]` is the best precision at a recall from `recalls[i]` to the next one.
    """
    curve_starts, ranks, is_true = curves
    class_count = len(object_counts)
    for curve in range(len(curve_starts) - 1):
        class_index = curve % class_count
        precisions[:] = 0
        true_count, skipped_count, level = 0, cumulative_weights[class_starts[class_index]], 0
        for event in range(curve_starts[curve], curve_starts[curve + 1]):
            cumulative_weight = cumulative_weights[ranks[event] + 1]
            weight = cumulative_weight - cumulative_weights[ranks[event]]
            if not is_true[event]:
                skipped_count += weight
            elif weight:
                true_count += weight
                while level + 1 < len(recalls) and recalls[level + 1] <= true_count / object_counts[class_index]:
                    level += 1
                precisions[level] = max(precisions[level], true_count / (cumulative_weight - skipped_count))
        total, envelope = 0.0, 0.0
        for index in range(level, -1, -1):
            envelope = max(envelope, precisions[index])
            total += envelope
        aps[curve // class_count, class_index] = total / len(recalls) if object_counts[class_index] else np.nan


def summarize_aps(aps: Floats) -> Floats:
    """Reduce (IoU, class) `aps` to AP, AP50, AP75 and then the AP of each class. Means skip NaN classes."""
    is_present = ~np.isnan(aps[0])
    by_iou = aps[:, is_present].mean(axis=1) if is_present.any() else np.full(len(aps), np.nan)
    return np.concatenate([[by_iou.mean(), by_iou[0], by_iou[5]], aps.mean(axis=0)])


def resample_differences(a: WeightedScorer, b: WeightedScorer, image_count: int, count: int, seed: int) -> Floats:
    """Return `summarize_aps` of `b` minus that of `a`, for each of `count` resamples that both share."""

    def compute_difference(index: int) -> Floats:
        images = np.random.default_rng([seed, index]).integers(image_count, size=image_count)
        weights = np.bincount(images, minlength=image_count)
        return summarize_aps(b.compute_aps(weights)) - summarize_aps(a.compute_aps(weights))

    # On fewer images, a resample is too short to amortize passing the GIL between threads.
    return np.array(map_in_parallel(compute_difference, range(count), should_parallelize=image_count >= 1000))


def compute_interval(samples: Floats, image_count: int, confidence: float) -> tuple[float, float]:
    """Return the expanded percentile interval of `samples`, skipping NaN: the resamples without an object.

    Plain percentiles are too narrow for a small `image_count`, so they are widened as Student's t widens a normal
    interval.
    """
    tail = ndtr(stdtrit(image_count - 1, (1 - confidence) / 2) * np.sqrt(image_count / (image_count - 1)))
    low, high = np.nanquantile(samples, [tail, 1 - tail]).tolist()
    return low, high
