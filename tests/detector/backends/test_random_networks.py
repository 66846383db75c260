"""Any valid cfg runs on the CPU backend, with the same results as torch."""

import random
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.backends.cpu_program import CpuProgram
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.formats.cfg_writer import format_cfg, format_section
from feedframe.detector.models.loader import Model
from feedframe.detector.network.graph import Activation, BatchNorm, ConvolutionWeights
from feedframe.ops.errors import InputError

YOLO = format_section("yolo", classes=1, anchors="4,4")
HEAD = format_section("conv", filters=6, activation="linear") + YOLO


def generate_random_section(rng, layer_count, channel_count):
    choose = rng.choice
    activation, previous_layers = choose(["leaky", *get_args(Activation)]), range(max(layer_count, 1))
    size, groups = choose([1, 1, 2, 3, 3, 3, 5]), choose([1, 1, 1, 2, 3, channel_count])
    shape = {"filters": choose([1, 3, 6, 8, 16, 17, 32, 48, channel_count]), "size": size, "groups": groups}
    spacing = {"stride": choose([1, 1, 1, 2, 3]), "dilation": choose([1, 1, 1, 2])}
    padding = choose([{"pad": 1}, {"pad": 1}, {"padding": rng.randrange(4)}])
    sources, group_count = ",".join(map(str, rng.choices(previous_layers, k=choose([1, 2, 3])))), choose([1, 1, 2, 3])
    convolution = format_section(
        "conv", **shape, **spacing, **padding, batch_normalize=choose([0, 1]), activation=activation
    )
    return choose(
        [
            *[convolution] * 3,
            format_section("conv", filters=choose([16, 32, 40]), size=3, pad=1, activation="leaky"),
            format_section("maxpool", size=2, stride=2),
            format_section("maxpool", size=size, stride=choose([1, 1, 2, 3]), padding=choose([None, None, 0, 1, 4])),
            format_section("upsample", stride=choose([1, 2, 2, 3])),
            *[format_section("route", layers=sources, groups=group_count, group_id=rng.randrange(group_count))] * 2,
            *[format_section("shortcut", **{"from": choose(previous_layers)}, activation=activation)] * 2,
            format_section("dropout"),
            format_section("avgpool")
            + format_section("conv", filters=channel_count)
            + format_section("scale_channels", **{"from": -3}, activation=activation),
            format_section("conv", filters=1) + format_section("scale_channels", **{"from": -2}, scale_wh=1),
            format_section("conv", filters=channel_count)
            + format_section("sam", **{"from": -2}, activation=activation),
            HEAD + format_section("route", layers=choose([-2, -3])),
            YOLO + format_section("route", layers=-2),
        ]
    )


def generate_random_cfg(rng):
    text = format_section("net", height=rng.randint(1, 36), width=rng.randint(1, 36), channels=rng.choice([1, 3, 3]))
    network = parse_cfg(text + HEAD, "random")
    for _ in range(rng.randint(2, 24)):
        layer_count = len(network.layers) - 2
        extended_text = text + generate_random_section(
            rng, layer_count, network.get_output_shape(layer_count - 1).channels
        )
        try:
            extended_network = parse_cfg(extended_text + HEAD, "random")
        except InputError:
            continue
        if max(extended_network.layers[-3:][0].shape) <= 100:
            text, network = extended_text, extended_network
    return text + HEAD


def generate_layer_weights(network, index, rng):
    shape = network.get_kernel_shape(index)
    kernels = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
    biases, *statistics = rng.uniform(0.5, 1.5, (4, shape[0])).astype(np.float32)
    weights = ConvolutionWeights(kernels, biases - 1)
    return replace(weights, batch_norm=BatchNorm(*statistics)) if network.convolutions[index].batch_norm else weights


@pytest.mark.parametrize("seed", range(40))
def test_random_network_matches_torch(seed):
    assert_matches_torch(generate_random_cfg(random.Random(seed)), np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(24))
def test_inverted_residual_block_matches_torch(seed):
    rng = random.Random(seed)
    channel_count, expanded_count, has_shortcut = rng.randint(1, 40), rng.randint(2, 70), seed % 2
    window = {"size": rng.choice([1, 3, 5]), "pad": 1}
    if not has_shortcut:
        window = {"size": rng.randint(1, 5), "stride": rng.randint(1, 2), "padding": rng.randint(0, 3)}
    sections = [
        format_section("net", height=rng.randint(5, 24), width=rng.randint(5, 44), channels=3),
        format_section("conv", filters=channel_count, activation="leaky"),
        format_section("conv", filters=expanded_count, activation="leaky"),
        format_section("conv", filters=expanded_count, groups=expanded_count, **window, activation="relu"),
        format_section("conv", filters=channel_count if has_shortcut else rng.randint(1, 40), activation="linear"),
        has_shortcut * (format_section("dropout") + format_section("shortcut", **{"from": -5}, activation="linear")),
    ]
    model = assert_matches_torch("".join(sections) + HEAD, np.random.default_rng(seed))
    assert len(CpuProgram(model.network, model.weights, is_quantized=False).steps) == 3


def assert_matches_torch(text, rng):
    network = parse_cfg(text, "random")
    assert parse_cfg(format_cfg(network, "letterbox"), "written") == network
    weights = {index: generate_layer_weights(network, index, rng) for index in network.convolutions}
    model = Model(network, weights, ("thing",))
    images = rng.integers(0, 256, (3, *network.input), np.uint8).transpose(0, 2, 3, 1)
    expected = Detector(model, backend="torch", precision="fp32").heads(images)
    for precision, tolerance in (("fp32", 1e-3), ("auto", 0.15)):
        heads = Detector(model, backend="cpu", precision=precision).heads(images)
        torch.testing.assert_close(heads, expected, atol=tolerance, rtol=0, msg=lambda message: f"{message}\n{text}")
    return model


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolo-fastest-1.1"])
def test_default_precision_is_within_documented_tolerance(data, name):
    frame = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017").take(100)
    path = data / f"models/{name}.weights"
    detector, reference = (Detector.load(path, backend="cpu", precision=precision) for precision in ("auto", "fp32"))
    images = reference.prepare(frame).batch(16)[0]["image"]
    torch.testing.assert_close(detector.heads(images), reference.heads(images), atol=0.15, rtol=0)
    assert detector.evaluate(frame).ap == pytest.approx(reference.evaluate(frame).ap, abs=0.001)
