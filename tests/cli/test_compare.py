import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.dataset_files import write_yolo_dataset
from tests.support.onnx_files import write_constant_model


@pytest.fixture
def dataset(tmp_path):
    return write_yolo_dataset(tmp_path / "set", **{"data.yaml": "val: images\nnames: [a, b]"})


def test_compare_scores_model_and_results_like_eval(run_cli, dataset):
    Path("small.names").write_text("a\nb\n")
    expected = json.loads(run_cli("eval", dataset, "-m", "small.weights", "--save-results", "a.json", "--json").stdout)
    assert (expected["model"], expected["settings"]["size"]) == ("small.weights", "32x64")
    status, stdout, _ = run_cli("compare", dataset, "a.json", "small.weights", "--json", "--report", "page.html")
    comparison = json.loads(stdout)
    assert (status, comparison["a"]["model"], comparison["b"]) == (0, "a.json", expected)
    assert (comparison["ap"]["difference"], comparison["ap"]["low"]) == (0, None)
    assert "small.weights (size=32x64" in Path("page.html").read_text()
    assert "\nthing " in run_cli("compare", dataset, "a.json", "a.json", "--rename-class", "b=thing").stdout


def test_family_applies_only_to_the_file_that_does_not_identify_its_own(run_cli, dataset):
    Path("small.names").write_text("a\nb\n")
    outputs = {"output": np.zeros((1, 126, 7), np.float32)}
    write_constant_model("yolox.onnx", outputs)
    write_constant_model("yolov5.onnx", outputs, metadata={"stride": 32, "names": {0: "a", 1: "b"}})
    options = ["--family", "yolox", "--names", "small.names", "--json"]
    comparison = json.loads(run_cli("compare", dataset, "yolov5.onnx", "yolox.onnx", *options).stdout)
    assert [comparison[side]["settings"]["fit"] for side in "ab"] == ["letterbox", "top-left"]


def test_compare_rejects_invalid_options_before_scoring(get_cli_error, dataset):
    assert "do not apply to results files" in get_cli_error("compare", dataset, "a.json", "b.json", "--size", 64)
    assert "resamples must be" in get_cli_error("compare", dataset, "a.json", "b.json", "--resamples", 5)
