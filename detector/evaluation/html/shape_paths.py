"""Formats the masks and keypoints of objects and detections as SVG path data, in the pixels of their image."""

import numpy as np
from hotcoco import mask as coco_mask
from numpy.typing import NDArray

from feedframe.dataframe.formats.outlines import find_corners, trace_rings
from feedframe.detector.evaluation.coco_metrics import CocoScorer

_MAX_CORNER_COUNT = 2000
"""A mask is subsampled until its outline has at most this many corners, which bounds the size of the page."""


def format_object_path(scorer: CocoScorer, image: int, index: int) -> str:
    """Return the scored shape of the annotations' object `index`, or "" for a box."""
    annotations = scorer.annotations
    if scorer.iou_type == "segm" and annotations.masks is not None:
        return _format_mask(annotations.masks.rasterize(index, annotations.sizes[image].tolist()))
    if scorer.iou_type == "keypoints" and annotations.keypoints is not None:
        points = annotations.keypoints[index]
        return _format_keypoints(scorer, points, points[:, 2] > 0)
    return ""


def format_detection_path(scorer: CocoScorer, index: int) -> str:
    """Return the scored shape of the scorer's detection `index`, or "" for a box."""
    if scorer.iou_type == "bbox":
        return ""
    fields = scorer.detection_shapes[index]
    if scorer.iou_type == "segm":
        return _format_mask(coco_mask.decode(fields["segmentation"]) != 0)
    points = np.reshape(fields["keypoints"], (-1, 3))
    # Every predicted point is scored, regardless of its confidence. Some models write zeros for a missing one.
    return _format_keypoints(scorer, points, points.any(axis=1))


def _format_mask(mask: NDArray[np.bool_]) -> str:
    stride = 1
    while len(find_corners(mask[::stride, ::stride])) > _MAX_CORNER_COUNT:
        stride *= 2
    rings = (stride * ring.astype(np.int64) for ring in trace_rings(mask[::stride, ::stride]))
    return "".join(f"M{' '.join(map(str, ring.ravel().tolist()))}Z" for ring in rings)


def _format_keypoints(scorer: CocoScorer, points: NDArray[np.float64], is_visible: NDArray[np.bool_]) -> str:
    """A point is a segment of zero length, which its round cap makes visible."""
    schema, positions = scorer.annotations.keypoint_schema, [f"{x:.1f} {y:.1f}" for x, y, _ in points.tolist()]
    pairs = [*(schema.skeleton if schema else ()), *((index, index) for index in range(len(points)))]
    return "".join(f"M{positions[start]}L{positions[end]}" for start, end in pairs if is_visible[[start, end]].all())
