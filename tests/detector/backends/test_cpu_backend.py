import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector


@pytest.fixture(scope="module")
def weights(data):
    return data / "models/yolov3-tiny.weights"


def create_noise_images(image_count, size):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, (image_count, 3, *size), np.uint8))


@pytest.mark.parametrize("size", [(416, 416), (96, 160), (32, 32)])
def test_heads_match_torch(weights, size):
    images = create_noise_images(2, size)
    cpu_detector, torch_detector = (
        Detector.load(weights, size=size, backend=name, precision="fp32") for name in ("cpu", "torch")
    )
    for head, expected in zip(cpu_detector.heads(images), torch_detector.heads(images), strict=True):
        torch.testing.assert_close(head, expected, atol=1e-3, rtol=0)


def test_heads_are_bitwise_equal_for_any_batch_layout_and_thread_count(weights):
    images = create_noise_images(19, (96, 160))
    images[::2, :, :40] = images[::3, :, :, 90:] = 128
    expected = Detector.load(weights, size=(96, 160), threads=1).heads(images)
    for threads in (1, 2, 3):
        detector = Detector.load(weights, size=(96, 160), threads=threads)
        for rows in (slice(0, 1), slice(4, 7), slice(3, 11), slice(2, 19)):
            for batch in (images[rows], images[rows].permute(0, 2, 3, 1).contiguous()):
                for head, expected_head in zip(detector.heads(batch), expected, strict=True):
                    assert torch.equal(head, expected_head[rows])


def test_later_calls_do_not_overwrite_returned_heads(weights):
    detector = Detector.load(weights, size=160)
    images = create_noise_images(8, (160, 160))
    heads = detector.heads(images[:4])
    copies = [head.clone() for head in heads]
    detector.heads(images[4:])
    assert all(map(torch.equal, heads, copies, strict=True))


@pytest.mark.parametrize(("precision", "fit"), [("auto", "letterbox"), ("fp32", "stretch")])
@pytest.mark.parametrize("threshold", [0, 0.001, 0.3, 1])
def test_skipping_low_objectness_cells_preserves_detections(weights, data, precision, fit, threshold):
    detector = Detector.load(weights, size=(160, 224), precision=precision, fit=fit, device="cpu")
    frame = DataFrame.from_folder(data / "darknet-photos")
    batch = detector.prepare(frame).batch(len(frame))[0]
    expected = detector.postprocess(detector.heads(batch["image"]), batch, threshold, max_detections=300)
    for row, expected_detections in zip(detector.predict(frame, threshold, max_detections=300), expected, strict=True):
        for actual in row["detections"], detector.detect(row["path"], threshold, max_detections=300):
            for name in ("boxes", "scores", "labels"):
                np.testing.assert_array_equal(getattr(actual, name), getattr(expected_detections, name))
    assert any(map(len, expected)) == (threshold < 1)
