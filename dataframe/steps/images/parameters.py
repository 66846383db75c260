"""Validates the arguments of image steps, and evaluates schedules by epoch."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.ops.codecs.image_decoder import MAX_PIXELS
from feedframe.ops.errors import InputError
from feedframe.ops.validation import is_sequence, require_size

type Scheduled[Value] = Value | Mapping[int, Value] | Callable[[int], Value]
"""A value, a dict from start epoch to value, or a function of the epoch."""
PerChannel = float | Sequence[float]
Range = tuple[float, float]
Schedule = Callable[[Chunk], NDArray[Any]]


_MAX_VALUE = 1e9
"""The default upper bound. A product of a few such values does not overflow float32."""


def is_scheduled(value: Any) -> bool:
    return callable(value) or isinstance(value, Mapping)


def create_schedule(name: str, value: Any, validate: Callable[[str, Any], Any]) -> Schedule:
    """Return a function that gives the validated value of parameter `name` for each row of a chunk."""
    if callable(value):
        validate(name, value(0))

        def get_value(epoch: int) -> Any:
            return validate(f"{name} at epoch {epoch}", value(epoch))
    else:
        stages = value if isinstance(value, Mapping) else {0: value}
        if 0 not in stages or not all(isinstance(start, Integral) for start in stages):
            raise InputError(
                f"a schedule for {name} must map integer epochs to values and include epoch 0, as in "
                f"{{0: 1.0, 90: 0.0}}"
            )
        starts = sorted(stages)
        values = [validate(name, stages[start]) for start in starts]

        def get_value(epoch: int) -> Any:
            return values[bisect_right(starts, epoch) - 1]

    return lambda chunk: np.array([get_value(chunk.keys.epoch)]).repeat(len(chunk), axis=0)


def create_size_schedule(size: Any) -> Schedule:
    return create_schedule("size", size, require_image_size)


def require_image_size(name: str, size: Any) -> tuple[int, int]:
    height, width = require_size(name, size)
    if height * width > MAX_PIXELS:
        raise InputError(f"{name} {size!r} is more than the limit of {MAX_PIXELS:,} pixels")
    return height, width


def require_number(name: str, value: Any, low: float = 0, high: float = _MAX_VALUE) -> float:
    number: Any = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Real) or not low <= number <= high:
        raise InputError(f"{name} must be a number between {low:g} and {high:g}, but is {value!r:.60}")
    return float(value)


def require_pair(name: str, value: Any, high: float = _MAX_VALUE) -> tuple[float, float]:
    """Return (y, x) from a pair, or from one number for both axes."""
    pair = value if is_sequence(value) else (value, value)
    if len(pair) != 2:
        raise InputError(f"{name} must be a number or (y, x), but is {value!r}")
    return require_number(name, pair[0], 0, high), require_number(name, pair[1], 0, high)


def require_range(name: str, value: Any, low: float = 0, high: float = _MAX_VALUE) -> Range:
    if not is_sequence(value) or len(value) != 2:
        raise InputError(f"{name} must be (low, high), but is {value!r}")
    lower_bound = require_number(f"the lower bound of {name}", value[0], low, high)
    return lower_bound, require_number(f"the upper bound of {name}", value[1], lower_bound, high)


def require_number_or_range(name: str, value: Any, low: float = 0, high: float = _MAX_VALUE) -> Range:
    """Return (low, high) from a pair, or from one number for both bounds."""
    if is_sequence(value):
        return require_range(name, value, low, high)
    number = require_number(name, value, low, high)
    return number, number


def require_integer_or_range(name: str, value: Any, low: int, high: int) -> Range:
    bounds = require_number_or_range(name, value, low, high)
    if not all(bound.is_integer() for bound in bounds):
        raise InputError(f"{name} must be an integer or a (low, high) pair of integers, but is {value!r}")
    return bounds


def require_spread(name: str, value: Any, center: float, low: float = 0, high: float = _MAX_VALUE) -> Range:
    """Return (low, high) from a pair, or from a maximum deviation from `center`."""
    if is_sequence(value):
        return require_range(name, value, low, high)
    spread = require_number(name, value, 0, high - center)
    return max(low, center - spread), center + spread


def require_fill(fill: float | None) -> float | None:
    return None if fill is None else require_number("fill, which is on the 0..1 scale,", fill, 0, 1)


def require_mask_fill(fill: Any) -> float | None:
    if fill is None:
        return None
    if not isinstance(fill, Real):
        raise InputError(f"fill must be a number, but is {fill!r:.60}")
    number: Any = fill
    return int(number) if isinstance(fill, Integral) or float(fill).is_integer() else float(fill)


def require_output_name(into: Any) -> str:
    if not isinstance(into, str):
        raise InputError(f"into must be one column name, but is {into!r:.60}; call the step once per column")
    return into


def scale_to_range(bounds: Range, uniform: NDArray[np.float64]) -> NDArray[np.float64]:
    return bounds[0] + (bounds[1] - bounds[0]) * uniform


def scale_to_integer_range(bounds: Range, uniform: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return integral values that include both `bounds`."""
    return bounds[0] + np.floor((bounds[1] - bounds[0] + 1) * uniform)


def require_per_channel(name: str, value: Any) -> NDArray[np.float64]:
    converted = value.tolist() if hasattr(value, "tolist") else value
    values = converted if is_sequence(converted) else [converted]
    if not values:
        raise InputError(f"{name} must be a number, or one for each channel, but is {value!r}")
    return np.array([require_number(name, item, -_MAX_VALUE) for item in values])


def broadcast_to_channels(name: str, values: NDArray[np.float64], channel_count: int) -> NDArray[np.float64]:
    if len(values) not in (1, channel_count):
        raise InputError(f"{name} has {len(values)} values, but the images have {channel_count} channels")
    return np.broadcast_to(values, channel_count)
