"""Geometric transforms, vectorized over images.

Coordinates are continuous: pixel i covers [i, i + 1). Sizes are (height, width), and matrices act on (x, y, 1).
A projective matrix gives (x * w, y * w, w), and is scaled so that w is positive inside the image.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.ops.compiler.jit import kernel
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.validation import require_choice

Sizes = NDArray[np.int64]
Matrices = NDArray[np.float64]
Interpolation = Literal["nearest", "nearest-exact", "bilinear", "area", "cubic", "bicubic"]

_CORNER_OFFSET = 1e-6
"""Moves a sample from a pixel's corner into that pixel, so that a fused flip cannot select the adjacent one."""


@dataclass(frozen=True, eq=False)
class GeometricTransform:
    """Maps each image to an output canvas."""

    forward: Matrices
    """Maps input coordinates to output coordinates. Applied to annotations."""
    sampling: Matrices
    """Maps output coordinates to input sample coordinates: the inverse of `forward`, up to filter conventions."""
    sizes: Sizes
    filters: NDArray[np.int64] | Filter = Filter.COPY
    crops: bool = False
    """Whether part of an input may fall outside the output canvas."""
    needs_padding: bool = False
    """Whether the output canvas may extend beyond the input."""
    fill: float | None = None
    """The padding value on the 0..1 scale, or None for the default gray."""
    sigmas: NDArray[np.float64] | None = None
    """The standard deviations for `Filter.GAUSSIAN`."""
    requires_box_centers: NDArray[np.bool_] | None = None
    """Per image, whether a box is dropped unless its center is inside the output canvas."""

    def create_mask_transform(self, row_indices: NDArray[np.int64]) -> GeometricTransform:
        """Return the transform for masks, where mask i belongs to image `row_indices[i]`. Padding is 0."""
        is_resampled = np.broadcast_to(self.filters != Filter.COPY, len(self.sizes))[row_indices]
        forward, sampling = self.forward[row_indices], np.linalg.inv(self.forward)[row_indices]
        sizes, filters = self.sizes[row_indices], is_resampled * Filter.LABEL
        return GeometricTransform(forward, sampling, sizes, filters, self.crops, self.needs_padding, fill=0)


def create_axis_matrices(scales: ArrayLike, shifts: ArrayLike) -> Matrices:
    """Return matrices for `position * scale + shift`. `scales` and `shifts` are (y, x) per image."""
    scales, shifts = np.asarray(scales), np.asarray(shifts)
    matrices = np.zeros((len(scales if scales.ndim == 2 else shifts), 9))
    matrices[:, 4::-4] = scales
    matrices[:, 5:1:-3] = shifts
    matrices[:, 8] = 1
    return matrices.reshape(-1, 3, 3)


def compose(first: NDArray[np.float64], second: Matrices) -> NDArray[np.float64]:
    """Return `first[i] @ second[i]` for (rows, ..., 3) and (rows, 3, 3). NumPy is slow for many small products."""
    if len(first) != len(second) or first.shape[-1] != 3 or second.shape[1:] != (3, 3):
        raise ValueError(f"cannot compose matrices of shapes {first.shape} and {second.shape}")
    result = np.array(first, np.float64, order="C")
    if result.size:
        _compose_in_place(result.reshape(len(first), -1, 3), np.require(second, np.float64, ["C", "W"]))
    return result


@kernel
def _compose_in_place(rows: NDArray[np.float64], matrices: Matrices) -> None:
    for image in range(rows.shape[0]):
        for row in range(rows.shape[1]):
            a, b, c = rows[image, row, 0], rows[image, row, 1], rows[image, row, 2]
            for column in range(3):
                partial_sum = a * matrices[image, 0, column] + b * matrices[image, 1, column]
                rows[image, row, column] = partial_sum + c * matrices[image, 2, column]


def are_projective(matrices: Matrices) -> NDArray[np.bool_]:
    return np.asarray((matrices[..., 2, 0] != 0) | (matrices[..., 2, 1] != 0) | (matrices[..., 2, 2] != 1))


