import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedframe.dataframe import DataFrame, RowError, to_source
from feedframe.ops import InputError

HIGH = np.random.default_rng(0).integers(0, 256, (12, 36, 48, 3), np.uint8)
LOW = HIGH[:, 1::3, 1::3]
GEOMETRIC_STEPS = {
    "random_resized_crop": lambda f, name: f.random_resized_crop(name, 16, interpolation="bicubic"),
    "random_affine": lambda f, name: f.random_affine(name, degrees=30, translate=0.2, fill=0),
    "random_perspective": lambda f, name: f.random_perspective(name),
    "letterbox": lambda f, name: f.letterbox(name, 20),
    "branches": lambda f, name: f.one_of(lambda f: f.random_crop(name, 40), lambda f: f.resize(name, 8)),
}


def build_pair_frame(**columns):
    return DataFrame({"low": LOW, "high": HIGH, **columns}).with_images("low", "high")


@pytest.mark.parametrize("add_step", GEOMETRIC_STEPS.values(), ids=GEOMETRIC_STEPS)
def test_a_bound_image_is_transformed_like_the_first_image(add_step):
    frame = DataFrame({"left": 255 - HIGH, "right": HIGH}).with_images("left", "right")
    actual = [row["right"] for row in add_step(frame, "left")]
    np.testing.assert_equal(actual, [row["left"] for row in add_step(DataFrame({"left": HIGH}), "left")])


def test_a_pair_matches_torchvision():
    frame = DataFrame({"left": 255 - HIGH, "right": HIGH}).with_images("left", "right")
    batch = frame.center_crop("left", 30).random_flip("left", p=1).resize("left", 16).batch(12)[0]
    transform = v2.Compose([v2.CenterCrop(30), v2.RandomHorizontalFlip(1), v2.Resize(16), v2.ToPureTensor()])
    expected = transform([tv_tensors.Image(images.transpose(0, 3, 1, 2)) for images in (255 - HIGH, HIGH)])
    # torchvision rounds to uint8 between its two passes.
    torch.testing.assert_close([batch["left"], batch["right"]], expected, rtol=0, atol=1)


def test_crops_and_flips_copy_the_pixels_of_a_larger_image():
    for index, row in enumerate(build_pair_frame().random_crop("low", (5, 7)).random_flip("low", vertical=True)):
        np.testing.assert_equal(row["high"][1::3, 1::3], row["low"])
        left, top, right, bottom = to_source(np.array([[0, 0, 21, 15]]), row, "high")[0].astype(int)
        window = HIGH[index, top:bottom, left:right]
        assert np.array_equal(row["high"], window) or np.array_equal(row["high"], window[::-1])


def test_quarter_turns_and_padding_retain_the_factor():
    for row in build_pair_frame().random_rotate90("low").random_zoom_out("low"):
        np.testing.assert_equal(row["high"][1::3, 1::3], row["low"])


@pytest.mark.parametrize(
    "warp", [lambda f: f.random_affine("low", degrees=40, scale=(1, 1.5)), lambda f: f.random_perspective("low", p=1)]
)
def test_a_warp_keeps_the_resolutions_aligned(warp):
    def create_coordinates(factor):
        return (np.indices((12 * factor, 16 * factor), np.float32).transpose(1, 2, 0) + 0.5) / factor

    frame = DataFrame({"low": [create_coordinates(1)] * 4, "high": [create_coordinates(3)] * 4})
    for row in warp(frame.with_images("low", "high")).center_crop("low", 2):
        np.testing.assert_allclose(row["high"][1::3, 1::3], row["low"], atol=0.1)  # A pixel of "high" is 1 / 3.


def test_the_annotations_of_a_bound_image_follow_it():
    frame = build_pair_frame(boxes=[[[12, 9, 24, 18]]] * 12).with_boxes("high")
    assert frame.center_crop("low", 8).random_flip("low", p=1)[0]["boxes"].tolist() == [[12, 3, 24, 12]]


def test_color_steps_apply_to_one_image():
    row = build_pair_frame().normalize("high", 0.5).center_crop("low", 14)[0]
    assert (row["low"][0, 0].tolist(), row["high"][0, 0].tolist()) == ([128] * 3, [0] * 3)


def test_an_image_that_derives_from_a_random_crop_can_be_bound():
    frame = DataFrame({"high": HIGH}).random_crop("high", 24).resize("high", 12, "area", into="low")
    row = frame.with_images("low", "high").random_crop("low", 5)[0]
    np.testing.assert_allclose(row["high"].reshape(5, 2, 5, 2, 3).mean(axis=(1, 3)), row["low"], atol=0.51)


def test_sizes_that_are_not_multiples_are_rejected():
    frame = DataFrame({"low": LOW, "high": HIGH}).with_images("high", "low").random_flip("high")
    with pytest.raises(RowError, match=r"row 0: the size of 'low', \(12, 16\).*smallest image first"):
        frame[0]


@pytest.mark.parametrize(
    ("add_steps", "message"),
    [
        (lambda f: f.random_flip("high"), "'high' is bound to 'low'"),
        (lambda f: f.with_images("high", "low"), "already bound to 'low'"),
        (lambda f: f.with_images("low"), "and then the other image columns"),
        (lambda f: f.random_flip("low", into="a").with_images("low", "a"), "after the random random_flip"),
        (lambda f: f.mosaic("low", 8), "high"),
        (lambda f: f.mixup("low"), "high"),
        (lambda f: f.cutmix("high"), "low"),
        (lambda f: f.map(np.flipud, "low"), r"leave \['high'\] untransformed"),
    ],
)
def test_steps_that_would_misalign_the_images_are_rejected(add_steps, message):
    with pytest.raises(InputError, match=message):
        add_steps(build_pair_frame())
