"""One cache that several frames and processes share."""

import gc
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.dataframe.cache import store
from feedframe.ops.codecs.image_decoder import ImageFile
from tests.support.cache_fixtures import (
    VERIFIED_ROW_COUNT,
    assert_arrays_equal,
    create_noise_image,
    read_images,
    run_in_subprocess,
)


def test_unpickled_store_shares_entries():
    original = store.ImageStore(None, "pickled", 1, 0, None)
    unpickled, entry = pickle.loads(pickle.dumps(original)), np.zeros(1, original.entry_dtype)
    entry["version_token"] = 7
    original.write_pixels(0, entry, 1, create_noise_image(0, (4, 5)))
    entries, is_hit = unpickled.read_entries(np.array([0]), entry["version_token"])
    assert is_hit.all()
    np.testing.assert_array_equal(
        unpickled.read_pixels(entries["offsets"][0, 0], (4, 5, 3)), create_noise_image(0, (4, 5))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs anonymous files")
def test_processes_share_memory_cache_and_remove_its_symlink(image_frame, paths, tmp_path, opened_files, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    expected, frame = read_images(image_frame), image_frame.cache("image")
    code = "list(frame.read_image('path').cache('image'))"
    assert run_in_subprocess(paths, code, TMPDIR=str(temporary_directory)) == 0
    opened_files.clear()
    assert_arrays_equal(read_images(frame), expected)
    assert not opened_files
    del frame
    gc.collect()
    assert not list(temporary_directory.glob("feedframe*"))


def test_dataloader_workers_fill_parent_cache(image_frame, opened_files):
    expected, frame = read_images(image_frame), image_frame.cache("image")
    loader = torch.utils.data.DataLoader(frame, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert_arrays_equal([row["image"].numpy() for row in loader], expected)
    opened_files.clear()
    assert_arrays_equal(read_images(frame), expected)
    assert not opened_files


def test_shuffled_shards_of_concatenated_frames_share_one_cache(paths, opened_files):
    def create_shard(rank):
        concatenated = DataFrame({"path": paths[:2]}).concat(DataFrame({"path": paths[2:]}))
        return concatenated.shuffle().shard(rank=rank, world_size=2).read_image("path").cache("image")

    ranks = [create_shard(0), create_shard(1)]
    rows = [row for _ in range(3) for frame in ranks for row in frame]
    assert sorted(opened_files) == paths
    assert_arrays_equal([row["image"] for row in rows], [ImageFile(row["path"]).decode_pixels() for row in rows])


def test_unpickled_frame_reuses_cache(image_frame, opened_files):
    frame = image_frame.map(np.flipud, "image", keeps_geometry=True).cache("image")
    expected = read_images(frame)
    opened_files.clear()
    assert_arrays_equal(read_images(pickle.loads(pickle.dumps(frame))), expected)
    assert len(opened_files) == VERIFIED_ROW_COUNT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_batches_and_cache_do_not_use_dev_shm(image_frame):
    def list_shared_memory_maps():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "/dev/shm/" in line and "/sem." not in line}

    initial_maps = list_shared_memory_maps()
    frame = image_frame.cache("image").resize("image", (256, 256)).map(np.copy, "image")
    batches = list(frame.options(processes=2).batch(3))
    assert len(batches) == 2 and list_shared_memory_maps() <= initial_maps
