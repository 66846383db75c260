"""Calls from kernels to separately compiled functions, without a return to Python and its GIL."""

import ctypes
from collections.abc import Iterable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from feedframe.ops.compiler.simd import INT, call_llvm, instruction

_WORD = ir.IntType(64)


def register_functions(library_path: str, names: Iterable[str]) -> bool:
    """Make the functions `names` of a library or its dependencies callable. Return False if one is not exported."""
    library = ctypes.CDLL(library_path)
    functions = {name: getattr(library, name, None) for name in names}
    for name, function in functions.items():
        if function is None:
            return False
        binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return True


@instruction
def call_function(typing_context: Any, name: Any, arguments: Any) -> Any:
    """Call a function of the C library or of `register_functions`, with a tuple of integers and addresses.

    The result has 64 bits. Convert it with `np.int32` if the function returns an `int`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        typed_values = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, dtype, types.int64) for value, dtype in typed_values]
        return call_llvm(builder, name.literal_value, _WORD, *words)

    return types.int64(name, arguments), generate_code


@instruction
def call_task(typing_context: Any, entry_point: Any, first_address: Any, second_address: Any) -> Any:
    """Call the `task_kernel` at `entry_point`. Each argument is an address or a pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [_WORD, _WORD]).as_pointer())
        builder.call(target, [value if value.type == _WORD else builder.ptrtoint(value, _WORD) for value in values[1:]])

    return types.none(types.int64, first_address, second_address), generate_code


@instruction
def set_jump(typing_context: Any, address: Any) -> Any:
    """C's `_setjmp`: return 0, and return again when `_longjmp` is called with the buffer at `address`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT, [_WORD]), "_setjmp")
        function.attributes.add("returns_twice")
        return builder.call(function, values)

    return types.int32(types.int64), generate_code
