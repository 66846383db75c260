"""Decodes the outputs of each ONNX layout. A decoder is created from the outputs for a blank image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.inference.detection_model import Predictions
from feedframe.detector.inference.preprocessing import DARKNET_FILL
from feedframe.detector.network.head_decoding import OBJECTNESS, compute_log_odds
from feedframe.ops.geometry.nms import Floats
from feedframe.ops.log import logger

type Outputs = Sequence[NDArray[Any]]
"""The outputs for one image, without the batch axis."""

_FINAL_ROW_WIDTH = 6
_MAX_LOG_SIZE = 20.0
_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class LayoutError(Exception):
    """The outputs do not have the decoder's layout. The message describes that layout."""

    def __init__(self, layout: str, advice: str = "Check family") -> None:
        super().__init__(layout)
        self.advice = advice


@dataclass
class Decoder:
    size: tuple[int, int]
    name_count: int | None
    """The number of class names, if they are known."""
    has_extra_channels: bool
    class_count: int | None = None
    """The number of score columns. `inspect_outputs` sets it, unless the outputs have labels instead."""

    input_options: ClassVar[dict[str, Any]] = {}
    """The `InputSpec` fields that the model was trained with."""
    output_names: ClassVar[tuple[str, ...]] = ()
    """If empty, the model's first output is decoded."""

    def inspect_outputs(self, outputs: Outputs) -> None:
        """Raise `LayoutError` if `outputs` cannot be decoded."""
        raise NotImplementedError

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        raise NotImplementedError

    def _count_classes(self, rows: NDArray[Any], first_class_column: int, layout: str) -> int:
        """Validate the (rows, columns) matrix. Unless it matches `name_count`, it must not look transposed."""
        if rows.ndim != 2 or (column_count := rows.shape[1] - first_class_column) < 1:
            raise LayoutError(layout)
        if self.has_extra_channels and self.name_count and self.name_count < column_count:
            return self.name_count
        if column_count != self.name_count and rows.shape[0] <= rows.shape[1]:
            raise LayoutError(layout)
        return int(column_count)

    def _scale_to_pixels(self, boxes: Floats) -> Floats:
        return _convert_to_corners(boxes) * np.tile(np.array(self.size[::-1], np.float32), 2)


class FinalRowDecoder(Decoder):
    """YOLO26 and YOLOv10 without NMS, and Ultralytics' exports that include it."""

    def inspect_outputs(self, outputs: Outputs) -> None:
        if outputs[0].ndim != 2 or outputs[0].shape[1] < _FINAL_ROW_WIDTH or (outputs[0][:, 5] % 1).any():
            raise LayoutError("(batch, rows, 6), with a class index in the last column")

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        rows = outputs[0][outputs[0][:, 4] > threshold]
        return Predictions(rows[:, :4], rows[:, 4], rows[:, 5], needs_nms=False)


class FeedframeDecoder(FinalRowDecoder):
    input_options: ClassVar = {"resampling": "darknet", "fill": DARKNET_FILL}

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        rows = outputs[0][(outputs[0][:, 4] > threshold) & (outputs[0][:, 5] >= 0)]
        return Predictions(rows[:, :4], rows[:, 4], rows[:, 5])


class Yolov8Decoder(Decoder):
    def inspect_outputs(self, outputs: Outputs) -> None:
        self.class_count = self._count_classes(outputs[0].T, 4, "(batch, 4 + classes, rows)")

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        boxes, scores = outputs[0][:4], outputs[0][4:][: self.class_count]
        indices = np.flatnonzero(scores.max(axis=0) > threshold)
        return Predictions(_convert_to_corners(boxes.take(indices, axis=1).T), scores.take(indices, axis=1).T)


