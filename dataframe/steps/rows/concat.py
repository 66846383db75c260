"""The `concat` step, which concatenates the rows of several frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, starmap
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.column import NODE_FIELDS, Column, unify_mask_states
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import (
    IMAGE_SIZE_KINDS,
    LIGHTWEIGHT_CHUNK_ROWS,
    Node,
    NodeKind,
    SchedulingHints,
    collect_dependencies,
    create_chunk_limit,
)
from feedframe.dataframe.plan.row_order import Partition, RowKeys, RowOrder, SourceIdentity
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.plan.versioned_node import concatenate_versions
from feedframe.dataframe.steps.images.read import create_policy_node
from feedframe.dataframe.steps.images.transform_nodes import as_image
from feedframe.dataframe.values.annotations import concatenate_annotations
from feedframe.dataframe.values.column_values import Indices, Values, compute_offsets, concatenate, take
from feedframe.ops.errors import InputError

_MATCHING_FIELDS = (
    "role",
    "image_column",
    "layout",
    "is_normalized",
    "min_visibility",
    "flip_pairs",
    "mask_stride",
    "transformed_from",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConcatOrder(RowOrder):
    """Source rows are indexed consecutively across `parts`, so a row has the same index in any order."""

    parts: tuple[RowOrder, ...]
    starts: Indices
    source_starts: Indices

    def resolve(self, keys: RowKeys) -> RowKeys:
        keys_by_part, inverse = _group_by_part(keys, self.starts)
        resolved = []
        for index, part_keys in keys_by_part.items():
            source_keys = self.parts[index].resolve(part_keys)
            resolved.append(source_keys.with_rows(source_keys.rows + self.source_starts[index]))
        return resolved[0] if inverse is None else RowKeys.concatenate(resolved)[inverse]

    def repartition(self, partition: Partition) -> RowOrder:
        parts = tuple(part.repartition(partition) for part in self.parts)
        if parts == self.parts:
            return self
        starts = compute_offsets([part.length for part in parts])
        layout = self.source_layout if partition.uses_layout else None
        fields: dict[str, Any] = {"source_layout": layout, "membership_changed_by": _find_membership_change(parts)}
        return replace(self, parts=parts, starts=starts, length=int(starts[-1]), **fields)

    def expand_source_keys(self, keys: RowKeys, source: SourceIdentity) -> Indices:
        if source is self:
            return keys.rows
        keys_by_part, _ = _group_by_part(keys, self.source_starts)
        return np.concatenate(
            [self.parts[index].expand_source_keys(keys, source) for index, keys in keys_by_part.items()]
        )

    def get_layout(self) -> BlockLayout | None:
        layouts = [part.get_layout() for part in self.parts]
        if any(part.source_layout and not layout for part, layout in zip(self.parts, layouts, strict=True)):
            return None
        return _concatenate_layouts(layouts, self.starts)

    def get_unshuffled_order(self) -> RowOrder:
        return replace(self, parts=tuple(part.get_unshuffled_order() for part in self.parts), is_epoch_dependent=False)


@step
def concat[Frame: FrameBase](self: Frame, *others: FrameBase | Sequence[FrameBase]) -> Frame:
    """Append the rows of other frames to this frame's rows.

    Each row is computed by the steps of its own frame, with the size check and EXIF convention of its own dataset.
    A frame that occurs twice is augmented independently.

    Args:
        *others: Frames, or lists of frames.

    Returns:
        A new frame with the seed and options of this frame.

    Raises:
        InputError: If an argument is not a frame, or if the frames differ in columns, classes, batching or pinned
            epoch.

    Example:
        >>> real.concat(synthetic).shuffle()
    """
    frames: list[Any] = [self]
    for other in others:
        frames.extend(other if isinstance(other, list | tuple) else [other])
    if invalid_types := [type(frame).__name__ for frame in frames if not isinstance(frame, FrameBase)]:
        raise InputError(f"concat takes frames, not {invalid_types[0]}")
    plans = [frame.plan for frame in frames]
    _require_equal("columns", [sorted(plan.columns) for plan in plans])
    _require_equal("row type", ["batches" if plan.is_batched else "single rows" for plan in plans])
    _require_equal("pinned epoch", [frame.pipeline.pinned_epoch for frame in frames])
    classes = [plan.classes for plan in plans if plan.classes is not None]
    _require_equal("classes (classes= sets their indices)", classes)
    order = _concatenate_orders(plans)
    combined_plan = replace(
        self.plan,
        order=order,
        columns={name: _concatenate_columns(order, name, plans) for name in self.columns},
        rng_names=tuple(rng_name for plan in plans for rng_name in plan.rng_names),
        rng_salt=max(plan.rng_salt for plan in plans),
        world_size=max(plan.world_size for plan in plans),
        detected_world_size=min(filter(None, (plan.detected_world_size for plan in plans)), default=None),
        classes=classes[0] if classes else None,
        annotations=concatenate_annotations([plan.annotations for plan in plans]),
    )
    return self.with_plan(combined_plan)


def _require_equal(subject: str, values: list[Any]) -> None:
    for value in values:
        if value != values[0]:
            raise InputError(f"concat needs the same {subject} in all frames: {values[0]!r:.200} != {value!r:.200}")


def _concatenate_orders(plans: list[Plan]) -> ConcatOrder:
    parts = tuple(plan.order for plan in plans)
    starts = compute_offsets([part.length for part in parts])
    source_starts = compute_offsets([part.source_length for part in parts])
    repeating_part = max(parts, key=lambda part: (part.is_mixed, part.repeated_by is not None))
    repeated_by = repeating_part.repeated_by
    if not repeated_by and any(starmap(_may_overlap, combinations(plans, 2))):
        repeated_by = "concat"
    return ConcatOrder(
        length=int(starts[-1]),
        source_length=int(source_starts[-1]),
        is_epoch_dependent=any(part.is_epoch_dependent for part in parts),
        membership_changed_by=_find_membership_change(parts),
        repeated_by=repeated_by,
        has_adjacent_repeats=any(part.has_adjacent_repeats for part in parts),
        is_mixed=repeating_part.is_mixed,
        rank=max(part.rank for part in parts),
        shard_call_count=max(part.shard_call_count for part in parts),
        has_equal_shards=any(part.has_equal_shards for part in parts),
        source_layout=_concatenate_layouts([part.source_layout for part in parts], source_starts),
        window_bytes=max((part.window_bytes for part in parts if part.source_layout), default=parts[0].window_bytes),
        parts=parts,
        starts=starts,
        source_starts=source_starts,
    )


def _find_membership_change(parts: Sequence[RowOrder]) -> str | None:
    return next((part.membership_changed_by for part in parts if part.membership_changed_by), None)


def _concatenate_layouts(layouts: list[BlockLayout | None], starts: Indices) -> BlockLayout | None:
    """A part without a layout gets one like the others', so that `shuffle` interleaves it with them evenly."""
    if not any(layouts):
        return None
    template = BlockLayout.concatenate(list(filter(None, layouts)))
    row_counts = np.diff(starts).tolist()
    return BlockLayout.concatenate(
        [layout or template.create_similar(row_count) for layout, row_count in zip(layouts, row_counts, strict=True)]
    )


