"""Parses JPEG headers and decodes JPEG streams, many at a time and without the GIL."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs import libjpeg
from feedframe.ops.codecs.batch_reader import Content, get_bytes_addresses
from feedframe.ops.compiler.jit import kernel, subroutine
from feedframe.ops.compiler.pointers import create_pointer
from feedframe.ops.compiler.simd import Pointer
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import BufferPool, get_address

type Window = Sequence[int]
"""x0, y0, x1, y1: a rectangle of pixels."""

TRUNCATED_MESSAGE = "the file is cut short"

_END_OF_IMAGE = b"\xff\xd9"
_EXIF_MARKER = 0xE1
_EXIF_SIGNATURE = tuple(b"Exif\0\0")
_SCAN_MARKER = 0xDA
_SCAN_HEADER_PATTERN = re.compile(rb"\xff\xda\x00.([\x01-\x04])", re.DOTALL)
_ORIENTATION_TAG = 0x0112


class HeaderStatus(IntEnum):
    VALID = 0
    UNRECOGNIZED = 1
    """Another format, or a malformed JPEG that only Pillow may read."""
    TRUNCATED = 2


class Header(NamedTuple):
    """Describes a stream in memory. The caller keeps that memory alive."""

    status: int
    address: int
    byte_count: int
    height: int
    width: int
    component_count: int
    bit_depth: int
    is_sequential: int
    exif_start: int
    exif_end: int
    first_scan_offset: int
    has_end_marker: int


class StreamRequest(NamedTuple):
    """A decode to unoriented RGB at 1/`reduction` of the size. Pixels outside `window` are left undefined."""

    content: Content
    header: Header
    reduction: int
    window: Window | None
    """In full-size pixels."""


def read_headers(addresses: Sequence[int], byte_counts: Sequence[int]) -> list[Header]:
    """Parse the header of each stream. Pillow is many times slower and holds the GIL."""
    table = np.empty((len(addresses), len(Header._fields)), np.int64)
    table[:, 0], table[:, 1] = addresses, byte_counts
    _parse_headers(table)
    return list(map(Header._make, table.tolist()))


@kernel
def _parse_headers(table: NDArray[np.int64]) -> None:
    """Replace the address and byte count at the start of each row with the stream's `Header`."""
    for row in range(len(table)):
        header = _parse_header(table[row, 0], table[row, 1])
        for column in range(len(header)):
            table[row, column] = header[column]


@subroutine
def _read_word(data: Pointer, offset: int) -> int:
    return np.int64(data[offset]) << 8 | np.int64(data[offset + 1])  # type: ignore[return-value]


@subroutine
def _is_exif_segment(data: Pointer, start: int, end: int) -> bool:
    for index in range(len(_EXIF_SIGNATURE)):
        if start + index >= end or data[start + index] != _EXIF_SIGNATURE[index]:
            return False
    return True


@subroutine
def _parse_header(address: int, byte_count: int) -> Header:
    data, status, offset = create_pointer(address, np.uint8), HeaderStatus.UNRECOGNIZED, 2
    height = width = component_count = bit_depth = is_sequential = exif_start = exif_end = has_end_marker = 0
    while byte_count >= 2 and _read_word(data, 0) == 0xFFD8:
        if offset + 1 < byte_count and (data[offset] != 0xFF or data[offset + 1] == 0xFF):
            break
        end = offset + 2 + _read_word(data, offset + 2) if offset + 4 <= byte_count else byte_count
        if end >= byte_count:
            status = HeaderStatus.TRUNCATED
            break
        marker = data[offset + 1]
        if marker >> 4 == 0xC and marker not in (0xC4, 0xC8, 0xCC) and offset + 10 <= end:  # A frame header.
            height, width = _read_word(data, offset + 5), _read_word(data, offset + 7)
            bit_depth, component_count, is_sequential = data[offset + 4], data[offset + 9], int(marker <= 0xC1)
        elif marker == _EXIF_MARKER and not exif_end and _is_exif_segment(data, offset + 4, end):
            exif_start, exif_end = offset + 4 + len(_EXIF_SIGNATURE), end
        elif marker == _SCAN_MARKER:
            status = HeaderStatus.VALID if height and width else HeaderStatus.UNRECOGNIZED
            has_end_marker = int(_read_word(data, byte_count - 2) == 0xFFD9)
            break
        offset = end
    frame = height, width, component_count, bit_depth, is_sequential
    return Header(status.value, address, byte_count, *frame, exif_start, exif_end, offset, has_end_marker)


def parse_exif_orientation(tiff: Content) -> int:
    byte_order = "<" if tiff[:2] == b"II" else ">"
    with suppress(struct.error):  # Corrupt EXIF data is common and does not affect the pixels.
        (ifd_offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", tiff, ifd_offset)
        for entry_offset in range(ifd_offset + 2, ifd_offset + 2 + 12 * entry_count, 12):
            tag, field_type = struct.unpack_from(byte_order + "HH", tiff, entry_offset)
            if tag == _ORIENTATION_TAG:
                value_format = "I" if field_type == 4 else "H"
                return int(struct.unpack_from(byte_order + value_format, tiff, entry_offset + 8)[0])
    return 1


def compute_reduced_shape(size: tuple[int, int], reduction: int) -> tuple[int, int, int]:
    return ceil_divide(size[0], reduction), ceil_divide(size[1], reduction), 3


def create_job(header: Header, reduction: int, window: Window | None, pixel_address: int) -> libjpeg.Job:
    # Only a complete decode shows whether a stream without an end marker is truncated.
    if not (window and header.is_sequential and header.has_end_marker):
        window = 0, 0, header.width, header.height
    return header.address, header.byte_count, header.height, header.width, *window, reduction, pixel_address, 0


def decode_streams(requests: Sequence[StreamRequest], buffers: BufferPool) -> list[NDArray[np.uint8] | OSError | None]:
    """Return, for each request, its pixels, an error if it is truncated, or None if it needs a lenient decoder."""
    shapes = [compute_reduced_shape((header.height, header.width), reduction) for _, header, reduction, _ in requests]
    offsets = [0, *accumulate([3 * height * width for height, width, _ in shapes])]
    block = buffers.allocate((offsets.pop(),), np.uint8)
    block_address, jobs, completed_streams = get_address(block), [], []
    results: list[NDArray[np.uint8] | OSError | None] = []
    for (content, header, reduction, window), shape, offset in zip(requests, shapes, offsets, strict=True):
        if not header.has_end_marker:
            completed_streams.append(stream := _append_end_marker(bytes(content), header))
            header = header._replace(address=int(get_bytes_addresses([stream])[0]), byte_count=len(stream))
        jobs.append(create_job(header, reduction, window, block_address + offset))
        results.append(np.ndarray(shape, np.uint8, block, offset))
    for index, message in libjpeg.decode_jobs(jobs).items():
        results[index] = OSError(TRUNCATED_MESSAGE) if "premature end" in message.lower() else None
    return results


def _append_end_marker(data: bytes, header: Header) -> bytes:
    """Append the end marker, which some encoders omit, unless scans are missing too."""
    coefficient_count = 0
    for scan in _SCAN_HEADER_PATTERN.finditer(data, header.first_scan_offset):
        component_count = scan[1][0]
        end = scan.end() + 2 * component_count
        spectral_start, spectral_end, approximation = data[end : end + 3].ljust(3, b"\xff")
        coefficient_count += component_count * (spectral_end - spectral_start + 1) if approximation & 0xF == 0 else 0
    return data if coefficient_count < 64 * header.component_count else data + _END_OF_IMAGE
