"""Samples each row's partners from a fixed window of the row order, for the steps that mix images.

Windows do not overlap, so a chunk that covers complete windows decodes each file once.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan, get_output_nodes
from feedframe.dataframe.plan.node import ChunkEstimates, Node, NodeKind, SchedulingHints, create_chunk_limit
from feedframe.dataframe.plan.row_order import GroupOrder, RowKeys
from feedframe.dataframe.steps.images.annotations.alignment import reject_detached_annotations
from feedframe.dataframe.steps.images.annotations.bound_images import require_no_bound_images
from feedframe.dataframe.steps.images.annotations.coordinates import transform_annotations
from feedframe.dataframe.steps.images.parameters import Scheduled
from feedframe.dataframe.steps.images.transform_nodes import ParameterSampler, get_image_column
from feedframe.dataframe.values.column_values import Values, as_recipe, take
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image.recipe import Recipe

_WINDOW_SIZE = 16
_STEP_VALUE_COUNT = 8
_MIN_CHUNK_ROWS = 4 * _WINDOW_SIZE
_MAX_CHUNK_ROWS = 32 * _WINDOW_SIZE
_CHUNK_PIXELS = 1 << 20


class MixGroup(NamedTuple):
    """A chunk's rows with their partners."""

    members: Chunk
    """The distinct rows of the input frame that the chunk requires."""
    member_indices: NDArray[np.int64]
    """(rows, images per row) indices into `members`. The row is first, and is the placeholder for unused partners."""
    is_applied: NDArray[np.bool_]
    random_values: NDArray[np.float64]
    """(rows, 8) values in [0, 1), for the parameters of the step."""


