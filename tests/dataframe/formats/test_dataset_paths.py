"""A moved dataset's paths resolve, and a missing path never resolves to another directory's file."""

from pathlib import Path

import pytest

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from tests.support.dataset_files import BOX, ROW, build_coco_dataset, format_voc_annotation, write_files

load_dataset = DataFrame.from_annotations
HEADER = "file,class,xmin,ymin,xmax,ymax\n"


def write_yolo_splits(root, *splits):
    for split in splits:
        write_files(root, {f"images/{split}/a.jpg": None, f"labels/{split}/a.txt": ROW})
    return root


@pytest.fixture(autouse=True)
def isolate_ultralytics_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "config"))


@pytest.mark.parametrize(
    "entries",
    [
        "train: images/train\nval: ../other/images/train",
        "train: images/train\nval: ../other/images/val",
        "train: images/train\nval: ../images/train",
        "train: images/train\nval: /gone/images/train",
        "train: /gone/first/images/train\nval: /gone/second/images/train",
        "train: images/train\nval: val/images",
        "path: ../partial\ntrain: images/train\nval: images/val",
    ],
)
def test_missing_yaml_entry_is_an_error(tmp_path, entries):
    root = write_yolo_splits(tmp_path / "dataset", "train", "val")
    write_yolo_splits(tmp_path / "partial", "train")
    write_files(root, {"data.yaml": f"{entries}\nnames: [cat, dog]"})
    assert len(load_dataset(root, "train")) == 1
    with pytest.raises(InputError, match="cannot find"):
        load_dataset(root, "val")


@pytest.mark.parametrize("prefix", ["", "/gone/first/"])
@pytest.mark.parametrize("is_explicit", [False, True])
def test_missing_list_entry_is_an_error(tmp_path, prefix, is_explicit):
    files = {"train.txt": f"{prefix}images/train/a.jpg", "val.txt": "/gone/second/images/train/a.jpg"}
    write_files(write_yolo_splits(tmp_path, "train"), files | {"data.yaml": "train: train.txt\nval: val.txt\nnc: 2"})
    images = tmp_path if is_explicit else None
    assert load_dataset(tmp_path, "train", images=images).column("path") == [str(tmp_path / "images/train/a.jpg")]
    with pytest.raises(InputError, match=r"second/images/train/a\.jpg, is missing"):
        load_dataset(tmp_path, "val", images=images)


@pytest.mark.parametrize(
    "entries",
    [
        "train: /content/export-1/images/train\nval: /content/export-1/images/val",
        "train: C:\\Users\\me\\images\\train\nval: C:\\Users\\me\\images\\val",
        "train: export-1/images/train\nval: ../images/val",
        "train: images/gone\nval: images/val",
        "train: train.txt\nval: val.txt",
    ],
)
def test_moved_dataset_resolves(tmp_path, entries):
    files = {f"{split}.txt": f"/content/images/{split}/a.jpg" for split in ("train", "val")}
    root = write_yolo_splits(tmp_path / "dataset", "train", "val")
    write_files(root, files | {"data.yaml": f"{entries}\nnc: 2"})
    assert load_dataset(root, "val").column("path") == [str(root / "images/val/a.jpg")]


@pytest.mark.parametrize(
    ("declared_root", "actual_root"),
    [
        ("pets", "project/configs/pets"),
        ("../datasets/pets", "datasets/pets"),
        ("pets", "working/pets"),
        ("pets", "storage/pets"),
        ("../pets", "pets"),
        ("/Users/someone/project/pets", "project/configs/pets"),
    ],
    ids=["file", "yolov5", "working directory", "datasets_dir", "above datasets_dir", "moved"],
)
def test_yaml_path_key_resolves_as_in_ultralytics(tmp_path, monkeypatch, declared_root, actual_root):
    write_yolo_splits(tmp_path / actual_root, "train")
    files = {
        "project/configs/pets.yaml": f"path: {declared_root}\ntrain: images/train\nnc: 2",
        "config/Ultralytics/settings.json": {"datasets_dir": str(tmp_path / "storage"), "sync": False},
        "working/notes.md": "",
        "storage/notes.md": "",
    }
    monkeypatch.chdir(write_files(tmp_path, files) / "working")
    frame = load_dataset(tmp_path / "project/configs/pets.yaml")
    assert frame.column("path") == [str(tmp_path / actual_root / "images/train/a.jpg")]


def test_roboflow_export_never_reads_its_parent_directory(tmp_path):
    for directory in ("export/train", "train", "valid"):
        write_files(tmp_path / directory, {"images/a.jpg": None, "labels/a.txt": ROW})
    settings = "train: ../train/images\nval: ../valid/images\nnc: 2\nroboflow: {version: 1}"
    root = write_files(tmp_path / "export", {"data.yaml": settings})
    assert load_dataset(root, "train").column("path") == [str(root / "train/images/a.jpg")]
    with pytest.raises(InputError, match="cannot find valid/images"):
        load_dataset(root, "val")


