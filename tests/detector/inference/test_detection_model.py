"""Custom models through the `DetectionModel` protocol, and new heads for a darknet network."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, InputSpec, Predictions
from feedframe.ops import InputError
from tests.support.darknet_files import write_small_model

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
BOXES = [[0, 0, 10, 10], [1, 0, 11, 10], [20, 5, 50, 15]]
SPEC = InputSpec((20, 40))


def create_detector(predictions, spec=SPEC, batches=None):
    def predict_batch(images, threshold):
        if batches is not None:
            batches.append(np.array(images))
        return [predictions] * len(images)

    return Detector(
        SimpleNamespace(names=["__background__", "cat", "dog"], input_spec=spec, predict_batch=predict_batch)
    )


@pytest.mark.parametrize("needs_nms", [True, False])
@pytest.mark.parametrize(
    ("scores", "labels"),
    [([[1, 0.7, 0], [1, 0.9, 0], [1, 0, 0.8]], None), (torch.tensor([0.7, 0.9, 0.8]), torch.tensor([1, 1, 2]))],
)
def test_predictions_are_filtered_sorted_and_clipped(scores, labels, needs_nms):
    detector = create_detector(Predictions(BOXES, scores, labels, needs_nms))
    detections = detector.detect(IMAGE)
    assert detections.labels.tolist() == ([0, 1] if needs_nms else [0, 1, 0])
    assert detections.boxes[:2].tolist() == [BOXES[1], [20, 5, 40, 15]]
    assert detector.detect(IMAGE, 0.85).names == ["cat"]
    assert detector.detect(IMAGE, classes=["dog"], max_detections=1).names == ["dog"]


@pytest.mark.parametrize("predictions", [Predictions([], []), Predictions(BOXES, [0.9] * 3, [0] * 3)])
def test_empty_result_has_typed_arrays(predictions):
    detections = create_detector(predictions).detect(IMAGE)
    assert (detections.boxes.shape, detections.scores.dtype, detections.labels.dtype) == ((0, 4), np.float32, np.int64)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": "uint8", "channel_order": "BGR"}, IMAGE[..., ::-1]),
        ({"channel_order": "BGR", "mean": (0.1, 0.2, 0.3), "std": 2}, (IMAGE[..., ::-1] / 255 - (0.1, 0.2, 0.3)) / 2),
    ],
)
def test_model_receives_batches_as_specified(options, expected):
    batches = []
    detector = create_detector(
        Predictions([], []), InputSpec((20, 40), layout="NHWC", batch_size=2, **options), batches
    )
    detector.detect(IMAGE)
    detector.predict(DataFrame({"image": [IMAGE] * 8})).column("detections")
    assert max(map(len, batches)) == 2
    np.testing.assert_allclose(np.concatenate(batches), [expected] * 9, atol=1e-6)
    assert next(iter(detector.prepare(DataFrame({"image": [IMAGE[:10]]}))))["image"][0, 0].tolist() == [114] * 3


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ((BOXES, [0.9] * 3), "must return a list of 1 Predictions"),
        (Predictions(BOXES, np.ones((3, 2))), r"has 3 class names.*shapes are \[\(3, 4\), \(3, 2\)\]"),
        (Predictions(BOXES, [0.9] * 3, [1, 2, 3]), "predicted the label 3"),
        (Predictions([[0, 0, np.nan, 1]], [0.9], [1]), "NaN or infinite"),
    ],
)
def test_invalid_predictions(predictions, message):
    with pytest.raises(InputError, match=message):
        create_detector(predictions).detect(IMAGE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "crop"}, "fit must be one of"),
        ({"fill": 114}, "divide it by 255"),
        ({"mean": (123, 116, 103)}, "0..1 scale"),
        ({"std": (1, 1)}, "one number or three"),
        ({"dtype": "uint8", "std": 2}, "floating-point dtype"),
        ({"size": None, "channel_order": "BGR"}, "only batch_size"),
    ],
)
def test_invalid_input_spec(options, message):
    with pytest.raises(InputError, match=message):
        InputSpec(**{"size": 32, **options})


def test_other_objects_are_rejected():
    with pytest.raises(InputError, match=r"Use Detector\.load for a file"):
        Detector("model.onnx")


def test_with_classes_retains_current_weights_of_matching_classes(tmp_path):
    detector = Detector.load(write_small_model(tmp_path), names=["cat", "dog"], precision="fp32")
    detector.module.layers[2].convolution.bias.data += 1
    images = np.random.default_rng(0).integers(0, 256, (1, *detector.size, 3), np.uint8)
    new_detector = detector.with_classes(["bird", "fish", "dog"])
    (old_head,), (new_head,) = detector.heads(images), new_detector.heads(images)
    old_head, new_head = old_head.unflatten(1, (-1, 7)), new_head.unflatten(1, (-1, 8))
    torch.testing.assert_close(new_head[:, :, [0, 1, 2, 3, 4, 7]], old_head[:, :, [0, 1, 2, 3, 4, 6]])
    assert detector.names == ("cat", "dog")
    assert Detector.load(new_detector.save(tmp_path / "new.gguf")[0]).names == ("bird", "fish", "dog")
