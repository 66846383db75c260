"""Compares the CPU and torch backends with independent references."""

import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.models.loader import Model, load_model
from feedframe.detector.network.graph import ConvolutionWeights
from tests.support.darknet_files import write_small_model
from tests.support.reference_networks import (
    CFGS,
    assert_rows_match,
    compute_opencv_outputs,
    convert_to_input,
    create_calibrated_weights,
    create_random_weights,
    write_for_opencv,
)

BACKENDS = ["cpu", "torch"]
SIZE = (96, 160)


def create_single_convolution_network(options, size):
    text = f"[net] [conv] filters=6 {options} [yolo] classes=1 anchors=1,1"
    return parse_cfg(text.replace(" ", "\n"), "one convolution", size)


def test_every_published_cfg_is_covered(data):
    assert sorted(CFGS) == sorted(path.stem for path in data.glob("models/*.cfg"))


@pytest.mark.parametrize("name", CFGS)
def test_heads_and_dense_rows_agree_with_opencv(data, tmp_path, name):
    pixels = np.array(Image.open(data / "darknet-photos/dog.jpg").resize(SIZE[::-1]))[None]
    cfg, pretrained_path = (data / "models" / f"{name}.cfg").read_text(), data / "models" / f"{name}.weights"
    network = parse_cfg(cfg, name, SIZE)
    weights = (
        load_model(pretrained_path).weights if pretrained_path.exists() else create_calibrated_weights(network, pixels)
    )
    weights_path = write_for_opencv(tmp_path / "net.weights", weights)
    expected_heads, expected_rows = compute_opencv_outputs(cfg, weights_path, network, pixels)
    weights_path.unlink()
    model = Model(network, weights, ("",) * 80)
    for actual, expected in zip(Detector(model, backend="cpu").heads(pixels), expected_heads, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.15, err_msg="default precision")
    for backend in BACKENDS:
        detector = Detector(model, backend=backend, precision="fp32")
        heads = detector.heads(pixels)
        for actual, expected in zip(heads, expected_heads, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3, err_msg=backend)
        assert_rows_match(detector.decode(heads)[0], expected_rows, SIZE)
    with torch.no_grad():
        torch.testing.assert_close(detector.module(convert_to_input(pixels)), heads, atol=1e-3, rtol=0)
    assert (detector.heads(255 - pixels)[0] - heads[0]).abs().max() > 0.1, "the heads must depend on the image"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("relu", lambda x: x.clamp(min=0)),
        ("swish", lambda x: x / (1 + (-x).exp())),
        ("mish", lambda x: x * x.exp().log1p().tanh()),
    ],
)
def test_activations_and_dilation_match_formulas(backend, name, formula):
    network = create_single_convolution_network(f"size=3 pad=1 dilation=2 activation={name}", (7, 9))
    weights = create_random_weights(network)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 7, 9, 3), np.uint8)
    kernels, biases = torch.tensor(weights[0].kernels), torch.tensor(weights[0].biases)
    (head,) = Detector(Model(network, weights, ("a",)), backend=backend).heads(pixels)
    expected = formula(functional.conv2d(convert_to_input(pixels), kernels, biases, padding=2, dilation=2))
    torch.testing.assert_close(head, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_convolution_matches_ggml_test_vector(backend):
    pixels, kernels = np.zeros((1, 2, 8, 3), np.uint8), np.zeros((6, 3, 2, 2), np.float32)
    pixels[0, ..., 0] = np.arange(1, 17).reshape(2, 8)
    kernels[0, 0] = 255 * np.array([[1, 2], [3, 4]])  # The network sees pixels / 255.
    weights = {0: ConvolutionWeights(kernels, np.zeros(6, np.float32))}
    model = Model(create_single_convolution_network("size=2 activation=linear", (2, 8)), weights, ("a",))
    (head,) = Detector(model, backend=backend).heads(pixels)
    np.testing.assert_allclose(head[0, 0], [[72, 82, 92, 102, 112, 122, 132]], atol=1e-4)


def test_yolo_fastest_matches_reference_ap(data, tmp_path):
    # The reference was computed with a letterbox and IoU-based NMS.
    cfg_path = tmp_path / "reference.cfg"
    cfg_path.write_text((data / "models/yolo-fastest-1.1.cfg").read_text().replace("greedynms", "default"))
    frame = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017")
    detector = Detector.load(data / "models/yolo-fastest-1.1.weights", cfg_path, fit="letterbox", backend="cpu")
    report = detector.evaluate(frame)
    expected = json.loads((data / "models/expected.json").read_text())["ap"]["yolo-fastest-1.1"]
    assert {"ap": report.ap, "ap50": report.ap50} == pytest.approx(expected, abs=0.002)


def test_stretch_matches_darknet_resize_and_boxes_map_to_source(data, tmp_path):
    detector = Detector.load(write_small_model(tmp_path), fit="stretch")
    pixels = cv2.imread(str(data / "darknet-photos/dog.jpg"))
    frame = DataFrame({"image": [pixels]})
    (batch,) = detector.prepare(frame).batch(1)
    expected = functional.interpolate(convert_to_input(pixels[None]), (32, 64), mode="bilinear", align_corners=True)
    np.testing.assert_allclose(batch["image"], expected * 255, atol=1)
    resized_detections = detector.detect(batch["image"][0], 0.1)
    assert len(resized_detections) > 0
    for actual in (detector.detect(pixels, 0.1), detector.predict(frame, 0.1)[0]["detections"]):
        np.testing.assert_allclose(actual.boxes, resized_detections.boxes * ([768 / 64, 576 / 32] * 2), atol=1e-2)
