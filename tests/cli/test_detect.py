import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from feedframe.detector import Detector

MODEL_OPTIONS = ("-m", "small.weights")


def write_images(*names):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def test_detections_are_printed_and_drawn(run_cli, data):
    image_path = data / "darknet-photos/person.jpg"
    status, stdout, stderr = run_cli("detect", image_path, "-m", data / "models/yolov3-tiny.weights")
    assert status == 0
    assert [line.split()[0] for line in stdout.splitlines()[1:]] == ["horse", "dog", "person"]
    assert "mask 1,2,3" in stderr and "predictions.jpg" in stderr
    difference = np.abs(np.array(Image.open("predictions.jpg"), int) - np.array(Image.open(image_path)))
    assert difference[150:320, 398:402].mean() > 5 * difference[150:320, 450:550].mean(), "the horse's left edge"


def test_json_output_has_one_line_per_image(run_cli, data):
    expected = json.loads((data / "models/expected.json").read_text())["photos"]
    weights = data / "models/yolov3-tiny.weights"
    _, stdout, _ = run_cli("detect", data / "darknet-photos", "-m", weights, "--json", "--no-draw")
    lines = {Path(line["path"]).name: line["detections"] for line in map(json.loads, stdout.splitlines())}
    assert lines.keys() == expected.keys()
    assert lines["person.jpg"] == [
        {
            "name": item["name"],
            "score": pytest.approx(item["score"], abs=0.02),
            "box": pytest.approx(item["box"], abs=2),
        }
        for item in expected["person.jpg"]
    ]
    assert not list(Path().glob("predictions*"))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_ggml_arguments_reproduce_ggml_detections(run_cli, data, backend):
    expected = json.loads((data / "models/expected.json").read_text())
    files = ("-m", data / "models/yolov3-tiny.gguf", "-i", data / "darknet-photos/dog.jpg", "-o", "out.jpg")
    flags = ("-th", 0.5, "-t", 2, "-d", "CPU", "--mask", "0,1,2", "--backend", backend, "--layers")
    lines = run_cli("detect", *files, *flags).stdout.splitlines()
    assert lines[13].startswith("Layer 13 output shape:   13 x  13 x  256 x   1")
    actual = sorted([name, int(score[:-1])] for name, score, *_ in map(str.split, lines[25:]))
    expected_scores = sorted(expected["ggml example on dog.jpg (mask 0,1,2; percent)"])
    assert actual == [[name, pytest.approx(score, abs=2)] for name, score in expected_scores]
    assert Image.open("out.jpg").format == "JPEG"


def test_selected_classes_are_exported_as_coco_and_yolo(run_cli, get_cli_error, data):
    image_directory, weights = data / "darknet-photos", data / "models/yolov3-tiny.weights"
    command = ("detect", image_directory, "-m", weights, "--mask", "1,2,3", "--classes", "Dog, 1")
    assert run_cli(*command, "--save-coco", "out/detections.json", "--save-yolo", "labels").status == 0
    coco = COCO("out/detections.json")
    assert [coco.cats[item["category_id"]]["name"] for item in coco.anns.values()] == ["bicycle", "dog", "dog"]
    assert coco.anns[2]["bbox"] == pytest.approx([129, 187, 240, 331], abs=3)
    assert Path("out", coco.imgs[1]["file_name"]).samefile(image_directory / "dog.jpg")
    assert np.loadtxt("labels/dog.txt")[1] == pytest.approx([16, 0.3245, 0.6113, 0.3128, 0.5743], abs=0.005)
    assert Path("labels/horses.txt").read_text() == ""
    assert Path("labels/classes.txt").read_text().splitlines()[16] == "dog"
    assert not list(Path().glob("predictions*"))
    assert "may contain labels" in get_cli_error(*command, "--save-yolo", "labels")


