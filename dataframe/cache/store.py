"""A file of decoded images: a header, an index with one entry per row, and append-only pixel data.

Reads use a memory map and take no lock. Writes use `pwrite`, which reports a full file system as an error
instead of SIGBUS. Pixels are written before the entry that references them, and each entry has a checksum,
so a reader never sees a partial image after a crash or during a concurrent write.
"""

import hashlib
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.cache.dependencies import VersionTokens
from feedframe.dataframe.cache.mapped_file import DiskBacking, MappedFile, MemoryBacking, open_backing
from feedframe.dataframe.values.column_values import Indices
from feedframe.ops.log import logger
from feedframe.ops.runtime.memory import CACHE_LINE, round_up

VERSION = 1
"""The version of the file layout and of the decoded pixel values. It is part of the file name."""

Entries = NDArray[np.void]

_MAGIC = b"feedframe cache\n"
_HEADER = struct.Struct("16s6Q")
_REDUCTIONS = (1, 2, 4, 8)
_VALIDATION_BATCH_SIZE = 1 << 16
_SAMPLED_ROW_COUNT = 256
_ZEROS = bytes(1 << 16)


class _Header(NamedTuple):
    magic: bytes
    version: int
    boot_id: int
    """Detects a reboot, which loses the writes that were not synced to disk."""
    end: int
    synced_bytes: int
    """The length of the file prefix that has been synced to disk."""
    stale_bytes: int
    """The size of the pixel data that no entry references."""
    is_claimed: int = 1
    """0 if only release 0.1.0, which lacks this field, has opened the file."""


def create_entry_dtype(size_count: int) -> np.dtype[np.void]:
    fields = [
        ("checksum", np.uint64),
        ("version_token", np.uint64),
        ("offsets", np.int64, len(_REDUCTIONS)),  # 0 for a reduction that is not cached.
        ("shape", np.int32, 3),
        ("max_reduction", np.int16),
        ("flipped_axes", np.bool_, 2),
        ("sizes", np.int32, (size_count, 2)),  # The sizes of the upstream images.
    ]
    return np.dtype(fields)


def _add_version(name: str) -> str:
    return f"v{VERSION}-{name}"


def list_store_names(directory: Path) -> set[str]:
    return {path.stem.removeprefix(_add_version("")) for path in directory.glob(_add_version("*.ffcache"))}


def rename_store(directory: Path, old_name: str, new_name: str) -> None:
    """No-op if `directory` has no store called `old_name`, or already has one called `new_name`."""
    old_path, new_path = (DiskBacking(directory, _add_version(name)).path for name in (old_name, new_name))
    if not new_path.exists():
        with suppress(FileNotFoundError):
            old_path.rename(new_path)


