"""Writes a band to the output image, in its layout and dtype."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from feedframe.ops.compiler import simd
from feedframe.ops.compiler.jit import inline
from feedframe.ops.compiler.pointers import (
    create_pointer,
    get_elements_per_word,
    load,
    load_words,
    prefetch,
    reinterpret,
    store,
    store_elements,
    store_uncached,
    transpose,
)
from feedframe.ops.compiler.simd import LANES, Pointer, maximum, minimum
from feedframe.ops.runtime.memory import CACHE_LINE

_LINE_WORDS = CACHE_LINE // 4


class OutputDtype(IntEnum):
    UINT8 = 0
    FLOAT32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3


class OutputLayout(NamedTuple):
    """Describes a contiguous batch of equally sized output images."""

    address: int
    image_bytes: int
    height: int
    width: int
    channel_count: int
    is_planar: int
    dtype: int
    is_quantized: int
    """Whether float output is rounded to the 256 uint8 levels."""
    bypasses_cache: int
    """Whether to write without reading each cache line first. Every row must then consist of whole lines."""


@inline
def _store_line(target: Pointer, words: Pointer, count: int, bypasses_cache: int) -> None:
    per_word = get_elements_per_word(target)
    for word in range(0, _LINE_WORDS, LANES):
        if bypasses_cache:
            store_uncached(reinterpret(target, np.float32) + word, load(words + word))
        elif word * per_word < count:
            store_elements(target + word * per_word, load(words + word), count - word * per_word)


@inline
def _store_band(image: Pointer, gain: float, band: Pointer, top: int, output: OutputLayout, block: Pointer) -> None:
    """Write `band` to `image`. Dtypes under 32 bits are packed into words first, which reduces transposition."""
    if output.is_quantized and output.dtype != OutputDtype.UINT8:
        for index in range(0, output.width * output.channel_count * LANES, LANES):
            store(band + index, simd.round_to_integer(minimum(maximum(load(band + index) * 255, 0), 255)) / 255)
    row_count, per_word = min(LANES, output.height - top), get_elements_per_word(image)
    plane_count = output.channel_count if output.is_planar else 1
    length = output.width if output.is_planar else output.width * output.channel_count
    stride, lines = plane_count * LANES, block + LANES * LANES
    allows_direct = row_count == LANES and length % per_word == 0 and not output.bypasses_cache
    for plane in range(plane_count):
        for line_offset in range(0, length, per_word * _LINE_WORDS):  # One cache line of each row at a time.
            line_length = min(per_word * _LINE_WORDS, length - line_offset)
            target = image + ((plane * output.height + top) * length + line_offset)
            is_direct = allows_direct and line_length == per_word * _LINE_WORDS
            words, word_stride = (
                (reinterpret(target, np.float32), length // per_word) if is_direct else (lines, _LINE_WORDS)
            )
            for offset in range(0, line_length, per_word * LANES):
                start = band + ((line_offset + offset) * plane_count + plane) * LANES
                if per_word > 1:
                    for word in range(min(LANES, -(-(line_length - offset) // per_word))):
                        store(block + word * LANES, load_words(start + word * per_word * stride, stride, gain, image))
                    start = block
                transpose(start, LANES if per_word > 1 else stride, words + offset // per_word, word_stride)
            for row in range(row_count):
                if not is_direct:
                    _store_line(target + row * length, lines + row * _LINE_WORDS, line_length, output.bypasses_cache)
                if not output.bypasses_cache:
                    prefetch(target + (row + LANES) * length)  # The next band's rows.


def _write_uint8(band: Pointer, top: int, output: OutputLayout, address: int, block: Pointer) -> None:
    _store_band(create_pointer(address, np.uint8), 255, band, top, output, block)


def _write_float32(band: Pointer, top: int, output: OutputLayout, address: int, block: Pointer) -> None:
    _store_band(create_pointer(address, np.float32), 1, band, top, output, block)


def _write_float16(band: Pointer, top: int, output: OutputLayout, address: int, block: Pointer) -> None:
    _store_band(create_pointer(address, np.int16), 1, band, top, output, block)


def _write_bfloat16(band: Pointer, top: int, output: OutputLayout, address: int, block: Pointer) -> None:
    _store_band(create_pointer(address, np.uint16), 1, band, top, output, block)


BAND_WRITERS = _write_uint8, _write_float32, _write_float16, _write_bfloat16
"""In the order of `OutputDtype`."""
