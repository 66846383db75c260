"""The cache directory, size-limited reads and atomic writes."""

import errno
import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from feedframe.ops.errors import InputError

StrPath = str | os.PathLike[str]

MIB = 1 << 20

RUN_LOCK_FILE = ".feedframe-lock"
"""The name of the file that marks the output directory of a training run or a demo."""

_PARTIAL_NAME_FORMAT = ".{}.partial"
_PARTIAL_TOKEN_LENGTH = 16
PARTIAL_FILE_GLOB = _PARTIAL_NAME_FORMAT.format("?" * _PARTIAL_TOKEN_LENGTH)
"""Matches the temporary files that `write_atomically` leaves if its process is killed."""

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PIPE_CHUNK_BYTES = 1 << 16


def get_cache_directory() -> Path:
    """Return the directory for compiled kernels and downloads: `$FEEDFRAME_CACHE` or `~/.cache/feedframe`."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FEEDFRAME_CACHE") or user_cache_directory / "feedframe")


def read_limited(path: StrPath, max_bytes: int, descriptor: int | None = None) -> bytes:
    """Read `path`. Raise an OSError, with the cause in `strerror`, if that fails or its size exceeds `max_bytes`.

    If `path` is open already, pass its `descriptor`, which is then closed.
    """
    if "\0" in os.fspath(path):  # Paths may come from a corrupt list or JSON file.
        raise OSError(errno.EINVAL, "a path cannot contain a NUL character", path)
    opener = None if descriptor is None else lambda *_: descriptor
    with open(path, "rb", buffering=io.DEFAULT_BUFFER_SIZE, opener=opener) as file:
        if 0 < (size := os.fstat(file.fileno()).st_size) <= max_bytes:
            return file.read(size)
        chunks = []  # A pipe reports size 0 and may be unbounded.
        while size <= max_bytes and (chunk := file.read(_PIPE_CHUNK_BYTES)):
            chunks.append(chunk)
            size += len(chunk)
    if size > max_bytes:
        raise OSError(errno.EFBIG, f"the size of {size:,} bytes exceeds the limit of {max_bytes // MIB:,} MiB", path)
    return b"".join(chunks)


def read_bytes(path: StrPath, max_bytes: int) -> bytes:
    try:
        return read_limited(path, max_bytes)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: StrPath, max_bytes: int) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text at byte {error.start}; save it as UTF-8") from None


def read_lines(path: StrPath, max_bytes: int = 256 * MIB) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each non-blank line."""
    numbered_lines = enumerate(read_text(path, max_bytes).splitlines(), 1)
    return [(line_number, text) for line_number, line in numbered_lines if (text := line.strip())]


class _CheckedWriter(io.BufferedWriter):
    """Hides the file descriptor, because Pillow would write to it directly and ignore a short write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("the file descriptor is hidden; call write() instead")


@contextmanager
def write_atomically(path: StrPath, *, sync: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path`, with the same permissions, when the block succeeds.

    Parent directories are created. A device or a pipe, such as /dev/stdout, is written directly. With `sync`, the
    content is flushed to disk before the rename and the directory entry after it, so that a power failure leaves either
    the previous file or the complete new one.
    """
    target = Path(path)
    partial_path = target.parent / _PARTIAL_NAME_FORMAT.format(secrets.token_hex(_PARTIAL_TOKEN_LENGTH // 2))
    with suppress(FileExistsError):  # The parent is a file, which `FileIO` reports more clearly.
        target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if is_stream(target):
            with _CheckedWriter(io.FileIO(target, "a")) as file:
                yield file
            return
        with _CheckedWriter(raw_file := io.FileIO(str(partial_path), "x")) as file:
            with suppress(OSError):  # `target` may not exist, or the file system may lack permissions.
                partial_path.chmod(target.stat().st_mode & 0o777 | stat.S_IWUSR)
            yield file
            if sync:
                file.flush()
                os.fsync(raw_file.fileno())
        partial_path.replace(target)
        if sync:
            _sync_directory(target.parent)
    except OSError as error:
        if error.filename == str(partial_path) or (error.filename is None and error.errno in _NO_SPACE_ERRNOS):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        with suppress(OSError):  # On a read-only file system, this error would mask the original one.
            partial_path.unlink()


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe. True for /dev/stdout even if it is redirected to a file."""
    return path.is_char_device() or path.is_fifo() or (path.parent == Path("/dev") and path.is_symlink())
