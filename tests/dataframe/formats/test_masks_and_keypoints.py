"""Reading and writing the masks and keypoints of COCO and YOLO datasets."""

import json

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from feedframe.dataframe import DataFrame
from feedframe.dataframe.values.keypoints import find_flip_pairs
from feedframe.ops import InputError
from tests.support.dataset_files import (
    ROW,
    YAML,
    build_coco_dataset,
    format_voc_annotation,
    write_files,
    write_yolo_dataset,
)
from tests.support.shape_datasets import HEIGHT, WIDTH, decode_segmentation, encode_mask, write_shape_dataset

SQUARE = [40, 15, 60, 15, 60, 35, 40, 35]
SEGMENT_ROW = "0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7\n"
POSE_YAML = YAML + "kpt_shape: [2, 3]\n"


def write_coco_objects(root, *objects, category=None, image=None):
    dataset = build_coco_dataset({1: "cat"}, *({"category_id": 1} | item for item in objects))
    dataset["categories"][0] |= category or {}
    dataset["images"][0] |= image or {}
    return write_files(root, {"a.json": dataset, "a.jpg": None}) / "a.json"


def create_rectangle_mask(left=40, top=15, right=60, bottom=35):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:bottom, left:right] = True
    return mask


def assert_columns_equal(actual, expected, name, **tolerances):
    for actual_row, expected_row in zip(actual.select(name), expected.select(name), strict=True):
        np.testing.assert_allclose(actual_row[name], expected_row[name], **tolerances)


def test_coco_masks_equal_those_of_pycocotools(data):
    path = data / "coco/instances_val2017.json"
    truth = COCO(path)
    for row in DataFrame.from_coco(path, data / "coco/val2017", masks=True, crowd=True).take(40):
        for mask, item in zip(row["masks"], truth.imgToAnns[row["image_id"]], strict=True):
            assert np.array_equal(mask, decode_segmentation(item["segmentation"], mask.shape))


def test_random_polygons_and_both_rle_encodings_equal_those_of_pycocotools(tmp_path):
    rng = np.random.default_rng(0)
    # The polygons intersect themselves and extend beyond the image.
    polygons = [[rng.uniform(0, 120, 2 * rng.integers(3, 9)).round(index % 3).tolist()] for index in range(300)]
    rles = [encode_mask(rng.random((HEIGHT, WIDTH)) < density) for density in (0, 0.001, 0.5, 0.999, 1)]
    segmentations = [*polygons, *rles, {"size": [HEIGHT, WIDTH], "counts": [0, 70, 4900, 30]}]
    path = write_coco_objects(tmp_path, *({"segmentation": value} for value in segmentations))
    expected = np.array(list(map(decode_segmentation, segmentations)))
    np.testing.assert_array_equal(DataFrame.from_coco(path, masks=True)[0]["masks"], expected, strict=True)


def test_objects_without_a_mask_are_omitted_with_a_warning(tmp_path, caplog):
    objects = [{}, {"segmentation": [[1, 2, 3, 4]]}, {"segmentation": SQUARE}, {"segmentation": []}]
    row = DataFrame.from_coco(write_coco_objects(tmp_path, *objects), masks=True)[0]
    assert np.array_equal(row["masks"], [create_rectangle_mask()]) and len(row["labels"]) == 1
    assert "without a mask are left out (3 of 4)" in caplog.text


