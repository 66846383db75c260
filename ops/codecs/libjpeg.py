"""Decodes regions of JPEG streams with the libjpeg-turbo that Pillow loads, many streams in one kernel call.

No Python binding offers either. A region saves the inverse DCT and color conversion of all pixels outside it.
"""

import ctypes
import functools
import os

import numpy as np
from numpy.typing import NDArray
from PIL import _imaging

from feedframe.ops.compiler.foreign import call_function, call_task, register_functions, set_jump
from feedframe.ops.compiler.jit import get_entry_point, kernel, subroutine, task_kernel
from feedframe.ops.compiler.pointers import create_pointer, get_pointer
from feedframe.ops.compiler.simd import Pointer

_FUNCTION_NAMES = (
    *("jpeg_std_error", "jpeg_CreateDecompress", "jpeg_mem_src", "jpeg_read_header", "jpeg_start_decompress"),
    *("jpeg_crop_scanline", "jpeg_skip_scanlines", "jpeg_read_scanlines", "jpeg_destroy_decompress"),
)
_STRUCT_BYTES = {"6.2": 632, "8.0": 656}
"""The size of `jpeg_decompress_struct` by API version. libjpeg compares both with its own, and fails on a mismatch."""

# A decoder is one array of int64. It starts with these words.
ENTRY_POINT, _ABORT_FUNCTION, _VERSION, _STRUCT_SIZE = range(4)
_DECODER_WORDS = 512
_STATE = 64
"""The byte offset of `jpeg_decompress_struct`. The offsets below are relative to it, and follow jpeglib.h."""
_ERROR_POINTER, _OUT_COLOR_SPACE, _SCALE_DENOMINATOR, _OUTPUT_WIDTH, _OUTPUT_HEIGHT = 0, 64, 72, 136, 140
_ERROR_MANAGER = 1024
_ERROR_EXIT, _OUTPUT_MESSAGE, _MESSAGE_CODE, _MESSAGE_TABLE = (_ERROR_MANAGER + offset for offset in (0, 16, 40, 136))
_JUMP_BUFFER = 2048
_CROP = 3072
_ROW_POINTERS = _CROP + 8

type Job = tuple[int, ...]
"""A row of a job table, whose columns follow. The size and the window are in full-size pixels."""
_STREAM_ADDRESS, _STREAM_BYTES, _HEIGHT, _WIDTH, _X0, _Y0, _X1, _Y1, _REDUCTION, PIXEL_ADDRESS = range(10)
MESSAGE = 10
"""The result: 0, `_SIZE_MISMATCH`, or the address of libjpeg's first warning or error."""

NO_DECODER = np.zeros(1, np.int64)

_RGB = 2
_ROWS_PER_CALL = 4
_CROP_MARGIN = 8
"""Chroma is interpolated, so the columns at the edges of a cropped decode differ from those of a complete one."""
_SIZE_MISMATCH = -1


@functools.cache
def load_library() -> tuple[int, int] | None:
    """Return libjpeg's version and struct size, or None if this build of Pillow does not export it, as on Windows."""
    version = getattr(_imaging, "jpeglib_version", "")
    if os.name != "posix" or version not in _STRUCT_BYTES:
        return None
    if not register_functions(_imaging.__file__, _FUNCTION_NAMES):
        return None
    return int(version.replace(".", "")), _STRUCT_BYTES[version]


def create_decoder() -> NDArray[np.int64]:
    """Return the memory for one thread's decodes. Its `ENTRY_POINT` takes the addresses of a job and of itself."""
    library, decoder = load_library(), np.zeros(_DECODER_WORDS, np.int64)
    assert library is not None
    decoder[:4] = get_entry_point(_decode_job), get_entry_point(_abort_decode), *library
    return decoder


def create_table(jobs: list[Job]) -> NDArray[np.int64]:
    return np.array(jobs, np.int64).reshape(-1, MESSAGE + 1)


