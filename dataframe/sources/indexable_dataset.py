"""A source for the items of any indexable dataset."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from PIL import Image

from feedframe.dataframe.execution.context import Chunk, RowError
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import PIXEL_CHUNK_ROWS, DatasetNode, Node, NodeKind, SchedulingHints
from feedframe.dataframe.sources.memory import build_source_plan
from feedframe.dataframe.values.column_values import Values, as_numpy
from feedframe.dataframe.values.pillow_conversion import IMAGE_COLUMN, convert_index_arrays_to_rgb
from feedframe.ops.errors import InputError
from feedframe.ops.validation import normalize_names

_OPERATION = "from_dataset"


def build_plan_from_dataset(dataset: Any, columns: str | Iterable[str] | None, seed: int, call: str) -> Plan:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise InputError(f"from_dataset requires __len__ and __getitem__, which {type(dataset).__name__} lacks")
    names = _infer_column_names(dataset) if columns is None else normalize_names(columns)
    if not names or len(set(names)) < len(names):
        raise InputError(f"columns must be one or more unique names, but got {list(names)}")

    def fetch_items(chunk: Chunk) -> Values:
        rows = []
        for row in chunk.rows.tolist():
            chunk.context.token.raise_if_cancelled()
            rows.append(_fetch_item(dataset, row, names))
        return rows

    def select_values(index: int, chunk: Chunk, rows: list[Any]) -> Values:
        values = [as_numpy(row[index]) for row in rows]
        return convert_index_arrays_to_rgb(values) if names[index] == IMAGE_COLUMN else values

    hints = SchedulingHints(max_chunk_rows=PIXEL_CHUNK_ROWS, calls_user_code=True)
    item_node = DatasetNode(NodeKind.DATASET, _OPERATION, fetch_items, dataset=dataset, column_names=names, hints=hints)
    nodes = {
        name: Node(NodeKind.COMPUTE, _OPERATION, partial(select_values, index), (item_node,))
        for index, name in enumerate(names)
    }
    classes = getattr(dataset, "classes", None)
    plan = build_source_plan(nodes, len(dataset), seed, call)
    return plan.with_classes(tuple(map(str, classes)) if isinstance(classes, list | tuple) else None)


def _infer_column_names(dataset: Any) -> tuple[str, ...]:
    if not len(dataset):
        raise InputError("cannot infer the columns of an empty dataset; pass columns=[...]")
    item = dataset[0]
    if isinstance(item, Mapping):
        return tuple(item)
    if not isinstance(item, tuple):
        return ("image" if _is_image(item) else "value",)
    if hasattr(item, "_fields"):
        return tuple(item._fields)
    if len(item) == 2 and _is_image(item[0]):
        return "image", "label"
    return tuple(f"column_{index}" for index in range(1, len(item) + 1))


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3


def _fetch_item(dataset: Any, row: int, names: tuple[str, ...]) -> tuple[Any, ...]:
    try:
        item = dataset[row]
        if isinstance(item, Mapping):
            return tuple(item[name] for name in names)
        has_several_values = isinstance(item, tuple) or (isinstance(item, list) and len(names) > 1)
        values = tuple(item) if has_several_values else (item,)
        if len(values) != len(names):
            raise ValueError(f"the item has {len(values)} values, but the columns are {list(names)}")
    except Exception as error:
        raise RowError(_OPERATION, row, error) from error
    return values
