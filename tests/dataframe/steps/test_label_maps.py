"""Label maps in `cutmix` and `cache`."""

import os

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError


@pytest.mark.parametrize(
    "step",
    [
        lambda frame: frame,
        lambda frame: frame.random_crop("image", 30, padding=12, fill=1),
        lambda frame: frame.mosaic("image", 24).random_crop("image", 40, fill=1),
    ],
    ids=["plain", "padded", "mosaic"],
)
@pytest.mark.parametrize("name", ["mask", "label"])
def test_cutmix_moves_the_same_pixels_in_image_and_map(step, name):
    maps = np.random.default_rng(0).integers(0, 100, (20, 24, 24), np.uint8)
    frame = DataFrame({"image": maps[..., None].repeat(3, axis=3), name: maps})
    frame = step(frame.with_masks("image", name, per_object=False))
    changed_count = 0
    for before, after in zip(frame.random_flip("image", 1), frame.cutmix("image").random_flip("image", 1), strict=True):
        red = after["image"][..., 0]
        np.testing.assert_array_equal(after[name], np.where(red < 100, red, 255))
        changed_count += (before[name] != after[name]).any()
    assert changed_count > 15


@pytest.fixture
def files(tmp_path):
    """Images of several sizes, whose maps have different dtypes."""
    rng = np.random.default_rng(0)
    names = ["0.png", "1.png", "2.tif", "3.tif"]
    for index, (name, dtype) in enumerate(zip(names, ["uint8", "uint16", "float32", "int32"], strict=True)):
        size = (20 + index, 31)
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(tmp_path / f"image{index}.png")
        Image.fromarray((rng.random(size) * 60000).astype(np.uint16).astype(dtype)).save(tmp_path / name)
    columns = {"path": [f"image{index}.png" for index in range(4)], "mask_path": names}
    frame = DataFrame({key: [str(tmp_path / name) for name in values] for key, values in columns.items()})
    return frame.read_image("path").read_mask("mask_path")


@pytest.fixture
def decoded_maps(monkeypatch):
    calls, decode = [], ImageFile.decode_labels
    monkeypatch.setattr(ImageFile, "decode_labels", lambda file: calls.append(1) or decode(file))
    return calls


@pytest.mark.parametrize("step", [lambda frame: frame, lambda frame: frame.cache("image", max_side=16)])
def test_cached_maps_are_unchanged_and_decoded_once(files, decoded_maps, step):
    expected = step(files).random_affine("image", degrees=30).epoch(1).column("mask")
    decoded_maps.clear()
    frame = step(files).cache("mask").random_affine("image", degrees=30).epoch(1)
    for _ in range(2):
        for row, expected_map in zip(frame, expected, strict=True):
            np.testing.assert_array_equal(row["mask"], expected_map, strict=True)
    assert len(decoded_maps) == 4


def test_cache_directory_detects_changed_map(files, decoded_maps, tmp_path):
    def read_maps():
        return [row["mask"] for row in files.cache("image", tmp_path / "cache").cache("mask", tmp_path / "cache")]

    first = read_maps()
    first[1][:] = 0  # A row belongs to the caller.
    Image.fromarray(np.full((20, 31), 7, np.uint8)).save(tmp_path / "0.png")
    os.utime(tmp_path / "0.png", (1, 1))
    second = read_maps()
    assert (second[0] == 7).all()
    assert second[1].any()
    assert len(decoded_maps) == 5


def test_cache_stores_maps_that_a_function_computes(files):
    frame = files.map(lambda labels: labels > 100, "mask").with_masks("image", "mask", per_object=False, fill=0)
    cached = frame.cache("mask")
    for _ in range(2):
        for actual, expected in zip(cached, frame, strict=True):
            np.testing.assert_array_equal(actual["mask"], expected["mask"], strict=True)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda frame: frame.cache("mask", max_side=8), "pass max_side= and device= to the cache of their image"),
        (lambda frame: frame.cache("mask").resize("image", 8).cache("mask"), "cached already"),
        (lambda frame: frame.random_flip("image").cache("mask"), "is random because of random_flip"),
    ],
)
def test_invalid_map_cache_is_rejected(files, step, message):
    with pytest.raises(InputError, match=message):
        step(files)


def build_indexed_frame():
    """Each pixel of the image and of its label map holds its own index."""
    indices = np.arange(48, dtype=np.uint8).reshape(1, 6, 8)
    return DataFrame({"image": indices[..., None], "map": indices}).with_masks("image", "map", per_object=False)


@pytest.mark.parametrize("vertical", [False, True])
def test_flipped_image_and_label_map_agree_after_a_nearest_upscale(vertical):
    frame = build_indexed_frame()
    expected = np.flip(frame[0]["map"], 0 if vertical else 1).repeat(2, axis=0).repeat(2, axis=1)
    row = frame.random_flip("image", 1, vertical=vertical).resize("image", (12, 16), "nearest")[0]
    np.testing.assert_array_equal(row["image"][..., 0], expected)
    np.testing.assert_array_equal(row["map"], expected)


@pytest.mark.parametrize("step_name", ["mixup", "mixup_or_cutmix"])
def test_blending_a_label_map_raises_an_error_that_names_cutmix(step_name):
    with pytest.raises(InputError, match="or use cutmix"):
        getattr(build_indexed_frame(), step_name)("image")
