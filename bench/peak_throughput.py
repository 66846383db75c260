"""Measures the peak multiply-adds per second of one core: the matmul register tile on data in the L1 cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.comparison import measure_seconds
from feedframe.ops.compiler.jit import kernel
from feedframe.ops.compiler.pointers import get_pointer
from feedframe.ops.compiler.simd import LANES, splat, sum_lanes
from feedframe.ops.convolution.amx import (
    SPLIT_INT16,
    STEP_DEPTH,
    STRIP_ROWS,
    add_products,
    configure_tiles,
    load_combined_sums,
    release_tiles,
    store_sums,
)
from feedframe.ops.convolution.matmul import (
    ONE,
    TILE_ROWS,
    WIDE_PANEL,
    RowSet,
    convert_to_floats,
    create_zero_tile,
    multiply_tile,
)
from feedframe.ops.runtime.memory import allocate_aligned_zeros

_VECTOR_COUNT = WIDE_PANEL // LANES
_PANEL_BYTES = 16 << 10
_PASS_COUNT = 20_000
_ROUND_COUNT = 20


def measure_peak_rate(dtype: np.dtype[Any]) -> float:
    if dtype == SPLIT_INT16:
        return _measure_amx_peak()
    depth = _PANEL_BYTES // WIDE_PANEL // dtype.itemsize
    inputs, weights = (
        allocate_aligned_zeros(TILE_ROWS * depth, dtype),
        allocate_aligned_zeros(depth * WIDE_PANEL, dtype),
    )
    inputs[:] = weights[:] = 1
    offsets = np.arange(TILE_ROWS) * depth
    return _measure_rate(lambda: _accumulate(inputs, offsets, weights, depth), _PASS_COUNT * TILE_ROWS * weights.size)


def _measure_amx_peak() -> float:
    ones = allocate_aligned_zeros((2, STRIP_ROWS * STEP_DEPTH), np.uint8)
    ones[0] = 1  # The low bytes.
    sums = allocate_aligned_zeros((3 * STRIP_ROWS, LANES), np.int32)
    return _measure_rate(lambda: _accumulate_by_amx(ones, sums), _PASS_COUNT * LANES * ones[0].size)


def _measure_rate(accumulate: Callable[[], float], count: int) -> float:
    def run_task() -> None:
        if not np.isclose(total := accumulate(), count):
            raise RuntimeError(f"the loop made {total} multiply-adds, not {count}")

    return count / min(measure_seconds(run_task) for _ in range(_ROUND_COUNT))


@kernel
def _accumulate(inputs: NDArray[Any], offsets: NDArray[np.int64], weights: NDArray[Any], depth: int) -> Any:
    panel, total = get_pointer(weights), splat(0)
    rows = RowSet(get_pointer(inputs), get_pointer(offsets), TILE_ROWS, get_pointer(offsets), ONE, depth)
    tile = create_zero_tile(TILE_ROWS, _VECTOR_COUNT, panel)
    for _ in range(_PASS_COUNT):
        tile = multiply_tile(tile, rows, 0, panel, panel, 0)
    for row in range(TILE_ROWS):
        for column in range(_VECTOR_COUNT):
            total += convert_to_floats(tile[row][column])
    return sum_lanes(total)


@kernel
def _accumulate_by_amx(ones: NDArray[np.uint8], sums: NDArray[np.int32]) -> Any:
    configure_tiles()
    for _ in range(_PASS_COUNT):
        add_products(get_pointer(ones), get_pointer(ones))
    store_sums(get_pointer(sums))
    release_tiles()
    return STRIP_ROWS * sum_lanes(load_combined_sums(get_pointer(sums)))
