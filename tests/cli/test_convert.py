from pathlib import Path

import numpy as np
from PIL import Image


def test_converted_model_produces_identical_detections(run_cli):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)).save("a.png")
    options = ("--mask", "2,0", "--fit", "stretch", "--size", "64x32")
    assert run_cli("convert", "small.weights", "one.gguf", *options).status == 0
    assert "back.cfg" in run_cli("convert", "one.gguf", "out/back.weights").stderr
    expected = run_cli("detect", "a.png", "-th", 0.1, "-m", "small.weights", *options).stdout
    assert "%" in expected
    for model in ("one.gguf", "out/back.weights"):
        assert run_cli("detect", "a.png", "-th", 0.1, "-m", model).stdout == expected


def test_input_cfg_is_not_overwritten(get_cli_error):
    original = Path("small.cfg").read_text()
    Path("small.weights").rename("other.weights")
    assert "small.cfg: this file is an input" in get_cli_error(
        "convert", "other.weights", "small.weights", "--cfg", "small.cfg"
    )
    assert Path("small.cfg").read_text() == original
