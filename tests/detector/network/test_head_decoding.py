from dataclasses import replace

import numpy as np
import pytest
import torch

from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.inference.postprocessing import PostprocessConfig
from feedframe.detector.network.head_decoding import decode_boxes, decode_dense, decode_scores, view_by_anchor
from feedframe.ops.errors import InputError
from tests.support.darknet_files import SMALL_CFG

NETWORK = parse_cfg(SMALL_CFG, "small")  # A 4 x 8 grid of stride 8; anchors 8x12 and 20x10; two classes.
LN3 = np.log(3)  # Its sigmoid is 3/4.


def build_raw_head(*predictions, image_count=1):
    head_output = np.full((image_count, 2, 7, 4, 8), -20, np.float32)
    for image, anchor, row, column, values in predictions:
        head_output[image, anchor, :, row, column] = values
    return head_output.reshape(image_count, 14, 4, 8)


@pytest.mark.parametrize(
    ("keys", "values", "box"),
    [
        ("", [LN3, 0, np.log(2), 0, LN3, 0, -20], [26, 15, 66, 25]),
        ("scale_x_y=2", [LN3, 0, np.log(2), 0, LN3, 0, -20], [28, 15, 68, 25]),
        ("scale_x_y=2\nnew_coords=1", [0.75, 0.5, 1, 0.5, 0.75, 0.5, 0], [8, 15, 88, 25]),
    ],
)
def test_decoding_matches_manual_calculation(keys, values, box):
    network = parse_cfg(SMALL_CFG + keys, "small")
    empty, predictions = PostprocessConfig(0.3, 0.45, None).apply(
        network, [build_raw_head((1, 1, 2, 5, values), image_count=2)]
    )
    np.testing.assert_allclose(predictions.boxes, [box], atol=1e-4)
    assert (predictions.scores.tolist(), predictions.labels.tolist()) == ([pytest.approx(0.375)], [0])
    assert [(array.shape, array.dtype) for array in empty] == [((0, 4), "f4"), ((0,), "f4"), ((0,), "i8")]


@pytest.mark.parametrize("new_coords", [False, True])
def test_tensor_decoding_matches_numpy_and_is_differentiable(new_coords):
    head = replace(NETWORK.heads[0], new_coords=new_coords, scale_x_y=1.1)
    head_output = np.random.default_rng(0).normal(size=(2, 14, 4, 8)).astype(np.float32)
    cells = np.stack(np.meshgrid(np.arange(8), np.arange(4)), -1)[:, :, None].astype(np.float32)
    anchors = np.float32([(8, 12), (20, 10)])

    def decode_head(head_output, cells, anchors):
        predictions = view_by_anchor(head_output, head)
        return decode_boxes(predictions, cells, anchors, head, NETWORK.input), decode_scores(predictions, head)

    tensor = torch.tensor(head_output, requires_grad=True)
    decoded = decode_head(tensor, torch.tensor(cells), torch.tensor(anchors))
    for actual, expected in zip(decoded, decode_head(head_output, cells, anchors), strict=True):
        np.testing.assert_allclose(actual.detach(), expected, rtol=1e-5, atol=1e-4)
    sum(array.square().sum() for array in decoded).backward()
    assert tensor.grad.abs().min() > 0


@pytest.mark.filterwarnings("error")
def test_extreme_logits_give_finite_boxes_and_pass_through_nms():
    values = [1e4, -1e4, 1e4, 1e4, 1e4, -1e4, 1e4]
    (predictions,) = PostprocessConfig(0.5, 0.45, None).apply(
        NETWORK, [build_raw_head((0, 0, 0, 0, values), (0, 0, 3, 3, values))]
    )
    assert np.isfinite(predictions.boxes).all()
    assert (predictions.scores.tolist(), predictions.labels.tolist()) == ([1], [1])


def test_dense_rows_are_ordered_by_anchor_and_use_class_minus_1_for_zero_scores():
    network = parse_cfg(SMALL_CFG + "scale_x_y=2\nnew_coords=1", "small")
    rows = decode_dense([torch.tensor(build_raw_head((0, 1, 2, 5, [0.75, 0.5, 1, 0.5, 0.75, 0.5, 0.5])))], network)
    assert rows.shape == (1, 64, 6)
    assert rows[0, 32 + 2 * 8 + 5].tolist() == [8, 15, 88, 25, 0.375, 0]
    assert rows[0, 0, 4:].tolist() == [0, -1]


def test_excluded_classes_do_not_count_toward_max_detections():
    head_output = build_raw_head((0, 0, 0, 0, [0, 0, 0, 0, 20, 20, -20]), (0, 0, 3, 3, [0, 0, 0, 0, 0, -20, 20]))
    (predictions,) = PostprocessConfig(0.1, 0.45, 1, labels=np.array([1])).apply(NETWORK, [head_output])
    assert (predictions.scores.tolist(), predictions.labels.tolist()) == ([0.5], [1])


@pytest.mark.parametrize(("threshold", "expected_count"), [(0, 4 * 8 * 2 * 2), (1, 0)])
def test_threshold_0_keeps_all_and_1_keeps_none(threshold, expected_count):
    (predictions,) = PostprocessConfig(threshold, 1, None).apply(NETWORK, [build_raw_head()])
    assert len(predictions.scores) == expected_count


@pytest.mark.parametrize("arguments", [(50, 0.45, None), (np.nan, 0.45, None), (0.5, -1, None), (0.5, 0.45, 0)])
def test_invalid_config_is_rejected(arguments):
    with pytest.raises(InputError, match="must"):
        PostprocessConfig(*arguments)
