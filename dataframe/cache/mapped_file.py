"""The backing file of a cache: its discovery by other processes, its memory map and its capacity."""

import ctypes
import mmap
import os
import re
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from feedframe.ops.runtime.shared_memory import check_libc_result, create_anonymous_file

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_FILES = [
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
]
_RESERVED_MEMORY_FRACTION = 0.25
_RESERVED_DISK_FRACTION = 0.1
_MAX_RESERVED_DISK_BYTES = 5 << 30
_MAX_MAP_BYTES = 1 << 42


class DiskBacking:
    """A persistent file in `directory`."""

    def __init__(self, directory: Path, name: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / f"{name}.ffcache"
        self.capacity = min(shutil.disk_usage(directory).total, _MAX_MAP_BYTES)

    def get_free_bytes(self) -> int:
        total_bytes, _, free_bytes = shutil.disk_usage(self.path.parent)
        return free_bytes - min(int(total_bytes * _RESERVED_DISK_FRACTION), _MAX_RESERVED_DISK_BYTES)


class TemporaryBacking(DiskBacking):
    """The fallback for systems without anonymous files. Only forked processes share it."""

    def __init__(self, name: str) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="feedframe-")), name)
        weakref.finalize(self, _remove_directory, self.path.parent, os.getpid())


class MemoryBacking:
    """An anonymous file, which uses no space in /dev/shm and is freed when the last process that uses it exits.

    Other processes find it through a symlink in the temporary directory to the creator's file descriptor.
    """

    def __init__(self, name: str) -> None:
        self._name = f"feedframe-{os.getuid()}-{name}"
        directory = Path(tempfile.gettempdir())
        for link in directory.glob(f"feedframe-{os.getuid()}-*.ffcache"):
            if not link.exists():  # The process that created it was killed.
                link.unlink(missing_ok=True)
        link = directory / f"{self._name}.ffcache"
        descriptor = create_anonymous_file(self._name)
        descriptor_path = f"/proc/{os.getpid()}/fd/{descriptor}"
        for _ in range(2):
            try:
                link.symlink_to(descriptor_path)
                break
            except FileExistsError:
                if self._attach_to_file(link, descriptor):
                    break
                with suppress(OSError):
                    link.unlink()
            except OSError:  # Without a symlink, only this process and its forks share the cache.
                break
        weakref.finalize(self, _close_anonymous_file, descriptor, link, descriptor_path, os.getpid())
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.capacity = _read_memory_limits()[0]

    def get_free_bytes(self) -> int:
        total_bytes, available_bytes = _read_memory_limits()
        return available_bytes - int(total_bytes * _RESERVED_MEMORY_FRACTION)

    def _attach_to_file(self, link: Path, descriptor: int) -> bool:
        """Make `descriptor` refer to the target of `link`. Return False if the target is not this cache."""
        expected_target = Path(f"/memfd:{self._name} (deleted)")
        with suppress(OSError):
            if link.lstat().st_uid == os.getuid() and link.readlink().readlink() == expected_target:
                with link.open("rb") as file:
                    if Path(f"/proc/self/fd/{file.fileno()}").readlink() == expected_target:
                        os.dup2(file.fileno(), descriptor, inheritable=False)
                        return True
        return False


def open_backing(directory: Path | None, name: str) -> DiskBacking | MemoryBacking:
    if directory is not None:
        return DiskBacking(directory, name)
    return MemoryBacking(name) if sys.platform == "linux" else TemporaryBacking(name)


class MappedFile:
    """A read-only map that extends past the end of the file, so addresses remain valid while the file grows.

    Python's mmap module does not allow that. Only bytes that have been written may be read.
    """

    def __init__(self, descriptor: int, length: int) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_ssize_t
        size, offset = ctypes.c_size_t(length), ctypes.c_int64(0)
        self.address = check_libc_result(libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(self.address), size).atexit = False
        data = (self.address, True)
        self.__array_interface__ = {"version": 3, "shape": (length,), "typestr": "|u1", "data": data}


def _close_anonymous_file(descriptor: int, link: Path, descriptor_path: str, creator_pid: int) -> None:
    with suppress(OSError):
        if os.getpid() == creator_pid and link.readlink() == Path(descriptor_path):
            link.unlink()
    os.close(descriptor)


def _remove_directory(directory: Path, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        shutil.rmtree(directory, ignore_errors=True)


def _read_memory_limits() -> tuple[int, int]:
    """Return the total and the available memory in bytes, capped by the cgroup limit."""
    memory_info = _read_counters(Path("/proc/meminfo"))
    total_bytes, available_bytes = memory_info["MemTotal"] << 10, memory_info["MemAvailable"] << 10
    for limit_file, usage_file, usage_keys in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # This cgroup version is absent, or the limit is "max".
            limit = int((_CGROUP_ROOT / limit_file).read_text())
            if limit < total_bytes:
                usage = _read_counters(_CGROUP_ROOT / usage_file)
                return limit, min(available_bytes, limit - sum(usage[key] for key in usage_keys))
    return total_bytes, available_bytes


def _read_counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", file.read_text(), re.MULTILINE)}
