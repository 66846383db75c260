"""The gamma and noise color steps on the CPU. `test_kernel_builds.py` repeats these tests at other vector widths."""

import numpy as np
import pytest
from scipy import stats

from feedframe.ops.geometry import transforms
from feedframe.ops.image import color_steps
from feedframe.ops.image.recipe import Recipe
from tests.support.reference_noise import generate_reference_noise

SEEDS = np.array([[0.25, 1 - 2**-53]])
INTEGER_SEEDS = 2**22, 2**24 - 1


def render_steps(image, steps):
    return Recipe.from_arrays([image.astype(np.float32)] * len(steps)).append_color_steps(steps).to_pixels()


@pytest.mark.parametrize("gamma", [0.05, 0.45, 1, 2.2, 20])
def test_gamma_matches_float64_power(gamma):
    image = np.concatenate([[0], np.geomspace(2e-6, 4, 998), [1]]).astype(np.float32).reshape(25, 40, 1)
    (actual,) = render_steps(image, color_steps.create_gamma_step(np.array([gamma])))
    np.testing.assert_allclose(actual, image.astype(float) ** gamma, rtol=2e-5, atol=1e-30)


def test_gamma_maps_negative_values_and_rounding_errors_to_zero():
    assert not render_steps(np.array([[-0.1, 1e-7]]), color_steps.create_gamma_step(np.array([0.1]))).any()


@pytest.mark.parametrize("channel_count", [1, 3, 5])
def test_added_noise_matches_reference(channel_count):
    image = np.random.default_rng(0).random((37, 21, channel_count))
    (actual,) = render_steps(image, color_steps.create_noise_step(SEEDS, 0.3, mean=0.1, clamps=True))
    expected = image + 0.1 + 0.3 * generate_reference_noise(image.shape, *INTEGER_SEEDS)
    np.testing.assert_allclose(actual, expected.clip(0, 1), atol=1e-6)


@pytest.mark.parametrize("box", [(3, 17, 11, 33), (-4, -4, 99, 16), (5, 5, 5, 9)])
def test_noise_replaces_only_its_rectangle(box):
    expected = np.full((37, 21, 3), np.inf)
    (actual,) = render_steps(
        expected, color_steps.create_noise_step(SEEDS, 1, np.array([box]), replaces=True, clamps=False)
    )
    x0, y0, x1, y1 = np.maximum(box, 0)
    expected[y0:y1, x0:x1] = generate_reference_noise(expected.shape, *INTEGER_SEEDS)[y0:y1, x0:x1]
    np.testing.assert_allclose(actual, expected, atol=3e-6)


def test_noise_is_normal_and_uncorrelated_across_seeds_rows_columns_and_channels():
    seeds = np.array([[0, 0], [0, 1], [1, 1], [1, 2]]) / 2**24
    noise = render_steps(np.zeros((256, 256, 3)), color_steps.create_noise_step(seeds, 1, clamps=False))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for axis in range(4):
        for values in (noise, np.abs(noise)):
            correlation = np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]
            assert abs(correlation) < 4 / np.sqrt(noise.size)


def test_noise_follows_a_later_flip():
    recipe = Recipe.from_arrays([np.zeros((4, 6, 3), np.float32)])
    recipe = recipe.append_color_steps(color_steps.create_noise_step(SEEDS, 1, clamps=False))
    flipped = recipe.apply_transform(transforms.create_flip(recipe.sizes, np.array([[False, True]])))
    np.testing.assert_array_equal(flipped.to_pixels()[0], recipe.to_pixels()[0][:, ::-1])
