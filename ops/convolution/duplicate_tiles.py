"""Skips the computation of uniform areas, such as letterbox padding, where equal inputs give identical outputs."""

from feedframe.ops.compiler.jit import inline
from feedframe.ops.compiler.pointers import load, store
from feedframe.ops.compiler.simd import LANES, Pointer


@inline
def is_duplicate_tile(start: Pointer, distance: int, row_count: int, row_stride: int, length: int) -> bool:
    """Return whether each of the rows equals the data `distance` elements before it."""
    middle = row_count // 2 * row_stride + length // 2
    if start[middle] != start[middle - distance]:  # In natural images, this comparison nearly always differs.
        return False
    for row in range(row_count):
        current, previous, differs = start + row * row_stride, start + (row * row_stride - distance), False
        for index in range(length):
            differs |= current[index] != previous[index]
        if differs:
            return False
    return True


@inline
def copy_duplicate_pixels(start: Pointer, distance: int, count: int, pixel_stride: int, channel_count: int) -> None:
    """Fill `count` consecutive pixels with the data `distance` elements before each."""
    for _ in range(count):
        channel = 0
        while channel < channel_count:
            store(start + channel, load(start + (channel - distance)))
            channel += LANES
        start += pixel_stride
