"""Digests of values and functions. They are stable across processes, and change when a result can change."""

import dis
import hashlib
import inspect
import io
import logging
import os
import pickle
import stat
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partialmethod, singledispatchmethod
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES
from feedframe.ops.runtime.lazy_imports import is_tensor, torch

_INSTALLATION_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_IGNORED_TYPES = (type(threading.Lock()), type(threading.RLock()), logging.Logger, io.TextIOBase)
_DATA_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".npz")
# These strings are part of the names of existing cache files. They are not import paths: never update them.
_DATASET_KEY_NAME = ("feedframe.dataframe.sources.dataset", "plan_from_dataset.<locals>.fetch", "")
_PUBLIC_NAMESPACES = {
    "ColumnError": "feedframe.dataframe.plan",
    "DataFrame": "feedframe.dataframe.frame",
    "Detections": "feedframe.detector.detections",
    "Detector": "feedframe.detector.detector",
    "InputError": "feedframe.ops.errors",
    "RowError": "feedframe.dataframe.evaluation",
    "conv2d": "feedframe.ops.convolution.arrays",
    "interpolate": "feedframe.ops.interpolation",
    "read_image": "feedframe.ops.images",
    "to_source": "feedframe.dataframe.placement",
    "to_targets": "feedframe.dataframe.targets",
}


@dataclass(frozen=True)
class DatasetKey:
    """Represents the source of `from_dataset` in a digest."""

    dataset: Any
    column_names: tuple[str, ...]


def get_file_version(path: Any) -> int:
    """Return a token that changes when the file at `path` is rewritten or replaced, or 0 if there is no file."""
    try:
        file_status = os.stat(path)  # noqa: PTH116
    except OSError, ValueError, TypeError:
        return 0
    if not stat.S_ISREG(file_status.st_mode):
        return 0
    return hash((file_status.st_ino, file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns))


def compute_fingerprint(value: Any) -> bytes:
    """Return a digest of `value`. For a function, it covers the code, defaults, closure and referenced globals.

    Installed libraries are identified by name and version. Raises `pickle.PicklingError` for an unsupported value.
    """
    return _Digester().add(value)


def compute_digests(value: Any) -> tuple[bytes, bytes]:
    """Return `compute_fingerprint(value)`, and a digest that also covers indirectly referenced code.

    That is the functions inside decorators such as `lru_cache` and `cached_property`, and the source of the
    user's modules that a function body imports. The digests are equal if there is no such code.
    """
    digester = _Digester()
    direct_digest = digester.add(value)
    for visited_value in digester.visited_values:  # The list grows during the loop.
        for dependency in _find_indirect_dependencies(visited_value):
            with suppress(pickle.PicklingError):  # Recomputing sample rows still covers it.
                digester.add(dependency)
    return direct_digest, digester.digest.digest()


class _Digester(pickle.Pickler):
    """Hashes a pickle stream. It is never loaded, so substitutes only have to distinguish values."""

    def __init__(self) -> None:
        self.digest = hashlib.blake2b(digest_size=16)
        self._memo: dict[int, tuple[int, Any]] = {}
        self.visited_values: list[Any] = []
        """The callables and classes that have been digested."""
        super().__init__(self, protocol=5)

    def add(self, value: Any) -> bytes:
        """Add `value`, and return the current digest."""
        try:
            self.dump(value)
        except (TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise pickle.PicklingError(str(error)) from error
        return self.digest.digest()

    def write(self, data: Any) -> None:
        self.digest.update(data)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str):
            is_file = value.lower().endswith(_DATA_SUFFIXES)
            return [value.encode(errors="surrogatepass"), get_file_version(value) if is_file else 0]
        if isinstance(value, set | frozenset):
            return sorted(map(compute_fingerprint, value))
        if isinstance(value, _IGNORED_TYPES):
            return 0
        if isinstance(value, FunctionType | type | ModuleType | DatasetKey):
            if id(value) in self._memo:
                return self._memo[id(value)][0]
            self._memo[id(value)] = len(self._memo) + 1, value
            self.visited_values.append(value)
            return _describe_definition(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if callable(value):
            self.visited_values.append(value)
        substitute = _create_substitute(value)
        return NotImplemented if substitute is None else (list, (substitute,))


def _create_substitute(value: Any) -> list[Any] | None:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
    if isinstance(value, Plan):
        return [cloudpickle.dumps(value)]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, np.memmap) and value.filename:
        return [get_file_version(value.filename), value.shape, value.strides, value.dtype, np.array(value[:1])]
    if is_tensor(value):
        raw_bytes = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        return [str(value.dtype), tuple(value.shape), raw_bytes]
    if isinstance(value, MappingProxyType):
        return list(value.items())
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.py_func] if type(value).__module__.startswith("numba.") and callable(value) else None


