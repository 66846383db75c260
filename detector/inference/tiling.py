"""Splits a large image into overlapping tiles, and merges their detections.

A view is a tile or the entire image. A fragment is a detection that touches a tile edge inside the image, so its
object may continue in another tile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import compute_offsets
from feedframe.detector.inference.postprocessing import ImagePredictions, PostprocessConfig
from feedframe.ops.compiler.jit import kernel, subroutine
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.nms import Floats, Indices
from feedframe.ops.validation import require_size

TILE_OVERLAP = 0.2
MAX_TILE_OVERLAP = 0.75
MAX_TILE_COUNT = 1 << 14

_EDGE_MARGIN = 0.04
"""The distance within which a box touches a tile's edge, as a fraction of the tile's side."""
_UNASSIGNED = -1


@dataclass(frozen=True)
class Tiling:
    size: tuple[int, int]
    overlap: float

    @classmethod
    def from_arguments(cls, tile: Any, tile_overlap: Any) -> Self | None:
        if not (isinstance(tile_overlap, Real) and 0 <= float(tile_overlap) <= MAX_TILE_OVERLAP):
            expected = f"a fraction of the tile's side, from 0 to {MAX_TILE_OVERLAP}"
            raise InputError(f"tile_overlap must be {expected}, but is {tile_overlap!r}")
        if tile is None and tile_overlap != TILE_OVERLAP:
            raise InputError("tile_overlap has no effect without tile (--tile)")
        return None if tile is None else cls(require_size("tile", tile), float(tile_overlap))


class TileGrid:
    """Evenly spaced tiles that cover an image, in row-major order. An image that fits in one tile has none."""

    def __init__(self, tiling: Tiling, image_size: tuple[int, int]) -> None:
        self._image_size = image_size
        self.tile_size = min(tiling.size[0], image_size[0]), min(tiling.size[1], image_size[1])
        spans = np.subtract(image_size, self.tile_size).tolist()
        strides = [side * (1 - tiling.overlap) for side in self.tile_size]
        counts = [math.ceil(span / stride) + 1 for span, stride in zip(spans, strides, strict=True)]
        if (tile_count := math.prod(counts)) > MAX_TILE_COUNT:
            raise InputError(
                f"tile={tiling.size} splits an image of (height, width) {image_size} into {tile_count:,} tiles, "
                f"but the limit is {MAX_TILE_COUNT:,}; pass a larger tile"
            )
        tops, lefts = (np.linspace(0, *pair).round().astype(np.int64) for pair in zip(spans, counts, strict=True))
        self._starts = tops, lefts
        corners = np.stack(np.meshgrid(tops, lefts, indexing="ij"), axis=-1).reshape(-1, 2)
        self.corners = corners if tile_count > 1 else corners[:0]
        """The top-left (y, x) of each tile."""

    def merge_predictions(self, by_view: Sequence[ImagePredictions], config: PostprocessConfig) -> ImagePredictions:
        """Merge the predictions of each tile and, last, of the entire image. Each is in the pixels of its view."""
        if len(by_view) == 1:
            return by_view[0]
        origins = np.tile(self.corners[:, ::-1], 2)
        image_region = np.array([0, 0, *self._image_size[::-1]])
        regions = np.vstack([origins + np.array([0, 0, *self.tile_size[::-1]]), image_region]).astype(np.float32)
        views = np.repeat(np.arange(len(by_view)), [len(predictions.scores) for predictions in by_view])
        boxes, scores, labels = map(np.concatenate, zip(*by_view, strict=True))
        boxes += np.tile(regions[views, :2], 2)

        margins = np.tile(self.tile_size[::-1], 2) * _EDGE_MARGIN
        touches_edge = (np.abs(boxes - regions[views]) <= margins) & (regions != image_region)[views]
        # Boxes in the padding of a view are empty.
        is_retained = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & ~self._find_redundant(boxes, views, touches_edge)
        boxes, scores, labels, views = (array[is_retained] for array in (boxes, scores, labels, views))
        is_fragment = touches_edge.any(axis=1)[is_retained]

        seeds = np.lexsort((-scores, is_fragment))
        offsets = compute_offsets(np.bincount(views, minlength=len(by_view)))
        groups, stack = np.full((2, len(boxes)), _UNASSIGNED)
        view_groups = np.full(len(by_view), _UNASSIGNED)
        detections: Any = boxes, labels, views, is_fragment
        layout = regions, offsets, *self._list_neighbors()
        _group_detections(detections, layout, seeds, float(config.iou), groups, view_groups, stack)

        # A group has its highest score, and its complete box or else the bounds of its fragments.
        np.maximum.at(scores, groups, scores.copy())
        is_joined = is_fragment[groups]
        np.minimum.at(boxes[:, :2], groups[is_joined], boxes[is_joined, :2])
        np.maximum.at(boxes[:, 2:], groups[is_joined], boxes[is_joined, 2:])
        rows = np.unique(groups)
        rows = rows[np.argsort(-scores[rows], kind="stable")[: config.max_detections]]
        return ImagePredictions(boxes[rows], scores[rows], labels[rows])

    def _find_redundant(self, boxes: Floats, views: Indices, touches_edge: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Find the fragments that lie inside the next tile, which shows more of their objects."""
        is_redundant = np.zeros(len(boxes), bool)
        grid_indices = np.divmod(views, len(self._starts[1]))
        for axis, starts, indices, side in zip((1, 0), self._starts, grid_indices, self.tile_size, strict=True):
            margin = 2 * _EDGE_MARGIN * side  # Doubled, so that two tiles cannot both defer to the other.
            previous_end = starts.take(indices - 1, mode="clip") + side - margin
            next_start = starts.take(indices + 1, mode="clip") + margin
            is_redundant |= touches_edge[:, axis] & (boxes[:, axis + 2] < previous_end)
            is_redundant |= touches_edge[:, axis + 2] & (boxes[:, axis] > next_start)
        return is_redundant

    def _list_neighbors(self) -> tuple[Indices, Indices]:
        """Return the views that intersect each view, as offsets and indices."""
        tile_count, column_count = len(self.corners), len(self._starts[1])
        rows, columns = (
            [np.arange(*starts.searchsorted([start - side + 1, start + side])) for start in starts]
            for starts, side in zip(self._starts, self.tile_size, strict=True)
        )
        neighbors = [np.append(row[:, None] * column_count + column, tile_count) for row in rows for column in columns]
        neighbors.append(np.arange(tile_count))
        return compute_offsets(list(map(len, neighbors))), np.concatenate(neighbors)


