"""Compares each image step with Pillow, OpenCV or torchvision. Tolerances are on the 0..255 scale."""

import io
import random

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import random_erasing
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError

SIZES = st.tuples(st.integers(1, 60), st.integers(1, 60))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def create_smooth_image(height, width):
    return np.asarray(Image.fromarray(create_noise(6, 7, 3)).resize((width, height), Image.BICUBIC))


def create_frame(*images):
    return DataFrame({"image": list(images)})


def apply_torchvision(function, image, *arguments, **keywords):
    """Apply `function` in float64, so that torchvision adds no rounding error."""
    planar = torch.tensor(image).permute(2, 0, 1).double() / 255
    return function(planar, *arguments, **keywords).permute(1, 2, 0).numpy() * 255


def assert_image_close(frame, expected, tolerance=0.52):
    """The default `tolerance` covers rounding to uint8, and torchvision's luma coefficient of 0.2989."""
    np.testing.assert_allclose(frame[0]["image"], np.asarray(expected, float), atol=tolerance)


@given(SIZES, SIZES)
def test_bilinear_resize_matches_pillow(input_size, output_size):
    image = create_noise(*input_size, 3)
    # Pillow rounds to uint8 between its two passes.
    assert_image_close(
        create_frame(image).resize("image", output_size),
        Image.fromarray(image).resize(output_size[::-1], Image.BILINEAR),
        1,
    )


@pytest.mark.parametrize("output_size", [(31, 17), (150, 111)])
@pytest.mark.parametrize("name", ["cubic", "bicubic"])
def test_cubic_resize_matches_pillow(output_size, name):
    image = create_smooth_image(67, 45) // 2 + 64  # Pillow also clamps between its passes.
    expected = Image.fromarray(image).resize(output_size[::-1], Image.BICUBIC)
    assert_image_close(create_frame(image).resize("image", output_size, name), expected, 1)


def test_cubic_resize_of_sharp_edges_matches_pillow_without_intermediate_clamping():
    image = np.random.default_rng(0).integers(0, 2, (30, 40), np.uint8) * np.uint8(255)
    expected = np.clip(Image.fromarray(image.astype(np.float32)).resize((90, 80), Image.BICUBIC), 0, 255)
    assert_image_close(create_frame(image).resize("image", (80, 90), "cubic"), expected[..., None], 1)


def test_area_and_nearest_match_opencv():
    image = create_noise(61, 47, 3)
    area = cv2.resize(image.astype(np.float32), (20, 33), interpolation=cv2.INTER_AREA)
    assert_image_close(create_frame(image).resize("image", (33, 20), "area"), area)
    nearest = cv2.resize(image, (20, 133), interpolation=cv2.INTER_NEAREST)
    assert_image_close(create_frame(image).resize("image", (133, 20), "nearest"), nearest, 0)


@pytest.mark.parametrize("size", [(1, 1), (3, 4000), (4000, 3), (50, 33)])
def test_resize_steps_support_extreme_shapes(size):
    frame = create_frame(np.full((*size, 3), 77, np.uint8))
    assert frame.resize("image", 7)[0]["image"].shape[:2] == tv.resize(torch.empty(1, *size), [7]).shape[1:]
    assert (frame.random_resized_crop("image", 32)[0]["image"] == 77).all()
    assert (frame.letterbox("image", 32)[0]["image"] == 77).any()
    assert frame.random_jitter("image", 16, (8, 24), aspect_ratio=0.3)[0]["image"].shape == (16, 16, 3)


@given(SIZES, SIZES)
def test_center_crop_matches_torchvision(input_size, output_size):
    image = create_noise(*input_size, 3)
    assert_image_close(
        create_frame(image).center_crop("image", output_size, fill=0),
        apply_torchvision(tv.center_crop, image, output_size),
        1e-9,
    )


def test_random_crop_offsets_are_uniform():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = DataFrame({"image": np.tile(image, (1800, 1, 1, 1))}).random_crop("image", 4, padding=1, fill=0)
    actual = crops.column("image")
    counts = [(actual == padded[y : y + 4, x : x + 4]).all(axis=(1, 2, 3)).sum() for y, x in np.ndindex(3, 3)]
    assert sum(counts) == 1800
    assert 150 < min(counts) <= max(counts) < 250


def get_source_windows(frame):
    """Return the source (left, top, width, height) of each 20x20 output."""
    matrices = np.linalg.inv([row.source_transforms["image"]["matrix"] for row in frame])
    return np.rint(np.column_stack([matrices[:, :2, 2], 20 * matrices[:, [0, 1], [0, 1]]])).astype(int)


