import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from tests.support.dataset_files import write_yolo_dataset

MARGIN = 4


def get_first_tile(sheet, height=100, width=100):
    return np.asarray(sheet)[MARGIN : MARGIN + height, MARGIN : MARGIN + width]


def measure_drawn_bounds(frame):
    """Return the xyxy bounds of the annotations drawn on a black 50-pixel image, rendered at twice its size."""
    rows, columns = np.nonzero(get_first_tile(frame.show(size=100)).any(axis=2))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def create_black_frame(**columns):
    return DataFrame({"image": np.zeros((1, 50, 50, 3), np.uint8)} | {name: [value] for name, value in columns.items()})


def test_annotations_are_drawn_at_their_coordinates():
    mask = np.zeros((50, 50), np.uint8)
    mask[5:15, 10:30] = 1
    expected = [20, 10, 60, 30]
    assert measure_drawn_bounds(create_black_frame(masks=mask[None]).with_masks("image")) == expected
    labels = np.where(mask, 3, 255).astype(np.uint8)
    assert measure_drawn_bounds(create_black_frame(masks=labels).with_masks("image", per_object=False)) == expected
    boxes = create_black_frame(boxes=np.array([[10.0, 5, 30, 15]])).with_boxes("image")
    np.testing.assert_allclose(measure_drawn_bounds(boxes), expected, atol=1)
    points = create_black_frame(keypoints=np.array([[[10.0, 20, 2], [40, 40, 0]]])).with_keypoints("image")
    np.testing.assert_allclose(measure_drawn_bounds(points), [20, 40, 20, 40], atol=3)  # The dot's radius.


def test_batched_float_and_normalized_frames_render_identically():
    images = np.random.default_rng(0).integers(0, 256, (5, 40, 40, 3), np.uint8)
    frame = DataFrame({"image": images, "label": np.arange(5)})
    expected_sheet = frame.show(size=40)
    assert np.array_equal(get_first_tile(expected_sheet, 40, 40), images[0])
    normalized = frame.normalize("image", mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    for variant in (frame.batch(2), frame.batch(3, "NHWC", dtype="float32"), normalized, normalized.batch(4)):
        np.testing.assert_allclose(np.asarray(variant.show(size=40), float), expected_sheet, atol=1)


def test_known_normalization_is_inverted_without_contrast_stretching():
    low_contrast_frame = DataFrame({"image": np.random.default_rng(0).integers(100, 140, (1, 40, 40, 3), np.uint8)})
    rendered = low_contrast_frame.random_jitter("image", 40, mean=(0.5, 0.4, 0.3), std=0.2).batch(1).show(size=40)
    np.testing.assert_allclose(np.asarray(rendered, float), low_contrast_frame.show(size=40), atol=1)


def test_show_does_not_advance_epoch():
    frame = DataFrame({"image": np.arange(0, 240, 10, np.uint8).repeat(64).reshape(-1, 8, 8)}).shuffle()
    rendered = get_first_tile(frame.show(1, size=16), 16, 16)
    assert (rendered == next(iter(frame))["image"][0, 0]).all()


def test_show_saves_sheet_and_never_overwrites_input(tmp_path):
    frame = DataFrame.from_annotations(write_yolo_dataset(tmp_path / "set"))
    sheet = frame.show(path=tmp_path / "sheet.png", size=100)
    assert np.array_equal(Image.open(tmp_path / "sheet.png"), sheet)
    assert sheet._repr_png_().startswith(b"\x89PNG")
    assert get_first_tile(sheet)[34, 50].max() == 255 or get_first_tile(sheet)[35, 50].max() == 255  # The bottom edge.
    with pytest.raises(InputError, match="would be overwritten"):
        frame.show(path=frame[0]["path"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs an image column"),
        ({"n": 0}, "n must"),
        ({"path": "a.txt"}, "must end in"),
        ({"column": "x"}, "'x' is neither"),
    ],
)
def test_show_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        DataFrame({"x": [1, 2]}).show(**arguments)


@pytest.mark.parametrize(("shape", "per_object"), [((1, 50, 40), True), ((40, 50), False), ((50, 50), True)])
def test_show_rejects_a_mask_of_another_shape(shape, per_object):
    with pytest.raises(InputError, match=r"'masks' must be .* like its \(50, 50\) image"):
        create_black_frame(masks=np.ones(shape, np.uint8)).with_masks("image", per_object=per_object).show()


@pytest.mark.parametrize(("values", "fill"), [(np.linspace(1, 9, 20), None), (2.5, np.nan), (255, 0)])
def test_show_leaves_the_fill_value_of_a_map_untinted(values, fill):
    depth = np.full((50, 50), fill or 0, np.float32)
    depth[5:15, 10:30] = values
    assert measure_drawn_bounds(create_black_frame(masks=depth).with_masks("image", per_object=False, fill=fill)) == [
        20,
        10,
        60,
        30,
    ]


def test_one_hot_label_keeps_its_caption_after_another_column_is_encoded():
    frame = create_black_frame(label="cat", camera="left").concat(create_black_frame(label="dog", camera="right"))
    frame = frame.encode("label")
    np.testing.assert_array_equal(frame.encode("camera").one_hot("label").show(), frame.show())
