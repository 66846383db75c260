"""Tests which existing files a command may replace, and that replacements are synced to disk."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from feedframe.detector.training.run_directory import write_checkpoint
from feedframe.ops.io.files import write_atomically
from tests.cli.test_detect import MODEL_OPTIONS, write_images
from tests.support.dataset_files import write_yolo_dataset


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp"])
def test_detect_overwrites_only_marked_drawings(run_cli, get_cli_error, name):
    write_images(f"input/{name}", "input/0.jpg", f"images/{name}")
    original = Path("images", name).read_bytes()
    assert f"images/{name} exists" in get_cli_error("detect", "input", *MODEL_OPTIONS, "-o", "images")
    assert {path.name: path.read_bytes() for path in Path("images").iterdir()} == {name: original}

    drawings = []
    for threshold in (0, 1):
        assert run_cli("detect", "input", *MODEL_OPTIONS, "-o", "drawn", "-th", threshold).status == 0
        drawings.append(cv2.imread(f"drawn/{name}"))
    assert drawings[0].shape == drawings[1].shape == (60, 80, 3)
    assert not np.array_equal(*drawings)


@pytest.mark.parametrize("kind", ["image", "text", "dangling link"])
def test_default_drawing_path_is_replaced_only_with_explicit_out(run_cli, get_cli_error, kind):
    write_images("a.jpg")
    target = Path("predictions.jpg")
    if kind == "image":
        Image.new("RGB", (8, 8)).save(target)
    elif kind == "text":
        target.write_text("notes")
    else:
        target.symlink_to("unmounted/photo.jpg")
    assert "--out" in get_cli_error("detect", "a.jpg", *MODEL_OPTIONS)
    assert run_cli("detect", "a.jpg", *MODEL_OPTIONS, "--out", target).status == 0
    assert Image.open(target).size == (80, 60)
    assert run_cli("detect", "a.jpg", *MODEL_OPTIONS).status == 0


@pytest.fixture
def synced_sizes(monkeypatch):
    """Maps the name of each renamed file to its size at the last fsync before the rename, or None."""
    size_by_inode, size_by_name, fsync, replace = {}, {}, os.fsync, Path.replace

    def record_fsync(descriptor):
        status = os.fstat(descriptor)
        size_by_inode[status.st_ino] = status.st_size
        fsync(descriptor)

    def record_replace(source, target):
        size_by_name[Path(target).name] = size_by_inode.pop(source.stat().st_ino, None)
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_replace)
    return size_by_name


def test_buffered_content_is_synced_before_the_rename(tmp_path, synced_sizes):
    with write_atomically(tmp_path / "a.bin", sync=True) as file:
        file.write(b"12345")
    assert synced_sizes == {"a.bin": 5}


def test_onnx_conversion_logs_output_path_last(run_cli):
    command = [sys.executable, "-m", "feedframe.cli", "convert", "small.weights", "small.onnx"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stderr.splitlines()[-1] == "Wrote small.onnx"


@pytest.mark.parametrize("name", ["a.gguf", "a.weights"])
def test_models_are_synced_before_the_rename(run_cli, synced_sizes, name):
    run_cli("convert", "small.weights", f"out/{name}")
    assert name in synced_sizes
    assert synced_sizes == {path.name: path.stat().st_size for path in Path("out").iterdir()}


def test_checkpoint_is_synced_before_the_rename(tmp_path, synced_sizes):
    write_checkpoint(tmp_path, {"history": []})
    assert synced_sizes == {"checkpoint.pt": (tmp_path / "checkpoint.pt").stat().st_size}


def test_modified_names_file_is_not_overwritten(run_cli, get_cli_error):
    command = ("convert", "small.weights", "out/a.weights")
    Path("other.names").write_text("cat\ndog\n")
    assert run_cli(*command).status == run_cli(*command, "--names", "other.names").status == 0
    assert Path("out/a.names").read_text() == "cat\ndog\n"
    Path("out/a.names").write_text("Katze\nHund\n")
    assert "a.names: Feedframe did not write this file" in get_cli_error(*command)
    assert Path("out/a.names").read_text() == "Katze\nHund\n"


def test_inspect_overwrites_only_marked_contact_sheet(run_cli):
    write_yolo_dataset(Path("dataset"))
    sheet_path = Path("contact-sheet.jpg")
    Image.new("RGB", (8, 8)).save(sheet_path)
    original = sheet_path.read_bytes()
    status, _, error_output = run_cli("inspect", "dataset")
    assert (status, sheet_path.read_bytes()) == (0, original)
    assert "--out" in error_output

    sheet_path.unlink()
    for _ in range(2):
        assert "Drew contact-sheet.jpg" in run_cli("inspect", "dataset").stderr
