"""Compares solarize, posterize, gamma, noise and JPEG compression with torchvision and Albumentations."""

import albumentations
import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.dataframe.steps.test_images import apply_torchvision, create_frame, create_noise, create_smooth_image

LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
STEP_NAMES = ["random_solarize", "random_posterize", "random_gamma", "random_noise", "random_jpeg"]


def apply_to_uint8(function, image, *arguments):
    return function(torch.tensor(image).permute(2, 0, 1), *arguments).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("threshold", [0, 1, 100, 127.5, 128, 255])
def test_solarize_equals_torchvision(threshold):
    actual = create_frame(LEVELS).random_solarize("image", threshold / 255, p=1)[0]["image"]
    np.testing.assert_array_equal(actual, apply_to_uint8(tv.solarize, LEVELS, threshold))


@pytest.mark.parametrize("bits", range(9))
def test_posterize_equals_torchvision(bits):
    actual = create_frame(LEVELS).random_posterize("image", bits, p=1)[0]["image"]
    np.testing.assert_array_equal(actual, apply_to_uint8(tv.posterize, LEVELS, bits))


@pytest.mark.parametrize("gamma", [0.3, 1, 2.2])
def test_gamma_matches_torchvision_up_to_rounding(gamma):
    actual = create_frame(LEVELS).random_gamma("image", gamma, p=1)[0]["image"]
    np.testing.assert_allclose(actual, apply_torchvision(tv.adjust_gamma, LEVELS, gamma), atol=0.501)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("quality", [96, 100])
@pytest.mark.parametrize("shape", [(37, 50, 3), (37, 50, 1), (1, 1, 3)])
def test_high_quality_jpeg_equals_torchvision(quality, shape):
    image = create_noise(*shape)
    actual = create_frame(image).random_jpeg("image", quality, p=1)[0]["image"]
    np.testing.assert_array_equal(actual, apply_to_uint8(tv.jpeg, image, quality))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("quality", [1, 10, 50, 90])
def test_jpeg_has_the_compression_error_of_torchvision(quality):
    """Below quality 96, the encoder's faster DCT rounds some coefficients differently."""
    image = create_smooth_image(96, 96) // 2 + create_noise(96, 96, 1) // 4
    actual = create_frame(image).random_jpeg("image", quality, p=1)[0]["image"].astype(int)
    expected = apply_to_uint8(tv.jpeg, image, quality).astype(int)
    expected_error = np.abs(expected - image).mean()
    assert np.abs(actual - image).mean() == pytest.approx(expected_error, rel=0.02)
    assert np.abs(actual - expected).mean() < 0.5 * expected_error


def test_noise_has_the_distribution_of_torchvision():
    image = np.full((64, 64, 3), 0.9, np.float32)
    actual = create_frame(image).random_noise("image", 0.1, p=1)[0]["image"]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = v2.GaussianNoise(sigma=0.1)(torch.tensor(image))
    assert stats.ks_2samp(actual.ravel(), expected.ravel()).pvalue > 0.01
    assert actual.max() == 1


def test_noise_differs_between_rows_and_epochs_and_has_a_uniform_sigma():
    frame = create_frame(np.full((48, 48, 3), 0.5, np.float32)).repeat(200).random_noise("image", (0.02, 0.1), p=1)
    noise = np.concatenate([frame.epoch(epoch).column("image") for epoch in range(2)]).reshape(400, -1) - 0.5
    assert stats.kstest(noise.std(axis=1), stats.uniform(0.02, 0.08).cdf).pvalue > 0.01
    assert np.abs(np.corrcoef(noise) - np.eye(400)).max() < 6 / np.sqrt(noise.shape[1])


def test_default_gamma_has_the_distribution_of_albumentations():
    image, transform = np.full((1, 1, 3), 0.5, np.float32), albumentations.RandomGamma()
    transform.set_random_seed(0)
    expected = [transform(image=image)["image"][0, 0, 0] for _ in range(1000)]
    actual = np.array(create_frame(image).repeat(1000).random_gamma("image").column("image"))[:, 0, 0, 0]
    assert stats.ks_2samp(actual, expected).pvalue > 0.01


@pytest.mark.parametrize(("name", "bounds"), [("random_posterize", (2, 5)), ("random_jpeg", (20, 23))])
def test_integer_range_is_uniform_and_inclusive(name, bounds):
    frame = create_frame(create_noise(8, 8, 3))
    outputs = [getattr(frame, name)("image", value, p=1)[0]["image"] for value in range(bounds[0], bounds[1] + 1)]
    samples = np.array(getattr(frame.repeat(400), name)("image", bounds, p=1).column("image"))
    counts = [(samples == output).all(axis=(1, 2, 3)).sum() for output in outputs]
    assert sum(counts) == 400 and stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("name", STEP_NAMES)
def test_step_follows_its_schedule_and_keeps_annotations(name):
    image = create_smooth_image(20, 30)
    frame = DataFrame({"image": [image] * 200, "boxes": [[[1, 2, 9, 8]]] * 200}).with_boxes("image")
    frame = getattr(frame, name)("image", p={0: 0.3, 1: 0})
    changed_counts = [sum((output != image).any() for output in frame.epoch(epoch).column("image")) for epoch in (0, 1)]
    assert 40 < changed_counts[0] < 80 and changed_counts[1] == 0
    assert frame[0]["boxes"].tolist() == [[1, 2, 9, 8]]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}])
def test_batches_equal_rows_for_images_of_different_sizes(options):
    frame = create_frame(*(create_noise(20 + index, 24, 3) for index in range(12)))
    for name in STEP_NAMES:
        frame = getattr(frame, name)("image")
    frame = frame.center_crop("image", 16).epoch(0)
    batches = frame.batch(5, layout="NHWC").options(**options)
    actual = np.concatenate([batch["image"] for batch in batches])
    np.testing.assert_array_equal(actual, [frame[index]["image"] for index in range(12)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.random_solarize("image", 128), r"threshold, which is on the 0\.\.1 scale"),
        (lambda frame: frame.random_posterize("image", 2.5), "bits must be an integer"),
        (lambda frame: frame.random_gamma("image", (80, 120)), "gamma must be a number between 0.05 and 20"),
        (lambda frame: frame.random_noise("image", 25), r"sigma, which is on the 0\.\.1 scale"),
        (lambda frame: frame.random_jpeg("image", (90, 10)), "upper bound of quality"),
        (lambda frame: frame.normalize("image", 0.5, 0.5).random_noise("image"), "already normalized"),
        (lambda frame: create_frame(LEVELS / 255).random_jpeg("image")[0], "1 channels of float32"),
        (lambda frame: frame.resize("image", (1, 70_000)).random_jpeg("image")[0], "65,500"),
    ],
)
def test_invalid_call_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call(create_frame(LEVELS))
