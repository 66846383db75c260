"""Companion file names, the default resize mode and NMS follow darknet. Released models keep their behavior."""

import json
from pathlib import Path

import numpy as np
import pytest

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.models.loader import load_model
from feedframe.detector.models.writer import save_model
from feedframe.detector.models.yolov3_tiny import build_yolov3_tiny_cfg
from feedframe.detector.training.initial_model import create_random_model
from feedframe.ops.errors import InputError
from tests.support.darknet_files import SMALL_CFG, create_small_weights, write_weights

RELEASED_MODELS = Path(__file__).with_name("released_models")
"""Saved by the first release from SMALL_CFG with each `nms_kind`. expected.json has its detections."""

IMAGE = (np.arange(40 * 120 * 3).reshape(40, 120, 3) * 37 % 251).astype(np.uint8)


def write_files(directory, text_by_name):
    for name, text in text_by_name.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("weights_name", "cfg_name", "names_name"),
    [
        *((f"obj_{suffix}.weights", "obj.cfg", "obj.names") for suffix in ("final", "best", "last", "ema", 1000)),
        ("my_obj[2]_last.weights", "my_obj[2].cfg", "my_obj[2].names"),
        ("obj-1_final.weights", "obj-1.1.cfg", "obj-1.1.names"),
        ("backup/obj_best.weights", "cfg/obj.cfg", "data/obj.names"),
        ("backup/obj_best.weights", "obj.cfg", "obj.names"),
    ],
)
def test_checkpoint_finds_its_cfg_and_names(tmp_path, weights_name, cfg_name, names_name):
    write_files(tmp_path, {weights_name: "", cfg_name: SMALL_CFG, names_name: "cat\ndog\n"})
    model = load_model(write_weights(tmp_path / weights_name, create_small_weights()))
    assert (model.network.heads[0].anchors, model.names) == (((4, 4), (8, 12), (20, 10)), ("cat", "dog"))
    assert model.files == tuple(tmp_path / name for name in (weights_name, cfg_name, names_name))


def test_cfg_with_the_full_stem_takes_precedence(tmp_path):
    write_files(tmp_path, {"obj.cfg": SMALL_CFG, "obj_96.cfg": SMALL_CFG.replace("width=64", "width=96")})
    assert load_model(write_weights(tmp_path / "obj_96.weights", create_small_weights())).network.input.width == 96


def test_ambiguous_cfg_is_rejected(tmp_path):
    write_files(tmp_path, {"obj-1.0.cfg": SMALL_CFG, "obj-1.1.cfg": SMALL_CFG})
    weights_path = write_weights(tmp_path / "obj-1_last.weights", create_small_weights())
    with pytest.raises(InputError, match=r"obj-1\.0\.cfg, .*obj-1\.1\.cfg.* cfg="):
        load_model(weights_path)
    assert load_model(weights_path, tmp_path / "obj-1.1.cfg").network.input.width == 64


@pytest.mark.parametrize(
    ("version", "net_key", "fit", "expected_fit"),
    [
        ((0, 2, 5), "", None, "stretch"),
        ((0, 2, 0), "", None, "letterbox"),
        ((0, 1, 0), "", None, "letterbox"),
        ((0, 2, 5), "letter_box=1", None, "letterbox"),
        ((0, 2, 0), "letter_box=0", None, "stretch"),
        ((0, 2, 5), "letter_box=0", "letterbox", "letterbox"),
    ],
)
def test_fit_comes_from_the_argument_then_the_cfg_then_the_header(tmp_path, version, net_key, fit, expected_fit):
    write_files(tmp_path, {"obj.cfg": SMALL_CFG.replace("[net]", f"[net]\n{net_key}"), "plain.cfg": SMALL_CFG})
    model = load_model(write_weights(tmp_path / "obj.weights", create_small_weights(), version), fit=fit)
    assert model.resize_mode == expected_fit
    for name in ("saved.gguf", "saved.weights"):
        path = save_model(model, tmp_path / name)[0]
        assert load_model(path).resize_mode == load_model(path, tmp_path / "plain.cfg").resize_mode == expected_fit


