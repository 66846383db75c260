"""Each option that an error recommends is accepted by the command that failed."""

import json

import pytest

from tests.support.dataset_files import write_files

CSV_TEXT = "file;width;height;bbox\na.jpg;200;100;[20, 10, 60, 40]\nb.jpg;200;100;[20, 10, 60, 40]\n"
OPTIONS = ("--box-format", "xywh", "--size-mismatch", "rescale", "--exif", "apply", "--delimiter", ";")


@pytest.fixture
def dataset(tmp_path):
    """A CSV dataset whose images are half their declared size."""
    return write_files(tmp_path / "set", {"boxes.csv": CSV_TEXT, "a.jpg": None, "b.jpg": None})


def test_inspect_accepts_dataset_options(run_cli, get_cli_error, dataset):
    assert "--box-format" in get_cli_error("inspect", dataset)
    summary = json.loads(run_cli("inspect", dataset, "--json", *OPTIONS[:2]).stdout)
    assert [problem["kind"] for problem in summary["problems"]] == ["wrong-size"] * 2
    summary = json.loads(run_cli("inspect", dataset, "--json", *OPTIONS).stdout)
    assert (summary["problems"], summary["box_sizes"]["width"]["max"]) == ([], 30)


def test_eval_accepts_dataset_options(run_cli, get_cli_error, dataset, tmp_path):
    results = [{"image_id": name, "category_id": 1, "bbox": [10, 5, 30, 20], "score": 1} for name in "ab"]
    (tmp_path / "results.json").write_text(json.dumps(results))
    command = "eval", dataset, "--results", "results.json", "--json"
    assert "--size-mismatch rescale" in get_cli_error(*command, *OPTIONS[:2])
    assert json.loads(run_cli(*command, *OPTIONS).stdout)["ap"] == pytest.approx(1)


def test_train_accepts_dataset_options(run_cli, dataset, tmp_path):
    command = "train", dataset, "--model", "small.weights", "--out", "run", "--epochs", 1, "--batch-size", 2
    status, _, stderr = run_cli(*command, *OPTIONS[:2])
    assert status == 1 and "--size-mismatch rescale" in stderr and not (tmp_path / "run").exists()
    assert run_cli(*command, *OPTIONS).status == 0
