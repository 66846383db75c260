import json

import numpy as np
import pytest
from PIL import Image

from feedframe.detector import Detector
from tests.support.onnx_files import create_rows, write_constant_model


@pytest.fixture(autouse=True)
def write_inputs(tmp_path):
    write_constant_model(tmp_path / "model.onnx", {"output": create_rows([48, 32, 20, 10, 0.9, 1])})
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 192, 3), np.uint8)).save(tmp_path / "a.png")


@pytest.mark.parametrize("images", [["a.png"], ["a.png", "b.png"]])
@pytest.mark.parametrize(("model", "family"), [("model.onnx", "yolov5"), ("small.weights", None)])
def test_detect_passes_family_and_tile_options(run_cli, images, model, family):
    Image.open("a.png").save("b.png")
    options = ["-m", model, *(["--family", family] if family else []), "-th", 0.2, "--json", "--no-draw"]
    output = run_cli("detect", *images, *options, "--tile", "64x96", "--tile-overlap", 0.5).stdout
    detector = Detector.load(model, family=family)
    expected = detector.detect("a.png", 0.2, tile=(64, 96), tile_overlap=0.5).to_list()
    assert [json.loads(line)["detections"] for line in output.splitlines()] == [expected] * len(images)
    assert len(expected) > len(detector.detect("a.png", 0.2))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect a.png -m model.onnx", "(--family)"),
        ("detect a.png --family yolox", "no model was passed"),
        ("detect a.png -m small.weights --family yolox", "omit it for small.weights"),
        ("detect a.png -m missing.onnx", "missing.onnx: No such file"),
        ("detect --layers -m model.onnx --family yolov5", "needs a darknet or GGUF model"),
        ("convert model.onnx model.gguf", "cannot be trained or converted"),
        ("eval dataset --results results.json --tile 64", "--results cannot be combined"),
    ],
)
def test_errors_are_one_line(get_cli_error, command, message):
    assert message in get_cli_error(*command.split())