@kernel
def _group_detections(
    detections: tuple[Floats, Indices, Indices, NDArray[np.bool_]],
    layout: tuple[Floats, Indices, Indices, Indices],
    seeds: Indices,
    iou: float,
    groups: Indices,
    view_groups: Indices,
    stack: Indices,
) -> None:
    """Set `groups` to the seed of each detection's group. Detections are ordered by view, and then by score.

    A group has at most one detection per view, because the model has already separated the objects within a view. The
    group of a fragment grows through its members, so that it spans any number of tiles.
    """
    boxes, labels, views, is_fragment = detections
    regions, offsets, neighbor_offsets, neighbors = layout
    for seed in seeds:
        if groups[seed] != _UNASSIGNED:
            continue
        groups[seed] = view_groups[views[seed]] = stack[0] = seed
        stack_size = 1
        while stack_size:
            stack_size -= 1
            member = stack[stack_size]
            for view in neighbors[neighbor_offsets[views[member]] : neighbor_offsets[views[member] + 1]]:
                for other in range(offsets[view], offsets[view + 1]):
                    if view_groups[view] == seed:
                        break
                    if groups[other] != _UNASSIGNED or labels[other] != labels[seed]:
                        continue
                    if _exceeds_shared_iou(boxes[member], boxes[other], regions[views[member]], regions[view], iou):
                        groups[other] = view_groups[view] = seed
                        if is_fragment[seed]:
                            stack[stack_size] = other
                            stack_size += 1


@subroutine
def _exceeds_shared_iou(a: Floats, b: Floats, region_a: Floats, region_b: Floats, iou: float) -> bool:
    """Compare boxes within the region that both views show. Each box is inside its own region."""
    intersection = _compute_intersection(a, b)
    union = _compute_intersection(a, region_b) + _compute_intersection(b, region_a) - intersection
    return intersection > iou * union


@subroutine
def _compute_intersection(a: Floats, b: Floats) -> float:
    return float(max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0))
