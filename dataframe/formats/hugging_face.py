"""Interprets the conventions of Hugging Face datasets: class names, image columns and detection objects."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedframe.dataframe.formats.shard_metadata import BoxFormat
from feedframe.dataframe.values.arrow_conversion import convert_to_flat_array, is_file_struct, is_list_type
from feedframe.dataframe.values.column_values import Ragged, as_ragged, compute_offsets
from feedframe.ops.errors import InputError

OBJECTS_COLUMN = "objects"

_BOX_FIELDS = ("bbox", "boxes", "bboxes")
_LABEL_FIELDS = ("category", "categories", "category_id", "label", "labels")


class _Info(msgspec.Struct):
    features: dict[str, Any] = {}


class _Metadata(msgspec.Struct):
    info: _Info = msgspec.field(default_factory=_Info)


def _read_features(schema: pa.Schema) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode((schema.metadata or {}).get(b"huggingface", b"{}"), type=_Metadata).info.features
    return {}


def _get_class_names(feature: Any) -> tuple[str, ...] | None:
    is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return tuple(feature["names"]) if is_class_label and isinstance(feature.get("names"), list) else None


def _unwrap_list(feature: Any) -> Any:
    """Versions of `datasets` write the feature of a list as `[feature]` or as `{"feature": feature}`."""
    if isinstance(feature, list) and feature:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature


def create_class_feature(classes: Sequence[str], arrow_type: pa.DataType) -> dict[str, Any]:
    """Return the feature of a column of class indices, or of lists of them."""
    label = {"_type": "ClassLabel", "names": classes}
    return {"_type": "List", "feature": label} if is_list_type(arrow_type) else label


def encode_features(features: dict[str, Any]) -> dict[bytes, bytes]:
    """Return schema metadata. `datasets` infers the omitted features from the schema."""
    return {b"huggingface": msgspec.json.encode(_Metadata(_Info(features)))}


def read_column_classes(schema: pa.Schema) -> dict[str, tuple[str, ...] | None]:
    """Return the class names of each column that is a ClassLabel or a list of them."""
    classes = {name: _get_class_names(_unwrap_list(feature)) for name, feature in _read_features(schema).items()}
    return {name: names for name, names in classes.items() if names is not None and name in schema.names}


def read_class_names(schema: pa.Schema) -> tuple[str, ...] | None:
    """Return the class names of the only ClassLabel column or, if there is none, of the only list of ClassLabels."""
    classes = read_column_classes(schema)
    scalar_classes = [names for name, names in classes.items() if not is_list_type(schema.field(name).type)]
    class_name_lists = scalar_classes or list(classes.values())
    return class_name_lists[0] if len(class_name_lists) == 1 else None


def read_object_class_names(schema: pa.Schema, label_field: str) -> tuple[str, ...] | None:
    objects = _unwrap_list(_read_features(schema).get(OBJECTS_COLUMN))
    return _get_class_names(_unwrap_list(objects.get(label_field))) if isinstance(objects, dict) else None


def is_encoded_file(arrow_type: pa.DataType) -> bool:
    """Whether the rows of a column are read as bytes, unless they are null."""
    return is_file_struct(arrow_type) or arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def name_object_columns(schema: pa.Schema) -> dict[str, str]:
    """Return the field of `objects`, a struct of lists or a list of structs, from which each column is read."""
    arrow_type = schema.field(OBJECTS_COLUMN).type if OBJECTS_COLUMN in schema.names else pa.null()
    struct_type = arrow_type.value_type if is_list_type(arrow_type) else arrow_type
    fields = list(struct_type) if pa.types.is_struct(struct_type) else []
    names = [field.name for field in fields if is_list_type(arrow_type) or is_list_type(field.type)]
    if (box_field := next((name for name in _BOX_FIELDS if name in names), None)) is None:
        raise InputError(
            f"box_format= needs a column 'objects' with a field 'bbox', but the columns are {schema.names}"
        )
    label_field = next((name for name in _LABEL_FIELDS if name in names), None)
    renamed = {box_field: "boxes", label_field: "labels"}
    if conflicts := sorted({"boxes", "labels"} & set(schema.names)):
        raise InputError(f"box_format= creates the columns 'boxes' and 'labels'; exclude {conflicts} with columns=")
    reserved_names = {*schema.names, "boxes", "labels", "image"}
    return {
        renamed.get(name) or (f"{OBJECTS_COLUMN}.{name}" if name in reserved_names else name): name for name in names
    }


def extract_object_field(objects: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Return a list of the values of the field `name` for each row of `objects`."""
    if not is_list_type(objects.type):
        return pc.struct_field(objects, name)
    offsets = compute_offsets(pc.list_value_length(objects).fill_null(0).to_numpy())
    items = pc.struct_field(pc.list_flatten(objects), name).combine_chunks()
    return pa.chunked_array([pa.LargeListArray.from_arrays(offsets, items)])


def convert_boxes(column: pa.ChunkedArray, box_format: BoxFormat) -> Ragged | None:
    """Return float32 xyxy boxes, or None if `column` does not have four numbers for each box."""
    boxes = convert_to_flat_array(column)
    if isinstance(boxes, np.ndarray):
        boxes = as_ragged(boxes)
    if not isinstance(boxes, Ragged) or (len(boxes.items) and boxes.items.shape[1:] != (4,)):
        return None
    items = boxes.items.astype(np.float64).reshape(-1, 4)
    if box_format == "xywh":
        items[:, 2:] += items[:, :2]
    return Ragged(items.astype(np.float32), boxes.offsets)