def _describe_definition(value: FunctionType | type | ModuleType | DatasetKey) -> list[Any]:
    if isinstance(value, DatasetKey):
        return [list(_DATASET_KEY_NAME), [value.dataset, value.column_names], None]
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is not None and _is_installed(module):
        package = sys.modules.get(module.__name__.partition(".")[0])
        name = [module.__name__, getattr(value, "__qualname__", ""), str(getattr(package, "__version__", ""))]
        if name[0].startswith("feedframe.") and name[1]:  # Moving a definition must not rename cache files.
            name[0] = _PUBLIC_NAMESPACES.get(name[1], "feedframe")
        return [name, _get_closure_values(value), getattr(value, "__wrapped__", None)]
    if isinstance(value, ModuleType):
        return [value.__name__]  # A function that uses it adds the members that it references.
    if isinstance(value, type):
        members = vars(value).items()
        included_members = [(name, member) for name, member in members if _affects_behavior(name, member)]
        return [value.__qualname__, value.__bases__, included_members]
    names = _collect_names(value.__code__)
    closure_values = _get_closure_values(value)
    referenced_globals = _collect_members(value.__globals__, names, [])
    modules = [item for item in closure_values if isinstance(item, ModuleType) and not _is_installed(item)]
    module_members = [_collect_members(vars(item), names, []) for item in modules]
    definition = [value.__code__, value.__defaults__, value.__kwdefaults__]
    return [*definition, closure_values, referenced_globals, module_members]


def _find_indirect_dependencies(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType | type) and _is_installed(sys.modules.get(value.__module__)):
        return
    if isinstance(value, FunctionType):
        for name in _find_imported_names(value.__code__, value.__globals__.get("__package__")):
            if source := _read_module_source(name):
                yield source
        return
    members = list(vars(value).values()) if isinstance(value, type) else [value]
    for member in members:
        if isinstance(member, cached_property | partialmethod | singledispatchmethod):
            yield member.func
        elif not isinstance(member, FunctionType | staticmethod | classmethod):
            wrapped = inspect.getattr_static(member, "__wrapped__", None)
            if wrapped:
                yield wrapped


def _find_imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the absolute names in the import statements of `code`. Not all of them are modules."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for level, members, statement in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            with suppress(ImportError):  # A relative import outside a package.
                name = resolve_name("." * level.argval + statement.argval, package)
                yield from (name, *(f"{name}.{member}" for member in members.argval or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_imported_names(constant, package)


def _read_module_source(name: str) -> bytes | None:
    """Return the file of one of the user's modules without importing it, or None for any other `name`."""
    parts, search_path, origin = name.split("."), sys.path, None
    for part in parts:
        if not (spec := PathFinder.find_spec(part, search_path)):
            return None
        search_path, origin = list(spec.submodule_search_locations or ()), spec.origin
    if parts[0] == "feedframe" or origin is None or origin.startswith(_INSTALLATION_PATHS):
        return None
    return Path(origin).read_bytes() if Path(origin).is_file() else None


def _affects_behavior(name: str, member: Any) -> bool:
    if isinstance(member, FunctionType | property | staticmethod | classmethod):
        return not name.startswith("__annotate")  # Python wraps a class's annotations in a function.
    return not name.startswith(("__", "_abc_")) and not hasattr(member, "__get__")


def _is_installed(module: ModuleType | None) -> bool:
    package = getattr(module, "__name__", "").partition(".")[0]
    if package == "feedframe" or package in sys.builtin_module_names:
        return True
    return package != "__main__" and (getattr(module, "__file__", None) or "").startswith(_INSTALLATION_PATHS)


def _get_closure_values(function: Any) -> list[Any]:
    cells = function.__closure__ if isinstance(function, FunctionType) else None
    values = []
    for cell in cells or ():
        with suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return values


def _collect_names(code: CodeType) -> list[str]:
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted(set(code.co_names).union(*map(_collect_names, nested_code)))


def _collect_members(namespace: dict[str, Any], names: list[str], visited_modules: list[ModuleType]) -> list[Any]:
    """Return the values of `names` in `namespace`, and recursively in the user modules among those values."""
    members: list[Any] = [(name, namespace[name]) for name in names if name in namespace]
    for _, member in list(members):
        if isinstance(member, ModuleType) and not _is_installed(member) and member not in visited_modules:
            visited_modules.append(member)
            members.append(_collect_members(vars(member), names, visited_modules))
    return members
