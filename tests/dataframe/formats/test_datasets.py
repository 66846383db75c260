import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import list_splits, validation_split
from feedframe.ops.errors import InputError
from tests.support.dataset_files import (
    BOX,
    ROW,
    YAML,
    build_coco_dataset,
    format_voc_annotation,
    format_voc_object,
    get_boxes,
    get_class_names,
    read_directory_contents,
    save_rotated_image,
    write_files,
    write_yolo_dataset,
)

load_dataset = DataFrame.from_annotations
PUBLIC_DATASETS = [
    "bccd_full",
    "csv_bccd",
    "csv_raccoon",
    "cvat_darknet_voc",
    "roboflow_coco_chess",
    "roboflow_yolo_rubiks",
    "voc_labelimg_raccoon",
]


@pytest.mark.parametrize("name", PUBLIC_DATASETS)
def test_public_dataset_loads_from_its_directory_without_modification(data, name):
    directory = data / "datasets" / name
    expected = json.loads((data / "datasets/expected.json").read_text())[name]
    initial_contents, class_counts = read_directory_contents(directory), Counter()
    assert len(list_splits(directory)) == len(expected["splits"])
    for split, counts in expected["splits"].items():
        frame = load_dataset(directory, split)
        annotations = frame.annotations
        assert {"images": len(frame), "boxes": len(annotations.boxes)} == counts
        assert frame.classes == [name for name in expected["class_names"] if name != "pieces"]
        assert frame.columns == ["path", "image_id", "boxes", "labels", "area"]
        assert [list(Image.open(path).size[::-1]) for path in frame.column("path")] == annotations.sizes.tolist()
        class_counts.update(frame.classes[label] for label in annotations.labels)
    assert class_counts == expected["boxes_per_class"]
    assert read_directory_contents(directory) == initial_contents


def test_csv_and_voc_exports_of_the_same_labels_agree(data):
    table = load_dataset(data / "datasets/csv_bccd/test.csv")
    voc_rows = {row["image_id"]: row for row in load_dataset(data / "datasets/bccd_full/Annotations", "all")}
    for row in table:
        assert row["boxes"].tolist() == voc_rows[row["image_id"]]["boxes"].tolist()
        assert row["labels"].tolist() == voc_rows[row["image_id"]]["labels"].tolist()


def test_split_is_required_if_there_are_multiple(data):
    directory = data / "datasets/bccd_full"
    assert (list_splits(directory), validation_split(directory)) == (["train", "val", "test"], "val")
    assert validation_split(data / "datasets/roboflow_coco_chess") == "valid"
    assert validation_split(data / "datasets/csv_raccoon") is None
    assert [len(load_dataset(directory, split)) for split in ("valid", "Validation", "trainval")] == [87, 87, 292]
    with pytest.raises(InputError, match="train, val, test: select one"):
        load_dataset(directory)
    with pytest.raises(InputError, match="one of train, val, test, but is 'dev'"):
        load_dataset(directory, "dev")


@pytest.mark.parametrize(
    "files",
    [
        {"train/a.xml": format_voc_annotation(("cat", BOX)), "valid/a.xml": format_voc_annotation(("dog", BOX))},
        {
            f"{split}.csv": f"file,label,x1,y1,x2,y2\na.jpg,{name},40,15,60,35"
            for split, name in [("train", "cat"), ("valid", "dog")]
        },
        {
            "train/_annotations.coco.json": build_coco_dataset({1: "cat"}, {"category_id": 1}),
            "valid/_annotations.coco.json": build_coco_dataset({1: "dog"}, {"category_id": 1}),
        },
    ],
    ids=["voc", "csv", "coco"],
)
def test_splits_share_class_indices(tmp_path, files):
    write_files(tmp_path, files | {"train/a.jpg": None, "valid/a.jpg": None})
    train, val = load_dataset(tmp_path, "train"), load_dataset(tmp_path, "val")
    assert train.classes == val.classes == ["cat", "dog"]
    assert (train[0]["labels"].tolist(), val[0]["labels"].tolist()) == ([0], [1])
    assert val[0]["path"] == str(tmp_path / "valid/a.jpg")
    assert len(set(val.category_ids)) == 2
    if "valid.csv" in files:
        assert load_dataset(tmp_path / "valid.csv").classes == ["cat", "dog"]


