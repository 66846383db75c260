import math

import pytest
import torch

from feedframe.detector import yolo_loss
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.ops.errors import InputError

WIDTH = 64
HEIGHT = 32
CLASS_COUNT = 3
ANCHORS = [(3, 4), (9, 7), (12, 20), (30, 14)]
MASKS = [(0, 1), (1, 2, 3)]
HEAD_CONFIGURATIONS = [(1, 0), (1.1, 0), (2, 1)]
BOXES = [
    [[2, 3, 12, 11], [3, 2, 11, 12], [20, 1, 63, 31]],  # The first two share a cell.
    [],
    [[63.5, 31.5, 64, 32], [0, 10, 64, 11]],  # No anchor has a similar shape.
]
LABELS = [[0, 2, 1], [], [1, 0]]


def create_network(scale=1, new_coords=0):
    text = f"[net]\nwidth={WIDTH}\nheight={HEIGHT}\n[maxpool]\nsize=2\nstride=2\n"
    for mask, stride in zip(MASKS, (2, 8), strict=True):
        text += f"[route]\nlayers=0\n[convolutional]\nfilters={len(mask) * 8}\nsize=1\nstride={stride}\n"
        text += f"activation={'logistic' if new_coords else 'linear'}\n"
        text += f"[yolo]\nclasses={CLASS_COUNT}\nnum=4\nscale_x_y={scale}\nnew_coords={new_coords}\n"
        text += f"mask={','.join(map(str, mask))}\nanchors={','.join(f'{w},{h}' for w, h in ANCHORS)}\n"
    return parse_cfg(text, "test")


def create_random_heads(network, image_count=3):
    generator = torch.Generator().manual_seed(0)
    heads = [torch.randn(image_count, *head.shape, generator=generator) for head in network.heads]
    return [(values.sigmoid() if network.heads[0].new_coords else values).requires_grad_() for values in heads]


def convert_targets(boxes, labels):
    return [torch.tensor(values).reshape(-1, 4) for values in boxes], [torch.tensor(values) for values in labels]


def compute_iou_and_penalty(first, second):
    overlap_width, overlap_height = (
        max(0, min(first[i + 2], second[i + 2]) - max(first[i], second[i])) for i in (0, 1)
    )
    union = (
        (first[2] - first[0]) * (first[3] - first[1])
        + (second[2] - second[0]) * (second[3] - second[1])
        - overlap_width * overlap_height
    )
    squared_distance = sum(((first[i] + first[i + 2]) / 2 - (second[i] + second[i + 2]) / 2) ** 2 for i in (0, 1))
    squared_diagonal = sum((max(first[i + 2], second[i + 2]) - min(first[i], second[i])) ** 2 for i in (0, 1))
    return overlap_width * overlap_height / union, squared_distance / squared_diagonal


