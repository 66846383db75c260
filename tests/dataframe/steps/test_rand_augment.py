"""Compares `rand_augment` and `trivial_augment` with torchvision and timm. Tolerances are on the 0..255 scale."""

import math
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.stats import chi2_contingency, ks_2samp
from timm.data import auto_augment
from torchvision.transforms import v2

from feedframe.dataframe import DataFrame
from feedframe.dataframe.steps.images.augment_operations import OperationRunner
from feedframe.dataframe.steps.images.augment_policies import RAND_AUGMENT_POLICIES, TRIVIAL_AUGMENT_POLICY
from feedframe.dataframe.steps.images.rand_augment import _add_operation
from feedframe.ops import InputError
from tests.dataframe.steps.test_images import MEAN, create_noise, create_smooth_image

IMAGE = create_smooth_image(50, 64) // 2 + create_noise(50, 64, 3) // 3
MEAN_LEVELS = 124, 116, 104
SAMPLE_COUNT = 6000
TORCHVISION_PAIRS = {
    "rand_augment": (RAND_AUGMENT_POLICIES["torchvision"], v2.RandAugment),
    "trivial_augment": (TRIVIAL_AUGMENT_POLICY, v2.TrivialAugmentWide),
}


def normalize_name(name):
    """Return a form in which the names of one operation in all three libraries are equal."""
    return name.lower().replace("_", "").removesuffix("increasing").removesuffix("rel")


def apply_operation(policy, name, amount, image, interpolation="bilinear", fill=0):
    selection = (list(policy.operations).index(name) + 0.5) / len(policy.operations)
    choice = policy.create_choice(np.array([selection]), np.array([amount]), np.array([True]))
    runner = OperationRunner.from_arguments("test", policy, interpolation, fill)
    frame = DataFrame({"image": [image]})
    return frame.with_plan(_add_operation(frame.plan, "image", None, runner, lambda _: choice))[0]["image"]


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("name", TRIVIAL_AUGMENT_POLICY.operations)
@pytest.mark.parametrize("step", TORCHVISION_PAIRS)
def test_each_operation_matches_torchvision(step, name, sign):
    policy, reference_type = TORCHVISION_PAIRS[step]
    reference = reference_type(interpolation="bilinear")
    key = {normalize_name(title): title for title in reference._AUGMENTATION_SPACE}[normalize_name(name)]
    magnitudes, signed = reference._AUGMENTATION_SPACE[key]
    magnitude = 0.0 if magnitudes(31, 50, 64) is None else float(magnitudes(31, 50, 64)[12])

    def apply_reference(pixels):
        planar, amount = torch.tensor(pixels).permute(2, 0, 1), magnitude * (sign if signed else 1)
        result = reference._apply_image_or_video_transform(planar, key, amount, "bilinear", reference._fill)
        return result.permute(1, 2, 0).numpy()

    actual = apply_operation(policy, name, sign * 12 / 30, IMAGE)
    inside = apply_reference(np.full_like(IMAGE, 255)) == 255 if name[:5] in ("shear", "rotat") else slice(None)
    # torchvision truncates to uint8 instead of rounding, twice in some operations.
    np.testing.assert_allclose(actual[inside], apply_reference(IMAGE)[inside].astype(float), atol=2)


@pytest.mark.parametrize(("magnitude", "sign"), [(0, 1), (3.3, -1), (7.1, 1), (10, -1)])
@pytest.mark.parametrize("name", RAND_AUGMENT_POLICIES["timm-inc1"].operations)
@pytest.mark.parametrize("increasing", [0, 1])
def test_each_operation_matches_timm(increasing, name, magnitude, sign, monkeypatch):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: sign * value)
    titles = auto_augment.rand_augment_choices("", increasing=increasing)
    title = {normalize_name(title): title for title in titles}[normalize_name(name)]
    options = {"img_mean": MEAN_LEVELS, "interpolation": Image.BILINEAR}
    expected = auto_augment.AugmentOp(title, 1, magnitude, options)(Image.fromarray(IMAGE))
    policy = RAND_AUGMENT_POLICIES[f"timm-inc{increasing}"]
    actual = apply_operation(policy, name, sign * magnitude / 10, IMAGE, fill=MEAN)
    # Pillow truncates to uint8 instead of rounding, and rounds the gray level that contrast and color blend with.
    np.testing.assert_allclose(actual, np.asarray(expected, float), atol=1)