def test_official_coco_layout_skips_captions_and_keypoints(tmp_path):
    content = build_coco_dataset({1: "cat", 90: "dog"}, {"category_id": 90})
    kinds = ("instances_train2017", "instances_val2017", "captions_val2017", "person_keypoints_val2017")
    write_files(
        tmp_path,
        {f"annotations/{kind}.json": content for kind in kinds} | {"train2017/a.jpg": None, "val2017/a.jpg": None},
    )
    assert (list_splits(tmp_path), validation_split(tmp_path)) == (["train2017", "val2017"], "val2017")
    frame = load_dataset(tmp_path, "val", images=tmp_path)
    assert (frame[0]["path"], frame[0]["labels"].tolist()) == (str(tmp_path / "val2017/a.jpg"), [1])
    assert frame.category_ids == [1, 90]


def test_classes_argument_sets_indices_and_rejects_unknown_classes(tmp_path):
    assert load_dataset(write_yolo_dataset(tmp_path), classes=["dog", "bird"])[0]["labels"].tolist() == [0]
    with pytest.raises(InputError, match=r"\['dog'\] are not among"):
        load_dataset(tmp_path, classes=["cat"])


def test_crowd_boxes_are_included_only_with_crowd_true(tmp_path):
    path = (
        write_files(
            tmp_path, {"a.json": build_coco_dataset({1: "cat"}, {"category_id": 1, "iscrowd": 1}), "a.jpg": None}
        )
        / "a.json"
    )
    for open_file in (load_dataset, DataFrame.from_coco):
        assert open_file(path)[0]["boxes"].shape == (0, 4)
        row = open_file(path, crowd=True)[0]
        assert (row["boxes"].tolist(), row["crowd"].tolist()) == ([BOX], [True])


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: train.txt\nnames:\n  0: cat\n  1: dog\n", "train.txt": "./images/a.jpg\n"},
        {
            "obj.data": "classes = 2\ntrain = train.txt\nnames = obj.names\n",
            "obj.names": "cat\ndog\n",
            "train.txt": "images/a.jpg\n",
        },
        {"classes.txt": "cat\rdog\n"},  # Blank lines are allowed only after the last name.
    ],
    ids=["yaml", "data", "classes"],
)
def test_bom_crlf_blank_lines_and_trailing_spaces_are_ignored(tmp_path, files):
    padded_files = {
        name: "\ufeff" + text.replace("\n", "  \r\n\r\n") for name, text in (files | {"labels/a.txt": ROW}).items()
    }
    frame = load_dataset(write_files(tmp_path, padded_files | {"images/a.jpg": None}))
    assert (frame.classes, get_class_names(frame), get_boxes(frame)) == (["cat", "dog"], [["dog"]], [[BOX]])


def test_label_file_may_mix_box_and_polygon_rows(tmp_path):
    assert get_boxes(load_dataset(write_yolo_dataset(tmp_path, ROW + "0 0.1 0.2 0.5 0.1 0.3 0.8\n"))) == [
        [BOX, [10, 5, 50, 40]]
    ]


def test_pose_row_is_not_parsed_as_a_polygon(tmp_path):
    write_yolo_dataset(tmp_path, ROW.strip() + " 0.4 0.4 2 0.5 0.5 2", **{"data.yaml": YAML + "kpt_shape: [2, 3]"})
    assert get_boxes(load_dataset(tmp_path)) == [[BOX]]


