"""Describes the type and role of each column, without reading images."""

from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from feedframe.dataframe.execution.arrow_table import compute_table, is_stored
from feedframe.dataframe.plan.column import Column, has_encoded_files
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import NodeKind, collect_dependencies
from feedframe.dataframe.plan.row_order import SliceOrder
from feedframe.dataframe.values.arrow_columns import has_class_indices
from feedframe.dataframe.values.arrow_conversion import is_list_type
from feedframe.ops.errors import InputError

_FILE_KINDS = (NodeKind.FILE_READ, NodeKind.LAZY_IMAGE_READ, NodeKind.CACHE, NodeKind.DATASET)


@dataclass(frozen=True)
class ColumnSchema:
    """The description of one column in `DataFrame.schema`.

    Attributes:
        type: The Arrow type of one row's value, or None if it is unknown without reading an image.
        role: "image", "file" (an encoded image), "boxes", "keypoints", "masks", "label-map", "views", "per-object" or
            "plain".
        image: The column of images or paths that this one annotates, or None.
        classes: The class names that its values index, or None.
    """

    type: pa.DataType | None
    role: str
    image: str | None
    classes: tuple[str, ...] | None

    def __repr__(self) -> str:
        role = f"{self.role} of {self.image!r}" if self.image else self.role.removeprefix("plain")
        parts = (self.type and _format_type(self.type), role, f"{len(self.classes):,} classes" if self.classes else "")
        return ", ".join(filter(None, parts)) or "unknown"


class Schema(dict[str, ColumnSchema]):
    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {column!r}" for name, column in self.items())


def build_schema(frame: FrameBase) -> Schema:
    """The type and role of each column, as a dict of `ColumnSchema` that prints as a table.

    It reads no image. To find the type of a computed column, it computes the first row. For a batched frame, it
    describes the rows of the batches.
    """
    plan, schema = frame.plan, Schema()
    while plan.batching and plan.batching.rows.columns.keys() == plan.columns.keys():
        plan = plan.batching.rows
    types = _find_types(plan, frame.next_epoch)
    for name, column in plan.columns.items():
        arrow_type = types.get(name)
        classes = column.classes if arrow_type is None or has_class_indices(arrow_type) else None
        image = column.image_column if column.image_column in plan.columns else None
        schema[name] = ColumnSchema(arrow_type, _get_role(column), image, classes)
    return schema


def _get_role(column: Column) -> str:
    if has_encoded_files(column.node) and not column.is_geometric:
        return "file"
    if column.role in ("plain", "not-an-image"):
        return "image" if column.is_image else "plain"
    return column.role


def _find_types(plan: Plan, epoch: int) -> dict[str, pa.DataType]:
    order = SliceOrder.from_range(plan.order, range(min(1, plan.order.length)))
    first_row = replace(plan, order=order, options=replace(plan.options, on_error="raise", processes=0))
    types = {}
    for name, column in plan.columns.items():
        nodes = collect_dependencies([column.node])
        reads_files = any(node.kind in _FILE_KINDS or node.reads_encoded_files for node in nodes)
        if is_stored(column.node) or not (reads_files or column.has_images):
            with suppress(InputError):  # The column is batched, holds arbitrary objects, or fails on this row.
                types[name] = compute_table(first_row, [name], epoch, "schema")[0].type
    return {name: arrow_type for name, arrow_type in types.items() if not pa.types.is_null(arrow_type)}


def _format_type(arrow_type: pa.DataType) -> str:
    """Format a list type as its item type and shape, such as float32 (n, 4)."""
    shape = []
    while is_list_type(arrow_type):
        shape.append(str(getattr(arrow_type, "list_size", "n")))
        arrow_type = arrow_type.value_type
    name = f"float{arrow_type.bit_width}" if pa.types.is_floating(arrow_type) else str(arrow_type)
    return name.removeprefix("large_") + (f" ({', '.join(shape)})" if shape else "")
