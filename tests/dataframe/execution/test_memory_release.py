"""Loops that exit early release their threads, files and memory."""

import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame

pytestmark = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")

IMAGE_SIZE = 128
BATCH_BYTES = 4 * 3 * IMAGE_SIZE**2 * 4
PIPELINES = {
    "default": (200, lambda frame: frame),
    "cached": (200, lambda frame: frame.cache("image")),
    "mosaic": (200, lambda frame: frame.mosaic("image", IMAGE_SIZE)),
    "processes": (30, lambda frame: frame.map(abs, "row").options(processes=1)),
}


def measure_resource_usage(unrelated_threads):
    """Return the thread count, open file count, allocated Python block count and resident bytes."""
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("feedframe") and thread not in unrelated_threads:
            thread.join(1)
    resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    file_count = len(list(Path("/proc/self/fd").iterdir()))
    return np.array([threading.active_count(), file_count, sys.getallocatedblocks(), resident_bytes])


@pytest.mark.parametrize("name", PIPELINES)
def test_early_breaks_leak_no_threads_files_or_memory(name, tmp_path):
    epoch_count, add_steps = PIPELINES[name]
    unrelated_threads = set(threading.enumerate())
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(tmp_path / "a.jpg")
    images = DataFrame({"path": [tmp_path / "a.jpg"] * 40, "row": range(40)}).shuffle().read_image("path")
    frame = add_steps(images).random_resized_crop("image", IMAGE_SIZE).batch(4, dtype="float32").options(workers=3)

    def run_partial_epochs(count):
        for epoch in range(count):
            for batch_index, _ in enumerate(frame):
                if batch_index == epoch % 2:
                    break

    list(frame)
    run_partial_epochs(10)
    initial_usage = measure_resource_usage(unrelated_threads)
    run_partial_epochs(epoch_count)
    thread_count, file_count, block_count, resident_bytes = measure_resource_usage(unrelated_threads) - initial_usage
    assert thread_count <= 0 and file_count <= 0
    assert block_count < 1000  # Caches grow slightly. One leaked chunk per epoch would add thousands.
    # The allocator retains some memory. One leaked batch per epoch would add 200 batches.
    assert resident_bytes < 80 * BATCH_BYTES
