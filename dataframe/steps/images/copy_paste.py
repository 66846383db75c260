"""The `copy_paste` step, which pastes the objects of a partner image along their masks."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.annotations.coordinates import create_transformer
from feedframe.dataframe.steps.images.annotations.masks import find_foreground
from feedframe.dataframe.steps.images.mix import require_equal_sizes
from feedframe.dataframe.steps.images.mix_sampler import MixGroup, MixSampler
from feedframe.dataframe.steps.images.parameters import Scheduled, create_schedule, require_number
from feedframe.dataframe.values.column_values import Ragged, Values, as_ragged, as_recipe, to_rows
from feedframe.ops.counter_rng import generate_uniform
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.rasterization import compute_mask_bounds
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image.recipe import Recipe

_OPERATION = "copy_paste"
_OCCLUDED = 1
"""COCO's visibility of a keypoint that is labeled but covered."""

type _Array = NDArray[Any]
type _Flags = NDArray[np.bool_]


class _Paste(NamedTuple):
    """The result for one row and its partner."""

    stencil: _Flags
    """(H, W): the pixels that come from the partner."""
    window: tuple[slice, slice]
    """The bounds of `stencil`."""
    is_retained: _Flags
    """Per object of the row, whether it remains visible."""
    is_pasted: _Flags
    """Per object of the partner, whether it is pasted."""
    boxes: _Array
    masks: _Array


@row_step
def copy_paste[Frame: FrameBase](
    self: Frame, column: str, *, fraction: Scheduled[float] = 0.5, max_overlap: float = 1.0, p: Scheduled[float] = 1.0
) -> Frame:
    """Paste random objects of a partner image of the same size onto each image, along their masks.

    An object that they cover loses those pixels of its mask, and its box shrinks to the rest. It is dropped if less
    than the `min_visibility` of `with_boxes` remains. The visibility of a covered keypoint is at most 1. Label maps
    take the partner's values in the pasted pixels. The step needs pixels, so call it after the geometric steps.

    Args:
        column: The image column, which must have boxes and object masks.
        fraction: The probability that each of the partner's objects is pasted, or a schedule of it by epoch.
        max_overlap: An object is not pasted if its box would cover more than this fraction of any box in the row.
            Ultralytics uses 0.3.
        p: The probability that the step applies to a row, or a schedule of it by epoch.

    Returns:
        A new frame in which each row has its remaining objects, followed by the pasted ones.

    Raises:
        InputError: If an argument is out of range, or the image lacks boxes or masks. During iteration, if the image
            sizes differ.

    Example:
        >>> frame.shuffle().random_resized_crop("image", 640).copy_paste("image", p=0.5)
    """
    sampler, annotations = MixSampler(self, _OPERATION, column, 2, p), self.plan.get_annotation_columns(column)
    get_fractions = create_schedule("fraction", fraction, partial(require_number, high=1))
    max_overlap = require_number("max_overlap", max_overlap, 0, 1)
    boxes_name, masks_name = (_find_single_column(column, annotations, role) for role in ("boxes", "masks"))
    box_column, mask_column = annotations[boxes_name], annotations[masks_name]

    def get_transforms(chunk: Chunk, group: MixGroup, sizes: Sizes) -> list[GeometricTransform]:
        require_equal_sizes(_OPERATION, sizes)
        return [transforms.create_crop(sizes, np.zeros_like(sizes), sizes)]

    def compute_pastes(chunk: Chunk, group: MixGroup, _: Any, box_values: Values, masks: list[_Array]) -> list[_Paste]:
        boxes = [row.astype(np.float32).reshape(-1, 4) for row in to_rows(as_ragged(box_values))]
        _require_object_counts(masks_name, masks, list(map(len, boxes)))
        if len(dtypes := {str(row.dtype) for row in masks if len(row)}) > 1:
            raise InputError(f"cannot mix images whose {masks_name!r} are {sorted(dtypes)}; convert them with map")
        seeds = (group.random_values[:, 0] * 2.0**53).astype(np.int64)
        uniform = generate_uniform(0, [seeds], max(map(len, boxes)))
        selections = uniform < (get_fractions(chunk) * group.is_applied)[:, None]
        pastes = []
        for index, is_selected in zip(range(0, len(boxes), 2), selections, strict=True):
            pair = slice(index, index + 2)
            is_pasted = is_selected[: len(boxes[index + 1])] & (_compute_max_overlaps(*boxes[pair]) <= max_overlap)
            pastes.append(_paste_objects(boxes[pair], masks[pair], is_pasted, box_column, mask_column))
        return pastes

    def gather_annotation(name: str) -> Node:
        assert sampler.image.sizes
        return sampler.gather_group_values(_get_full_resolution_node(name, annotations[name], sampler.image.sizes))

    transform_node = sampler.create_transform_node(get_transforms)
    inputs = sampler.group_node, transform_node, gather_annotation(boxes_name), gather_annotation(masks_name)
    pastes = Node(NodeKind.COMPUTE, _OPERATION, compute_pastes, inputs)
    output_sizes = Node(NodeKind.COMPUTE, _OPERATION, lambda _, sizes: sizes[::2], (sampler.sizes,))

    def create_column(name: str, annotation: Column) -> Column:
        if name == boxes_name:
            node = Node(NodeKind.COMPUTE, _OPERATION, _get_boxes, (pastes,))
        elif name == masks_name:
            node = Node(NodeKind.COMPUTE, _OPERATION, _get_masks, (pastes,))
        else:
            merge = partial(_merge_objects, name, annotation.role == "keypoints")
            compute = _paste_pixels if annotation.role == "label-map" else merge
            node = Node(NodeKind.COMPUTE, _OPERATION, compute, (pastes, gather_annotation(name)))
        result = replace(annotation, node=node, box_polygons=None, mask_sources=())
        return result if result.mask_stride == 1 else _apply_stride(name, result, output_sizes)

    images = sampler.gather_group_values(sampler.image.node, lambda values, _: to_rows(as_recipe(values)))
    image_node = Node(NodeKind.COMPUTE, _OPERATION, _paste_images, (pastes, images))
    plan = sampler.build_plan(image_node, transform_node, {})  # This rejects unsupported columns.
    return self.with_plan(plan.with_columns({name: create_column(name, value) for name, value in annotations.items()}))