@pytest.mark.parametrize("name", ["rotate", "shear_x", "translate_y"])
@pytest.mark.parametrize(("interpolation", "tolerance"), [("nearest", 0), ("bicubic", 7)])
def test_other_filters_match_timm(name, interpolation, tolerance, monkeypatch):
    """Pillow's affine transform uses Keys' cubic with a = -1, and Feedframe a = -0.75, as OpenCV and torch do."""
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: value)
    title = {"rotate": "Rotate", "shear_x": "ShearX", "translate_y": "TranslateYRel"}[name]
    options = {"img_mean": MEAN_LEVELS, "interpolation": getattr(Image, interpolation.upper())}
    expected = np.asarray(auto_augment.AugmentOp(title, 1, 7.1, options)(Image.fromarray(IMAGE)), float)
    actual = apply_operation(RAND_AUGMENT_POLICIES["timm-inc1"], name, 0.71, IMAGE, interpolation, MEAN)
    # Pillow's nearest neighbor uses 16-bit fractions, which moves a few samples across a pixel boundary.
    assert np.quantile(np.abs(actual - expected), 0.995) <= tolerance


@example(40, 3, 0, 25)  # In floating point, 25 * (255 / 25) is below 255.
@given(st.integers(1, 40), st.sampled_from([1, 3]), st.integers(0, 255), st.integers(0, 255))
def test_histogram_operations_equal_those_of_pillow(side, channel_count, low, spread):
    image = (low + create_noise(side, side, channel_count) / 255 * spread).clip(0, 255).astype(np.uint8)
    for name in ("autocontrast", "equalize"):
        expected = getattr(ImageOps, name)(Image.fromarray(image if channel_count == 3 else image[..., 0]))
        assert np.array_equal(apply_operation(TRIVIAL_AUGMENT_POLICY, name, 0, image), np.atleast_3d(expected))


def record_arguments(monkeypatch, add_step):
    """Return the arguments that `add_step` samples for each operation. No pixel is computed."""
    arguments = defaultdict(list)

    def record_choice(runner, choice, images):
        for name, argument in zip(choice.names.tolist(), choice.arguments.tolist(), strict=True):
            arguments[normalize_name(name)].append(argument)
        return images

    monkeypatch.setattr(OperationRunner, "apply_color_operations", record_choice)
    frame = DataFrame({"image": np.zeros((SAMPLE_COUNT, 1, 1, 3), np.uint8)})
    list(add_step(frame).batch(SAMPLE_COUNT).options(workers=0))
    return arguments


def assert_same_distributions(actual, expected):
    assert actual.keys() == expected.keys()
    assert chi2_contingency([[len(actual[name]), len(expected[name])] for name in expected]).pvalue > 1e-3
    for name in expected.keys() - {"identity"}:
        assert ks_2samp(np.round(actual[name], 4), np.round(expected[name], 4), method="asymp").pvalue > 1e-4, name


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("rand-m7-mstd0.5-inc1", {"magnitude": 7, "magnitude_std": 0.5, "policy": "timm-inc1"}),
        ("rand-m9-mstd2-n3", {"num_ops": 3, "magnitude_std": 2, "policy": "timm-inc0"}),
        ("rand-mstd101-m9-p0.8", {"magnitude_std": math.inf, "operation_p": 0.8, "policy": "timm-inc0"}),
    ],
)
def test_rand_augment_has_the_distribution_of_timm(config, options, monkeypatch):
    monkeypatch.setattr(np, "random", np.random.RandomState(0))
    monkeypatch.setattr(auto_augment, "random", random.Random(0))
    reference, expected = auto_augment.rand_augment_transform(config, {"translate_pct": 0.45}), defaultdict(list)
    for operation in reference.ops:
        name = normalize_name(operation.name)
        scale = 1 / 255 if name == "solarize" else 1
        operation.aug_fn = lambda _, value=0, name=name, scale=scale, **__: expected[name].append(value * scale)
    for _ in range(SAMPLE_COUNT):
        reference(None)
    expected["identity"] = [0] * (reference.num_layers * SAMPLE_COUNT - sum(map(len, expected.values())))
    actual = record_arguments(monkeypatch, lambda frame: frame.rand_augment("image", **options))
    assert_same_distributions(actual, expected)


