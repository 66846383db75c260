"""Pointer arithmetic for Numba kernels, and loads and stores of vectors.

Nothing here checks bounds: the Python function that calls a kernel validates the shapes.
"""

import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from feedframe.ops.compiler.simd import FLOAT, INT, LANES, VECTOR, broadcast, call_llvm, instruction, shuffle


class _PointerAddition(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, keywords: Any) -> Any:
        start, count = arguments
        is_supported = isinstance(start, types.CPointer) and isinstance(count, types.Integer)
        return start(start, types.intp) if is_supported else None


for _operator in (operator.add, operator.iadd):
    infer_global(_operator)(_PointerAddition)
    lower_builtin(_operator, types.CPointer, types.Integer)(
        lambda context, builder, signature, values: builder.gep(values[0], [values[1]])
    )


@instruction
def get_pointer(typing_context: Any, array: Any) -> Any:
    """Return a pointer to the first element of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate_code


@instruction
def create_pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    pointer_type = types.CPointer(dtype.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    return pointer_type(types.intp, dtype), generate_code


@instruction
def reinterpret(typing_context: Any, pointer: Any, dtype: Any) -> Any:
    pointer_type = types.CPointer(dtype.instance_type)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(pointer_type))

    return pointer_type(pointer, dtype), generate_code


@instruction
def get_elements_per_word(typing_context: Any, pointer: Any) -> Any:
    """Return the number of elements of `pointer` that fit in 32 bits."""
    return types.intp(pointer), lambda *_: ir.IntType(64)(32 // pointer.dtype.bitwidth)


@instruction
def prefetch(typing_context: Any, pointer: Any) -> Any:
    """Prefetch the cache line at `pointer` into L2. Invalid addresses are safe."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        byte = builder.bitcast(values[0], ir.IntType(8).as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), byte, INT(0), INT(2), INT(1))

    return types.none(pointer), generate_code


