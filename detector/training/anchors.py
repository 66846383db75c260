"""Fits anchors to a dataset whose boxes are poorly covered by the network's anchors."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.network.graph import Network, Yolo
from feedframe.ops.log import logger

Sizes = NDArray[np.float64]
"""(n, 2) widths and heights in network pixels."""

_MIN_COVERAGE_IOU = 0.5
_MIN_COVERAGE = 0.8
_SCALE_FACTORS = np.array([0.75, 1, 1.33])
"""Augmentation rescales each box. Including these scales also keeps anchors distinct if all boxes have one size."""


def fit_anchors(network: Network, sizes: Sizes) -> Network:
    """Return `network` if its anchors cover `sizes`. Otherwise replace the anchors, matched in order of area."""
    old_anchors = sorted({head.anchors[index] for head in network.heads for index in head.mask}, key=_get_area_key)
    if (old_coverage := _compute_coverage(sizes, np.array(old_anchors))) >= _MIN_COVERAGE:
        return network
    new_anchors = _cluster_sizes(sizes, len(old_anchors))
    if (new_coverage := _compute_coverage(sizes, new_anchors)) <= old_coverage:
        return network
    anchor_text = " ".join(f"{width:g},{height:g}" for width, height in new_anchors)
    message = "The anchors cover %.0f%% of the boxes; new ones cover %.0f%%: %s"
    logger.info(message, 100 * old_coverage, 100 * new_coverage, anchor_text)
    replacements = dict(zip(old_anchors, map(tuple, new_anchors.tolist()), strict=True))

    def replace_anchors(head: Yolo) -> Yolo:
        return replace(head, anchors=tuple(replacements.get(anchor, anchor) for anchor in head.anchors))

    return network.map_heads(replace_anchors)


def _get_area_key(size: tuple[float, float]) -> tuple[float, float]:
    return size[0] * size[1], size[0]


def _compute_coverage(sizes: Sizes, anchors: Sizes) -> float:
    """Return the fraction of `sizes` that reach `_MIN_COVERAGE_IOU` with a concentric anchor."""
    intersections = np.minimum(sizes[:, None], anchors).prod(axis=2)
    ious = intersections / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - intersections)
    return float((ious.max(axis=1) >= _MIN_COVERAGE_IOU).mean())


def _cluster_sizes(sizes: Sizes, anchor_count: int) -> Sizes:
    """Run k-means in log space, so that small and large boxes have equal weight."""
    from scipy.cluster.vq import kmeans  # Slow to import, and most runs keep their anchors.

    points = np.log((sizes[:, None] * _SCALE_FACTORS[:, None]).reshape(-1, 2).clip(min=1))
    centroids, _ = kmeans(points, min(anchor_count, len(points)), seed=0)
    centroids = centroids[centroids.sum(axis=1).argsort()]
    # Empty clusters are dropped, so a centroid may be repeated.
    return np.asarray(np.exp(centroids[np.arange(anchor_count) * len(centroids) // anchor_count]).round(), np.float64)
