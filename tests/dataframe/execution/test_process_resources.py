"""The lifetime of worker processes, and of the memory that they share."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.ops.runtime import process_pool
from feedframe.ops.runtime.shared_memory import ArenaReader
from tests.support.frame_fixtures import build_range_frame, read_epoch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")

TIMEOUT_SECONDS = 60
PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 96, 3), np.uint8)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def measure_shared_files():
    """Return the allocated bytes of each anonymous file that this process has open, by inode."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if str(path.readlink()) == "/memfd:feedframe (deleted)":
                sizes[path.stat().st_ino] = path.stat().st_blocks * 512
    return sizes


def count_descriptors_and_maps():
    return np.array([len(list(Path("/proc/self/fd").iterdir())), Path("/proc/self/maps").read_text().count("memfd")])


def find_mapped_file(array):
    """Return the name and the inode of the file that `array` maps."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, _, _, inode, *name = line.split()
        if array.ctypes.data in range(*(int(address, 16) for address in addresses.split("-"))):
            return " ".join(name), int(inode)
    raise AssertionError("the array is in no mapping")


@pytest.fixture
def batches():
    return DataFrame({"image": PIXELS, "row": range(64)}).shuffle().batch(4, "NHWC").options(processes=2)


def has_source_pixels(batch):
    return np.array_equal(batch["image"].numpy(), PIXELS[batch["row"].numpy()])


def test_retained_batches_are_in_shared_memory_and_use_no_descriptors(batches):
    retained = list(batches)
    initial_counts = count_descriptors_and_maps()
    retained += [batch for _ in range(5) for batch in batches]
    assert (count_descriptors_and_maps() <= initial_counts).all()
    assert all(map(has_source_pixels, retained))
    assert find_mapped_file(retained[0]["image"].numpy())[0] == "/memfd:feedframe (deleted)"


def test_a_view_keeps_its_batch_and_other_memory_is_reused(batches):
    batch = next(iter(batches))
    view, expected = batch["image"][1, 5], PIXELS[batch["row"][1], 5]
    del batch
    addresses = {batch["image"].zero_().data_ptr() for _ in range(20) for batch in batches}
    assert len(addresses) < 40
    np.testing.assert_array_equal(view, expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_keeps_its_batch(batches):
    batch = next(iter(batches))
    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(read_end, 1)
        os._exit(0 if has_source_pixels(batch) else 1)
    del batch
    try:
        for _ in range(3):
            for batch in batches:
                batch["image"].zero_()
    finally:
        os.write(write_end, b".")
        os.close(read_end)
        os.close(write_end)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("convert", [np.asarray, np.flipud, torch.from_numpy])
def test_rebuilt_pipelines_share_one_copy_of_an_array_until_the_source_is_dropped(convert):
    table = convert(np.arange(1 << 18))
    source = build_range_frame(2).options(processes=2)
    results = [
        set(read_epoch(source.map(lambda _, scale=scale: (find_mapped_file(np.asarray(table)), table[scale] * 1), "x")))
        for scale in (1, 2)
    ]
    assert [{int(value) for _, value in result} for result in results] == [{int(table[1])}, {int(table[2])}]
    ((_, inode),) = {file for result in results for file, _ in result}
    assert measure_shared_files()[inode] == table.nbytes
    del source
    gc.collect()
    assert inode not in measure_shared_files()


def test_a_memory_mapped_array_is_not_copied(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(1 << 19).reshape(-1, 2))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")[1000:, 1]
    frame = DataFrame({"x": table}).take(2).map(lambda x: (x, find_mapped_file(table)[0]), "x").options(processes=2)
    assert read_epoch(frame) == [(value, str(tmp_path / "table.npy")) for value in (2001, 2003)]


def test_workers_persist_across_epochs_and_rebuilt_pipelines():
    frames = (build_range_frame(200).map(lambda _: os.getpid(), "x").options(processes=2) for _ in range(3))
    assert len({pid for frame in frames for _ in range(2) for pid in read_epoch(frame)}) <= 2


def test_a_dead_worker_is_an_error_and_the_next_loop_has_new_workers():
    def crash_on_row(x):
        return os.kill(os.getpid(), signal.SIGKILL) if x == 30 else x

    frame = build_range_frame(40).map(crash_on_row, "x").options(processes=1, on_error="skip")
    with pytest.raises(BrokenProcessPool, match=r"worker process \d+ was killed by SIGKILL.*reduce processes="):
        list(frame)
    assert read_epoch(frame.take(30)) == list(range(30))


def test_a_worker_that_is_blocked_after_its_loop_ended_is_stopped(monkeypatch, tmp_path):
    def block_on_row(x):
        if x == 1:
            (tmp_path / "blocked").touch()
            time.sleep(10 * TIMEOUT_SECONDS)
        return os.getpid()

    monkeypatch.setattr(process_pool, "_CANCELLATION_TIMEOUT_SECONDS", 0)
    frame = build_range_frame(2).map(block_on_row, "x").batch(1).options(processes=1, workers=1, prefetch=1)
    worker_pid = next(batches := iter(frame))["x"].item()
    wait_until((tmp_path / "blocked").exists)
    batches.close()
    wait_until(lambda: not is_running(worker_pid))


def test_idle_workers_exit_and_retained_rows_stay_valid(monkeypatch):
    frame = DataFrame({"image": PIXELS}).map(lambda image: (image, os.getpid()), "image", into=["image", "pid"])
    rows = list(frame.map(lambda image: image.astype(np.float32), "image").options(processes=1))
    _, inode = find_mapped_file(rows[0]["image"])
    pool = process_pool._pools[os.getpid(), 1]
    monkeypatch.setattr(pool, "_try_unregister", lambda _, call=pool._try_unregister: call(float("inf")))
    wait_until(lambda: not is_running(rows[0]["pid"]))
    del rows[1:]
    wait_until(lambda: measure_shared_files()[inode] <= rows[0]["image"].nbytes + 8192)
    np.testing.assert_array_equal(rows[0]["image"], PIXELS[0])


# The script has no main guard, and its worker is blocked in native code that holds the GIL.
BLOCKED_PROGRAM = """
import ctypes, os
from feedframe.dataframe import DataFrame

def block_forever(_):
    print(os.getpid())
    ctypes.PyDLL(None).pause()

list(DataFrame({"x": range(4)}).map(block_forever, "x").options(processes=1))
"""


def test_workers_exit_when_the_parent_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(BLOCKED_PROGRAM)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as parent:
        try:
            worker_pid = int(parent.stdout.readline())
            assert is_running(worker_pid)
        finally:
            parent.kill()
    wait_until(lambda: not is_running(worker_pid))


def test_arenas_of_a_large_server_fit_in_the_address_space(monkeypatch):
    process_count, page_bytes = 112, 4096
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": (2 << 40) // page_bytes, "SC_PAGE_SIZE": page_bytes}.get)
    arenas = [ArenaReader(process_pool._get_arena_size(process_count)) for _ in range(process_count)]
    assert min(arena.file.region.size for arena in arenas) > 64 << 30
