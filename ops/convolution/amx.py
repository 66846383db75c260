"""The int16 matrix product on Intel AMX, whose tile registers hold 16 rows of 64 bytes.

AMX multiplies bytes, so each int16 is split into a signed high byte and an unsigned low byte. The four byte products
add up to exactly the sum that `matmul` computes, so results do not depend on which implementation runs.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, kernel, subroutine
from feedframe.ops.compiler.pointers import cast_to_vector_pointer, prefetch, store
from feedframe.ops.compiler.simd import HAS_AMX, INT, LANES, VECTOR, Pointer, broadcast, call_llvm, instruction, shuffle
from feedframe.ops.convolution.matmul import WIDE_PANEL, MatmulBatch, RowSet

SPLIT_INT16 = np.dtype("V2")
"""The dtype of weights that `split_weights` has rearranged."""
STRIP_ROWS = 16
STEP_DEPTH = 64
_MIN_DEPTH = 128
"""Below this depth, storing the sums from the tile registers costs as much time as AMX saves."""
_ROW_BYTES = 64
_REGISTER_BYTES = 1024
_LINE_SIZE = _ROW_BYTES // 2
"""The int16 elements in a register row, which is also one cache line."""
_STEP_SIZE = STRIP_ROWS * STEP_DEPTH
"""The int16 elements that one step reads from each operand."""
_LOW_SUMS, _MIDDLE_SUMS, _HIGH_SUMS, _LOW_INPUTS, _HIGH_INPUTS, _LOW_WEIGHTS, _HIGH_WEIGHTS = range(7)
_SUM_REGISTERS = _LOW_SUMS, _MIDDLE_SUMS, _HIGH_SUMS
_BYTE = ir.IntType(8)
_WORD = ir.IntType(64)


@functools.cache
def is_permitted() -> bool:
    """Request AMX from Linux. The permission is permanent, and covers every thread and fork of this process."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    is_supported = HAS_AMX and sys.platform == "linux"
    return is_supported and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def supports_shape(depth: int, width: int) -> bool:
    return width == WIDE_PANEL and depth >= _MIN_DEPTH and depth % STEP_DEPTH == 0 and is_permitted()


def get_scratch_float_count(depth: int) -> int:
    """Return the size of the scratch memory of `multiply_split`: a strip of inputs and the sums."""
    return (2 * STRIP_ROWS * depth + len(_SUM_REGISTERS) * _REGISTER_BYTES) // 4


