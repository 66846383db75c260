"""The matrix product that the convolutions use, in float32 or int16.

Weights are packed at load time into panels of shape (depth, panel width), so the inner loop reads them sequentially. In
int16, weights that are adjacent in depth are paired. A tile of the product stays in registers: each step multiplies one
panel row by one broadcast input from each of the tile's rows. Product rows are independent, so an image's result does
not depend on its batch.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.pointers import cast_to_vector_pointer, get_elements_per_word, prefetch
from feedframe.ops.compiler.simd import (
    FLOAT,
    HAS_INT16_MULTIPLY_ADD,
    INT,
    LANES,
    REGISTERS,
    VECTOR,
    Pointer,
    VectorType,
    broadcast,
    call_llvm,
    instruction,
    shuffle,
)
from feedframe.ops.runtime.memory import round_up

WIDE_PANEL = LANES * REGISTERS // 8
DOUBLE_PANEL = 2 * LANES
TILE_ROWS = 6
NARROW_TILE_ROWS = 8
"""A panel of one vector needs eight independent accumulators to hide the multiply-add latency."""
ROW_OVERRUN = NARROW_TILE_ROWS - 1
"""The last tile is computed in full, so callers allocate this many extra rows."""
ONE: Any = np.int64(1)
"""A non-literal 1. For a literal, Numba would compile another specialization of the product."""
_WIDE_VECTORS = WIDE_PANEL // LANES
_WORDS_PER_LINE = 16


class RowSet(NamedTuple):
    """The input rows of a product. Row r concatenates `depth` elements from each `start + offsets[r] + taps[t]`."""

    start: Pointer
    offsets: Pointer
    row_count: int
    taps: Pointer
    tap_count: int
    depth: int


class MatmulBatch(NamedTuple):
    """A batch of products of one shape, whose weight panels are consecutive in memory."""

    matrix_count: int
    input_stride: int
    product_stride: int


SINGLE_MATMUL = MatmulBatch(1, 0, 0)


def select_panel_width(filter_count: int, max_width: int | None = None) -> int:
    """Return the largest panel width that adds at most 15% of padding."""
    widths = (width for width in (WIDE_PANEL, DOUBLE_PANEL, LANES) if width <= max(max_width or WIDE_PANEL, LANES))
    return next(width for width in widths if round_up(filter_count, width) <= 1.15 * round_up(filter_count, LANES))


@instruction
def create_zero_tile(typing_context: Any, row_count: Any, vector_count: Any, weights: Any) -> Any:
    """Create `row_count` tuples of `vector_count` zero accumulators: int32 for int16 `weights`, else float32."""
    if not isinstance(row_count, types.IntegerLiteral):
        return None
    row = types.UniTuple(VectorType(is_integer=weights.dtype == types.int16), vector_count.literal_value)
    tile = types.UniTuple(row, row_count.literal_value)
    return tile(row_count, vector_count, weights), lambda context, *_: context.get_constant_null(tile)


def _offset_pointer(builder: Any, start: Any, index: int) -> Any:
    return builder.gep(start, [ir.IntType(64)(index)])


@instruction
def _compute_row_starts(typing_context: Any, tile: Any, inputs: Any, offsets: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offsets = [builder.load(_offset_pointer(builder, values[2], row)) for row in range(tile.count)]
        return cgutils.pack_array(builder, [builder.gep(values[1], [offset]) for offset in offsets])

    return types.UniTuple(inputs, tile.count)(tile, inputs, offsets), generate_code


@instruction
def compute_spaced_starts(typing_context: Any, tile: Any, start: Any, stride: Any) -> Any:
    """Return `start + row * stride` for every row of `tile`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offsets = [builder.mul(values[2], values[2].type(row)) for row in range(tile.count)]
        return cgutils.pack_array(builder, [builder.gep(values[1], [offset]) for offset in offsets])

    return types.UniTuple(start, tile.count)(tile, start, types.intp), generate_code


