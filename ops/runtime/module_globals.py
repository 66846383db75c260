"""Copies the settings in the user's modules to workers, which would otherwise see the values from import time."""

import io
import pickle
import re
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_GLOBAL_STATEMENT = re.compile(rb"\bglobal +([\w, ]+)")

type ModuleGlobals = dict[tuple[str, str], bytes]
"""Pickled values, by module name and variable name."""

_assigned_globals: ModuleGlobals = {}


class _PlainDataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Called for every value except None, numbers, strings and built-in containers."""
        raise pickle.PicklingError


def _serialize_plain_data(value: Any) -> bytes | None:
    file = io.BytesIO()
    try:
        _PlainDataPickler(file).dump(value)
    except pickle.PicklingError:
        return None
    return file.getvalue()


def get_module_namespaces() -> dict[str, dict[str, Any]]:
    """Return the globals of each imported module. Ordinary attribute access would execute lazy modules."""
    modules = ((name, module) for name, module in sys.modules.copy().items() if issubclass(type(module), ModuleType))
    return {name: object.__getattribute__(module, "__dict__") for name, module in modules}


def collect_module_globals() -> ModuleGlobals:
    """Return the public variables that hold plain data, in the modules that are not installed libraries."""
    values: ModuleGlobals = {}
    for module_name, namespace in get_module_namespaces().items():
        path = str(namespace.get("__file__"))
        is_excluded = path.startswith(_LIBRARY_DIRECTORIES) or module_name.startswith(("__", "feedframe."))
        if is_excluded or not path.endswith(".py") or not Path(path).is_file():
            continue
        # A variable that the module assigns itself may record per-process state, such as lazy initialization.
        statements = b" ".join(_GLOBAL_STATEMENT.findall(Path(path).read_bytes()))
        state_names = statements.decode().replace(",", " ").split()
        for name, value in namespace.copy().items():
            if not name.startswith("_") and name not in state_names and (data := _serialize_plain_data(value)):
                values[module_name, name] = data
    return values


def assign_module_globals(values: ModuleGlobals) -> None:
    """Assign the `values` that changed since the previous call, in the modules that this process has imported."""
    for key, data in values.items():
        module_name, name = key
        if module_name in sys.modules and _assigned_globals.get(key) != data:
            _assigned_globals[key], namespace, value = data, vars(sys.modules[module_name]), pickle.loads(data)
            # An equal container is retained, because other objects may refer to it.
            if _serialize_plain_data(namespace.get(name)) != data or name not in namespace:
                namespace[name] = value
