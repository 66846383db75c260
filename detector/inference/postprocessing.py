"""Converts raw heads to the boxes that remain after thresholding and NMS, in network input pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.inference.candidates import Candidates, select_candidates_on_gpu, select_candidates_on_host
from feedframe.detector.network.graph import Network, Shape, Yolo
from feedframe.detector.network.head_decoding import decode_boxes, decode_scores
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.nms import Floats, non_max_suppression
from feedframe.ops.runtime.lazy_imports import is_tensor, torch

DETECT_THRESHOLD = 0.5
EVALUATE_THRESHOLD = 0.001
NMS_IOU = 0.45
EVALUATE_DETECTIONS = 100

type RawHeads = Sequence[Floats] | Sequence[torch.Tensor]
"""Arrays on the host, or tensors on a GPU."""


class ImagePredictions(NamedTuple):
    boxes: Floats
    scores: Floats
    labels: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class PostprocessConfig:
    """The score threshold, NMS threshold and limits that select detections."""

    threshold: float
    iou: float
    max_detections: int | None
    labels: NDArray[np.int64] | None = None
    """The classes to keep, or None for all. They are filtered before `max_detections` applies."""

    def __post_init__(self) -> None:
        for name, value in (("threshold", self.threshold), ("iou", self.iou)):
            if not 0 <= value <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {value}")
        if self.max_detections is not None and self.max_detections < 1:
            raise InputError(f"max_detections must be at least 1, not {self.max_detections}")

    def apply(
        self, network: Network, raw_heads: RawHeads, source_transforms: NDArray[np.void] | None = None
    ) -> list[ImagePredictions]:
        """Return the predictions of each image. Without `source_transforms`, images are assumed to be unpadded."""
        heads = network.heads
        if is_tensor(raw_heads[0]):
            candidates = select_candidates_on_gpu(cast(Sequence[torch.Tensor], raw_heads), heads, self.threshold)
        else:
            pairs = zip(cast(Sequence[Floats], raw_heads), heads, strict=True)
            candidates = [select_candidates_on_host(raw, head, self.threshold) for raw, head in pairs]
        image_count = len(raw_heads[0])
        by_head = [self._decode_head(*pair, image_count, network.input) for pair in zip(candidates, heads, strict=True)]
        units = _compute_distance_units(network, source_transforms, image_count)
        return [self._apply_nms(parts, heads[-1].diou_beta, unit) for *parts, unit in zip(*by_head, units, strict=True)]

    def _decode_head(
        self, candidates: Candidates, head: Yolo, image_count: int, input_shape: Shape
    ) -> list[tuple[Floats, Floats]]:
        """Return each image's boxes and class scores. Decoding the batch at once minimizes the time under the GIL."""
        indices, predictions = candidates
        grid_shape = (image_count, *head.shape[1:], len(head.mask))
        image_indices, rows, columns, anchor_indices = np.unravel_index(indices, grid_shape)
        cells = np.array((columns, rows), np.float32).T
        anchors = np.array([head.anchors[index] for index in head.mask], np.float32)[anchor_indices]
        boxes, scores = decode_boxes(predictions, cells, anchors, head, input_shape), decode_scores(predictions, head)
        if self.labels is not None:
            scores = scores.take(self.labels, axis=1)
        starts = np.searchsorted(image_indices, np.arange(image_count + 1)).tolist()
        return [(boxes[start:stop], scores[start:stop]) for start, stop in pairwise(starts)]

    def _apply_nms(
        self, by_head: Sequence[tuple[Floats, Floats]], diou_beta: float | None, unit: Floats | None
    ) -> ImagePredictions:
        boxes, scores = map(np.concatenate, zip(*by_head, strict=True))
        rows, columns = non_max_suppression(
            boxes if unit is None else boxes / unit,
            scores,
            threshold=self.threshold,
            iou=self.iou,
            max_detections=self.max_detections,
            diou_beta=diou_beta,
        )
        labels = columns if self.labels is None else self.labels[columns]
        return ImagePredictions(boxes[rows], scores[rows, columns], labels)


def _compute_distance_units(
    network: Network, source_transforms: NDArray[np.void] | None, image_count: int
) -> Sequence[Floats | None]:
    """Each image's (width, height, width, height) in network pixels, or None if NMS needs no rescaling.

    Darknet measures Distance-IoU in fractions of the image, which exclude a letterbox's padding.
    """
    if network.heads[-1].nms_kind not in ("greedynms", "diounms"):
        return [None] * image_count
    if source_transforms is None:
        sizes = np.tile((network.input.width, network.input.height), (image_count, 1))
    else:
        scales = np.linalg.norm(source_transforms["matrix"][:, :2, :2], axis=1)
        sizes = scales * source_transforms["source_size"][:, ::-1]
    return list(np.tile(sizes, 2).astype(np.float32))