def compute_darknet_overlap(first, second, beta):
    """Return darknet's Distance-IoU of two xyxy boxes."""
    intersection = np.prod((np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0))
    union = np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - intersection
    center_offset = (first[:2] + first[2:] - second[:2] - second[2:]) / 2
    diagonal = np.maximum(first[2:], second[2:]) - np.minimum(first[:2], second[:2])
    return intersection / union - (center_offset @ center_offset / (diagonal @ diagonal)) ** beta


@pytest.mark.parametrize(("fit", "resized_size"), [("letterbox", (64, 21)), ("stretch", (64, 32))])
@pytest.mark.parametrize(("nms_kind", "beta"), [("greedynms", 0.6), ("diounms", 0.9)])
def test_nms_measures_distance_in_image_fractions(tmp_path, nms_kind, beta, fit, resized_size):
    cfg = SMALL_CFG.replace("filters=14", "filters=12").replace("classes=2", "classes=1")
    write_files(tmp_path, {"obj.cfg": f"{cfg}nms_kind={nms_kind}\nbeta_nms=0.9\n"})
    detector = Detector.load(write_weights(tmp_path / "obj.weights", create_small_weights(1)), fit=fit, device="cpu")
    (batch,) = detector.prepare(DataFrame({"image": [IMAGE]})).batch(1)
    rows = detector.decode(detector.heads(batch["image"]))[0].double().numpy()
    boxes, scores = rows[:, :4] / np.tile(resized_size, 2), rows[:, 4]
    saved_detectors = [
        Detector.load(detector.save(tmp_path / name)[0], device="cpu") for name in ("a.gguf", "b.weights")
    ]
    for iou in (0.02, 0.05, 0.1, 0.2):
        retained = []
        for index in np.argsort(-scores, kind="stable"):
            if all(compute_darknet_overlap(boxes[index], boxes[other], beta) <= iou for other in retained):
                retained.append(index)
        assert len(retained) < len(rows)
        for tested_detector in (detector, *saved_detectors):
            np.testing.assert_allclose(tested_detector.detect(IMAGE, 0, iou=iou).scores, scores[retained], 1e-5)
    assert f"nms_kind={nms_kind}" in (tmp_path / "b.cfg").read_text()


@pytest.mark.parametrize("suffix", [".gguf", ".weights"])
@pytest.mark.parametrize("nms_kind", ["greedynms", "diounms"])
def test_released_files_keep_their_detections(tmp_path, nms_kind, suffix):
    expected = json.loads((RELEASED_MODELS / "expected.json").read_text())[nms_kind]
    path = RELEASED_MODELS / f"{nms_kind}{suffix}"
    resaved_path = save_model(load_model(path), tmp_path / path.name)[0]
    assert resaved_path.read_bytes() == path.read_bytes()
    for model_path in (path, resaved_path):
        detections = Detector.load(model_path, device="cpu", precision="fp32").detect(IMAGE, 0.01, iou=0.05)
        assert detections.labels.tolist() == expected["labels"]
        np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.06)


@pytest.fixture
def checkpoint_path(tmp_path):
    """YOLOv3-tiny weights without their cfg, beside an unrelated model and Python's setup.cfg."""
    save_model(create_random_model(None, None, ["cat"], 0), tmp_path / "other.weights")
    (tmp_path / "setup.cfg").write_text("[metadata]\n")
    return (tmp_path / "other.weights").copy(tmp_path / "obj_training_last.weights")


def test_checkpoint_with_only_a_differently_named_cfg_is_rejected(tmp_path, checkpoint_path):
    cfg_path = tmp_path / "obj_testing.cfg"
    cfg_path.write_text(build_yolov3_tiny_cfg(1).replace("344,319", "200,190"))
    with pytest.raises(InputError, match=r"no obj_training\.cfg.*obj_testing\.cfg.* cfg="):
        load_model(checkpoint_path)
    assert load_model(checkpoint_path, cfg_path).network.heads[0].anchors[-1] == (200, 190)


def test_checkpoint_without_any_cfg_reports_the_default_anchors(checkpoint_path, caplog):
    assert load_model(checkpoint_path).network.heads[0].anchors[-1] == (344, 319)
    assert "default anchors" in caplog.text
