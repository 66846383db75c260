import json
from pathlib import Path

from PIL import Image

from tests.support.dataset_files import (
    BOX,
    ROW,
    build_coco_dataset,
    format_voc_annotation,
    read_directory_contents,
    write_files,
    write_yolo_dataset,
)


def collect_diagnostics(run_cli, dataset):
    status, stdout, _ = run_cli("inspect", dataset, "--json")
    assert status == 0
    return {
        (problem["kind"], Path(problem["file"]).name, problem["line"]) for problem in json.loads(stdout)["problems"]
    }


def test_inspect_counts_all_splits_or_selected_split(run_cli, data):
    directory = data / "datasets/roboflow_yolo_rubiks"
    expected = json.loads((data / "datasets/expected.json").read_text())[directory.name]
    summary = json.loads(run_cli("inspect", directory, "--json").stdout)
    assert (summary["images"], summary["boxes"], summary["classes"]) == (12, 108, expected["boxes_per_class"])
    assert sum(summary["box_sizes"][group] for group in ("small", "medium", "large")) == 108
    assert Image.open("contact-sheet.jpg").width > 1000
    assert "3 images, 27 boxes" in run_cli("inspect", directory, "--split", "valid", "--no-draw").stdout


def test_inspect_reports_yolo_diagnostics(run_cli, tmp_path):
    rows = f"{ROW}0 50 25 20 10\n{ROW}0 0.5 0.5 1.01 1\n0 0.5 0.5 0 0\n7 0.5 0.5 0.1 0.1\n"
    root = write_yolo_dataset(
        tmp_path / "set", rows, **{"data.yaml": "train: images\nval: [val, gone.txt]\ntest: nowhere\nnames: [a, b]"}
    )
    image = (root / "images/a.jpg").read_bytes()
    write_files(root, {"val/c.jpg": image, "val/c.txt": ROW, "gone.txt": "val/d.jpg", "val/d.txt": ROW})
    write_files(
        root, {"images/cut.jpg": image[:-40], "labels/cut.txt": ROW, "labels/orphan.txt": ROW, "images/new.png": None}
    )
    assert collect_diagnostics(run_cli, root) == {
        ("bad-row", "a.txt", 2),
        ("duplicate-box", "a.txt", 3),
        ("clipped-box", "a.txt", 4),
        ("zero-area-box", "a.txt", 5),
        ("bad-row", "a.txt", 6),
        ("split-leak", "c.txt", None),
        ("missing-image", "d.txt", None),
        ("missing-image", "orphan.txt", None),
        ("missing-labels", "new.png", None),
        ("unreadable-image", "cut.txt", None),
        ("bad-file", "data.yaml", None),
    }
    assert "set/labels/a.txt, line 2: 50 looks like pixels" in run_cli("inspect", root).stdout


def test_inspect_reports_voc_coco_and_csv_diagnostics_with_line_numbers(run_cli, tmp_path):
    files = {
        "a.xml": format_voc_annotation(("cat", BOX), ("cat", [5, 5, 5, 9]), size=(640, 480)),
        "b.xml": "<annotation>",
        "a.jpg": None,
    }
    assert collect_diagnostics(run_cli, write_files(tmp_path / "voc", files)) == {
        ("wrong-size", "a.xml", None),
        ("zero-area-box", "a.xml", 3),
        ("bad-file", "b.xml", None),
    }
    content = build_coco_dataset(
        {1: "cat"}, {"category_id": 1}, {"category_id": 2}, {"category_id": 1, "bbox": []}, {"category_id": 1}
    )
    text = json.dumps(content).replace('{"image_id"', '\n{"image_id"')
    assert collect_diagnostics(run_cli, write_files(tmp_path / "coco", {"a.json": text})) == {
        ("missing-image", "a.json", 1),
        ("bad-row", "a.json", 3),
        ("bad-row", "a.json", 4),
        ("duplicate-box", "a.json", 5),
    }
    table = "file,xmin,ymin,xmax,ymax\na.jpg,1,2,x,4\n\na.jpg,1,2,300,4\nb.jpg,1,2,3,4\n"
    assert collect_diagnostics(run_cli, write_files(tmp_path / "csv", {"a.csv": table, "a.jpg": None})) == {
        ("bad-row", "a.csv", 2),
        ("clipped-box", "a.csv", 4),
        ("missing-image", "a.csv", 5),
    }


def test_inspect_does_not_write_inside_dataset(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(root := write_yolo_dataset(tmp_path / "set"))
    original_contents = read_directory_contents(root)
    assert "--out" in run_cli("inspect", ".").stderr
    assert run_cli("inspect", ".", "-o", "images/a.jpg").status == 1
    assert read_directory_contents(root) == original_contents


def test_directory_without_annotations_is_reported_on_one_line(get_cli_error):
    assert "found no annotations" in get_cli_error("inspect", ".")
