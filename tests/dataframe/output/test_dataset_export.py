import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import list_splits
from feedframe.ops.errors import InputError
from tests.support.dataset_files import (
    BOX,
    build_coco_dataset,
    format_voc_annotation,
    read_directory_contents,
    save_rotated_image,
    write_files,
    write_yolo_dataset,
)

load_dataset = DataFrame.from_annotations


def test_coco_round_trip_preserves_ids_areas_and_crowds(data, tmp_path):
    source = data / "coco/instances_val2017.json"
    frame = load_dataset(source).shuffle().take(100)
    frame.repeat(2).read_image("path").to_coco(tmp_path / "part.json")
    original, written = COCO(source), COCO(tmp_path / "part.json")
    assert list(written.imgs) == frame.column("image_id").tolist()
    assert {entry_id: entry["name"] for entry_id, entry in written.cats.items()} == {
        entry_id: entry["name"] for entry_id, entry in original.cats.items()
    }
    assert any(entry["iscrowd"] for entry in written.anns.values())
    for entry_id, image in written.imgs.items():
        assert image.items() <= original.imgs[entry_id].items()
        for actual, expected in zip(written.imgToAnns[entry_id], original.imgToAnns[entry_id], strict=True):
            assert all(actual[key] == expected[key] for key in ("bbox", "area", "iscrowd", "category_id"))
    assert Path(load_dataset(tmp_path / "part.json")[0]["path"]).samefile(frame[0]["path"])


@pytest.mark.parametrize("name", ["roboflow_yolo_rubiks", "roboflow_coco_chess", "csv_raccoon"])
def test_coco_and_yolo_exports_round_trip_each_format(data, tmp_path, name):
    for split, images in [("train", "copy"), ("test", "link")]:
        frame = load_dataset(data / "datasets" / name, split)
        frame.to_yolo(tmp_path / "yolo", split, images=images)
        frame.to_coco(tmp_path / f"coco/{split}.json")
        for exported_frame in (load_dataset(tmp_path / "yolo", split), load_dataset(tmp_path / "coco", split)):
            rows = {Path(row["path"]).name: row for row in exported_frame}
            assert (exported_frame.classes, len(exported_frame)) == (frame.classes, len(frame))
            for row in frame:
                exported_row = rows[Path(row["path"]).name]
                assert Path(exported_row["path"]).read_bytes() == Path(row["path"]).read_bytes()
                assert exported_row["labels"].tolist() == row["labels"].tolist()
                np.testing.assert_allclose(exported_row["boxes"], row["boxes"], atol=1e-3)  # YOLO files have 7 digits.
    assert list_splits(tmp_path / "yolo") == ["train", "test"]


@pytest.mark.parametrize(("image_id", "expected_id"), [("007", 7), ("a7", 1), (2**64 - 1, 2**64 - 1)])
def test_edited_columns_are_written_under_integer_ids(tmp_path, image_id, expected_id):
    write_files(
        tmp_path,
        {"a.json": build_coco_dataset({1: "cat", 90: "dog"}, {"category_id": 1}, image_id=image_id), "a.jpg": None},
    )
    load_dataset(tmp_path / "a.json").map(lambda labels: labels + 1, "labels").to_coco(tmp_path / "b.json")
    (written,) = json.loads((tmp_path / "b.json").read_text())["annotations"]
    assert (written["image_id"], written["category_id"], written["bbox"]) == (expected_id, 90, [40, 15, 20, 20])


def test_scores_are_written_to_coco_but_not_to_yolo(tmp_path):
    paths = [str(write_files(tmp_path, {name: None}) / name) for name in ("a.jpg", "a.png")]
    columns = {"boxes": [[BOX], []], "labels": [[1], []], "scores": [[0.25], []]}
    frame = DataFrame({"path": paths} | {name: list(map(np.array, rows)) for name, rows in columns.items()})
    frame.to_yolo(tmp_path / "out")
    texts = [path.read_text().split() for path in sorted(tmp_path.glob("out/labels/train/*"))]
    assert [list(map(float, text)) for text in texts] == [[1, 0.5, 0.5, 0.2, 0.4], []]
    assert [row["boxes"].round().tolist() for row in load_dataset(tmp_path / "out")] == [[BOX], []]
    frame.to_coco(tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["annotations"][0]["score"], written["images"][1]["width"]) == (0.25, 100)


