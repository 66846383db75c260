"""Quantization to int16 that needs no calibration and cannot overflow.

Each input row is scaled to an L2 norm of at most 2^15 - 1, and each weight column to at most 2^16 - 1. By the
Cauchy-Schwarz inequality, no complete or partial dot product reaches 2^31.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, kernel, subroutine
from feedframe.ops.compiler.pointers import create_pointer, load, reinterpret, store, store_int16
from feedframe.ops.compiler.simd import HAS_AMX, LANES, Pointer, maximum, splat, square_root, sum_lanes
from feedframe.ops.convolution.amx import SPLIT_INT16, multiply_split, split_weights, supports_shape
from feedframe.ops.convolution.epilogue import PackedParameters
from feedframe.ops.convolution.matmul import ONE, MatmulBatch, RowSet, multiply
from feedframe.ops.runtime.memory import allocate_aligned_zeros

_MAX_ROW_NORM = _MAX_INT16 = 2**15 - 1
_MAX_COLUMN_NORM = 2**16 - 1
_MIN_SQUARED_NORM = 1e-30
"""Below this, the squares underflow and the norm is unreliable."""


def select_weight_dtype(is_quantized: bool, depth: int, width: int) -> np.dtype[Any]:
    if not is_quantized:
        return np.dtype(np.float32)
    return SPLIT_INT16 if supports_shape(depth, width) else np.dtype(np.int16)


def pack_panels(panels: NDArray[np.float32], is_quantized: bool) -> tuple[NDArray[Any], Any]:
    """Copy `panels` to aligned memory, quantizing if requested. Return the weights and their scales."""
    _, tap_count, depth, width = panels.shape
    weights = allocate_aligned_zeros(panels.shape, select_weight_dtype(is_quantized, tap_count * depth, width))
    if not is_quantized:
        weights[...] = panels
        return weights, 1
    columns = np.ascontiguousarray(panels).reshape(len(weights), -1, width)
    steps = compute_weight_scales(columns)
    pack_int16_pairs(columns, steps, weights)
    return weights, steps[:, 0]


def compute_weight_scales(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the smallest safe quantization step per column of (matrices, depth, width), as (matrices, 1, width)."""
    matrix_count, depth, width = weights.shape
    squares, maxima = np.zeros((matrix_count, width)), np.zeros((matrix_count, width), np.float32)
    _measure_columns(np.ascontiguousarray(weights), squares, maxima)
    # Rounding changes each element by at most half a step, which bounds the increase of the norm.
    steps = np.maximum(np.sqrt(squares) / (_MAX_COLUMN_NORM - math.sqrt(depth) / 2), maxima / _MAX_INT16)
    return np.asarray(np.maximum(steps * 1.001, 1e-30), np.float32)[:, None]


def pack_int16_pairs(weights: NDArray[np.float32], steps: NDArray[np.float32], out: NDArray[Any]) -> None:
    """Round (matrices, depth, width) `weights` to multiples of `steps`, pairing elements adjacent in depth."""
    matrix_count, depth, width = weights.shape
    pairs = out.reshape(matrix_count, depth // 2, 2 * width).view(np.int32)
    _pack_pairs(np.ascontiguousarray(weights), (1 / steps).astype(np.float32).reshape(matrix_count, width), pairs)
    if out.dtype == SPLIT_INT16:
        split_weights(pairs.copy(), out)


@kernel
def _measure_columns(weights: NDArray[np.float32], squares: NDArray[np.float64], maxima: NDArray[np.float32]) -> None:
    for matrix in range(weights.shape[0]):
        for row in range(weights.shape[1]):
            for column in range(weights.shape[2]):
                magnitude = abs(weights[matrix, row, column])
                squares[matrix, column] += np.float64(magnitude) * magnitude
                maxima[matrix, column] = magnitude if magnitude > maxima[matrix, column] else maxima[matrix, column]


@kernel
def _pack_pairs(weights: NDArray[np.float32], inverses: NDArray[np.float32], pairs: NDArray[np.int32]) -> None:
    for matrix in range(pairs.shape[0]):
        for row in range(pairs.shape[1]):
            for column in range(pairs.shape[2]):
                low = np.int32(np.rint(weights[matrix, 2 * row, column] * inverses[matrix, column]))
                high = np.int32(np.rint(weights[matrix, 2 * row + 1, column] * inverses[matrix, column]))
                pairs[matrix, row, column] = high << 16 | low & 0xFFFF


@subroutine
def quantize_rows(rows: RowSet, out: Pointer, out_stride: int, scales: Pointer, inverses: Pointer) -> None:
    """Write each row to `out` as int16, and its dequantization scale to `scales`.

    `rows.depth` must be a multiple of `LANES`. `inverses` is scratch memory. It and `scales` must hold the row count
    rounded up to a multiple of `LANES`.
    """
    outputs, has_one_tap = (out, out_stride, scales, inverses), rows.tap_count == 1
    # Loop overhead dominates for short rows, so specialize on constant sizes.
    if has_one_tap and rows.depth == LANES:
        _quantize(RowSet(rows.start, rows.offsets, rows.row_count, rows.taps, ONE, ONE * LANES), *outputs)
    elif has_one_tap and rows.depth == 2 * LANES:
        _quantize(RowSet(rows.start, rows.offsets, rows.row_count, rows.taps, ONE, ONE * 2 * LANES), *outputs)
    else:
        _quantize(rows, *outputs)


@inline
def multiply_quantized(
    rows: RowSet, packed: PackedParameters, offset: int, scales: Any, out: Pointer, batch: MatmulBatch, scratch: Pointer
) -> None:
    """Multiply int16 `rows` with the kernel that the weights were packed for. Only AMX uses `scratch`."""
    weights = create_pointer(packed.weights, np.int16) + offset
    if HAS_AMX:  # noqa: SIM102 (Numba prunes a branch only if its condition is a single constant)
        if packed.is_split:
            return multiply_split(rows, weights, scales, out, batch, reinterpret(scratch, np.int16))
    return multiply(rows, weights, packed.panel_width, scales, out, batch)


@inline
def _quantize(rows: RowSet, out: Pointer, out_stride: int, scales: Pointer, inverses: Pointer) -> None:
    for row in range(rows.row_count):
        squares = splat(0)
        for tap in range(rows.tap_count):
            start = rows.start + (rows.offsets[row] + rows.taps[tap])
            offset = 0
            while offset < rows.depth:
                values = load(start + offset)
                squares += values * values
                offset += LANES
        scales[row] = sum_lanes(squares)
    max_norm = (_MAX_ROW_NORM - math.sqrt(rows.tap_count * rows.depth) / 2) * 0.999
    for row in range(0, rows.row_count, LANES):
        steps = square_root(maximum(load(scales + row), _MIN_SQUARED_NORM)) * (1 / max_norm)
        store(scales + row, steps)
        store(inverses + row, 1 / steps)
    for row in range(rows.row_count):
        inverse, target = splat(inverses[row]), out + row * out_stride
        for tap in range(rows.tap_count):
            start = rows.start + (rows.offsets[row] + rows.taps[tap])
            offset = 0
            while offset < rows.depth:
                store_int16(target + offset, load(start + offset) * inverse)
                offset += LANES
            target += rows.depth
