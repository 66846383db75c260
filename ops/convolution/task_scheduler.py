"""Runs a table of kernel calls on one or more threads, without returning to Python.

Waking a thread or acquiring the GIL takes longer than a small layer, so threads take tasks from an atomic counter and
spin until the previous stage has finished. They wait only for tasks that another thread is running, so a thread that
starts late or never does not block the others.
"""

import os
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from feedframe.ops.compiler.deferred import get_tuple_type
from feedframe.ops.compiler.foreign import call_task
from feedframe.ops.compiler.jit import get_entry_point, kernel
from feedframe.ops.compiler.pointers import get_pointer
from feedframe.ops.compiler.simd import INT, call_llvm, instruction
from feedframe.ops.runtime.memory import get_address, get_scratch_buffer
from feedframe.ops.runtime.thread_pool import ThreadPool

_WORD = ir.IntType(64)
_MAX_SPIN_COUNT = 20_000
_STARTED = 0
_FINISHED = 16  # In a different cache line from `_STARTED`.

type Address = int | NDArray[Any]
"""A kernel argument that may be an array in Python. The kernel receives the array's address."""


def create_arguments_reader(arguments_type: type) -> Callable[[int], Any]:
    """Create an intrinsic that loads an `arguments_type` from an address.

    The type is a NamedTuple whose fields are int, float, `Address` or such NamedTuples.
    """
    layout = get_tuple_type(arguments_type)

    def read_arguments(typing_context: Any, address: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(builder.inttoptr(values[0], context.get_value_type(layout).as_pointer()))

        return layout(types.int64), generate_code

    return instruction(read_arguments)


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [leaf for field in value for leaf in _flatten(field)]
    return [get_address(value) if isinstance(value, np.ndarray) else value]


class Task:
    """A call of `function(arguments address, scratch address)`, with `scratch_size` floats of scratch memory.

    It keeps the arrays in `args` and the objects in `owners` alive.
    """

    def __init__(
        self, function: Callable[[int, int], None], args: tuple[Any, ...], *owners: object, scratch_size: int = 0
    ) -> None:
        self.function, self.scratch_size, self._owners = function, scratch_size, (args, owners)
        fields = _flatten(args)
        struct_format = "".join(["d" if isinstance(field, float) else "q" for field in fields])
        self.arguments = np.frombuffer(bytearray(struct.pack(struct_format, *fields)), np.int64)


class Schedule:
    """Stages that run in order. The tasks of one stage may run at the same time."""

    def __init__(self, stages: Sequence[Sequence[Task]]) -> None:
        self._stages = stages
        # Copy all arguments into one array, so that relocation is fast and does not affect other schedules.
        blocks = [task.arguments for stage in stages for task in stage]
        self._words = np.concatenate([np.empty(0, np.int64), *blocks])
        addresses = accumulate((block.nbytes for block in blocks), initial=get_address(self._words))
        rows: list[tuple[int, int, int]] = []
        for stage in stages:
            prerequisite_count = len(rows)
            rows += [(get_entry_point(task.function), next(addresses), prerequisite_count) for task in stage]
        self._table = np.array(rows, np.int64).reshape(-1, 3)
        self._scratch_size = max((task.scratch_size for stage in stages for task in stage), default=0)

    def create_relocator(self, memory: NDArray[Any]) -> Callable[[NDArray[Any]], None]:
        """Return a function that redirects the tasks from `memory` to another array with the same strides."""
        offsets = self._words - get_address(memory)
        indices = np.flatnonzero((offsets >= 0) & (offsets < memory.nbytes))
        offsets = offsets[indices]

        def relocate(replacement: NDArray[Any]) -> None:
            self._words[indices] = offsets + get_address(replacement)

        return relocate

    def run(self, thread_pool: ThreadPool | None = None) -> None:
        counters = np.zeros(2 * _FINISHED, np.int64)

        def run_tasks(_: object) -> None:
            _run_tasks(self._table, counters, get_scratch_buffer(self._scratch_size))

        if thread_pool is None:
            run_tasks(None)
        else:
            thread_pool.map(run_tasks, range(thread_pool.thread_count))


@instruction
def _increment(typing_context: Any, counter: Any) -> Any:
    """Increment `counter` atomically and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], _WORD(1), "acq_rel")

    return types.int64(counter), generate_code


@instruction
def _load_atomic(typing_context: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, builder, __, values: builder.load_atomic(values[0], "acquire", 8)


@instruction
def _yield_thread(typing_context: Any) -> Any:
    name = "SwitchToThread" if os.name == "nt" else "sched_yield"
    return types.int32(), lambda _, builder, *__: call_llvm(builder, name, INT)


@kernel
def _run_tasks(table: NDArray[np.int64], counters: NDArray[np.int64], scratch: NDArray[np.float32]) -> None:
    started, finished = get_pointer(counters) + _STARTED, get_pointer(counters) + _FINISHED
    task = _increment(started)
    while task < len(table):
        spin_count = 0
        while _load_atomic(finished) < table[task, 2]:
            spin_count += 1
            if spin_count > _MAX_SPIN_COUNT:  # The awaited thread may be waiting for this core.
                _yield_thread()
        call_task(table[task, 0], table[task, 1], get_pointer(scratch))
        _increment(finished)
        task = _increment(started)
