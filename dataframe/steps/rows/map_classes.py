"""The `map_classes` step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import LIGHTWEIGHT_CHUNK_ROWS, Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.annotations.coordinates import create_transformer
from feedframe.dataframe.steps.rows.filter import filter as filter_rows
from feedframe.dataframe.values.class_mapping import DROPPED, map_annotation_classes, resolve_class_mapping
from feedframe.dataframe.values.column_values import Ragged, Values, as_ragged, to_rows
from feedframe.ops.errors import InputError

_HINTS = SchedulingHints(max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS, is_lightweight=True)


@dataclass(frozen=True, eq=False)
class ClassMapNode(Node):
    """Changes its first input as `map_classes` changed the plan's annotations, so the two still agree."""


@row_step
def map_classes[Frame: FrameBase](
    self: Frame, mapping: Mapping[str, str | None], *, classes: Iterable[str] | None = None, column: str | None = None
) -> Frame:
    """Rename, merge or drop classes, in the labels, in `frame.classes`, and for evaluation and export.

    The objects of a dropped class are removed from every per-object column, and their images remain. If each row has
    one label, the row is removed.

    Args:
        mapping: Maps a class name to its new name, or to None to drop it. Other classes keep their names, and classes
            with the same new name are merged.
        classes: The new class names in label order. By default, the order in which they first occur.
        column: The column of class indices. By default, `labels` or else `label`.

    Returns:
        A new frame whose labels index the new classes.

    Raises:
        InputError: If the frame has no classes, a key of `mapping` is not one of them, or `classes` lacks a new name.

    Example:
        >>> frame.map_classes({"rbc": "RBC", "junk": None}).classes
        ['RBC', 'WBC']
    """
    name = column or ("labels" if "labels" in self.plan.columns else "label")
    if (old_classes := self.plan.get_classes(name)) is None:
        raise InputError("map_classes requires class names, as from_annotations and from_folder provide")
    new_classes, new_labels = resolve_class_mapping(old_classes, mapping, classes)
    plan, labels = self.plan, self.plan.get_column(name)

    def convert_labels(values: Any) -> NDArray[np.int64]:
        indices = np.asarray(values)
        if indices.size and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= len(new_labels)):
            expected = f"class indices from 0 to {len(new_labels) - 1}"
            raise InputError(f"map_classes requires {expected} in {name!r}; call it before steps that change them")
        return new_labels[indices.astype(np.int64)]

    def compute_labels(chunk: Chunk, values: Values) -> Values:
        if not labels.is_per_object:
            return convert_labels(values)
        objects = as_ragged(values)
        return Ragged(convert_labels(objects.items), objects.offsets)

    node = ClassMapNode(NodeKind.COMPUTE, "map_classes", compute_labels, (labels.node,), hints=_HINTS)
    if DROPPED in new_labels and not labels.is_per_object:
        plan = filter_rows(self, lambda values: convert_labels(values) != DROPPED, name, batched=True).plan
    plan = plan.with_columns({name: replace(labels, node=node, box_polygons=None, classes=new_classes)})
    if DROPPED in new_labels and labels.is_per_object:
        plan = _drop_objects(plan, name)
    if (annotations := plan.annotations) is not None and annotations.classes == old_classes:
        annotations = map_annotation_classes(annotations, new_classes, new_labels)
    return self.with_plan(replace(plan, classes=new_classes, annotations=annotations))


def _drop_objects(plan: Plan, labels_name: str) -> Plan:
    labels = plan.columns[labels_name]

    def find_retained(chunk: Chunk, objects: Ragged) -> Values:
        return Ragged(objects.items != DROPPED, objects.offsets)

    retained = ClassMapNode(NodeKind.COMPUTE, "map_classes", find_retained, (labels.node,), hints=_HINTS)

    def filter_column(name: str, column: Column) -> Column:
        transformer = create_transformer(name, column)

        def filter_values(chunk: Chunk, values: Values, is_retained: Ragged) -> Values:
            if isinstance(values, Ragged) and np.array_equal(values.offsets, is_retained.offsets):
                return values.filter_items(is_retained.items)
            rows = to_rows(values)  # Masks differ in size between rows.
            if list(map(len, rows)) != is_retained.lengths.tolist():
                raise InputError(f"map_classes requires one value of {name!r} for each value of {labels_name!r}")
            return [np.asarray(row)[mask] for row, mask in zip(rows, to_rows(is_retained), strict=True)]

        def filter_state(chunk: Chunk, state: Any, is_retained: Ragged) -> Any:
            return transformer.filter_objects(transformer.normalize_state(state), is_retained)

        node = ClassMapNode(NodeKind.COMPUTE, "map_classes", filter_values, (column.node, retained), hints=_HINTS)
        state = column.box_polygons
        state = state and Node(NodeKind.COMPUTE, "map_classes", filter_state, (state, retained))
        return replace(column, node=node, box_polygons=state)

    siblings = plan.get_annotation_columns(labels.image_column or "").items()
    return plan.with_columns({name: filter_column(name, column) for name, column in siblings if column.is_per_object})