def decode_jobs(jobs: list[Job]) -> dict[int, str]:
    """Write the window of each job to its RGB image. Return the first warning or error of each job that failed."""
    if load_library() is None:
        return dict.fromkeys(range(len(jobs)), "libjpeg-turbo is not available")
    _decode_table(table := create_table(jobs), create_decoder())
    return {
        index: "unexpected image size" if message == _SIZE_MISMATCH else ctypes.string_at(message).decode()
        for index, message in enumerate(table[:, MESSAGE].tolist())
        if message
    }


@kernel
def _decode_table(jobs: NDArray[np.int64], decoder: NDArray[np.int64]) -> None:
    for index in range(len(jobs)):
        call_task(decoder[ENTRY_POINT], get_pointer(jobs[index]), get_pointer(decoder))


@task_kernel
def _abort_decode(state: int, _: int) -> None:
    """libjpeg requires an error handler that does not return."""
    call_function("_longjmp", (state + _JUMP_BUFFER, 1))


@task_kernel
def _decode_job(job_address: int, decoder_address: int) -> None:
    job, decoder = create_pointer(job_address, np.int64), create_pointer(decoder_address, np.int64)
    state = decoder_address + _STATE
    words = create_pointer(state, np.int64)
    words[_ERROR_POINTER // 8] = call_function("jpeg_std_error", (state + _ERROR_MANAGER,))
    words[_ERROR_EXIT // 8] = words[_OUTPUT_MESSAGE // 8] = decoder[_ABORT_FUNCTION]
    job[MESSAGE] = _try_decode(job, decoder, state)
    call_function("jpeg_destroy_decompress", (state,))


@subroutine
def _try_decode(job: Pointer, decoder: Pointer, state: int) -> int:
    fields, reduction = create_pointer(state, np.int32), job[_REDUCTION]
    if set_jump(state + _JUMP_BUFFER):
        message_table = create_pointer(create_pointer(state + _MESSAGE_TABLE, np.int64)[0], np.int64)
        return message_table[fields[_MESSAGE_CODE // 4]]  # type: ignore[no-any-return]
    call_function("jpeg_CreateDecompress", (state, decoder[_VERSION], decoder[_STRUCT_SIZE]))
    call_function("jpeg_mem_src", (state, job[_STREAM_ADDRESS], job[_STREAM_BYTES]))
    call_function("jpeg_read_header", (state, 1))
    fields[_OUT_COLOR_SPACE // 4], fields[_SCALE_DENOMINATOR // 4] = _RGB, reduction
    call_function("jpeg_start_decompress", (state,))
    height, width = -(-job[_HEIGHT] // reduction), -(-job[_WIDTH] // reduction)
    if fields[_OUTPUT_HEIGHT // 4] != height or fields[_OUTPUT_WIDTH // 4] != width:
        return _SIZE_MISMATCH

    crop = create_pointer(state + _CROP, np.int32)
    crop[0] = max(0, job[_X0] // reduction - _CROP_MARGIN)
    crop[1] = min(width, -(-job[_X1] // reduction) + _CROP_MARGIN) - crop[0]
    call_function("jpeg_crop_scanline", (state, state + _CROP, state + _CROP + 4))  # It widens the crop to blocks.
    y, end_y = job[_Y0] // reduction, -(-job[_Y1] // reduction)
    row_pointers = create_pointer(state + _ROW_POINTERS, np.int64)
    call_function("jpeg_skip_scanlines", (state, y))
    while y < end_y:
        for row in range(_ROWS_PER_CALL):
            row_pointers[row] = job[PIXEL_ADDRESS] + 3 * ((y + row) * width + crop[0])
        max_row_count = min(_ROWS_PER_CALL, end_y - y)
        y += np.int32(call_function("jpeg_read_scanlines", (state, state + _ROW_POINTERS, max_row_count)))
    return 0
