"""Encodes and decodes the `cls`, `txt`, `json`, `npy` and `npy.gz` members of a WebDataset shard."""

import io
import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from feedframe.dataframe.formats.tar_scanner import MAX_MEMBER_BYTES
from feedframe.ops.io.files import MIB

COMPRESSED_ARRAY_EXTENSION = "npy.gz"
DECOMPRESSED_ROW_BYTES = 2 * MIB
"""The assumed size of such an array, for sizing chunks. The instance masks of a photo have about this size."""
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


def _decode_text(content: bytes) -> str:
    return content.decode("utf-8-sig")


def _decode_class(content: bytes) -> np.int64:
    return np.int64(int(_decode_text(content)))


def encode_array(array: NDArray[Any]) -> bytes:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()


def encode_compressed_array(array: NDArray[Any]) -> bytes:
    return zlib.compress(encode_array(array), wbits=_GZIP_WINDOW_BITS)


def _decode_array(content: bytes) -> NDArray[Any]:
    """Unlike `np.load`, this does not allocate the size that the header declares before checking it."""
    file = io.BytesIO(content)
    is_first_version = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it contains pickled objects, which are never loaded")
    values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if is_fortran_order else "C").astype(dtype.newbyteorder("="))


def decode_compressed_array(content: bytes) -> NDArray[Any]:
    decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)
    content = decompressor.decompress(content, MAX_MEMBER_BYTES)
    if not decompressor.eof:
        raise ValueError(f"it is truncated, or exceeds the limit of {MAX_MEMBER_BYTES // MIB:,} MiB when decompressed")
    return _decode_array(content)


DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": _decode_class,
    "txt": _decode_text,
    "json": json.loads,
    "npy": _decode_array,
    COMPRESSED_ARRAY_EXTENSION: decode_compressed_array,
}
"""Keyed by the extension of a field."""
DECODING_ERRORS = (ValueError, OverflowError, TypeError, SyntaxError, RecursionError, zlib.error)


def get_extension(field: str) -> str:
    is_compressed_array = f".{field}".endswith(f".{COMPRESSED_ARRAY_EXTENSION}")
    return COMPRESSED_ARRAY_EXTENSION if is_compressed_array else field.rpartition(".")[2]
