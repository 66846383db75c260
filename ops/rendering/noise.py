"""Counter-based Gaussian noise. A value depends only on the seeds, channel, y and x, and so not on the vector width.

The 32-bit hash of those counters provides both uniform values of a Box-Muller transform.
`ops/gpu_rendering/triton_colors.py` computes the same values.
"""

import math
from typing import Any

from llvmlite import ir

from feedframe.ops.compiler import simd
from feedframe.ops.compiler.jit import inline
from feedframe.ops.compiler.simd import INT, LANES, VECTOR, Vector, VectorType, broadcast, instruction

SEED_BIT_COUNT = 24
"""The size of each of the two seeds, which a float32 represents exactly."""
HASH_CONSTANTS = (16, 0x85EBCA6B, 13, 0xC2B2AE35, 16)
"""MurmurHash3's finalizer, which alternates between `bits ^= bits >> constant` and `bits *= constant`."""
X_STRIDE = 0x9E3779B9
"""The distance between the counters of horizontally adjacent pixels: 2 ** 32 divided by the golden ratio."""
ANGLE_BIT_COUNT = 12
"""The low bits of a hash select the angle. The others select the radius, up to 5.4 standard deviations."""

_INTEGER_VECTOR = VectorType(is_integer=True)


def _splat_integer(builder: Any, value: Any) -> Any:
    """Broadcast the low 32 bits of a Python or LLVM integer."""
    return broadcast(builder, INT(value) if isinstance(value, int) else builder.trunc(value, INT))


@instruction
def _hash_counter(typing_context: Any, state: Any, counter: Any) -> Any:
    """Hash the sum of `state`, a vector of either type that holds integers, and the int64 `counter`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = values[0] if state.is_integer else builder.fptosi(values[0], ir.VectorType(INT, LANES))
        bits = builder.add(bits, _splat_integer(builder, values[1]))
        for index, constant in enumerate(HASH_CONSTANTS):
            operand = _splat_integer(builder, constant)
            bits = builder.mul(bits, operand) if index % 2 else builder.xor(bits, builder.lshr(bits, operand))
        return bits

    return _INTEGER_VECTOR(state, counter), generate_code


@instruction
def _extract_bits(typing_context: Any, bits: Any, shift: Any, mask: Any) -> Any:
    """Return `bits >> shift & mask` as floats."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifted = builder.lshr(values[0], _splat_integer(builder, values[1]))
        masked = builder.and_(shifted, _splat_integer(builder, values[2]))
        return builder.sitofp(masked, ir.VectorType(simd.FLOAT, LANES))

    return VECTOR(bits, shift, mask), generate_code


@inline
def create_row_states(ys: Vector, channel: int, first_seed: int, second_seed: int) -> Vector:
    """Return the hash state of each of the image rows `ys`."""
    return _hash_counter(_hash_counter(ys, first_seed), second_seed + (channel << SEED_BIT_COUNT))


@inline
def generate_normal(row_states: Vector, x: int) -> Vector:
    """Return the standard normal value at column `x` of each row."""
    bits = _hash_counter(row_states, x * X_STRIDE)
    angle_count, radius_count = 1 << ANGLE_BIT_COUNT, 1 << (32 - ANGLE_BIT_COUNT)
    uniform = (_extract_bits(bits, ANGLE_BIT_COUNT, radius_count - 1) + 0.5) * (1 / radius_count)
    # The sine has the same distribution on [-pi / 2, pi / 2] as on the full circle, and a short Taylor series there.
    angle = (_extract_bits(bits, 0, angle_count - 1) + (1 - angle_count) / 2) * (math.pi / angle_count)
    square = angle * angle
    series = 1 / 120 + square * (-1 / 5040 + square * (1 / 362880 + square * (-1 / 39916800)))
    return simd.square_root(-2 * simd.logarithm(uniform)) * angle * (1 + square * (-1 / 6 + square * series))
