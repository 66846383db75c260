import numpy as np
import pytest
import torch

from feedframe.detector import yolo_loss
from feedframe.detector.class_replacement import replace_classes
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.formats.cfg_writer import format_cfg
from feedframe.detector.models.loader import load_model
from feedframe.detector.network.torch_module import NetworkModule
from feedframe.detector.training.anchors import fit_anchors
from feedframe.detector.training.initial_model import (
    compute_model_digest,
    create_random_model,
    restore_run_settings,
)
from feedframe.ops.errors import InputError
from tests.detector.test_darknet_conventions import RELEASED_MODELS
from tests.support.darknet_files import SMALL_CFG, create_small_weights, write_weights
from tests.support.training_fixtures import CFG


@pytest.fixture(scope="module")
def pretrained_model(data):
    return load_model(data / "models/yolov3-tiny.weights", size=64)


def test_new_heads_keep_boxes_objectness_and_classes_of_the_same_name(pretrained_model):
    model = replace_classes(pretrained_model, ["Dog", "platelet", "motorcycle"], seed=0)
    images = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    old_heads, new_heads = (
        NetworkModule(variant.network, variant.weights).eval()(images) for variant in (pretrained_model, model)
    )

    assert model.network.heads[1].mask == (1, 2, 3)
    for old_head, new_head in zip(old_heads, new_heads, strict=True):
        old_head, new_head = old_head.unflatten(1, (3, 85)), new_head.unflatten(1, (3, 8))
        expected = old_head[:, :, [0, 1, 2, 3, 4, 5 + 16, 5 + 3]]
        torch.testing.assert_close(new_head[:, :, [0, 1, 2, 3, 4, 5, 7]], expected, atol=1e-4, rtol=1e-4)
        assert new_head[:, :, 6].sigmoid().mean().item() == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize("name", ["yolov3-tiny_3l", "yolo-fastest-1.1", "yolov4-tiny", "yolov7-tiny"])
def test_random_model_round_trips_cfg_and_has_gradients_in_every_layer(data, name):
    model = create_random_model(data / f"models/{name}.cfg", 64, ["only"], seed=0)
    module = NetworkModule(model.network, model.weights)
    heads = module(torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    yolo_loss(model.network, heads, torch.tensor([[[8, 8, 40, 50]]] * 2), torch.zeros(2, 1)).total.backward()

    assert parse_cfg(format_cfg(model.network, model.resize_mode), name) == model.network
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    assert all(parameter.grad.any() for parameter in module.parameters() if parameter.ndim == 4)


def test_class_count_change_rejects_shared_head_convolution(tmp_path):
    (tmp_path / "shared.cfg").write_text(CFG + "[route]\nlayers=-2\n" + CFG[CFG.rindex("[convolutional]") :])
    with pytest.raises(InputError, match="layer 5 cannot be given 2 classes"):
        create_random_model(tmp_path / "shared.cfg", None, ["a", "b"], seed=0)


def test_anchors_with_sufficient_coverage_are_unchanged(pretrained_model):
    sizes = np.array([[25.0, 25], [70, 90], [150, 150]])
    assert fit_anchors(pretrained_model.network, sizes) == pretrained_model.network


def test_anchors_are_refitted_to_uncovered_boxes(pretrained_model, caplog):
    caplog.set_level("INFO", "feedframe")
    cluster_sizes = np.array([[4.0, 40], [100, 8], [300, 20]])
    sizes = cluster_sizes.repeat(50, axis=0) * np.random.default_rng(0).uniform(0.9, 1.1, (150, 2))
    coarse, fine = fit_anchors(pretrained_model.network, sizes).heads
    used_anchors = np.array(fine.anchors[1:])

    assert (coarse.mask, fine.mask, coarse.anchors) == ((3, 4, 5), (1, 2, 3), fine.anchors)
    assert (np.diff(used_anchors.prod(axis=1)) >= 0).all()
    assert all((abs(used_anchors / size - 1) < 0.3).all(axis=1).any() for size in cluster_sizes)
    assert "The anchors cover 0% of the boxes; new ones cover 100%" in caplog.text


def test_anchors_can_be_fitted_to_a_single_box(pretrained_model):
    anchors = fit_anchors(pretrained_model.network, np.array([[4.0, 300]])).heads[0].anchors
    assert (4, 300) in anchors


@pytest.mark.parametrize("nms_kind", ["greedynms", "diounms"])
def test_resumed_run_keeps_original_resize_mode_and_nms(tmp_path, nms_kind):
    (tmp_path / "obj.cfg").write_text(f"{SMALL_CFG}nms_kind={nms_kind}\n")
    model = load_model(write_weights(tmp_path / "obj.weights", create_small_weights(), (0, 2, 5)))
    released_model = load_model(RELEASED_MODELS / f"{nms_kind}.gguf")
    assert restore_run_settings(model, None) is model
    for expected in (model, released_model):
        actual = restore_run_settings(model, {"starting_model": compute_model_digest(expected)[:16]})
        assert (actual.network, actual.resize_mode) == (expected.network, expected.resize_mode)
    assert (model.resize_mode, released_model.resize_mode) == ("stretch", "letterbox")
