import codecs
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from feedframe.dataframe.formats.coco import read_coco
from feedframe.ops.errors import InputError


@pytest.fixture
def content():
    """A minimal COCO file, without info, sizes, annotation ids, area or iscrowd."""
    return {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 3, "file_name": "b.jpg"}],
        "categories": [{"id": 90, "name": "toothbrush"}, {"id": 1, "name": "person"}],
        "annotations": [
            {"image_id": 3, "category_id": 90, "bbox": [10, 20, 30, 40]},
            {"image_id": 7, "category_id": 1, "bbox": [1, 2, 3, 4]},
        ],
    }


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        path = tmp_path / "labels.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_coco(path, tmp_path)

    return write_and_read


@pytest.mark.parametrize("name", ["coco/instances_val2017.json", "cocoeval/voc100_gt.json"])
def test_annotations_match_pycocotools(data, name):
    actual, expected = read_coco(data / name), COCO(data / name)
    assert actual.list_image_ids() == list(expected.imgs)
    assert dict(zip(actual.category_ids, actual.classes, strict=True)) == {
        id_: category["name"] for id_, category in expected.cats.items()
    }
    for index, image in enumerate(expected.imgs.values()):
        objects = expected.imgToAnns[image["id"]]
        rows = slice(*actual.offsets[index : index + 2])
        assert Path(actual.paths[index].as_py()).name == image["file_name"]
        assert actual.sizes[index].tolist() == [image["height"], image["width"]]
        boxes = [item["bbox"] for item in objects]
        assert actual.boxes[rows].tolist() == [[x, y, x + width, y + height] for x, y, width, height in boxes]
        assert [actual.category_ids[label] for label in actual.labels[rows]] == [
            item["category_id"] for item in objects
        ]
        assert actual.area[rows].tolist() == [item["area"] for item in objects]
        assert actual.crowd[rows].tolist() == [item["iscrowd"] for item in objects]


def test_optional_keys_have_defaults_and_objects_are_grouped_by_image(read_content, content):
    annotations = read_content(content)
    assert (annotations.classes, annotations.category_ids) == (("person", "toothbrush"), (1, 90))
    assert annotations.offsets.tolist() == [0, 1, 2]
    assert annotations.boxes.tolist() == [[1, 2, 4, 6], [10, 20, 40, 60]]
    assert annotations.labels.tolist() == [0, 1]
    assert annotations.area.tolist() == [12, 1200]
    assert annotations.crowd.tolist() == [False, False]
    assert annotations.sizes.tolist() == [[0, 0], [0, 0]]


def test_declared_area_of_zero_is_preserved(read_content, content):
    content["annotations"][0] |= {"id": 0, "area": 0}
    content["annotations"][1] |= {"id": 0, "area": None}
    assert read_content(content).area.tolist() == [12, 0]


def test_coco_reader_coerces_numeric_strings_and_floats(read_content, content):
    content["images"][0] |= {"id": 7.0, "width": 640.0, "height": "480"}
    content["annotations"][0] |= {"image_id": "3", "category_id": 90.0, "iscrowd": True}
    content["annotations"][1] |= {"bbox": ["1.5", 2, 3, 4], "iscrowd": "0"}
    content["annotations"].append({"image_id": 3, "category_id": 1, "bbox": [0, 0, 1, 1], "iscrowd": 0.0})
    content["categories"][1]["id"] = "1"
    annotations = read_content(content)
    assert annotations.classes == ("person", "toothbrush")
    assert annotations.image_ids.tolist() == [7, 3]
    assert annotations.sizes[0].tolist() == [480, 640]
    assert annotations.boxes[0].tolist() == [1.5, 2, 4.5, 6]
    assert annotations.crowd.tolist() == [False, True, False]


def test_bom_and_crlf_are_accepted(read_content, content):
    content["categories"][0]["name"] = "칫솔"
    text = json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert read_content(codecs.BOM_UTF8 + text.encode()).classes == ("person", "칫솔")


@pytest.mark.parametrize("ids", [["007", "7"], [2**63 - 1, 2**63 - 2], [2**64 - 1, 0], [-1, 0]])
def test_ids_are_opaque(read_content, content, ids):
    for image, item, id_ in zip(content["images"], content["annotations"], ids, strict=True):
        image["id"] = item["image_id"] = id_
    annotations = read_content(content)
    assert annotations.list_image_ids() == ids
    assert annotations.labels.tolist() == [1, 0]


def test_images_without_objects_are_retained(read_content, content):
    content["images"].insert(1, {"id": 5, "file_name": "empty.jpg"})
    assert read_content(content).offsets.tolist() == [0, 1, 1, 2]


def test_file_without_annotations_is_background_and_logs_a_warning(read_content, content, caplog):
    del content["annotations"]
    annotations = read_content(content)
    assert (annotations.offsets.tolist(), annotations.boxes.shape) == ([0, 0, 0], (0, 4))
    assert 'no "annotations"' in caplog.text


