"""Runs the Triton kernel in the interpreter, which is slow, and with `-m cuda` on a GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.gpu_rendering import gpu_renderer
from feedframe.ops.gpu_rendering.gpu_renderer import GpuRenderer
from feedframe.ops.image import color_steps
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.rendering.color_kernels import ColorStepKind
from feedframe.ops.runtime.devices import resolve_device
from tests.ops.rendering.test_rendering import apply_random_step, create_noise
from tests.support.cuda_simulation import NEEDS_CUDA, parametrize_gpu, simulate_gpu, use_as_gpu
from tests.support.reference_renderer import render_reference

ONE = np.ones(1)
NOISE_SEEDS = np.array([[0.3, 0.9]])


def render_on_gpu(recipe, device, layout="NHWC", dtype=torch.float32):
    """Return an NHWC tensor on the CPU."""
    (height, width), channel_count = recipe.sizes[0].tolist(), recipe.channels
    shape = (channel_count, height, width) if layout == "NCHW" else (height, width, channel_count)
    with use_as_gpu(device):
        renderer = GpuRenderer(resolve_device(device))
        # The rows around the output detect stores that are out of bounds.
        batch = renderer.allocate_batch((len(recipe) + 2, *shape), dtype).fill_(99)
        batch.sum().item()
        renderer.render(recipe, batch[1:-1], layout)
    assert (batch[[0, -1]] == 99).all()
    return (batch.permute(0, 2, 3, 1) if layout == "NCHW" else batch)[1:-1].cpu()


def create_float_recipe(*images):
    """The output of a float32 recipe is not rounded to uint8 levels."""
    return replace(Recipe.from_arrays(images), dtype=np.dtype(np.float32))


def assert_matches_reference(recipe, device, layout="NHWC"):
    for row, actual in enumerate(render_on_gpu(recipe, device, layout).numpy()):
        expected, is_ambiguous = render_reference(recipe, row)
        np.testing.assert_allclose(actual[~is_ambiguous], expected[~is_ambiguous], atol=1e-4)  # As on the CPU.


def rotate(recipe, degrees, scale, size, filter_kind=Filter.ANTIALIASED_LINEAR):
    sizes = np.tile(size, (len(recipe), 1))
    linear = transforms.create_rotation_matrices(np.full(len(recipe), degrees)) * scale
    forward = transforms.create_centered_matrices(linear, recipe.sizes, sizes)
    return recipe.apply_transform(transforms.create_warp(forward, sizes, filter_kind))


@pytest.mark.parametrize(
    ("device", "seed"),
    [*(("cpu", seed) for seed in range(30)), *(pytest.param("cuda", seed, marks=NEEDS_CUDA) for seed in range(120))],
)
def test_random_recipe_matches_float64_reference(device, seed):
    rng = np.random.default_rng(seed)
    image = create_noise(*rng.integers(1, 40, 2), 3)
    recipe = create_float_recipe(image if seed % 2 else image / np.float32(255))
    for _ in range(rng.integers(1, 6)):
        recipe = apply_random_step(recipe, rng)
    assert_matches_reference(recipe, device, "NCHW" if seed % 3 else "NHWC")


@parametrize_gpu
@pytest.mark.parametrize("filter_kind", Filter, ids=lambda filter_kind: filter_kind.name)
def test_filter_matches_float64_reference(device, filter_kind):
    recipe = create_float_recipe(create_noise(19, 7, 3))
    size = (19, 7) if filter_kind in (Filter.COPY, Filter.GAUSSIAN) else (11, 12)
    transform = replace(transforms.create_resize(recipe.sizes, size), filters=filter_kind, sigmas=ONE * 0.6)
    assert_matches_reference(recipe.apply_transform(transform), device)


@parametrize_gpu
@pytest.mark.parametrize("filter_kind", [Filter.NEAREST, Filter.ANTIALIASED_LINEAR], ids=["nearest", "linear"])
def test_rotated_crop_matches_float64_reference(device, filter_kind):
    recipe = create_float_recipe(create_noise(40, 50, 3))
    recipe = recipe.apply_transform(transforms.create_crop(recipe.sizes, np.array([[9, 14]]), (20, 27)))
    assert_matches_reference(rotate(recipe, 31.0, 0.7, (17, 22), filter_kind), device)


@parametrize_gpu
@pytest.mark.parametrize("degrees", [0.0, 20.0])
def test_mosaic_of_uint8_and_float_sources_matches_float64_reference(device, degrees):
    recipe = Recipe.concatenate(
        [create_float_recipe(create_noise(9, 11, 3)), create_float_recipe(create_noise(12, 8, 3) / np.float32(255))]
    )
    recipe = recipe.apply_transform(transforms.create_crop(recipe.sizes, np.array([[-1, 0], [-7, -10]]), (20, 20)))
    assert_matches_reference(rotate(recipe.merge_layers(2), degrees, 1.2, (18, 21)), device)


@parametrize_gpu
def test_pixel_centers_on_the_edge_between_two_layers_are_covered(device):
    recipe = create_float_recipe(*np.zeros((2, 8, 8, 3), np.uint8))
    recipe = recipe.apply_transform(transforms.create_crop(recipe.sizes, np.array([[0, 0], [0, -8]]), (8, 16)))
    shear = np.array([[[1.0, -1, -1], [0, 1, 0], [0, 0, 1]]])
    recipe = recipe.merge_layers(2).apply_transform(transforms.create_warp(shear, np.array([[6, 8]]), Filter.LINEAR))
    assert not render_on_gpu(recipe, device).any()


@parametrize_gpu
def test_translucent_layer_is_blended(device):
    first, second = create_noise(2, 5, 6, 3)
    actual = render_on_gpu(create_float_recipe(first, second).merge_layers(2, [1, 0.25]), device)
    np.testing.assert_allclose(actual[0], (0.75 * first + 0.25 * second) / 255, atol=1e-6)


COLOR_STEPS = {
    ColorStepKind.IDENTITY: color_steps.disable_unselected(ONE == 0, color_steps.create_brightness_step(ONE * 9)),
    ColorStepKind.MATRIX: color_steps.create_saturation_step(ONE * 1.7),
    ColorStepKind.CONTRAST: color_steps.create_contrast_step(ONE * 1.3),
    ColorStepKind.HSV: color_steps.create_hsv_step(ONE * -0.3, 1.4, 1.2),
    ColorStepKind.SCALE: color_steps.create_normalize_step(1, ONE * 0.4, ONE * 0.2),
    ColorStepKind.FILL: color_steps.create_fill_step(np.array([[1, 2, 7, 19]]), ONE * 0.1),
    ColorStepKind.SOLARIZE: color_steps.create_solarize_step(ONE * 0.5),
    ColorStepKind.POSTERIZE: color_steps.create_posterize_step(ONE * 3),
    ColorStepKind.GAMMA: color_steps.create_gamma_step(ONE * 0.6),
    ColorStepKind.NOISE: color_steps.create_noise_step(NOISE_SEEDS, 0.3, mean=0.1, clamps=True),
}


@parametrize_gpu
@pytest.mark.parametrize("kind", ColorStepKind, ids=lambda kind: kind.name)
def test_color_step_matches_float64_reference(device, kind):
    recipe = create_float_recipe(create_noise(9, 10, 3)).append_color_steps(COLOR_STEPS[kind])
    assert_matches_reference(recipe, device)


@parametrize_gpu
@pytest.mark.parametrize("channel_count", [1, 5])
def test_noise_in_a_rectangle_matches_the_cpu_renderer(device, channel_count):
    step = color_steps.create_noise_step(NOISE_SEEDS, 1, np.array([[1, 2, 7, 19]]), replaces=True, clamps=False)
    recipe = create_float_recipe(create_noise(21, 10, channel_count)).append_color_steps(step)
    np.testing.assert_allclose(render_on_gpu(recipe, device), recipe.to_pixels(), atol=1e-5)


@parametrize_gpu
def test_gray_image_matches_the_red_channel_of_its_rgb_version(device):
    gray = create_noise(9, 10, 1)
    steps = [COLOR_STEPS[ColorStepKind[name]] for name in ("MATRIX", "CONTRAST", "HSV", "SOLARIZE", "SCALE")]
    expected, _ = render_reference(create_float_recipe(gray.repeat(3, axis=2)).append_color_steps(*steps), 0)
    actual = render_on_gpu(create_float_recipe(gray).append_color_steps(*steps), device)
    np.testing.assert_allclose(actual[0], expected[..., :1], atol=1e-4)


@parametrize_gpu
def test_rows_with_different_contrast_counts_use_the_means_of_all_their_tiles(device):
    recipe = create_float_recipe(*create_noise(3, 23, 25, 3))
    assert gpu_renderer.TILE_PIXELS < 23 * 25
    factors = np.array([0.5, 1.4, 1.8])
    recipe = recipe.append_color_steps(
        color_steps.disable_unselected(factors > 1.5, color_steps.create_contrast_step(factors, about_gray=False)),
        color_steps.create_brightness_step(factors),
        color_steps.disable_unselected(factors > 1, color_steps.create_contrast_step(1 / factors)),
    )
    assert_matches_reference(recipe, device)


@parametrize_gpu
@pytest.mark.parametrize(("channel_count", "layout"), [(2, "NHWC"), (4, "NHWC"), (7, "NCHW")])
def test_any_channel_count_matches_float64_reference(device, channel_count, layout):
    recipe = create_float_recipe(*create_noise(2, 6, 9, channel_count))
    recipe = recipe.apply_transform(transforms.create_resize(recipe.sizes, (7, 9)))
    statistics = np.linspace(0.2, 0.8, channel_count)
    recipe = recipe.append_color_steps(color_steps.create_normalize_step(2, statistics, statistics[::-1]))
    assert_matches_reference(recipe, device, layout)


@parametrize_gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_output_dtype_holds_the_rounded_uint8_levels(device, dtype):
    image = np.arange(256, dtype=np.uint8).reshape(8, 32, 1).repeat(3, axis=2)
    recipe = Recipe.from_arrays([image]).append_color_steps(color_steps.create_brightness_step(ONE * 4 / 3))
    levels = torch.from_numpy(np.rint(image * (4 / 3)).clip(0, 255))
    expected = (levels if dtype == torch.uint8 else levels / 255).to(dtype)
    # The interpreter truncates to bfloat16, whereas a GPU rounds.
    tolerance = 2**-7 if (device, dtype) == ("cpu", torch.bfloat16) else 0
    torch.testing.assert_close(render_on_gpu(recipe, device, "NCHW", dtype)[0], expected, rtol=tolerance, atol=0)


@parametrize_gpu
def test_flip_preserves_float_values_exactly(device):
    depth = np.random.default_rng(0).lognormal(0, 9, (5, 6, 1)).astype(np.float32)
    depth[1, 2], depth[3, 4] = np.nan, np.inf
    recipe = Recipe.from_arrays([depth])
    recipe = recipe.apply_transform(transforms.create_flip(recipe.sizes, np.array([[False, True]])))
    np.testing.assert_array_equal(render_on_gpu(recipe, device)[0], depth[:, ::-1])


@pytest.mark.parametrize("degrees", [0.0, 30.0])
def test_only_the_source_window_is_uploaded_as_uint8_from_pinned_memory(degrees):
    recipe = rotate(Recipe.from_arrays([create_noise(300, 400, 3)]), degrees, 1, (16, 16))
    with simulate_gpu() as cuda:
        GpuRenderer(torch.device("cpu")).render(recipe, torch.zeros(1, 3, 16, 16), "NCHW")
    [(dtype, (byte_count,), is_pinned, stream)] = cuda.copies
    assert (dtype, is_pinned) == (torch.uint8, True) and stream is not cuda.default
    assert 16 * 16 * 3 < byte_count < 32 * 32 * 3


def test_large_sources_are_uploaded_in_groups(monkeypatch):
    monkeypatch.setattr(gpu_renderer, "_MAX_STAGED_PIXELS", 50)
    images, output = create_noise(3, 4, 5, 3), torch.zeros(3, 4, 5, 3, dtype=torch.uint8)
    with simulate_gpu() as cuda:
        GpuRenderer(torch.device("cpu")).render(Recipe.from_stack(images), output, "NHWC")
    assert len(cuda.copies) == 2
    np.testing.assert_array_equal(output, images)


def test_coordinates_beyond_the_renderer_limits_are_rejected():
    with pytest.raises(InputError, match="downscaled or translated too far"):
        render_on_gpu(rotate(Recipe.from_arrays([create_noise(9, 9, 3)]), 30.0, 1e-9, (4, 4)), "cpu")


def test_kernel_compiles_for_sm_80_and_sm_90():
    """Cover both targets, every output dtype and each branch on the channel count."""
    variants = ["80,fp32,3", "80,bf16,1", "90,u8,3", "90,fp16,4"]
    command = [sys.executable, Path(__file__).with_name("compile_kernel.py"), *variants]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.stdout.split() == ["sm_80", "sm_80", "sm_90", "sm_90"], result.stderr
