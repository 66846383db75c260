"""Small predicates and arithmetic on numbers and dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def ceil_divide[Value: (int, NDArray[np.int64])](dividend: Value, divisor: int) -> Value:
    return -(-dividend // divisor)


def is_numeric_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is boolean, integer, floating-point or complex."""
    return dtype.kind in "biufc"