def test_files_directories_and_globs_get_distinct_output_paths(run_cli):
    names = ["in/[1].png", "in/a/x.jpg", "in/a/사진.tiff", "in/b/x.jpg"]
    write_images(*names, "in/b/other.png")
    _, stdout, _ = run_cli("detect", "in/[1].png", "in/a", "in/*/x.jpg", *MODEL_OPTIONS, "--json", "-o", "out")
    assert [json.loads(line)["path"] for line in stdout.splitlines()] == names
    output_paths = sorted(path.as_posix() for path in Path("out").rglob("*.*"))
    assert output_paths == ["out/[1].png", "out/a/x.jpg", "out/a/사진.tiff.jpg", "out/b/x.jpg"]


@pytest.mark.parametrize(("image", "output"), [("in/a.jpg", "in/../in/a.jpg"), ("in", "in"), ("in", "link")])
def test_input_image_is_not_overwritten(get_cli_error, image, output):
    write_images("in/a.jpg", "in/b.jpg")
    Path("link").symlink_to("in")
    original = Path("in/a.jpg").read_bytes()
    assert "is an input" in get_cli_error("detect", image, *MODEL_OPTIONS, "-o", output)
    assert Path("in/a.jpg").read_bytes() == original


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ("missing.jpg", ["missing.jpg", "No such file"]),
        ("truncated.jpg", ["truncated.jpg", "cut short"]),
        ("a.jpg truncated.jpg", ["truncated.jpg", "cut short"]),
        ("*.gif", ["*.gif", "no images"]),
        ("a.jpg -m missing.weights", ["missing.weights", "No such file"]),
        ("a.jpg -m truncated.weights --cfg small.cfg", ["truncated.weights", "found 1,000", "is truncated"]),
        ("a.jpg --cfg missing.cfg", ["missing.cfg", "No such file"]),
        ("a.jpg --cfg a.jpg", ["a.jpg", "not UTF-8"]),
        ("", ["specify an image"]),
        ("a.jpg --classes cat", ["no class 'cat'", "0, 1"]),
        ("a.jpg --fit crop", ["letterbox or stretch"]),
        ("a.jpg --save-coco small.cfg", ["small.cfg", "is an input"]),
        ("a.jpg a.png --save-yolo labels", ["a.txt", "2 outputs"]),
        ("a.jpg -th 50", ["threshold", "between 0 and 1"]),
        ("a.jpg -o out.txt", ["out.txt", "must end in"]),
        ("a.jpg truncated.jpg -o out.jpg", ["out.jpg", "require an output directory"]),
        ("a.jpg truncated.jpg --batch-size 0", ["size", "0"]),
    ],
)
def test_input_error_reports_path_and_cause_on_one_line(get_cli_error, arguments, fragments):
    write_images("a.jpg")
    Path("truncated.jpg").write_bytes(Path("a.jpg").read_bytes()[:1500])
    Path("truncated.weights").write_bytes(Path("small.weights").read_bytes()[:1000])
    line = get_cli_error("detect", *MODEL_OPTIONS, *arguments.split())
    assert all(fragment in line for fragment in fragments), line


def test_help_does_not_import_numba_numpy_or_torch():
    command = [sys.executable, "-X", "importtime", "-m", "feedframe.cli", "detect", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "--json" in process.stdout
    assert "argparse" in imported and not imported & {"numba", "numpy", "torch"}


def test_gpu_out_of_memory_is_reported_on_one_line(get_cli_error, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation")

    monkeypatch.setattr(Detector, "detect", raise_out_of_memory)
    write_images("a.jpg")
    assert "CUDA out of memory; try a smaller --batch-size" in get_cli_error("detect", "a.jpg", *MODEL_OPTIONS)


def test_drawing_options_are_applied(run_cli):
    write_images("a.png")
    options = "-th", 0, "--captions", "none", "--line-width", 3
    assert run_cli("detect", "a.png", "-o", "drawn.png", *MODEL_OPTIONS, *options).status == 0
    expected = Detector.load("small.weights").detect("a.png", 0).draw("a.png", captions="none", line_width=3)
    np.testing.assert_array_equal(Image.open("drawn.png"), expected)
