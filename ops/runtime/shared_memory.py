"""Memory that processes share without /dev/shm: anonymous files, and an arena of buffers inside one."""

import ctypes
import mmap
import os
import select
import sys
import tempfile
import weakref
from collections import defaultdict, deque
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedframe.ops.runtime.memory import BufferPool, allocate_block, get_address, round_up

_CLOSE_ON_EXEC = 1
_MAX_FREE_BYTES = 1 << 29
_readers: weakref.WeakSet[ArenaReader] = weakref.WeakSet()
_fork_holds: dict[int, list[Any]] = {}
"""The buffers that each forked process inherited, by a pipe that reaches EOF when that process exits."""
_fork_write_ends: list[int] = []


def check_libc_result(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create_anonymous_file(name: str) -> int:
    """Portable builds of Python lack `os.memfd_create`."""
    return check_libc_result(ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC))


class FileRegion(NamedTuple):
    """A range of a file that another process can map."""

    path: str
    inode: int
    offset: int
    size: int
    access: int

    def map_memory(self) -> memoryview:
        with Path(self.path).open("r+b" if self.access == mmap.ACCESS_WRITE else "rb") as file:
            if os.fstat(file.fileno()).st_ino != self.inode:
                raise OSError(f"cannot map {self.path}: the file was replaced")
            padding = self.offset % mmap.ALLOCATIONGRANULARITY
            options: dict[str, Any] = {"access": self.access, "offset": self.offset - padding, "trackfd": False}
            return memoryview(mmap.mmap(file.fileno(), padding + self.size, **options))[padding:]


class SharedFile:
    """A sparse file of `size` bytes. Other processes can map its `region` while this object exists."""

    def __init__(self, size: int, access: int) -> None:
        if sys.platform == "linux":
            self.descriptor = create_anonymous_file("feedframe")
            path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        else:
            self.descriptor, path = tempfile.mkstemp(prefix="feedframe-")
            weakref.finalize(self, _remove_file, path, os.getpid())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        self.region = FileRegion(path, os.fstat(self.descriptor).st_ino, 0, size, access)


def _remove_file(path: str, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        Path(path).unlink()


class Lease(NamedTuple):
    """A range of an arena that the writer does not reuse until the reader returns `lease_id`."""

    lease_id: int
    offset: int
    size: int


def _map_arena(region: FileRegion) -> mmap.mmap:
    memory: Any = region.map_memory().obj
    if sys.platform == "linux":
        memory.madvise(mmap.MADV_DONTDUMP)  # A core dump would allocate every page of the sparse file.
    return memory  # type: ignore[no-any-return]


def _free_pages(memory: mmap.mmap, start: int, end: int) -> None:
    start, end = round_up(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
    if start < end and sys.platform == "linux":
        memory.madvise(mmap.MADV_REMOVE, start, end - start)


class ArenaWriter:
    """Allocates `buffers` in an arena, and lends them to the process that holds its `ArenaReader`."""

    def __init__(self, region: FileRegion) -> None:
        self._memory = _map_arena(region)
        self._address = get_address(np.frombuffer(self._memory, np.uint8))
        self._end = 0
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)
        self._lent_buffers: dict[int, Any] = {}
        self._lease_ids = count()
        self._owner_pid: int | None = os.getpid()
        self.buffers = BufferPool(_MAX_FREE_BYTES, self._allocate_block)

    def lend_buffer(self, buffer: memoryview) -> Lease | None:
        """Lease the bytes of `buffer`, copying them if they are outside the arena. None if they stay private."""
        data = np.frombuffer(buffer, np.uint8)
        if not self._contains(data):
            source, data = data, self.buffers.allocate(data.shape, np.uint8)
            if not self._contains(data):  # The buffer is too small for the pool, or the arena is full.
                return None
            data[:] = source
        lease = Lease(next(self._lease_ids), get_address(data) - self._address, len(data))
        self._lent_buffers[lease.lease_id] = data
        return lease

    def end_leases(self, lease_ids: list[int]) -> None:
        for lease_id in lease_ids:
            del self._lent_buffers[lease_id]

    def close(self) -> None:
        """Stop freeing pages, because the reader's leases outlive this process."""
        self._owner_pid = None

    def _contains(self, data: np.ndarray) -> bool:
        return 0 <= get_address(data) - self._address < self._end

    def _allocate_block(self, capacity: int) -> memoryview:
        if free_offsets := self._free_offsets[capacity]:
            offset = free_offsets.pop()
        elif self._end + capacity <= len(self._memory):
            offset, self._end = self._end, self._end + capacity
        else:
            return allocate_block(capacity)
        block = np.frombuffer(self._memory, np.uint8, capacity, offset)
        weakref.finalize(block, self._free_block, offset, capacity).atexit = False
        return block.data

    def _free_block(self, offset: int, capacity: int) -> None:
        if os.getpid() == self._owner_pid:
            _free_pages(self._memory, offset, offset + capacity)
            self._free_offsets[capacity].append(offset)


class ArenaReader:
    """Creates an arena, and tracks which leases are referenced. One map and one descriptor serve all leases."""

    def __init__(self, size: int) -> None:
        self.file = SharedFile(size, mmap.ACCESS_WRITE)
        self._memory = _map_arena(self.file.region)
        self.leases: dict[int, tuple[Lease, weakref.finalize[Any, Any]]] = {}
        # Lock-free, because a finalizer may run on any thread at any time.
        self._ended_lease_ids: deque[int] = deque()
        _readers.add(self)

    def borrow_buffer(self, lease: Lease) -> memoryview:
        """Return the memory of `lease`, which ends once no array or tensor refers to it."""
        data = np.frombuffer(self._memory, np.uint8, lease.size, lease.offset)
        finalizer = weakref.finalize(data, self._end_lease, lease.lease_id)
        finalizer.atexit = False
        self.leases[lease.lease_id] = lease, finalizer
        return data.data

    def pop_ended_lease_ids(self) -> list[int]:
        lease_ids = []
        try:
            while True:
                lease_ids.append(self._ended_lease_ids.popleft())
        except IndexError:
            return lease_ids

    def free_unleased_pages(self) -> None:
        """Requires that the writer has exited."""
        start = 0
        for offset, size in sorted(lease[1:] for lease, _ in self.leases.copy().values()):
            _free_pages(self._memory, start, offset)
            start = max(start, offset + size)
        _free_pages(self._memory, start, len(self._memory))

    def _end_lease(self, lease_id: int) -> None:
        del self.leases[lease_id]
        self._ended_lease_ids.append(lease_id)


def release_fork_holds() -> None:
    """Drop the buffers that were held for forked processes that have exited."""
    for descriptor in list(_fork_holds):
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        if poller.poll(0) and _fork_holds.pop(descriptor, []):
            os.close(descriptor)


def _hold_leases_for_fork() -> None:
    """A fork shares the arenas instead of copying them, so reusing a buffer would change the child's arrays."""
    if buffers := [finalizer.peek() for reader in _readers for _, finalizer in reader.leases.copy().values()]:
        read_end, write_end = os.pipe()
        _fork_holds[read_end] = buffers
        _fork_write_ends.append(write_end)


def _close_fork_write_end() -> None:
    if _fork_write_ends:
        os.close(_fork_write_ends.pop())


if sys.platform != "win32":
    os.register_at_fork(
        before=_hold_leases_for_fork, after_in_parent=_close_fork_write_end, after_in_child=_fork_write_ends.clear
    )
