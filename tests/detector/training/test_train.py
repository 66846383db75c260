import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, train
from feedframe.detector.training import run_directory
from feedframe.detector.training.config import TrainingConfig
from feedframe.detector.training.data_pipeline import build_training_frame, open_splits
from feedframe.detector.training.history import EpochMetrics, find_best_epoch
from feedframe.detector.training.trainer import Trainer, select_training_dtype
from feedframe.ops.errors import InputError
from tests.support.reference_networks import assert_rows_match
from tests.support.training_fixtures import read_run_outputs, run_small_training


def snapshot_directory(output_directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in output_directory.iterdir()}


def test_fine_tuning_learns_blood_cells_and_opencv_reads_the_result(data, tmp_path):
    dataset, size = data / "datasets/bccd_full", 160
    cells = DataFrame.from_annotations(dataset, "train").take(32)
    validation = DataFrame.from_annotations(dataset, "val").take(16)
    weights = data / "models/yolov3-tiny.weights"
    run = train(cells, weights, validation=validation, out=tmp_path / "run", size=size, epochs=6, batch_size=4)

    assert run.report.ap50 > max(0.35, run.history[0].ap50 + 0.15)
    assert run.detector.network.heads[1].mask == (1, 2, 3)
    exported, cfg, _ = run.detector.save(tmp_path / "cells.weights")
    cfg.write_text(cfg.read_text().replace("[yolo]", "[yolo]\nthresh=0"))
    pixels = run.detector.prepare(validation).batch(1)[0]["image"]
    opencv_network = cv2.dnn.readNetFromDarknet(str(cfg), str(exported))
    opencv_network.setInput((pixels / 255).numpy())
    by_cell = opencv_network.forward(opencv_network.getUnconnectedOutLayersNames())
    opencv_rows = np.concatenate([rows[anchor::3] for rows in by_cell for anchor in range(3)])
    float32_detector = Detector.load(run.path, precision="fp32")
    assert (opencv_rows[:, 5:] > 0.25).any()
    assert_rows_match(float32_detector.decode(float32_detector.heads(pixels))[0], opencv_rows, (size, size))


def test_run_writes_best_model_metrics_and_curves(input_directory, uninterrupted_run):
    output_directory = uninterrupted_run.path.parent
    with (output_directory / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    report = Detector.load(output_directory / "best.gguf").evaluate(
        DataFrame.from_annotations(input_directory / "shapes", "val")
    )

    assert [row["epoch"] for row in rows] == ["1", "2"]
    assert report == uninterrupted_run.report
    assert report.ap == pytest.approx(max(float(row["ap"]) for row in rows), rel=1e-5)
    assert uninterrupted_run.detector.names == ("circle", "square", "triangle")
    assert Image.open(output_directory / "curves.png").size == (1000, 340)
    assert uninterrupted_run.profile.steps == 2 * 15  # 10 images, repeated 3 times, in batches of 2.


def test_best_epoch_is_latest_with_highest_ap():
    history = [EpochMetrics(epoch, 1, 1, 1, ap, 1 - ap) for epoch, ap in enumerate([0.2, 0.5, 0.5, 0.4], 1)]
    assert find_best_epoch(history).epoch == 3


def test_finished_run_is_not_retrained_after_its_directory_moves(input_directory, uninterrupted_run, tmp_path):
    moved_directory = shutil.copytree(input_directory, tmp_path / "moved")
    original_snapshot = snapshot_directory(moved_directory / "uninterrupted")
    repeated_run = run_small_training(moved_directory, moved_directory / "uninterrupted")
    assert (repeated_run.report, repeated_run.history, repeated_run.profile.steps) == (
        uninterrupted_run.report,
        uninterrupted_run.history,
        0,
    )
    assert snapshot_directory(moved_directory / "uninterrupted") == original_snapshot


def test_training_ignores_run_directory_inside_dataset(input_directory, uninterrupted_run, tmp_path):
    dataset = shutil.copytree(input_directory / "shapes", tmp_path / "shapes")
    output_directory = shutil.copytree(uninterrupted_run.path.parent, dataset / "train/images/run")
    assert run_small_training(input_directory, output_directory, dataset).report == uninterrupted_run.report


def test_seed_changes_result_and_global_state_is_preserved(input_directory, uninterrupted_run, tmp_path):
    rng_state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        run_small_training(input_directory, tmp_path, seed=1)
    assert read_run_outputs(tmp_path)["last.gguf"] != read_run_outputs(uninterrupted_run.path.parent)["last.gguf"]
    assert torch.equal(torch.get_rng_state(), rng_state) and torch.get_num_threads() == thread_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 3}, "epochs was 2, is 3"),
        ({"size": 96}, r"size was \[64, 64\], is \[96, 96\]"),
        ({"cfg": None, "size": 64}, "starting_model was"),
        ({"split": "val"}, "training_data was"),
    ],
)
def test_resume_rejects_different_options(input_directory, uninterrupted_run, options, message):
    original_snapshot = snapshot_directory(uninterrupted_run.path.parent)
    with pytest.raises(InputError, match=f"contains another run .*{message}"):
        run_small_training(input_directory, uninterrupted_run.path.parent, **options)
    assert snapshot_directory(uninterrupted_run.path.parent) == original_snapshot


