"""A pytest plugin that allocates every NumPy array next to a guard page, so that an out-of-bounds access crashes.

`NUMBA_BOUNDSCHECK` checks only array indexing. This also covers the kernels' pointers, vector loads and stores, and
gathers. `GUARD=before` or `GUARD=after` selects the end of each array that is adjacent to the guard page.
"""

import ctypes
import mmap
import os
import sys
import threading
from ctypes import c_char, c_char_p, c_uint8, c_void_p, py_object

import numpy as np
from numba import cfunc, int64, types, void

from feedframe.ops.compiler.pointers import create_pointer
from feedframe.ops.runtime import memory

PAGE_SIZE = mmap.PAGESIZE
IS_GUARD_AFTER = os.environ["GUARD"] == "after"
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
SET_HANDLER_SLOT = 304  # PyDataMem_SetHandler in numpy's table of C functions.

map_pages, protect_pages, unmap_pages, move_bytes = (
    types.ExternalFunction(name, int64(*[int64] * count))
    for name, count in (("mmap", 6), ("mprotect", 3), ("munmap", 2), ("memmove", 3))
)


# These are compiled, since numpy frees arrays while exceptions are pending and while Python shuts down.
# A block is a page that holds its size, a guard, the array's pages, and another guard.
@cfunc(int64(int64, int64))
def allocate(context, size):
    size = max(size, 1)
    usable_size = -(-size // PAGE_SIZE) * PAGE_SIZE
    start = map_pages(0, usable_size + 3 * PAGE_SIZE, READ_WRITE, MAP_FLAGS, -1, 0)
    create_pointer(start, np.int64)[0] = size
    protect_pages(start + PAGE_SIZE, PAGE_SIZE, 0)
    protect_pages(start + 2 * PAGE_SIZE + usable_size, PAGE_SIZE, 0)
    return start + 2 * PAGE_SIZE + (usable_size - size) * IS_GUARD_AFTER


@cfunc(int64(int64, int64, int64))
def allocate_zeros(context, count, size):
    return allocate(context, count * size)


@cfunc(void(int64, int64, int64))
def free(context, address, size):
    if address:
        start = (address // PAGE_SIZE - 2) * PAGE_SIZE
        unmap_pages(start, create_pointer(start, np.int64)[0] + 3 * PAGE_SIZE)


@cfunc(int64(int64, int64, int64))
def reallocate(context, address, size):
    new_address = allocate(context, size)
    if address:
        move_bytes(new_address, address, min(size, create_pointer((address // PAGE_SIZE - 2) * PAGE_SIZE, np.int64)[0]))
    free(context, address, 0)
    return new_address


class Handler(ctypes.Structure):
    _fields_ = (("name", c_char * 127), ("version", c_uint8), ("context", c_void_p), ("calls", c_void_p * 4))


handler = Handler(b"guarded", 1, None, tuple(f.address for f in (allocate, allocate_zeros, reallocate, free)))
capsule_name = c_char_p(b"mem_handler")
ctypes.pythonapi.Py_IncRef(py_object((handler, capsule_name, free)))  # Arrays outlive this module.


def install_allocator():
    """Install the allocator for the calling thread."""
    python = ctypes.pythonapi
    get_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))
    new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", python))
    table = ctypes.cast(get_pointer(np._core._multiarray_umath._ARRAY_API, None), ctypes.POINTER(c_void_p))
    set_handler = ctypes.PYFUNCTYPE(py_object, py_object)(table[SET_HANDLER_SLOT])
    set_handler(new_capsule(ctypes.addressof(handler), capsule_name, None))


def install_in_new_thread(*event):
    install_allocator()
    sys.setprofile(None)


# Extra capacity after an array would hide a short overrun.
memory.allocate_aligned_zeros = lambda shape, dtype=np.float32: np.zeros(shape, dtype)
memory.get_scratch_buffer = lambda float_count: np.zeros(float_count, np.float32)
memory.BufferPool.empty = lambda pool, shape, dtype: np.empty(shape, dtype)
threading.setprofile(install_in_new_thread)
install_allocator()
