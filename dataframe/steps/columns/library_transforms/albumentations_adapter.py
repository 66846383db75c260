"""Calls Albumentations transforms. They store generators and parameters, so concurrent calls use separate copies."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import albumentations
import numpy as np

from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.steps.columns.library_transforms.row_adapter import RowAdapter, Sample


class AlbumentationsAdapter(RowAdapter):
    def __init__(self, transform: Any, columns: Sequence[Column]) -> None:
        super().__init__(columns)
        roles = self._roles
        self._map_keys = _create_keys("mask", roles.count("label-map"))
        self._mask_keys = _create_keys("masks", roles.count("masks"))
        targets = dict.fromkeys(self._map_keys[1:], "mask") | dict.fromkeys(self._mask_keys[1:], "masks")
        if self._map_keys or self._mask_keys:
            self._map_keys.append("coverage")
            targets["coverage"] = "mask"
        box_parameters = _create_box_parameters(transform) if "boxes" in roles else None
        self._prototype = albumentations.Compose([copy.deepcopy(transform)], box_parameters, None, targets)
        self._idle_copies: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_copies": []}

    def _transform_sample(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        inputs = {"image": sample.image}
        keys, arrays = (*self._map_keys, *self._mask_keys), (*sample.label_maps, *sample.object_masks)
        for key, masks in zip(keys, arrays, strict=True):
            if len(masks):  # OpenCV supports neither empty nor bool arrays.
                inputs[key] = masks.view(np.uint8) if masks.dtype == bool else masks
        if sample.boxes is not None:
            inputs["bboxes"] = np.column_stack([sample.boxes, np.arange(len(sample.boxes))])
        outputs = self._call_copy(inputs, rng)

        image = outputs["image"]
        size = image.shape[:2] if isinstance(image, np.ndarray) else image.shape[-2:]
        object_masks = [np.asarray(outputs[key]) if key in outputs else np.empty((0, *size)) for key in self._mask_keys]
        result = Sample(image, [outputs[key] for key in self._map_keys], object_masks)
        if sample.boxes is None:
            return result
        boxes = np.reshape(outputs["bboxes"], (-1, 5))
        indices = boxes[:, 4].astype(np.intp)
        object_masks = [masks[indices] for masks in object_masks]
        return Sample(image, result.label_maps, object_masks, boxes[:, :4], sample.object_indices[indices])

    def _call_copy(self, inputs: dict[str, Any], rng: np.random.Generator | None) -> Any:
        try:
            transform = self._idle_copies.pop()
        except IndexError:
            transform = copy.deepcopy(self._prototype)
        if rng is not None:
            # `set_random_seed` would give every nested transform the same values, and so correlate their decisions.
            transform.set_random_state(rng, random.Random(int(rng.integers(1 << 63))))
        outputs = transform(**inputs)
        self._idle_copies.append(transform)
        return outputs


def _create_keys(target: str, count: int) -> list[str]:
    """The first key is the standard one, which transforms such as `MaskDropout` read."""
    return [f"{target}_{index}" if index else target for index in range(count)]


def _create_box_parameters(transform: Any) -> Any:
    """Return the `BboxParams` of `transform`, with its filters, for xyxy pixels without label fields."""
    processor = transform.processors.get("bboxes")
    parameters = copy.copy(processor.params) if processor else albumentations.BboxParams("pascal_voc")
    parameters.format, parameters.label_fields = "pascal_voc", None
    return parameters