def test_yolo_export_aligns_boxes_that_ignore_exif(tmp_path):
    save_rotated_image(write_files(tmp_path / "voc", {"a.xml": format_voc_annotation(("cat", BOX))}) / "a.jpg")
    load_dataset(tmp_path / "voc").to_yolo(tmp_path / "out")
    row = load_dataset(tmp_path / "out").read_image("path")[0]
    assert (row["image"].shape, row["boxes"].tolist()) == ((50, 100, 3), [BOX])


def test_export_rejects_transformed_boxes(tmp_path):
    frame = load_dataset(write_yolo_dataset(tmp_path)).read_image("path")
    flipped = frame.random_flip("image")
    for transformed in (flipped, flipped.select("path", "boxes", "labels"), frame.mosaic("image", 32)):
        with pytest.raises(InputError, match="before geometric steps"):
            transformed.to_coco(tmp_path / "out.json")


def test_export_never_overwrites_a_dataset(tmp_path):
    content = build_coco_dataset({1: "cat"}, {"category_id": 1})
    frame = load_dataset(write_files(tmp_path, {"train.json": content, "val.json": content, "a.jpg": None}), "val")
    frame.to_yolo(tmp_path / "out")
    original_contents = read_directory_contents(tmp_path)
    for name in ("train.json", "val.json", "a.jpg"):
        with pytest.raises(InputError, match=name):
            frame.to_coco(tmp_path / name)
    for directory, split, message in [
        (".", "val", "must be new"),
        ("out", "train", "already"),
        ("out", "../x", "split must"),
    ]:
        with pytest.raises(InputError, match=message):
            frame.to_yolo(tmp_path / directory, split)
    assert read_directory_contents(tmp_path) == original_contents


def test_concat_and_coco_export_preserve_difficult_flag(tmp_path):
    xml = format_voc_annotation(("cat", BOX), ("cat", BOX, "<difficult>1</difficult>"))
    crowds = build_coco_dataset({1: "cat"}, {"category_id": 1, "iscrowd": 1}, image_id="b")
    write_files(tmp_path, {"voc/a.xml": xml, "voc/a.jpg": None, "coco/a.json": crowds, "coco/a.jpg": None})
    frame = load_dataset(tmp_path / "voc", crowd=True).concat(load_dataset(tmp_path / "coco", crowd=True))
    frame.to_coco(tmp_path / "out.json")
    for annotations in (frame.annotations, load_dataset(tmp_path / "out.json").annotations):
        assert annotations.crowd.tolist() == [False, True, True]
        assert annotations.difficult.tolist() == [False, True, False]


def test_coco_export_of_voc_loads_in_torchvision(tmp_path):
    from torchvision.datasets import CocoDetection

    files = {
        "a.xml": format_voc_annotation(("cat", BOX)),
        "b.xml": format_voc_annotation(("dog", [1, 2, 4, 8]), filename="b.jpg"),
    }
    load_dataset(write_files(tmp_path / "voc", files | {"a.jpg": None, "b.jpg": None})).to_coco(tmp_path / "out.json")
    dataset = CocoDetection(tmp_path / "voc", tmp_path / "out.json")
    assert dataset.ids == [1, 2]
    assert [objects[0]["bbox"] for _, objects in dataset] == [[40, 15, 20, 20], [1, 2, 3, 6]]


def test_coco_export_numbers_string_category_ids(tmp_path):
    write_files(tmp_path, {"a.json": build_coco_dataset({"x": "cat", "y": "dog"}, {"category_id": "y"}), "a.jpg": None})
    load_dataset(tmp_path / "a.json").to_coco(tmp_path / "b.json")
    written = COCO(tmp_path / "b.json")
    assert written.cats[written.anns[1]["category_id"]] == {"id": 2, "name": "dog"}


def test_yolo_export_uses_the_split_key_that_ultralytics_requires(tmp_path):
    load_dataset(write_yolo_dataset(tmp_path / "source")).to_yolo(tmp_path / "out", "valid")
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text())["val"] == "images/valid"
    assert load_dataset(tmp_path / "out", "valid")[0]["boxes"].round().tolist() == [BOX]
