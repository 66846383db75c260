import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, box_iou, distance_box_iou

from feedframe.ops.errors import InputError
from feedframe.ops.geometry.nms import non_max_suppression


def create_overlapping_boxes(box_count, class_count):
    rng = np.random.default_rng(box_count)
    corners, sizes = rng.uniform(0, 100, (box_count, 2)), rng.uniform(20, 60, (box_count, 2))
    scores = rng.permutation(box_count * class_count).reshape(box_count, class_count) / max(1, box_count * class_count)
    return np.hstack([corners, corners + sizes]).astype(np.float32), scores.astype(np.float32)


@pytest.mark.parametrize("max_detections", [None, 1, 100])
@pytest.mark.parametrize(("box_count", "class_count"), [(0, 3), (1, 1), (50, 1), (300, 7), (3000, 2)])
def test_nms_matches_torchvision(box_count, class_count, max_detections):
    boxes, scores = create_overlapping_boxes(box_count, class_count)
    rows, labels = np.nonzero(scores > 0.2)
    expected = batched_nms(*map(torch.tensor, (boxes[rows], scores[rows, labels], labels)), 0.45).numpy()[
        :max_detections
    ]
    actual = non_max_suppression(boxes, scores, threshold=0.2, iou=0.45, max_detections=max_detections)
    np.testing.assert_array_equal(actual, (rows[expected], labels[expected]))


@pytest.mark.parametrize("beta", [0.6, 1])
def test_distance_iou_matches_reference_loop(beta):
    boxes, scores = create_overlapping_boxes(200, 1)
    tensor = torch.tensor(boxes).double()
    iou = box_iou(tensor, tensor)
    overlap = (iou - (iou - distance_box_iou(tensor, tensor)).clamp(min=0) ** beta).numpy()
    expected = []
    for row in np.argsort(-scores[:, 0]):
        if (overlap[row, expected] <= 0.45).all():
            expected.append(row)
    rows, _ = non_max_suppression(boxes, scores, threshold=-1, iou=0.45, diou_beta=beta)
    assert rows.tolist() == expected
    assert len(expected) > len(non_max_suppression(boxes, scores, threshold=-1, iou=0.45)[0])


def test_ties_keep_index_order_and_zero_area_boxes_do_not_suppress():
    rows, labels = non_max_suppression(np.zeros((3, 4)), np.ones((3, 2)), threshold=0.5, iou=0)
    assert (rows.tolist(), labels.tolist()) == ([0, 0, 1, 1, 2, 2], [0, 1, 0, 1, 0, 1])


def test_mismatched_shapes_are_rejected():
    with pytest.raises(InputError, match=r"not \(2, 4\) and \(3, 1\)"):
        non_max_suppression(np.zeros((2, 4)), np.ones((3, 1)), threshold=0.5, iou=0.5)
