"""The nodes that call a user's function, for `map` and `filter`."""

import inspect
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext, RowError
from feedframe.dataframe.execution.isolation import isolate_values
from feedframe.dataframe.plan.chunk_sizing import ChunkSizer
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import LIGHTWEIGHT_CHUNK_ROWS, Node, NodeKind, SchedulingHints
from feedframe.dataframe.values.column_values import Values, as_numpy, as_numpy_rows, concatenate, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import is_numeric_dtype


def create_call_nodes(
    plan: Plan,
    operation: str,
    fn: Callable[..., Any],
    columns: Sequence[str],
    output_count: int,
    *,
    batched: bool = False,
    rng_key: int | None = None,
) -> list[Node]:
    """Return one node per output of `fn`. If `rng_key` is set, `fn` also receives a random generator."""
    if not callable(fn) or not columns:
        name = operation.partition("(")[0]
        raise InputError(f"{name} takes a function and then the columns to call it with: {name}(fn, 'label')")
    inputs = tuple(plan.get_column(name).node for name in columns)
    if rng_key is not None:
        fn = _SeededFunction(fn, _has_parameter(fn, "rng"))
    caller = _Caller(operation, fn, inputs, output_count, batched and not plan.is_batched, plan.is_batched, rng_key)
    hints = SchedulingHints(max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS)
    call_hints = replace(hints, calls_user_code=True, get_chunk_rows=caller.sizer.get_chunk_rows)
    call = Node(NodeKind.MAP, operation, caller.compute, inputs, is_random=rng_key is not None, hints=call_hints)
    return [
        Node(NodeKind.MAP, operation, lambda chunk, results, index=index: results[index], (call,), hints=hints)
        for index in range(output_count)
    ]


def _has_parameter(fn: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


class _SeededFunction:
    """Wraps `function`, converting the last argument from a seed to a NumPy Generator."""

    def __init__(self, function: Callable[..., Any], is_keyword: bool) -> None:
        self._function, self._is_keyword = function, is_keyword

    def __call__(self, *arguments: Any) -> Any:
        rng = np.random.default_rng(arguments[-1])
        return self._function(*arguments[:-1], rng=rng) if self._is_keyword else self._function(*arguments[:-1], rng)


@dataclass(frozen=True, eq=False)
class _Caller:
    operation: str
    fn: Callable[..., Any]
    inputs: tuple[Node, ...]
    output_count: int
    is_vectorized: bool
    keeps_tensors: bool
    rng_key: int | None
    sizer: ChunkSizer = field(default_factory=ChunkSizer)

    def compute(self, chunk: Chunk, *inputs: Values) -> list[Values]:
        """Return the values of each output column."""
        columns = [to_arguments(chunk.context, *pair) for pair in zip(self.inputs, inputs, strict=True)]
        start_time = perf_counter()
        if self.is_vectorized:
            results = self._call_vectorized(chunk, columns)
            self.sizer.update_estimate(chunk.context.estimates, len(chunk), [*columns, *results])
        else:
            results = list(map(self._convert_rows, self._split_outputs(chunk, self._call(chunk, columns))))
            seconds = perf_counter() - start_time
            self.sizer.update_estimate(chunk.context.estimates, len(chunk), [*columns, *results], seconds)
        return results

    def _call_vectorized(self, chunk: Chunk, columns: list[Any]) -> list[Values]:
        # A generator shared by several rows would make their values depend on the chunk boundaries.
        call_size = len(chunk) if self.rng_key is None else 1
        calls = [[column[start : start + call_size] for start in range(0, len(chunk), call_size)] for column in columns]
        try:
            results = self._call(chunk, calls)
        except RowError:
            if call_size == 1:
                raise
            # Find the failing row. The failed call may have modified `columns`, so the arguments are recomputed.
            for row in range(len(chunk)):
                row_chunk = Chunk(chunk.context, chunk.keys[row : row + 1])
                self._call(row_chunk, [[to_arguments(chunk.context, node, row_chunk[node])] for node in self.inputs])
            raise
        output_values = self._split_outputs(chunk, results)
        return [concatenate([self._require_column(value, call_size) for value in values]) for values in output_values]

    def _call(self, chunk: Chunk, columns: list[Any]) -> list[Any]:
        if self.rng_key is not None:
            columns = [*columns, (chunk.generate_uniform(self.rng_key, 1)[:, 0] * 2**53).astype(np.int64).tolist()]
        return call_function(self.operation, chunk, self.fn, columns)

    def _split_outputs(self, chunk: Chunk, results: list[Any]) -> list[list[Any]]:
        if self.output_count == 1:
            return [results]
        for row, result in zip(chunk.rows.tolist(), results, strict=False):
            if isinstance(result, str | dict) or _get_length(result) != self.output_count:
                requirement = f"into= names {self.output_count} columns, so it must return a tuple of as many values"
                raise RowError(self.operation, row, f"{requirement}, not {result!r:.60}")
        return [list(values) for values in zip(*results, strict=True)]

    def _convert_rows(self, values: list[Any]) -> list[Any]:
        return values if self.keeps_tensors else as_numpy_rows(values)

    def _require_column(self, value: Any, row_count: int) -> Values:
        value = as_numpy(value)
        if isinstance(value, str | dict) or _get_length(value) != row_count:
            raise InputError(f"{self.operation} got {row_count} rows and must return as many values, not {value!r:.60}")
        if isinstance(value, np.ndarray):
            return value if is_numeric_dtype(value.dtype) else value.tolist()
        return self._convert_rows(list(value))


def call_function(operation: str, chunk: Chunk, fn: Callable[..., Any], columns: list[Any]) -> list[Any]:
    """Call `fn` with each row's values of `columns`, until cancellation. A failure raises `RowError`."""
    token = chunk.context.token
    is_cancelled, results = token.is_cancelled, []
    try:
        # The built-in `map` would swallow a StopIteration from `fn`, and its traceback.
        for arguments in zip(*columns, strict=False):
            results.append(fn(*arguments))
            if is_cancelled():
                break
    except Exception as error:
        raise RowError(operation, int(chunk.rows[len(results)]), error) from error
    token.raise_if_cancelled()
    return results


def _get_length(value: Any) -> int | None:
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 else None


def to_arguments(context: ExecutionContext, node: Node, values: Values) -> Any:
    """Return `values` for a function that may modify them: one array if the rows stack, else a list."""
    values = isolate_values(context, node, values)
    return values if isinstance(values, np.ndarray) else to_rows(values)
