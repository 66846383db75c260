"""A cache whose storage is full, corrupt or locked, or whose writer is killed."""

import errno
import os
import signal
import threading

import numpy as np
import pytest

from feedframe.dataframe.cache import mapped_file, store
from tests.support.cache_fixtures import (
    SIZES,
    assert_arrays_equal,
    read_images,
    run_in_subprocess,
)


@pytest.mark.parametrize("limit", ["max_bytes", "low free space", "no free space", "full disk"])
def test_full_cache_falls_back_to_decoding(image_frame, tmp_path, opened_files, monkeypatch, caplog, limit):
    cache_directory, original_pwrite = tmp_path / "cache", os.pwrite

    def write_until_full(file, data, offset):
        if offset >= 400_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_pwrite(file, data[: 400_000 - offset], offset)

    if limit == "full disk":
        monkeypatch.setattr(os, "pwrite", write_until_full)
    elif limit != "max_bytes":
        free_bytes = 400_000 if limit == "low free space" else 0
        monkeypatch.setattr(
            mapped_file.DiskBacking, "get_free_bytes", lambda self: free_bytes - self.path.stat().st_size
        )
    expected = read_images(image_frame)
    max_bytes = 400_000 if limit == "max_bytes" else None
    frame = image_frame.cache("image", cache_directory, max_bytes=max_bytes).options(workers=0)
    assert_arrays_equal(read_images(frame), expected)
    opened_files.clear()
    assert_arrays_equal(read_images(frame), expected)
    assert len(opened_files) == (6 if limit == "no free space" else 4)
    assert sum(file.stat().st_size for file in cache_directory.iterdir()) <= 401_000
    assert caplog.text.count("decoded as usual") == 1


@pytest.mark.parametrize("corruption", ["truncation", "header", "entry", "reboot"])
def test_corrupt_cache_file_is_not_used(image_frame, tmp_path, monkeypatch, corruption):
    expected, unsynced_frame = read_images(image_frame), image_frame.cache("image", tmp_path / "cache")
    read_images(unsynced_frame)
    (file,) = (tmp_path / "cache").iterdir()
    data = bytearray(file.read_bytes())
    if corruption == "reboot":
        data[1000:] = bytes(len(data) - 1000)
        monkeypatch.setattr(store, "_read_boot_id", lambda: 1)
    elif corruption != "truncation":
        data[0 if corruption == "header" else 80] ^= 1
    file.write_bytes(data[:5000] if corruption == "truncation" else data)
    assert_arrays_equal(read_images(image_frame.cache("image", tmp_path / "cache")), expected)


@pytest.mark.parametrize(
    ("field", "value"),
    [("offsets", 1 << 36), ("offsets", -64), ("shape", 30000), ("shape", -1), ("max_reduction", 64), ("sizes", 0)],
)
def test_out_of_bounds_entry_is_not_used(image_frame, tmp_path, field, value):
    def read_cached_images():
        return read_images(image_frame.cache("image", tmp_path / "cache").random_flip("image", 0))

    expected, entry_dtype = read_cached_images(), store.create_entry_dtype(1)
    (file,) = (tmp_path / "cache").iterdir()
    entries = np.memmap(file, entry_dtype, offset=64, shape=len(SIZES))
    assert np.array_equal(entries["checksum"], store._compute_checksums(entries))
    entries[field] = value
    entries["checksum"] = store._compute_checksums(entries)
    entries.flush()
    assert_arrays_equal(read_cached_images(), expected)


def test_store_finalizer_does_not_block_on_file_lock(tmp_path):
    stores = [store.ImageStore(tmp_path, "collected", 1, 0, None)]
    collector = threading.Thread(target=stores.clear, daemon=True)
    with store._open_locked(next(tmp_path.iterdir())):
        collector.start()
        collector.join(60)
        assert not collector.is_alive()


def test_sigkill_during_write_preserves_earlier_entries(image_frame, paths, tmp_path, opened_files):
    code = f"""
write = os.pwrite
def kill_during_third_image(file, data, offset):
    if len(data) == {np.prod(SIZES[2]) * 3}:
        write(file, data[:1000], offset)
        os.kill(os.getpid(), 9)
    return write(file, data, offset)
os.pwrite = kill_during_third_image
list(frame.read_image('path').cache('image', {str(tmp_path / "cache")!r}).options(workers=0))
"""
    expected = read_images(image_frame)
    assert run_in_subprocess(paths, code) == -signal.SIGKILL
    frame = image_frame.cache("image", tmp_path / "cache")
    opened_files.clear()
    for _ in range(2):
        assert_arrays_equal(read_images(frame), expected)
    assert len(opened_files) == len(set(opened_files)) > 0
    assert paths[2] in opened_files
    assert paths[0] not in opened_files