class MixSampler:
    """Builds the plan of a mixing step. Its rows are identified by their position in the input order."""

    def __init__(self, frame: FrameBase, operation: str, column: str, image_count: int, p: Scheduled[float]) -> None:
        input_plan = frame.plan
        self.image = get_image_column(input_plan, operation, column)
        require_no_bound_images(input_plan, operation, column)
        reject_detached_annotations(input_plan, operation, column)
        self._name, self._operation, self._image_count, self._order = column, operation, image_count, input_plan.order
        self._annotations = input_plan.get_annotation_columns(column)
        order = GroupOrder.from_members(input_plan.order, operation)
        order = replace(order, repeated_by=operation, is_mixed=True)
        plan = replace(input_plan, order=order, rng_salt=order.rank)
        self._sampler = ParameterSampler(frame.with_plan(plan), column, p)
        self._get_member_limit = create_chunk_limit(get_output_nodes(input_plan.columns.values()))
        hints = SchedulingHints(get_chunk_rows=self._get_chunk_rows)
        self.group_node = Node(NodeKind.COMPUTE, operation, self._sample_groups, is_random=True, hints=hints)
        assert self.image.sizes
        self.sizes = self.gather_group_values(self.image.sizes)

    def gather_group_values(
        self, node: Node, prepare: Callable[[Values, MixGroup], Values] = lambda values, _: values
    ) -> Node:
        """Return a node of the values of `node` for each row and its partners, consecutively."""

        def gather_values(chunk: Chunk, group: MixGroup) -> Values:
            return take(prepare(group.members[node], group), group.member_indices.ravel())

        inputs = (self.group_node,)
        return Node(NodeKind.RECIPE_TRANSFORM, self._operation, gather_values, inputs, indirect_inputs=(node,))

    def gather_layers(self, prepare: Callable[[Recipe], Recipe]) -> Node:
        """Return a node of the images of each row and its partners. `prepare` runs once per distinct image."""

        def share_sources(values: Values, group: MixGroup) -> Recipe:
            return prepare(as_recipe(values)).with_shared_sources(np.bincount(group.member_indices.ravel()))

        return self.gather_group_values(self.image.node, share_sources)

    def build_plan(self, image_node: Node, transform_node: Node, extra_columns: dict[str, Column]) -> Plan:
        """Return the plan with the mixed image and annotations. Other columns have the first member's values."""
        gathered = {name: column.with_nodes(self.gather_group_values) for name, column in self._annotations.items()}
        image_count = self._image_count
        sizes = Node(
            NodeKind.TRANSFORMED_SIZE, "sizes", lambda _, steps: steps[-1].sizes[::image_count], (transform_node,)
        )

        @cache
        def gather_first_member(node: Node) -> Node:
            def gather_values(chunk: Chunk, group: MixGroup) -> Values:
                return take(group.members[node], group.member_indices[:, 0])

            return Node(NodeKind.COMPUTE, self._operation, gather_values, (self.group_node,), indirect_inputs=(node,))

        plan = self._sampler.plan
        columns = {name: column.with_nodes(gather_first_member) for name, column in plan.columns.items()}
        columns[self._name] = replace(self.image, node=image_node, sizes=sizes, source_transform=None)
        presence = Node(NodeKind.COMPUTE, self._operation, self._compute_presence, (self.group_node,))
        annotations = transform_annotations(
            gathered, self._operation, self.sizes, transform_node, image_count, presence
        )
        return plan.with_columns(columns | annotations | extra_columns)

    def create_transform_node(
        self, get_transforms: Callable[..., list[GeometricTransform]], *extra_inputs: Node
    ) -> Node:
        """`get_transforms` receives the chunk, its group, the image sizes and the values of `extra_inputs`."""

        def compute_transforms(
            chunk: Chunk, group: MixGroup, sizes: Sizes, *extra_values: Any
        ) -> list[GeometricTransform]:
            transforms = get_transforms(chunk, group, sizes, *extra_values)
            max_pixel_count = int(np.maximum(sizes, transforms[-1].sizes).prod(axis=1).max(initial=1))
            chunk.context.estimates[self] = min(max(_CHUNK_PIXELS // max_pixel_count, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
            return transforms

        return Node(NodeKind.COMPUTE, self._operation, compute_transforms, (self.group_node, self.sizes, *extra_inputs))

    def _get_chunk_rows(self, estimates: ChunkEstimates) -> int:
        """Mixing doubles a chunk's fixed cost, so chunks have twice the rows, or more for small images."""
        row_count = min(estimates.get(self, _MIN_CHUNK_ROWS), 2 * self._get_member_limit(estimates))
        return max(2, row_count // _WINDOW_SIZE) * _WINDOW_SIZE

    def _compute_presence(self, chunk: Chunk, group: MixGroup) -> Values:
        """Return, for each image of each row, whether it is used rather than a placeholder."""
        return np.ravel(group.is_applied[:, None] | (np.arange(self._image_count) == 0))

    def _sample_groups(self, chunk: Chunk) -> Any:
        is_applied, uniform = self._sampler.sample_parameters(chunk, _STEP_VALUE_COUNT + _WINDOW_SIZE)
        step_values, partner_values = uniform[:, :_STEP_VALUE_COUNT], uniform[:, _STEP_VALUE_COUNT:]
        order = chunk.context.execution_plan.get_order(self._order)
        positions, length = chunk.rows[:, None], order.length
        # An incomplete last window is extended backward, so that its rows have as many candidates.
        starts = np.clip(positions // _WINDOW_SIZE * _WINDOW_SIZE, 0, max(0, length - _WINDOW_SIZE))
        candidates = starts + np.arange(min(_WINDOW_SIZE, length))
        sort_keys = partner_values[:, : candidates.shape[1]]
        if order.has_adjacent_repeats:  # Other repeats of the same image sort last.
            source_rows = order.resolve(chunk.keys.repeat(candidates.shape[1], candidates.ravel())).rows
            sort_keys = sort_keys + (source_rows.reshape(candidates.shape) == order.resolve(chunk.keys).rows[:, None])
        sort_keys = np.where(candidates == positions, -1, sort_keys)
        shuffled = np.take_along_axis(candidates, sort_keys.argsort(axis=1), axis=1)
        partners = shuffled[:, np.arange(self._image_count) % shuffled.shape[1]]
        selected = np.where(is_applied[:, None], partners, positions)
        members, member_indices = _deduplicate_keys(chunk.keys.repeat(self._image_count, selected.ravel()))
        members_chunk = Chunk(chunk.context, order.resolve(members))
        return MixGroup(members_chunk, member_indices.reshape(selected.shape), is_applied, step_values)


def _deduplicate_keys(keys: RowKeys) -> tuple[RowKeys, NDArray[np.int64]]:
    # Comparing only the row indices is many times faster.
    table, axis = (keys.rows, None) if keys.differ_only_in_rows else (keys.to_array(), 1)
    _, first_indices, member_indices = np.unique(table, return_index=True, return_inverse=True, axis=axis)
    return keys[first_indices], member_indices
