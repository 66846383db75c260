"""Resizes NumPy arrays with the rendering kernel."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import Interpolation, create_resize
from feedframe.ops.image.recipe import Recipe, as_pixels
from feedframe.ops.rendering.cpu_renderer import require_renderable
from feedframe.ops.runtime.thread_pool import map_in_parallel

_MIN_PARALLEL_VALUE_COUNT = 1 << 20


def interpolate(
    images: ArrayLike,
    size: tuple[int, int],
    mode: Interpolation = "bilinear",
    *,
    align_corners: bool = False,
    antialias: bool = False,
) -> NDArray[Any]:
    """Resize an image or a batch of images.

    The modes and their defaults match `torch.nn.functional.interpolate`, except that "area" weights partially
    covered pixels exactly.

    Args:
        images: An HW or HWC image, or an NHWC batch.
        size: The output (height, width).
        mode: "nearest", "nearest-exact", "bilinear", "area" or "bicubic" (or "cubic").
        align_corners: Whether the centers of the corner pixels of the input and the output coincide.
        antialias: Whether "bilinear" and "bicubic" widen their filter when downscaling. Ignored with `align_corners`.

    Returns:
        An array with the axes of `images`. uint8 input gives uint8, and any other dtype gives float32.

    Raises:
        InputError: If `images` is not a real-valued array with 2 to 4 axes, or `size` or `mode` is invalid.

    Example:
        >>> interpolate([[0.0, 1.0]], (1, 4)).tolist()
        [[0.0, 0.25, 0.75, 1.0]]
    """
    array = np.asarray(images)
    if not 2 <= array.ndim <= 4 or array.dtype.kind not in "biuf":
        raise InputError(f"images must be a real-valued HW, HWC or NHWC array, not {array.dtype} {array.shape}")
    try:
        height, width = map(operator.index, size)
    except TypeError, ValueError:
        height = width = 0
    if min(height, width) < 1:
        raise InputError(f"size must be (height, width), both at least 1, but is {size!r}")
    stack = array if array.ndim == 4 else array[None]
    stack = as_pixels(stack if stack.dtype == np.uint8 else stack.astype(np.float32, copy=False), 1)
    require_renderable(height, width)
    recipe = Recipe.from_stack(stack)
    resize = create_resize(recipe.sizes, (height, width), mode, antialias=antialias, align_corners=align_corners)
    recipe = recipe.apply_transform(resize)
    resized = np.empty((len(stack), height, width, stack.shape[3]), stack.dtype)
    is_large = stack.size > _MIN_PARALLEL_VALUE_COUNT
    slices = [slice(index, index + 1) for index in range(len(stack))] if is_large else [slice(None)]
    map_in_parallel(lambda rows: recipe.take(rows).render(resized[rows], "NHWC"), slices, should_parallelize=is_large)
    return resized if array.ndim == 4 else resized.reshape(height, width, *array.shape[2:])
