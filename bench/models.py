"""The networks to benchmark, with seeded random weights where no trained weights exist."""

import math
from pathlib import Path

import torch

from bench.config import BenchmarkConfig
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.models.loader import Model, load_model
from feedframe.detector.network.graph import Network
from feedframe.detector.network.initialization import initialize_weights
from feedframe.detector.network.torch_module import NetworkModule


def load_or_create_model(config: BenchmarkConfig, cfg: Path) -> Model:
    weights = cfg.with_suffix(".weights")
    return load_model(weights, cfg) if weights.exists() else create_seeded_model(config, cfg.read_text())


def create_seeded_model(config: BenchmarkConfig, cfg: str) -> Model:
    """Calibrate batch norm on a real image, since deep layers would otherwise overflow or become denormal.

    The bias of 1 keeps most units active. Without it a deep random network amplifies rounding errors far more than
    a trained network does.
    """
    network = parse_cfg(cfg, "the benchmark's cfg", None)
    module = NetworkModule(network, {index: initialize_weights(network, index) for index in network.convolutions})
    for submodule in module.modules():
        if isinstance(submodule, torch.nn.BatchNorm2d):
            submodule.momentum = 1
            torch.nn.init.ones_(submodule.bias)
    with torch.no_grad():
        module.train()(torch.from_numpy(config.load_letterboxed_images(1, network.input[1:])).permute(0, 3, 1, 2) / 255)
    return Model(network, module.copy_weights(), tuple(map(str, range(network.heads[0].classes))))


def count_multiply_adds(network: Network) -> int:
    """The multiply-adds of direct convolution for one image."""
    layers = network.convolutions.items()
    return sum(math.prod((*network.get_kernel_shape(index), *layer.shape[1:])) for index, layer in layers)