def compute_source_steps(sampling: Matrices) -> NDArray[np.float64]:
    """Return the number of source pixels per output pixel, along the source's x and y axes.

    It varies across the image of a projective matrix, which counts as 1: neither a downscale nor an upscale.
    """
    steps: NDArray[np.float64] = np.hypot(sampling[..., :2, 0], sampling[..., :2, 1])
    steps[are_projective(sampling)] = 1
    return steps


def select_filter(interpolation: str, antialias: bool) -> Filter:
    filters = {
        "nearest": Filter.NEAREST,
        "nearest-exact": Filter.NEAREST,
        "bilinear": Filter.ANTIALIASED_LINEAR if antialias else Filter.LINEAR,
        "area": Filter.AREA,
        "cubic": Filter.ANTIALIASED_CUBIC if antialias else Filter.CUBIC,
        "bicubic": Filter.ANTIALIASED_CUBIC if antialias else Filter.CUBIC,
    }
    require_choice("interpolation", interpolation, filters)
    return filters[interpolation]


def create_resize(
    input_sizes: Sizes,
    output_sizes: ArrayLike,
    interpolation: Interpolation = "bilinear",
    *,
    antialias: bool = True,
    align_corners: bool = False,
) -> GeometricTransform:
    sizes = np.full_like(input_sizes, output_sizes)
    steps: NDArray[Any] = input_sizes / sizes
    shifts: Any = 0
    if align_corners:
        steps = np.where(sizes > 1, (input_sizes - 1) / np.maximum(sizes - 1, 1), 0)
    if align_corners or interpolation == "nearest":
        # The first output pixel samples the first source pixel's center or, for "nearest", its corner.
        shifts = (0.5 if align_corners else _CORNER_OFFSET) - steps / 2
    is_resized = (sizes != input_sizes).any(axis=1)
    filters = is_resized * select_filter(interpolation, antialias and not align_corners)
    sampling = create_axis_matrices(np.where(is_resized[:, None], steps, 1), is_resized[:, None] * shifts)
    return GeometricTransform(create_axis_matrices(sizes / input_sizes, 0), sampling, sizes, filters)