class ImageStore:
    def __init__(
        self, directory: Path | None, name: str, row_count: int, size_count: int, max_bytes: int | None
    ) -> None:
        self._arguments = directory, name, row_count, size_count, max_bytes
        self._row_count, self.entry_dtype = row_count, create_entry_dtype(size_count)
        self._pixel_offset = round_up(CACHE_LINE + row_count * self.entry_dtype.itemsize, CACHE_LINE)
        self._backing = open_backing(directory, _add_version(name))
        capacity = self._backing.capacity
        self._max_file_size = capacity if max_bytes is None else min(capacity, self._pixel_offset + max_bytes)
        self._index: Entries | None = None
        self.address, self.is_full, self.is_empty_on_disk = 0, False, False
        if directory is not None:
            self._backing.path.open("ab").close()  # Raise OSError to the caller if `directory` is not writable.
        try:
            while not self._try_open():
                pass
        except OSError as error:
            self._disable_writes(error.strerror)
        if not isinstance(self._backing, MemoryBacking):
            weakref.finalize(self, _sync_file, self._backing.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageStore, self._arguments

    def read_entries(self, rows: Indices, tokens: VersionTokens) -> tuple[Entries, NDArray[np.bool_]]:
        """Return a copy of the entries of `rows`, and a mask of those that are valid and match `tokens`."""
        entries = np.zeros(len(rows), self.entry_dtype) if self._index is None else self._index.take(rows)
        return entries, (entries["version_token"] == tokens) & _is_valid(entries)

    def sample_rows(self, rng: np.random.Generator) -> Indices:
        """Return some of the rows that have an entry, in random order. Empty only if none has one."""
        if self._index is None:
            return np.empty(0, np.int64)
        tokens = self._index["version_token"]
        rows = rng.choice(self._row_count, min(self._row_count, _SAMPLED_ROW_COUNT), replace=False)
        rows = rows[tokens[rows] != 0]
        return rows if len(rows) else rng.permutation(np.flatnonzero(tokens))[:_SAMPLED_ROW_COUNT]

    def recreate(self) -> ImageStore:
        """Return the store that replaces this one, in every process. Existing maps keep the old file."""
        directory, name, row_count, size_count, max_bytes = self._arguments
        if directory is None:  # An anonymous file cannot be unlinked, so its replacement gets another name.
            name = hashlib.blake2b(name.encode(), digest_size=16).hexdigest()
        else:
            path = self._backing.path
            with suppress(FileNotFoundError), _open_locked(path):
                if os.path.samestat(self._file_status, path.stat()):
                    path.unlink()
        return ImageStore(directory, name, row_count, size_count, max_bytes)

    def list_unclaimed_files(self) -> Iterator[Path]:
        for path in self._backing.path.parent.glob(_add_version("*.ffcache")):
            with suppress(OSError), path.open("rb") as file:
                if not _read_header(file.fileno()).is_claimed:
                    yield path

    def parse_index(self, content: NDArray[np.uint8]) -> tuple[Indices, Entries]:
        """Return the rows and entries in the `content` of another file. Empty unless it has this store's layout."""
        entries = np.ndarray(self._row_count, self.entry_dtype, content, CACHE_LINE)
        rows = np.flatnonzero(_is_valid(entries))
        offsets = entries["offsets"][rows]
        if offsets.min(where=offsets > 0, initial=len(content)) != self._pixel_offset:  # The row count differs.
            rows = rows[:0]
        return rows, entries[rows]

    def reopen(self, replacement: Path | None) -> ImageStore:
        """Open the store's path again, after renaming `replacement` to it. Another process may have done so."""
        if replacement is not None:
            with suppress(OSError):
                replacement.replace(self._backing.path)
        return ImageStore(*self._arguments)

    def read_pixels(self, offset: int, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
        return np.ndarray(shape, np.uint8, self._content, offset)

    def get_pixel_bytes(self) -> NDArray[np.uint8]:
        """Return a view of the pixel data of all images so far. Written pixels never change."""
        if self._index is None:
            return np.empty(0, np.uint8)
        return self._content[self._pixel_offset : _Header(*_HEADER.unpack_from(self._content.data)).end]

    def write_pixels(self, row: int, entry: Entries, reduction: int, pixels: NDArray[np.uint8]) -> None:
        """Store the `pixels` of `row` if capacity remains. `entry` has length 1, and its offsets are ignored."""
        if self.is_full:
            return
        try:
            with _open_locked(self._backing.path) as descriptor:
                if not os.path.samestat(os.fstat(descriptor), self._file_status):
                    self._disable_writes("its file was replaced")
                    return
                self._append_pixels(descriptor, row, entry.copy(), _REDUCTIONS.index(reduction), pixels)
        except OSError as error:
            self._disable_writes(error.strerror)

    def _append_pixels(self, descriptor: int, row: int, entry: Entries, slot: int, pixels: NDArray[np.uint8]) -> None:
        header = _read_header(descriptor)
        old_entry, (is_current,) = self.read_entries(np.array([row]), entry["version_token"])
        if is_current and old_entry["offsets"][0, slot]:
            return
        # Pad with zeros, because the vector loads of the kernels may read past the last pixel.
        size = round_up(pixels.nbytes + CACHE_LINE, CACHE_LINE)
        if header.end + size > self._max_file_size or size > self._backing.get_free_bytes():
            self._disable_writes(f"it is full at {(header.end - self._pixel_offset) / 1e6:,.0f} MB")
            return
        _write_all(descriptor, np.ascontiguousarray(pixels).data.cast("B"), header.end)
        _write_all(descriptor, _ZEROS[: size - pixels.nbytes], header.end + pixels.nbytes)
        stale_bytes = header.stale_bytes + (0 if is_current else _estimate_pixel_bytes(old_entry[0]))
        _write_all(descriptor, _HEADER.pack(*header._replace(end=header.end + size, stale_bytes=stale_bytes)), 0)
        entry["offsets"] = old_entry["offsets"] if is_current else 0
        entry["offsets"][0, slot] = header.end
        entry["checksum"] = _compute_checksums(entry)
        _write_all(descriptor, entry.tobytes(), CACHE_LINE + row * entry.itemsize)

    def _try_open(self) -> bool:
        """Map the file. Return False if it was unlinked and must be reopened. Existing maps remain valid."""
        path = self._backing.path
        with _open_locked(path, os.O_CREAT) as descriptor:
            self._file_status = os.fstat(descriptor)
            if not path.exists() or not os.path.samestat(self._file_status, path.stat()):
                return False
            header = _read_header(descriptor)
            if not self._is_usable(descriptor, header):
                if self._file_status.st_size and not isinstance(self._backing, MemoryBacking):
                    path.unlink()
                    return False
                if self._pixel_offset > self._backing.get_free_bytes():
                    self._disable_writes("there is not enough free space for its index")
                    return True
                header = self._clear_index(descriptor)
            _write_all(descriptor, _HEADER.pack(*header._replace(boot_id=_read_boot_id(), is_claimed=1)), 0)
            mapped_file = MappedFile(descriptor, max(self._backing.capacity, header.end))
        self.is_empty_on_disk = self._arguments[0] is not None and header.end == self._pixel_offset
        self.address, self._content = mapped_file.address, np.asarray(mapped_file)
        self._index = np.ndarray(self._row_count, self.entry_dtype, self._content, CACHE_LINE)
        return True

    def _is_usable(self, descriptor: int, header: _Header) -> bool:
        if header[:2] != (_MAGIC, VERSION) or not self._pixel_offset <= header.end <= self._file_status.st_size:
            return False
        has_all_writes = header.boot_id == _read_boot_id() or header.synced_bytes == header.end
        is_mostly_stale = 2 * header.stale_bytes >= max(1, header.end - self._pixel_offset)
        is_in_memory = isinstance(self._backing, MemoryBacking)
        return is_in_memory or (
            has_all_writes and not is_mostly_stale and self._has_valid_index(descriptor, header.end)
        )

    def _has_valid_index(self, descriptor: int, end: int) -> bool:
        entry_bytes = self.entry_dtype.itemsize
        for start in range(0, self._row_count, _VALIDATION_BATCH_SIZE):
            length = min(_VALIDATION_BATCH_SIZE, self._row_count - start) * entry_bytes
            entries = np.frombuffer(os.pread(descriptor, length, CACHE_LINE + start * entry_bytes), self.entry_dtype)
            if not _are_within_bounds(entries[_is_valid(entries)], self._pixel_offset, end):
                return False
        return True

    def _clear_index(self, descriptor: int) -> _Header:
        """Write explicit zeros: reading a sparse region through the map allocates a page, which can fail."""
        for start in range(0, self._pixel_offset, len(_ZEROS)):
            _write_all(descriptor, _ZEROS[: self._pixel_offset - start], start)
        return _Header(_MAGIC, VERSION, 0, self._pixel_offset, 0, 0)

    def _disable_writes(self, reason: str | None) -> None:
        if not self.is_full:
            self.is_full = True
            logger.warning("The image cache is now read-only: %s. Uncached images are decoded as usual.", reason)


@contextmanager
def _open_locked(path: Path, flags: int = 0, *, wait: bool = True) -> Iterator[int]:
    """Open and lock `path`. A new descriptor makes the lock exclude both other threads and forked processes."""
    import fcntl  # Imported here because Windows lacks it.

    descriptor = os.open(path, os.O_RDWR | flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork or a map may still reference the open file.
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    written_bytes = 0
    while written_bytes < len(data):
        written_bytes += os.pwrite(descriptor, data[written_bytes:], offset + written_bytes)


def _read_header(descriptor: int) -> _Header:
    return _Header(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")))


def _sync_file(path: Path) -> None:
    """Never blocks: garbage collection may call this on the thread that holds the lock, which syncs later."""
    with suppress(OSError), _open_locked(path, wait=False) as descriptor:
        header = _read_header(descriptor)
        if header.synced_bytes != header.end:
            os.fsync(descriptor)
            _write_all(descriptor, _HEADER.pack(*header._replace(synced_bytes=header.end)), 0)


def _read_boot_id() -> int:
    path = Path("/proc/sys/kernel/random/boot_id")
    return zlib.crc32(path.read_bytes()) if path.exists() else 0


def _compute_checksums(entries: Entries) -> NDArray[np.uint64]:
    words = entries.view(np.uint64).reshape(len(entries), entries.itemsize // 8)[:, 1:]
    odd_weights = np.arange(3, 3 + 2 * words.shape[1], 2, dtype=np.uint64) ** 31
    return np.asarray(words @ odd_weights)


def _is_valid(entries: Entries) -> NDArray[np.bool_]:
    return np.asarray((entries["version_token"] != 0) & (entries["checksum"] == _compute_checksums(entries)))


def _are_within_bounds(entries: Entries, start: int, end: int) -> bool:
    """Whether all `entries` describe valid images between `start` and `end`. The kernels do not check bounds."""
    shapes, offsets, max_reductions = entries["shape"], entries["offsets"], entries["max_reduction"]
    lengths = np.ceil(shapes[:, :2, None] / _REDUCTIONS).prod(axis=1) * shapes[:, 2:]
    is_in_bounds = (offsets == 0) | ((offsets >= start) & (offsets + lengths <= end))
    is_valid_jpeg = np.isin(max_reductions, _REDUCTIONS) & (shapes[:, 2] == 3)
    has_pixels = np.where(max_reductions == 1, offsets[:, 0] > 0, is_valid_jpeg)
    return all(flags.all() for flags in (is_in_bounds, has_pixels, shapes > 0, entries["sizes"] > 0))


def _estimate_pixel_bytes(entry: np.void) -> int:
    area_fractions = (entry["offsets"] > 0) / np.square(_REDUCTIONS)
    return int(entry["shape"].prod(dtype=np.int64) * area_fractions.sum())
