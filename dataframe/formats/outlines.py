"""Converts a mask to the single polygon of a YOLO segment row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.segmentations import NO_RLE, Segmentations
from feedframe.ops.geometry.boxes import Floats


def create_outline(masks: Segmentations, index: int, image_size: Sequence[int]) -> Floats:
    """Return one object as a (points, 2) polygon in pixels. Its parts and holes are joined by edges of no width."""
    if not masks.rle_sizes[index, 0]:
        polygons = masks.get_polygons(index)
        outline = _join_rings(polygons)
        if len(polygons) < 2:
            return outline
        joined = Segmentations.from_objects([([outline.ravel().tolist()], NO_RLE)])
        # The intersection of overlapping polygons would become a hole.
        if np.array_equal(joined.rasterize(0, image_size), masks.rasterize(index, image_size)):
            return outline
    return _join_rings(trace_rings(masks.rasterize(index, image_size)))


def _join_rings(rings: list[Floats]) -> Floats:
    if len(rings) < 2:
        return rings[0] if rings else np.empty((0, 2))
    from scipy.spatial import KDTree  # Imported lazily, because it is slow to import.

    # Each ring is inserted at the nearest vertex of the longest one.
    main, *remaining = sorted(rings, key=len, reverse=True)
    tree, positions, detours = KDTree(main), [], []
    for ring in remaining:
        distances, nearest = tree.query(ring)
        start = distances.argmin()
        detours.append(np.concatenate([main[nearest[start], None], ring[start:], ring[: start + 1]]))
        positions += [nearest[start]] * len(detours[-1])
    return np.insert(main, positions, np.concatenate(detours), axis=0)


def find_corners(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the (x, y) vertices of the boundaries of `mask`, in row-major order."""
    padded = np.pad(mask, 1)
    return np.argwhere(padded[:-1, :-1] ^ padded[:-1, 1:] ^ padded[1:, :-1] ^ padded[1:, 1:])[:, ::-1]


def trace_rings(mask: NDArray[np.bool_]) -> list[Floats]:
    """Return the closed boundaries of `mask`, along pixel edges, so that their even-odd interior is exactly `mask`."""
    points = find_corners(mask)
    # Consecutive corners of a row bound a horizontal edge, and those of a column a vertical one.
    column_pairs = np.argsort(points[:, 0], kind="stable").reshape(-1, 2).tolist()
    vertical_neighbors = {first: second for pair in column_pairs for first, second in (pair, pair[::-1])}
    rings = []
    for start in range(len(points)):
        ring, corner = [], start
        while corner in vertical_neighbors:
            neighbor = vertical_neighbors.pop(corner)
            del vertical_neighbors[neighbor]
            ring += [corner, neighbor]
            corner = neighbor ^ 1
        if ring:
            rings.append(points[ring].astype(np.float64))
    return rings
