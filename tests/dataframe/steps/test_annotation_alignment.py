"""Annotations that would not match their image are rejected."""

import io
import os

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.support.frame_fixtures import build_detection_frame


def create_frame(mask_size=(20, 40)):
    Image.new("L", mask_size[::-1], 1).save(file := io.BytesIO(), "PNG")
    return DataFrame(
        {
            "image": np.zeros((1, 20, 40, 3), np.uint8),
            "boxes": [[[2, 2, 6, 8]]],
            "keypoints": np.ones((1, 1, 2, 3)),
            "masks": [np.ones((1, *mask_size), bool)],
            "file": [file.getvalue()],
        }
    )


TRANSFORMS = {
    "resize": lambda frame: frame.resize("image", 10),
    "letterbox": lambda frame: frame.letterbox("image", 32),
    "same size": lambda frame: frame.center_crop("image", 10).resize("image", (20, 40)),
    "cache": lambda frame: frame.cache("image", max_side=20),
    "map": lambda frame: frame.resize("image", 10).map(np.copy, "image"),
    "random map": lambda frame: frame.random_flip("image").map(np.copy, "image").map(np.copy, "image"),
    "concat": lambda frame: frame.resize("image", 10).concat(frame),
    "rename": lambda frame: frame.resize("image", 10, into="small").drop("image").rename(small="image"),
}
BINDINGS = {
    "boxes": lambda frame: frame.with_boxes("image"),
    "keypoints": lambda frame: frame.with_keypoints("image"),
    "masks": lambda frame: frame.with_masks("image"),
    "mask": lambda frame: frame.read_mask("file"),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", BINDINGS)
def test_source_annotations_are_rejected_after_a_transform(transform, name):
    frame = TRANSFORMS[transform](create_frame())
    with pytest.raises(InputError, match=f"'{name}' would not fit 'image'.*before that step"):
        BINDINGS[name](frame).batch(1)[0]


def test_mask_is_rejected_after_a_map_that_resizes():
    frame = create_frame().random_hsv("image").map(lambda image: image[::2, ::2], "image")
    with pytest.raises(InputError, match="'mask' would not fit"):
        frame.read_mask("file")[0]


def test_annotations_of_the_transformed_image_are_accepted():
    resized_frame = create_frame((10, 20)).resize("image", 10)
    frame = resized_frame.read_mask("file").with_masks("image").with_boxes("image", transformed=True)
    row = frame.with_keypoints("image", transformed=True).random_flip("image", 1)[0]
    assert (row["mask"].shape, row["masks"].shape) == ((10, 20), (1, 10, 20))
    assert (row["boxes"].tolist(), row["keypoints"][0, 0].tolist()) == ([[14, 2, 18, 8]], [19, 1, 1])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_annotations_computed_from_the_transformed_image_are_accepted(transform):
    frame = TRANSFORMS[transform](create_frame()).random_flip("image")
    frame = frame.map(lambda image: ([[0, 0, 3, 3]], image[None, ..., 0]), "image", into=["boxes", "masks"])
    row = frame.with_boxes("image").with_masks("image")[0]
    assert row["masks"].shape[1:] == row["image"].shape[:2]


READERS = {
    "map": lambda frame: frame.map(os.path.realpath, "path", into="local", keeps_geometry=True).read_image("local"),
    "open": lambda frame: frame.map(Image.open, "path", into="image"),
    "pattern": lambda frame: frame.read_image("image_id", pattern=frame[0]["path"] + "{!s:.0}"),
    "drop": lambda frame: frame.read_image("path", "first").read_image("path").drop("first"),
}


@pytest.mark.parametrize("reader", READERS)
def test_image_without_its_boxes_is_rejected_until_they_are_rebound(tmp_path, reader):
    frame = READERS[reader](build_detection_frame(tmp_path))
    for step in (frame.resize, frame.mosaic):
        with pytest.raises(InputError, match=r"without 'boxes'.*with_boxes"):
            step("image", 10)
    row = frame.with_boxes("image").center_crop("image", (20, 4))[0]
    assert (row["boxes"].tolist(), row["labels"].tolist(), row["area"].tolist()) == ([[2, 0, 4, 20]], [1], [400])


def test_transform_is_rejected_when_boxes_are_bound_to_an_unread_path_column():
    frame = create_frame().drop("image").with_boxes("file").map(bytes, "file", into="copy").read_image("copy")
    with pytest.raises(InputError, match="without 'boxes'"):
        frame.resize("image", 10)


def test_boxes_remain_bound_when_the_path_is_rewritten_or_renamed(tmp_path):
    frame = build_detection_frame(tmp_path).map(os.path.realpath, "path", keeps_geometry=True).rename(path="file")
    frame = frame.read_image("file").read_image("file", "second").resize("second", 5).resize("image", 10)
    assert frame[0]["boxes"][0].tolist() == [2, 1, 6, 5]


def test_transformed_copy_cannot_be_selected_with_the_boxes_of_its_origin():
    frame = create_frame().with_boxes("image").random_hsv("image", into="view")
    assert frame.select("view", "boxes").columns == ["view", "boxes"]
    with pytest.raises(InputError, match="do not fit 'view'"):
        frame.random_flip("view").select("view", "boxes")


def test_map_batches_cannot_replace_an_annotated_image():
    with pytest.raises(InputError, match="would replace the image"):
        create_frame().with_boxes("image").map_batches(list, "image", into="image", size=1)
