"""Steps that resize entire images."""

from typing import Any

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.parameters import (
    Scheduled,
    create_schedule,
    create_size_schedule,
    is_scheduled,
    require_image_size,
)
from feedframe.dataframe.steps.images.transform_nodes import add_geometric_transform
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.transforms import GeometricTransform, Interpolation, Sizes, create_resize
from feedframe.ops.validation import Size, is_sequence


@row_step
def resize[Frame: FrameBase](
    self: Frame,
    column: str,
    size: Scheduled[Size],
    interpolation: Interpolation = "bilinear",
    *,
    antialias: bool = True,
    align_corners: bool = False,
    into: str | None = None,
) -> Frame:
    """Resize each image.

    "bilinear" and "bicubic" use Pillow's antialiasing filters. "bilinear" is within 1/255 of Pillow. "bicubic" differs
    by up to 30/255 at sharp edges, where Pillow clamps to uint8 between its two passes. Without `antialias`, or
    with `align_corners`, they match torch's `interpolate`, as "nearest" does.

    Args:
        column: The image column.
        size: The output (height, width), one integer for the short side, or a schedule of it by epoch.
        interpolation: "bilinear", "bicubic" (or "cubic"), "area", "nearest" or "nearest-exact".
        antialias: Whether to low-pass filter when downscaling.
        align_corners: If true, the centers of the corner pixels are aligned, and `antialias` is disabled.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.resize("image", 256).center_crop("image", 224)
    """
    transforms.select_filter(interpolation, antialias)
    get_sizes = create_schedule("size", size, _require_size_or_short_side)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        requested = get_sizes(chunk)
        new_sizes, is_short_side = requested[:, :2], requested[:, 2] == 1
        new_sizes[is_short_side] = transforms.scale_to_side(sizes, new_sizes[:, 0], "short")[is_short_side]
        return [create_resize(sizes, new_sizes, interpolation, antialias=antialias, align_corners=align_corners)]

    plan = add_geometric_transform(self.plan, "resize", column, into, get_transforms, is_random=is_scheduled(size))
    return self.with_plan(plan)


@row_step
def letterbox[Frame: FrameBase](self: Frame, column: str, size: Scheduled[Size], *, into: str | None = None) -> Frame:
    """Resize each image to fit `size` with its aspect ratio preserved, centered on gray, as darknet does.

    Sampling is bilinear with aligned corners and no antialiasing, which matches the training of YOLO weights.

    Args:
        column: The image column.
        size: The output (height, width), one integer for a square, or a schedule of it by epoch.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If an argument is out of range, or `column` is not an image column.

    Example:
        >>> frame.letterbox("image", 416)
    """
    get_sizes = create_size_schedule(size)

    def get_transforms(chunk: Chunk, sizes: Sizes) -> list[GeometricTransform]:
        return transforms.create_letterbox(sizes, get_sizes(chunk))

    plan = add_geometric_transform(self.plan, "letterbox", column, into, get_transforms, is_random=is_scheduled(size))
    return self.with_plan(plan)


def _require_size_or_short_side(name: str, size: Any) -> tuple[int, int, bool]:
    return *require_image_size(name, size), not is_sequence(size)