@pytest.mark.parametrize(
    ("image", "options", "scale"),
    [
        ({"height": 0, "width": 0}, {}, 1),
        ({"height": 100, "width": 200}, {"size_mismatch": "rescale"}, 2),
        ({"height": 100, "width": 200}, {"size_mismatch": "ignore"}, 1),
    ],
)
def test_masks_and_keypoints_follow_the_size_policy(tmp_path, image, options, scale):
    polygon = {"segmentation": [[scale * value for value in SQUARE]], "keypoints": [40 * scale, 15 * scale, 1]}
    rle = {"segmentation": encode_mask(np.kron(create_rectangle_mask(), np.ones((scale, scale))))}
    path = write_coco_objects(
        tmp_path, polygon, *([rle] if options != {"size_mismatch": "ignore"} else []), image=image
    )
    frame = DataFrame.from_coco(path, masks=True, keypoints=True, **options)
    frame.to_coco(tmp_path / "output.json")
    for row in (frame[0], DataFrame.from_coco(tmp_path / "output.json", masks=True, keypoints=True)[0]):
        assert (row["masks"] == create_rectangle_mask()).all()
        assert row["keypoints"][0].tolist() == [[40, 15, 1]]


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "only boxes"),
        ([[1, 2, 3, 4, 5]], "x, y pairs"),
        ([[1, 2], [3, 4], [5, 9]], "list of points"),
        ([[1, 2, 3, 4, 5, 1e30]], r'annotations\[0\] has an invalid "segmentation"'),
        ("abc", "invalid"),
        ({"size": [50, 100], "counts": [10, 20]}, "total 30 pixels"),
        ({"size": [50, 100], "counts": "é~"}, "not a compressed RLE"),
        ({"size": [50, 100], "counts": ""}, "not a compressed RLE"),
        ({"size": [100, 50], "counts": [10, 4990]}, r"size \[100, 50\], but its image"),
        ({"size": [100_000, 100_000], "counts": [1]}, "1,073,741,824 pixels"),
    ],
)
def test_invalid_segmentation_is_rejected_only_if_masks_are_read(tmp_path, segmentation, message):
    path = write_coco_objects(tmp_path, {"segmentation": segmentation})
    assert len(DataFrame.from_coco(path)[0]["boxes"]) == 1
    with pytest.raises(InputError, match=message):
        DataFrame.from_coco(path, masks=True)


def test_coco_keypoints_have_names_skeleton_and_flip_pairs(tmp_path):
    item = write_shape_dataset(tmp_path)["annotations"][0]
    frame = DataFrame.from_annotations(tmp_path, keypoints=True)
    assert frame.keypoint_schema == (("nose", "left_eye", "right_eye"), ((0, 1), (0, 2)), ((1, 2),))
    expected = np.reshape(item["keypoints"], (3, 3))[[0, 2, 1]] * (-1, 1, 1) + (WIDTH, 0, 0)
    flipped = frame.read_image("path").with_keypoints("image").random_flip("image", 1)
    np.testing.assert_allclose(flipped[0]["keypoints"][0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["LEye", "Neck", "REye"], ((0, 2),)),
        (["front right paw", "rear left paw", "front left paw", "rear right paw"], ((0, 2), (1, 3))),
        (["ear_l", "lip", "rip", "ear_r"], ((0, 3),)),
        (["1", "2"], ()),
    ],
)
def test_flip_pairs_follow_from_sides_in_names(names, expected):
    assert find_flip_pairs(names) == expected


@pytest.mark.parametrize(
    ("item", "category", "message"),
    [
        ({}, {}, "has no keypoints"),
        ({"keypoints": [1, 2, 3, 4]}, {"keypoints": ["a", "b"]}, "4 keypoint values"),
        ({"keypoints": [1, 2, 2]}, {"keypoints": ["a"], "skeleton": [[1, 2]]}, "beyond the 1 names"),
        ({"keypoints": [1, 2, 2] * 1001}, {}, "limit is 1,000"),
    ],
)
def test_invalid_coco_keypoints_are_rejected(tmp_path, item, category, message):
    with pytest.raises(InputError, match=message):
        DataFrame.from_coco(write_coco_objects(tmp_path, item, category=category), keypoints=True)


def test_yolo_segment_rows_become_masks(tmp_path):
    write_yolo_dataset(tmp_path, SEGMENT_ROW + ROW + "1 0 0 1 0 0 1 0.9\n")
    row = DataFrame.from_annotations(tmp_path, masks=True)[0]
    assert np.array_equal(row["masks"], [create_rectangle_mask(), decode_segmentation([[0, 0, 100, 0, 0, 50]])])
    np.testing.assert_allclose(row["area"], [400, 2500])


@pytest.mark.parametrize(("shape", "points"), [("[2, 3]", "0.1 0.2 2 0 0 0"), ("[2, 2]", "0.1 0.2 -1 -1")])
def test_yolo_pose_rows_become_keypoints(tmp_path, shape, points):
    config = f"{YAML}kpt_shape: {shape}\nflip_idx: [1, 0]\nkpt_names:\n  0: [a, b]\n"
    write_yolo_dataset(tmp_path, f"{ROW.strip()} {points}\n", **{"data.yaml": config})
    frame = DataFrame.from_annotations(tmp_path, keypoints=True)
    assert frame[0]["keypoints"].tolist() == [[[10, 10, 2], [0, 0, 0]]]
    assert frame.keypoint_schema == (("a", "b"), (), ((0, 1),))


