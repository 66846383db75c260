"""The interface through which geometric transforms apply to each type of annotation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk, attribute_error_to_row
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.values.column_values import Indices, Ragged, Values, as_ragged, take
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes


@dataclass(frozen=True, eq=False)
class InitialStateNode(Node):
    """Converts a column's values, its first input, to their state before any transform."""


class AnnotationTransformer(ABC):
    def __init__(self, name: str, column: Column) -> None:
        self.name, self.column = name, column

    @abstractmethod
    def create_state(self, values: Values, sizes: Sizes) -> Any:
        """Convert a chunk's `values`, for images of `sizes`, to the lossless intermediate state."""

    def normalize_state(self, state: Any) -> Any:
        """Return the state of rows that `concat` may have left as a list because their shapes differ."""
        return state

    @abstractmethod
    def count_objects(self, state: Any) -> Indices:
        """Return the number of objects in each row."""

    @abstractmethod
    def apply_transform(self, state: Any, transform: GeometricTransform) -> Any: ...

    @abstractmethod
    def filter_objects(self, state: Any, visible: Ragged) -> Any:
        """Drop the objects for which `visible` is false."""

    @abstractmethod
    def merge_rows(self, state: Any, group_size: int) -> Any:
        """Merge each group of `group_size` consecutive rows, whose images were combined into one."""

    @abstractmethod
    def convert_to_values(self, state: Any) -> Values: ...

    def get_state_node(self, sizes: Node, operation: str) -> Node:
        """Return the node of the column's state, which is created from its values if no step has left one."""

        def create_state(chunk: Chunk, values: Values, sizes: Sizes) -> Any:
            with attribute_error_to_row(operation, chunk, lambda row: self.create_state(take(values, row), sizes[row])):
                return self.create_state(values, sizes)

        inputs = self.column.node, sizes
        return self.column.box_polygons or InitialStateNode(NodeKind.COMPUTE, operation, create_state, inputs)

    def create_values_node(self, state: Node, sizes: Node, operation: str) -> Node:
        """Return the node that converts `state`, for images of `sizes`, to the column's values."""
        return Node(NodeKind.COMPUTE, operation, lambda _, state: self.convert_to_values(state), (state,))

    def create_column(self, sizes: Node, operation: str) -> Column:
        """Return the column with values that are converted from its state, at its `mask_stride`."""
        state = self.get_state_node(sizes, operation)
        return replace(self.column, node=self.create_values_node(state, sizes, operation), box_polygons=state)

    def _validate_object_counts(self, state: Any, visible: Ragged) -> None:
        object_counts = self.count_objects(state)
        if len(mismatched := np.flatnonzero(object_counts != visible.lengths)):
            box_count, entry_count = visible.lengths[mismatched[0]], object_counts[mismatched[0]]
            raise InputError(f"a row has {box_count} boxes, but {entry_count} entries in {self.name!r}")


class FieldTransformer(AnnotationTransformer):
    """Per-object values, such as labels and areas, which are only filtered and merged."""

    def create_state(self, values: Values, sizes: Sizes) -> Ragged:
        try:
            return as_ragged(values)
        except TypeError, ValueError:
            raise InputError(f"{self.name!r} must hold one entry per object, all of one shape") from None

    def normalize_state(self, state: Values) -> Ragged:
        return as_ragged(state)

    def count_objects(self, state: Ragged) -> Indices:
        return state.lengths

    def apply_transform(self, state: Ragged, transform: GeometricTransform) -> Ragged:
        return state

    def filter_objects(self, state: Ragged, visible: Ragged) -> Ragged:
        self._validate_object_counts(state, visible)
        return state.filter_items(visible.items)

    def merge_rows(self, state: Ragged, group_size: int) -> Ragged:
        return Ragged(state.items, state.offsets[::group_size])

    def convert_to_values(self, state: Ragged) -> Values:
        return state


class PolygonTransformer(FieldTransformer):
    """Each item of the state ends with the corners of a polygon, and is padded by repeating the last one."""

    def normalize_state(self, state: Values) -> Ragged:
        if isinstance(state, list):
            max_vertex_count = max(row.shape[1] for row in state)
            state = [row[:, np.minimum(np.arange(max_vertex_count), row.shape[1] - 1)] for row in state]
        return as_ragged(state)
