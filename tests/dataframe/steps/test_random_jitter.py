"""Compares `random_jitter` with recorded outputs of ccv, on its 0..255 scale."""

import json

import cv2
import numpy as np
import pytest
from scipy.stats import norm

from feedframe.dataframe import DataFrame
from feedframe.dataframe.execution.context import Chunk
from feedframe.ops import interpolate, read_image
from feedframe.ops.image import color_steps, jitter
from feedframe.ops.image.recipe import Recipe


@pytest.fixture(scope="module")
def golden_cases(data):
    directory = data / "ccv-golden"
    cases = json.loads((directory / "cases.json").read_text())["cases"]
    assert len(cases) == 42
    outputs = np.load(directory / "outputs.npz")
    return [(case, read_image(directory / case["input"]), outputs[case["name"]]) for case in cases]


def resize_with_ccv_cubic(image, size):
    """Emulate ccv's cubic resampler, including the index truncation that Feedframe corrects."""

    def create_weight_matrix(input_length, output_length):
        weights = np.zeros((output_length, input_length))
        for i in range(output_length):
            position = (i + 0.5) * input_length / output_length - 0.5
            t = position - int(position)
            outer = -0.75 * ((t + 1) ** 3 - 5 * (t + 1) ** 2 + 8 * (t + 1) - 4)
            near, far = (1.25 * u**3 - 2.25 * u**2 + 1 for u in (t, 1 - t))
            taps = np.clip(np.arange(-1, 3) + int(position), 0, input_length - 1)
            np.add.at(weights[i], taps, [outer, near, far, 1 - outer - near - far])
        return weights

    y_weights, x_weights = map(create_weight_matrix, image.shape[:2], size, strict=True)
    return np.einsum("yi,ijc,xj->yxc", y_weights, image, x_weights, optimize=True)


def apply_ccv_edges(source, resized):
    """Replace the first rows and columns of `resized` with ccv's. The other pixels must already match."""
    size = np.array(resized.shape[:2])
    pixels, (top, left) = resize_with_ccv_cubic(source, size), size // source.shape[:2] // 2 + 1
    pixels[top:, left:] = resized[top:, left:]
    return pixels


def emulate_ccv_bugs(monkeypatch):
    """Emulate ccv's two bugs, so that all other pixels and steps can be compared."""
    apply_transform = Recipe.apply_transform

    def apply_ccv_transform(recipe, transform):
        if np.all(transform.filters == jitter.Filter.CUBIC):
            source, resized = recipe.to_pixels()[0], apply_transform(recipe, transform).to_pixels()[0]
            return Recipe.from_arrays([apply_ccv_edges(source, resized)])
        return apply_transform(recipe, transform)

    monkeypatch.setattr(Recipe, "apply_transform", apply_ccv_transform)
    monkeypatch.setattr("scipy.special.ndtri", lambda uniform: uniform)


def run_jitter(case, image, monkeypatch):
    parameters = dict(case["params"])
    random_values = np.array([case.get("draws_u32", [0] * 20)]) / 2**32
    monkeypatch.setattr(Chunk, "generate_uniform", lambda chunk, rng_key, count: random_values[:, :count])
    size = (parameters.pop("rows", 0), parameters.pop("cols", 0))
    resize = (parameters.pop("resize_min"), parameters.pop("resize_max"))
    offset = (parameters.pop("offset_y", 0), parameters.pop("offset_x", 0))
    scaled = {key: np.divide(parameters.pop(key), 255) for key in ("mean", "std") if key in parameters}
    frame = DataFrame({"image": [image]})
    result = frame.random_jitter("image", size if all(size) else None, resize, offset=offset, **parameters, **scaled)
    return result[0]["image"] * (1 if np.any(scaled.get("std")) else 255)


@pytest.mark.parametrize("case_index", range(42))
def test_matches_ccv(golden_cases, case_index, monkeypatch):
    case, image, expected = golden_cases[case_index]
    operation, parameters = case["op"], case["params"]
    if operation == "random_jitter":
        emulate_ccv_bugs(monkeypatch)
        result = run_jitter(case, image, monkeypatch)
    elif operation.startswith("resample"):
        result = interpolate(image / 255, expected.shape[:2], operation.removeprefix("resample_")) * 255
        result = apply_ccv_edges(image, result) if operation == "resample_cubic" else result
    else:
        options = {"about_gray": False} if operation == "contrast" else {}
        step = getattr(color_steps, f"create_{operation}_step")(
            np.array([parameters["factor"]]), clamps=False, **options
        )
        result = Recipe.from_arrays([image]).append_color_steps(step, dtype=np.dtype(np.float32)).to_pixels()[0] * 255
    np.testing.assert_allclose(result, expected, atol=1e-3, rtol=0)


def test_cubic_edges_match_opencv(golden_cases):
    image = next(image for case, image, _ in golden_cases if case["input"] == "tiny.png")
    result = DataFrame({"image": [image]}).random_jitter("image", resize=20)[0]["image"] * 255
    expected = cv2.resize(image.astype(np.float32), (31, 20), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(result, expected, atol=1e-3)


def test_lighting_is_normally_distributed_with_zero_mean():
    gray = np.full((4000, 1, 1, 3), 0.5, np.float32)
    shifts = DataFrame({"image": gray}).random_jitter("image", 1, lighting=0.1).column("image")[:, 0, 0, 0] - 0.5
    sigma = 0.1 * np.linalg.norm([0.5675 * 55.46, 0.7192 * 4.794, 0.4009 * 1.148]) / 255
    quantiles = [0.1, 0.5, 0.9]
    np.testing.assert_allclose(np.quantile(shifts / sigma, quantiles), norm.ppf(quantiles), atol=0.1)