def _may_overlap(first: Plan, second: Plan) -> bool:
    """Whether two plans may contain the same row of one source."""
    if first.source_id is not second.source_id:
        return False
    orders = first.order, second.order
    if any(order.membership_changed_by for order in orders) or orders[0].source_length != orders[1].source_length:
        return True
    is_in_first = np.zeros(orders[0].source_length, bool)
    is_in_first[orders[0].get_unshuffled_order().compute_source_rows(0)] = True
    return bool(is_in_first[orders[1].get_unshuffled_order().compute_source_rows(0)].any())


def _group_by_part(keys: RowKeys, starts: Indices) -> tuple[dict[int, RowKeys], Indices | None]:
    """Return the local keys by part index, and the inverse permutation, which is None for a single part."""
    row_range = (keys.rows.min(), keys.rows.max()) if len(keys) else (0, 0)
    first, last = (starts[:-1].searchsorted(row_range, side="right") - 1).tolist()
    if first == last:
        return {first: keys.with_rows(keys.rows - starts[first])}, None
    part_indices = starts.searchsorted(keys.rows, side="right") - 1
    return _split_keys(keys.with_rows(keys.rows - starts[part_indices]), part_indices)


def resolve_parts(parts: Sequence[RowOrder], keys: RowKeys, part_indices: Indices) -> RowKeys:
    """Resolve each of `keys` with the part that `part_indices` selects."""
    if not len(keys):
        return keys
    keys_by_part, inverse = _split_keys(keys, part_indices)
    return RowKeys.concatenate([parts[index].resolve(keys) for index, keys in keys_by_part.items()])[inverse]


