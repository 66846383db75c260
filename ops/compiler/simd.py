"""A float32 vector type for Numba kernels, so that SIMD code reads as plain Python.

Vectors support `+ - * /` with each other and with scalars. Everything lowers to portable LLVM
instructions; only the width and the register count depend on the target.
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from feedframe.ops.compiler.jit import inline


def _get_target_features() -> set[str]:
    configured = config.CPU_FEATURES
    return set((codegen.get_host_cpu_features() if configured is None else configured).split(","))


_FEATURES = _get_target_features()
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 32 if LANES == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16
HAS_INT16_MULTIPLY_ADD = ("+avx512bw" if LANES == 16 else "+avx2") in _FEATURES
"""Whether the CPU has a pairwise int16 multiply-add, which has up to twice the throughput of float32."""
HAS_AMX = HAS_INT16_MULTIPLY_ADD and LANES == 16 and {"+amx-tile", "+amx-int8"} <= _FEATURES

Vector = Any
"""The annotation for a vector. Numba infers the actual type."""
Pointer = Any
"""The annotation for a typed pointer: `p[i]` reads an element and `p + i` advances by `i` elements."""

FLOAT = ir.FloatType()
INT = ir.IntType(32)


class VectorType(types.Type):
    """`LANES` float32 values, or int32 values for the accumulators of an integer product."""

    def __init__(self, is_integer: bool = False) -> None:
        self.is_integer = is_integer
        super().__init__("IntegerVector" if is_integer else "Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(INT if vector.is_integer else FLOAT, LANES))


VECTOR = VectorType()


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """Create an intrinsic for kernels from a function of the arguments' Numba types."""
    return intrinsic(prefer_literal=True)(define)  # type: ignore[no-any-return]


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(lanes)), lanes))


def broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(undefined, scalar, INT(0)), undefined, [0] * LANES)


def _map_lanes(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that broadcasts scalar arguments and calls `emit(builder, *vectors)`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value if dtype == VECTOR else broadcast(builder, context.cast(builder, value, dtype, types.float32))
            for value, dtype in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return generate_code


def _define_operator(function: Callable[..., Any], in_place: Callable[..., Any], opcode: str) -> None:
    class OperatorTemplate(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            return VECTOR(*arguments) if VECTOR in arguments else None

    # "contract" lets a multiplication and an addition fuse, and allows no other reordering.
    generate_code = _map_lanes(lambda builder, a, b: getattr(builder, opcode)(a, b, flags=["contract"]))
    for operation in (function, in_place):
        infer_global(operation)(OperatorTemplate)
        for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(operation, *operands)(generate_code)


_define_operator(operator.add, operator.iadd, "fadd")
_define_operator(operator.sub, operator.isub, "fsub")
_define_operator(operator.mul, operator.imul, "fmul")
_define_operator(operator.truediv, operator.itruediv, "fdiv")


@instruction
def splat(typing_context: Any, value: Any) -> Any:
    return VECTOR(value), _map_lanes(lambda builder, vector: vector)


@instruction
def select_less(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Compute `if_true if a < b else if_false` in each lane."""
    generate_code = _map_lanes(lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y))
    return VECTOR(a, b, if_true, if_false), generate_code


@instruction
def maximum(typing_context: Any, a: Any, b: Any) -> Any:
    return VECTOR(a, b), _map_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@instruction
def minimum(typing_context: Any, a: Any, b: Any) -> Any:
    return VECTOR(a, b), _map_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _define_unary(name: str) -> Callable[..., Any]:
    """Create an elementwise intrinsic from the LLVM intrinsic `name`."""
    generate_code = _map_lanes(lambda builder, a: call_llvm(builder, f"llvm.{name}.v{LANES}f32", a.type, a))
    return instruction(lambda typing_context, a: (VECTOR(a), generate_code))


absolute = _define_unary("fabs")
floor = _define_unary("floor")
round_to_integer = _define_unary("rint")
square_root = _define_unary("sqrt")
prevent_folding = _define_unary("arithmetic.fence")
"""The identity. LLVM would turn a store of a selection into a masked store, which takes 20 cycles on AMD Zen."""


@inline
def compute_maximum(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    return maximum(maximum(a, b), maximum(c, d))


@instruction
def sum_lanes(typing_context: Any, a: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        while (half := sums.type.count // 2) >= 1:
            sums = builder.fadd(*(shuffle(builder, sums, sums, list(range(i, i + half))) for i in (0, half)))
        return builder.extract_element(sums, INT(0))

    return types.float32(a), generate_code


@instruction
def _compute_power_of_two(typing_context: Any, exponents: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        biased = builder.add(builder.fptosi(vector, ir.VectorType(INT, LANES)), broadcast(builder, INT(127)))
        return builder.bitcast(builder.shl(biased, broadcast(builder, INT(23))), vector.type)

    return VECTOR(exponents), _map_lanes(emit)


@inline
def exponential(x: Vector) -> Vector:
    """Compute e ** x to within a few float32 rounding errors. `x` is clamped to [-80, 80]."""
    x = maximum(-80, minimum(80, x))
    exponent = round_to_integer(x * (1 / math.log(2)))
    remainder = x - exponent * 0.693359375 + exponent * (0.693359375 - math.log(2))  # The first product is exact.
    series = 1 / 6 + remainder * (1 / 24 + remainder * (1 / 120 + remainder * (1 / 720)))
    return (1 + remainder * (1 + remainder * (0.5 + remainder * series))) * _compute_power_of_two(exponent)


@instruction
def _get_exponent(typing_context: Any, x: Any) -> Any:
    """Return floor(log2(x)) for positive, normal `x`."""

    def emit(builder: Any, vector: Any) -> Any:
        biased = builder.lshr(builder.bitcast(vector, ir.VectorType(INT, LANES)), broadcast(builder, INT(23)))
        return builder.sitofp(builder.sub(biased, broadcast(builder, INT(127))), vector.type)

    return VECTOR(x), _map_lanes(emit)


@inline
def logarithm(x: Vector) -> Vector:
    """Compute the natural logarithm to within a few float32 rounding errors, for `x` in [1e-37, 1e37]."""
    exponent = _get_exponent(x * math.sqrt(2))
    mantissa = x * _compute_power_of_two(0 - exponent)
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) is 2 * atanh(ratio), and abs(ratio) is at most 0.172.
    square = ratio * ratio
    return exponent * math.log(2) + ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))


@instruction
def get_lane_indices(typing_context: Any) -> Any:
    return VECTOR(), lambda *_: ir.Constant(ir.VectorType(FLOAT, LANES), [float(i) for i in range(LANES)])
