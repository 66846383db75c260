"""Interrupts, interpreter exit and nested loops."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedframe.dataframe import DataFrame
from tests.support.frame_fixtures import build_range_frame, read_epoch

TIMEOUT_SECONDS = 60

# Cheap rows increase the chunk size, so a chunk of the expensive rows that follow would take minutes.
INTERRUPTED_PROGRAM = """
import os, signal, time
from feedframe.dataframe import DataFrame
signal.signal(signal.SIGINT, signal.default_int_handler)

def load_record(index):
    if index > 3000:
        os.write(1, b".")
        time.sleep(0.1)

frame = DataFrame({{"index": range(20000)}}).map(load_record, "index").options(workers=2, processes={})
rows = iter(frame)
for row in rows:
    pass
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("processes", [0, 1])
def test_sigint_stops_user_calls_in_the_middle_of_a_chunk(processes):
    command = [sys.executable, "-c", INTERRUPTED_PROGRAM.format(processes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            later_calls, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert errors.rstrip().endswith(b"KeyboardInterrupt")
    assert len(later_calls) < 30


class FunctionDataset:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize(
    "create_frame",
    [
        lambda function: build_range_frame(16).map(function, "x"),
        lambda function: build_range_frame(2048).reduce(function, 128).map(lambda _: 0, "x"),
        lambda function: DataFrame.from_dataset(FunctionDataset(function), columns="x"),
    ],
    ids=["map", "reduce", "from_dataset"],
)
def test_an_interrupt_on_the_calling_thread_cancels_worker_slices(create_frame):
    worker_calls, worker_started = [], threading.Event()

    def load_record(index):
        if threading.current_thread() is threading.main_thread():
            worker_started.wait(TIMEOUT_SECONDS)
            raise KeyboardInterrupt
        worker_calls.append(index)
        worker_started.set()
        time.sleep(0.2)

    with pytest.raises(KeyboardInterrupt):
        create_frame(load_record).batch(16).options(workers=2)[0]
    assert 1 <= len(worker_calls) < 4


def run_program(program):
    command = [sys.executable, "-c", "from feedframe.dataframe import DataFrame\n" + program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_exit_does_not_wait_for_the_prefetch_of_an_open_iterator():
    program = """
import sys, time
frame = DataFrame({"x": range(1000)}).map(lambda x: time.sleep(1) if x >= 8 else x, "x")
rows = iter(frame.options(workers=1, prefetch=50))
print(next(rows)["x"], "torch" in sys.modules)
"""
    assert run_program(program) == "0 False\n"


def test_loops_work_on_a_thread_that_outlives_the_main_thread():
    program = """
import threading
frame = DataFrame({"x": range(-500, 0)}).map(abs, "x").options(workers=2)
frames = [frame, frame.options(processes=1)]
open_loops = [iter(frame) for frame in frames]
first_values = [next(rows)["x"] for rows in open_loops]

def print_sums():
    threading.main_thread().join()
    print(*first_values, *(sum(row["x"] for row in rows) for rows in open_loops + frames))

threading.Thread(target=print_sums).start()
"""
    assert run_program(program) == "500 500 124750 124750 125250 125250\n"


@pytest.mark.parametrize("worker_count", [1, 2])
def test_a_loop_works_on_a_thread_that_a_mapped_function_waits_for(worker_count):
    inner = DataFrame({"x": range(-40, 0)}).map(abs, "x").options(workers=worker_count)
    executor = ThreadPoolExecutor(4)

    def read_inner_frame(_):
        return executor.submit(read_epoch, inner).result(TIMEOUT_SECONDS)

    with executor:
        results = build_range_frame(40).map(read_inner_frame, "x").options(workers=worker_count).column("x")
    assert results == [list(range(40, 0, -1))] * 40


def test_one_worker_calls_a_function_in_order_while_another_loop_shares_the_pool():
    calls = []
    recorded = build_range_frame(200).map(lambda x: calls.append(x) or x, "x").batch(4).options(workers=1, prefetch=2)
    slow = build_range_frame(200).map(lambda x: time.sleep(0.001) or x, "x").batch(4).options(workers=1, prefetch=2)
    for first, second in zip(recorded, slow, strict=True):
        assert first["x"].tolist() == second["x"].tolist()
    assert calls == list(range(200))
