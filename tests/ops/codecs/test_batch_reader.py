import ctypes
import errno
import os
import threading
from pathlib import Path

import numpy as np

from feedframe.ops.codecs.batch_reader import read_files
from feedframe.ops.runtime.memory import BufferPool


def count_descriptors():
    return len(list(Path("/dev/fd").iterdir()))


def test_contents_and_addresses_match_the_files(tmp_path):
    rng = np.random.default_rng(0)
    expected = [rng.bytes(size) for size in [10, 0, 7, 300, 5_000_000, 1, *rng.integers(1, 400_000, 40)]]
    paths = [tmp_path / f"é{index}" for index in range(len(expected))]
    for path, content in zip(paths, expected, strict=True):
        path.write_bytes(content)
    contents, addresses = read_files(paths, 1 << 30, BufferPool())
    assert list(map(bytes, contents)) == expected
    assert list(map(ctypes.string_at, addresses, map(len, expected), strict=True)) == expected


def test_failures_are_returned_in_order_and_leak_no_descriptor(tmp_path):
    (valid := tmp_path / "valid").write_bytes(b"abc")
    (large := tmp_path / "large").write_bytes(bytes(101))
    descriptor_count = count_descriptors()
    contents, _ = read_files([valid, tmp_path / "missing", valid, tmp_path, valid, large, valid], 100, BufferPool())
    assert [error.errno for error in contents[1::2]] == [errno.ENOENT, errno.EISDIR, errno.EFBIG]
    assert list(map(bytes, contents[::2])) == [b"abc"] * 4
    assert count_descriptors() <= descriptor_count


def test_path_is_not_truncated_at_a_nul_character(tmp_path):
    (valid := tmp_path / "valid").write_bytes(b"abc")
    contents, _ = read_files([valid, f"{valid}\0.jpg"], 100, BufferPool())
    assert "NUL" in contents[1].strerror


def test_pipe_is_opened_once(tmp_path):
    (valid := tmp_path / "valid").write_bytes(b"abc")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(b"piped",), daemon=True).start()
    contents, _ = read_files([valid, pipe, valid], 100, BufferPool())
    assert list(map(bytes, contents)) == [b"abc", b"piped", b"abc"]
