"""Lists the files of an uncompressed ustar, GNU or pax archive. `tarfile` takes ten times as long per member."""

import re
import shlex
import zlib
from collections.abc import Callable, Iterator

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB

MAX_MEMBER_BYTES = 1024 * MIB
MAX_MEMBER_COUNT = 1 << 22
MAX_EXTENDED_HEADER_BYTES = MIB
MAX_NAME_BYTES = 4096

_BLOCK_BYTES = 512
_ZERO_BLOCK = bytes(_BLOCK_BYTES)
_MAX_PADDING_BYTES = 4 * MIB
"""More zeros than any tar program pads with, as in a file that was preallocated for a download."""
_ADLER_MODULUS = 65521
_FILE_TYPES, _LINK_TYPES = b"0\x007", b"12"
_PAX_HEADER, _LONG_NAME, _SPARSE_FILE = b"xLS"
_EXTENSION_TYPES = b"xLKg"
_USED_PAX_KEYWORD = re.compile(rb" (?:path=|size=|GNU\.sparse)")
_COMPRESSIONS = {
    b"\x1f\x8b": ("gzip", "gzip -dc"),
    b"BZh": ("bzip2", "bzip2 -dc"),
    b"\xfd7zXZ": ("xz", "xz -dc"),
    b"\x28\xb5\x2f\xfd": ("Zstandard", "zstd -dc"),
    b"\x04\x22\x4d\x18": ("LZ4", "lz4 -dc"),
}

type ReadRange = Callable[[int, int], bytes]
"""Returns up to `size` bytes at `offset`."""


def iterate_members(name: str, archive_size: int, read: ReadRange) -> Iterator[tuple[bytes, int, int]]:
    """Yield the path, data offset and size of each regular file. Concatenated archives are read completely."""
    offset = member_count = padding_bytes = 0
    overrides: dict[bytes, bytes] = {}
    while len(header := read(offset, _BLOCK_BYTES)) == _BLOCK_BYTES:
        offset += _BLOCK_BYTES
        if header == _ZERO_BLOCK:
            if (padding_bytes := padding_bytes + _BLOCK_BYTES) > _MAX_PADDING_BYTES:
                raise InputError(f"{name}: the shard is incomplete: it has only zeros at byte {offset:,}")
            continue
        padding_bytes, member_type = 0, header[156]
        try:
            size = _parse_size(header)
            if member_type in _EXTENSION_TYPES:
                if size > MAX_EXTENDED_HEADER_BYTES:
                    raise ValueError(f"its extension exceeds the limit of {MAX_EXTENDED_HEADER_BYTES:,} bytes")
                if member_type == _LONG_NAME:
                    overrides[b"path"] = read(offset, size).rstrip(b"\0")
                elif member_type == _PAX_HEADER and _USED_PAX_KEYWORD.search(records := read(offset, size)):
                    overrides |= _parse_pax_records(records)
                offset += size + -size % _BLOCK_BYTES
                continue
            path = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                path = header[345:500].partition(b"\0")[0] + b"/" + path
            if overrides:
                path, size = overrides.get(b"path", path), int(overrides.get(b"size", size))
                member_type = _SPARSE_FILE if any(b"sparse" in keyword for keyword in overrides) else member_type
                overrides = {}
                if len(path) > MAX_NAME_BYTES or size < 0:
                    raise ValueError(f"its size is negative, or its name exceeds the limit of {MAX_NAME_BYTES:,} bytes")
        except ValueError as error:
            raise _create_header_error(name, offset - _BLOCK_BYTES, header, str(error)) from None
        if (member_count := member_count + 1) > MAX_MEMBER_COUNT:
            raise InputError(f"{name}: the shard exceeds the limit of {MAX_MEMBER_COUNT:,} members; split it")
        if member_type in _FILE_TYPES:
            if size > MAX_MEMBER_BYTES or offset + size > archive_size:
                raise _create_size_error(name, path, size)
            yield path, offset, size
        elif member_type in _LINK_TYPES or member_type == _SPARSE_FILE:
            raise InputError(
                f"{name}: the member {_format_path(path)} is a link or a sparse file; create the shard with "
                "`tar --dereference --hard-dereference` and without `--sparse`"
            )
        offset += size + -size % _BLOCK_BYTES
    if header and not offset:
        raise _create_header_error(name, 0, header, f"it has only {len(header)} bytes")
    if not padding_bytes:
        raise InputError(f"{name}: the shard is truncated: it ends at byte {archive_size:,} without an end marker")


def _parse_size(header: bytes) -> int:
    """Verify the checksum of `header`, and return its size field."""
    checksum_field, size_field = header[148:156], header[124:136]
    try:
        checksum = int(checksum_field.strip(b"\0 "), 8)
        is_binary = size_field[0] == 0x80  # GNU's encoding of sizes above 8 GiB.
        size = int.from_bytes(size_field[1:]) if is_binary else int(size_field.strip(b"\0 ") or b"0", 8)
    except ValueError:
        raise ValueError("its size or checksum is not a number") from None
    # The low half of Adler-32 is the sum of the bytes, and is much faster than `sum`. The field counts as 8 spaces.
    byte_sum = (zlib.adler32(header, 0) & 0xFFFF) - sum(checksum_field) + 8 * ord(" ")
    if (byte_sum - checksum) % _ADLER_MODULUS or size < 0:
        raise ValueError("its checksum does not match")
    return size


def _parse_pax_records(content: bytes) -> dict[bytes, bytes]:
    """Each record is `LENGTH KEYWORD=VALUE` and a newline, where LENGTH counts the whole record."""
    records, start = {}, 0
    while start < len(content):
        separator = content.index(b" ", start)
        if (end := start + int(content[start:separator])) <= separator:
            raise ValueError("a pax record has an invalid length")
        keyword, _, value = content[separator + 1 : end - 1].partition(b"=")
        records[keyword], start = value, end
    return records


def _format_path(path: bytes) -> str:
    return repr(path.decode(errors="replace"))


def _create_size_error(name: str, path: bytes, size: int) -> InputError:
    member = f"the member {_format_path(path)} of {size:,} bytes"
    if size > MAX_MEMBER_BYTES:
        return InputError(f"{name}: {member} exceeds the limit of {MAX_MEMBER_BYTES // MIB:,} MiB")
    return InputError(f"{name}: the shard is truncated: it ends inside {member}")


def _create_header_error(name: str, offset: int, header: bytes, cause: str) -> InputError:
    if offset:
        return InputError(f"{name}: the tar header at byte {offset:,} is invalid: {cause}")
    for magic, (compression, command) in _COMPRESSIONS.items():
        if header.startswith(magic):
            file_name = re.split(r"[/\\]", name)[-1]
            output_name = re.sub(r"(\.tar)?(\.\w+)?$", "", file_name) + ".tar"
            output_name = f"uncompressed-{output_name}" if output_name == file_name else output_name
            return InputError(
                f"{name}: the shard is compressed with {compression}, so its rows cannot be read by offset. "
                f"Decompress it with: {command} {shlex.quote(file_name)} > {shlex.quote(output_name)}"
            )
    return InputError(f"{name}: not a tar file; its first header is invalid: {cause}")