@pytest.mark.parametrize("step", TORCHVISION_PAIRS)
def test_step_has_the_distribution_of_torchvision(step, monkeypatch):
    reference, expected = TORCHVISION_PAIRS[step][1](), defaultdict(list)

    def record_operation(image, title, magnitude, **_):
        is_factor = title in ("Brightness", "Color", "Contrast", "Sharpness")
        is_relative = step == "rand_augment" and title.startswith("Translate")
        expected[normalize_name(title)].append(magnitude + is_factor if not is_relative else magnitude / 8)
        return image

    reference._apply_image_or_video_transform = record_operation
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for _ in range(SAMPLE_COUNT // 3):
            reference(torch.empty(3, 8, 8))
    assert_same_distributions(record_arguments(monkeypatch, lambda frame: getattr(frame, step)("image")), expected)


def test_fill_color_leaves_earlier_padding_and_blending_unchanged():
    images = np.random.default_rng(0).integers(0, 256, (64, 16, 16, 3), np.uint8)
    sources = DataFrame({"image": images}).mixup("image", alpha=5)
    frames = (sources.trivial_augment("image", fill=fill).epoch(0) for fill in (0.2, (0.2, 0.2, 0.2)))
    gray, color = (frame.batch(64)[0]["image"].float() for frame in frames)
    assert torch.equal(color, gray)

    black = DataFrame({"image": np.zeros_like(images)}).center_crop("image", 20, fill=1)
    options = {"magnitude": 30, "num_ops": 1, "interpolation": "nearest", "fill": (1, 0, 0)}
    pixels = black.rand_augment("image", **options).batch(64, "NHWC")[0]["image"]
    is_red, is_white = ((pixels == torch.tensor(color)).all(-1).flatten(1).any(1) for color in ([255, 0, 0], [255] * 3))
    assert is_red.sum() > 10 and is_white[is_red].all()


def test_fill_color_pads_bound_images():
    frame = DataFrame({"image": np.zeros((40, 8, 8, 3), np.uint8), "other": np.zeros((40, 16, 16, 3), np.float32)})
    batch = frame.with_images("image", "other").trivial_augment("image", fill=(1, 0.5, 0.25)).batch(40, "NHWC")[0]
    assert batch["other"].flatten(0, 2).unique(dim=0).tolist() == [[0, 0, 0], [1, 0.5, 0.25]]


def test_boxes_follow_the_pixels():
    image = np.zeros((80, 80, 3), np.uint8)
    image[30:50, 25:45] = 255
    frame = DataFrame({"image": [image] * 100, "boxes": [[[25, 30, 45, 50]]] * 100}).with_boxes("image")
    rows = [row for row in frame.trivial_augment("image", fill=0) if row["boxes"].tolist() != [[25, 30, 45, 50]]]
    assert len(rows) > 20
    for row in filter(lambda row: len(row["boxes"]), rows):
        ys, xs = np.nonzero(row["image"][..., 0] > 100)
        np.testing.assert_allclose(row["boxes"][0], [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.5)


def test_magnitude_schedule_applies_at_its_start_epoch():
    frame = DataFrame({"image": [IMAGE] * 8})
    for epoch, magnitude in enumerate([2, 20]):
        scheduled, constant = (
            frame.rand_augment("image", 2, value).epoch(epoch) for value in ({0: 2, 1: 20}, magnitude)
        )
        assert torch.equal(scheduled.batch(8)[0]["image"], constant.batch(8)[0]["image"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "timm"}, "timm-inc1"),
        ({"policy": "timm-inc1", "magnitude": 11}, "magnitude must be a number between 0 and 10"),
        ({"magnitude_std": -1}, "magnitude_std"),
        ({"operation_p": 2}, "operation_p"),
        ({"interpolation": "area"}, "interpolation"),
        ({"fill": MEAN_LEVELS}, "0..1 scale"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        DataFrame({"image": [IMAGE]}).rand_augment("image", **options)
