import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator
from feedframe.detector.models.loader import load_model
from feedframe.detector.training.shapes import paint_dataset
from tests.support.dataset_files import write_yolo_dataset


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_coco_ap_matches_reference_and_pycocotools(run_cli, data, backend):
    annotations = data / "coco/instances_val2017.json"
    inputs = (annotations, "--images", data / "coco/val2017", "-m", data / "models/yolov3-tiny.weights")
    status, stdout, _ = run_cli("eval", *inputs, "--backend", backend, "--json", "--save-results", "out/r.json")
    report = json.loads(stdout)
    expected = json.loads((data / "models/expected.json").read_text())["ap"]["yolov3-tiny, mask 1,2,3"]
    assert (status, report["images"]) == (0, 310)
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=0.002)
    ground_truth = COCO(annotations)
    reference = COCOeval(ground_truth, ground_truth.loadRes("out/r.json"), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert [report["ap"], report["ap50"]] == pytest.approx(reference.stats[:2], abs=1e-6)


def test_external_results_produce_metrics_and_html_report(run_cli, data):
    ground_truth, results = data / "cocoeval/voc100_gt.json", data / "cocoeval/voc100_detector_results.json"
    report = json.loads(run_cli("eval", ground_truth, "--results", results, "--report", "a/b.html", "--json").stdout)
    assert (report["ap"], report["ap50"]) == pytest.approx((0.3470, 0.6100), abs=1e-4)
    assert f"threshold {report['best_f1']['threshold']:.4f}" in Path("a/b.html").read_text()


def test_validation_split_is_default_and_logged(run_cli, data):
    dataset = data / "datasets/roboflow_yolo_rubiks"
    name = DataFrame.from_annotations(dataset, split="train").classes[0]
    for options, directory in (((), "valid"), (("--split", "train"), "train")):
        _, stdout, stderr = run_cli(
            "eval", dataset, *options, "-m", "small.weights", "--class-map", f"1={name}", "--json"
        )
        assert json.loads(stdout)["images"] == len(list((dataset / directory / "images").iterdir()))
        assert ("Scoring the split 'val" in stderr) == (not options)


def write_dataset(file_name, name, box=(0, 0, 10, 10)):
    content = {
        "images": [{"id": 7, "file_name": file_name}],
        "categories": [{"id": 3, "name": name}],
        "annotations": [{"id": 1, "image_id": 7, "category_id": 3, "bbox": box}],
    }
    Path("set.json").write_text(json.dumps(content))


def test_dataset_with_class_subset_is_evaluated_on_that_subset(run_cli, data):
    write_dataset("dog.jpg", "dog", [129, 187, 240, 331])
    options = ("--images", data / "darknet-photos", "-m", data / "models/yolov3-tiny.weights", "-t", 1)
    assert json.loads(run_cli("eval", "set.json", *options, "--json").stdout)["ap"] == pytest.approx(1)
    assert "AP" in run_cli("eval", "set.json", *options, "--batch-size", 3).stdout


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ("missing.json", ["missing.json", "No such file"]),
        ("truncated.json", ["truncated.json", "cut off"]),
        ("set.json", ["missing.jpg"]),
        ("set.json --save-results ./set.json", ["set.json", "is an input"]),
        ("set.json --report small.cfg", ["small.cfg", "is an input"]),
        ("set.json --results truncated.json", ["--results", "cannot be combined"]),
    ],
)
def test_input_error_reports_path_and_cause_on_one_line(get_cli_error, arguments, fragments):
    write_dataset("missing.jpg", "1")
    Path("truncated.json").write_text(Path("set.json").read_text()[:60])
    line = get_cli_error("eval", *arguments.split(), "--images", ".", "-m", "small.weights")
    assert all(fragment in line for fragment in fragments), line


