"""The memory layout of activations.

The layout is NHWC, so that a vector holds adjacent channels and kernels need no shuffles. Each image has a border of
zeros, and its channels are zero-padded to a multiple of the vector width, so that reads need no bounds checks. Kernels
write only the interior, which preserves the zeros.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline
from feedframe.ops.compiler.pointers import create_pointer
from feedframe.ops.compiler.simd import LANES, Pointer
from feedframe.ops.runtime.memory import allocate_aligned_zeros, get_address, round_up


class Grid(NamedTuple):
    """The descriptor of a feature map that kernels receive. Strides are in elements."""

    address: int
    image_count: int
    height: int
    width: int
    channel_count: int
    image_stride: int
    row_stride: int
    pixel_stride: int


@inline
def compute_pixel_offset(grid: Grid, image: int, y: int, x: int) -> int:
    return image * grid.image_stride + y * grid.row_stride + x * grid.pixel_stride


@inline
def get_pixel_pointer(grid: Grid, image: int, y: int, x: int) -> Pointer:
    return create_pointer(grid.address, np.float32) + compute_pixel_offset(grid, image, y, x)


class Border(NamedTuple):
    """The number of zeros that a layer reads before and after each row and column."""

    before: int = 0
    after: int = 0


NO_BORDER = Border()


class FeatureMap:
    def __init__(self, storage: NDArray[Any], channel_count: int, border: Border) -> None:
        _, height, width, _ = storage.shape
        self.storage, self.border = storage, border
        ys, xs = slice(border.before, height - border.after), slice(border.before, width - border.after)
        self.values = storage[:, ys, xs, :channel_count]
        strides = (stride // storage.itemsize for stride in storage.strides[:3])
        self.grid = Grid._make((get_address(self.values), *self.values.shape, *strides))

    @classmethod
    def zeros(
        cls, shape: tuple[int, int, int, int], border: Border, *, is_unpadded: bool = False, dtype: type = np.float32
    ) -> FeatureMap:
        """Allocate a map. If `is_unpadded`, its channels are not padded, and only direct and RGB convolutions can read
        it.
        """
        image_count, height, width, channel_count = shape
        margin = border.before + border.after
        padded_count = channel_count if is_unpadded else round_up(channel_count, LANES)
        storage = allocate_aligned_zeros((image_count, height + margin, width + margin, padded_count), dtype)
        return cls(storage, channel_count, border)

    def __getitem__(self, images: slice) -> FeatureMap:
        return FeatureMap(self.storage[images], self.grid.channel_count, self.border)

    def view_channels(self, start: int, count: int) -> FeatureMap:
        """Return a view of `count` channels. The range must be vector-aligned, except at the last channel."""
        if start % LANES or (count % LANES and start + count != self.grid.channel_count):
            raise ValueError(f"channels {start}:{start + count} of {self.grid} are not vector-aligned")
        return FeatureMap(self.storage[..., start:], count, self.border)

    def validate_layout(
        self, shape: tuple[Any, ...], border: Border = NO_BORDER, *, is_padded: bool = True, dtype: type = np.float32
    ) -> None:
        """Raise `ValueError` if a kernel that expects this layout would access the map out of bounds."""
        has_border = self.border.before >= border.before and self.border.after >= border.after
        has_vectors = self.grid.pixel_stride % LANES == 0
        has_shape_and_dtype = (self.values.shape, self.values.dtype) == (shape, np.dtype(dtype))
        if not has_shape_and_dtype or not has_border or (is_padded and not has_vectors):
            raise ValueError(f"expected a feature map of shape {shape} with {border}, got {self.grid}")
