"""Steps that users write with the extension API."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from feedframe.dataframe import DataFrame, extensions, to_source
from feedframe.ops import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3), np.uint8)
BOX = [1.0, 2.0, 4.0, 5.0]


def create_frame():
    return DataFrame({"image": IMAGES, "boxes": [np.array([BOX])] * len(IMAGES)}).with_boxes("image", "boxes")


@pytest.mark.parametrize(
    ("name", "value"),
    [("adjust_brightness", 1.3), ("adjust_contrast", 0.6), ("adjust_saturation", 0.4), ("adjust_hue", 0.1)],
)
def test_color_operations_match_torchvision(name, value):
    frame = extensions.transform_color(create_frame(), "image", lambda _: getattr(extensions, name)(value))
    expected = getattr(functional, name)(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255, value) * 255
    # The result is rounded to uint8.
    np.testing.assert_allclose(frame.column("image"), expected.permute(0, 2, 3, 1), atol=0.55)


def test_a_color_step_is_fused_and_applies_with_probability_p():
    frame = create_frame().random_flip("image", 0)
    frame = extensions.transform_color(frame, "image", lambda _: [extensions.solarize(0)], p=0.5)
    is_inverted = (frame.column("image") == 255 - IMAGES).all(axis=(1, 2, 3))
    assert 5 < is_inverted.sum() < 35
    np.testing.assert_array_equal(frame.column("image")[~is_inverted], IMAGES[~is_inverted])
    assert frame.explain().endswith("random_flip + transform_color")


def test_geometric_step_after_batch_transforms_annotations():
    transpose = [[0, 1, 0], [1, 0, 0], [0, 0, 1]]
    batches = create_frame().batch(40, "NHWC")
    (batch,) = extensions.transform_geometry(batches, "image", lambda sizes, _: (transpose, sizes[:, ::-1]))
    np.testing.assert_array_equal(batch["image"], IMAGES.swapaxes(1, 2))
    assert batch["boxes"][0].tolist() == [[2, 1, 5, 4]]
    assert to_source(batch["boxes"], batch)[0].tolist() == [BOX]


@pytest.mark.parametrize("result", [np.eye(2), np.zeros((3, 3)), np.diag([0, 1, 1]), (np.eye(3), (0, 4))])
def test_invalid_transforms_are_rejected(result):
    with pytest.raises(InputError, match=r"transform_geometry\(<lambda>\) must return"):
        extensions.transform_geometry(create_frame(), "image", lambda *_: result)[0]


def test_random_numbers_depend_on_the_epoch_but_not_on_the_chunk():
    source = DataFrame({"x": np.arange(50.0)})
    frame = extensions.transform_column(source, "x", lambda x, uniform: x + uniform[:, 1], random_count=2)
    values = frame.column("x")
    assert frame.columns == ["x"]
    assert np.floor(values).tolist() == list(range(50))
    assert [frame[index]["x"] for index in range(50)] == values.tolist()
    assert (frame.epoch(1).column("x") != values).all()


def test_the_cache_distinguishes_deterministic_column_steps(tmp_path):
    for shift in (1, 2):
        source = DataFrame({"image": IMAGES})
        frame = extensions.transform_column(source, "image", lambda images, _, shift=shift: images >> shift)
        np.testing.assert_array_equal(frame.cache("image", tmp_path).column("image"), IMAGES >> shift)
