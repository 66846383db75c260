"""Aligned allocation, and a buffer pool that avoids the page faults of newly allocated memory."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedframe.ops.numeric import ceil_divide

CACHE_LINE = 64
_MIN_POOLED_BYTES = 1 << 16
_thread_local = threading.local()


def round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple


def get_address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def allocate_aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Allocate zeros aligned to a cache line, so that no vector spans two lines."""
    size = int(math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    padded = np.zeros(size + CACHE_LINE, np.uint8)
    start = -get_address(padded) % CACHE_LINE
    return padded[start : start + size].view(dtype).reshape(shape)


def copy_records(records: NDArray[np.void]) -> NDArray[np.void]:
    """Copy a structured array as raw bytes. NumPy would copy it field by field."""
    return records.view(f"V{records.itemsize}").copy().view(records.dtype)


def get_scratch_buffer(float_count: int) -> NDArray[np.float32]:
    """Return this thread's scratch buffer. All kernels share it, so that it stays in the CPU cache."""
    memory = getattr(_thread_local, "memory", None)
    if memory is None or memory.size < float_count:
        memory = _thread_local.memory = allocate_aligned_zeros(float_count)
    return memory


def allocate_block(capacity: int) -> memoryview:
    return allocate_aligned_zeros(capacity, np.uint8).data


class BufferPool:
    """Allocates arrays, and reuses their memory once no array, view or tensor refers to it."""

    def __init__(self, max_free_bytes: int = 1 << 30, allocator: Callable[[int], memoryview] = allocate_block) -> None:
        self._max_free_bytes, self._allocator = max_free_bytes, allocator
        self._free_bytes = 0
        """Approximate under concurrent updates, and recomputed by `release`."""
        # Lock-free: each mutation is atomic, and the weakref callback may run on any thread at any time.
        self._free_blocks: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._leases: dict[int, tuple[weakref.ref[Any], memoryview]] = {}
        self._requested_sizes: set[int] = set()
        self._return_to_pool = partial(_return_to_pool, weakref.ref(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._max_free_bytes,)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < _MIN_POOLED_BYTES or not self._max_free_bytes:
            return np.empty(shape, dtype)
        # Four size classes per power of two let similar requests share blocks.
        capacity = round_up(size, 1 << (size.bit_length() - 3))
        self._requested_sizes.add(capacity)
        try:
            block = self._free_blocks[capacity].pop()
            self._free_bytes -= capacity
        except IndexError:
            block = self._allocator(capacity)
        # With a memoryview as the buffer, the base of every view is `lease` instead of the block's array.
        lease = np.frombuffer(block, dtype, count)
        lease_reference = weakref.ref(lease, self._return_to_pool)
        self._leases[id(lease_reference)] = lease_reference, block
        return lease.reshape(shape)

    def release(self, *, only_unused: bool = False) -> None:
        """Free all pooled blocks or, with `only_unused`, those of sizes not requested since the previous call."""
        retained_sizes = self._requested_sizes if only_unused else set()
        self._requested_sizes = set()
        for size in self._free_blocks.copy().keys() - retained_sizes:
            self._free_blocks.pop(size, None)
        self._free_bytes = sum(size * len(blocks) for size, blocks in self._free_blocks.copy().items())

    def _recycle_block(self, lease_reference: weakref.ref[Any]) -> None:
        _, block = self._leases.pop(id(lease_reference))
        free_blocks = self._free_blocks.get(len(block))
        if free_blocks is not None and self._free_bytes < self._max_free_bytes:
            self._free_bytes += len(block)
            free_blocks.append(block)


def _return_to_pool(pool_reference: weakref.ref[BufferPool], lease_reference: weakref.ref[Any]) -> None:
    if pool := pool_reference():
        pool._recycle_block(lease_reference)
