"""Keyword arguments that disambiguate a detection dataset."""

from typing import TypedDict, get_args

from feedframe.dataframe.values.image_policy import Exif, SizeMismatch
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_choice

BOX_FORMATS = tuple(prefix + name for prefix in ("", "normalized_") for name in ("xyxy", "xywh", "cxcywh"))
CSV_OPTIONS = ("delimiter", "decimal", "box_format")
SHAPE_OPTIONS = ("masks", "keypoints")


class DatasetOptions(TypedDict, total=False):
    """See `DataFrame.from_annotations`. Every option is unset by default."""

    masks: bool
    keypoints: bool
    size_mismatch: SizeMismatch | None
    exif: Exif | None
    delimiter: str | None
    decimal: str | None
    box_format: str | None


def validate_options(options: DatasetOptions) -> None:
    choices = {"size_mismatch": get_args(SizeMismatch), "exif": get_args(Exif), "box_format": BOX_FORMATS}
    for name, value in options.items():
        if name not in (*choices, *CSV_OPTIONS, *SHAPE_OPTIONS):
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if name in choices and value is not None:
            require_choice(name, value, choices[name])
        if name in SHAPE_OPTIONS and value not in (None, False, True):
            raise InputError(f"{name} must be True or False, but is {value!r}")