def test_out_of_bounds_box_is_clipped_and_empty_box_is_counted_but_excluded(tmp_path, caplog):
    frame = load_dataset(write_yolo_dataset(tmp_path, "0 0.5 0.5 1.003 1.003\n1 0.5 0.5 0 0.1\n"))
    assert (get_boxes(frame), len(frame.annotations.boxes)) == ([[[0, 0, 100, 50]]], 2)
    assert "left out (1)" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 50 25 20 10", "50 looks like pixels"),
        ("2 0.5 0.5 0.1 0.1", "class 2 is not among"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5 is not among"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        ("0 0,5 0,5 0,1 0,1", "'0,5' is not a number"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("0 0.5 0.5 0.1", "has 3 numbers"),
    ],
)
def test_invalid_yolo_row_is_reported_with_file_and_line(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{cause}"):
        load_dataset(write_yolo_dataset(tmp_path, f"{ROW}\n{row}"))


def test_label_path_replaces_only_the_last_suffix_and_images_directory(tmp_path):
    root = tmp_path / "images/my.jpg.set"
    write_files(root, {"data.yaml": YAML, "images/myimages/a.jpg.b.jpg": None, "labels/myimages/a.jpg.b.txt": ROW})
    assert get_boxes(load_dataset(root)) == [[BOX]]


@pytest.mark.parametrize(
    ("entries", "image_count"),
    [
        ("train: ../one/images", 1),
        ("train: [one/images, two/images]", 2),
        ("train: list.txt\nval:\ntest: null", 2),
        ("val: one\\images", 1),
        ("path: two\ntrain: images", 1),
        ("path: /content/gone\ntrain: /content/gone/one/images", 1),
    ],
)
def test_data_yaml_entry_variants_are_resolved(tmp_path, entries, image_count):
    files = {
        f"{part}/{name}": content
        for part in ("one", "two")
        for name, content in [("images/a.jpg", None), ("labels/a.txt", ROW)]
    }
    settings = f"{entries}\nnames: [no, 1]\ndownload: touch {tmp_path}/ran\n"
    write_files(tmp_path / "set", files | {"data.yaml": settings, "list.txt": "./one/images/a.jpg\ntwo/images/a.jpg"})
    frame = load_dataset(tmp_path / "set")
    assert (frame.classes, get_boxes(frame)) == (["no", "1"], [[BOX]] * image_count)
    assert len(set(frame.column("image_id"))) == image_count
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("train: valid/images\nnames: [a, b]", "cannot find valid/images"),
        (YAML + "nc: 3", "class count is 3, but names has 2"),
        ("train: images", "no classes are declared"),
        ("names: [a]", "no splits are declared"),
        ("train: images\nnames: [[a]]", "flat list"),
        ("train: [images", "not valid YAML.*line 1"),
        ("train:\n" + "- " * 100_000, "32 levels"),
        ("a: &a [x]\nb: [" + "*a," * 101 + "]", "100 aliases"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
    ],
    ids=range(9),
)
def test_invalid_data_yaml_is_rejected(tmp_path, settings, cause):
    with pytest.raises(InputError, match=rf"data\.yaml: .*{cause}"):
        load_dataset(write_yolo_dataset(tmp_path, **{"data.yaml": settings}))


def test_cvat_prefix_is_removed_and_unlabeled_images_are_background(tmp_path):
    files = {"obj.data": "train = data/train.txt\nnames = data/obj.names", "obj.names": "cat\ndog"}
    write_files(tmp_path, files | {"train.txt": "data/obj/a.jpg\ndata/obj/b.jpg", "obj/a.jpg": None, "obj/b.jpg": None})
    with pytest.raises(InputError, match=r"none of the 2 images has a label file.*obj/a\.txt"):
        load_dataset(tmp_path)
    frame = load_dataset(write_files(tmp_path, {"obj/a.txt": ROW}))
    assert (get_boxes(frame), frame[1]["boxes"].shape) == ([[BOX], []], (0, 4))
    (tmp_path / "obj/a.jpg").unlink()
    with pytest.raises(InputError, match=r"obj/a\.jpg: No such file"):
        load_dataset(tmp_path)


def test_yolo_applies_exif_orientation_and_declared_voc_size_overrides_it(tmp_path):
    save_rotated_image(write_yolo_dataset(tmp_path / "yolo") / "images/a.jpg")
    row = load_dataset(tmp_path / "yolo").read_image("path")[0]
    assert row["image"].shape == (100, 50, 3)
    np.testing.assert_allclose(row["boxes"], [[20, 30, 30, 70]])
    save_rotated_image(write_files(tmp_path / "voc", {"a.xml": format_voc_annotation(("cat", BOX))}) / "a.jpg")
    assert load_dataset(tmp_path / "voc").read_image("path")[0]["image"].shape == (50, 100, 3)


def test_jpeg_with_a_long_header_is_measured(tmp_path):
    Image.new("RGB", (100, 50)).save(write_yolo_dataset(tmp_path) / "images/a.jpg", icc_profile=bytes(200_000))
    assert get_boxes(load_dataset(tmp_path)) == [[BOX]]


