import json
import struct
from dataclasses import replace

import gguf
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from feedframe.detector import Detector
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.formats.cfg_writer import format_cfg
from feedframe.detector.models.loader import Model, load_model
from feedframe.detector.models.writer import save_model
from feedframe.ops.errors import InputError
from tests.support.darknet_files import SMALL_CFG, create_small_weights, write_small_model, write_weights
from tests.support.reference_networks import (
    CFGS,
    assert_rows_match,
    compute_opencv_outputs,
    convert_to_input,
    create_random_weights,
)

UNUSUAL_CFG = (
    "[net] width=40 height=24 [dropout] [conv] filters=8 size=3 padding=2 dilation=2 activation=swish "
    "[max] size=3 stride=1 padding=1 [conv] filters=8 size=1 groups=4 [shortcut] from=-2 activation=mish "
    "[route] layers=-1,2 groups=2 group_id=1 [upsample] [max] size=2 stride=1 "
    "[conv] filters=14 size=2 stride=2 "
    "[yolo] classes=2 anchors=1.25,3,10.1,7 scale_x_y=1.05 new_coords=1 nms_kind=diounms beta_nms=0.7"
).replace(" ", "\n")


@pytest.fixture
def weights_path(tmp_path):
    return write_small_model(tmp_path)


@pytest.fixture
def gguf_path(weights_path):
    return save_model(load_model(weights_path), weights_path.with_name("saved.gguf"))[0]


@pytest.mark.parametrize("name", [*CFGS, None])
def test_cfg_round_trips(data, name):
    network = parse_cfg((data / f"models/{name}.cfg").read_text() if name else UNUSUAL_CFG, "original")
    assert parse_cfg(format_cfg(network, "letterbox"), "written") == network


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolo-fastest-1.1"])
def test_darknet_gguf_round_trip_preserves_weights(data, tmp_path, name):
    original = data / f"models/{name}.weights"
    model = load_model(original)
    save_model(model, tmp_path / "a.gguf")
    save_model(load_model(tmp_path / "a.gguf"), tmp_path / "b.weights")
    assert (tmp_path / "b.weights").read_bytes()[20:] == original.read_bytes()[20:]
    reloaded = load_model(tmp_path / "b.weights")
    assert (reloaded.network, reloaded.names) == (model.network, model.names)


@pytest.mark.parametrize("suffix", [".gguf", ".weights"])
def test_load_options_are_saved(weights_path, suffix):
    model = load_model(weights_path, names=["개 dog", "<b>"], size=(64, 96), mask=(2, 0), fit="stretch")
    reloaded = load_model(save_model(model, weights_path.with_name(f"other{suffix}"))[0])
    assert (reloaded.network, reloaded.names, reloaded.resize_mode) == (model.network, ("개 dog", "<b>"), "stretch")


def test_saved_mask_is_preserved_and_ggml_mask_is_corrected(data, tmp_path):
    assert load_model(data / "models/yolov3-tiny.gguf").network.heads[1].mask == (1, 2, 3)
    save_model(load_model(data / "models/yolov3-tiny.gguf", mask=(0, 1, 2)), tmp_path / "a.gguf")
    assert load_model(tmp_path / "a.gguf").network.heads[1].mask == (0, 1, 2)


def test_float16_tensors_match_ggml_converter(data, tmp_path):
    save_model(load_model(data / "models/yolov3-tiny.weights"), tmp_path / "a.gguf", float16=True)
    actual_tensors, expected_tensors = (
        gguf.GGUFReader(path).tensors for path in (tmp_path / "a.gguf", data / "models/yolov3-tiny.gguf")
    )
    for tensor, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert tensor.name == expected.name
        np.testing.assert_array_equal(tensor.data, expected.data, strict=True)


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolo-fastest-1.1"])
def test_opencv_output_matches_on_saved_darknet_model(data, tmp_path, name):
    detector = Detector.load(data / f"models/{name}.weights", size=(96, 128), backend="torch")
    with torch.no_grad():  # OpenCV uses a smaller epsilon, so rescale to variances at which epsilon is negligible.
        for norm in detector.module.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                gain = (1 / (norm.running_var + norm.eps)).sqrt()
                norm.weight.mul_(gain * (1e3 + norm.eps) ** 0.5)
                norm.running_var.fill_(1e3)
    weights, cfg, _ = detector.save(tmp_path / "out.weights")
    pixels = np.array(Image.open(data / "darknet-photos/dog.jpg").resize((128, 96)))[None]
    _, rows = compute_opencv_outputs(cfg.read_text(), weights, detector.network, pixels)
    assert_rows_match(detector.decode(detector.heads(pixels))[0], rows, detector.size)


@pytest.mark.parametrize("cfg", [SMALL_CFG, UNUSUAL_CFG], ids=["ordinary", "new_coords"])
def test_onnx_runtime_matches_decode_at_any_batch_size(tmp_path, cfg):
    network = parse_cfg(cfg, "small")
    detector = Detector(Model(network, create_random_weights(network), ("a", "b")), backend="torch")
    (path,) = detector.save(tmp_path / "small.onnx")
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["feedframe.class_names"]) == ["a", "b"]
    assert b"module.py" not in path.read_bytes()
    for batch_size in (1, 3):
        pixels = np.random.default_rng(batch_size).integers(0, 256, (batch_size, *detector.size, 3), np.uint8)
        (rows,) = session.run(["output"], {"input": convert_to_input(pixels).numpy()})
        np.testing.assert_allclose(rows, detector.decode(detector.heads(pixels)), atol=1e-3, rtol=1e-4)