@instruction
def copy_elements(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` elements. `source` and `target` must not overlap."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.raw_memcpy(builder, *values, target.dtype.bitwidth // 8)

    return types.none(target, source, types.intp), generate_code


@instruction
def clear_elements(typing_context: Any, target: Any, count: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        size = builder.mul(values[1], values[1].type(target.dtype.bitwidth // 8))
        cgutils.memset(builder, values[0], size, 0)

    return types.none(target, types.intp), generate_code


def cast_to_vector_pointer(builder: Any, pointer: Any, element: Any = FLOAT) -> Any:
    return builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer())


def _make_vector(element: Any, value: float | None = None) -> Any:
    vector_type = ir.VectorType(element, LANES)
    return vector_type if value is None else ir.Constant(vector_type, [value] * LANES)


def _create_prefix_mask(builder: Any, count: Any) -> Any:
    lane_indices = ir.Constant(_make_vector(INT), list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, broadcast(builder, builder.trunc(count, INT)))


def _call_masked(builder: Any, operation: str, vector_type: Any, result_type: Any, *arguments: Any) -> Any:
    name = f"llvm.masked.{operation}.v{vector_type.count}{vector_type.element.intrinsic_name}.p0"
    return call_llvm(builder, name, result_type, *arguments)


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    element = context.get_value_type(signature.args[0].dtype)
    pointer = cast_to_vector_pointer(builder, values[0], element)
    if len(values) == 1:
        stored = builder.load(pointer, align=1)
    else:
        zeros, mask = _make_vector(element, 0), _create_prefix_mask(builder, values[1])
        stored = _call_masked(builder, "load", zeros.type, zeros.type, pointer, INT(1), mask, zeros)
    return _widen(builder, stored)


def _widen(builder: Any, stored: Any) -> Any:
    if stored.type.element == FLOAT:
        return stored
    return builder.sitofp(builder.zext(stored, _make_vector(INT)), _make_vector(FLOAT))


def _convert_to_float16(builder: Any, vector: Any) -> Any:
    """Convert with integer operations, because LLVM's conversion calls a missing library on some targets."""
    constant = partial(_make_vector, INT)
    bits = builder.bitcast(vector, _make_vector(INT))
    magnitude = builder.and_(bits, constant(0x7FFFFFFF))
    parity_bit = builder.and_(builder.lshr(magnitude, constant(13)), constant(1))
    biased = builder.add(magnitude, builder.add(parity_bit, constant(0xFFF - (112 << 23))))
    normal = builder.lshr(biased, constant(13))
    # Adding 0.5 aligns the mantissa of a small value with that of a subnormal float16.
    aligned = builder.fadd(builder.bitcast(magnitude, vector.type), _make_vector(FLOAT, 0.5))
    result = builder.sub(builder.bitcast(aligned, bits.type), constant(126 << 23))
    for threshold, bits16 in ((113 << 23, normal), (143 << 23, constant(0x7C00)), (0x7F800001, constant(0x7E00))):
        result = builder.select(builder.icmp_signed(">=", magnitude, constant(threshold)), bits16, result)
    return builder.or_(result, builder.and_(builder.lshr(bits, constant(16)), constant(0x8000)))


def _narrow(builder: Any, vector: Any, dtype: Any) -> Any:
    """Round `vector` to `dtype`, in the low bits of each 32-bit lane.

    Numba has no 16-bit floats: int16 represents float16, and uint16 represents bfloat16.
    """
    if dtype == types.uint8:
        for comparison, limit in ((">", _make_vector(FLOAT, 0.0)), ("<", _make_vector(FLOAT, 255.0))):
            vector = builder.select(builder.fcmp_ordered(comparison, vector, limit), vector, limit)
        # Adding 2^23 leaves the nearest integer in the low bits.
        bits = builder.bitcast(builder.fadd(vector, _make_vector(FLOAT, 2.0**23)), _make_vector(INT))
        return builder.and_(bits, _make_vector(INT, 255))
    if dtype == types.int16:
        return _convert_to_float16(builder, vector)
    bits, shift = builder.bitcast(vector, _make_vector(INT)), _make_vector(INT, 16)
    if dtype == types.uint16:
        parity_bit = builder.and_(builder.lshr(bits, shift), _make_vector(INT, 1))
        return builder.lshr(builder.add(bits, builder.add(parity_bit, _make_vector(INT, 0x7FFF))), shift)
    return bits


def _emit_store(context: Any, builder: Any, signature: Any, values: Any) -> None:
    pointer = cast_to_vector_pointer(builder, values[0])
    if len(values) == 2:
        builder.store(values[1], pointer, align=1)
    else:
        mask = _create_prefix_mask(builder, values[2])
        _call_masked(builder, "store", values[1].type, ir.VoidType(), values[1], pointer, INT(1), mask)


@instruction
def load(typing_context: Any, pointer: Any) -> Any:
    """Load `LANES` float32 or uint8 elements."""
    return VECTOR(pointer), _emit_load


@instruction
def load_first(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Load at most `count` elements without accessing the others. The remaining lanes are zero."""
    return VECTOR(pointer, types.intp), _emit_load


@instruction
def store(typing_context: Any, pointer: Any, vector: Any) -> Any:
    return (types.none(pointer, vector), _emit_store) if pointer.dtype == types.float32 else None


@instruction
def store_uncached(typing_context: Any, pointer: Any, vector: Any) -> Any:
    """Store to an aligned address without first reading its cache line. Call `fence_stores` after the last one."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        instruction = builder.store(values[1], cast_to_vector_pointer(builder, values[0]), align=4 * LANES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))

    return types.none(pointer, vector), generate_code


@instruction
def fence_stores(typing_context: Any) -> Any:
    return types.none(), lambda _, builder, *__: builder.fence("seq_cst") and None


@instruction
def store_first(typing_context: Any, pointer: Any, vector: Any, count: Any) -> Any:
    return (types.none(pointer, vector, types.intp), _emit_store) if pointer.dtype == types.float32 else None


@instruction
def load_words(typing_context: Any, start: Any, stride: Any, scale: Any, target: Any) -> Any:
    """Load `get_elements_per_word(target)` vectors, scale and round them to its type, and pack them lane by lane."""
    bit_width = target.dtype.bitwidth

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = _make_vector(INT, 0)
        for index in range(32 // bit_width):
            pointer = builder.gep(values[0], [builder.mul(values[1], values[1].type(index))])
            vector = builder.load(cast_to_vector_pointer(builder, pointer), align=1)
            scaled = builder.fmul(vector, broadcast(builder, values[2]))
            narrowed = _narrow(builder, scaled, target.dtype)
            words = builder.or_(words, builder.shl(narrowed, _make_vector(INT, index * bit_width)))
        return builder.bitcast(words, _make_vector(FLOAT))

    return VECTOR(start, types.intp, types.float32, target), generate_code


@instruction
def store_elements(typing_context: Any, pointer: Any, words: Any, count: Any) -> Any:
    """Store the first `count` elements that are packed in `words`."""
    element = ir.IntType(pointer.dtype.bitwidth)
    lane_count = LANES * 32 // element.width

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = builder.bitcast(values[1], ir.VectorType(element, lane_count))
        target = builder.bitcast(values[0], stored.type.as_pointer())
        is_full = builder.icmp_signed(">=", values[2], values[2].type(lane_count))
        with builder.if_else(is_full) as (full_store, masked_store):
            with full_store:
                builder.store(stored, target, align=1)
            with masked_store:
                one = values[2].type(1)
                mask = builder.trunc(builder.sub(builder.shl(one, values[2]), one), ir.IntType(lane_count))
                mask = builder.bitcast(mask, ir.VectorType(ir.IntType(1), lane_count))
                _call_masked(builder, "store", stored.type, ir.VoidType(), stored, target, INT(1), mask)

    return types.none(pointer, words, types.intp), generate_code


@instruction
def store_int16(typing_context: Any, pointer: Any, vector: Any) -> Any:
    """Round `vector` to int16 and store it. The values must be in range."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits, and fuses with a multiplication.
        shifted = builder.fadd(values[1], _make_vector(FLOAT, 1.5 * 2**23), flags=["contract"])
        shorts = builder.trunc(builder.bitcast(shifted, _make_vector(INT)), _make_vector(ir.IntType(16)))
        builder.store(shorts, cast_to_vector_pointer(builder, values[0], ir.IntType(16)), align=2)

    return types.none(pointer, vector), generate_code


@instruction
def transpose(typing_context: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Transpose a block of `LANES` x `LANES` floats from `source` to `target`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def get_row_pointer(start: Any, stride: Any, index: int) -> Any:
            return cast_to_vector_pointer(builder, builder.gep(start, [builder.mul(stride, stride.type(index))]))

        rows = [builder.load(get_row_pointer(values[0], values[1], index), align=1) for index in range(LANES)]
        side = 1
        while side < LANES:  # Swap the off-diagonal blocks of side `side`.
            upper = [LANES + lane - side if lane & side else lane for lane in range(LANES)]
            lower = [LANES + lane if lane & side else lane + side for lane in range(LANES)]
            rows = [
                shuffle(builder, rows[index & ~side], rows[index | side], lower if index & side else upper)
                for index in range(LANES)
            ]
            side *= 2
        for index, vector in enumerate(rows):
            builder.store(vector, get_row_pointer(values[2], values[3], index), align=1)

    return types.none(source, types.intp, target, types.intp), generate_code


def _gather(builder: Any, start: Any, offsets: Any, element: Any) -> Any:
    """Load one `element` at each byte offset in `offsets`. Scalar loads are faster than gather instructions."""
    byte_pointer, result = builder.bitcast(start, ir.IntType(8).as_pointer()), _make_vector(element, 0)
    for lane in map(INT, range(LANES)):
        pointer = builder.gep(byte_pointer, [builder.extract_element(offsets, lane)])
        value = builder.load(builder.bitcast(pointer, element.as_pointer()), align=1)
        result = builder.insert_element(result, value, lane)
    return result


def _compute_byte_offsets(builder: Any, ys: Any, xs: Any, row_bytes: Any, pixel_bytes: Any) -> Any:
    terms = [
        builder.mul(builder.fptosi(indices, _make_vector(INT)), broadcast(builder, builder.trunc(stride, INT)))
        for indices, stride in ((ys, row_bytes), (xs, pixel_bytes))
    ]
    return builder.add(*terms)


@instruction
def gather(typing_context: Any, start: Any, ys: Any, xs: Any, row_bytes: Any, pixel_bytes: Any) -> Any:
    """Load a float32 or uint8 element from each of `LANES` positions in an image smaller than 2 GiB."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_value_type(start.dtype)
        return _widen(builder, _gather(builder, values[0], _compute_byte_offsets(builder, *values[1:]), element))

    return VECTOR(start, ys, xs, types.intp, types.intp), generate_code


@instruction
def gather_rgb_pairs(typing_context: Any, start: Any, ys: Any, xs: Any, row_bytes: Any, size: Any) -> Any:
    """Gather the three channels of `LANES` pixels, followed by those of each pixel's right neighbor.

    `size` is the image's size in bytes, at least 8. Bytes beyond it are not read and count as zero.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int64 = ir.IntType(64)
        offsets = _compute_byte_offsets(builder, values[1], values[2], values[3], values[3].type(3))
        max_offset = broadcast(builder, builder.sub(builder.trunc(values[4], INT), INT(8)))
        clamped = builder.select(builder.icmp_signed("<", offsets, max_offset), offsets, max_offset)
        shifts = builder.zext(builder.shl(builder.sub(offsets, clamped), _make_vector(INT, 3)), _make_vector(int64))
        words = builder.lshr(_gather(builder, values[0], clamped, int64), shifts)
        pixels = [builder.trunc(builder.lshr(words, _make_vector(int64, bit)), _make_vector(INT)) for bit in (0, 24)]
        channels = [
            builder.and_(builder.lshr(pixel, _make_vector(INT, shift)), _make_vector(INT, 255))
            for pixel in pixels
            for shift in (0, 8, 16)
        ]
        return cgutils.pack_array(builder, [builder.sitofp(channel, _make_vector(FLOAT)) for channel in channels])

    return types.UniTuple(VECTOR, 6)(start, ys, xs, types.intp, types.intp), generate_code
