"""The type that iterating a frame yields."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Row(dict[str, Any]):
    """A row or a batch: a dict of column values that also holds its images' transforms for `to_source`."""

    source_transforms: Mapping[str, NDArray[np.void]] = MappingProxyType({})