def _find_single_column(image_name: str, annotations: dict[str, Column], role: str) -> str:
    names = [name for name, column in annotations.items() if column.role == role]
    if len(names) != 1:
        advice = "drop the others" if names else f"call with_{role} first"
        advice += ", or open the dataset with masks=True" if role == "masks" and not names else ""
        raise InputError(f"{_OPERATION} needs one column of {role}, but {image_name!r} has {names or 'none'}; {advice}")
    return names[0]


def _get_full_resolution_node(name: str, column: Column, sizes: Node) -> Node:
    """Return a node of the column's values at stride 1. They pass through its state, which validates them."""
    if column.box_polygons and column.mask_stride == 1:
        return column.node
    return _apply_stride(name, replace(column, mask_stride=1), sizes).node


def _apply_stride(name: str, column: Column, sizes: Node) -> Column:
    return create_transformer(name, column).create_column(sizes, _OPERATION)


def _require_object_counts(name: str, rows: list[_Array], box_counts: list[int]) -> None:
    for row, box_count in zip(rows, box_counts, strict=True):
        if len(row) != box_count:
            raise InputError(f"a row has {box_count} boxes, but {len(row)} entries in {name!r}")


def _compute_max_overlaps(boxes: _Array, partner_boxes: _Array) -> _Array:
    """Return, for each of `partner_boxes`, the largest fraction of one of `boxes` that it covers."""
    sides = np.minimum(partner_boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(partner_boxes[:, None, :2], boxes[:, :2])
    areas = np.maximum((boxes[:, 2:] - boxes[:, :2]).prod(axis=1), 1e-9)
    return np.asarray((np.maximum(sides, 0).prod(axis=2) / areas).max(axis=1, initial=0))


def _paste_objects(
    boxes: list[_Array], masks: list[_Array], is_pasted: _Flags, box_column: Column, mask_column: Column
) -> _Paste:
    """`boxes` and `masks` hold the row's arrays and then its partner's."""
    object_count, pasted_masks = len(masks[0]), masks[1][is_pasted]
    stencil = np.logical_or.reduce(find_foreground(mask_column, pasted_masks))
    left, top, right, bottom = compute_mask_bounds(stencil[None])[0].tolist()
    window = slice(top, bottom), slice(left, right)
    all_boxes = np.concatenate([boxes[0], boxes[1][is_pasted]])
    all_masks = _concatenate_objects(masks[0], pasted_masks)
    is_retained = np.ones(len(all_masks), bool)
    overlaps = find_foreground(mask_column, masks[0][:, *window]) & stencil[window]
    for index in np.flatnonzero(overlaps.any(axis=(1, 2))).tolist():
        all_masks[index][window][overlaps[index]] = 0
        if mask_column.refits_boxes:
            remainder = find_foreground(mask_column, all_masks[index : index + 1])
            area, covered_area = np.count_nonzero(remainder), np.count_nonzero(overlaps[index])
            is_retained[index] = area > 0 and area >= box_column.min_visibility * (area + covered_area)
            all_boxes[index] = compute_mask_bounds(remainder)[0]
    if not is_retained.all():
        all_boxes, all_masks = all_boxes[is_retained], all_masks[is_retained]
    return _Paste(stencil, window, is_retained[:object_count], is_pasted, all_boxes, all_masks)


def _concatenate_objects(first: _Array, second: _Array) -> _Array:
    """Return a new array. An empty one has no meaningful dtype, so it must not promote the other."""
    return Ragged.from_rows([first, second]).items


def _get_boxes(chunk: Chunk, pastes: list[_Paste]) -> Ragged:
    return Ragged.from_rows([paste.boxes for paste in pastes])


def _get_masks(chunk: Chunk, pastes: list[_Paste]) -> Values:
    return [paste.masks for paste in pastes]


def _merge_objects(name: str, is_keypoints: bool, chunk: Chunk, pastes: list[_Paste], values: Values) -> Ragged:
    rows = to_rows(as_ragged(values))
    _require_object_counts(
        name, rows, [len(flags) for paste in pastes for flags in (paste.is_retained, paste.is_pasted)]
    )
    merged = []
    for paste, objects, partner_objects in zip(pastes, rows[::2], rows[1::2], strict=True):
        objects = objects[paste.is_retained]
        if is_keypoints and objects.size and objects.shape[2] == 3:
            pixels = np.clip(np.nan_to_num(objects[..., 1::-1]), 0, np.subtract(paste.stencil.shape, 1)).astype(
                np.int64
            )
            objects[paste.stencil[pixels[..., 0], pixels[..., 1]] & (objects[..., 2] > _OCCLUDED), 2] = _OCCLUDED
        merged.append(_concatenate_objects(objects, partner_objects[paste.is_pasted]))
    return Ragged.from_rows(merged)


def _paste_pixels(chunk: Chunk, pastes: list[_Paste], images: list[_Array]) -> list[_Array]:
    results = []
    for paste, image, partner in zip(pastes, images[::2], images[1::2], strict=True):
        result, stencil = image.astype(np.result_type(image, partner)), paste.stencil[paste.window]
        result[paste.window][stencil] = partner[paste.window][stencil]
        results.append(result)
    return results


def _paste_images(chunk: Chunk, pastes: list[_Paste], images: list[_Array]) -> Recipe:
    return Recipe.from_arrays(_paste_pixels(chunk, pastes, images))
