"""Renders an axis-aligned layer into a band: resample vertically, transpose, then resample horizontally."""

from typing import NamedTuple, cast

import numpy as np

from feedframe.ops.compiler.jit import inline, subroutine
from feedframe.ops.compiler.pointers import create_pointer, load, load_first, prefetch, reinterpret, store, transpose
from feedframe.ops.compiler.simd import LANES, Pointer, Vector, get_lane_indices, prevent_folding, select_less, splat
from feedframe.ops.rendering.layer import LayerGeometry, blend_over
from feedframe.ops.rendering.taps import Axis, compute_taps, count_taps

STRIP = 256
"""The number of elements per row in one vertical pass. `LANES` such rows fit in the L1 cache."""
_TWO, _THREE, _FOUR = cast(list[int], np.arange(2, 5))
"""The tap counts that get unrolled loops. For Python's literals, Numba would type a function once for each."""


class _Taps(NamedTuple):
    starts: Pointer
    weights: Pointer
    size: int


@inline
def _view_taps(tables: Pointer, filter_kind: int, axis: Axis) -> _Taps:
    return _Taps(reinterpret(tables, np.int32), tables + axis.end, count_taps(filter_kind, axis))


@inline
def _view_tables(tables: Pointer, layer: LayerGeometry) -> tuple[_Taps, _Taps]:
    x_taps = _view_taps(tables, layer.filter, layer.x_axis)
    return x_taps, _view_taps(x_taps.weights + layer.x_axis.end * x_taps.size, layer.filter, layer.y_axis)


@subroutine
def fill_tables(layer: LayerGeometry, tables: Pointer) -> None:
    x_taps, y_taps = _view_tables(tables, layer)
    compute_taps(layer.filter, layer.x_axis, 1.0, x_taps.starts, x_taps.weights)
    compute_taps(layer.filter, layer.y_axis, 1.0 if layer.is_float else 1 / 255, y_taps.starts, y_taps.weights)


@inline
def _blend_rows(
    source: Pointer, stride: int, lookahead: int, weights: Pointer, tap_count: int, length: int, output: Pointer
) -> int:
    """Write the weighted sum of `tap_count` rows in groups of four vectors, and return the number of elements."""
    offset = 0
    while offset + 4 * LANES <= length:
        a = b = c = d = splat(0)
        row = source + offset
        for tap in range(tap_count):
            weight = splat(weights[tap])
            a += weight * load(row)
            b += weight * load(row + LANES)
            c += weight * load(row + 2 * LANES)
            d += weight * load(row + 3 * LANES)
            if 2 * tap < tap_count:
                prefetch(row + lookahead)
            row += stride
        store(output + offset, a)
        store(output + (offset + LANES), b)
        store(output + (offset + 2 * LANES), c)
        store(output + (offset + 3 * LANES), d)
        offset += 4 * LANES
    return offset


@inline
def _blend_row_ends(
    source: Pointer, stride: int, weights: Pointer, tap_count: int, span: range, output: Pointer
) -> None:
    for start in range(span.start, span.stop, LANES):
        total, offset = splat(0), max(0, min(start, span.stop - LANES))  # An overlap is faster than a masked load.
        for tap in range(tap_count):
            row = source + (tap * stride + offset)
            total += weights[tap] * (load(row) if span.stop >= LANES else load_first(row, span.stop))
        store(output + offset, total)


@subroutine
def _resample_y(
    source: Pointer, stride: int, length: int, y_taps: _Taps, rows: tuple[int, ...], scratch: Pointer, columns: Pointer
) -> None:
    """Write one vector to `columns` for each of `length` source row elements, plus up to `LANES` of padding."""
    top, start_row, end_row, last_row = rows
    for offset in range(0, length, STRIP):
        count = min(STRIP, length - offset)
        for y in range(start_row, end_row):
            start, weights = source + (y_taps.starts[y] * stride + offset), y_taps.weights + y * y_taps.size
            lookahead = (y_taps.starts[min(y + LANES, last_row)] - y_taps.starts[y]) * stride  # To the next band.
            tap_count, output = y_taps.size - (weights[y_taps.size - 1] == 0), scratch + (y - top) * STRIP
            if tap_count == 2:
                end = _blend_rows(start, stride, lookahead, weights, _TWO, count, output)
            elif tap_count == 3:
                end = _blend_rows(start, stride, lookahead, weights, _THREE, count, output)
            elif tap_count == 4:
                end = _blend_rows(start, stride, lookahead, weights, _FOUR, count, output)
            else:
                end = _blend_rows(start, stride, lookahead, weights, tap_count, count, output)
            _blend_row_ends(start, stride, weights, tap_count, range(end, count), output)
        for element in range(0, count, LANES):
            transpose(scratch + element, STRIP, columns + (offset + element) * LANES, LANES)