@pytest.mark.parametrize("area", [None, -6])
def test_negative_bbox_size_means_swapped_corners(read_content, content, area):
    content["annotations"][1] |= {"bbox": [5, 5, -2, 3], "area": area}
    annotations = read_content(content)
    assert (annotations.boxes[0].tolist(), annotations.area[0]) == ([3, 5, 5, 8], 6)


def test_roboflow_placeholder_category_is_dropped(data):
    expected = json.loads((data / "datasets/expected.json").read_text())["roboflow_coco_chess"]
    for split, counts in expected["splits"].items():
        annotations = read_coco(data / "datasets/roboflow_coco_chess" / split / "_annotations.coco.json")
        assert list(annotations.classes) == expected["class_names"][1:]
        assert (len(annotations), len(annotations.boxes)) == (counts["images"], counts["boxes"])
        assert all(Path(path).is_file() for path in annotations.paths.to_pylist())


@pytest.mark.parametrize(
    ("first_parent", "second_parent", "used_id"),
    [("none", "person", 0), ("none", "none", 1), ("person", "person", 1)],
    ids=["has objects", "is not a parent", "has a supercategory"],
)
def test_non_placeholder_category_0_is_retained(read_content, content, first_parent, second_parent, used_id):
    content["categories"] = [
        {"id": 0, "name": "person", "supercategory": first_parent},
        {"id": 1, "name": "rider", "supercategory": second_parent},
    ]
    for item in content["annotations"]:
        item["category_id"] = used_id
    assert read_content(content).classes == ("person", "rider")


@pytest.mark.parametrize(
    ("file", "directory"),
    [
        ("train/_annotations.coco.json", "train"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations/instances_default.json", "images"),
        ("instances_val2017.json", "val2017"),
        ("labels.json", "data"),
    ],
)
def test_images_are_resolved_in_conventional_layouts(tmp_path, monkeypatch, content, file, directory):
    image = tmp_path / directory / "b.jpg"  # The first image is missing.
    for path in (image, tmp_path / file):
        path.parent.mkdir(parents=True, exist_ok=True)
    image.touch()
    (tmp_path / file).write_text(json.dumps(content))
    monkeypatch.chdir((tmp_path / file).parent)
    assert read_coco(Path(file).name).paths[1].as_py() == str(image)


def test_absolute_and_windows_file_names_are_resolved(read_content, content, tmp_path):
    content["images"][0]["file_name"] = "day 1\\a.jpg"
    content["images"][1]["file_name"] = "/frames/b.jpg"
    assert read_content(content).paths.to_pylist() == [str(tmp_path / "day 1/a.jpg"), "/frames/b.jpg"]


def test_missing_file_or_directory_is_reported(tmp_path, content):
    path = tmp_path / "labels.json"
    with pytest.raises(InputError, match=r"labels\.json: No such file"):
        read_coco(path)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="frames is not a directory"):
        read_coco(path, tmp_path / "frames")


def test_truncation_at_any_offset_is_reported(read_content, content):
    encoded = json.dumps(content).encode()
    for length in range(len(encoded)):
        with pytest.raises(InputError, match=r"labels\.json is cut off"):
            read_content(encoded[:length])


@pytest.mark.parametrize(
    ("invalid_content", "cause"),
    [
        (b'[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]', "results file"),
        (b'{"shapes": []}', "not a COCO instances file.*`images`"),
        (b"<annotation/>", "not valid UTF-8 JSON"),
        ('{"images": [{"id": 1, "file_name": "é.jpg"}]}'.encode("latin-1"), "not valid UTF-8 JSON"),
    ],
)
def test_non_coco_file_is_rejected(read_content, invalid_content, cause):
    with pytest.raises(InputError, match=rf"labels\.json.*{cause}"):
        read_content(invalid_content)


@pytest.mark.parametrize(
    ("key", "overrides", "cause"),
    [
        ("annotations", {"image_id": 8}, r"annotations\[1\] has image_id 8"),
        ("annotations", {"category_id": 2}, r"annotations\[1\] has category_id 2"),
        ("annotations", {"bbox": []}, r"annotations\[1\]\.bbox"),
        ("annotations", {"bbox": [0, 0, "nan", 1]}, r"annotations\[1\] is not finite"),
        ("annotations", {"bbox": [0, 0, np.nan, 1]}, "not valid UTF-8 JSON.*line 1 at 'NaN"),
        ("images", {"id": 7}, "image id 7 is declared 2 times"),
        ("categories", {"id": 90}, "category id 90 is declared 2 times"),
    ],
)
def test_invalid_record_is_reported(read_content, content, key, overrides, cause):
    content[key][1] |= overrides
    with pytest.raises(InputError, match=rf"labels\.json.*{cause}"):
        read_content(content)
