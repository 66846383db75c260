"""The YOLO loss, for any network that a cfg describes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from feedframe.detector.network.graph import Network, Yolo
from feedframe.detector.network.head_decoding import OBJECTNESS, decode_boxes, view_by_anchor
from feedframe.ops.errors import InputError

_BOX_WEIGHT = 5.0
_OBJECT_WEIGHT = 2.0
"""The weight of false negatives relative to false positives. It puts the best score threshold near 0.5."""
_MAX_SIDE_RATIO = 3.0
"""An anchor is assigned every box whose width and height are within this factor of the anchor's."""
_EPSILON = 1e-7


class Loss(NamedTuple):
    """The loss components: scalar tensors, each divided by the number of predictions assigned to an object."""

    box: Tensor
    objectness: Tensor
    classes: Tensor

    @property
    def total(self) -> Tensor:
        """The sum of the three components."""
        return self.box + self.objectness + self.classes


class _Objects(NamedTuple):
    """The objects of a batch, one per row."""

    image_indices: Tensor
    boxes: Tensor
    labels: Tensor


def yolo_loss(
    network: Network, heads: Sequence[Tensor], boxes: Sequence[Tensor] | Tensor, labels: Sequence[Tensor] | Tensor
) -> Loss:
    """Compute the YOLO loss of a batch.

    An object is assigned to the cell that contains its center, and there to the closest anchor and all others of a
    similar shape. Boxes with no area are ignored, so zero-padded batches give the same loss as lists.

    Args:
        network: The network that produced `heads`, such as `detector.network`.
        heads: The raw output of each head, as returned by `detector.module`.
        boxes: For each image, a (k, 4) tensor of xyxy boxes in network input pixels.
        labels: For each image, a (k,) tensor of class indices.

    Returns:
        The box, objectness and class losses, and their `total`.

    Raises:
        InputError: If the shapes of `heads` do not match `network` and `boxes`, or an image has different numbers
            of boxes and labels.

    Example:
        >>> heads = detector.module(images)
        >>> yolo_loss(detector.network, heads, batch["boxes"], batch["labels"]).total.backward()
    """
    expected_shapes = [(len(boxes), *head.shape) for head in network.heads]
    if (actual_shapes := [tuple(raw.shape) for raw in heads]) != expected_shapes:
        raise InputError(f"expected heads of shapes {expected_shapes} for boxes and network, but got {actual_shapes}")
    objects = _flatten_targets(boxes, labels, heads[0].device)
    anchors = objects.boxes.new_tensor([head.anchors[index] for head in network.heads for index in head.mask])
    is_assigned = _assign_anchors(objects.boxes, anchors)
    anchor_counts = [len(head.mask) for head in network.heads]
    head_anchors, head_assignments = torch.split(anchors, anchor_counts), torch.split(is_assigned, anchor_counts, 1)
    head_arguments = zip(heads, network.heads, head_anchors, head_assignments, strict=True)
    head_losses = torch.stack([_compute_head_loss(network, objects, *arguments) for arguments in head_arguments])
    return Loss(*(head_losses.sum(dim=0) / is_assigned.sum().clamp(min=1)))


def _flatten_targets(
    boxes: Sequence[Tensor] | Tensor, labels: Sequence[Tensor] | Tensor, device: torch.device
) -> _Objects:
    box_counts = [len(values) for values in boxes]
    if box_counts != [len(values) for values in labels]:
        raise InputError("each image needs one label for each of its boxes")
    image_indices = torch.arange(len(box_counts)).repeat_interleave(torch.tensor(box_counts))
    return _Objects(
        image_indices.to(device),
        torch.cat([values.reshape(-1, 4) for values in boxes]).to(device, torch.float32),
        torch.cat(list(labels)).to(device, torch.int64),
    )


def _assign_anchors(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return an (objects, anchors) mask. Unlike indices, a mask has a fixed size, which avoids a GPU sync."""
    sizes = boxes[:, None, 2:] - boxes[:, None, :2]
    side_ratios = torch.maximum(sizes / anchors, anchors / sizes).amax(dim=2)
    is_closest = side_ratios == side_ratios.amin(dim=1, keepdim=True)
    return (is_closest | (side_ratios < _MAX_SIDE_RATIO)) & (sizes > 0).all(dim=2)


def _compute_head_loss(
    network: Network, objects: _Objects, raw: Tensor, head: Yolo, anchors: Tensor, is_assigned: Tensor
) -> Tensor:
    _, row_count, column_count = head.shape
    predictions = view_by_anchor(raw.float(), head).flatten(end_dim=2)  # (cells, anchors, 5 + classes)
    grid_size, image_size = anchors.new_tensor([(column_count, row_count), (network.input.width, network.input.height)])
    centers = (objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2
    cells = (centers * grid_size / image_size).floor().clamp(torch.zeros_like(grid_size), grid_size - 1).long()
    cell_indices = (objects.image_indices * row_count + cells[:, 1]) * column_count + cells[:, 0]
    # Unlike that of advanced indexing, the gradient of index_select is deterministic on the CPU.
    cell_predictions = predictions.index_select(0, cell_indices)

    predicted_boxes = decode_boxes(cell_predictions, cells[:, None], anchors, head, network.input)
    iou, penalty = _compute_iou_and_penalty(predicted_boxes, objects.boxes[:, None])
    # The objectness target is the IoU, so that the best-localized box of an object has the highest score.
    iou_targets = torch.zeros_like(predictions[..., OBJECTNESS])
    iou_targets.scatter_reduce_(0, cell_indices[:, None].expand_as(is_assigned), iou.detach() * is_assigned, "amax")
    scores = cell_predictions[..., OBJECTNESS + 1 :]
    labels = objects.labels[:, None, None].expand(*is_assigned.shape, 1)
    class_targets = torch.zeros_like(scores).scatter_(2, labels, 1.0)
    box_loss = _BOX_WEIGHT * ((1 - iou + penalty) * is_assigned).sum()
    objectness_loss = _compute_cross_entropy(predictions[..., OBJECTNESS], iou_targets, head, _OBJECT_WEIGHT).sum()
    class_loss = (_compute_cross_entropy(scores, class_targets, head).sum(dim=2) * is_assigned).sum()
    return torch.stack([box_loss, objectness_loss, class_loss])


def _compute_iou_and_penalty(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU, and the DIoU penalty: squared center distance over the enclosing box's squared diagonal."""
    minima, maxima = torch.minimum(first, second), torch.maximum(first, second)
    intersection = _compute_area((minima[..., 2:] - maxima[..., :2]).clamp(min=0))
    areas = _compute_area(first[..., 2:] - first[..., :2]) + _compute_area(second[..., 2:] - second[..., :2])
    differences = first - second
    distance = ((differences[..., :2] + differences[..., 2:]) / 2).square().sum(dim=-1)
    diagonal = (maxima[..., 2:] - minima[..., :2]).square().sum(dim=-1)
    return intersection / (areas - intersection).clamp(min=_EPSILON), distance / diagonal.clamp(min=_EPSILON)


def _compute_area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _compute_cross_entropy(raw: Tensor, targets: Tensor, head: Yolo, positive_weight: float = 1) -> Tensor:
    logits = raw.logit(eps=_EPSILON) if head.new_coords else raw
    weight = raw.new_full((), positive_weight)
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=weight)