def scale_to_side(sizes: Sizes, length: ArrayLike, side: Literal["short", "long"]) -> Sizes:
    """Scale `sizes` so that the short or long side equals `length`. The other side is rounded down."""
    lengths = sizes.min(axis=1) if side == "short" else sizes.max(axis=1)
    return np.maximum(sizes * np.reshape(length, (-1, 1)) // lengths[:, None], 1)  # type: ignore[no-any-return]


def create_flip(sizes: Sizes, is_flipped: NDArray[np.bool_]) -> GeometricTransform:
    """`is_flipped` is (rows, 2): whether the y axis and the x axis of each image are reversed."""
    matrices = create_axis_matrices(1 - 2 * is_flipped, sizes * is_flipped)
    return GeometricTransform(matrices, matrices, sizes)


def create_quarter_turns(sizes: Sizes, turn_counts: NDArray[np.int64]) -> GeometricTransform:
    """Rotate each image counterclockwise by its `turn_counts` times 90 degrees, without resampling."""
    linear = np.rint(create_rotation_matrices(90 * turn_counts.astype(np.float64)))
    output_sizes = np.where(turn_counts[:, None] % 2, sizes[:, ::-1], sizes)
    forward = create_centered_matrices(linear, sizes, output_sizes)
    return GeometricTransform(forward, create_centered_matrices(linear.mT, output_sizes, sizes), output_sizes)


def create_blur(sizes: Sizes, sigmas: NDArray[np.float64]) -> GeometricTransform:
    """Create a Gaussian blur. Rows whose sigma is 0 are unchanged."""
    identity = create_axis_matrices(np.ones_like(sizes), 0)
    return GeometricTransform(identity, identity, sizes, (sigmas > 0) * Filter.GAUSSIAN, sigmas=sigmas)


def create_warp(forward: Matrices, sizes: Sizes, filter_kind: Filter, fill: float | None = None) -> GeometricTransform:
    """Create an affine or projective transform. Rows that are only translated by integers are not resampled."""
    is_aligned = (np.abs(forward - np.rint(forward)) < 1e-12).all(axis=(1, 2))
    is_aligned &= (forward[:, :2, :2] == np.eye(2)).all(axis=(1, 2))
    sampling, filters = np.linalg.inv(forward), ~is_aligned * filter_kind
    return GeometricTransform(forward, sampling, sizes, filters, crops=True, needs_padding=True, fill=fill)


def create_centered_matrices(linear: Matrices, sizes: Sizes, output_sizes: Sizes, shifts: ArrayLike = 0) -> Matrices:
    """Extend the 2x2 matrices `linear` to map each input center to the output center plus `shifts` (x, y)."""
    forward = np.zeros((len(sizes), 3, 3))
    forward[:, :2, :2], forward[:, 2, 2] = linear, 1
    mapped_centers = (linear * sizes[:, None, ::-1]).sum(axis=2) / 2
    forward[:, :2, 2] = output_sizes[:, ::-1] / 2 + np.asarray(shifts) - mapped_centers
    return forward


def create_perspective_matrices(extents: NDArray[np.int64], corners: NDArray[np.float64]) -> Matrices:
    """Return matrices that map each rectangle from (0, 0) to `extents` (x, y) onto a convex quadrilateral.

    `corners` is (rows, 4, 2): the (x, y) of the top-left, top-right, bottom-right and bottom-left corner.
    """
    origin, right, opposite, bottom = np.pad(corners, ((0, 0), (0, 0), (0, 1)), constant_values=1).transpose(1, 0, 2)
    # In homogeneous coordinates, the images of a rectangle's diagonals have equal sums.
    weights = np.linalg.solve(np.stack([right, bottom, -opposite], axis=2), origin[..., None])
    x_axes, y_axes = weights[:, 0] * right - origin, weights[:, 1] * bottom - origin
    return np.stack([x_axes / extents[:, :1], y_axes / extents[:, 1:], origin], axis=2)


def create_rotation_matrices(degrees: NDArray[np.float64]) -> Matrices:
    """Return 2x2 matrices that rotate an image counterclockwise."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack([cosine, sine, -sine, cosine], axis=1).reshape(-1, 2, 2)


def create_shear_matrices(x_shear: ArrayLike, y_shear: ArrayLike) -> Matrices:
    """Return 2x2 matrices that add `x_shear * y` to x and `y_shear * x` to y."""
    return np.stack(np.broadcast_arrays(1.0, x_shear, y_shear, 1.0), axis=1).reshape(-1, 2, 2)


def create_crop(input_sizes: Sizes, corners: Sizes, size: ArrayLike, fill: float | None = None) -> GeometricTransform:
    """Crop at the integer top-left `corners` (y, x). Regions outside an image are padded with `fill`."""
    sizes = np.full_like(input_sizes, size)
    needs_padding = bool(np.minimum(corners, input_sizes - corners - sizes).min(initial=0) < 0)
    forward, sampling = create_axis_matrices(1, -corners), create_axis_matrices(1, corners)
    return GeometricTransform(forward, sampling, sizes, crops=True, needs_padding=needs_padding, fill=fill)


def create_letterbox(input_sizes: Sizes, size: ArrayLike) -> list[GeometricTransform]:
    """Create darknet's letterbox: a bilinear resize with aligned corners to fit `size`, centered on gray."""
    output_sizes = np.full_like(input_sizes, size)
    (height, width), (output_height, output_width) = input_sizes.T, output_sizes.T
    y_scale, x_scale = np.divide(output_sizes, input_sizes, dtype=np.float32).T
    scaled_sizes = np.empty_like(input_sizes)
    scaled_sizes[:, 0] = np.where(x_scale < y_scale, np.maximum(height * output_width // width, 1), output_height)
    scaled_sizes[:, 1] = np.where(x_scale < y_scale, output_width, np.maximum(width * output_height // height, 1))
    corners = (output_sizes - scaled_sizes) // 2
    forward, sampling = create_axis_matrices(1, corners), create_axis_matrices(1, -corners)
    padding = GeometricTransform(forward, sampling, output_sizes, needs_padding=True)
    return [create_resize(input_sizes, scaled_sizes, align_corners=True), padding]
