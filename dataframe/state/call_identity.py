"""Decides whether two calls on a frame are the same, and so whether they build the same pipeline.

Values are compared by content, and functions by their code and the values that they capture. An object that
can change while in use, such as a model or a list of results, keeps the key that it had when first seen.
"""

import hashlib
import inspect
import marshal
import os
import sys
import traceback
import weakref
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from feedframe.ops.runtime.lazy_imports import is_tensor, torch

_SCALAR_TYPES = (str, bytes, Number, np.generic, np.dtype, range, Enum, os.PathLike, type(None))
_MAX_OBJECT_COUNT = 2000
"""The maximum number of objects inspected per argument, which bounds the time for a large model or table."""
_MAX_DEPTH = 24
_MAX_SAMPLE_COUNT = 256
"""The maximum number of elements inspected per captured array."""
_MAX_INSPECTED_BYTES = 1 << 16
"""Longer bytes, such as a serialized model, are sampled like an array."""


class CallKey(NamedTuple):
    exact: bytes
    call_site: bytes | None
    """For a call with a function: equal when one statement repeats the call with other captured values."""


class CallIdentities:
    """Computes the keys of the calls on the frames of one source."""

    def __init__(self) -> None:
        self._object_keys: dict[int, tuple[Any, bytes]] = {}
        """Maps each object's `id` to the object, or a weak reference to it, and its initial key."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CallIdentities, ()

    def compute_key(self, name: str, arguments: Mapping[str, Any]) -> CallKey:
        captured: list[Any] = []
        digest = compute_digest(name, [(key, _describe_argument(value, captured)) for key, value in arguments.items()])
        if not captured:
            return CallKey(digest, None)
        self._release_unreferenced()
        stack = traceback.walk_stack(sys._getframe())
        locations = [(frame.f_code.co_filename, line, frame.f_lasti) for frame, line in stack]
        captured_keys = list(map(self._get_initial_key, captured))
        return CallKey(compute_digest(digest, captured_keys), compute_digest(digest, locations))

    def _get_initial_key(self, value: Any) -> bytes:
        # A captured variable with a scalar value, such as the loop's epoch, is identified by its cell.
        if isinstance(value, CellType) and not isinstance(_read_cell(value), _SCALAR_TYPES):
            value = _read_cell(value)
        if entry := self._object_keys.get(id(value)):
            return entry[1]
        key = compute_digest(_Inspector().describe(value))
        if not isinstance(value, _SCALAR_TYPES):
            reference = value
            with suppress(TypeError):  # Cells and built-in containers have no weak references.
                reference = weakref.ref(value, partial(self._object_keys.pop, id(value)))
            self._object_keys[id(value)] = reference, key
        return key

    def _release_unreferenced(self) -> None:
        """Release the objects without weak references that nothing else refers to."""
        for object_id, entry in list(self._object_keys.items()):
            if not isinstance(entry[0], weakref.ref) and sys.getrefcount(entry[0]) <= 2:
                self._object_keys.pop(object_id, None)


def _describe_argument(value: Any, captured: list[Any]) -> Any:
    """Describe an argument, or an item of one. The state of a callable is appended to `captured` instead."""
    if isinstance(value, list | tuple):
        if len(value) > _MAX_SAMPLE_COUNT and _are_scalars(value):  # Such as a weight for each row.
            return hashlib.sha256(marshal.dumps(list(value), 2)).digest()
        return [_describe_argument(item, captured) for item in value]
    if isinstance(value, dict):
        return sorted((repr(key), _describe_argument(item, captured)) for key, item in value.items())
    if isinstance(value, _SCALAR_TYPES):
        return _describe_scalar(value)
    if isinstance(value, partial):
        captured.extend(_split_function(value)[1])
        return _describe_argument(value.func, captured)
    if isinstance(value, FunctionType | MethodType):
        label, members = _get_members(value)
        captured.extend(members)
        return label
    if callable(value) and not hasattr(value, "__name__"):
        captured.append(value)
        return type(value).__name__
    if hasattr(value, "__array__") and not callable(value):
        array = np.asarray(value.detach().cpu().double() if is_tensor(value) else value)
        return array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    return _Inspector().describe(value)


class _Inspector:
    """Describes an object by its type and attributes, up to the limits on count and depth."""

    def __init__(self) -> None:
        self._visited: dict[int, Any] = {}

    def describe(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, bytes) and len(value) > _MAX_INSPECTED_BYTES:
            value = np.frombuffer(value, np.uint8)
        if isinstance(value, _SCALAR_TYPES):
            return _describe_scalar(value)
        if isinstance(value, type | ModuleType | np.ufunc) or inspect.isbuiltin(value):
            return value.__name__
        if id(value) in self._visited or len(self._visited) >= _MAX_OBJECT_COUNT or depth >= _MAX_DEPTH:
            return None
        self._visited[id(value)] = value
        if isinstance(value, np.ndarray) or is_tensor(value):
            return _describe_array(value)
        if isinstance(value, CellType):
            return self.describe(_read_cell(value), depth)
        label, members = _get_members(value)
        return [label, [self.describe(member, depth + 1) for member in islice(members, _MAX_OBJECT_COUNT)]]


def compute_digest(*values: Any) -> bytes:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).digest()


def _get_members(value: Any) -> tuple[Any, Any]:
    if isinstance(value, FunctionType | partial):
        return _split_function(value)
    if isinstance(value, MethodType):
        return value.__name__, [value.__self__]
    name = type(value).__name__
    if isinstance(value, set | frozenset):
        return name, sorted(repr(item) for item in islice(value, _MAX_OBJECT_COUNT) if _are_scalars([item]))
    if isinstance(value, list | tuple):
        return name, value
    if type(value).__module__ in ("operator", "torch") and isinstance(value, Hashable):
        return repr(value), []  # Such as itemgetter(0) or torch.float32, which have no attributes.
    attributes = vars(value) if type(value).__dictoffset__ else {}
    attributes = value if isinstance(value, dict) else attributes
    slots = [getattr(value, slot, None) for slot in getattr(type(value), "__slots__", ())]
    return name, [*slots, *(part for item in islice(attributes.items(), _MAX_OBJECT_COUNT) for part in item)]


def _split_function(function: FunctionType | partial[Any]) -> tuple[Any, list[Any]]:
    """Return a description of the function's code, and the values that are bound to it."""
    if isinstance(function, partial):
        names = sorted(function.keywords)
        return names, [function.func, *function.args, *(function.keywords[name] for name in names)]
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return _describe_code(function.__code__), [*defaults, *(function.__closure__ or ())]


def _describe_code(code: CodeType) -> list[Any]:
    constants = [_describe_code(item) if isinstance(item, CodeType) else item for item in code.co_consts]
    return [code.co_name, code.co_code, code.co_names, code.co_freevars, constants]


def _describe_scalar(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _describe_array(array: Any) -> list[Any]:
    if is_tensor(array):
        is_dense = array.layout == torch.strided and not (array.is_meta or array.is_quantized or array.is_nested)
        if not is_dense or type(array) not in (torch.Tensor, torch.nn.Parameter):
            return []
        return [tuple(array.shape), array.detach().flatten()[:_MAX_SAMPLE_COUNT].tolist()]
    return [array.shape, None if array.dtype.hasobject else array.flat[:_MAX_SAMPLE_COUNT].tobytes()]


def _are_scalars(values: Any) -> bool:
    return all(value_type in (int, float, str, bool) for value_type in set(map(type, values)))


def _read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None
