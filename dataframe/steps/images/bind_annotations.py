"""The steps that bind annotation columns to an image, so that its geometric transforms apply to them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from feedframe.dataframe.plan.column import Role
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.annotations.alignment import require_same_random_transforms, validate_alignment
from feedframe.dataframe.steps.images.annotations.coordinates import create_transformer
from feedframe.dataframe.steps.images.parameters import require_mask_fill, require_number
from feedframe.dataframe.steps.images.transform_nodes import get_image_column
from feedframe.ops.errors import InputError
from feedframe.ops.validation import is_sequence, normalize_names, require_integer


@row_step
def with_boxes[Frame: FrameBase](
    self: Frame,
    image: str,
    boxes: str = "boxes",
    fields: str | Iterable[str] | None = None,
    *,
    min_visibility: float = 0.1,
    transformed: bool = False,
) -> Frame:
    """Bind a column of boxes to `image`, so that every later geometric step transforms them.

    Boxes are clipped to the image. Bind them before `image` is resized or cropped.

    Args:
        image: The image column.
        boxes: A column of (k, 4) xyxy boxes, in pixels.
        fields: Columns with one entry per box, which are filtered with the boxes. The default is "labels", if it
            exists.
        min_visibility: A box is dropped when less than this fraction of its area remains.
        transformed: Declares that the coordinates refer to `image` after its earlier deterministic steps.

    Returns:
        A new frame with the bound column.

    Raises:
        InputError: If `image` already has another box column, or an earlier step transformed it without the boxes.

    Example:
        >>> frame.read_image("path").with_boxes("image", "boxes", ["labels", "scores"])
    """
    plan = self.plan
    for name, column in plan.get_annotation_columns(image).items():
        if column.role == "boxes" and name != boxes:
            raise InputError(f"{image!r} already has the boxes {name!r}; an image can have only one box column")
    min_visibility = require_number("min_visibility", min_visibility, 0, 1)
    # Fields must be filtered with their boxes, so they are rebound with them.
    previous_image = plan.get_column(boxes).image_column
    siblings = plan.get_annotation_columns(previous_image) if previous_image else {}
    inherited = [name for name, column in siblings.items() if column.role == "per-object" and name != boxes]
    plan = bind_annotation(plan, image, boxes, "boxes", transformed, min_visibility=min_visibility)
    for name in (*inherited, *normalize_names({"labels"} & set(self.columns) if fields is None else fields)):
        plan = bind_annotation(plan, image, name, "per-object")
    return self.with_plan(plan)


@row_step
def with_keypoints[Frame: FrameBase](
    self: Frame,
    image: str,
    keypoints: str = "keypoints",
    *,
    flip_pairs: Iterable[tuple[int, int]] | None = None,
    skeleton: Iterable[tuple[int, int]] | None = None,
    transformed: bool = False,
) -> Frame:
    """Bind a column of keypoints to `image`, so that every later geometric step transforms them.

    The center of a pixel is at 0.5. If the image has boxes, an object is dropped with its box.

    Args:
        image: The image column.
        keypoints: A column of shape (objects, points, 2 or 3). A third value is the visibility, which becomes 0
            outside the image.
        flip_pairs: Pairs of point indices that are swapped when the image is mirrored. The default is the
            column's current pairs, such as those of its dataset.
        skeleton: Pairs of point indices that `show` connects, with the same default.
        transformed: As in `with_boxes`.

    Returns:
        A new frame with the bound column.

    Raises:
        InputError: If `flip_pairs` or `skeleton` is invalid, or an earlier step transformed `image` without the
            keypoints.

    Example:
        >>> frame.with_keypoints("image", "keypoints", flip_pairs=[(1, 2), (3, 4)])
    """
    arguments = {"flip_pairs": flip_pairs, "skeleton": skeleton}
    fields = {name: _require_pairs(name, pairs) for name, pairs in arguments.items() if pairs is not None}
    return self.with_plan(bind_annotation(self.plan, image, keypoints, "keypoints", transformed, **fields))


def _require_pairs(name: str, pairs: Any) -> tuple[tuple[int, ...], ...]:
    pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
    if not all(is_sequence(pair) and len(pair) == 2 for pair in pairs):
        raise InputError(f"{name} must hold pairs of point numbers, as in [(1, 2)], but is {pairs}")
    return tuple(tuple(require_integer(f"a point of {name}", index, minimum=0) for index in pair) for pair in pairs)


@row_step
def with_masks[Frame: FrameBase](
    self: Frame,
    image: str,
    masks: str = "masks",
    *,
    per_object: bool = True,
    fill: float | None = None,
    stride: int | None = None,
    refit_boxes: bool | None = None,
) -> Frame:
    """Bind a column of masks to `image`, so that every later geometric step transforms them.

    Masks use nearest-neighbor sampling and retain their dtype. An object's mask is dropped with its box, and
    an object whose mask is empty after a geometric step is dropped. A box that the steps clip, rotate or shear becomes
    the bounds of its mask.

    Args:
        image: The image column.
        masks: A column of (objects, H, W) masks.
        per_object: If false, each row is one (H, W) label or depth map instead.
        fill: The padding value. The default is 255 for integer maps, and 0 for float maps and object masks.
        stride: Yields the masks at 1 / `stride` of the image's resolution, with the sides rounded up. Boxes are still
            refitted at full resolution. The default is the column's current stride, initially 1.
        refit_boxes: If false, the masks neither change boxes nor drop objects. The default is the column's current
            setting, initially true.

    Returns:
        A new frame with the bound column.

    Raises:
        InputError: If `fill` or `stride` is invalid, or an earlier step transformed `image` without the masks.

    Example:
        >>> frame.with_masks("image", "masks", stride=4)
    """
    previous = self.plan.get_column(masks)
    fields = {
        "fill": previous.fill if fill is None else require_mask_fill(fill),
        "refits_boxes": previous.refits_boxes if refit_boxes is None else bool(refit_boxes),
    }
    plan = bind_annotation(self.plan, image, masks, "masks" if per_object else "label-map", False, **fields)
    if stride is not None and require_integer("stride", stride) != previous.mask_stride:
        sizes = get_image_column(plan, "with_masks(stride=)", image).sizes
        assert sizes
        transformer = create_transformer(masks, replace(plan.columns[masks], mask_stride=int(stride)))
        plan = plan.with_columns({masks: transformer.create_column(sizes, "with_masks")})
    return self.with_plan(plan)


@row_step
def with_images[Frame: FrameBase](self: Frame, image: str, *others: str) -> Frame:
    """Bind further images to `image`, so that every later geometric step on `image` transforms them the same way.

    The size of a bound image may be an integer multiple of that of `image`, as for super-resolution. It then retains
    that ratio, and the sizes in later steps refer to `image`. Color steps apply only to the column that they name.

    Args:
        image: The image column that later geometric steps name. It must have the lowest resolution.
        *others: The image columns to bind. Their own annotations follow them.

    Returns:
        A new frame with the bound columns.

    Raises:
        InputError: If a column is not an image column or is bound to another image, or a random step transformed
            only some of them. During iteration, if a size is not a multiple of the size of `image`.

    Example:
        >>> frame.with_images("low", "high").random_crop("low", 48).random_flip("low")
    """
    plan = self.plan
    if not others or image in others:
        raise InputError(f"with_images takes an image column and then the other image columns, not {(image, *others)}")
    for name in (image, *others):
        bound_to = get_image_column(plan, "with_images", name).image_column
        if bound_to != image and bound_to in plan.columns:
            raise InputError(f"{name!r} is already bound to {bound_to!r}; pass {bound_to!r} first to with_images")
        require_same_random_transforms(plan, image, name)
    columns = {name: replace(plan.columns[name], image_column=image) for name in others}
    return self.with_plan(plan.with_columns({image: replace(plan.columns[image], image_column=None), **columns}))


def bind_annotation(plan: Plan, image: str, name: str, role: Role, transformed: bool = False, **fields: Any) -> Plan:
    column = plan.get_column(name)
    if name == image or plan.get_column(image).role != "plain":
        raise InputError(f"pass the image column first and then the annotation column, not {image!r} and {name!r}")
    is_already_bound = (column.role, column.image_column) == (role, image)
    bound = replace(column, role=role, image_column=image, **fields)
    if not is_already_bound or bound.fill != column.fill:  # A mask's `box_polygons` state encodes its `fill`.
        bound = replace(bound, box_polygons=None)
    if bound.is_geometric and not is_already_bound:
        bound = validate_alignment(plan, image, name, bound, transformed)
    return plan.with_columns({name: bound})
