"""Renders an evaluation as one HTML page without scripts or external resources."""

from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.evaluation.coco_metrics import CocoScorer
from feedframe.detector.evaluation.html.charts import render_confusion_table, render_line_chart, render_sparkline
from feedframe.detector.evaluation.html.gallery import render_legend, render_worst_images
from feedframe.detector.evaluation.html.markup import build_element, build_figure, build_row
from feedframe.detector.evaluation.html.page import format_page, render_section, render_tiles
from feedframe.detector.evaluation.operating_points import OperatingPoint, compute_operating_points, find_best_f1
from feedframe.detector.evaluation.overlaps import MATCH_IOU
from feedframe.detector.inference.postprocessing import DETECT_THRESHOLD

_RECALLS = np.linspace(0, 1, 101)
_IOU_INDICES = {"IoU 0.5": 0, "IoU 0.75": 5, "IoU 0.9": 8}
_SHAPE_NAMES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}
_ERROR_TYPES = {
    "Miss": ("Missed", "an object that no detection overlaps"),
    "Loc": ("Localization", "the correct class, with an IoU from 0.1 to 0.5"),
    "Cls": ("Classification", "matches an object of another class"),
    "Bkg": ("Background", "overlaps no object"),
    "Both": ("Classification and localization", "an IoU from 0.1 to 0.5 with an object of another class"),
    "Dupe": ("Duplicate", "its object is matched by a detection with a higher score"),
}


def render_page(scorer: CocoScorer, summary: Mapping[str, str], model: str) -> str:
    """`summary` maps the titles of the main metrics to their formatted values."""
    titles = scorer.get_class_titles()
    names = [titles[label] for label in scorer.classes]
    # (IoU, recall, class), for objects of any size; -1 for a class without objects.
    precision = scorer.compute_curves()[0][..., 0]
    points = compute_operating_points(scorer.compute_matches())
    best = find_best_f1(points)
    threshold = best.threshold if best else DETECT_THRESHOLD
    matches, confusion = scorer.compute_matches(threshold), scorer.compute_confusion_matrix(threshold)
    settings = f"At threshold {threshold:.3f} and IoU {MATCH_IOU}."
    title = f"Evaluation on {scorer.annotations.origin.absolute().name}"
    description = (
        f"{len(scorer.images):,} images, scored with COCO's {_SHAPE_NAMES[scorer.iou_type]} metrics on the 0..1 scale, "
        f"with at most {scorer.max_detections:,} detections per image and class."
    )
    confusion_caption = (
        f"{settings} Rows are true classes and columns are detected classes. Shading shows the fraction of a row. "
        "If there are many classes, only the most confused are shown."
    )
    metrics = [build_element("div", name, build_element("b", value)) for name, value in summary.items()]
    body = [
        build_element("p", build_element("strong", "Model: "), model),
        build_element("p", description),
        render_tiles("metrics", metrics),
        *_render_curves(precision, points, best),
        *_render_error_types(scorer, threshold),
        *_render_classes(scorer, names, precision),
        *render_section("Confusion matrix", confusion_caption),
        build_element("div", render_confusion_table(confusion, names), class_="scroll"),
        *render_section("Worst images", *render_legend(), f" {settings} Hover over a small box to see its class."),
        render_tiles("wide", render_worst_images(scorer, matches) or [build_element("p", "No image has an error.")]),
    ]
    return format_page(title, body)


def _render_curves(precision: NDArray[Any], points: NDArray[Any], best: OperatingPoint | None) -> list[Element]:
    mean = precision[..., precision[0, 0] >= 0].mean(axis=2)
    by_recall = {name: (_RECALLS, mean[iou_index]) for name, iou_index in _IOU_INDICES.items()}
    by_threshold = {name: (points[:, 0], points[:, i]) for i, name in enumerate(("F1", "precision", "recall"), 1)}
    recall_chart = render_line_chart(by_recall, "recall")
    threshold_chart = render_line_chart(by_threshold, "threshold", best.threshold if best else None)
    figures = [
        build_figure(recall_chart, "Precision against recall, averaged over classes"),
        build_figure(threshold_chart, f"Pooled over all classes, at IoU {MATCH_IOU}"),
    ]
    return [
        *render_section("Precision and recall", str(best or "There is no true positive.")),
        render_tiles("wide", figures),
    ]


def _render_error_types(scorer: CocoScorer, threshold: float) -> list[Element]:
    gains, counts = scorer.compute_tide_errors()["delta_ap"], scorer.compute_tide_errors(threshold)["counts"]
    table = build_element("table", build_row("th", ("Error", "Meaning", f"Count at {threshold:.3f}", "AP50 gain")))
    for key in sorted(_ERROR_TYPES, key=lambda key: -gains[key]):
        meter = build_element("meter", value=gains[key], max=max(map(gains.get, _ERROR_TYPES)) or 1)
        gain = build_element("span", meter, f"{gains[key]:.4f}")
        table.append(build_row("td", (*_ERROR_TYPES[key], f"{counts[key]:,}", gain)))
    explanation = "The AP50 gain from fixing all errors of one type (TIDE)."
    return [*render_section("Error types", explanation), build_element("div", table, class_="scroll")]


def _render_classes(scorer: CocoScorer, names: list[str], precision: NDArray[Any]) -> list[Element]:
    aps, object_counts = precision.mean(axis=(0, 1)), scorer.count_objects()
    tiles = []
    for index in np.argsort(aps, kind="stable").tolist():
        if aps[index] >= 0:
            caption = build_element("b", names[index]), f"AP {aps[index]:.3f}, n = {object_counts[index]:,}"
            tiles.append(build_figure(render_sparkline((_RECALLS, precision[0, :, index])), *caption))
    explanation = f"Lowest AP first: precision against recall at IoU {MATCH_IOU}, AP, and the object count."
    return [*render_section("Classes", explanation), render_tiles("classes", tiles)]
