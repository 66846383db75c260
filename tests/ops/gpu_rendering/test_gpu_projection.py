import pytest

from tests.ops.gpu_rendering.test_gpu_renderer import render_on_gpu
from tests.ops.rendering.test_projection import assert_matches_reference, create_projected_recipe
from tests.support.cuda_simulation import parametrize_gpu


@parametrize_gpu
@pytest.mark.parametrize("seed", [0, 1, 2, 5, 9, 13, 14])
def test_projected_layer_matches_float64_reference(device, seed):
    recipe = create_projected_recipe(seed)
    assert_matches_reference(render_on_gpu(recipe, device)[0].numpy(), recipe)
