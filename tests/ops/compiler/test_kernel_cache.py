"""The disk cache of compiled kernels, tested with one small kernel in new processes."""

import os
import subprocess
import sys
from pathlib import Path

from feedframe.ops import counter_rng

PROGRAM = """
import logging, sys
from feedframe.ops import counter_rng
logging.basicConfig(level=logging.INFO)
print("ready", flush=True)
sys.stdin.read()
print(counter_rng.permute(7, 20, range(20), [0] * 20).tolist())
"""


def run_concurrently(process_count, cache_directory):
    """Return whether each process compiled the kernel, after asserting that its result is correct."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"FEEDFRAME_CACHE": str(cache_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, text=True, **pipes)
        for _ in range(process_count)
    ]
    for process in processes:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
    for process in processes:
        process.stdin.close()
    expected, compiled_flags = counter_rng.permute(7, 20, range(20), [0] * 20).tolist(), []
    for process in processes:
        with process:
            stderr = process.stderr.read()
            assert process.stdout.read() == f"{expected}\n", stderr
        assert process.returncode == 0
        compiled_flags.append("Compiling kernels" in stderr)
    return compiled_flags


def test_concurrent_compilations_write_one_valid_entry(tmp_path):
    assert any(run_concurrently(2, tmp_path))
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    assert run_concurrently(1, tmp_path) == [False]


def test_compilation_succeeds_with_unwritable_cache(tmp_path):
    def get_numba_cache_times():
        return {path: path.stat().st_mtime_ns for path in Path(counter_rng.__file__).parent.rglob("*.nb?")}

    before = get_numba_cache_times()
    (tmp_path / "file").touch()  # Unlike directory permissions, a file in the path also blocks root.
    assert run_concurrently(1, tmp_path / "file/cache") == [True]
    assert get_numba_cache_times() == before, "Numba's built-in cache in the source tree must not be written"
