"""Subroutines that are compiled only when a kernel first needs them, which shortens the first run."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import numba
from numba.core import cgutils, types

from feedframe.ops.compiler.jit import kernel
from feedframe.ops.compiler.simd import instruction

FLOAT_POINTER = types.CPointer(types.float32)


class DeferredSubroutine(NamedTuple):
    compile: Callable[[], int]
    """Returns the address of the machine code."""
    call: Callable[[int, tuple[Any, ...]], None]
    """An intrinsic that takes that address and the arguments."""


def get_tuple_type(tuple_class: type) -> Any:
    """Return the Numba type of a NamedTuple of numbers and such tuples. A field of another type is an address."""

    def create_example(field_type: Any) -> Any:
        if hasattr(field_type, "_fields"):
            return field_type(*map(create_example, get_type_hints(field_type).values()))
        return field_type() if field_type in (bool, float) else 0

    return numba.typeof(create_example(tuple_class))


def get_array_type(dtype: Any, axis_count: int) -> Any:
    return types.Array(numba.from_dtype(dtype), axis_count, "C", readonly=True)


def defer_subroutine(function: Callable[..., None], *argument_types: Any) -> DeferredSubroutine:
    dispatcher: Any = kernel(function, no_cpython_wrapper=True)

    def compile_subroutine() -> int:
        compiled = dispatcher.get_compile_result(types.none(*argument_types))
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))

    def call_subroutine(typing_context: Any, address: Any, arguments: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            function_type = context.call_conv.get_function_type(types.none, argument_types)
            callee = builder.inttoptr(values[0], function_type.as_pointer())
            words = cgutils.unpack_tuple(builder, values[1])
            status, _ = context.call_conv.call_function(builder, callee, types.none, argument_types, words)
            with builder.if_then(status.is_error, likely=False):  # A failed bounds check.
                context.call_conv.return_status_propagate(builder, status)

        return types.none(types.int64, types.Tuple(argument_types)), generate_code

    return DeferredSubroutine(compile_subroutine, instruction(call_subroutine))
