"""The values that `cache` returns, the files that it reads, and its arguments."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from tests.support.cache_fixtures import SIZES, assert_arrays_equal, read_images


@pytest.mark.parametrize(
    ("upstream_steps", "downstream_steps"),
    [
        (lambda frame: frame, lambda frame: frame),
        (lambda frame: frame, lambda frame: frame.random_resized_crop("image", 16).random_flip("image").batch(4)),
        (lambda frame: frame.resize("image", 60), lambda frame: frame.random_resized_crop("image", 16)),
        (lambda frame: frame.map(np.flipud, "image"), lambda frame: frame.letterbox("image", 32)),
        (lambda frame: frame, lambda frame: frame.mosaic("image", 24)),
    ],
)
def test_cache_preserves_pixel_values(image_frame, upstream_steps, downstream_steps):
    cached = downstream_steps(upstream_steps(image_frame).cache("image"))
    expected = downstream_steps(upstream_steps(DataFrame({"path": image_frame.column("path")}).read_image("path")))
    for _ in range(4):
        assert_arrays_equal(read_images(cached), read_images(expected))


@pytest.mark.parametrize("max_side", [None, 100])
def test_cache_hit_reads_no_file(paths, opened_files, max_side):
    frame = DataFrame({"path": paths, "boxes": [np.array([[5.0, 5, 30, 30]])] * len(paths)})
    frame = frame.read_image("path").with_boxes("image", "boxes").letterbox("image", 128)
    frame = frame.cache("image", max_side=max_side).batch(4)
    first_epoch = list(frame)
    assert sorted(opened_files) == paths
    for hit, miss in zip(frame, first_epoch, strict=True):
        assert torch.equal(hit["image"], miss["image"])
        assert_arrays_equal(hit["boxes"], miss["boxes"])
        np.testing.assert_array_equal(hit.source_transforms["image"], miss.source_transforms["image"])
    assert len(opened_files) == len(paths)


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_images_of_other_modes_are_cached(paths, opened_files, mode):
    frame = DataFrame({"path": paths}).read_image("path", mode=mode)
    expected, cached = read_images(frame.center_crop("image", 30)), frame.cache("image").center_crop("image", 30)
    opened_files.clear()
    for _ in range(2):
        assert_arrays_equal(read_images(cached), expected)
    assert sorted(opened_files) == paths


def test_upstream_function_reads_cached_image(image_frame, paths, opened_files):
    frame = image_frame.map(np.mean, "image", into="brightness").cache("image")
    assert frame.column("brightness") == frame.column("brightness")
    assert sorted(opened_files) == paths


def test_max_side_only_downscales_and_transforms_boxes(paths):
    boxes = [np.array([[0.0, 0, width, height]]) for height, width in SIZES]
    frame = DataFrame({"path": paths, "boxes": boxes}).read_image("path").with_boxes("image", "boxes")
    frame = frame.cache("image", max_side=100)
    for _ in range(2):
        rows = list(frame)
        assert [row["image"].shape[:2] for row in rows[:2]] == [(75, 100), (90, 70)]
        np.testing.assert_allclose(rows[0]["boxes"], [[0, 0, 100, 75]], atol=1e-4)
        np.testing.assert_array_equal(rows[1]["image"], Image.open(paths[1]))
        # Pillow rounds between its two passes.
        expected = Image.open(paths[4]).resize((65, 100), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(rows[4]["image"], np.asarray(expected, int), atol=1)


def test_cache_rejects_invalid_arguments(image_frame, tmp_path, paths):
    thread_local = threading.local()
    for call, message in [
        (lambda: image_frame.random_flip("image").cache("image"), "random_flip"),
        (lambda: image_frame.cache("image", max_side=0), "max_side"),
        (lambda: image_frame.resize("image", {0: 64, 5: 32}).cache("image", max_side=50), "because of resize"),
        (lambda: image_frame.cache("image", 640), "directory"),
        (lambda: image_frame.cache("image", paths[0]), "cannot keep a cache"),
        (lambda: image_frame.cache("image").cache("image"), "cached already"),
        (lambda: image_frame.map(lambda x: thread_local and x, "image").cache("image", tmp_path), "cannot be compared"),
        (lambda: read_images(image_frame.map(lambda x: x / 255, "image").cache("image")), "uint8"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