def test_random_resized_crop_matches_torchvision_windows_and_pixels():
    image = create_noise(48, 90, 3)
    frame = create_frame(*[image] * 1500).random_resized_crop("image", 20).epoch(0)
    windows = get_source_windows(frame)
    for row, (left, top, width, height) in enumerate(windows[:20]):
        expected = apply_torchvision(tv.resized_crop, image, top, left, height, width, [20, 20])
        np.testing.assert_allclose(frame[row]["image"], expected, atol=0.501)
    torch.manual_seed(0)
    samples = [v2.RandomResizedCrop(20).make_params([torch.empty(3, 48, 90)]) for _ in range(1500)]
    expected_windows = np.array([[sample[key] for key in ("left", "top", "width", "height")] for sample in samples])
    # Three standard errors of the coordinate with the largest variance.
    np.testing.assert_allclose(windows.mean(axis=0), expected_windows.mean(axis=0), atol=1.6)
    np.testing.assert_allclose(windows.std(axis=0), expected_windows.std(axis=0), atol=1.2)


def test_random_flip_reverses_an_axis_with_probability_p():
    image = create_noise(19, 23, 3)
    assert_image_close(create_frame(image).random_flip("image", 1), image[:, ::-1], 0)
    assert_image_close(create_frame(image).random_flip("image", 1, vertical=True), image[::-1], 0)
    flipped_count = sum(
        (row["image"] != image).any() for row in create_frame(*[image] * 400).random_flip("image", 0.25)
    )
    assert 70 < flipped_count < 130


@pytest.mark.parametrize(("degrees", "scale"), [(30, 1), (-100, 1.6), (0, 0.7), (90, 1)])
def test_affine_matches_torchvision_away_from_the_edges(degrees, scale):
    image = create_noise(41, 56, 3)
    frame = create_frame(image).random_affine("image", degrees=(degrees,) * 2, scale=(scale,) * 2, antialias=False)
    arguments = (-degrees, [0, 0], scale, [0, 0], tv.InterpolationMode.BILINEAR)
    inside = apply_torchvision(tv.affine, np.full_like(image, 255), *arguments) > 254.999
    assert inside.mean() > 0.4
    expected = apply_torchvision(tv.affine, image, *arguments)
    np.testing.assert_allclose(frame[0]["image"][inside], expected[inside], atol=0.51)


@pytest.mark.parametrize(
    ("name", "amount"),
    [*((name, factor) for name in ("brightness", "contrast", "saturation") for factor in (0.3, 1.8)), ("hue", -0.3)],
)
def test_color_adjustment_matches_torchvision(name, amount):
    image = create_noise(35, 21, 3)
    expected = apply_torchvision(getattr(tv, f"adjust_{name}"), image, amount)
    assert_image_close(create_frame(image).color_jitter("image", **{name: (amount, amount)}), expected)


def test_color_jitter_randomizes_adjustment_order():
    image = create_noise(9, 9, 3)
    frame = create_frame(*[image] * 30).color_jitter("image", brightness=(1.8, 1.8), contrast=(0.3, 0.3))
    bright_first = apply_torchvision(lambda x: tv.adjust_contrast(tv.adjust_brightness(x, 1.8), 0.3), image)
    bright_last = apply_torchvision(lambda x: tv.adjust_brightness(tv.adjust_contrast(x, 0.3), 1.8), image)
    errors = [np.abs(frame.column("image") - expected).max(axis=(1, 2, 3)) for expected in (bright_first, bright_last)]
    assert np.minimum(*errors).max() < 0.52
    assert 5 < (errors[0] < 0.52).sum() < 25


def test_hsv_matches_opencv():
    image = create_noise(20, 31, 3)
    hsv = cv2.cvtColor(image / np.float32(255), cv2.COLOR_RGB2HSV)
    hsv = np.dstack([(hsv[..., 0] + 36) % 360, (hsv[..., 1:] * [1.5, 1.2]).clip(0, 1)]).astype(np.float32)
    frame = create_frame(image).random_hsv("image", hue=(0.1, 0.1), saturation=(1.5, 1.5), value=(1.2, 1.2))
    assert_image_close(frame, cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * 255)


def test_grayscale_and_blur_match_torchvision():
    image = create_noise(35, 21, 3)
    assert_image_close(
        create_frame(image).random_grayscale("image", 1), apply_torchvision(tv.rgb_to_grayscale, image, 3), 0.53
    )
    expected = apply_torchvision(tv.gaussian_blur, image, [11, 11], [1.5, 1.5])
    assert_image_close(create_frame(image).random_blur("image", 1.5, p=1), expected)


def test_erase_after_normalize_leaves_one_rectangle_of_zeros():
    frame = create_frame(*[create_noise(40, 50, 3)] * 20).normalize("image", MEAN, STD)
    for row in frame.random_erase("image", 1, scale=(0.1, 0.2)):
        erased = (row["image"] != frame[0]["image"]).any(axis=2)
        assert erased.sum() == erased.any(axis=0).sum() * erased.any(axis=1).sum()
        assert 0.09 < erased.mean() < 0.22
        assert not row["image"][erased].any()


def test_erase_with_noise_has_the_distribution_of_timm(monkeypatch):
    monkeypatch.setattr(random_erasing, "random", random.Random(0))
    frame = DataFrame({"image": np.zeros((1500, 24, 32, 3), np.uint8)}).normalize("image")
    actual = frame.random_erase("image", 0.6, scale=(0.02, 1 / 3), value="random").batch(1500)[0]["image"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = random_erasing.RandomErasing(0.6, mode="pixel")(torch.zeros_like(actual))

    def compute_samples(images):
        is_erased = (images != 0).any(1)
        rows, columns = is_erased.any(2).int(), is_erased.any(1).int()
        return rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1), images[images != 0][::10]

    for samples in zip(compute_samples(actual), compute_samples(expected), strict=True):
        assert ks_2samp(*samples, method="asymp").pvalue > 1e-3


