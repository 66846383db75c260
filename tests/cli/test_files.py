"""Command behavior when a file cannot be read or written."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest

from tests.support.dataset_files import BOX, build_coco_dataset, format_voc_annotation, write_files, write_yolo_dataset

OUTPUT_BY_COMMAND = {
    "detect a.jpg -m small.weights -o out/a.jpg": "out/a.jpg",
    "detect a.jpg -m small.weights -o out/a.png": "out/a.png",
    "detect a.jpg -m small.weights --save-coco out/a.json": "out/a.json",
    "eval set.json -m small.weights --save-results out/a.json": "out/a.json",
    "eval set.json -m small.weights --report out/a.html": "out/a.html",
    "inspect set.json --images images -o out/a.jpg": "out/a.jpg",
    "convert small.weights out/a.gguf": "out/a.gguf",
    "convert small.weights out/a.weights": "out/a.weights",
}
PRINTING_COMMANDS = ["detect a.jpg -m small.weights", "eval set.json -m small.weights", "inspect set.json --no-draw"]


@pytest.fixture(autouse=True)
def input_files(tmp_path):
    write_files(
        tmp_path, {"a.jpg": None, "images/a.jpg": None, "set.json": build_coco_dataset({3: "1"}, {"category_id": 3})}
    )


def read_outputs():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@contextmanager
def limit_file_size(size):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize(("command", "output"), OUTPUT_BY_COMMAND.items())
def test_write_failure_reports_path_and_preserves_existing_files(run_cli, command, output):
    assert run_cli(*command.split()).status == 0
    original_outputs, size = read_outputs(), Path(output).stat().st_size
    for max_size in (size // 2, size - 1):  # A failure on the last byte is the hardest to detect.
        with limit_file_size(max_size):
            status, _, stderr = run_cli(*command.split())
        assert (status, stderr.splitlines()[-1]) == (1, f"feedframe: error: {output}: File too large")
        assert read_outputs() == original_outputs


def test_weights_and_cfg_are_replaced_atomically(run_cli):
    run_cli("convert", "small.weights", "out/a.weights")
    original_outputs = read_outputs()
    with limit_file_size(len(original_outputs["a.weights"]) - 1):
        assert run_cli("convert", "small.weights", "out/a.weights", "--size", 96).status == 1
    assert read_outputs() == original_outputs


@pytest.mark.parametrize("command", OUTPUT_BY_COMMAND)
def test_interrupted_write_preserves_existing_files(run_cli, monkeypatch, command):
    run_cli(*command.split())
    original_outputs = read_outputs()
    monkeypatch.setattr(Path, "replace", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert run_cli(*command.split()).status == 130
    assert read_outputs() == original_outputs


def test_interrupted_parallel_detection_leaves_no_partial_drawings(run_cli, tmp_path):
    write_files(tmp_path, {f"many/{index}.jpg": Path("a.jpg").read_bytes() for index in range(3000)})
    command = [sys.executable, "-um", "feedframe.cli", "detect", "many", "-m", "small.weights", "-o", "out"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs inherit SIG_IGN.
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
    assert (process.returncode, b"Traceback" in stderr) == (130, False)
    assert {(Path(name).suffix, content[-2:]) for name, content in read_outputs().items()} == {(".jpg", b"\xff\xd9")}


@pytest.mark.parametrize("command", PRINTING_COMMANDS)
def test_broken_pipe_exits_without_error_message(run_cli, command):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w", buffering=1) as pipe, redirect_stdout(pipe):
        status, _, stderr = run_cli(*command.split())
    assert (status, "error" in stderr) == (141, False)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_device_is_reported_and_not_replaced(get_cli_error):
    line = get_cli_error("eval", "set.json", "-m", "small.weights", "--save-results", "/dev/full")
    assert line.endswith("/dev/full: No space left on device")
    assert Path("/dev/full").is_char_device()


@pytest.mark.parametrize(
    ("command", "file", "cause"),
    [
        ("detect a.jpg -m small.weights", "a.jpg", "cut short"),
        ("detect a.jpg -m small.weights", "small.weights", "is truncated"),
        ("detect a.jpg -m model.gguf", "model.gguf", "is truncated"),
        ("convert model.gguf b.weights", "model.gguf", "is truncated"),
        ("convert small.weights b.gguf", "small.weights", "is truncated"),
        ("inspect set.json", "set.json", "cut off"),
        ("eval set.json --images images -m small.weights", "images/a.jpg", "cut short"),
        ("eval set.json --results results.json", "results.json", "cut off"),
    ],
)
def test_truncated_or_missing_input_is_reported_on_one_line(run_cli, get_cli_error, command, file, cause):
    run_cli("convert", "small.weights", "model.gguf")
    run_cli("eval", "set.json", "-m", "small.weights", "--save-results", "results.json")
    os.truncate(file, Path(file).stat().st_size - 50)
    assert all(fragment in get_cli_error(*command.split()) for fragment in (file, cause))
    Path(file).unlink()
    assert all(fragment in get_cli_error(*command.split()) for fragment in (file, "No such file"))


@pytest.mark.parametrize(
    "command",
    [
        "eval set.json -m small.weights --save-results",
        "eval set.json -m small.weights --report",
        "detect a.jpg -m small.weights --save-coco",
    ],
)
@pytest.mark.parametrize("name", ["train.json", "labels/a.txt"])
def test_unrecognized_output_file_is_not_overwritten(get_cli_error, tmp_path, command, name):
    write_yolo_dataset(tmp_path, **{"train.json": build_coco_dataset({3: "1"})})
    original = Path(name).read_bytes()
    assert "did not write this file" in get_cli_error(*command.split(), name)
    assert Path(name).read_bytes() == original


def test_replaced_file_keeps_permissions(run_cli):
    Path("private.gguf").touch(0o600)
    run_cli("convert", "small.weights", "private.gguf")
    assert (Path("private.gguf").read_bytes()[:4], Path("private.gguf").stat().st_mode & 0o777) == (b"GGUF", 0o600)


def test_inspect_skips_contact_sheet_in_image_directory(run_cli, monkeypatch, tmp_path):
    monkeypatch.chdir(write_yolo_dataset(tmp_path) / "images")
    assert "Skipped the contact sheet" in run_cli("inspect", "../data.yaml").stderr
    assert list(Path().iterdir()) == [Path("a.jpg")]


def test_difficult_object_is_ignored_in_evaluation(run_cli, tmp_path):
    difficult_object = ("cat", [0, 0, 30, 30], "<difficult>1</difficult>")
    write_files(tmp_path, {"voc/a.xml": format_voc_annotation(("cat", BOX), difficult_object), "voc/a.jpg": None})
    regular_match = {"image_id": "a", "category_id": 1, "bbox": [40, 15, 20, 20], "score": 0.5}
    difficult_match = regular_match | {"bbox": [0, 0, 30, 30], "score": 0.9}
    for results, expected_ap in [([regular_match], 1), ([regular_match, difficult_match], 1), ([difficult_match], 0)]:
        Path("results.json").write_text(json.dumps(results))
        stdout = run_cli("eval", "voc", "--results", "results.json", "--json").stdout
        assert json.loads(stdout)["ap"] == pytest.approx(expected_ap)
