"""Writes a frame as a Parquet file in the layout of Hugging Face's `datasets`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from feedframe.dataframe.formats.hugging_face import create_class_feature, encode_features
from feedframe.dataframe.formats.shard_metadata import PARQUET_METADATA_KEY
from feedframe.dataframe.output.original_rows import ImageSelection, OriginalRows, prepare_rows
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import LABEL_COLUMNS
from feedframe.dataframe.values.arrow_columns import convert_arrays_to_lists
from feedframe.dataframe.values.row import Row
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, StrPath
from feedframe.ops.io.storage import Storage, StorageOptions
from feedframe.ops.io.urls import redact_url

ROW_GROUP_BYTES = 8 * MIB
"""Small row groups shuffle well, because a reader holds a fixed number of bytes of them at a time."""
_OBJECT_BYTES = 64
_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def to_parquet(
    self: FrameBase, path: StrPath, *, image: ImageSelection = None, storage_options: StorageOptions | None = None
) -> None:
    """Write the rows in order as one Parquet file, with the original image files, annotations and class names.

    Arrays become nested lists, and images have the layout of Hugging Face's `datasets`. The file appears only once it
    is complete.

    Args:
        path: A new file, or an `s3://`, `gs://` or `az://` URL.
        image: The column of paths or encoded bytes whose files are stored, as in `to_webdataset`.
        storage_options: The endpoint, credentials and limits for a URL.

    Raises:
        InputError: If `path` exists, the frame is batched or empty, its images were transformed, or a column has no
            single Arrow type.
        StorageError: If the upload is denied, or fails after all retries.

    Example:
        >>> DataFrame.from_folder("pets", split="train").shuffle().to_parquet("pets-train.parquet")
    """
    import pyarrow.parquet as pq

    storage, path = Storage(storage_options), os.fspath(path)
    _reject_existing_file(storage, path)
    rows = prepare_rows(self, image, "to_parquet")
    with closing(rows.iterate_rows()) as row_iterator, storage.write_atomically(path) as file:
        row_groups = _group_rows(row_iterator)
        first_table = _build_table(rows, next(row_groups), None)
        schema = first_table.schema.with_metadata(_encode_metadata(rows, first_table.schema))
        try:
            with pq.ParquetWriter(file, schema) as writer:
                for table in chain([first_table], (_build_table(rows, group, schema) for group in row_groups)):
                    writer.write_table(table)
        except pa.ArrowNotImplementedError as error:
            raise InputError(f"to_parquet: {error}; convert or drop that column") from None
        _reject_existing_file(storage, path)  # Another process may have written it meanwhile.


def _reject_existing_file(storage: Storage, path: str) -> None:
    if storage.exists(path):
        raise InputError(f"{redact_url(path)}: the file exists; delete it, or pass another path")


def _group_rows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        for value in row.values():
            size += _OBJECT_BYTES + (len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0))
        if size >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _build_table(rows: OriginalRows, group: list[Row], schema: pa.Schema | None) -> pa.Table:
    """The first row group determines the `schema` of the others."""
    arrays = {}
    for name in rows.plan.columns:
        values = [row[name] for row in group]
        try:
            if name in rows.file_columns:
                array = pa.array([{"bytes": content} for content in values], _IMAGE_TYPE)
            elif rows.metadata.roles.get(name) == "boxes":  # The fixed width survives in rows without boxes.
                array = convert_arrays_to_lists([np.reshape(boxes, (-1, 4)) for boxes in values])
                array = array.cast(pa.list_(pa.list_(array.type.value_type.value_type, 4)))
            elif rows.metadata.roles.get(name) == "keypoints" and (shape := _find_object_shape(values)):
                array = convert_arrays_to_lists(values)
                point_type = pa.list_(array.type.value_type.value_type.value_type, shape[1])
                array = array.cast(pa.list_(pa.list_(point_type, shape[0])))
            elif all(isinstance(value, np.ndarray) and value.ndim for value in values):
                array = convert_arrays_to_lists(values)
            else:
                array = pa.array(values)
            arrays[name] = array if schema is None else _cast_losslessly(array, schema.field(name).type)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"to_parquet: the column {name!r} has no single type ({error}); convert or drop it"
            ) from None
    return pa.table(arrays)


def _find_object_shape(values: list[Any]) -> tuple[int, ...] | None:
    """Return (points, coordinates) if all `values` are arrays of shape (objects, points, coordinates)."""
    shapes = {getattr(value, "shape", ())[1:] for value in values}
    return shape if len(shapes) == 1 and len(shape := shapes.pop()) == 2 and all(shape) else None


def _cast_losslessly(array: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """A plain cast would drop the new keys of a dict, and turn numbers into text."""
    schemas = [pa.schema({"values": values_type}) for values_type in (arrow_type, array.type)]
    has_values = not pa.types.is_list(array.type) or len(array.flatten()) > 0
    if has_values and pa.unify_schemas(schemas, promote_options="permissive") != schemas[0]:
        raise TypeError(f"the first rows are {arrow_type}, and later ones are {array.type}")
    return array.cast(arrow_type)


def _encode_metadata(rows: OriginalRows, schema: pa.Schema) -> dict[bytes, bytes]:
    features: dict[str, Any] = {name: {"_type": "Image"} for name in rows.file_columns}
    for field in schema:
        default_classes = rows.metadata.classes if field.name in LABEL_COLUMNS else None
        classes = rows.plan.columns[field.name].classes or default_classes
        if classes is not None and field.type in (pa.int64(), pa.list_(pa.int64())):
            features[field.name] = create_class_feature(classes, field.type)
    return {PARQUET_METADATA_KEY: msgspec.json.encode(rows.metadata), **encode_features(features)}