def test_erase_with_noise_before_normalize_is_centered_on_gray():
    frame = create_frame(np.zeros((100, 100, 3), np.uint8))
    mask, noise = (frame.random_erase("image", 1, scale=(0.3, 0.3), value=value)[0]["image"] for value in (1, "random"))
    assert not noise[mask == 0].any()
    assert np.quantile(noise[mask == 255], [0.159, 0.5, 0.841]) / 255 == pytest.approx([0.25, 0.5, 0.75], abs=0.02)
    with pytest.raises(InputError, match="random"):
        frame.random_erase("image", value="pixel")


def test_normalize_is_the_same_before_and_after_batching():
    image = create_noise(17, 18, 3)
    expected = torch.tensor((image / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
    batched = create_frame(image).batch(1)
    for frame in (
        create_frame(image).normalize("image", MEAN, STD).batch(1),
        batched.normalize("image", MEAN, STD),
        batched.select("image").normalize("image", MEAN, STD),
    ):
        torch.testing.assert_close(frame[0]["image"], expected)


def test_normalize_rejects_mean_on_the_255_scale():
    with pytest.raises(InputError, match="divide both by 255"):
        create_frame(create_noise(2, 2, 3)).normalize("image", (123.7, 116.3, 103.5), (58.4, 57.1, 57.4))


def test_color_step_does_not_affect_later_padding():
    frame = create_frame(create_noise(4, 4, 3)).color_jitter("image", brightness=(0.1, 0.1)).center_crop("image", 8)
    assert (frame[0]["image"][0] == 128).all()


def encode_jpeg(pixels, orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, "JPEG", exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decoding_approximates_full_decoding(orientation):
    frame = DataFrame({"file": [encode_jpeg(create_smooth_image(601, 899), orientation)]}).read_image("file")
    full = create_frame(frame[0]["image"]).resize("image", (30, 36))[0]["image"]
    assert_image_close(frame.resize("image", (30, 36)), full, 2)


def build_augmented_frame(frame):
    return (
        frame.read_image("file")
        .resize("image", 40)
        .random_resized_crop("image", 32, scale=(0.3, 1))
        .random_flip("image")
        .rand_augment("image")
        .color_jitter("image", 0.4, 0.4, 0.4, 0.1, p=0.8)
        .random_blur("image")
        .mixup("image", classes=40, p=0.5)
        .cutmix("image", p=0.5)
        .normalize("image", MEAN, STD)
        .random_erase("image")
        .epoch(3)
    )


def test_pixels_do_not_depend_on_workers_batch_size_or_selection():
    files = [encode_jpeg(create_noise(20 + 7 * row, 150 - 3 * row, 3)) for row in range(40)]
    frame = build_augmented_frame(DataFrame({"file": files, "label": range(40)}))
    expected = torch.tensor(np.stack([frame[row]["image"] for row in range(40)]))
    for size, workers in [(40, 2), (7, 0), (16, 3)]:
        batches = frame.select("image").batch(size, "NHWC").options(workers=workers)
        assert torch.equal(torch.cat([batch["image"] for batch in batches]), expected)


def test_two_views_differ_and_decode_the_file_once(decoded_jpegs):
    frame = DataFrame({"file": [encode_jpeg(create_noise(50, 50, 3))]}).read_image("file")
    views = frame.random_crop("image", 9, into="a").random_crop("image", 9, into="b").select("a", "b").batch(1)[0]
    assert not torch.equal(views["a"], views["b"])
    assert len(decoded_jpegs) == 1


@pytest.mark.parametrize("mix", ["mixup", "cutmix"])
def test_mixed_labels_equal_the_pixel_weights(mix):
    uniform_images = np.repeat(np.arange(0, 250, 10, dtype=np.uint8), 30 * 20 * 3).reshape(25, 30, 20, 3)
    frame = DataFrame({"image": uniform_images, "label": range(25), "index": range(25)}).shuffle()
    rows = list(getattr(frame, mix)("image", "label", alpha=1.0, classes=25))
    assert sorted(row["index"] for row in rows) == list(range(25))
    for row in rows:
        assert row["label"].sum() == pytest.approx(1)
        assert row["image"].mean() == pytest.approx(row["label"] @ np.arange(0, 250, 10), abs=0.501)
    assert sum((row["label"] > 0).sum() == 2 for row in rows) > 20


def test_size_schedule_applies_at_its_start_epoch():
    for size in ({0: 8, 2: (4, 6)}, lambda epoch: 8 if epoch < 2 else (4, 6)):
        frame = create_frame(create_noise(20, 20, 3)).random_resized_crop("image", size)
        assert [next(iter(frame))["image"].shape[:2] for _ in range(4)] == [(8, 8), (8, 8), (4, 6), (4, 6)]
