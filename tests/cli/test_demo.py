import json
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector.training import demo
from feedframe.detector.training.shapes import paint_dataset
from feedframe.detector.training.trainer import Trainer


def test_shortened_demo_converges_and_suggested_command_succeeds(run_cli, monkeypatch):
    monkeypatch.setattr(demo, "IMAGE_COUNTS", {"train": 160, "val": 8, "test": 20})
    monkeypatch.setattr(demo, "SIZE", 96)
    monkeypatch.setattr(demo, "EPOCHS", 4)
    status, stdout, stderr = run_cli("demo", "--out", "my demo", "--json")

    assert status == 0 and "synthetic" in stderr
    assert json.loads(stdout)["images"] == 20 and json.loads(stdout)["ap50"] > 0.3
    assert Image.open("my demo/contact-sheet.jpg").width > 500
    assert "triangle" in Path("my demo/report.html").read_text()
    suggested_command = next(line for line in stderr.splitlines() if line.strip().startswith("feedframe detect"))
    assert run_cli(*shlex.split(suggested_command)[1:]).status == 0

    second_run = run_cli("demo", "--out", "my demo", "--json")
    assert second_run.stdout == stdout and "Epoch" not in second_run.stderr and "Generating" not in second_run.stderr


def test_demo_rejects_directory_with_unrelated_files(get_cli_error):
    assert "holds other files" in get_cli_error("demo", "--out", ".")


def test_keyboard_interrupt_exits_with_one_line_message(run_cli, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "step", raise_interrupt)
    paint_dataset(Path("shapes"), {"train": 4})
    status, _, stderr = run_cli("train", "shapes", "-m", "small.weights", "--out", "run")
    assert (status, stderr.splitlines()[-1]) == (130, "feedframe: interrupted")


def test_generated_boxes_match_generated_shapes(tmp_path):
    paint_dataset(tmp_path, {"train": 10})
    frame = DataFrame.from_annotations(tmp_path).read_image("path")
    fill_fractions = {"circle": np.pi / 4, "square": 1, "triangle": 0.5}
    for row in frame:
        foreground = row["image"].max(axis=2) > 150
        for box, label in zip(row["boxes"].round().astype(int), row["labels"], strict=True):
            box_region = foreground[box[1] : box[3], box[0] : box[2]]
            assert abs(box_region.mean() - fill_fractions[frame.classes[label]]) < 0.05
            box_region[:] = False
        assert foreground.mean() < 0.002
