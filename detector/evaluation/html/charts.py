"""The report's charts, as inline SVG and tables."""

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.evaluation.html.markup import build_element, build_row

Curve = tuple[NDArray[np.float64], NDArray[np.float64]]
"""x and y, both from 0 to 1."""

_WIDTH = 400
_HEIGHT = 260
_GRID_RESOLUTION = 300
_MAX_CONFUSION_CLASSES = 24


def render_line_chart(curves: Mapping[str, Curve], x_title: str, marker: float | None = None) -> Element:
    """`marker` is the x coordinate of an optional vertical line."""
    parts = []
    for tick in np.linspace(0, 1, 6).tolist():
        x, y = round(tick * _WIDTH), round((1 - tick) * _HEIGHT)
        parts += [
            build_element("path", d=f"M{x} 0V{_HEIGHT}M0 {y}H{_WIDTH}", class_="grid"),
            build_element("text", f"{tick:.1f}", x=x, y=_HEIGHT + 16, text_anchor="middle"),
            build_element("text", f"{tick:.1f}", x=-6, y=y + 4, text_anchor="end"),
        ]
    parts.append(build_element("text", x_title, x=_WIDTH / 2, y=_HEIGHT + 34, text_anchor="middle"))
    if marker is not None:
        parts.append(build_element("path", d=f"M{marker * _WIDTH:.1f} 0V{_HEIGHT}", class_="marker"))
    for series, (name, curve) in enumerate(curves.items()):
        parts.append(build_element("polyline", points=_format_points(curve, _WIDTH, _HEIGHT), class_=f"series{series}"))
        parts.append(build_element("text", f"— {name}", x=series * 130, y=-10, class_=f"series{series}"))
    return build_element("svg", *parts, viewBox=f"-34 -26 {_WIDTH + 50} {_HEIGHT + 68}", class_="chart")


def render_sparkline(curve: Curve) -> Element:
    line = build_element("polyline", points=_format_points(curve, 100, 60), class_="series0")
    return build_element("svg", build_element("path", d="M0 0H100V60H0Z", class_="grid"), line, viewBox="-1 -1 102 62")


def _format_points(curve: Curve, width: int, height: int) -> str:
    """Format SVG points, omitting consecutive points that round to the same grid cell."""
    points = np.column_stack(curve).clip(0, 1)
    is_distinct = np.diff((points * _GRID_RESOLUTION).round(), axis=0, prepend=-1).any(axis=1)
    return " ".join(f"{x * width:.1f},{(1 - y) * height:.1f}" for x, y in points[is_distinct].tolist())


def render_confusion_table(matrix: NDArray[np.int64], names: Sequence[str]) -> Element:
    """`matrix` has true classes as rows and detected classes as columns, with the background last in both."""
    off_diagonal = matrix[:-1, :-1] - np.diag(matrix.diagonal()[:-1])
    totals = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    ranked = np.lexsort((-totals, -(off_diagonal.sum(axis=0) + off_diagonal.sum(axis=1))))
    present = ranked[totals[ranked] > 0].tolist()
    groups = [(names[index], [index]) for index in sorted(present[:_MAX_CONFUSION_CLASSES])]
    if remaining := present[_MAX_CONFUSION_CLASSES:]:
        groups.append((f"({len(remaining)} others)", remaining))
    groups.append(("(background)", [len(names)]))
    rows = [build_row("th", ["", *(build_element("span", name) for name, _ in groups)])]
    for true_name, indices in groups:
        counts = [int(matrix[np.ix_(indices, columns)].sum()) for _, columns in groups]
        row = build_element("tr", build_element("th", true_name))
        for count, (name, columns) in zip(counts, groups, strict=True):
            title = f"{true_name} detected as {name}: {count}"
            style = f"--fraction:{count / max(sum(counts), 1):.2f}"
            css_class = "diagonal" if columns is indices else "off-diagonal"
            row.append(build_element("td", str(count or ""), title=title, style=style, class_=css_class))
        rows.append(row)
    return build_element("table", *rows, class_="confusion")
