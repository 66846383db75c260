"""Validation of user-provided arguments."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from feedframe.ops.errors import InputError

Size = int | tuple[int, int]
"""(height, width), or the side length of a square."""


def require_integer(name: str, value: Any, minimum: int = 1, maximum: float = 1 << 62) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, but is {value!r}")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, but is {value!r:.60}")
    return int(value)


def require_seed(seed: Any) -> int:
    return require_integer("seed", seed, minimum=0, maximum=math.inf)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def require_size(name: str, size: Any) -> tuple[int, int]:
    sides = tuple(size) if is_sequence(size) else (size, size)
    if len(sides) != 2:
        raise InputError(f"{name} must be an integer or (height, width), but is {size!r}")
    return require_integer(name, sides[0]), require_integer(name, sides[1])


def require_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def normalize_names(names: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(names, Iterable):
        raise InputError(f"expected a name or a list of names, not {names!r:.60}")
    return (names,) if isinstance(names, str) else tuple(names)


def get_dtype_name(dtype: Any) -> str:
    """Return the NumPy name of `dtype`, which is a torch, NumPy or Python type, or the name of one."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return {"int": "int64", "float": "float64"}.get(name, name)
