"""The part of calling a transform on one row that is common to both libraries."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.steps.images.annotations.masks import fill_padding
from feedframe.dataframe.values.column_values import as_numpy
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import is_tensor

SUPPORTED_ROLES = ("boxes", "masks", "label-map", "per-object")
_COVERED = 173
"""The value of the coverage map. It is arbitrary, but unlikely to be a transform's fill."""


class Sample(NamedTuple):
    """An image and its annotations. A transform's results may be tensors, in which case `image` is CHW."""

    image: Any
    label_maps: list[Any]
    """If the image has masks of either kind, the last is a constant coverage map, which changes where it is padded."""
    object_masks: list[Any]
    boxes: Any = None
    object_indices: Any = None
    """The index of each box in the row's per-object columns."""


class RowAdapter(ABC):
    """Calls a transform with an image and the values of the annotation `columns`, and returns their new values."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._roles: list[str] = [column.role for column in columns]
        # The adapter is pickled, so it must not reference the nodes of `columns`.
        self._fills = [column.fill for column in columns]

    @abstractmethod
    def _transform_sample(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        """Apply the transform, which is deterministic if `rng` is None."""

    def __call__(self, image: Any, *annotations: Any, rng: np.random.Generator | None = None) -> Any:
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3):
            raise InputError(f"the transform needs an HWC image, not {image!r:.60}; for paths, call read_image first")
        columns = list(zip(self._roles, map(np.asarray, annotations), strict=True))
        sample = self._transform_sample(_create_sample(image, columns), rng)
        result = _convert_image(sample.image, image.ndim)
        if not columns:
            return result
        label_maps, object_masks = ([*map(as_numpy, masks)] for masks in (sample.label_maps, sample.object_masks))
        sample = Sample(result, label_maps, object_masks, as_numpy(sample.boxes), as_numpy(sample.object_indices))
        return result, *_get_columns(_drop_invisible_objects(sample), columns, self._fills)


def _create_sample(image: NDArray[Any], columns: list[tuple[str, NDArray[Any]]]) -> Sample:
    def select_columns(expected_role: str) -> list[NDArray[Any]]:
        return [value for role, value in columns if role == expected_role]

    object_masks = [masks if len(masks) else masks.reshape(0, *image.shape[:2]) for masks in select_columns("masks")]
    sample = Sample(image, select_columns("label-map"), object_masks)
    if sample.label_maps or object_masks:
        sample.label_maps.append(np.full(image.shape[:2], _COVERED, np.uint8))
    for boxes in select_columns("boxes"):
        sample = sample._replace(boxes=boxes.reshape(len(boxes), 4), object_indices=np.arange(len(boxes)))
    return _drop_invisible_objects(sample)


def _drop_invisible_objects(sample: Sample) -> Sample:
    """Clip the boxes to the image, and drop the objects whose box then has no area."""
    if sample.boxes is None:
        return sample
    boxes = sample.boxes.clip(0, sample.image.shape[1::-1] * 2).astype(np.float32)
    is_visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    object_masks = [masks[is_visible] for masks in sample.object_masks]
    indices = sample.object_indices[is_visible]
    return sample._replace(object_masks=object_masks, boxes=boxes[is_visible], object_indices=indices)


def _get_columns(
    sample: Sample, columns: list[tuple[str, NDArray[Any]]], fills: list[float | None]
) -> list[NDArray[Any]]:
    """Return the values in `sample` of each of the input `columns`."""
    masks_by_role = {"label-map": iter(sample.label_maps), "masks": iter(sample.object_masks)}
    results = []
    for (role, value), fill in zip(columns, fills, strict=True):
        if role in masks_by_role:
            # A transform has one fill for all masks, and torchvision's defaults to that of the image.
            masks = np.asarray(next(masks_by_role[role]), value.dtype)
            results.append(fill_padding(masks, sample.label_maps[-1] != _COVERED, role, fill))
        else:
            results.append(sample.boxes if role == "boxes" else value[sample.object_indices])
    return results


def _convert_image(image: Any, input_rank: int) -> NDArray[Any]:
    pixels = as_numpy(image)
    if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3):
        raise InputError(f"the transform must return one image, not {type(image).__name__}")
    if is_tensor(image) and pixels.ndim == 3:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] in ((), (1,)):  # One channel keeps the axis if the input had it.
        pixels = pixels.reshape((*pixels.shape[:2], 1)[:input_rank])
    return np.ascontiguousarray(pixels)
