"""Samples SSD's crop windows, which must overlap a box by a randomly selected minimum IoU."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel, subroutine
from feedframe.ops.counter_rng import compute_uniform
from feedframe.ops.geometry.boxes import Floats

type _Integers = NDArray[np.int64]

_ROUND_COUNT = 64
"""The number of minimum IoUs that are tried before an image is left uncropped."""
_ATTEMPTS_PER_ROUND = 40


class WindowLimits(NamedTuple):
    """The ranges of a window's sides, as fractions of the image's, and of its width divided by its height."""

    min_side: float
    max_side: float
    min_ratio: float
    max_ratio: float


def sample_iou_windows(
    sizes: _Integers, boxes: Floats, offsets: _Integers, seeds: Floats, min_ious: Floats, limits: WindowLimits
) -> _Integers:
    """Return each image's window as (top, left, height, width), or zeros if it is not cropped.

    Image i has the xyxy `boxes[offsets[i]:offsets[i + 1]]`, and `seeds[i]` in [0, 1) determines its window.
    """
    if boxes.shape != (offsets[-1], 4) or not len(sizes) == len(seeds) == len(offsets) - 1 or not len(min_ious):
        raise ValueError(f"boxes, offsets and seeds must match the {len(sizes)} sizes, and min_ious must not be empty")
    windows, states = np.zeros((len(sizes), 4), np.int64), (seeds * 2.0**53).astype(np.uint64)
    _sample_windows(np.array(sizes), np.array(boxes, np.float64), np.array(offsets), states, min_ious, limits, windows)
    return windows


@kernel
def _sample_windows(
    sizes: _Integers,
    boxes: Floats,
    offsets: _Integers,
    states: NDArray[np.uint64],
    min_ious: Floats,
    limits: WindowLimits,
    windows: _Integers,
) -> None:
    side_spread = limits.max_side - limits.min_side
    for row in range(len(sizes)):
        row_boxes, state, min_iou = boxes[offsets[row] : offsets[row + 1]], states[row], 0.0
        for attempt in range(_ROUND_COUNT * _ATTEMPTS_PER_ROUND if len(row_boxes) else 0):
            if attempt % _ATTEMPTS_PER_ROUND == 0:
                min_iou = min_ious[int(compute_uniform(state, 5 * attempt) * len(min_ious))]
                if min_iou >= 1:
                    break
            height = int(sizes[row, 0] * (limits.min_side + side_spread * compute_uniform(state, 5 * attempt + 1)))
            width = int(sizes[row, 1] * (limits.min_side + side_spread * compute_uniform(state, 5 * attempt + 2)))
            if height == 0 or width == 0 or not limits.min_ratio <= width / height <= limits.max_ratio:
                continue
            top = int((sizes[row, 0] - height) * compute_uniform(state, 5 * attempt + 3))
            left = int((sizes[row, 1] - width) * compute_uniform(state, 5 * attempt + 4))
            if _has_overlapping_box(row_boxes, left, top, left + width, top + height, min_iou):
                windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3] = top, left, height, width
                break


@subroutine
def _has_overlapping_box(boxes: Floats, left: int, top: int, right: int, bottom: int, min_iou: float) -> bool:
    """Whether a box has its center in the window, and an IoU of at least `min_iou` with it."""
    for index in range(len(boxes)):
        x0, y0, x1, y1 = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        if left < (x0 + x1) / 2 < right and top < (y0 + y1) / 2 < bottom:
            intersection = (min(x1, right) - max(x0, left)) * (min(y1, bottom) - max(y0, top))
            if intersection >= min_iou * ((x1 - x0) * (y1 - y0) + (right - left) * (bottom - top) - intersection):
                return True
    return False