def test_save_does_not_overwrite_inputs_or_unrecognized_cfg(weights_path, gguf_path):
    original_contents = {path: path.read_bytes() for path in weights_path.parent.iterdir()}
    for source, target, cause in [
        (weights_path, weights_path, "an input"),
        (gguf_path, gguf_path, "an input"),
        (gguf_path, weights_path, "cfg"),
    ]:
        with pytest.raises(InputError, match=cause):
            save_model(load_model(source), target)
    assert {path: path.read_bytes() for path in weights_path.parent.iterdir()} == original_contents
    output_path = weights_path.with_name("again.weights")
    assert save_model(load_model(gguf_path), output_path) == save_model(load_model(gguf_path), output_path)


def test_unsupported_save_is_rejected_without_writing_files(weights_path):
    model = load_model(write_weights(weights_path, create_small_weights() * 1e6))
    for tested_model, name, float16, cause in [
        (model, "a.gguf", True, "too large for float16"),
        (model, "a.weights", True, "only GGUF"),
        (model, "a.pt", False, "must end in"),
        (replace(model, names=("a\nb", "c")), "a.weights", False, "one name per line"),
    ]:
        with pytest.raises(InputError, match=cause):
            save_model(tested_model, weights_path.with_name(name), float16=float16)
    assert sorted(path.name for path in weights_path.parent.iterdir()) == ["small.cfg", "small.weights"]


def test_truncated_gguf_is_rejected(gguf_path):
    content = gguf_path.read_bytes()
    for length in range(4, len(content) - 32, 37):  # The last bytes are padding.
        gguf_path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"saved\.gguf: .*(truncated|declares)"):
            load_model(gguf_path)


@pytest.mark.parametrize(
    ("marker", "offset", "value", "cause"),
    [
        (b"GGUF", 4, struct.pack("<Q", 2**60), "declares .* tensors in only"),
        (b"GGUF", 12, struct.pack("<Q", 300), "300 keys, and the limit is 256"),
        (b"class_names", 8, struct.pack("<Q", 2**40), "list items in only"),
        (b"class_names", 4, struct.pack("<I", 9), "nests lists"),
        (b"feedframe.cfg", 4, struct.pack("<Q", 2**63), "truncated"),
        (b"feedframe.cfg", 12, b"\xff", "not UTF-8"),
        (b"format_version", 4, struct.pack("<I", 2), "version is 2.*upgrade"),
        (b"format_version", 0, struct.pack("<I", 6), "must have the type UINT32"),
        (b"l0_biases", 4, struct.pack("<Q", 2**40), "truncated"),
        (b"l0_biases", 20, struct.pack("<Q", 4), r"needs l0_biases as \(1, 8, 1, 1\)"),
        (b"l0_biases", 36, struct.pack("<I", 26), "must be F32 or F16, not I32"),
        (b"l0_biases", 40, struct.pack("<Q", 2**64 - 8), "not a valid"),
        (b"l0_bias", 0, b"XX", "is missing the tensor l0_biases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_gguf_is_rejected_with_cause(gguf_path, marker, offset, value, cause):
    content = bytearray(gguf_path.read_bytes())
    start = content.index(marker) + len(marker) + offset
    content[start : start + len(value)] = value
    gguf_path.write_bytes(content)
    with pytest.raises(InputError, match=f"saved.gguf: .*{cause}"):
        load_model(gguf_path)


def test_class_count_is_inferred_from_ggml_tensors(tmp_path):
    backbone = write_weights(tmp_path / "first.conv.1", np.ones(16 * 31))
    save_model(load_model(backbone, names=["a", "b"], partial=True), tmp_path / "complete.gguf")
    ggml_content = (tmp_path / "complete.gguf").read_bytes().replace(b"feedframe.", b"something.")
    (tmp_path / "no_metadata.gguf").write_bytes(ggml_content)
    assert load_model(tmp_path / "no_metadata.gguf").names == ("0", "1")


def test_backbone_loads_only_with_partial(data, tmp_path, caplog):
    pretrained_path = data / "models/yolov3-tiny.weights"
    shapes = [
        (3, 16, 3),
        *((2**exponent, 2 ** (exponent + 1), 3) for exponent in range(4, 10)),
        (1024, 256, 1),
        (256, 512, 3),
    ]
    float_count = sum(filter_count * (4 + channels * size**2) for channels, filter_count, size in shapes)
    backbone = tmp_path / "yolov3-tiny.conv.15"
    backbone.write_bytes(pretrained_path.read_bytes()[: 20 + 4 * float_count])
    with pytest.raises(InputError, match=r"backbone that ends with layer 14.*partial=True"):
        load_model(backbone)
    detector = Detector.load(backbone, names=["a", "b"], size=64, partial=True, backend="torch")
    assert detector.fresh_layers == (15, 18, 21, 22)
    assert "15, 18, 21, 22" in caplog.text
    np.testing.assert_array_equal(
        detector.module.copy_weights()[14].kernels, load_model(pretrained_path).weights[14].kernels
    )
    assert len(detector.detect(data / "darknet-photos/dog.jpg", 0.1)) == 0
    backbone.write_bytes(pretrained_path.read_bytes()[: 24 + 4 * float_count])
    with pytest.raises(InputError, match="truncated"):
        load_model(backbone, partial=True)
