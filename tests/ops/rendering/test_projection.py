"""Layers under perspective transforms and quarter turns, on both renderers."""

from dataclasses import replace

import numpy as np
import pytest

from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.image.recipe import Recipe
from tests.ops.rendering.test_rendering import apply_random_step, create_noise
from tests.support.reference_renderer import render_reference


def create_projected_recipe(seed):
    """Random steps around a quarter turn or a perspective transform, whose horizon may cross the canvas."""
    rng = np.random.default_rng(seed)
    image = create_noise(*rng.integers(8, 30, 2), 3)
    recipe = replace(Recipe.from_arrays([image if seed % 2 else image / np.float32(255)]), dtype=np.dtype(np.float32))
    for _ in range(rng.integers(3)):
        recipe = apply_random_step(recipe, rng)
    if seed % 4 == 0:
        recipe = recipe.apply_transform(transforms.create_quarter_turns(recipe.sizes, rng.integers(1, 4, 1)))
    else:
        corners = np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]]) * 14 + rng.uniform(0, 6, (1, 4, 2))
        forward = transforms.create_perspective_matrices(recipe.sizes[:, ::-1], corners)
        filter_kind = [Filter.ANTIALIASED_LINEAR, Filter.ANTIALIASED_LINEAR, Filter.LINEAR, Filter.CUBIC][seed // 4 % 4]
        recipe = recipe.apply_transform(transforms.create_warp(forward, np.array([[33, 41]]), filter_kind))
    return apply_random_step(recipe, rng) if rng.random() < 0.6 else recipe


def assert_matches_reference(actual, recipe):
    expected, is_ambiguous = render_reference(recipe, 0)
    # A tenth of a uint8 level: coordinates are divided in float32, and the source is noise.
    np.testing.assert_allclose(actual[~is_ambiguous], expected[~is_ambiguous], atol=4e-4)


@pytest.mark.parametrize("seed", range(48))
def test_projected_layer_matches_float64_reference(seed):
    recipe = create_projected_recipe(seed)
    assert_matches_reference(recipe.to_pixels()[0], recipe)
