"""Renders the comparison of two reports as one HTML page."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from feedframe.detector.evaluation.coco_metrics import CocoScorer
from feedframe.detector.evaluation.difference import Difference, format_cells
from feedframe.detector.evaluation.html.gallery import count_errors, render_legend, render_matches
from feedframe.detector.evaluation.html.markup import build_element, build_row
from feedframe.detector.evaluation.html.page import format_page, render_section, render_tiles
from feedframe.detector.evaluation.overlaps import MATCH_IOU

_MAX_IMAGE_COUNT = 6
"""For each direction of change."""
_PLOT_RADIUS = 130


class Side(NamedTuple):
    """One of the two detectors."""

    name: str
    description: str
    scorer: CocoScorer
    threshold: float


def render_comparison(
    sides: Sequence[Side],
    overall: Mapping[str, Difference],
    by_class: Mapping[str, Difference],
    header: Sequence[str],
    verdict: str,
    method: str,
) -> str:
    body = [
        *(build_element("p", build_element("strong", f"{side.name}: "), side.description) for side in sides),
        *render_section("Overall", build_element("strong", verdict), f" {method}"),
        _render_table(overall, header),
        *_render_changed_images(sides),
        *render_section("Classes", "The intervals are not corrected for the number of classes."),
        _render_table(by_class, header),
    ]
    return format_page(f"Comparison on {sides[0].scorer.annotations.origin.absolute().name}", body)


def _render_table(metrics: Mapping[str, Difference], header: Sequence[str]) -> Element:
    values = [value for metric in metrics.values() for value in (metric.difference, metric.low, metric.high) if value]
    scale = _PLOT_RADIUS / max(map(abs, values), default=1)
    rows = [build_row("td", [name, *format_cells(row), _render_interval(row, scale)]) for name, row in metrics.items()]
    table = build_element("table", build_row("th", [*header, "← A is better · B is better →"]), *rows, class_="paired")
    return build_element("div", table, class_="scroll")


def _render_interval(metric: Difference, scale: float) -> Element:
    parts = [build_element("path", d="M0 -12V12", class_="marker")]
    if metric.low is not None and metric.high is not None:
        parts.append(build_element("polyline", points=f"{metric.low * scale:.1f},0 {metric.high * scale:.1f},0"))
    parts.append(build_element("circle", cx=f"{metric.difference * scale:.1f}", r=3.5))
    style = "inconclusive" if not metric.is_significant else "series0" if metric.difference > 0 else "series1"
    return build_element("svg", *parts, viewBox=f"{-_PLOT_RADIUS - 5} -12 {2 * _PLOT_RADIUS + 10} 24", class_=style)


def _render_changed_images(sides: Sequence[Side]) -> list[Element]:
    matches = {side.name: side.scorer.compute_matches(side.threshold) for side in sides}
    a_counts, b_counts = (count_errors(side.scorer, matches[side.name]) for side in sides)
    thresholds = ", ".join(f"{side.threshold:.3f} for {side.name}" for side in sides)
    elements = []
    for title, word, changes in (
        ("Regressions", "more", b_counts - a_counts),
        ("Improvements", "fewer", a_counts - b_counts),
    ):
        image_count = np.count_nonzero(changes > 0)
        summary = (
            f" B has {word} errors than A in {image_count:,} of {len(sides[0].scorer.images):,} images, "
            f"at IoU {MATCH_IOU} and each detector's best-F1 threshold: {thresholds}."
        )
        figures = [
            render_matches(side.scorer, matches[side.name], image, f"{side.name} · ")
            for image in np.argsort(-changes, kind="stable")[: min(_MAX_IMAGE_COUNT, image_count)].tolist()
            for side in sides
        ]
        elements += [*render_section(title, *render_legend(), summary), render_tiles("pairs", figures)]
    return elements
