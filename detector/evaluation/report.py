"""`Report`, the result of an evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from feedframe.detector.evaluation.coco_metrics import CocoScorer
from feedframe.detector.evaluation.coco_results import write_results
from feedframe.detector.evaluation.html.page import check_page_target, write_page
from feedframe.detector.evaluation.html.report_page import render_page
from feedframe.detector.evaluation.operating_points import OperatingPoint, compute_operating_points, find_best_f1
from feedframe.detector.evaluation.shape_scoring import IouType
from feedframe.ops.io.files import StrPath


@dataclass(frozen=True, kw_only=True)
class Report:
    """COCO's twelve metrics and the AP of each class, on the 0..1 scale. `print` formats it as a table.

    A metric is None if there is no ground-truth object of its size or class.

    Attributes:
        ap: Average precision, averaged over classes and over the IoU thresholds from 0.5 to 0.95.
        ap50: AP at IoU 0.5.
        ap75: AP at IoU 0.75.
        ap_small: AP of objects with an area below 32 x 32 pixels.
        ap_medium: AP of objects with an area from 32 x 32 to 96 x 96 pixels.
        ap_large: AP of objects with an area above 96 x 96 pixels.
        ar1: Average recall with 1 detection per image and class.
        ar10: Average recall with 10 detections per image and class.
        ar100: Average recall with 100 detections per image and class.
        ar_small: Average recall of small objects.
        ar_medium: Average recall of medium objects.
        ar_large: Average recall of large objects.
        iou_type: What was scored: "bbox", "segm" (masks) or "keypoints".
        images: The number of scored images.
        detections: The number of recorded detections.
        max_detections: The number of highest-scoring detections that were scored per image and class.
        ap_by_class: The AP of each scored class, by the dataset's class name.
        model: The name of the detector or results file, or None if it is unknown.
        settings: The arguments with which the detections were produced, such as `size` and `threshold`.
    """

    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ar1: float
    ar10: float
    ar100: float
    ar_small: float | None
    ar_medium: float | None
    ar_large: float | None
    iou_type: IouType = "bbox"
    images: int
    detections: int
    max_detections: int
    ap_by_class: Mapping[str, float | None] = field(repr=False)
    model: str | None = field(default=None, repr=False, compare=False)
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    scorer: CocoScorer = field(repr=False, compare=False)

    @cached_property
    def best_f1(self) -> OperatingPoint | None:
        """The `threshold`, `f1`, `precision` and `recall` at the best F1 at IoU 0.5, or None without true positives."""
        return find_best_f1(compute_operating_points(self.scorer.compute_matches()))

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to JSON-serializable values.

        Returns:
            A dict with all metrics and counts, `best_f1`, `ap_by_class`, `model` and `settings`.

        Example:
            >>> json.dumps(report.to_dict())
        """
        metrics = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        best = self.best_f1._asdict() if self.best_f1 else None
        origin = {"model": self.model, "settings": dict(self.settings)}
        return metrics | {"best_f1": best, "ap_by_class": dict(self.ap_by_class)} | origin

    def save_results(self, path: StrPath) -> None:
        """Write the scored detections as a COCO results file, with the dataset's image and category ids.

        Args:
            path: The output JSON file.

        Raises:
            InputError: If `path` exists and is not a results file that Feedframe wrote.

        Example:
            >>> report.save_results("results.json")
        """
        write_results(path, self.scorer.detections, self.scorer.annotations, self.scorer.shapes)

    def save_html(self, path: StrPath) -> None:
        """Write a self-contained HTML page with PR curves, error types, the confusion matrix and the worst images.

        Args:
            path: The output HTML file.

        Raises:
            InputError: If `path` exists and is not a report that Feedframe wrote.

        Example:
            >>> detector.evaluate(frame).save_html("report.html")
        """
        check_page_target(path)
        summary = {name: _format_metric(value) for name, value in self._get_summary()}
        write_page(path, render_page(self.scorer, summary, self.describe_model()))

    def describe_model(self) -> str:
        """Format `model` and `settings` on one line."""
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return (self.model or "unnamed detector") + (settings and f" ({settings})")

    def __str__(self) -> str:
        by_class = [(name, ap) for name, ap in self.ap_by_class.items() if ap is not None]
        counts = f"Images: {self.images:,}   Detections: {self.detections:,}   Max detections: {self.max_detections:,}"
        if self.iou_type != "bbox":
            counts += f"   IoU type: {self.iou_type}"
        if self.model or self.settings:
            counts = f"Model: {self.describe_model()}\n{counts}"
        sections = [counts, _format_columns(self._get_summary()), str(self.best_f1 or "")]
        return "\n\n".join([*filter(None, sections), f"AP by class\n{_format_columns(by_class)}"])

    def _get_summary(self) -> list[tuple[str, float | None]]:
        """Return COCO's twelve metrics with their titles, such as "AP small" for `ap_small`."""
        names = [item.name for item in fields(self) if item.repr and item.name.startswith(("ap", "ar"))]
        return [(name[:2].upper() + name[2:].replace("_", " "), getattr(self, name)) for name in names]


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _format_columns(metrics: Sequence[tuple[str, float | None]]) -> str:
    width = max(len(name) for name, _ in metrics)
    cells = [f"{name:<{width}} {_format_metric(value):>6}" for name, value in metrics]
    return "\n".join("    ".join(cells[start : start + 3]) for start in range(0, len(cells), 3))
