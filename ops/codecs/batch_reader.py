"""Reads many small files in one kernel call. Python's `open` and `read` would take the GIL five times per file."""

import ctypes
import os
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.foreign import call_function
from feedframe.ops.compiler.jit import kernel
from feedframe.ops.io.files import MIB, StrPath, read_limited
from feedframe.ops.runtime.memory import BufferPool, get_address

type Content = bytes | memoryview

_MAX_BLOCK_BYTES = 4 * MIB
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)


def get_bytes_addresses(strings: Sequence[bytes]) -> NDArray[np.int64]:
    """Return the address of each string's NUL-terminated content, which is valid while the string is alive."""
    pointers = (ctypes.c_char_p * len(strings))()
    pointers[:] = [*strings]
    return np.frombuffer(pointers, np.int64)


def read_files(
    paths: Sequence[StrPath], max_bytes: int, buffers: BufferPool
) -> tuple[list[Content | OSError], list[int]]:
    """Return the content of each file, or its error as `read_limited` raises it, and the address of each content."""
    contents: list[Content | OSError] = []
    addresses: list[int] = []
    encoded_paths = _encode_paths(paths) if os.name == "posix" and len(paths) > 1 else None
    descriptor = -1
    while len(contents) < len(paths):
        # Python reads the first file, whose size is a guide to the others, and each file that stopped the kernel.
        try:
            content = read_limited(paths[len(contents)], max_bytes, None if descriptor < 0 else descriptor)
            contents.append(content)
        except OSError as error:
            contents.append(error.with_traceback(None))
            content = b""
        addresses += get_bytes_addresses([content]).tolist()
        descriptor = -1
        if encoded_paths and (remaining_paths := encoded_paths[len(contents) :]):
            capacity = min(2 << (len(content) * len(remaining_paths)).bit_length(), _MAX_BLOCK_BYTES, max_bytes)
            block, offsets = buffers.allocate((capacity,), np.uint8), np.zeros(len(remaining_paths) + 1, np.int64)
            address, view = get_address(block), block.data
            count, descriptor = _read_into_block(get_bytes_addresses(remaining_paths), address, capacity, offsets)
            contents += [view[start:end] for start, end in pairwise(offsets[: count + 1].tolist())]
            addresses += (address + offsets[:count]).tolist()
    return contents, addresses


def _encode_paths(paths: Sequence[StrPath]) -> list[bytes] | None:
    """Return `paths` as C strings, or None if one contains a NUL character."""
    encoded_paths = list(map(os.fsencode, paths))
    return None if b"\0" in b"".join(encoded_paths) else encoded_paths


@kernel
def _read_into_block(
    paths: NDArray[np.int64], block: int, capacity: int, offsets: NDArray[np.int64]
) -> tuple[int, int]:
    """Read files until one fails, does not fit or has no size. File `i` ends at `offsets[i + 1]` in `block`.

    Return the number of files read, and the next file's descriptor or -1. It stays open because it may be a pipe.
    """
    for index in range(len(paths)):
        descriptor = np.int32(call_function("open", (paths[index], _OPEN_FLAGS)))
        if descriptor < 0:
            return index, -1
        size, start = call_function("lseek", (descriptor, 0, os.SEEK_END)), offsets[index]
        if not 0 < size <= capacity - start or call_function("pread", (descriptor, block + start, size, 0)) != size:
            call_function("lseek", (descriptor, 0, os.SEEK_SET))
            return index, int(descriptor)
        call_function("close", (descriptor,))
        offsets[index + 1] = start + size
    return len(paths), -1
