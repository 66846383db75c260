"""Tiling, with a model that finds the exact bounds of colored rectangles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, InputSpec, Predictions
from feedframe.ops import InputError

TILE = 100


class RectangleModel:
    """Each channel is a class. Like a network, it misses the objects of an image larger than `max_side`."""

    names = ("red", "green", "blue")
    input_spec = InputSpec(None, batch_size=4)

    def __init__(self, max_side=TILE):
        self.max_side, self.sizes = max_side, []

    def predict_batch(self, images, threshold):
        self.sizes += [image.shape[:2] for image in images]
        return [self.find_rectangles(image if max(image.shape) <= self.max_side else image * 0) for image in images]

    def find_rectangles(self, image):
        rows = [
            (x.start, y.start, x.stop, y.stop, image[y, x, label].max() / 255, label)
            for label in range(3)
            for y, x in ndimage.find_objects(ndimage.label(image[..., label])[0])
        ]
        rows = np.reshape(rows, (-1, 6))
        return Predictions(rows[:, :4], rows[:, 4], rows[:, 5], needs_nms=False)


def draw_rectangles(size, rectangles):
    image = np.zeros((*size, 3), np.uint8)
    for index, (left, top, right, bottom, label) in enumerate(rectangles):
        image[top:bottom, left:right, label] = 255 - index
    return image


def list_rectangles(detections):
    return [(*box, label) for box, label in zip(detections.boxes.tolist(), detections.labels.tolist(), strict=True)]


@st.composite
def generate_rectangles(draw):
    """One rectangle per class, from a few pixels to several tiles."""
    spans = (st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted) for side in (370, 260))
    pairs = draw(st.lists(st.tuples(*spans), min_size=3, max_size=3))
    return [(left, top, right, bottom, label) for label, ((left, right), (top, bottom)) in enumerate(pairs)]


@given(generate_rectangles(), st.sampled_from([0.1, 0.2, 0.5]), st.sampled_from([TILE, 1000]))
def test_each_object_is_found_once_across_seams(rectangles, overlap, max_side):
    image = draw_rectangles((260, 370), rectangles)
    detections = Detector(RectangleModel(max_side)).detect(image, tile=TILE, tile_overlap=overlap)
    assert list_rectangles(detections) == rectangles


def test_dense_objects_remain_separate():
    rectangles = [(x, y, x + 21, y + 13, 0) for y in range(1, 240, 23) for x in range(1, 340, 31)]
    image, detector = draw_rectangles((260, 370), rectangles), Detector(RectangleModel(1000))
    assert list_rectangles(detector.detect(image, tile=(80, TILE))) == rectangles
    assert list_rectangles(detector.detect(image, tile=TILE, max_detections=7)) == rectangles[:7]
    assert len(detector.detect(image, tile=TILE, classes=["green"])) == 0


def test_object_inside_a_larger_one_of_its_class_is_retained():
    image = draw_rectangles((260, 370), [(10, 10, 360, 250, 0)])
    image[110:150, 110:150] = 0
    image[120:140, 120:140, 0] = 200
    detections = Detector(RectangleModel()).detect(image, tile=TILE)
    assert list_rectangles(detections) == [(10, 10, 360, 250, 0), (120, 120, 140, 140, 0)]


@pytest.mark.parametrize(
    ("size", "expected_sizes"),
    [
        ((100, 60), [(100, 60)]),
        ((30, 180), [(30, 100)] * 2 + [(30, 180)]),
        ((181, 101), [(100, 100)] * 6 + [(181, 101)]),
    ],
)
def test_model_runs_on_the_fewest_tiles_and_the_entire_image(size, expected_sizes):
    model = RectangleModel()
    assert len(Detector(model).detect(draw_rectangles(size, []), tile=TILE)) == 0
    assert sorted(model.sizes) == expected_sizes


def test_frame_maps_tiles_to_the_source_image():
    rectangles = [(30, 50, 250, 70, 1)]
    frame = DataFrame({"image": [draw_rectangles((260, 370), rectangles)]}).random_flip("image", p=1)
    (detections,) = Detector(RectangleModel()).predict(frame, tile=TILE).column("detections")
    assert (list_rectangles(detections), detections.image_size) == (rectangles, (260, 370))


def test_tiles_find_small_objects_with_one_decode(data, tmp_path, decoded_jpegs):
    canvas, dog = Image.new("RGB", (2600, 900), "gray"), Image.open(data / "darknet-photos/dog.jpg").reduce(2)
    corners = [(100, 80), (1130, 300), (2150, 560)]
    for corner in corners:
        canvas.paste(dog, corner)
    canvas.save(path := tmp_path / "large.jpg")
    detector = Detector.load(data / "onnx/yolox_nano.onnx", family="yolox")
    assert len(detector.detect(path, classes=["dog"])) == 0
    decoded_jpegs.clear()
    (row,) = detector.predict(DataFrame({"path": [str(path)]}), classes=["dog"], tile=500)
    assert len(decoded_jpegs) == 1
    expected = np.tile(corners, 2) + np.array([133, 207, 325, 542]) / 2
    np.testing.assert_allclose(sorted(row["detections"].boxes.tolist()), expected, atol=15)
    np.testing.assert_array_equal(detector.detect(path, classes=["dog"], tile=500).boxes, row["detections"].boxes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tile": 0}, "tile must be an integer"),
        ({"tile": 50, "tile_overlap": 16}, "must be a fraction of the tile's side"),
        ({"tile_overlap": 0.5}, "no effect without tile"),
        ({"tile": 2}, "the limit is 16,384"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Detector(RectangleModel()).detect(draw_rectangles((260, 370), []), **arguments)