def test_voc_with_decimals_parts_no_size_and_difficult_objects(tmp_path):
    part = f"<part><name>hand</name>{format_voc_object([1, 2, 3, 4])}</part>"
    objects = ("person", [1.5, 2.25, 120, 40], part), ("cat", BOX, "<difficult>1</difficult>")
    files = {
        "Annotations/a.xml": format_voc_annotation(*objects, size=(0, 0), filename="stale.jpg"),
        "SegmentationClass/a.png": None,
    }
    frame = load_dataset(write_files(tmp_path, files | {"JPEGImages/a.jpg": None, "JPEGImages/stale.jpg": None}))
    assert (frame.classes, get_boxes(frame)) == (["cat", "person"], [[[1.5, 2.25, 100, 40]]])
    assert frame.annotations.crowd.tolist() == [False, True]
    assert frame.column("path") == [str(tmp_path / "JPEGImages/a.jpg")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "XML entity"),
        ("<annotation>" + "<a>" * 100_000, "depth in document: 256, line"),
        ("<annotation>\n<object>", "not readable as XML.*line 2"),
        ("<annotations/>", "but is <annotations>"),
        (format_voc_annotation(("cat", [1, 2, "", 4])), "line 2: .*<bndbox/xmax>"),
    ],
    ids=range(5),
)
def test_invalid_voc_file_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"b\.xml.*{cause}"):
        load_dataset(write_files(tmp_path, {"a.xml": format_voc_annotation(), "b.xml": text}))


@pytest.mark.parametrize(
    "table",
    [
        "ymax;Class;xmin;filename;xmax;ymin\r\n35;1.10;40;000123.jpg;60;15\r\n;;;b.jpg;;\r\n",
        "image_id,x,y,width,height,label\n000123,40,15,20,20,1.10\nb,,,,,\n",
    ],
)
def test_csv_columns_match_by_name_and_ids_retain_leading_zeros(tmp_path, table):
    frame = load_dataset(write_files(tmp_path, {"boxes.csv": table, "frames/000123.jpg": None, "frames/b.jpg": None}))
    assert (get_boxes(frame), get_class_names(frame)) == ([[BOX], []], [["1.10"], []])
    assert frame.column("image_id") == ["000123", "b"]
    assert all(map(Path.is_file, map(Path, frame.column("path"))))


def test_csv_split_column_defines_splits(tmp_path):
    table = "file,split,class,x1,y1,x2,y2\na.jpg,train,cat,1,2,3,4\nb.jpg,val,dog,40,15,60,35\n"
    frame = load_dataset(write_files(tmp_path, {"boxes.csv": table, "a.jpg": None, "b.jpg": None}), "val")
    assert (frame.classes, get_boxes(frame)) == (["cat", "dog"], [[BOX]])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a.jpg,1,2,3,4\n\na.jpg,1,2,x,4", "line 4: 'x' is not a number"),
        ("a.jpg,1,2,3,4\na.jpg,#REF!,#REF!,#REF!,#REF!", "line 3: '#REF!' is not a number"),
        ("a.jpg,0.1,0.2,0.3,0.4", "must be in pixels"),
    ],
)
def test_invalid_csv_is_rejected(tmp_path, rows, cause):
    with pytest.raises(InputError, match=rf"boxes\.csv.*{cause}"):
        load_dataset(write_files(tmp_path, {"boxes.csv": f"file,xmin,ymin,xmax,ymax\n{rows}\n"}))


def test_non_dataset_path_is_rejected(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "package.json": {"name": "x"}, "deep.txt": '{"a":' * 2_000_000})
    for path, cause in [
        ("missing", "No such file"),
        (".", "found no annotations"),
        ("a.jpg", "unrecognized file name"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_dataset(tmp_path / path)
    with pytest.raises(InputError, match="nests deeper"):
        DataFrame.from_coco(tmp_path / "deep.txt")


def test_class_names_are_nfc_normalized_and_similar_names_are_reported(tmp_path, caplog):
    objects = [(name, BOX) for name in ("caf\u00e9", "cafe\u0301", "Cat", "cat")]
    assert load_dataset(write_files(tmp_path, {"a.xml": format_voc_annotation(*objects)})).classes == [
        "Cat",
        "caf\u00e9",
        "cat",
    ]
    assert "line 4: 'Cat' and 'cat' are similar" in caplog.text


def test_empty_split_file_is_reported(tmp_path):
    rows = "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,5,5\n"
    write_files(tmp_path, {"images/a.jpg": None, "test_labels.csv": rows, "train_labels.csv": ""})
    with pytest.raises(InputError, match=r"train_labels\.csv.*empty"):
        DataFrame.from_annotations(tmp_path, "train")
    with pytest.raises(InputError, match="train"):
        DataFrame.from_annotations(tmp_path)
