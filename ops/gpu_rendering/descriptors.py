"""The records that the host writes to a staging buffer and the Triton kernel reads. Offsets are in bytes."""

from typing import NamedTuple

import numpy as np

ROW = np.dtype([("fill", np.float32), ("layer_count", np.int32), ("contrast_count", np.int32)], align=True)
"""One output image. `layer_count` counts only its visible layers."""

AXIS = np.dtype(
    [
        ("start", np.int32),  # The layer can cover the output pixels `start:end`.
        ("end", np.int32),
        ("source_start", np.int32),  # It reads only the source pixels `source_start:source_end`.
        ("source_end", np.int32),
        ("tap_count", np.int32),
        ("radius", np.float32),  # The radius of a warp's filter.
        ("coefficients", np.float64, 3),  # A warp's source coordinate is their dot product with (x, y, 1).
        ("taps_offset", np.int64),  # An axis-aligned layer has `end` int32 starts, then (`end`, `tap_count`) weights.
    ],
    align=True,
)

STAGED_LAYER = np.dtype(
    [
        ("origin", np.int64),  # The location of source pixel (0, 0), which may be outside the staged window.
        ("row_bytes", np.int64),
        ("is_resident", np.int32),  # Whether `origin` is a device address instead of an offset in the buffer.
        ("is_float", np.int32),
        ("is_axis_aligned", np.int32),
        ("is_projective", np.int32),
        ("filter", np.int32),
        ("divisor", np.float64, 3),  # The last row of a projective matrix.
        ("opacity", np.float32),
        ("plane_count", np.int32),  # The number of half-planes that are not axis-aligned.
        ("recipe_index", np.int32),  # The index of the layer in its recipe row. Only the host reads it.
        ("planes_offset", np.int64),  # Each is float32 (p, q, is left edge), for the edge x = p * y - q.
        ("axes", AXIS, 2),  # x, then y.
    ],
    align=True,
)

GROUP_CHANNEL_COUNT = 3
"""The number of channels that one program renders, so that it holds a complete RGB pixel."""

MEAN_SCALE = 2.0**36
"""Contrast's means are accumulated in fixed point, because integer atomics give the same sum in any order."""


class Sections(NamedTuple):
    """The offsets of the arrays in a staging buffer, which starts with one `ROW` per image."""

    layers_offset: int
    """(rows, layers) of `STAGED_LAYER`."""
    steps_offset: int
    """(rows, steps) of `COLOR_STEP`."""
    means_offset: int
    """(rows, contrast steps, `GROUP_CHANNEL_COUNT`) int64 zeros, to which the kernel adds."""
