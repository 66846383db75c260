"""Size-limited reading of annotation files and image headers."""

import codecs
import io
import mmap
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched, chain
from pathlib import Path

import msgspec
import pyarrow as pa

from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, StrPath, read_bytes
from feedframe.ops.runtime.thread_pool import map_in_parallel

MAX_NESTING_DEPTH = 32

_MAX_JSON_BYTES = 8192 * MIB
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_HEADER_BYTES = 1 << 15
_FILES_PER_TASK = 32


def make_absolute(path: StrPath) -> Path:
    """Resolve symlinks only if `path` contains `..`: a label file is beside the symlink, not its target."""
    return Path(path).resolve() if ".." in Path(path).parts else Path(path).absolute()


def pack_paths(paths: Sequence[str]) -> pa.Array:
    try:
        return pa.array(paths, pa.string())
    except UnicodeEncodeError as error:  # Archives from old Windows versions extract to such names.
        raise InputError(f"{error.object!r}: dataset paths must be valid UTF-8; rename the file") from None


def read_json_bytes(path: StrPath, max_bytes: int = _MAX_JSON_BYTES) -> bytes:
    return read_bytes(path, max_bytes).removeprefix(codecs.BOM_UTF8)


def decode_json[Result](path: StrPath, content: bytes, result_type: type[Result]) -> Result:
    """Decode `content`. A mismatch with `result_type` raises `msgspec.ValidationError`, which the caller handles."""
    try:
        # strict=False accepts 640.0 as an int and "12.5" as a float.
        return msgspec.json.decode(content, type=result_type, strict=False)
    except RecursionError:
        raise InputError(f"{path} nests deeper than the recursion limit allows") from None
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "truncated" in str(error):
            raise InputError(f"{path} is cut off: the JSON ends unexpectedly after {len(content)} bytes") from None
        raise InputError(f"{path} is not valid UTF-8 JSON: {error}{_describe_location(error, content)}") from None


def _describe_location(error: Exception, content: bytes) -> str:
    """Return the line number and text of a syntax error, for which msgspec reports only a byte offset."""
    if not (match := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    offset = int(match[1])
    line = content.count(b"\n", 0, offset) + 1
    return f", on line {line} at {content[offset : offset + 12].decode(errors='replace')!r}"


def file_contains(file: Path, pattern: bytes) -> bool:
    if not file.is_file() or not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.search(pattern, content, re.DOTALL))


def read_header(path: str) -> ImageFile | InputError:
    """Open an image for its size and orientation, or return the error. For JPEG, reads only the header."""
    with suppress(OSError, ValueError), io.FileIO(path) as file:
        if (header := file.read(_JPEG_HEADER_BYTES)).startswith(_JPEG_SIGNATURE):
            return ImageFile(header, name=path)
    try:
        return ImageFile(path)
    except InputError as error:
        return error


def map_files[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` on the shared thread pool, preserving their order."""
    tasks, is_large = batched(items, _FILES_PER_TASK, strict=False), len(items) > _FILES_PER_TASK
    results = map_in_parallel(lambda task: [*map(function, task)], tasks, should_parallelize=is_large)
    return list(chain.from_iterable(results))
