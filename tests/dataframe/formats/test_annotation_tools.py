"""Exports of CVAT, LabelMe, Label Studio, labelImg, Roboflow and VoTT."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import list_splits
from feedframe.dataframe.formats.inspection import inspect_dataset
from feedframe.ops.errors import InputError
from tests.support.dataset_files import (
    BOX,
    ROW,
    YAML,
    build_coco_dataset,
    format_cvat,
    format_cvat_image,
    format_labelme,
    format_voc_annotation,
    get_boxes,
    get_class_names,
    write_files,
    write_yolo_dataset,
)

load_dataset = DataFrame.from_annotations
CVAT_BOX = '<box label="cat" xtl="40" ytl="15" xbr="60" ybr="35"/>'
RECTANGLE = ("cat", "rectangle", [[40, 15], [60, 35]])


def create_rotated_box_files(format_name, degrees):
    """A 30 x 10 box centered on (50, 25)."""
    if format_name == "coco":
        item = {"category_id": 1, "bbox": [35, 20, 30, 10], "segmentation": []}
        return {
            "a.json": build_coco_dataset({1: "cat"}, item | {"attributes": {"occluded": False, "rotation": degrees}})
        }
    if format_name == "voc":
        attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
        return {"a.xml": format_voc_annotation(("cat", [35, 20, 65, 30], f"<attributes>{attribute}</attributes>"))}
    shape = f'<box label="cat" xtl="35" ytl="20" xbr="65" ybr="30" rotation="{degrees}"/>'
    return {"annotations.xml": format_cvat(format_cvat_image("a.jpg", shape))}


@pytest.mark.parametrize("format_name", ["coco", "voc", "cvat"])
@pytest.mark.parametrize("degrees", [0, 30.0, 90, 200.5])
def test_rotated_box_becomes_the_bounds_of_its_corners(tmp_path, format_name, degrees):
    corners = np.array([-15 - 5j, 15 - 5j, 15 + 5j, -15 + 5j]) * np.exp(1j * np.radians(degrees)) + 50 + 25j
    expected = [[corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]]
    write_files(tmp_path, create_rotated_box_files(format_name, degrees) | {"a.jpg": None})
    np.testing.assert_allclose(load_dataset(tmp_path).annotations.boxes, expected)
    [inspected] = inspect_dataset(tmp_path).splits.values()
    np.testing.assert_allclose(inspected.boxes, expected)


@pytest.mark.parametrize(
    "extras",
    [
        {"attributes": {"rotation": "left"}},
        {"attributes": ["rotation"]},
        {"attributes": {"rotation": 45}, "segmentation": [[40, 15, 60, 15, 50, 35]]},
    ],
)
def test_coco_attribute_that_is_not_a_box_rotation_is_ignored(tmp_path, extras):
    assert get_boxes(
        load_dataset(write_files(tmp_path, {"a.json": build_coco_dataset({1: "cat"}, {"category_id": 1} | extras)}))
    ) == [[BOX]]


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": format_voc_annotation(("cat", [60, 35, 40, 15]))},
        {"a.csv": "file,class,xmin,ymin,xmax,ymax\na.jpg,cat,60,15,40,35"},
        {"a.json": format_labelme(("cat", "rectangle", [[40, 35], [60, 15]]))},
        {"classes.txt": "cat", "a.txt": "0 0.5 0.5 -0.2 0.4"},
    ],
    ids=["voc", "csv", "labelme", "yolo"],
)
def test_swapped_corners_are_sorted(tmp_path, files):
    frame = load_dataset(write_files(tmp_path, files | {"a.jpg": None}))
    assert get_boxes(frame) == [[BOX]]
    assert frame[0]["area"].tolist() == [400]


def test_cvat_shapes_become_their_bounds(tmp_path, caplog):
    shapes = [
        '<polygon label="dog" points="1,2;30,4;5,20" group_id="3"/>',
        '<polygon label="dog" points="50,10;70,10;60,40" group_id="3"/>',
        '<mask label="cat" rle="0, 12" left="10" top="20" width="4" height="3"/>',
        '<polyline label="cat" points="1,2;3,4"/><tag label="cat"/><!-- comment -->',
    ]
    images = format_cvat_image("a.jpg", *shapes), format_cvat_image("frame_000001")
    files = {"annotations.xml": format_cvat(*images, labels=("dog", "bird", "cat"))}
    frame = load_dataset(write_files(tmp_path, files | {"images/a.jpg": None, "images/frame_000001.PNG": None}))
    assert (frame.classes, get_class_names(frame)) == (["dog", "bird", "cat"], [["dog", "cat"], []])
    assert get_boxes(frame) == [[[1, 2, 70, 40], [10, 20, 14, 23]], []]
    assert frame[1]["path"] == str(tmp_path / "images/frame_000001.PNG")
    assert "skipped 1 shapes that enclose no area (polyline)" in caplog.text


def test_cvat_rotated_ellipse_bounds_match_pillow(tmp_path):
    rendered = Image.new("L", (1000, 500))
    ImageDraw.Draw(rendered).ellipse([300, 200, 700, 300], fill=255)
    shape = '<ellipse label="cat" cx="50" cy="25" rx="20" ry="5" rotation="40"/>'
    write_files(tmp_path, {"a.xml": format_cvat(format_cvat_image("a.jpg", shape))})
    expected = np.array(rendered.rotate(-40).getbbox()) / 10
    np.testing.assert_allclose(load_dataset(tmp_path / "a.xml")[0]["boxes"], [expected], atol=0.2)  # Two drawn pixels.


def test_cvat_project_subsets_are_splits_with_separate_image_directories(tmp_path):
    images = [format_cvat_image("a.jpg", CVAT_BOX, subset=name) for name in ("Train", "Validation", "night")]
    files = {"images/Train/a.jpg": None, "images/Validation/a.jpg": None}
    write_files(tmp_path, files | {"annotations.xml": format_cvat(*images)})
    assert list_splits(tmp_path) == ["Train", "Validation", "night"]
    assert load_dataset(tmp_path, "val").column("path") == [str(tmp_path / "images/Validation/a.jpg")]
    with pytest.raises(InputError, match=r"night/a\.jpg.*No such file"):
        load_dataset(tmp_path, "night").read_image("path")[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_cvat('<track id="0" label="cat"/>'), 'export "CVAT for images"'),
        (format_cvat(format_cvat_image("a.jpg", '<box label="cat" xtl="1"/>')), "line 2: .* no ytl"),
        (format_cvat(format_cvat_image("a.jpg", CVAT_BOX))[:-5], "not readable as XML"),
        (format_cvat(), "has none"),
    ],
    ids=["video", "incomplete box", "truncated", "no images"],
)
def test_invalid_cvat_file_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"annotations\.xml.*{cause}"):
        load_dataset(write_files(tmp_path, {"annotations.xml": text}))


def test_labelme_shapes_become_their_bounds(tmp_path):
    content = format_labelme(
        ("cat", "circle", [[20, 20], [23, 24]]),
        ("dog", "polygon", [[1, 2], [30, 4], [5, 20]], {"group_id": 0}),
        ("dog", None, [[50, 10], [70, 10], [60, 40]], {"group_id": 0}),
        ("dog", "mask", [[10, 20], [13, 22]]),
        ("nose", "point", [[5, 5]]),
        ("__ignore__", "polygon", [[1, 2], [30, 4], [5, 20]]),
        (*RECTANGLE, {"difficult": True}),
        image_path="..\\images\\a.jpg",
    )
    files = {"labels/a.json": content, "labels/notes.json": {"author": "x"}, "images/a.jpg": None}
    frame = load_dataset(write_files(tmp_path, files), crowd=True)
    assert get_boxes(frame) == [[[15, 15, 25, 25], [1, 2, 70, 40], [10, 20, 14, 23], BOX]]
    assert (frame.classes, frame.annotations.difficult.tolist()) == (["cat", "dog"], [False] * 3 + [True])
    assert frame.column("path") == [str(tmp_path / "images/a.jpg")]


def test_labelme_directories_are_splits_and_a_truncated_file_is_rejected(tmp_path):
    for split in ("train", "test"):
        write_files(tmp_path / split, {"a.json": format_labelme(RECTANGLE, image_path="../old/a.jpg"), "a.jpg": None})
    assert load_dataset(tmp_path, "test").column("path") == [str(tmp_path / "test/a.jpg")]
    with pytest.raises(InputError, match=r"b\.json is cut off"):
        load_dataset(write_files(tmp_path, {"train/b.json": '{"version": "5.'}), "train")


@pytest.mark.parametrize("encoding", ["GBK", "Shift_JIS", "Big5", "UTF-16", "UTF-32", "UTF-32BE"])
@pytest.mark.parametrize("format_name", ["voc", "cvat"])
def test_xml_is_read_in_its_declared_encoding(tmp_path, format_name, encoding):
    text = (
        format_voc_annotation(("cat", BOX))
        if format_name == "voc"
        else format_cvat(format_cvat_image("a.jpg", CVAT_BOX))
    )
    content = f'<?xml version="1.0" encoding="{encoding}"?>{text.replace("cat", "山羊")}'.encode(encoding)
    assert get_class_names(load_dataset(write_files(tmp_path, {"a.xml": content, "a.jpg": None}))) == [["山羊"]]


def test_external_xml_entity_is_rejected_without_being_read(tmp_path):
    doctype = f'<!DOCTYPE annotation [<!ENTITY name SYSTEM "{tmp_path}/name.txt">]>'
    with pytest.raises(InputError, match="entities are not expanded"):
        load_dataset(
            write_files(tmp_path, {"name.txt": "cat", "a.xml": doctype + format_voc_annotation(("&name;", BOX))})
        )


@pytest.mark.parametrize(
    "directory", ["..\\..\\label-studio\\label-studio\\media\\upload\\4\\", "images\\1/", "/data/upload/1/"]
)
@pytest.mark.parametrize("images", [None, ".", "images"])
def test_label_studio_coco_paths_resolve_to_the_exported_images(tmp_path, directory, images):
    content = build_coco_dataset({0: "cat"}, {"category_id": 0})
    content["images"][0]["file_name"] = f"{directory}90fbb0c7-a.jpg"
    write_files(tmp_path, {"result.json": content, "images/90fbb0c7-a.jpg": None})
    frame = load_dataset(tmp_path, images=images and tmp_path / images)
    assert frame.column("path") == [str(tmp_path / "images/90fbb0c7-a.jpg")]


def test_coco_dataset_with_scores_is_accepted(tmp_path):
    write_files(tmp_path, {"a.json": build_coco_dataset({1: "cat"}, {"category_id": 1, "score": 0.9}), "a.jpg": None})
    assert get_boxes(load_dataset(tmp_path)) == [[BOX]]


def test_truncated_coco_split_is_rejected_instead_of_skipped(tmp_path):
    write_files(tmp_path, {"test.json": build_coco_dataset({1: "cat"}), "train.json": '{"annotations": [{"id": 1'})
    with pytest.raises(InputError, match=r"train\.json is cut off"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("image", "labels", "class_list"),
    [
        ("{}", "{}", "_darknet.labels"),
        ("{}", "{}", "classes.txt"),
        ("{}/images", "{}/labels", "classes.txt"),
        ("images/{}", "labels/{}", "classes.txt"),
    ],
)
def test_class_lists_are_applied_per_split(tmp_path, image, labels, class_list):
    for split, names in (("train", "cat\ndog"), ("valid", "bird\ncat")):
        write_files(tmp_path / labels.format(split), {class_list: names, "a.txt": ROW})
        write_files(tmp_path / image.format(split), {"a.jpg": None})
    assert list_splits(tmp_path) == ["train", "valid"]
    train, val = load_dataset(tmp_path, "train"), load_dataset(tmp_path, "val")
    assert train.classes == val.classes == ["cat", "dog", "bird"]
    assert (get_class_names(train), get_class_names(val), get_boxes(val)) == ([["dog"]], [["cat"]], [[BOX]])


def test_split_without_a_class_list_uses_the_only_existing_list(tmp_path):
    for split in ("train", "test"):
        write_files(tmp_path / split, {"a.jpg": None, "a.txt": ROW})
    write_files(tmp_path, {"train/classes.txt": "cat\ndog", "docs/plot.png": None})
    assert (list_splits(tmp_path), get_class_names(load_dataset(tmp_path, "test"))) == (["train", "test"], [["dog"]])
    with pytest.raises(InputError, match=r"test has no classes\.txt"):
        load_dataset(write_files(tmp_path, {"val/classes.txt": "dog\ncat"}), "test")


def test_class_list_outside_the_image_directory_requires_the_images_argument(tmp_path):
    write_files(tmp_path, {"output/classes.txt": "cat\ndog", "output/a.txt": ROW, "frames/a.jpg": None})
    with pytest.raises(InputError, match="images="):
        list_splits(tmp_path / "output")
    assert list_splits(tmp_path / "output", images=tmp_path / "frames") == ["all"]
    assert get_boxes(load_dataset(tmp_path / "output", images=tmp_path / "frames")) == [[BOX]]


@pytest.mark.parametrize(
    "lists",
    [
        {
            "ImageSets/Main/big_cat_train.txt": "a 1.jpg 1\r\nb.jpg -1",
            "ImageSets/Main/dog_train.txt": "a 1.jpg -1\r\nb.jpg 1",
            "ImageSets/Main/big_cat_val.txt": "c.jpg 1",
            "ImageSets/Main/dog_val.txt": "c.jpg -1",
        },
        {"ImageSets/train.txt": "a 1\nb", "ImageSets/val.txt": "c"},
        {"train.txt": "JPEGImages/a 1.jpg\nJPEGImages/b.jpg", "val.txt": "JPEGImages/c.jpg"},
        {
            "train.txt": "JPEGImages/a 1.jpg Annotations/a 1.xml\nJPEGImages/b.jpg Annotations/b.xml",
            "val.txt": "JPEGImages/c.jpg Annotations/c.xml",
        },
    ],
    ids=["vott", "no Main", "root", "pairs"],
)
def test_voc_split_lists_are_found(tmp_path, lists):
    for stem in ("a 1", "b", "c"):
        annotation = format_voc_annotation(("big_cat", BOX), filename=f"{stem}.jpg")
        write_files(tmp_path, {f"Annotations/{stem}.xml": annotation, f"JPEGImages/{stem}.jpg": None})
    assert list_splits(write_files(tmp_path, lists)) == ["train", "val"]
    assert [load_dataset(tmp_path, split).column("image_id") for split in ("train", "val")] == [["a 1", "b"], ["c"]]


def test_splits_under_a_training_data_directory_are_not_merged(tmp_path):
    write_files(
        tmp_path, {f"training_data/{split}/a.xml": format_voc_annotation(("cat", BOX)) for split in ("train", "test")}
    )
    assert list_splits(tmp_path) == ["train", "test"]


@pytest.mark.parametrize("geometry", ["0.5 0.5 0.2 0.4", "0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7"])
@pytest.mark.parametrize("extras", [["0.87", "1"], ["7", "0", "-1"], ["0.95 0", "0.95 1", "0.95 2"], ["0.95 -1"]])
def test_yolo_score_and_track_id_columns_are_skipped(tmp_path, geometry, extras):
    rows = "".join(f"1 {geometry} {extra}\n" for extra in extras)
    assert get_boxes(load_dataset(write_yolo_dataset(tmp_path, rows))) == [[BOX] * len(extras)]


def test_yolo_row_ambiguous_between_triangle_and_track_id_0_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 1.*triangle.*track id 0"):
        load_dataset(write_yolo_dataset(tmp_path, ROW.strip() + " 0.95 0"))


@pytest.mark.parametrize(
    "annotations",
    [
        {"a.json": format_labelme(("cat", "rectangle", [BOX[:2], BOX[2:]]))},
        {"annotations.xml": format_cvat(format_cvat_image("a.jpg", CVAT_BOX))},
    ],
    ids=["LabelMe", "CVAT"],
)
def test_class_list_without_label_files_does_not_take_precedence(tmp_path, annotations):
    assert get_boxes(load_dataset(write_files(tmp_path, {"a.jpg": None, "classes.txt": "cat\n"} | annotations))) == [
        [BOX]
    ]


def test_yolo_triangle_ending_in_1_is_a_polygon_if_other_rows_are(tmp_path):
    rows = "0 0.1 0.2 0.5 0.1 0.3 1\n0 0.1 0.2 0.5 0.1 0.3 0.8"
    assert get_boxes(load_dataset(write_yolo_dataset(tmp_path, rows))) == [[[10, 5, 50, 50], [10, 5, 50, 40]]]


def test_yolo_pose_row_may_end_with_a_score(tmp_path):
    write_yolo_dataset(tmp_path, ROW.strip() + " 0.4 0.4 2 0.9", **{"data.yaml": YAML + "kpt_shape: [1, 3]"})
    assert get_boxes(load_dataset(tmp_path)) == [[BOX]]


@pytest.mark.parametrize(
    ("extras", "cause"),
    [("0.9 1", "either a triangle or"), ("45.5", "neither a score nor"), ("0.4 0.4 2", "kpt_shape")],
)
def test_ambiguous_yolo_columns_are_rejected(tmp_path, extras, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 1: .*{cause}"):
        load_dataset(write_yolo_dataset(tmp_path, f"{ROW.strip()} {extras}"))


def test_labeled_images_of_uncommon_types_are_read_or_rejected(tmp_path):
    files = {"images/b.jp2": None, "labels/b.txt": ROW, "images/a.dng": b"raw", "images/unlabeled.heic": b"?"}
    frame = load_dataset(write_yolo_dataset(tmp_path, **files))
    assert get_boxes(frame) == [[BOX], [BOX]]
    assert frame.read_image("path")[1]["image"].shape == (50, 100, 3)
    with pytest.raises(InputError, match=r"c\.heic: not an image in a known format"):
        load_dataset(write_files(tmp_path, {"images/c.heic": b"?", "labels/c.txt": ROW}))


def test_voc_image_of_an_uncommon_type_is_found(tmp_path):
    write_files(
        tmp_path, {"Annotations/a.xml": format_voc_annotation(("cat", BOX), filename="a.jp2"), "JPEGImages/a.jp2": None}
    )
    assert load_dataset(tmp_path).column("path") == [str(tmp_path / "JPEGImages/a.jp2")]


def test_darknet_data_values_may_be_quoted_commented_or_empty(tmp_path):
    settings = 'classes = 2  # cat and dog\ntrain = "train.txt"\nnames =\n'
    write_files(tmp_path, {"obj.data": settings, "train.txt": "a.jpg", "a.jpg": None, "a.txt": ROW})
    assert get_class_names(load_dataset(tmp_path)) == [["1"]]
