"""Decodes the raw channels of a head, for both numpy arrays and torch tensors.

Detection uses numpy, because a torch operation wakes OpenMP threads that then spin on the cores that the kernels need.
The loss and the ONNX export pass tensors, which keep their gradients.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.network.graph import Network, Shape, Yolo
from feedframe.ops.runtime.lazy_imports import torch

OBJECTNESS = 4
"""The index of objectness in an anchor's channels: x, y, width, height, objectness, then the classes."""

# Limits on exponents that keep a box's area, and a sigmoid's denominator, finite in float32.
_MAX_LOG_SIZE = 20.0
_MAX_LOG_ODDS = 80.0


def view_by_anchor[Array: (NDArray[Any], torch.Tensor)](raw: Array, head: Yolo) -> Array:
    """View (N, channels, H, W) as (N, H, W, anchors, 5 + classes)."""
    cells = raw.transpose(0, 2, 3, 1) if isinstance(raw, np.ndarray) else raw.permute(0, 2, 3, 1)
    predictions: Array = cells.reshape(*cells.shape[:3], len(head.mask), 5 + head.classes)
    return predictions


def decode_boxes[Array: (NDArray[Any], torch.Tensor)](
    predictions: Array, cells: Array, anchors: Array, head: Yolo, input_shape: Shape
) -> Array:
    """Decode `predictions` (..., 5 + classes) to xyxy boxes (..., 4) in network input pixels.

    `cells` holds (column, row) and `anchors` holds (width, height). Both broadcast against `predictions`.
    """
    library: Any = np if isinstance(predictions, np.ndarray) else torch
    offsets, sizes = _compute_probabilities(predictions[..., :2], head), predictions[..., 2:4]
    cell_size = input_shape.width / head.shape.width, input_shape.height / head.shape.height
    strides = _create_array_like(cell_size, predictions)
    centers = (offsets * head.scale_x_y - (head.scale_x_y - 1) / 2 + cells) * strides
    anchor_scales = (2 * sizes) ** 2 if head.new_coords else library.exp(sizes.clip(max=_MAX_LOG_SIZE))
    half_sizes = anchor_scales * anchors / 2
    boxes: Array = library.concatenate((centers - half_sizes, centers + half_sizes), -1)
    return boxes


def decode_scores[Array: (NDArray[Any], torch.Tensor)](predictions: Array, head: Yolo) -> Array:
    """Return objectness times class probability, with the shape (..., classes)."""
    probabilities = _compute_probabilities(predictions[..., OBJECTNESS:], head)
    scores: Array = probabilities[..., :1] * probabilities[..., 1:]
    return scores


def decode_dense(raw_heads: Sequence[torch.Tensor], network: Network) -> torch.Tensor:
    """Return DeepStream-Yolo's (N, rows, 6) layout: xyxy in network input pixels, the top score, and its class."""
    heads = zip(raw_heads, network.heads, strict=True)
    return torch.cat([_decode_dense_head(*pair, network.input) for pair in heads], 1)


def _decode_dense_head(raw: torch.Tensor, head: Yolo, input_shape: Shape) -> torch.Tensor:
    """Decode one head, in the order of anchor, row and column."""
    predictions = view_by_anchor(raw, head)
    # The sigmoid is monotonic, so only the maximum class logit needs it.
    best_values, labels = predictions[..., OBJECTNESS + 1 :].max(-1, keepdim=True)
    # Make the cells contiguous in memory, because torch vectorizes along the innermost axis.
    fields = torch.cat([predictions[..., : OBJECTNESS + 1], best_values, labels.to(raw.dtype)], -1)
    fields = fields.permute(4, 0, 3, 1, 2).contiguous().permute(1, 2, 3, 4, 0)
    cells = raw.new_tensor(np.indices(head.shape[1:], np.float32)[::-1].copy()).permute(1, 2, 0)
    anchors = raw.new_tensor([[[head.anchors[index]]] for index in head.mask])
    objectness, best_values = _compute_probabilities(fields[..., OBJECTNESS:-1], head).chunk(2, -1)
    columns = (
        decode_boxes(fields, cells, anchors, head, input_shape),
        objectness * best_values.clip(min=0),
        torch.where(best_values > 0, fields[..., -1:], -1),
    )
    return torch.cat(columns, -1).reshape(raw.shape[0], -1, 6)


def compute_raw_threshold(probability: float, head: Yolo) -> float:
    """Convert `probability` to a raw head value, so that predictions can be thresholded before decoding."""
    return probability if head.new_coords else compute_log_odds(probability)


def compute_log_odds(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


def _create_array_like[Array: (NDArray[Any], torch.Tensor)](values: Any, like: Array) -> Array:
    return np.array(values, like.dtype) if isinstance(like, np.ndarray) else like.new_tensor(values)


def _compute_probabilities[Array: (NDArray[Any], torch.Tensor)](raw: Array, head: Yolo) -> Array:
    if head.new_coords:  # The convolution before such a head has applied the sigmoid.
        return raw
    if not isinstance(raw, np.ndarray):
        return raw.sigmoid()
    result: Array = np.maximum(raw, -_MAX_LOG_ODDS)
    np.exp(np.negative(result, out=result), out=result)
    result += 1
    np.reciprocal(result, out=result)
    return result
