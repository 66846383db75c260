"""Computes the axis-aligned xyxy bounds of the shapes that annotation tools draw."""

import math
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from feedframe.dataframe.formats.annotation_builder import LabeledObject
from feedframe.ops.log import logger

type Box = tuple[float, float, float, float]


def compute_polygon_bounds(coordinates: Sequence[float]) -> Box:
    """`coordinates` alternates x and y."""
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(f"a shape needs at least two (x, y) points, but has {len(coordinates)} coordinates")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_bounds(box: Sequence[float], degrees: float) -> Sequence[float]:
    """Return the bounds of the xyxy `box` after rotating it by `degrees` about its center, as CVAT does."""
    if not degrees:
        return box
    left, top, right, bottom = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = abs(right - left), abs(bottom - top)
    x, y = (left + right) / 2, (top + bottom) / 2
    half_width, half_height = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def compute_ellipse_bounds(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cosine, radius_y * sine)
    half_height = math.hypot(radius_x * sine, radius_y * cosine)
    return x - half_width, y - half_height, x + half_width, y + half_height


def merge_groups(shapes: Iterable[tuple[LabeledObject, Hashable | None]]) -> list[LabeledObject]:
    """Merge the shapes that share a label and a group id: they are parts of one occluded object."""
    objects: dict[Hashable, LabeledObject] = {}
    for index, (shape, group_id) in enumerate(shapes):
        key = index if group_id is None else (shape.label, group_id)
        first = objects.get(key)
        objects[key] = first._replace(box=compute_polygon_bounds([*first.box, *shape.box])) if first else shape
    return list(objects.values())


def log_skipped_shapes(origin: Path, shape_types: Sequence[str]) -> None:
    if shape_types:
        message = "%s: skipped %d shapes that enclose no area (%s)"
        logger.warning(message, origin, len(shape_types), ", ".join(sorted(set(shape_types))))