def _multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    if sums.type.element == FLOAT:
        return builder.fadd(sums, builder.fmul(a, b, flags=["contract"]), flags=["contract"])
    a, b = (builder.bitcast(operand, ir.VectorType(ir.IntType(16), 2 * LANES)) for operand in (a, b))
    if HAS_INT16_MULTIPLY_ADD:  # With VNNI, LLVM fuses this and the addition.
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, call_llvm(builder, name, sums.type, a, b))
    products = builder.mul(*(builder.sext(operand, ir.VectorType(INT, 2 * LANES)) for operand in (a, b)))
    even, odd = (shuffle(builder, products, products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


@instruction
def add_outer_product(typing_context: Any, tile: Any, starts: Any, index: Any, weights: Any) -> Any:
    """`tile[row] += starts[row][index] * weights[:width]` for every row."""
    word_type = INT if tile.dtype.dtype.is_integer else FLOAT

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cast_to_vector_pointer(builder, values[3], word_type)
        panel_row = [builder.load(_offset_pointer(builder, vectors, i), align=4) for i in range(tile.dtype.count)]
        rows = []
        for sums, start in zip(*(cgutils.unpack_tuple(builder, value) for value in values[:2]), strict=True):
            pointer = builder.bitcast(builder.gep(start, [values[2]]), word_type.as_pointer())
            factor = broadcast(builder, builder.load(pointer, align=2))
            pairs = zip(cgutils.unpack_tuple(builder, sums), panel_row, strict=True)
            rows.append(cgutils.pack_array(builder, [_multiply_add(builder, s, factor, w) for s, w in pairs]))
        return cgutils.pack_array(builder, rows)

    return tile(tile, starts, types.intp, weights), generate_code


@instruction
def add_elementwise_product(typing_context: Any, tile: Any, starts: Any, index: Any, weight: Any) -> Any:
    """`tile[row][0] += load(starts[row] + index) * weight` for every row."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = []
        for vectors, start in zip(*(cgutils.unpack_tuple(builder, value) for value in values[:2]), strict=True):
            inputs = builder.load(cast_to_vector_pointer(builder, builder.gep(start, [values[2]])), align=4)
            sums = _multiply_add(builder, builder.extract_value(vectors, 0), inputs, values[3])
            rows.append(cgutils.pack_array(builder, [sums]))
        return cgutils.pack_array(builder, rows)

    return tile(tile, starts, types.intp, weight), generate_code


@instruction
def convert_to_floats(typing_context: Any, sums: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _convert_to_floats(builder, values[0])

    return VECTOR(sums), generate_code


def _convert_to_floats(builder: Any, sums: Any) -> Any:
    return sums if sums.type.element == FLOAT else builder.sitofp(sums, ir.VectorType(FLOAT, LANES))


@instruction
def _store_tile(typing_context: Any, products: Any, tile: Any, scales: Any, first: Any) -> Any:
    """Store the tile as floats, each row times its scale unless `scales` is None."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = cast_to_vector_pointer(builder, values[0])
        for row, vectors in enumerate(cgutils.unpack_tuple(builder, values[1])):
            if scales != types.none:
                start, stride = cgutils.unpack_tuple(builder, values[2])
                index = builder.mul(builder.add(values[3], stride.type(row)), stride)
                scale = broadcast(builder, builder.load(builder.gep(start, [index])))
            for column, sums in enumerate(cgutils.unpack_tuple(builder, vectors)):
                floats = _convert_to_floats(builder, sums)
                scaled = floats if scales == types.none else builder.fmul(floats, scale)
                builder.store(scaled, _offset_pointer(builder, pointer, row * tile.dtype.count + column), align=4)

    return types.none(products, tile, scales, types.intp), generate_code


@inline
def multiply_tile(tile: Any, rows: RowSet, first: int, weights: Pointer, lookahead: Pointer, stride: int) -> Any:
    """Add the product of the rows starting at `first` to `tile`. Each step advances `lookahead` by `stride`."""
    step = get_elements_per_word(weights)
    starts = _compute_row_starts(tile, rows.start, rows.offsets + first)
    for tap in range(rows.tap_count):
        index = rows.taps[tap]
        end = index + rows.depth
        while index != end:
            tile = add_outer_product(tile, starts, index, weights)
            index += step
            weights += len(tile[0]) * LANES * step
            if len(tile[0]) == _WIDE_VECTORS:
                prefetch(lookahead)
                prefetch(lookahead + (stride >> 1))
                lookahead += stride
    return tile


@inline
def _multiply_by_tiles(
    zeros: Any, rows: RowSet, weights: Pointer, scales: Any, products: Pointer, batch: MatmulBatch
) -> None:
    width, step = len(zeros[0]) * LANES, get_elements_per_word(weights)
    length = rows.tap_count * rows.depth
    stride = min(2 * _WORDS_PER_LINE, width // max(1, -(-rows.row_count // len(zeros))) + 1) * step
    for matrix in range(batch.matrix_count):
        start = rows.start + matrix * batch.input_stride
        matrix_rows = RowSet(start, rows.offsets, rows.row_count, rows.taps, rows.tap_count, rows.depth)
        # The next panel follows this one in memory. Prefetching it incrementally hides the memory latency.
        lookahead, first = weights + length * width, 0
        while first < rows.row_count:
            tile = multiply_tile(zeros, matrix_rows, first, weights, lookahead, stride)
            _store_tile(products + first * width, tile, _offset_scales(scales, matrix), first)
            lookahead += length // step * stride
            first += len(zeros)
        weights += length * width
        products += batch.product_stride


@instruction
def _offset_scales(typing_context: Any, scales: Any, matrix: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if scales == types.none:
            return values[0]
        return builder.insert_value(values[0], builder.gep(builder.extract_value(values[0], 0), [values[1]]), 0)

    return scales(scales, types.intp), generate_code


@subroutine
def multiply(rows: RowSet, weights: Pointer, width: int, scales: Any, products: Pointer, batch: MatmulBatch) -> None:
    """Fill `products` (rows, width) with `rows` times a panel of `weights`, for each matrix of `batch`.

    `scales` is None, or (start, stride): row r of product n is multiplied by `start[r * stride + n]`.
    """
    operands = (rows, weights, scales, products, batch)
    if width == WIDE_PANEL:
        _multiply_by_tiles(create_zero_tile(TILE_ROWS, _WIDE_VECTORS, weights), *operands)
    elif width == DOUBLE_PANEL:
        _multiply_by_tiles(create_zero_tile(TILE_ROWS, 2, weights), *operands)
    else:
        _multiply_by_tiles(create_zero_tile(NARROW_TILE_ROWS, 1, weights), *operands)
