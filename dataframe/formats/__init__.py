"""Readers and writers of dataset files. All detection formats convert to and from `Annotations`."""

from typing import Unpack

from feedframe.dataframe.formats.conversion import export_dataset
from feedframe.dataframe.formats.format_detection import open_dataset
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.ops.io.files import StrPath

__all__ = ["export_dataset", "list_splits", "validation_split"]


def list_splits(path: StrPath, *, images: StrPath | None = None, **options: Unpack[DatasetOptions]) -> list[str]:
    """Return the split names of a detection dataset.

    Args:
        path: The dataset's directory, its `.zip` file, or its annotation or configuration file.
        images: The directory or `.zip` file of the images. By default, they are searched for near `path`.
        **options: `size_mismatch`, `exif`, `delimiter`, `decimal` and `box_format`, as in
            `DataFrame.from_annotations`.

    Returns:
        The names as the dataset spells them, with training first, or `["all"]` if it has no splits.

    Raises:
        InputError: If `path` is not a dataset in a supported format, or an option has an invalid value.

    Example:
        >>> list_splits("rubiks")
        ['train', 'val', 'test']
    """
    return open_dataset(path, images, **options).split_names


def validation_split(path: StrPath, *, images: StrPath | None = None, **options: Unpack[DatasetOptions]) -> str | None:
    """Return the name of a detection dataset's validation split.

    Args:
        path: The dataset's directory, its `.zip` file, or its annotation or configuration file.
        images: The directory or `.zip` file of the images. By default, they are searched for near `path`.
        **options: `size_mismatch`, `exif`, `delimiter`, `decimal` and `box_format`, as in
            `DataFrame.from_annotations`.

    Returns:
        A name such as `"valid"` or `"val2017"`, or `None` unless there is exactly one validation split.

    Raises:
        InputError: If `path` is not a dataset in a supported format, or an option has an invalid value.

    Example:
        >>> validation_split("rubiks")
        'val'
    """
    dataset = open_dataset(path, images, **options)
    matches = [name for name in dataset.find_splits("val") if name in dataset.splits]
    return matches[0] if len(matches) == 1 else None
