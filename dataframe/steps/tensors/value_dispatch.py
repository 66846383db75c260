"""Applies one array function to single rows, to batches, and to the groups of `combine`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk, attribute_error_to_row
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints
from feedframe.dataframe.values.column_values import Ragged, Values, as_numpy, as_ragged, take, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import is_tensor, torch
from feedframe.ops.validation import get_dtype_name, require_choice

Flat = NDArray[Any] | Ragged

_DTYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def require_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    require_choice("dtype", name := get_dtype_name(dtype), _DTYPE_NAMES)
    return np.dtype(name)


def require_representable(name: str, value: Any, dtype: np.dtype[Any]) -> None:
    number = np.asarray(value)
    with np.errstate(all="ignore"):
        is_number = number.ndim == 0 and number.dtype.kind in "biuf"
        if not is_number or (dtype.kind != "f" and number.astype(dtype) != number):
            raise InputError(f"{name} must be a number that {dtype} can represent, but is {value!r}")


def as_flat(values: Values) -> Flat:
    if isinstance(values, np.ndarray | Ragged):
        return values
    rows = to_rows(values)
    try:
        return np.array(rows)
    except ValueError:
        return as_ragged(rows)


def get_groups(batch: Any) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def map_groups(batch: Any, transform: Callable[[Any], Any]) -> Any:
    return tuple(map(transform, batch)) if isinstance(batch, tuple) else transform(batch)


def create_tensor_like(array: NDArray[Any], template: Any) -> torch.Tensor:
    """Convert `array` to a tensor on the device of `template`."""
    tensor = torch.from_numpy(array)
    return tensor.to(template.device) if is_tensor(template) and not template.is_cpu else tensor


def create_rowwise_node(
    plan: Plan,
    operation: str,
    source: Node,
    transform: Callable[[Chunk, Values], Flat],
    *,
    is_lightweight: bool = False,
) -> Node:
    """Return a node that calls `transform`, which must return new arrays, on the rows of a chunk or a batch."""

    def transform_rows(chunk: Chunk, values: Values) -> Values:
        with attribute_error_to_row(operation, chunk, lambda row: transform(chunk, take(values, row))):
            return transform(chunk, values)

    def transform_batch(chunk: Chunk, batch: Any) -> Any:
        is_list = isinstance(batch, list)
        result = transform(chunk, [as_numpy(item) for item in batch] if is_list else as_numpy(batch))
        template = batch[0] if is_list else batch
        if isinstance(result, Ragged):
            return [create_tensor_like(row, template) for row in to_rows(result)]
        return create_tensor_like(result, template)

    def transform_batches(chunk: Chunk, batches: Values) -> Values:
        return [map_groups(batch, lambda group: transform_batch(chunk, group)) for batch in to_rows(batches)]

    hints = SchedulingHints(is_lightweight=is_lightweight, returns_new_memory=True)
    compute = transform_batches if plan.is_batched else transform_rows
    return Node(NodeKind.COMPUTE, operation, compute, (source,), hints=hints)