def _split_keys(keys: RowKeys, part_indices: Indices) -> tuple[dict[int, RowKeys], Indices]:
    used_parts = np.flatnonzero(np.bincount(part_indices)).tolist()
    positions = {part: np.flatnonzero(part_indices == part) for part in used_parts}
    inverse = np.empty(len(keys), np.int64)
    inverse[np.concatenate(list(positions.values()))] = np.arange(len(keys))
    return {part: keys[indices] for part, indices in positions.items()}, inverse


def _concatenate_columns(order: ConcatOrder, name: str, plans: list[Plan]) -> Column:
    columns = unify_mask_states([plan.columns[name] for plan in plans])
    for field in _MATCHING_FIELDS:
        _require_equal(f"{field!r} of column {name!r}", [getattr(column, field) for column in columns])
    # `repr` makes NaN equal to NaN.
    _require_equal(f"'fill' of column {name!r}", [repr(column.fill) for column in columns])
    if any(column.source_transform for column in columns) and not plans[0].is_batched:
        columns = list(map(as_image, columns))  # Otherwise transformed parts would lose `source_transform`.
    # Parts without declarations get the default policy, so that the other parts' declarations are retained.
    default_policy = create_policy_node("apply", NodeKind.SOURCE)  # `cache` accepts only a concat of sources.
    if any(map(_has_declared_sizes, columns)):
        columns = [replace(column, sizes=column.sizes or default_policy) for column in columns]
    if any(column.declarations for column in columns):
        columns = [replace(column, declarations=column.declarations or default_policy) for column in columns]
    fields: dict[str, Any] = {}
    for field in NODE_FIELDS:
        nodes = tuple(getattr(column, field) for column in columns)
        fields[field] = _concatenate_nodes(order, nodes) if all(nodes) else None
    scalings = {column.scaling for column in columns}
    classes = {column.classes for column in columns} - {None}
    fields["classes"] = classes.pop() if len(classes) == 1 else None
    fields["keypoint_names"] = (
        columns[0].keypoint_names if len({column.keypoint_names for column in columns}) == 1 else ()
    )
    return replace(columns[0], **fields, scaling=scalings.pop() if len(scalings) == 1 else None)


def _has_declared_sizes(column: Column) -> bool:
    """Whether `column.sizes` contains the declarations of paths, rather than the sizes of images."""
    sizes = column.sizes
    return sizes is not None and all(node.kind not in IMAGE_SIZE_KINDS for node in collect_dependencies([sizes]))


def _concatenate_nodes(order: ConcatOrder, nodes: tuple[Node, ...]) -> Node:
    def split_chunk(chunk: Chunk) -> tuple[dict[int, Chunk], Indices | None]:
        keys_by_part, inverse = _group_by_part(chunk.keys, order.source_starts)
        chunks = {index: Chunk(chunk.context, keys.with_repeat_id(index)) for index, keys in keys_by_part.items()}
        return chunks, inverse

    def compute(chunk: Chunk) -> Values:
        chunks, inverse = chunk.get_or_compute(order, lambda: split_chunk(chunk))
        parts = [part_chunk[nodes[index]] for index, part_chunk in chunks.items()]
        return parts[0] if inverse is None else take(concatenate(parts), inverse)

    hints = SchedulingHints(
        tasks_per_row=max(node.hints.tasks_per_row for node in nodes),
        max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS,
        is_lightweight=True,
        get_chunk_rows=create_chunk_limit(nodes),
    )
    node = Node(NodeKind.CONCAT, "concat", compute, indirect_inputs=nodes, hints=hints)
    return concatenate_versions(node, order.source_starts)