@pytest.mark.parametrize(
    ("config", "rows", "options", "message"),
    [
        (YAML, ROW, {"keypoints": True}, "kpt_shape"),
        (YAML, ROW, {"masks": True}, "only boxes"),
        (YAML, ROW, {"masks": "masks"}, "True or False"),
        (POSE_YAML, ROW, {"masks": True, "keypoints": True}, "either a polygon or keypoints"),
        (POSE_YAML, ROW, {"keypoints": True}, "line 1: kpt_shape requires"),
        (POSE_YAML, f"\n{ROW.strip()} 30 20 2 0 0 0", {"keypoints": True}, "line 2: the keypoints look like pixels"),
        (POSE_YAML + "flip_idx: [1, 1]", ROW, {"keypoints": True}, "flip_idx must swap"),
    ],
)
def test_invalid_yolo_shapes_are_rejected(tmp_path, config, rows, options, message):
    with pytest.raises(InputError, match=message):
        DataFrame.from_annotations(write_yolo_dataset(tmp_path, rows, **{"data.yaml": config}), **options)


def test_other_formats_reject_masks(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.xml": format_voc_annotation(("cat", [1, 2, 3, 4]))})
    with pytest.raises(InputError, match="masks=True needs COCO or YOLO"):
        DataFrame.from_annotations(tmp_path, masks=True)


@pytest.mark.parametrize("edited_column", [None, "labels", "masks", "keypoints"])
def test_to_coco_writes_masks_and_keypoints(tmp_path, edited_column):
    dataset = write_shape_dataset(tmp_path)
    frame = DataFrame.from_coco(tmp_path / "a.json", masks=True, keypoints=True)
    (frame.map(np.copy, edited_column) if edited_column else frame).to_coco(tmp_path / "output.json")
    output = json.loads((tmp_path / "output.json").read_text())
    assert output["categories"] == dataset["categories"]
    originals = sorted(dataset["annotations"], key=lambda item: item["image_id"])
    for actual, expected in zip(output["annotations"], originals, strict=True):
        assert np.array_equal(*(decode_segmentation(item["segmentation"]) for item in (actual, expected)))
        assert actual["keypoints"] == pytest.approx(expected["keypoints"], abs=1e-4) and actual["num_keypoints"] == 3
        if edited_column != "masks" and isinstance(expected["segmentation"], list):
            assert actual["segmentation"] == expected["segmentation"]


def test_to_coco_omits_dropped_columns_and_rejects_masks_of_another_size(tmp_path):
    write_shape_dataset(tmp_path)
    frame = DataFrame.from_coco(tmp_path / "a.json", masks=True, keypoints=True)
    frame.drop("masks", "keypoints").to_coco(tmp_path / "output.json")
    assert not any(key in (tmp_path / "output.json").read_text() for key in ("segmentation", "keypoints"))
    with pytest.raises(InputError, match=r"masks of size \(25, 100\)"):
        frame.map(lambda masks: masks[:, ::2], "masks").to_coco(tmp_path / "output.json")


def test_to_yolo_preserves_parts_and_holes_in_one_polygon(tmp_path):
    write_shape_dataset(tmp_path / "coco", 12)
    frame = DataFrame.from_annotations(tmp_path / "coco", masks=True)
    frame.to_yolo(tmp_path / "yolo")
    actual = {row["image_id"]: row["masks"] for row in DataFrame.from_annotations(tmp_path / "yolo", masks=True)}
    for row in frame:
        # Seven decimals can move a vertex across a rounding boundary of the subpixel grid.
        assert (actual[str(row["image_id"])] != row["masks"]).sum(axis=(1, 2)).max(initial=0) <= 4


def test_to_yolo_writes_pose_rows(tmp_path):
    write_shape_dataset(tmp_path / "coco")
    frame = DataFrame.from_annotations(tmp_path / "coco", masks=True, keypoints=True)
    with pytest.raises(InputError, match="both a mask and keypoints"):
        frame.to_yolo(tmp_path / "yolo")
    frame.drop("masks").to_yolo(tmp_path / "yolo")
    with pytest.raises(InputError, match="keypoints of its existing splits differ"):
        frame.drop("keypoints").to_yolo(tmp_path / "yolo", "val")
    config = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())
    assert (config["kpt_shape"], config["flip_idx"]) == ([3, 3], [0, 2, 1])
    exported = DataFrame.from_annotations(tmp_path / "yolo", keypoints=True)
    assert exported.keypoint_schema == frame.keypoint_schema
    assert_columns_equal(exported, frame, "keypoints", atol=1e-4)
