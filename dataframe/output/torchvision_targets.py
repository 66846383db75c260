"""Converts batches to the target format of torchvision's detectors and torchmetrics."""

from collections.abc import Mapping
from typing import Any

from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import is_tensor
from feedframe.ops.validation import require_integer

_DEFAULT_COLUMNS = ("boxes", "labels", "masks", "keypoints", "area", "image_id")


def to_targets(batch: Mapping[str, Any], *columns: str, label_offset: int) -> list[dict[str, Any]]:
    """Convert a batch to one target dict per image, as torchvision's detectors and torchmetrics expect.

    Args:
        batch: A batch of a frame.
        *columns: The columns to include. By default, those of `boxes`, `labels`, `masks`, `keypoints`, `area` and
            `image_id` that `batch` has.
        label_offset: Added to `labels`. Pass 1 for torchvision's detectors, which reserve class 0 for the
            background, or 0 to keep the indices into `frame.classes`.

    Returns:
        A list with one dict per image.

    Raises:
        InputError: If a column is missing, or `label_offset` is nonzero and `labels` are not class indices.

    Example:
        >>> losses = model(batch["image"], to_targets(batch, label_offset=1))
    """
    label_offset = require_integer("label_offset", label_offset, minimum=0)
    names = columns or [name for name in _DEFAULT_COLUMNS if name in batch]
    if not names or any(name not in batch for name in names):
        raise InputError(f"to_targets needs the columns {list(columns or _DEFAULT_COLUMNS[:2])}, but has {list(batch)}")
    values = {name: batch[name] for name in names}
    if label_offset:
        if "labels" not in values:
            raise InputError(f"label_offset={label_offset} needs the column 'labels', but got {list(names)}")
        values["labels"] = [_offset_labels(labels, label_offset) for labels in values["labels"]]
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _offset_labels(labels: Any, label_offset: int) -> Any:
    if not is_tensor(labels) or labels.ndim > 1:
        raise InputError(
            f"label_offset={label_offset} needs a tensor of class indices for each image in 'labels', "
            f"but got {labels!r:.60}"
        )
    return labels.long() + label_offset
