"""Skipping uniform areas and low-objectness cells in the CPU kernels does not change results."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from feedframe.detector import Detector
from feedframe.detector.backends.cpu_backend import CpuBackend
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.formats.cfg_writer import format_section
from feedframe.detector.models.loader import Model
from tests.detector.backends.test_random_networks import HEAD, generate_layer_weights, generate_random_cfg


def create_network_and_weights(text, rng):
    network = parse_cfg(text, "test cfg")
    return network, {index: generate_layer_weights(network, index, rng) for index in network.convolutions}


def format_convolution(filter_count, size=3, **options):
    return format_section("conv", **{"filters": filter_count, "size": size, "pad": 1, "activation": "leaky"} | options)


ALIASED_BUFFERS_CFG = "".join(
    [
        format_section("net", height=45, width=70),
        format_convolution(32),
        format_section("route", layers=-1, groups=2, group_id=1),
        format_convolution(16),
        format_convolution(48),
        format_section("route", layers="-1,-2"),
        format_convolution(40),
        format_section("maxpool", size=2, stride=2),
        format_convolution(32),
        format_section("route", layers="-2,-1"),
        HEAD,
    ]
)


@pytest.mark.parametrize(
    "text", [ALIASED_BUFFERS_CFG, *(generate_random_cfg(random.Random(seed)) for seed in range(100, 108))], ids=range(9)
)
def test_uniform_areas_with_outliers_match_torch_for_any_thread_count(text):
    rng = np.random.default_rng(0)
    model = Model(*create_network_and_weights(text, rng), ("thing",))
    images = np.full((3, *model.network.input), 128, np.uint8)
    images[1:][rng.random(images[1:].shape) < 0.002] = 255
    images = images.transpose(0, 2, 3, 1)
    expected = Detector(model, backend="torch", precision="fp32").heads(images)
    for precision, tolerance in (("fp32", 1e-4), ("auto", 0.02)):
        serial, parallel = (
            Detector(model, backend="cpu", precision=precision, threads=count).heads(images) for count in (1, 5)
        )
        torch.testing.assert_close(serial, expected, atol=tolerance, rtol=0)
        assert all(map(torch.equal, serial, parallel, strict=True))


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize(
    ("anchor_count", "class_count", "size"), [(1, 80, 1), (3, 1, 1), (8, 1, 5), (16, 20, 1), (17, 2, 1), (3, 300, 1)]
)
def test_cells_above_threshold_are_complete_with_concurrent_thresholds(precision, anchor_count, class_count, size):
    rng, field_count = np.random.default_rng(0), 5 + class_count
    text = format_section("net", height=11, width=13) + format_convolution(512, 1)
    text += format_convolution(anchor_count * field_count, size, activation="linear")
    text += format_section("yolo", classes=class_count, num=anchor_count, anchors=",".join(["4"] * 2 * anchor_count))
    network, weights = create_network_and_weights(text, rng)
    images = rng.integers(0, 256, (3, 11, 13, 3), np.uint8)
    (expected,) = CpuBackend(network, weights, 1, precision).compute_heads(images)
    scores = 1 / (1 + np.exp(-expected[:, 4::field_count].astype(np.float64)))
    backend = CpuBackend(network, weights, 5, precision)

    def assert_matches(threshold):
        (head,) = backend.compute_heads(images, threshold)
        is_above_threshold = np.broadcast_to((scores > threshold).any(axis=1, keepdims=True), expected.shape)
        np.testing.assert_array_equal(head[:, 4::field_count], expected[:, 4::field_count])
        np.testing.assert_array_equal(head[is_above_threshold], expected[is_above_threshold])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_matches, [1, *np.quantile(scores.max(axis=1), [0.99, 0.5, 0.1]), 0] * 3))
