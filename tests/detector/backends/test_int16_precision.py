"""On the CPU, precision="auto" keeps the heads within 0.15 of float32 and keeps int16 where it can."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from feedframe.detector.backends.channel_balance import find_imbalanced_layers
from feedframe.detector.backends.cpu_backend import CpuBackend
from feedframe.detector.backends.precision_probe import shrink_network
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.models.loader import load_model
from feedframe.detector.network.graph import fold_batch_norms
from feedframe.ops.compiler.simd import HAS_INT16_MULTIPLY_ADD
from tests.support.darknet_files import SMALL_CFG

pytestmark = pytest.mark.skipif(not HAS_INT16_MULTIPLY_ADD, reason="this CPU always uses float32")


@pytest.fixture(scope="module")
def model(data):
    return load_model(data / "models/yolov3-tiny.weights", size=160)


@pytest.fixture(scope="module")
def images(data):
    return np.array(Image.open(data / "darknet-photos/dog.jpg").resize((160, 160)))[None]


def measure_error(network, weights, images):
    actual, expected = (CpuBackend(network, weights, 1, name).compute_heads(images) for name in ("auto", "fp32"))
    return max(np.abs(first - second).max() for first, second in zip(actual, expected, strict=True))


def rescale_channel(weights, index, consumer_channels, factor):
    """Return equivalent weights in which channel 0 of layer `index` is multiplied by `factor`."""
    layer, factors = weights[index], np.ones_like(weights[index].biases)
    factors[0] = factor
    if layer.batch_norm:
        layer = replace(layer, batch_norm=layer.batch_norm._replace(scales=layer.batch_norm.scales * factors))
    else:
        layer = replace(layer, kernels=layer.kernels * factors[:, None, None, None])
    rescaled = {**weights, index: replace(layer, biases=layer.biases * factors)}
    for consumer, channel in consumer_channels.items():
        rescaled[consumer] = replace(weights[consumer], kernels=weights[consumer].kernels.copy())
        rescaled[consumer].kernels[:, channel] /= factor
    return rescaled


@pytest.mark.parametrize(
    ("index", "consumer_channels", "factor", "is_folded"),
    [
        (4, {6: 0}, 1e4, False),
        (4, {6: 0}, 1e-4, False),
        (8, {10: 0, 21: 128}, 1e3, True),  # Layer 21 reads it through a route.
        (12, {13: 0}, 400, False),  # The probe images hardly activate this channel.
    ],
)
def test_only_consumers_of_a_rescaled_channel_use_float32(model, images, index, consumer_channels, factor, is_folded):
    weights = fold_batch_norms(model.weights) if is_folded else model.weights
    weights = rescale_channel(weights, index, consumer_channels, factor)
    assert find_imbalanced_layers(model.network, weights) == set(consumer_channels)
    assert 1e-3 < measure_error(model.network, weights, images) < 0.05


def test_network_that_amplifies_rounding_falls_back_to_float32(model, images, caplog):
    caplog.set_level("INFO", "feedframe")
    weights = {**model.weights, 15: replace(model.weights[15], kernels=model.weights[15].kernels * 50)}
    assert measure_error(model.network, weights, images) == 0
    assert caplog.text.count("so it runs in float32") == 1


def test_official_weights_use_int16_in_every_layer(model, images):
    assert find_imbalanced_layers(model.network, model.weights) == set()
    assert 1e-3 < measure_error(model.network, model.weights, images) < 0.05


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolo-fastest-1.1", "yolov4"])
def test_shrunk_network_equals_the_cfg_at_a_smaller_size(data, name):
    text = (data / f"models/{name}.cfg").read_text()
    assert shrink_network(parse_cfg(text, name, (96, 416))) == parse_cfg(text, name, (96, 128))


def test_network_with_unpadded_convolution_is_not_shrunk():
    network = parse_cfg(SMALL_CFG.replace("pad=1", "pad=0"), "unpadded")
    assert shrink_network(network) == network
