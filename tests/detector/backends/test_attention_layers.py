"""Pooling, products, unequal shortcuts, relu6 and grayscale input, in every backend and file format."""

import cv2
import numpy as np
import onnxruntime
import pytest

from feedframe.detector import Detector
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.formats.cfg_writer import format_section
from feedframe.detector.models.loader import Model
from feedframe.detector.network.graph import ConvolutionWeights
from feedframe.detector.network.head_decoding import decode_dense
from tests.support.reference_networks import convert_to_input, create_random_weights, write_for_opencv

YOLO = format_section("yolo", classes=1, anchors="4,4", num=1, mask=0)


def format_convolution(filter_count, activation="leaky", size=1):
    return format_section("convolutional", filters=filter_count, size=size, stride=1, pad=1, activation=activation)


def format_pair_layer(kind, source, **keys):
    return format_section(kind, **{"from": source}, **keys)


def format_network(body, channel_count=3):
    net = format_section("net", width=12, height=8, channels=channel_count)
    return net + body + format_convolution(6, "linear") + YOLO


def create_images():
    return np.random.default_rng(0).integers(0, 256, (2, 8, 12, 3), np.uint8)


STEM = format_convolution(20, size=3)
BLOCKS = {
    "squeeze-excitation": "[avgpool]\n" + format_convolution(20, "logistic") + format_pair_layer("scale_channels", -3),
    "sam": format_convolution(20, "logistic") + format_pair_layer("sam", -2),
    "wider-source": format_convolution(7) + format_pair_layer("shortcut", -2, activation="leaky"),
    "narrower-source": format_convolution(37) + format_pair_layer("shortcut", -2, activation="leaky"),
}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(("name", "channel_count"), [*((name, 3) for name in BLOCKS), ("sam", 1)])
def test_heads_match_opencv(tmp_path, backend, name, channel_count):
    cfg, images = format_network(STEM + BLOCKS[name], channel_count), create_images()
    (tmp_path / "model.cfg").write_text(cfg)
    network = parse_cfg(cfg, name)
    weights_file = write_for_opencv(tmp_path / "model.weights", create_random_weights(network))
    reference = cv2.dnn.readNetFromDarknet(str(tmp_path / "model.cfg"), str(weights_file))
    detector = Detector.load(weights_file, backend=backend, precision="fp32")
    for image, actual in zip(images, detector.heads(images)[0], strict=True):
        pixels = image.astype(np.float32) / 255
        reference.setInput(
            cv2.dnn.blobFromImage(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if channel_count == 1 else pixels)
        )
        expected = reference.forward(f"permute_{len(network.layers) - 1}")[0].transpose(2, 0, 1)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_relu6_and_scale_wh_match_their_definitions(backend):
    """OpenCV's importer supports neither."""
    body = format_convolution(6, "relu6") + format_convolution(1, "linear")
    cfg = format_section("net", width=12, height=8) + body + format_pair_layer("scale_channels", -2, scale_wh=1) + YOLO
    rng, images = np.random.default_rng(1), create_images()
    first, second = 8 * rng.standard_normal((6, 3), np.float32), rng.standard_normal((1, 6), np.float32)
    weights = {
        index: ConvolutionWeights(matrix[..., None, None], np.zeros(len(matrix), np.float32))
        for index, matrix in enumerate([first, second])
    }
    features = (images / 255 @ first.T).clip(0, 6)
    assert (features.min(), features.max()) == (0, 6)
    detector = Detector(Model(parse_cfg(cfg, "test"), weights, ("thing",)), backend=backend, precision="fp32")
    expected = (features * (features @ second.T)).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(detector.heads(images)[0], expected, atol=1e-3)


def test_saved_files_preserve_all_layers(tmp_path):
    body = format_convolution(20, "relu6", 3).join(["", *BLOCKS.values()])
    network, images = parse_cfg(format_network(body, channel_count=1), "test"), create_images()
    detector = Detector(Model(network, create_random_weights(network), ("thing",)), precision="fp32")
    heads = detector.heads(images)
    detector.save(tmp_path / "model.weights")
    detector.save(tmp_path / "model.gguf")
    for name in ("model.weights", "model.gguf"):
        loaded = Detector.load(tmp_path / name, precision="fp32")
        assert loaded.network == network
        np.testing.assert_allclose(loaded.heads(images)[0], heads[0], rtol=0.02, atol=0.02)
    detector.save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (rows,) = session.run(None, {"input": convert_to_input(images).contiguous().numpy()})
    np.testing.assert_allclose(rows, decode_dense(heads, network), rtol=1e-3, atol=1e-3)
    assert "multiply 2,0 per channel" in detector.layer_table()
