"""A detector uses its module's current weights, and keeps them when it is pickled or copied."""

import copy
import pickle
from typing import get_type_hints

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, Report
from feedframe.detector.runners import darknet
from tests.support.darknet_files import write_small_model

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 32, 64, 3), np.uint8)
COPY_FUNCTIONS = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy}


@pytest.fixture(params=["cpu", "torch"])
def detector(request, tmp_path):
    return Detector.load(write_small_model(tmp_path), device="cpu", backend=request.param)


def update_average(module):
    for parameter in module.parameters():
        parameter.data.mul_(0.9).add_(0.01)


def swap_filters(module):
    kernels = module.layers[0].convolution.weight.data
    kernels[[0, 1]] = kernels[[1, 0]]


def scale_variance_through_numpy(module):
    module.layers[0].batch_norm.running_var.numpy()[3] *= 4


def convert_and_update(module):
    update_average(module.to(torch.bfloat16, memory_format=torch.channels_last))


@pytest.mark.parametrize("update", [update_average, swap_filters, scale_variance_through_numpy, convert_and_update])
def test_detections_use_the_weights_that_save_writes(detector, tmp_path, update):
    module, previous = detector.module, detector.detect(IMAGES[0], 0.1).to_list()
    for _ in range(2):
        update(module)
        saved_path = detector.save(tmp_path / "updated.gguf")[0]
        expected = Detector.load(saved_path, device="cpu", backend=detector.backend).detect(IMAGES[0], 0.1)
        assert detector.detect(IMAGES[0], 0.1).to_list() == expected.to_list() != previous
        previous = expected.to_list()


def test_backend_is_rebuilt_only_after_a_change(detector, monkeypatch):
    build_backend, calls = darknet.build_backend, []
    monkeypatch.setattr(darknet, "build_backend", lambda *arguments: calls.append(1) or build_backend(*arguments))
    biases = detector.module.layers[2].convolution.bias.data
    detector.heads(IMAGES)
    assert len(calls) == 0
    biases[0] = torch.nan
    for _ in range(2):
        detector.heads(IMAGES)
    assert len(calls) == 1


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("method", COPY_FUNCTIONS)
def test_copy_has_the_same_weights_and_is_independent(detector, tmp_path, method, is_trained):
    if is_trained:
        update_average(detector.module.train())
    duplicate = COPY_FUNCTIONS[method](detector)
    expected = detector.heads(IMAGES)
    assert (repr(duplicate), duplicate.files) == (repr(detector), detector.files)
    assert duplicate.module.training == is_trained
    torch.testing.assert_close(duplicate.heads(IMAGES), expected, atol=0, rtol=0)
    assert duplicate.save(tmp_path / "a.gguf")[0].read_bytes() == detector.save(tmp_path / "b.gguf")[0].read_bytes()
    duplicate.module.layers[2].convolution.bias.data += 1
    torch.testing.assert_close(duplicate.heads(IMAGES), [expected[0] + 1])
    torch.testing.assert_close(detector.heads(IMAGES), expected, atol=0, rtol=0)


@pytest.mark.parametrize("method", COPY_FUNCTIONS)
def test_predicted_frame_can_be_copied(detector, method):
    frame = detector.predict(DataFrame({"image": list(IMAGES)}), 0.1)
    expected = [row["detections"].to_list() for row in frame]
    assert all(expected)
    assert [row["detections"].to_list() for row in COPY_FUNCTIONS[method](frame)] == expected


def test_predicted_frame_runs_in_a_spawned_worker(tmp_path):
    detector = Detector.load(write_small_model(tmp_path), device="cpu")
    update_average(detector.module)
    dataset = detector.predict(DataFrame({"image": list(IMAGES)}), 0.1).to_dataset()
    expected = [detector.detect(image, 0.1).to_list() for image in IMAGES]
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert [row["detections"].to_list() for row in loader] == expected


def test_type_hints_resolve():
    assert get_type_hints(Detector.evaluate)["return"] is Report
    for name in ("load", "save", "detect", "stream", "predict", "prepare", "heads", "postprocess", "decode"):
        assert "return" in get_type_hints(getattr(Detector, name))