class ObjectnessDecoder(Decoder):
    """Each row is a box, its objectness and the probability of each class."""

    def inspect_outputs(self, outputs: Outputs) -> None:
        self.class_count = self._count_classes(outputs[0], OBJECTNESS + 1, "(batch, rows, 5 + classes)")

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        indices = np.flatnonzero(outputs[0][:, OBJECTNESS] > threshold)
        rows = outputs[0].take(indices, axis=0)
        scores = rows[:, OBJECTNESS + 1 :][:, : self.class_count] * rows[:, OBJECTNESS, None]
        return Predictions(_convert_to_corners(self._decode_boxes(rows[:, :4], indices)), scores)

    def _decode_boxes(self, boxes: Floats, indices: NDArray[np.intp]) -> Floats:
        return boxes

    def _find_cells(self, rows: NDArray[Any]) -> Floats | None:
        """Return the (column, row, stride) of each of `rows`, or None unless there is one for each cell of YOLOX."""
        grids = (np.concatenate([self._list_cells(stride) for stride in strides]) for strides in _YOLOX_STRIDES)
        return next((grid for grid in grids if len(grid) == len(rows)), None)

    def _list_cells(self, stride: int) -> Floats:
        rows, columns = np.indices((self.size[0] // stride, self.size[1] // stride), np.float32).reshape(2, -1)
        return np.column_stack([columns, rows, np.full_like(rows, stride)])

    def _has_pixel_centers(self, rows: NDArray[Any]) -> bool:
        """Decoded centers span the image. Undecoded ones are offsets near 0.5."""
        return bool(np.median(rows[:, 0]) > self.size[1] / 4)


class Yolov5Decoder(ObjectnessDecoder):
    def inspect_outputs(self, outputs: Outputs) -> None:
        super().inspect_outputs(outputs)
        rows = outputs[0]
        if self._find_cells(rows) is None or not rows.any():  # YOLOv5 has three rows per cell by default.
            return
        advice = "one row per cell, as YOLOX does: pass family='yolox'"
        if not self._has_pixel_centers(rows):
            raise LayoutError("(batch, rows, 5 + classes) with boxes in pixels", f"It has offsets in {advice}")
        if (rows[:, OBJECTNESS] != 1).any():  # YOLOv6 has this grid, a constant objectness and YOLOv5's input.
            logger.warning("family='yolov5' may be wrong, because the model has %s if it is one", advice)


class YoloxDecoder(ObjectnessDecoder):
    input_options: ClassVar = {"fit": "top-left", "channel_order": "BGR", "std": 1 / 255}
    _cells: Floats | None = None
    """The (column, row, stride) of each output row, or None if the model decodes its boxes."""

    def inspect_outputs(self, outputs: Outputs) -> None:
        super().inspect_outputs(outputs)
        if (cells := self._find_cells(outputs[0])) is None:
            raise LayoutError("(batch, rows, 5 + classes), with one row per cell of the strides 8, 16 and 32")
        self._cells = None if self._has_pixel_centers(outputs[0]) else cells  # Depends on --decode_in_inference.

    def _decode_boxes(self, boxes: Floats, indices: NDArray[np.intp]) -> Floats:
        if self._cells is None:
            return boxes
        cells = self._cells.take(indices, axis=0)
        centers, sizes = boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=_MAX_LOG_SIZE))
        return np.hstack([centers * cells[:, 2:], sizes * cells[:, 2:]])


class UltralyticsDetrDecoder(Decoder):
    """Each row is a normalized box, and then either a score and a class index or the score of each class."""

    input_options: ClassVar = {"fit": "stretch"}
    _has_labels = False

    def inspect_outputs(self, outputs: Outputs) -> None:
        (rows,) = outputs
        self._has_labels = rows.shape[1:] == (_FINAL_ROW_WIDTH,) and not (rows[:, 5] % 1).any()
        if not self._has_labels:
            self.class_count = self._count_classes(rows, 4, "(batch, queries, 6) or (batch, queries, 4 + classes)")

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        (rows,) = outputs
        scores, labels = (rows[:, 4], rows[:, 5]) if self._has_labels else (rows[:, 4:], None)
        return Predictions(self._scale_to_pixels(rows[:, :4]), scores, labels, needs_nms=False)


class RfDetrDecoder(Decoder):
    input_options: ClassVar = {"fit": "stretch", "mean": _IMAGENET_MEAN, "std": _IMAGENET_STD}
    output_names = ("dets", "labels")

    def inspect_outputs(self, outputs: Outputs) -> None:
        boxes, logits = outputs
        if logits.ndim != 2 or boxes.shape != (len(logits), 4):
            raise LayoutError("dets (batch, queries, 4) and labels (batch, queries, classes)")
        self.class_count = logits.shape[1]

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        boxes, logits = outputs
        indices = np.flatnonzero(logits.max(axis=1) > compute_log_odds(threshold))
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits[indices]))
        return Predictions(self._scale_to_pixels(boxes[indices]), scores, needs_nms=False)


class RtDetrDecoder(Decoder):
    """RT-DETR and D-FINE, whose graphs select the detections and scale them to `orig_target_sizes`."""

    input_options: ClassVar = {"fit": "stretch", "resampling": "pillow"}
    output_names = ("boxes", "scores", "labels")

    def inspect_outputs(self, outputs: Outputs) -> None:
        boxes, scores, labels = outputs
        if scores.ndim != 1 or (boxes.shape, labels.shape) != ((len(scores), 4), scores.shape):
            raise LayoutError("boxes (batch, rows, 4), scores (batch, rows) and labels (batch, rows)")

    def decode_outputs(self, outputs: Outputs, threshold: float) -> Predictions:
        boxes, scores, labels = (output[outputs[1] > threshold] for output in outputs)
        return Predictions(boxes, scores, labels, needs_nms=False)


def _convert_to_corners(boxes: Floats) -> Floats:
    """Convert (center x, center y, width, height) to xyxy."""
    centers, half_sizes = boxes[:, :2], boxes[:, 2:] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])
