import numpy as np
import pytest
import torch

from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.models.loader import load_model
from feedframe.detector.network.torch_module import NetworkModule
from tests.support.darknet_files import SMALL_CFG, write_small_model
from tests.support.reference_networks import create_random_weights


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (2, 2), (3, 2), (5, 1), (2, 3)])
def test_max_pool_ignores_padding_for_negative_values(size, stride):
    network = parse_cfg(SMALL_CFG.replace("size=4\nstride=4", f"size={size}\nstride={stride}"), "pool", (26, 28))
    features = -1 - torch.rand(1, 8, 13, 14, generator=torch.Generator().manual_seed(0))
    pooled = NetworkModule(network, create_random_weights(network)).layers[1](features)
    assert pooled.shape[1:] == network.layers[1].shape == (8, 12 // stride + 1, 13 // stride + 1)
    for row, column in np.ndindex(pooled.shape[2:]):
        top, left = (index * stride - (size - 1) // 2 for index in (row, column))
        window = features[..., max(top, 0) : top + size, max(left, 0) : left + size]
        assert torch.equal(pooled[..., row, column], window.amax((2, 3)))


def test_module_construction_preserves_global_rng_state(tmp_path):
    model, rng_state = load_model(write_small_model(tmp_path)), torch.get_rng_state()
    NetworkModule(model.network, model.weights)
    assert torch.equal(torch.get_rng_state(), rng_state)
