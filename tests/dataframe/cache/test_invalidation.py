"""Which entries a cache reuses after its files, rows or functions change."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.cache.fingerprint import compute_fingerprint
from feedframe.ops.errors import InputError
from tests.support.cache_fixtures import SIZES, VERIFIED_ROW_COUNT, assert_arrays_equal, create_noise_image, read_images


def test_modified_file_invalidates_its_entry(paths, tmp_path, opened_files):
    frame = DataFrame({"name": [Path(path).name for path in paths]})
    frame = frame.read_image("name", pattern=f"{tmp_path}/{{}}").cache("image")
    original_images = read_images(frame)
    file_status = os.stat(paths[4])  # noqa: PTH116
    Image.fromarray(create_noise_image(9, SIZES[4])).save(paths[4])
    os.utime(paths[4], ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    opened_files.clear()
    for _ in range(2):
        assert_arrays_equal(
            read_images(frame), [*original_images[:4], create_noise_image(9, SIZES[4]), original_images[5]]
        )
    assert opened_files == [paths[4]]
    Path(paths[0]).unlink()
    with pytest.raises(InputError, match=r"0\.jpg"):
        read_images(frame)


def test_disk_cache_persists_and_distinguishes_functions(image_frame, tmp_path, opened_files):
    def read_cached_images(function):
        return read_images(image_frame.map(function, "image").cache("image", tmp_path / "cache"))

    def create_adder(amount):
        return lambda image: image + np.uint8(amount)

    original_images = read_images(image_frame)
    for function in (create_adder(1), create_adder(2), lambda image: image // 2, lambda image: image // 3):
        assert_arrays_equal(read_cached_images(function), list(map(function, original_images)))
    gc.collect()
    frame = image_frame.map(create_adder(2), "image").cache("image", tmp_path / "cache")
    opened_files.clear()
    assert_arrays_equal(read_images(frame), [image + 2 for image in original_images])
    assert len(opened_files) == VERIFIED_ROW_COUNT


def test_reordered_rows_do_not_hit_stale_entries(paths, tmp_path):
    for order in (paths, [paths[0], *paths[-2:0:-1], paths[-1]]):
        frame = DataFrame({"path": order}).read_image("path")
        assert_arrays_equal(read_images(frame.cache("image", tmp_path / "cache")), read_images(frame))


def test_fingerprint_covers_globals_helpers_and_methods():
    source = """
GAIN = {}
def apply_gain(x):
    return x * GAIN
class Step:
    size: int
    def __call__(self, x):
        return apply_gain(x) + {}
"""

    def compute_step_fingerprint(*constants):
        namespace = {"__name__": "__main__"}
        exec(source.format(*constants), namespace)
        return compute_fingerprint(namespace["Step"]())

    assert compute_step_fingerprint(1, 1) == compute_step_fingerprint(1, 1)
    assert len({compute_step_fingerprint(1, 1), compute_step_fingerprint(2, 1), compute_step_fingerprint(1, 2)}) == 3


def test_untracked_inputs_require_version(paths, tmp_path):
    def load_image(row):
        return Image.open(tmp_path / f"{row}.png")

    mapped_frame = DataFrame({"row": [4]}).map(load_image, "row", into="image")
    for frame in mapped_frame, DataFrame.from_dataset([create_noise_image(0, (4, 4))]):
        with pytest.raises(InputError, match="version="):
            frame.cache("image", tmp_path / "cache")
    for version in 1, 2:
        Image.fromarray(create_noise_image(version, (5, 5))).save(paths[4])
        assert_arrays_equal(
            read_images(mapped_frame.cache("image", tmp_path / "cache", version=version)),
            [create_noise_image(version, (5, 5))],
        )
    path_frame = DataFrame({"path": paths[4:5]}).map(Image.open, "path", into="image")
    assert_arrays_equal(read_images(path_frame.cache("image", tmp_path / "cache")), [create_noise_image(2, (5, 5))])


def test_cached_dataset_is_read_only_for_verification(paths):
    fetched_indices = []

    class NoiseDataset:
        def __len__(self):
            return len(paths)

        def __getitem__(self, row_index):
            fetched_indices.append(row_index)
            return create_noise_image(row_index, SIZES[row_index])

    frame = DataFrame.from_dataset(NoiseDataset(), columns="image").cache("image")
    for _ in range(2):
        fetched_indices.clear()
        assert_arrays_equal(read_images(frame), [create_noise_image(row, size) for row, size in enumerate(SIZES)])
    assert len(fetched_indices) == VERIFIED_ROW_COUNT
