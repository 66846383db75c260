"""The field indices with which the Triton kernel reads a staging buffer, as int32 words."""

from typing import Any

import numpy as np
import triton.language as tl


def get_word_indices(record: np.dtype[Any], *field_names: str) -> list[tl.constexpr]:
    """Return the index of the first word of each field, followed by the word count of `record`."""
    assert record.fields
    offsets = [record.fields[name][1] for name in field_names]
    return [tl.constexpr(offset // 4) for offset in (*offsets, record.itemsize)]
