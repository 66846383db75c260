"""Compiles kernels with Numba and caches the machine code on disk.

Numba's built-in cache misses edits to a callee in another file, fails in a read-only installation, and shares one index
between processes. This cache stores one file per compiled function, named by a hash of all compilation inputs, so an
entry is never stale.
"""

import functools
import hashlib
import importlib.util
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, codegen, compiler, serialize
from numba.core.compiler_lock import global_compiler_lock

from feedframe.ops.io.files import get_cache_directory, write_atomically

# Kernels allocate nothing, so they need no reference counting (`_nrt`).
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

if os.name == "posix":  # A child that is forked during a compilation would inherit a lock that nothing releases.
    _release_lock = global_compiler_lock.release
    os.register_at_fork(
        before=global_compiler_lock.acquire, after_in_parent=_release_lock, after_in_child=_release_lock
    )


def kernel[Function: Callable[..., Any]](function: Function, **options: bool) -> Function:
    """Compile `function` on first use, for calls from Python. It runs without the GIL."""
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    dispatcher._cache = _DiskCache(function, options)
    return cast(Function, dispatcher)


def task_kernel(function: Callable[[int, int], None]) -> Callable[[int, int], None]:
    """Compile a function of two addresses on first use, for calls from other kernels via `get_entry_point`."""
    return kernel(function, no_cfunc_wrapper=False)


@functools.cache
def get_entry_point(task: Any) -> int:
    """Return the address of a `task_kernel`, with the C calling convention."""
    compiled = task.get_compile_result(numba.void(numba.int64, numba.int64))
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def subroutine[Function: Callable[..., Any]](function: Function, *, forceinline: bool = False) -> Function:
    """Compile a function that only kernels call."""
    options = {"no_cpython_wrapper": True, "pipeline_class": _SubroutineCompiler, "forceinline": forceinline}
    return cast(Function, numba.njit(**options, **_OPTIONS)(function))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `subroutine`, but always inlined, so that vector arguments stay in registers."""
    return subroutine(function, forceinline=True)


class _LinkedLibrary(codegen.JITCodeLibrary):
    """Skips optimization and code generation for a subroutine, which Numba would otherwise repeat in every caller."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout  # The kernel's passes optimize its subroutines too.

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module, linkage in ((self._shared_module, "linkonce_odr"), (self._final_module, "available_externally")):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _SubroutineCompiler(compiler.Compiler):
    def __init__(self, typing_context: Any, target: Any, _: None, *arguments: Any) -> None:
        super().__init__(typing_context, target, _LinkedLibrary(target.codegen(), "subroutine"), *arguments)


@functools.cache
def _compute_source_digest(module: str) -> str:
    """Hash the source of a module and of every Feedframe module that it imports, transitively."""
    spec = importlib.util.find_spec(module)
    assert spec is not None
    source = Path(str(spec.origin)).read_bytes()
    imported_modules = re.findall(rb"^from (feedframe\S+) import", source, re.MULTILINE)
    digests = "".join(_compute_source_digest(name.decode()) for name in imported_modules)
    return hashlib.sha256(source + digests.encode()).hexdigest()


@functools.cache
def log_compilation_notice() -> None:
    """Log why the first run is slow, once per process."""
    message = "Compiling kernels for this processor, which takes several seconds. They are cached in %s"
    logging.getLogger("feedframe").info(message, get_cache_directory() / "kernels")


class _DiskCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any], options: dict[str, bool]) -> None:
        self._function, self._options = function, options
        # Hash at import time: if the package is upgraded while the process runs, old code must not be cached under the
        # new digest.
        self._source_digest = _compute_source_digest(function.__module__)

    def _get_path(self, signature: Any, code_generator: Any) -> Path:
        function = self._function
        versions = (sys.version, numba.__version__, os.environ.get("NUMBA_BOUNDSCHECK"))
        key = (self._source_digest, self._options, str(signature), code_generator.magic_tuple(), versions)
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        return get_cache_directory() / "kernels" / f"{function.__module__}.{function.__name__}-{digest}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            payload = pickle.loads(self._get_path(sig, target_context.codegen()).read_bytes())
        except OSError, EOFError, pickle.UnpicklingError:
            log_compilation_notice()
            return None
        return compiler.CompileResult._rebuild(target_context, *payload)

    def save_overload(self, sig: Any, cres: Any) -> None:
        path = self._get_path(sig, cres.codegen)
        # If the cache is not writable, the next process compiles again.
        with suppress(OSError), write_atomically(path) as file:
            file.write(serialize.dumps(cres._reduce()))