def test_resume_rejects_modified_labels(input_directory, uninterrupted_run, tmp_path):
    dataset = shutil.copytree(input_directory / "shapes", tmp_path / "shapes")
    (dataset / "train/labels/0003.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(InputError, match="training_data was"):
        run_small_training(input_directory, uninterrupted_run.path.parent, dataset)


@pytest.mark.parametrize("name", ["best.gguf", "run.json"])
def test_directory_with_other_files_is_rejected_and_unchanged(input_directory, tmp_path, name):
    (tmp_path / name).write_text("user data")
    original_snapshot = snapshot_directory(tmp_path)
    with pytest.raises(InputError, match="choose a new or empty"):
        run_small_training(input_directory, tmp_path)
    assert snapshot_directory(tmp_path) == original_snapshot


def test_locked_directory_is_rejected(input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: run_small_training(input_directory, tmp_path))
    with pytest.raises(InputError, match="locked by another run"):
        run_small_training(input_directory, tmp_path)


def test_non_finite_loss_stops_run_and_preserves_checkpoint(input_directory, uninterrupted_run, tmp_path, monkeypatch):
    original_step = Trainer.step

    def step_with_infinite_input(self, batch):
        if (tmp_path / "checkpoint.pt").exists():
            batch["image"] = batch["image"] * torch.inf
        return original_step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="not finite at step 16"):
        patch.setattr(Trainer, "step", step_with_infinite_input)
        run_small_training(input_directory, tmp_path)
    assert run_small_training(input_directory, tmp_path).profile.steps == 15
    assert read_run_outputs(tmp_path) == read_run_outputs(uninterrupted_run.path.parent)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_corrupt_unrecognized_and_newer_checkpoints_are_rejected(tmp_path):
    path = tmp_path / "checkpoint.pt"
    run_directory.write_checkpoint(tmp_path, {"values": torch.full((64,), 7, dtype=torch.uint8)})
    content = path.read_bytes()
    for corrupt_content in (b"", content[: len(content) // 2], content.replace(b"\7" * 64, b"\6" * 64)):
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match="is damaged"):
            run_directory.read_checkpoint(tmp_path)
    for state, message in [({"version": 2}, "has version 2"), (TouchOnUnpickle(tmp_path / "ran"), "not a checkpoint")]:
        torch.save(state, path)
        with pytest.raises(InputError, match=message):
            run_directory.read_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_training_supports_ten_images_of_one_class_without_splits(input_directory, tmp_path, caplog):
    caplog.set_level("INFO", "feedframe")
    images = sorted((input_directory / "shapes/train/images").iterdir())
    rows = [f"{path},thing,10,20,200,40" for path in images[:6]] + [f"{path},,,,," for path in images[6:]]
    (tmp_path / "boxes.csv").write_text("\n".join(["path,class,xmin,ymin,xmax,ymax", *rows]))
    run = run_small_training(input_directory, tmp_path / "run", tmp_path / "boxes.csv", size=(32, 64), epochs=1)

    assert "holding out 2 of 10 images" in caplog.text and "new ones cover 100%" in caplog.text
    assert (run.detector.names, run.detector.size, run.report.images) == (("thing",), (32, 64), 2)
    assert all(width > 5 * height for width, height in run.detector.network.heads[0].anchors)


def test_held_out_images_depend_on_seed_and_are_excluded_from_training(input_directory):
    frame = DataFrame.from_annotations(input_directory / "shapes", "train")
    splits = [open_splits(frame, None, None, None, seed) for seed in (0, 0, 1)]
    validation_paths = [set(split.validation.column("path")) for split in splits]
    assert validation_paths[0] == validation_paths[1] != validation_paths[2]
    assert set(splits[0].train.column("path")) == set(frame.column("path")) - validation_paths[0]


@pytest.mark.parametrize(("validation_count", "counts"), [(10, (8, 2)), (3, (7, 3))])
def test_images_listed_in_both_splits_are_assigned_to_one(input_directory, tmp_path, validation_count, counts):
    image_directory = input_directory / "shapes/train/images"
    (tmp_path / "val.txt").write_text("\n".join(map(str, sorted(image_directory.iterdir())[:validation_count])))
    (tmp_path / "data.yaml").write_text(
        json.dumps({"train": str(image_directory), "val": "val.txt", "names": ["a", "b", "c"]})
    )
    splits = open_splits(tmp_path, None, None, None, 0)
    assert (len(splits.train), len(splits.validation)) == counts
    assert not set(splits.train.column("path")) & set(splits.validation.column("path"))


def test_non_square_network_trains_at_inference_object_scale(tmp_path):
    Image.new("RGB", (100, 200)).save(tmp_path / "portrait.png")
    (tmp_path / "boxes.csv").write_text("path,xmin,ymin,xmax,ymax\nportrait.png,40,90,60,110\n")
    rows = build_training_frame(
        DataFrame.from_annotations(tmp_path), (100, 200), "letterbox", TrainingConfig(epochs=10)
    )
    boxes = np.concatenate(rows.epoch(9).column("boxes"))
    widths = boxes[:, 2] - boxes[:, 0]  # The letterbox halves the image, and the scale is 0.7 to 1.3.
    assert 6.99 < widths.min() < 10 < widths.max() < 13.01


def test_mosaic_is_disabled_in_last_fifth_of_epochs(input_directory):
    frame = DataFrame.from_annotations(input_directory / "shapes", "train")
    rows = build_training_frame(frame, (64, 64), "letterbox", TrainingConfig(epochs=10))
    max_object_counts = [max(map(len, rows.epoch(epoch).column("labels"))) for epoch in (7, 8)]
    assert max_object_counts[0] > max(map(len, frame.column("labels"))) >= max_object_counts[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 1}, "batch_size"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"weights": "some.weights"}, "from scratch takes no weights"),
        ({"split": "training-set"}, "split must be one of"),
    ],
)
def test_invalid_option_is_rejected_before_directory_is_created(input_directory, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_small_training(input_directory, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_invalid_training_datasets_are_rejected(input_directory, tmp_path):
    frame = DataFrame.from_annotations(input_directory / "shapes", "train")
    test_only_yaml = tmp_path / "data.yaml"
    test_only_yaml.write_text(
        json.dumps({"test": str(input_directory / "shapes/val/images"), "names": ["a", "b", "c"]})
    )
    for dataset, message in [
        (frame.take(1), "at least 2 images"),
        (frame.read_image("path"), "before read_image"),
        (frame.drop("labels"), "needs classes and path, boxes, labels"),
        (test_only_yaml, "no unique training split among test"),
    ]:
        with pytest.raises(InputError, match=message):
            run_small_training(input_directory, tmp_path / "run", dataset)


@pytest.mark.parametrize(("features", "dtype"), [({"avx512_bf16": True}, torch.bfloat16), ({}, torch.float32)])
def test_bfloat16_requires_native_processor_support(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, **features})
    assert select_training_dtype(torch.device("cpu")) == dtype
