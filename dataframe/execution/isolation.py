"""Copies the values that user code receives, so that in-place writes affect no source, column or other row.

A read-only flag is not enough: `torch.from_numpy` ignores it, and tensors and containers have none.
"""

import copy
from collections.abc import Hashable
from dataclasses import fields, is_dataclass, replace
from pathlib import PurePath
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import ExecutionContext
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.values.column_values import DeferredImages, Ragged, Values
from feedframe.ops.runtime.lazy_imports import is_tensor, is_tensor_type

_IMMUTABLE_TYPES = (NoneType, int, float, complex, str, bytes, np.number, np.bool_, PurePath)


def isolate_values(context: ExecutionContext, node: Node, values: Values, *, is_output: bool = False) -> Values:
    """Return the `values` of `node`, with recipes rendered, in memory that only the caller refers to.

    `is_output` is True if the caller is the plan's consumer, which reads the values after every step has run.
    """
    if isinstance(values, DeferredImages):
        return context.call_timed("render", values.to_pixels)
    if node.hints.returns_new_memory and context.execution_plan.consumer_counts[node] == 1:
        return values
    if not context.get_or_compute(("batch", node, is_output), lambda: _is_private_batch(context, node, is_output)):
        return _copy_values(values)
    if isinstance(values, list) and not _are_tensors(values):
        return list(map(copy_batched_objects, values))
    return values


def _is_private_batch(context: ExecutionContext, node: Node, is_output: bool) -> bool:
    """Whether the tensors of `node` were allocated by `batch` or a later built-in step, for one consumer."""
    # A user's function may return a tensor that it retains, or one tensor for several outputs.
    if node.hints.calls_user_code:
        return False
    if not is_output and context.execution_plan.consumer_counts[node] > 1:
        return False
    parents = node.inputs + node.indirect_inputs
    is_batch = node.kind is NodeKind.BATCH
    return is_batch or (bool(parents) and all(_is_private_batch(context, parent, is_output) for parent in parents))


def copy_batched_objects(batch: Any) -> Any:
    """Copy the objects that `batch` lists by reference. Numbers were already copied into tensors."""
    if isinstance(batch, tuple):  # The groups of `combine`.
        return tuple(map(copy_batched_objects, batch))
    return copy_rows(batch) if isinstance(batch, list) and not _are_tensors(batch) else batch


def _are_tensors(values: list[Any]) -> bool:
    return all(map(is_tensor_type, set(map(type, values))))


def _are_immutable(values: Any) -> bool:
    return all(issubclass(value_type, _IMMUTABLE_TYPES) for value_type in set(map(type, values)))


def _copy_values(values: NDArray[Any] | Ragged | list[Any]) -> Values:
    if isinstance(values, Ragged):
        return replace(values, items=values.items.copy())
    return copy_rows(values) if isinstance(values, list) else values.copy(order="K")


def copy_rows(rows: list[Any]) -> list[Any]:
    """Copy each row separately, so that rows which were one object become independent."""
    return rows.copy() if _are_immutable(rows) else [_copy_value(row, {}) for row in rows]


def _copy_value(value: Any, memo: dict[int, Any]) -> Any:
    """Like `copy.deepcopy`, but objects that are not data, such as models and connections, are shared."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return copy.deepcopy(value)
        is_read_only_file = isinstance(value, np.memmap) and value.mode == "r"
        return value if is_read_only_file else value.copy(order="K")
    if isinstance(value, _IMMUTABLE_TYPES):
        return value
    if is_tensor(value):
        return value.clone()
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        if _are_immutable(value):
            return value
        items = [_copy_value(item, memo) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, list | dict):
        result = memo[id(value)] = copy.copy(value)
        if not _are_immutable(value.values() if isinstance(value, dict) else value):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in entries:
                result[key] = _copy_value(item, memo)
        return result
    if names := _get_record_fields(value):
        result = memo[id(value)] = copy.copy(value)
        for name in names:
            object.__setattr__(result, name, _copy_value(getattr(value, name), memo))
        return result
    # Mutable value types are unhashable: sets, bytearrays, Pillow images, pandas objects.
    try:
        return value if isinstance(value, Hashable) else copy.deepcopy(value)
    except TypeError:  # It holds a lock, a file or a similar resource.
        return value


def _get_record_fields(value: Any) -> list[str]:
    """Return the attribute names of a dataclass, or of an object that holds an array or tensor."""
    if callable(value) or hasattr(type(value), "__del__"):  # The copy's finalizer would close shared handles.
        return []
    if is_dataclass(value):
        return [field.name for field in fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    has_array = any(isinstance(item, np.ndarray) or is_tensor(item) for item in attributes.values())
    return list(attributes) if has_array and isinstance(value, Hashable) else []