@inline
def _blend_pixel(target: Pointer, values: Vector, outside_mask: Vector, opacity: float) -> None:
    background = load(target)
    store(target, prevent_folding(select_less(0, outside_mask, background, blend_over(background, values, opacity))))


@inline
def _filter_rgb(column: Pointer, weights: Pointer, tap_count: int) -> tuple[Vector, Vector, Vector]:
    red = green = blue = splat(0)
    for tap in range(tap_count):
        weight = splat(weights[tap])
        red += weight * load(column)
        green += weight * load(column + LANES)
        blue += weight * load(column + 2 * LANES)
        column += 3 * LANES
    return red, green, blue


@inline
def _resample_opaque_rgb(columns: Pointer, x_taps: _Taps, tap_count: int, x_axis: Axis, band: Pointer) -> None:
    for x in range(x_axis.start, x_axis.end):
        rgb = _filter_rgb(columns + x_taps.starts[x] * 3 * LANES, x_taps.weights + x * tap_count, tap_count)
        for channel in range(3):
            store(band + (3 * x + channel) * LANES, rgb[channel])


@subroutine
def render_axis_aligned(
    layer: LayerGeometry, tables: Pointer, width: int, channel_count: int, top: int, band: Pointer, scratch: Pointer
) -> None:
    x_axis, start_row, end_row = layer.x_axis, max(top, layer.y_axis.start), min(top + LANES, layer.y_axis.end)
    x_taps, y_taps = _view_tables(tables, layer)
    ends = x_taps.starts[x_axis.start], x_taps.starts[x_axis.end - 1]
    leftmost = min(ends)
    length = (max(ends) + x_taps.size - leftmost) * channel_count
    is_opaque = end_row - start_row == LANES and layer.opacity == 1
    # The horizontal pass is skipped if it would be the identity.
    is_identity = x_taps.size == 1 and length == width * channel_count and x_axis.scale == 1
    is_direct = is_opaque and is_identity and x_axis.start == 0 and x_axis.end == width
    columns, rows = band if is_direct else scratch + LANES * STRIP, (top, start_row, end_row, layer.y_axis.end - 1)
    if layer.is_float:
        float_source = create_pointer(layer.address, np.float32) + leftmost * channel_count
        _resample_y(float_source, layer.row_bytes // 4, length, y_taps, rows, scratch, columns)
    else:
        byte_source = create_pointer(layer.address, np.uint8) + leftmost * channel_count
        _resample_y(byte_source, layer.row_bytes, length, y_taps, rows, scratch, columns)
    if is_direct:
        return

    pixel_stride = channel_count * LANES
    columns += -leftmost * pixel_stride
    if is_opaque and channel_count == 3:
        if x_taps.size == 2:
            _resample_opaque_rgb(columns, x_taps, _TWO, x_axis, band)
        elif x_taps.size == 3:
            _resample_opaque_rgb(columns, x_taps, _THREE, x_axis, band)
        elif x_taps.size == 4:
            _resample_opaque_rgb(columns, x_taps, _FOUR, x_axis, band)
        else:
            _resample_opaque_rgb(columns, x_taps, x_taps.size, x_axis, band)
        return
    # Positive in the lanes of rows outside start_row:end_row.
    outside_mask = (get_lane_indices() - (start_row - top)) * (get_lane_indices() - (end_row - 1 - top))
    for x in range(x_axis.start, x_axis.end):
        column, weights = columns + x_taps.starts[x] * pixel_stride, x_taps.weights + x * x_taps.size
        target = band + x * pixel_stride
        if channel_count == 3:
            rgb = _filter_rgb(column, weights, x_taps.size)
            for channel in range(3):
                _blend_pixel(target + channel * LANES, rgb[channel], outside_mask, layer.opacity)
        else:
            for channel in range(0, pixel_stride, LANES):
                total = splat(0)
                for tap in range(x_taps.size):
                    total += weights[tap] * load(column + (tap * pixel_stride + channel))
                _blend_pixel(target + channel, total, outside_mask, layer.opacity)