def split_weights(pairs: NDArray[np.int32], out: NDArray[Any]) -> None:
    """Rearrange (matrices, depth / 2, width) int16 `pairs` in the order in which the tile registers load them."""
    matrix_count, _, width = pairs.shape
    _rearrange_bytes(pairs, out.view(np.int32).reshape(matrix_count, width // LANES, -1, 2, STRIP_ROWS, LANES))


@kernel
def _rearrange_bytes(pairs: NDArray[np.int32], words: NDArray[np.int32]) -> None:
    """Each word holds one byte from each of four weights that are consecutive in depth."""
    for matrix in range(pairs.shape[0]):
        for quad in range(pairs.shape[1] // 2):
            step, row = quad // STRIP_ROWS, quad % STRIP_ROWS
            for group in range(words.shape[1]):
                for byte in range(2):
                    for lane in range(LANES):
                        first = pairs[matrix, 2 * quad, group * LANES + lane] >> 8 * byte & 0xFF00FF
                        second = pairs[matrix, 2 * quad + 1, group * LANES + lane] >> 8 * byte & 0xFF00FF
                        word = (first | first >> 8) & 0xFFFF | (second | second >> 8) << 16
                        words[matrix, group, step, byte, row, lane] = word


def _emit(builder: Any, name: str, *operands: Any) -> None:
    """Emit an x86 intrinsic. Python integers in `operands` are tile register numbers."""
    values = [_BYTE(operand) if isinstance(operand, int) else operand for operand in operands]
    call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def _offset_pointer(builder: Any, start: Any, offset: int) -> Any:
    return builder.gep(builder.bitcast(start, _BYTE.as_pointer()), [_WORD(offset)])


@instruction
def configure_tiles(typing_context: Any) -> Any:
    """Zero all eight tile registers and set their full size. Another library may have reconfigured them."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile_config = np.zeros(64, np.uint8)
        tile_config[0], tile_config[16:32:2], tile_config[48:56] = 1, _ROW_BYTES, STRIP_ROWS
        stored = cgutils.alloca_once_value(builder, cgutils.make_bytearray(tile_config.tobytes()))
        _emit(builder, "ldtilecfg", _offset_pointer(builder, stored, 0))

    return types.none(), generate_code


@instruction
def release_tiles(typing_context: Any) -> Any:
    """Release the tile registers, so that context switches need not save them."""
    return types.none(), lambda _, builder, *__: _emit(builder, "tilerelease")


@instruction
def _split_inputs(typing_context: Any, source: Any, target: Any) -> Any:
    """Split `STEP_DEPTH` int16 values into a row of low bytes and, `_REGISTER_BYTES` later, a row of high bytes."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row_pointer_type = ir.VectorType(_BYTE, _ROW_BYTES).as_pointer()

        def get_row(start: Any, offset: int) -> Any:
            return builder.bitcast(_offset_pointer(builder, start, offset), row_pointer_type)

        first, second = (builder.load(get_row(values[0], offset), align=2) for offset in (0, _ROW_BYTES))
        for byte in range(2):
            byte_row = shuffle(builder, first, second, list(range(byte, 2 * _ROW_BYTES, 2)))
            builder.store(byte_row, get_row(values[1], byte * _REGISTER_BYTES), align=2)

    return types.none(source, target), generate_code


@instruction
def add_products(typing_context: Any, inputs: Any, weights: Any) -> Any:
    """Add 16 x 64 split inputs times 64 x 16 split weights to the sums."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def load_tile(name: str, register: int, start: Any, byte: int) -> None:
            _emit(builder, name, register, _offset_pointer(builder, start, byte * _REGISTER_BYTES), _WORD(_ROW_BYTES))

        # Weights use non-temporal loads, so that the inputs stay in L1.
        load_tile("tileloadd64", _LOW_INPUTS, values[0], 0)
        load_tile("tileloaddt164", _HIGH_WEIGHTS, values[1], 1)
        _emit(builder, "tdpbusd", _MIDDLE_SUMS, _LOW_INPUTS, _HIGH_WEIGHTS)
        load_tile("tileloaddt164", _LOW_WEIGHTS, values[1], 0)
        _emit(builder, "tdpbuud", _LOW_SUMS, _LOW_INPUTS, _LOW_WEIGHTS)
        load_tile("tileloadd64", _HIGH_INPUTS, values[0], 1)
        _emit(builder, "tdpbssd", _HIGH_SUMS, _HIGH_INPUTS, _HIGH_WEIGHTS)
        _emit(builder, "tdpbsud", _MIDDLE_SUMS, _HIGH_INPUTS, _LOW_WEIGHTS)

    return types.none(inputs, weights), generate_code


@instruction
def store_sums(typing_context: Any, target: Any) -> Any:
    """Store the sums to `target` and reset them to zero."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for register in _SUM_REGISTERS:
            pointer = _offset_pointer(builder, values[0], register * _REGISTER_BYTES)
            _emit(builder, "tilestored64", register, pointer, _WORD(_ROW_BYTES))
            _emit(builder, "tilezero", register)

    return types.none(target), generate_code


@instruction
def load_combined_sums(typing_context: Any, row: Any) -> Any:
    """Load one row written by `store_sums`. The partial sums may wrap around, but their total cannot overflow."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = broadcast(builder, INT(0))
        for register in reversed(_SUM_REGISTERS):
            row_start = _offset_pointer(builder, values[0], register * _REGISTER_BYTES)
            pointer = cast_to_vector_pointer(builder, row_start, INT)
            total = builder.add(builder.shl(total, broadcast(builder, INT(8))), builder.load(pointer, align=4))
        return builder.sitofp(total, context.get_value_type(VECTOR))

    return VECTOR(row), generate_code


@inline
def _prefetch_lines(start: Pointer, line_count: int) -> Pointer:
    for line in range(line_count):
        prefetch(start + line * _LINE_SIZE)
    return start + line_count * _LINE_SIZE


@subroutine
def multiply_split(
    rows: RowSet, weights: Pointer, scales: Any, products: Pointer, batch: MatmulBatch, scratch: Pointer
) -> None:
    """Equivalent of `matmul.multiply` for contiguous rows and wide panels of split weights. `scratch` is int16."""
    depth, (scale_start, scale_stride) = rows.depth, scales
    sums, strip_count = scratch + STRIP_ROWS * depth, max(1, -(-rows.row_count // STRIP_ROWS))
    # These line counts per step prefetch the next weights and the next strip before they are needed.
    weight_lines = -(-_STEP_SIZE // _LINE_SIZE // strip_count)
    input_lines = _STEP_SIZE // _LINE_SIZE // (WIDE_PANEL // LANES)
    configure_tiles()
    for matrix in range(batch.matrix_count):
        inputs, next_weights = rows.start + matrix * batch.input_stride, weights + depth * WIDE_PANEL
        for start in range(0, rows.row_count, STRIP_ROWS):
            end = min(start + STRIP_ROWS, rows.row_count)
            for row in range(start, end):
                source, target = inputs + rows.offsets[row], scratch + (row - start) * _LINE_SIZE
                for offset in range(0, depth, STEP_DEPTH):
                    _split_inputs(source + offset, target + offset * STRIP_ROWS)
            next_inputs = inputs + (rows.offsets[end] if end < rows.row_count else rows.offsets[0] + batch.input_stride)
            for column in range(0, WIDE_PANEL, LANES):
                for offset in range(0, STRIP_ROWS * depth, _STEP_SIZE):
                    add_products(scratch + offset, weights + (column * depth + offset))
                    next_weights = _prefetch_lines(next_weights, weight_lines)
                    next_inputs = _prefetch_lines(next_inputs, input_lines)
                store_sums(sums)
                for row in range(start, end):
                    row_sums = load_combined_sums(sums + (row - start) * _LINE_SIZE)
                    store(products + (row * WIDE_PANEL + column), row_sums * scale_start[row * scale_stride + matrix])
        weights += depth * WIDE_PANEL
        products += batch.product_stride
    release_tiles()
