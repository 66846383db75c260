"""Precision, recall and F1 over all classes, as functions of the score threshold."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.evaluation.coco_metrics import Matches
from feedframe.detector.evaluation.coco_results import SCORE


class OperatingPoint(NamedTuple):
    threshold: float
    """The `threshold` argument of `detect`, which keeps the scores above it."""
    f1: float
    precision: float
    recall: float

    def __str__(self) -> str:
        return (
            f"Best F1 {self.f1:.4f} at threshold {self.threshold:.4f}: "
            f"precision {self.precision:.4f}, recall {self.recall:.4f}"
        )


def compute_operating_points(matches: Matches) -> NDArray[np.float64]:
    """Return one row of `OperatingPoint` fields per distinct score, in descending order of score."""
    scores = np.concatenate([matches.true_positives[:, SCORE], matches.false_positives[:, SCORE]])
    negated, score_indices = np.unique(-scores, return_inverse=True)
    detection_counts = np.bincount(score_indices).cumsum()
    true_positive_counts = np.bincount(score_indices[: len(matches.true_positives)], minlength=len(negated)).cumsum()
    object_count = len(matches.matched_objects) + len(matches.missed_objects)
    # Each threshold is halfway to the next lower score. The last one is just below the lowest score.
    next_negated = np.append(negated[1:], negated[-1:] + 2e-6 * np.maximum(np.abs(negated[-1:]), 1e-6))
    f1 = 2 * true_positive_counts / (detection_counts + object_count)
    precision, recall = true_positive_counts / detection_counts, true_positive_counts / object_count
    return np.column_stack([-(negated + next_negated) / 2, f1, precision, recall])


def find_best_f1(points: NDArray[np.float64]) -> OperatingPoint | None:
    """Return the point with the highest F1, or None if there is no true positive."""
    return OperatingPoint(*points[points[:, 1].argmax()].tolist()) if points[:, 1].any() else None
