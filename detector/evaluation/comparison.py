"""`Comparison`, the paired differences between two reports on the same images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.evaluation.bootstrap import (
    WeightedScorer,
    compute_interval,
    resample_differences,
    summarize_aps,
)
from feedframe.detector.evaluation.coco_metrics import CocoScorer
from feedframe.detector.evaluation.difference import Difference, format_cells
from feedframe.detector.evaluation.html.comparison_page import Side, render_comparison
from feedframe.detector.evaluation.html.page import check_page_target, write_page
from feedframe.detector.evaluation.report import Report
from feedframe.detector.inference.postprocessing import DETECT_THRESHOLD
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath

MIN_INTERVAL_IMAGES = 10
"""With fewer images that have an object, the resamples are too few distinct sets to estimate an interval."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The differences between the detectors A and B, as `compare` returns them. `print` formats it as a table.

    Attributes:
        a: The `Report` of A.
        b: The `Report` of B.
        ap: The `Difference` in AP.
        ap50: The `Difference` in AP at IoU 0.5.
        ap75: The `Difference` in AP at IoU 0.75.
        ap_by_class: The `Difference` in AP of each class that has an object, by the dataset's class name.
        confidence: The confidence level of each interval.
        resamples: The number of bootstrap resamples.
        seed: The seed of the resamples.
    """

    a: Report = field(repr=False)
    b: Report = field(repr=False)
    ap: Difference
    ap50: Difference
    ap75: Difference
    ap_by_class: Mapping[str, Difference] = field(repr=False)
    confidence: float
    resamples: int
    seed: int

    def to_dict(self) -> dict[str, Any]:
        """Convert the comparison to JSON-serializable values.

        Returns:
            A dict with all attributes. Reports and differences are nested dicts.

        Example:
            >>> json.dumps(comparison.to_dict())
        """
        return {
            **{name: getattr(self, name)._asdict() for name in ("ap", "ap50", "ap75")},
            "ap_by_class": {name: metric._asdict() for name, metric in self.ap_by_class.items()},
            **{name: getattr(self, name) for name in ("confidence", "resamples", "seed")},
            "a": self.a.to_dict(),
            "b": self.b.to_dict(),
        }

    def save_html(self, path: StrPath) -> None:
        """Write a self-contained HTML page with the intervals and the images that changed most.

        Args:
            path: The output HTML file.

        Raises:
            InputError: If `path` exists and is not a report that Feedframe wrote.

        Example:
            >>> compare(frame, "old.gguf", "new.gguf").save_html("comparison.html")
        """
        check_page_target(path)
        # Scores are not calibrated between detectors, so each has its own threshold.
        sides = [
            Side(name, report.describe_model(), report.scorer, getattr(report.best_f1, "threshold", DETECT_THRESHOLD))
            for name, report in (("A", self.a), ("B", self.b))
        ]
        notes = self._format_verdict(), self._format_method()
        write_page(path, render_comparison(sides, *self._get_tables(), self._get_header(), *notes))

    def __str__(self) -> str:
        rows = [[*self._get_header(), ""]]
        for table in self._get_tables():
            rows += [[name, *format_cells(metric), "*" * metric.is_significant] for name, metric in table.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]).rstrip()
            for name, *cells in rows
        ]
        return "\n".join([
            f"A: {self.a.describe_model()}\nB: {self.b.describe_model()}\n",
            *lines[:4],
            f"\n{self._format_verdict()}\n\nAP by class",
            *lines[4:],
            f"\n* The interval excludes 0.\n{self._format_method()}",
        ])  # fmt: skip

    def _get_header(self) -> list[str]:
        return ["", "A", "B", "B - A", f"{100 * self.confidence:g}% interval", "Images"]

    def _get_tables(self) -> tuple[dict[str, Difference], dict[str, Difference]]:
        """Return the overall metrics, and the classes: those with an interval first, by ascending difference."""
        by_class = sorted(self.ap_by_class.items(), key=lambda item: (item[1].low is None, item[1].difference))
        return {"AP": self.ap, "AP50": self.ap50, "AP75": self.ap75}, dict(by_class)

    def _format_verdict(self) -> str:
        if self.ap.low is None:
            return "There are too few images to determine which detector has the higher AP."
        if not self.ap.is_significant:
            return "The interval contains 0, so these images do not show which detector has the higher AP."
        return f"{'B' if self.ap.low > 0 else 'A'} has the higher AP at {100 * self.confidence:g}% confidence."

    def _format_method(self) -> str:
        return (
            f"Paired bootstrap: {self.resamples:,} resamples of {self.a.images:,} images, seed {self.seed}. "
            f"An interval requires objects in {MIN_INTERVAL_IMAGES} images."
        )


def compare_reports(a: Report, b: Report, confidence: float, resample_count: int, seed: int) -> Comparison:
    _validate_truth(a.scorer, b.scorer)
    outcomes = a.scorer.compute_outcomes(), b.scorer.compute_outcomes()
    titles, (a_classes, b_classes) = (
        a.scorer.get_class_titles(),
        (set(side.object_labels.tolist()) for side in outcomes),
    )
    if a_classes != b_classes:
        raise InputError(
            f"only one detector is scored on {', '.join(titles[label] for label in sorted(a_classes ^ b_classes))}; "
            "map its classes with class_map (--class-map), or remove these with frame.map_classes (--drop-class)"
        )
    classes = sorted(a_classes)
    scorers = WeightedScorer(outcomes[0], classes), WeightedScorer(outcomes[1], classes)
    a_values, b_values = (summarize_aps(scorer.compute_aps(np.ones(a.images, np.int64))) for scorer in scorers)
    differences = resample_differences(*scorers, a.images, resample_count, seed)
    images, labels = np.unique([outcomes[0].object_images, outcomes[0].object_labels], axis=1)
    image_counts = [len(np.unique(images))] * 3 + np.bincount(labels)[classes].tolist()
    columns = zip(a_values.tolist(), b_values.tolist(), differences.T, image_counts, strict=True)
    ap, ap50, ap75, *by_class = (_create_difference(*column, confidence) for column in columns)
    ap_by_class = {titles[label]: metric for label, metric in zip(classes, by_class, strict=True)}
    settings: dict[str, Any] = {"confidence": confidence, "resamples": resample_count, "seed": seed}
    return Comparison(a=a, b=b, ap=ap, ap50=ap50, ap75=ap75, ap_by_class=ap_by_class, **settings)


def _create_difference(
    a: float, b: float, samples: NDArray[np.float64], image_count: int, confidence: float
) -> Difference:
    has_interval = image_count >= MIN_INTERVAL_IMAGES
    low, high = compute_interval(samples, image_count, confidence) if has_interval else (None, None)
    return Difference(a, b, b - a, low, high, image_count)


def _validate_truth(a: CocoScorer, b: CocoScorer) -> None:
    if a.metric != b.metric:
        raise InputError("a and b were scored with a different iou_type or keypoint_sigmas")
    fields = ("classes", "image_ids", "offsets", "boxes", "labels", "area", "crowd")
    has_equal_fields = all(
        np.array_equal(getattr(a.annotations, name), getattr(b.annotations, name)) for name in fields
    )
    if a.images != b.images or not has_equal_fields:
        raise InputError("a and b were scored on different images or annotations; compute both reports from frame")
