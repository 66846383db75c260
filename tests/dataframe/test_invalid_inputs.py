"""Invalid arguments and arrays raise `InputError`, and never cause an out-of-bounds access in a kernel."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError, interpolate
from feedframe.ops.image.recipe import Recipe

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 9, 11, 3), np.uint8)
EDGE_CASE_VALUES = [
    *(0, -1, np.nan, np.inf, 1e30, 10**18, 10**400, "a", None, np.float16(0.5), np.array(3), torch.tensor(3)),
    *((), (1,), (1, 2, 3), (0, 0), (1e-30, 1e30), ((1, 2), 3)),
]
VALID_ARGUMENTS = {
    "resize": {"size": 5},
    "random_crop": {"size": 5, "padding": 1, "fill": 0, "p": 1},
    "random_resized_crop": {"size": 5, "scale": (0.5, 1), "ratio": (1, 2)},
    "random_affine": {"degrees": 5, "translate": 0.1, "scale": (1, 2), "shear": 3},
    "random_perspective": {"distortion_scale": 0.5, "fill": 0, "p": 1},
    "random_zoom_out": {"side_range": (1, 2), "fill": 0, "p": 1},
    "random_iou_crop": {"side_range": (0.5, 1), "ratio": (1, 2), "min_ious": (0,)},
    "color_jitter": {"contrast": 0.1, "hue": 0.1},
    "random_blur": {"sigma": 1, "p": 1},
    "random_solarize": {"threshold": 0.5, "p": 1},
    "random_posterize": {"bits": 3, "p": 1},
    "random_gamma": {"gamma": 2, "p": 1},
    "random_noise": {"sigma": 0.1, "p": 1},
    "random_jpeg": {"quality": 50, "p": 1},
    "random_erase": {"p": 1, "ratio": (1, 2), "value": 0},
    "random_jitter": {"size": 5, "roundup": 0, "aspect_ratio": 0.1, "offset": 1, "lighting": 0.1, "mean": 0},
    "mosaic": {"size": 5, "fill": 0},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VALID_ARGUMENTS)
def test_edge_case_argument_is_rejected_or_yields_finite_values(name):
    step = getattr(DataFrame({"image": IMAGES, "boxes": [[[1, 1, 5, 5]]] * 3}).with_boxes("image"), name)
    for keyword in VALID_ARGUMENTS[name]:
        for value in EDGE_CASE_VALUES:
            with suppress(InputError):
                row = step("image", **VALID_ARGUMENTS[name] | {keyword: value})[0]
                assert np.isfinite(row["image"]).all() and np.isfinite(row["boxes"]).all()


def test_numpy_scalars_are_accepted_as_arguments():
    frame = DataFrame({"image": IMAGES}).repeat(100)
    actual = frame.resize("image", {np.int64(0): np.uint8(200)}).random_flip("image", np.float32(0.5))
    expected = frame.resize("image", 200).random_flip("image", 0.5)
    assert np.array_equal(actual[np.uint8(7)]["image"], expected[7]["image"])


@pytest.mark.parametrize(
    "images",
    [
        IMAGES[:, ::-1, ::2],
        IMAGES.transpose(0, 2, 1, 3),
        np.broadcast_to(IMAGES[:1, :1], IMAGES.shape),
        IMAGES.astype(">f8"),
    ],
)
def test_output_is_independent_of_strides_and_byte_order(images):
    def render_rotated(array):
        return DataFrame({"image": array}).random_affine("image", degrees=30).column("image")

    contiguous = np.array(images, images.dtype.newbyteorder("="), order="C")
    assert np.array_equal(render_rotated(images), render_rotated(contiguous))
    assert np.array_equal(interpolate(images, (4, 20)), interpolate(contiguous, (4, 20)))


def downscale_repeatedly(frame, count):
    for _ in range(count):
        frame = frame.random_affine("image", degrees=10, scale=(1e-3, 1e-3))
    return frame


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: downscale_repeatedly(frame, 2)[0], "too far"),
        (lambda frame: frame.resize("image", (1, 11)).resize("image", 10**4)[0], "limit"),
        (lambda frame: interpolate(IMAGES, (10**9, 10**9)), "limit"),
        (lambda frame: interpolate(IMAGES[:, :0], (4, 4)), "shape"),
        (lambda frame: frame.repeat(10**18).shuffle()[0], "at most"),
        (lambda frame: frame.random_affine("image", translate=(0.1, 0.1, 0.1)), "translate"),
        (lambda frame: frame.read_image("x", "other", pattern="{id}.jpg")[0], "does not fit the pattern"),
        (lambda frame: frame.with_boxes("image", "x").random_flip("image")[0], "'x' must hold"),
        (lambda frame: frame.with_keypoints("image", "x", flip_pairs=(1, 2)), "pairs of point numbers"),
        (lambda frame: DataFrame({"x": np.array(3)}), "one value per row"),
    ],
)
def test_invalid_call_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call(DataFrame({"image": IMAGES, "x": range(3)}))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("index", [(0, 0), (0, 1), (1, 2)])
def test_kernel_rejects_non_finite_or_out_of_range_matrix(value, index):
    recipe = Recipe.from_stack(IMAGES)
    layers = recipe.layers.copy()
    layers["matrix"][..., index[0], index[1]] = value
    with pytest.raises(InputError, match="too far"):
        replace(recipe, layers=layers).to_pixels()


def test_an_image_beyond_32_bit_offsets_can_be_cropped_but_not_rotated(tmp_path):
    large_image = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(30_000, 30_000, 3))
    large_image[15_000, 15_000] = 7
    cropped = DataFrame({"image": [large_image]}).center_crop("image", 8)
    assert cropped[0]["image"][4, 4].tolist() == [7, 7, 7]
    with pytest.raises(InputError, match="2 GiB"):
        DataFrame({"image": [large_image]}).random_affine("image", degrees=(9, 9), size=8)[0]