@pytest.mark.parametrize(
    ("file", "name", "other_image"),
    [
        ("val.csv", "images/val/a.jpg", "images/train/a.jpg"),
        ("val.csv", "a.jpg", "images/train/a.jpg"),
        ("boxes.csv", "second/a.jpg", "first/a.jpg"),
        ("boxes.csv", "second/images/a.jpg", "images/a.jpg"),
        ("boxes.csv", "/gone/val/a.jpg", "images/a.jpg"),
        ("val/boxes.csv", "images/a.jpg", "train/images/a.jpg"),
    ],
)
def test_missing_csv_image_is_not_substituted(tmp_path, file, name, other_image):
    write_files(tmp_path, {file: f"{HEADER}{name},cat,40,15,60,35", other_image: None})
    with pytest.raises(InputError, match="No such file"):
        load_dataset(tmp_path).read_image("path")[0]


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("C:\\photos\\a.jpg", "images/a.jpg"),
        ("/gone/images/first/a.jpg", "images/first/a.jpg"),
        ("first/a.jpg", "images/first/a.jpg"),
        ("a", "photos/a.jpg"),
        ("a.jpg", "val/a.jpg"),
    ],
)
def test_csv_image_of_a_moved_dataset_is_found(tmp_path, name, image):
    write_files(tmp_path, {"boxes.csv": f"{HEADER}{name},cat,40,15,60,35", image: None})
    assert load_dataset(tmp_path).column("path") == [str(tmp_path / image)]


def test_images_argument_selects_another_splits_directory(tmp_path, caplog):
    write_files(tmp_path, {"val.csv": f"{HEADER}a.jpg,cat,40,15,60,35", "train/a.jpg": None})
    assert not Path(load_dataset(tmp_path)[0]["path"]).exists()
    assert "images=" in caplog.text
    assert load_dataset(tmp_path, images=tmp_path / "train").column("path") == [str(tmp_path / "train/a.jpg")]


def test_two_records_with_different_boxes_for_one_image_are_an_error(tmp_path):
    rows = "/gone/first/a.jpg,cat,40,15,60,35\n/gone/second/a.jpg,cat,1,2,3,4"
    with pytest.raises(InputError, match="two records"):
        load_dataset(write_files(tmp_path, {"boxes.csv": HEADER + rows, "a.jpg": None}))


@pytest.mark.parametrize(("annotations", "images"), [("Annotations", "JPEGImages"), (".", ".")])
def test_missing_voc_frame_is_not_taken_from_another_video(tmp_path, annotations, images):
    files = {f"{annotations}/{video}/a.xml": format_voc_annotation(("cat", BOX)) for video in ("first", "second")}
    write_files(tmp_path, files | {f"{images}/first/a.jpg": None, f"{images}/second/b.jpg": None})
    assert load_dataset(tmp_path).column("path") == [
        str(tmp_path / images / video / "a.jpg") for video in ("first", "second")
    ]


def test_missing_voc_image_is_reported_in_the_image_directory(tmp_path):
    files = {"Annotations/a.xml": format_voc_annotation(("cat", BOX)), "JPEGImages/b.jpg": None, "masks/a.png": None}
    assert load_dataset(write_files(tmp_path, files)).column("path") == [str(tmp_path / "JPEGImages/a.jpg")]


@pytest.mark.parametrize(
    ("line", "cause"), [("a", "line 1: a may be"), ("third/a", r"no third/a\.xml"), ("", "has no images")]
)
def test_voc_list_entry_must_identify_one_file(tmp_path, line, cause):
    files = {f"Annotations/{video}/a.xml": format_voc_annotation(("cat", BOX)) for video in ("first", "second")}
    with pytest.raises(InputError, match=rf"val\.txt.*{cause}"):
        load_dataset(write_files(tmp_path, files | {"ImageSets/Main/val.txt": line}), "val")


def test_coco_directory_prefix_is_replaced_only_by_the_images_argument(tmp_path):
    content = build_coco_dataset({1: "cat"}, {"category_id": 1})
    content["images"][0]["file_name"] = "/gone/second/a.jpg"
    write_files(tmp_path, {"a.json": content, "images/a.jpg": None})
    assert load_dataset(tmp_path).column("path") == ["/gone/second/a.jpg"]
    assert load_dataset(tmp_path, images=tmp_path / "images").column("path") == [str(tmp_path / "images/a.jpg")]


def test_file_system_root_is_rejected_without_being_searched(tmp_path, monkeypatch):
    monkeypatch.setattr("feedframe.dataframe.formats.yolo_paths.find_yolo_images", pytest.fail)
    with pytest.raises(InputError, match="train is the file system's root"):
        load_dataset(write_files(tmp_path, {"data.yaml": "train: /\nnc: 2"}))
