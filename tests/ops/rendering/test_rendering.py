from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from feedframe.ops import interpolate
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.image import color_steps
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.rendering import cpu_renderer
from feedframe.ops.rendering.cpu_renderer import BFLOAT16
from feedframe.ops.runtime.memory import allocate_aligned_zeros
from tests.support import reference_renderer

SIDES = st.integers(1, 70)
SIZES = st.tuples(SIDES, SIDES)


def create_noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@given(SIZES, SIZES)
def test_letterbox_matches_aligned_bilinear_with_gray_padding(size, canvas):
    image = create_noise(*size, 3)
    (height, width), (new_height, new_width) = size, canvas
    if new_width * height < new_height * width:
        scaled_size = max(1, height * new_width // width), new_width
    else:
        scaled_size = new_height, max(1, width * new_height // height)
    planar = torch.from_numpy(image).double().permute(2, 0, 1)[None]
    top, left = (new_height - scaled_size[0]) // 2, (new_width - scaled_size[1]) // 2
    expected = np.full((*canvas, 3), 127.5)
    resized = F.interpolate(planar, scaled_size, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
    expected[top : top + scaled_size[0], left : left + scaled_size[1]] = resized

    recipe = Recipe.from_arrays([image])
    for transform in transforms.create_letterbox(recipe.sizes, canvas):
        recipe = recipe.apply_transform(transform)
    # The tolerance covers rounding to uint8.
    np.testing.assert_allclose(recipe.to_pixels()[0], expected, atol=0.501)


def apply_random_step(recipe, rng):
    size, ones = rng.integers(1, 28, 2), np.ones(1)
    match rng.integers(9):
        case 0 | 1:
            mode = rng.choice(["nearest", "bilinear", "bilinear", "area", "cubic"])
            return recipe.apply_transform(
                transforms.create_resize(recipe.sizes, size, mode, antialias=rng.random() < 0.7)
            )
        case 2:
            return recipe.apply_transform(transforms.create_crop(recipe.sizes, rng.integers(-6, 6, (1, 2)), size))
        case 3:
            return recipe.apply_transform(transforms.create_flip(recipe.sizes, rng.random((1, 2)) < 0.5))
        case 4:
            degrees = rng.uniform(-180, 180, 1) * rng.integers(2)
            linear = transforms.create_rotation_matrices(degrees) * rng.uniform(0.4, 2)
            forward = transforms.create_centered_matrices(linear, recipe.sizes, size[None], rng.uniform(-3, 3, 2))
            return recipe.apply_transform(transforms.create_warp(forward, size[None], Filter.ANTIALIASED_LINEAR))
        case 5:
            return recipe.append_color_steps(
                color_steps.create_saturation_step(ones * 1.7), color_steps.create_brightness_step(ones * 0.8)
            )
        case 6:
            return recipe.append_color_steps(
                color_steps.create_contrast_step(ones * 1.3, about_gray=rng.random() < 0.5)
            )
        case 7:
            return recipe.append_color_steps(
                color_steps.create_brightness_step(ones),
                color_steps.create_hsv_step(ones * rng.uniform(-0.5, 0.5), 1.4, 1.2),
            )
    return recipe.append_color_steps(color_steps.create_fill_step(np.array([[1, 2, 7, 19]]), np.array([0.1, 0.2, 0.9])))


@pytest.mark.parametrize("seed", range(120))
def test_kernel_matches_float64_reference(seed):
    rng = np.random.default_rng(seed)
    image = create_noise(*rng.integers(1, 40, 2), 3)
    recipe = Recipe.from_arrays([image if seed % 2 else image / np.float32(255)])
    recipe = replace(recipe, dtype=np.dtype(np.float32))
    for _ in range(rng.integers(1, 6)):
        recipe = apply_random_step(recipe, rng)
    expected, is_ambiguous = reference_renderer.render_reference(recipe, 0)
    nchw = np.empty((1, 3, *recipe.sizes[0]), np.float32)
    recipe.render(nchw, "NCHW")
    # The tolerance is 1/40 of a uint8 level: warps compute taps in float32, and hue shifts amplify the error.
    np.testing.assert_allclose(nchw[0].transpose(1, 2, 0)[~is_ambiguous], expected[~is_ambiguous], atol=1e-4)
    np.testing.assert_array_equal(recipe.to_pixels()[0], nchw[0].transpose(1, 2, 0))


def test_fused_rotations_do_not_read_cropped_pixels():
    image = np.full((40, 40, 3), 255, np.uint8)
    image[10:30, 10:30] = 0
    recipe = Recipe.from_arrays([image])
    recipe = recipe.apply_transform(transforms.create_crop(recipe.sizes, np.array([[10, 10]]), (20, 20)))
    canvas = np.array([[40, 40]])
    for degrees in (30.0, -50.0):
        forward = transforms.create_centered_matrices(
            transforms.create_rotation_matrices(np.array([degrees])) * 0.8, recipe.sizes, canvas
        )
        recipe = recipe.apply_transform(transforms.create_warp(forward, canvas, Filter.ANTIALIASED_LINEAR))
    assert recipe.sources[0, 0] is image, "all three steps should have fused"
    assert set(np.unique(recipe.to_pixels())) == {0, 128}


def test_upscale_is_not_fused_with_downscale():
    image = create_noise(64, 64, 3)
    recipe = Recipe.from_arrays([image])
    for size in ((8, 8), (64, 64)):
        recipe = recipe.apply_transform(transforms.create_resize(recipe.sizes, size))
    expected = interpolate(interpolate(image, (8, 8), antialias=True), (64, 64))
    np.testing.assert_array_equal(recipe.to_pixels()[0], expected)


def test_float16_and_bfloat16_rounding_matches_torch():
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(4000) * 10.0 ** rng.uniform(-9, 6, 4000)).astype(np.float32)
    recipe = Recipe.from_stack(values.reshape(1, 40, 100, 1))
    float16_output, bfloat16_output = np.empty((1, 40, 100, 1), np.float16), np.empty((1, 40, 100, 1), BFLOAT16)
    recipe.render(float16_output, "NHWC")
    recipe.render(bfloat16_output, "NHWC")
    assert torch.equal(torch.from_numpy(float16_output.ravel()), torch.from_numpy(values).half())
    assert torch.equal(
        torch.from_numpy(bfloat16_output.ravel()).view(torch.bfloat16), torch.from_numpy(values).bfloat16()
    )


SMALL_IMAGE = [[0, 1], [2, 4]]
LARGE_IMAGE = np.dstack([[[0, -1, -2, 0], [1, 2, 4, 4], [2, 2, 1, 1]], [[1, 2, 3, 4], [2, 2, 2, 2], [-2, 2, -4, 4]]])
# fmt: off
GGML_VECTORS = [
    (SMALL_IMAGE, "nearest", [[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 4, 4], [2, 2, 4, 4]]),
    (SMALL_IMAGE, "bilinear", [[0, .25, .75, 1], [.5, .8125, 1.4375, 1.75], [1.5, 1.9375, 2.8125, 3.25],
                               [2, 2.5, 3.5, 4]]),
    (SMALL_IMAGE, "aligned", [[0, .3333, .6667, 1], [.6667, 1.1111, 1.5556, 2], [1.3333, 1.8889, 2.4444, 3],
                              [2, 2.6667, 3.3333, 4]]),
    (SMALL_IMAGE, "aligned", [[0, 1], [1, 2.5], [2, 4]]),
    (LARGE_IMAGE, "nearest", np.dstack([[[0, -2]], [[1, 3]]])),
    (LARGE_IMAGE, "bilinear", np.dstack([[[.1667, -.375, .75], [1.7917, 1.875, 1.75]],
                                         [[1.375, 2.375, 3.375], [-.5, -.25, 2.5]]])),
    (LARGE_IMAGE, "aligned", np.dstack([[[0, -1.5, 0], [2, 1.5, 1]], [[1, 2.5, 4], [-2, -1, 4]]])),
]
# fmt: on


@pytest.mark.parametrize(("image", "mode", "expected"), GGML_VECTORS)
def test_interpolate_matches_ggml_test_vectors(image, mode, expected):
    size, is_aligned = np.shape(expected)[:2], mode == "aligned"
    actual = interpolate(image, size, "bilinear" if is_aligned else mode, align_corners=is_aligned)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {"antialias": antialias}) for mode in ("bilinear", "cubic") for antialias in (False, True)),
        *((mode, {"align_corners": True}) for mode in ("bilinear", "cubic")),
    ],
)
@given(SIZES, SIZES, st.integers(1, 5))
def test_interpolate_matches_torch(mode, options, input_size, output_size, channel_count):
    images = create_noise(2, *input_size, channel_count) / 255
    planar = torch.from_numpy(images).permute(0, 3, 1, 2)
    if options.get("antialias"):  # Torch treats an output of width 1 as channels-last.
        output_size = (output_size[0], max(output_size[1], 2))
    expected = F.interpolate(planar, output_size, mode=mode.replace("cubic", "bicubic"), **options).permute(0, 2, 3, 1)
    np.testing.assert_allclose(interpolate(images, output_size, mode, **options), expected, atol=2e-6)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_output_that_bypasses_the_cache_has_the_same_values(monkeypatch, layout, dtype):
    monkeypatch.setattr(cpu_renderer, "_MIN_UNCACHED_BYTES", 0)
    images = np.random.default_rng(0).integers(0, 256, (2, 21, 128, 3), np.uint8)
    recipe = Recipe.from_stack(images).append_color_steps(color_steps.create_brightness_step(np.ones(2)))
    expected = (images if dtype == np.uint8 else images / 255).transpose((0, 3, 1, 2) if layout == "NCHW" else range(4))
    recipe.render(output := allocate_aligned_zeros(expected.shape, dtype), layout)
    np.testing.assert_allclose(output, expected, atol=3e-4)