def test_cpu_commands_do_not_import_torch(run_cli, tmp_path):
    dataset = write_yolo_dataset(
        tmp_path / "set", **{"data.yaml": "val: images\nnames: [" + ", ".join(load_model("small.weights").names) + "]"}
    )
    model = ["-m", "small.weights", "-d", "cpu"]
    commands = [
        ["detect", str(tmp_path / "set/images"), *model],
        ["eval", str(dataset), *model, "--save-results", "results.json"],
        ["eval", str(dataset), "--results", "results.json"],
        ["inspect", str(dataset)],
        ["convert", "small.weights", "small.gguf"],
    ]
    program = (
        "import sys; from feedframe.cli import main; "
        f"print([main(command) for command in {commands}], 'torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.splitlines()[-1] == "[0, 0, 0, 0, 0] False", process.stderr


@pytest.mark.parametrize(
    ("validation_directory", "options", "expected"),
    [
        ("train", (), "3 of the 3 scored images are also in the training split"),
        ("copies", (), "1 of the 2 scored images are also in the training split"),
        ("val", ("--split", "train"), "holds the training images"),
        ("val", (), None),
    ],
)
def test_overlap_with_the_training_split_is_reported(run_cli, validation_directory, options, expected):
    paint_dataset(Path("set"), {"train": 3, "val": 2})
    shutil.copytree("set/val", "set/copies")
    shutil.copyfile("set/train/images/0002.jpg", "set/copies/images/0000.jpg")
    Path("set/data.yaml").write_text(f"train: train/images\nval: {validation_directory}/images\nnc: 3\n")
    Path("results.json").write_text("[]")
    status, _, stderr = run_cli("eval", "set", "--results", "results.json", *options)
    assert status == 0
    assert expected in stderr if expected else "training" not in stderr


def test_unreadable_training_split_does_not_prevent_evaluation(run_cli):
    paint_dataset(Path("set"), {"train": 1, "val": 1})
    Path("set/train/labels/0000.txt").write_text("damaged")
    Path("results.json").write_text("[]")
    assert json.loads(run_cli("eval", "set", "--results", "results.json", "--json").stdout)["images"] == 1


def test_coco_file_from_detect_is_scored_as_results(run_cli, data):
    write_dataset("dog.jpg", "puppy", [129, 187, 240, 331])
    image_directory, weights = data / "darknet-photos", data / "models/yolov3-tiny.weights"
    run_cli("detect", image_directory / "dog.jpg", "-m", weights, "--save-coco", "out/detections.json")
    options = ("--results", "out/detections.json", "--class-map", "dog=puppy", "--max-detections", 7)
    report = json.loads(run_cli("eval", "set.json", "--images", image_directory, *options, "--json").stdout)
    assert (report["ap"], report["max_detections"]) == (pytest.approx(1), 7)


def test_id_scheme_option_resolves_results_file_ids(run_cli, get_cli_error):
    write_dataset("a.jpg", "cat")
    Path("r.json").write_text('[{"image_id": "a", "category_id": 1, "bbox": [0, 0, 10, 10], "score": 1}]')
    command = ("eval", "set.json", "--images", ".", "--results", "r.json", "--json")
    assert "--id-scheme" in get_cli_error(*command)
    assert json.loads(run_cli(*command, "--id-scheme", "one-based").stdout)["ap"] == pytest.approx(1)


@pytest.mark.parametrize(("dataset", "split"), [("voc_labelimg_raccoon", None), ("roboflow_yolo_rubiks", "val")])
def test_pycocotools_agrees_on_a_dataset_exported_with_to_coco(run_cli, data, dataset, split):
    frame = DataFrame.from_annotations(data / "datasets" / dataset, split)
    evaluator = Evaluator(frame)
    for row in frame:
        evaluator.update([row["image_id"]], [row["boxes"] + 4], [[0.9] * len(row["boxes"])], [row["labels"]])
    report = evaluator.compute()
    report.save_results("results.json")
    frame.to_coco("truth.json")
    options = ("--results", "results.json", "--save-results", "coco_results.json", "--json")
    printed_ap = json.loads(run_cli("eval", "truth.json", *options).stdout)["ap"]
    ground_truth = COCO("truth.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes("coco_results.json"), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.5 < report.ap < 1
    assert (printed_ap, reference.stats[0]) == pytest.approx((report.ap, report.ap))
