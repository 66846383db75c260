"""Builds batches from the rows of an unbatched plan."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from feedframe.dataframe.execution.collator import CollationSpec, Collator
from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.execution.error_recovery import compute_or_replace
from feedframe.dataframe.execution.isolation import copy_rows
from feedframe.dataframe.execution.row_spans import RowSpans, SpanSlice
from feedframe.dataframe.execution.scheduler import Scheduler
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.logical_plan import Plan, get_output_nodes
from feedframe.dataframe.plan.node import GpuBatchNode, Node, NodeKind, SchedulingHints, create_chunk_limit
from feedframe.dataframe.plan.row_order import RowKeys, RowOrder
from feedframe.dataframe.values.column_values import (
    DeferredImages,
    Indices,
    Values,
    compute_offsets,
    concatenate,
    slice_rows,
)
from feedframe.dataframe.values.row import Row
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.lazy_imports import is_tensor, torch

type RowValues = Chunk | Mapping[Node, Values]
type CollationSpecs = Mapping[str, CollationSpec]


def get_group_row_keys(order: RowOrder, groups: RowKeys, size: int) -> RowKeys:
    """Return the resolved keys of the rows in `groups`, where a group is `size` consecutive rows of `order`."""
    size = min(size, order.length)
    indices = groups.rows.tolist()
    if indices == list(range(indices[0], indices[0] + len(indices))):
        positions = np.arange(indices[0] * size, min((indices[-1] + 1) * size, order.length))
        return order.resolve(groups.repeat(size, positions))
    keys = groups.repeat(size, (groups.rows[:, None] * size + np.arange(size)).ravel())
    return order.resolve(keys[keys.rows < order.length])


def compute_group_sizes(order: RowOrder, groups: Indices, size: int) -> Indices:
    return np.minimum(size, order.length - groups * size)


class BatchAssembler:
    """Collates the slices of one batch."""

    def __init__(self, columns: Mapping[str, Column], specs: CollationSpecs, keys: RowKeys, context: ExecutionContext):
        self._columns, self._specs, self._context = columns, specs, context
        self._collators = {name: Collator(specs[name], keys.rows, context.buffers) for name in columns}
        self._transforms: dict[str, dict[int, Values]] = {}
        """The source transforms of each image column, by the start index of their slice."""

    def add_slice(self, start: int, chunk: RowValues, rows: slice | None = None) -> None:
        """Write the rows of `chunk`, or only `rows` of it, to the batch at index `start`."""

        def get_values(node: Node) -> Values:
            return chunk[node] if rows is None else slice_rows(chunk[node], rows)

        for name, column in self._columns.items():
            values = get_values(column.node)
            if self._specs[name].ragged and isinstance(values, list) and is_tensor(values[0]):
                values = copy_rows(values)  # The collator lists tensors by reference.
            stage = "render" if isinstance(values, DeferredImages) else "batch"
            self._context.call_timed(stage, self._collators[name].add_slice, start, values)
            if column.source_transform:
                self._transforms.setdefault(name, {})[start] = get_values(column.source_transform)

    def build_batch(self) -> Row:
        batch = Row({name: collator.collate() for name, collator in self._collators.items()})
        batch.source_transforms = {
            name: np.asarray(concatenate([slices[start] for start in sorted(slices)]))
            for name, slices in self._transforms.items()
        }
        return batch


class BatchBuilder:
    """Builds all required columns of a batch together, slice by slice, so that shared inputs are computed once."""

    def __init__(self, plan: Plan, specs: CollationSpecs, size: int, wraps: bool) -> None:
        self._plan, self._specs, self._size, self._wraps = plan, specs, size, wraps
        self._nodes: dict[str, Node] = {}

    def create_column(self, name: str) -> Column:
        """Create the batched version of the column `name`."""
        column = self._plan.columns[name]
        inputs = tuple(get_output_nodes([column]))
        limit = create_chunk_limit(inputs)

        def get_values(chunk: Chunk) -> Values:
            return [batch[name] for batch in self._get_batches(chunk)]

        def get_transforms(chunk: Chunk, _values: Values) -> Values:
            return [batch.source_transforms[name] for batch in self._get_batches(chunk)]

        hints = SchedulingHints(
            is_lightweight=True,
            tasks_per_row=ceil_divide(self._size, limit({})),
            get_chunk_rows=lambda estimates: max(1, limit(estimates) // self._size),
        )
        create_node: Callable[..., Node] = Node
        if renderer := (spec := self._specs[name]).renderer:
            is_image = spec.layout is not None and spec.content != "unknown"
            fields: dict[str, Any] = {"column": name, "is_image": is_image, "is_stacked": not spec.ragged}
            create_node = partial(GpuBatchNode, gpus=(renderer.device,), mirrors=renderer.mirrors, **fields)
        node = self._nodes[name] = create_node(NodeKind.BATCH, "batch", get_values, indirect_inputs=inputs, hints=hints)
        transform = column.source_transform and Node(NodeKind.BATCH_SOURCE_TRANSFORM, "batch", get_transforms, (node,))
        layout = spec.layout
        return replace(column, node=node, sizes=None, source_transform=transform, box_polygons=None, layout=layout)

    def compute_valid_mask(self, chunk: Chunk) -> Values:
        """Compute a mask for each batch that is False for the rows that `last="wrap"` repeats."""
        order = chunk.context.execution_plan.get_order(self._plan.order)
        masks = np.arange(self._size) < compute_group_sizes(order, chunk.rows, self._size)[:, None]
        return [torch.from_numpy(mask.copy()) for mask in masks]

    def _get_batches(self, chunk: Chunk) -> list[Row]:
        return chunk.get_or_compute(self, lambda: self._build_batches(chunk.context, chunk.keys))

    def _select_required_columns(self, context: ExecutionContext) -> tuple[dict[str, Column], CollationSpecs]:
        required_nodes, pinned_outputs = context.execution_plan.required_nodes, context.execution_plan.pinned_outputs
        nodes = {name: node for name, node in self._nodes.items() if node in required_nodes}
        specs = {name: replace(self._specs[name], pinned_for=pinned_outputs.get(node)) for name, node in nodes.items()}
        columns = {name: self._plan.columns[name] for name in nodes}
        for name, column in columns.items():
            if column.role == "masks" and column.node.hints.returns_new_memory:
                specs[name] = replace(specs[name], is_private=context.execution_plan.consumer_counts[column.node] == 1)
        return columns, specs

    def _build_batches(self, context: ExecutionContext, groups: RowKeys) -> list[Row]:
        order = context.execution_plan.get_order(self._plan.order)
        columns, specs = context.get_or_compute(self, lambda: self._select_required_columns(context))
        create_assembler = partial(BatchAssembler, columns, specs, context=context)
        nodes = tuple(get_output_nodes(columns.values()))
        has_wrapped_batch = self._wraps and (groups.rows.max() + 1) * self._size > order.length
        spans = None if has_wrapped_batch else self._get_spans(context, order, nodes, groups)
        is_coalesced = len(groups) > 1 and not has_wrapped_batch and context.options.on_error == "raise"
        if spans or is_coalesced:
            return self._build_from_spans(context, spans, order, groups, create_assembler)
        scheduler, batches = Scheduler(context, self._plan, nodes), []
        for index in range(len(groups)):
            keys = get_group_row_keys(order, groups[index : index + 1], self._size)
            if self._wraps:
                keys = keys[np.arange(self._size) % len(keys)]
            assembler = create_assembler(keys)
            scheduler.map_chunks(keys, assembler.add_slice)
            batches.append(assembler.build_batch())
        return batches

    def _get_spans(
        self, context: ExecutionContext, order: RowOrder, nodes: tuple[Node, ...], groups: RowKeys
    ) -> RowSpans | None:
        """Return the spans of this loop, or None if the planner did not select them for this step."""
        if context.execution_plan.spanned_nodes.isdisjoint(self._nodes.values()):
            return None
        assert context.cursor
        spans = context.get_or_compute(
            (self, RowSpans), lambda: RowSpans(nodes, lambda positions: order.resolve(groups.with_rows(positions)))
        )
        spans.end_position = min(order.length, context.cursor.positions.stop * self._size)
        return spans

    def _build_from_spans(
        self,
        context: ExecutionContext,
        spans: RowSpans | None,
        order: RowOrder,
        groups: RowKeys,
        create_assembler: Callable[[RowKeys], BatchAssembler],
    ) -> list[Row]:
        """Build the consecutive batches `groups` from `spans` or, if that is None, any `groups` from one chunk."""
        keys = get_group_row_keys(order, groups, self._size)
        offsets = compute_offsets(compute_group_sizes(order, groups.rows, self._size)).tolist()
        assemblers = [create_assembler(keys[start:stop]) for start, stop in pairwise(offsets)]

        def add_rows(start: int, stop: int, chunk: RowValues, offset: int = 0) -> None:
            """Add the rows `start:stop` of `keys`, which begin at `offset` in `chunk`, to their batches."""
            for index in range(bisect_right(offsets, start) - 1, bisect_left(offsets, stop)):
                first, last = max(start, offsets[index]), min(stop, offsets[index + 1])
                rows = slice(offset + first - start, offset + last - start)
                assemblers[index].add_slice(first - offsets[index], chunk, rows)

        def add_span_slice(spans: RowSpans, origin: int, span_slice: SpanSlice) -> None:
            span, positions = span_slice
            chunk, start, stop = spans.get_values(context, span), positions.start - origin, positions.stop - origin
            if positions and chunk is not None:
                try:
                    add_rows(start, stop, chunk, positions.start - span.positions.start)
                    return
                except InputError:
                    if context.options.on_error == "raise":
                        raise
            if positions:
                compute_or_replace(context, self._plan, spans.nodes, keys[start:stop], partial(add_rows, start, stop))

        if spans is None:
            add_rows(0, len(keys), Chunk(context, keys))
        else:
            origin = int(groups.rows[0]) * self._size
            span_slices = spans.claim_slices(context, range(origin, origin + len(keys)))
            context.map(partial(add_span_slice, spans, origin), span_slices)
        return [assembler.build_batch() for assembler in assemblers]