def compute_reference_loss(heads, boxes, labels, scale, new_coords):
    """Compute the loss as the manual defines it, in float64, with a loop over objects and anchors."""
    box_sum = object_sum = class_sum = torch.zeros((), dtype=torch.float64)
    assignment_count = 0
    for raw, mask in zip(heads, MASKS, strict=True):
        raw = raw.double().unflatten(1, (len(mask), 5 + CLASS_COUNT))
        probabilities, stride = raw if new_coords else 1 / (1 + (-raw).exp()), WIDTH / raw.shape[-1]
        objectness_targets = torch.zeros_like(raw[:, :, 4])
        for image_index in range(len(boxes)):
            for box, label in zip(boxes[image_index], labels[image_index], strict=True):
                width, height = box[2] - box[0], box[3] - box[1]
                side_ratios = [max(width / w, w / width, height / h, h / height) for w, h in ANCHORS]
                cell = [math.floor((box[i] + box[i + 2]) / 2 / stride) for i in (0, 1)]
                for slot, anchor in enumerate(mask):
                    if side_ratios[anchor] >= 3 and side_ratios[anchor] > min(side_ratios):
                        continue
                    t, p = (values[image_index, slot, :, cell[1], cell[0]] for values in (raw, probabilities))
                    x, y = ((cell[i] + 0.5 + (p[i] - 0.5) * scale) * stride for i in (0, 1))
                    w, h = (ANCHORS[anchor][i] * (4 * t[2 + i] ** 2 if new_coords else t[2 + i].exp()) for i in (0, 1))
                    iou, penalty = compute_iou_and_penalty([x - w / 2, y - h / 2, x + w / 2, y + h / 2], box)
                    cell_index = (image_index, slot, cell[1], cell[0])
                    objectness_targets[cell_index] = max(objectness_targets[cell_index].item(), iou.item())
                    box_sum = box_sum + 5 * (1 - iou + penalty)
                    class_sum = class_sum - sum(
                        (p[5 + c] if c == label else 1 - p[5 + c]).log() for c in range(CLASS_COUNT)
                    )
                    assignment_count += 1
        objectness = probabilities[:, :, 4]
        object_sum = (
            object_sum
            - (2 * objectness_targets * objectness.log() + (1 - objectness_targets) * (1 - objectness).log()).sum()
        )
    return torch.stack([box_sum, object_sum, class_sum]) / max(assignment_count, 1)


@pytest.mark.parametrize(("scale", "new_coords"), HEAD_CONFIGURATIONS)
@pytest.mark.parametrize(("boxes", "labels"), [(BOXES, LABELS), ([[]] * 3, [[]] * 3)])
def test_values_and_gradients_match_reference_implementation(boxes, labels, scale, new_coords):
    network = create_network(scale, new_coords)
    heads = create_random_heads(network)
    actual = yolo_loss(network, heads, *convert_targets(boxes, labels))
    expected = compute_reference_loss(heads, boxes, labels, scale, new_coords)

    torch.testing.assert_close(torch.stack(actual), expected.float(), rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(total, heads) for total in (actual.total, expected.sum())]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_zero_padded_batch_gives_same_loss_as_lists():
    network = create_network()
    heads, lists = create_random_heads(network), convert_targets(BOXES, LABELS)
    padded = [torch.nn.utils.rnn.pad_sequence([values.float() for values in column], True) for column in lists]
    losses = [yolo_loss(network, heads, *targets).total for targets in (lists, padded)]

    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, heads) for loss in losses))


@pytest.mark.parametrize(("scale", "new_coords"), HEAD_CONFIGURATIONS)
@pytest.mark.parametrize("value", [-1e4, 1e4])
def test_saturated_half_precision_heads_give_finite_gradients(value, scale, new_coords):
    network = create_network(scale, new_coords)
    logits = [torch.full((3, *head.shape), value, dtype=torch.bfloat16, requires_grad=True) for head in network.heads]
    with torch.autocast("cpu", torch.bfloat16):
        heads = [values.sigmoid() if new_coords else values for values in logits]
        total = yolo_loss(network, heads, *convert_targets(BOXES, LABELS)).total

    assert total.dtype == torch.float32
    assert all(values.isfinite().all() for values in (total, *torch.autograd.grad(total, logits)))


def test_no_value_is_read_back_from_the_device():
    """Tensors on the meta device have no values, so reading one raises."""
    network = create_network()
    heads = [values.to("meta") for values in create_random_heads(network)]
    assert yolo_loss(network, heads, *convert_targets(BOXES, LABELS)).total.is_meta


def test_mismatched_targets_are_rejected():
    network = create_network()
    with pytest.raises(InputError, match="expected heads of shapes"):
        yolo_loss(network, create_random_heads(network, 2), *convert_targets(BOXES, LABELS))
    with pytest.raises(InputError, match="one label for each"):
        yolo_loss(network, create_random_heads(network), *convert_targets(BOXES, LABELS[::-1]))
