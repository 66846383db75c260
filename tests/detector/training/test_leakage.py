"""No validation image is trained on, under any name."""

import json
import shutil
from pathlib import Path

import pytest

from feedframe.dataframe import DataFrame
from feedframe.detector.evaluation.leakage import find_duplicates
from feedframe.detector.training import data_pipeline
from feedframe.detector.training.data_pipeline import open_splits
from feedframe.detector.training.trainer import Trainer
from tests.support.training_fixtures import run_small_training

DUPLICATORS = {"copy": shutil.copyfile, "symlink": lambda source, target: target.symlink_to(source)}


@pytest.fixture
def dataset(input_directory, tmp_path):
    """10 training and 5 validation images."""
    return shutil.copytree(input_directory / "shapes", tmp_path / "shapes")


def duplicate_images(dataset, image_count, split="val", duplicate_file=shutil.copyfile):
    for index in range(image_count):
        for kind, suffix in (("images", "jpg"), ("labels", "txt")):
            source = dataset / f"train/{kind}/{index:04}.{suffix}"
            duplicate_file(source, dataset / f"{split}/{kind}/duplicate{index}.{suffix}")


def read_contents(frame):
    return {Path(path).read_bytes() for path in frame.column("path")}


def test_files_are_compared_by_content_and_missing_ones_by_path(tmp_path):
    for name, content in {"a": "one", "copy": "one", "same size": "two", "copy of same size": "two"}.items():
        (tmp_path / name).write_text(content)
    paths = [str(tmp_path / name) for name in ("copy", "missing", "same size", "copy of same size", "absent")]
    assert find_duplicates(paths, [str(tmp_path / "a"), str(tmp_path / "missing")]) == set(paths[:2])


@pytest.mark.parametrize("method", DUPLICATORS)
@pytest.mark.parametrize("as_frame", [False, True])
def test_duplicates_of_validation_images_are_not_trained_on(dataset, method, as_frame):
    duplicate_images(dataset, 3, duplicate_file=DUPLICATORS[method])
    validation = DataFrame.from_annotations(dataset, "val") if as_frame else None
    splits = open_splits(dataset, validation, None, None, 0)
    assert (len(splits.train), len(splits.validation)) == (7, 8)
    assert not read_contents(splits.train) & read_contents(splits.validation)


def test_validation_split_that_copies_every_training_image_is_replaced(dataset):
    duplicate_images(dataset, 10)
    splits = open_splits(dataset, None, None, None, 0)
    assert (len(splits.train), len(splits.validation)) == (8, 2)


def test_copies_of_held_out_images_are_not_trained_on(dataset):
    duplicate_images(dataset, 10, split="train")
    splits = open_splits(DataFrame.from_annotations(dataset, "train"), None, None, None, 0)
    assert len(read_contents(splits.train)) == 10 - len(read_contents(splits.validation))


def test_run_that_compared_images_by_path_resumes_with_original_splits(
    input_directory, dataset, tmp_path, monkeypatch, caplog
):
    duplicate_images(dataset, 3)
    original_step = Trainer.step

    def interrupt_second_epoch(self, batch):
        if (tmp_path / "run/checkpoint.pt").exists():
            raise KeyboardInterrupt
        return original_step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(data_pipeline, "find_duplicates", set.intersection)
        patch.setattr(Trainer, "step", interrupt_second_epoch)
        run_small_training(input_directory, tmp_path / "run", dataset)
    description = json.loads((tmp_path / "run/run.json").read_text())
    assert len(open_splits(dataset, None, None, None, 0, description).train) == 10
    assert run_small_training(input_directory, tmp_path / "run", dataset).profile.steps == 15
    assert "3 training images are also validation images" in caplog.text


def test_training_uses_the_classes_of_the_labels(dataset):
    frame = DataFrame.from_annotations(dataset, "train")
    encoded = frame.map(lambda path: Path(path).stem, "path", into="name").encode("name")
    assert list(open_splits(encoded, None, None, None, 0).classes) == frame.classes
