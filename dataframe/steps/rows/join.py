"""The `join` step, which adds the columns of the matching rows of another frame."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa

from feedframe.dataframe.execution.arrow_table import compute_arrow, expand_matches
from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import NODE_FIELDS, Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.index_order import IndexOrder
from feedframe.dataframe.plan.logical_plan import Plan, StepKind
from feedframe.dataframe.plan.node import (
    LIGHTWEIGHT_CHUNK_ROWS,
    FileReadNode,
    JoinNode,
    Node,
    NodeKind,
    SchedulingHints,
    collect_dependencies,
    create_chunk_limit,
)
from feedframe.dataframe.plan.row_order import GroupOrder, RowKeys
from feedframe.dataframe.plan.step_recording import describe_call, with_step
from feedframe.dataframe.sources.arrow import build_plan_from_table
from feedframe.dataframe.steps.rows.index_selection import get_unshuffled_plan, select_rows
from feedframe.dataframe.steps.rows.key_matching import match_keys, pair_positions
from feedframe.dataframe.steps.rows.shuffle import add_shuffle
from feedframe.dataframe.values.column_values import Indices, Ragged, Values, compute_offsets, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.validation import normalize_names, require_choice

JoinType = Literal["inner", "left", "semi", "anti"]


def join[Frame: FrameBase](
    self: Frame, other: Any, on: str | Iterable[str], *, how: JoinType = "inner", suffix: str | None = None
) -> Frame:
    """Add the columns of the rows of `other` that have the same keys. A row occurs once for each of its matches.

    Only the keys are computed during this call. The rows retain their order, and a shuffled frame remains shuffled.
    A missing key matches nothing. Class indices match by class name if the other key has strings or other classes.

    Args:
        other: A frame, an Arrow table, or a pandas or polars frame.
        on: The key columns, which both frames have. They must not be random.
        how: "inner" drops the rows without a match. "left" retains them, with None in the new columns, or NaN for
            floats and an empty array for lists of numbers. "semi" selects the rows with a match and "anti" those
            without one, and neither adds columns.
        suffix: Appended to the name of each new column that this frame already has.

    Returns:
        A new frame with the seed and options of this frame.

    Raises:
        InputError: If the keys are random or cannot be compared, a column name conflicts, a frame is batched, its set
            of rows differs between epochs, or "left" would leave a row without its image.

    Example:
        >>> DataFrame.from_folder("photos").join(DataFrame.from_csv("ratings.csv"), on="path", how="left")
    """
    if not isinstance(other, FrameBase):
        if not hasattr(other, "__arrow_c_stream__"):
            raise InputError(f"join takes a frame or an Arrow, pandas or polars table, not {type(other).__name__}")
        other = self.from_plan(build_plan_from_table(other, 0, "from_arrow(...)"))
    require_choice("how", how, get_args(JoinType))
    if not (names := normalize_names(on)):
        raise InputError("join needs at least one column in on=")
    if not isinstance(suffix, str | None):
        raise InputError(f"suffix must be a string, but is {suffix!r:.60}")
    plan, keywords = _join_plans(self.plan, other.plan, names, how, suffix), {"on": list(names), "how": how}
    # Unlike the `step` decorator, this identifies a table by the frame that wraps it, without converting its rows.
    call, identity = describe_call("join", other, **keywords), {"other": other, "suffix": suffix, **keywords}
    return with_step(self, StepKind.TRANSFORM, call, plan, identity, (other.plan, *keywords.items()))


def _join_plans(plan: Plan, other: Plan, on: Sequence[str], how: JoinType, suffix: str | None) -> Plan:
    left, right = get_unshuffled_plan(plan, "join"), get_unshuffled_plan(other, "join")
    for name in on:
        left.get_column(name)
        right.get_column(name)
    adds_columns = how in ("inner", "left")
    new_names = _name_columns(left, right, on, suffix) if adds_columns else {}
    codes, right_codes = match_keys(left, right, on)
    left_positions, positions = pair_positions(codes, right_codes) if adds_columns else (np.arange(len(codes)), codes)
    has_repeats = len(positions) > len(codes)
    if how != "left":
        is_selected = positions < 0 if how == "anti" else positions >= 0
        left_positions, positions = left_positions[is_selected], positions[is_selected]
    rows = left.order.compute_source_rows(0)[left_positions]
    if has_repeats:
        plan, rows = _repeat_rows(plan, left_positions, rows), np.arange(len(rows))
    elif len(positions) < len(codes):
        plan = select_rows(plan, left_positions)
    if not new_names:
        return plan
    if not (is_matched := positions >= 0).all():
        _reject_missing_images(right, new_names, int((~is_matched).sum()))
    matched_rows = np.full(plan.order.source_length, -1)
    right_rows = right.order.compute_source_rows(0)
    matched_rows[rows[is_matched]] = right_rows[positions[is_matched]]
    lookup = _RowLookup(matched_rows, right.order.source_length, right_rows[:1].copy())
    plan = plan.with_columns(_join_columns(left, right, plan.columns, new_names, cache(lookup.create_node)))
    has_new_labels = any(right.columns[name].classes for name in new_names)
    if has_new_labels and not any(column.classes for column in left.columns.values()):
        plan = replace(plan, classes=right.classes)
    return plan


def _repeat_rows(plan: Plan, positions: Indices, source_rows: Indices) -> Plan:
    """Make each of `positions` of the unshuffled order a source row of its own, so that it can have its own match."""
    if plan.is_sharded:
        raise InputError("a join with several matches for a row must come before shard, which balances the row counts")
    members = IndexOrder.from_positions(plan.order.get_unshuffled_order(), positions)
    order = replace(GroupOrder.from_members(members, "join"), repeated_by="a join with several matches for a row")
    create_node = cache(_RowLookup(source_rows, members.source_length, source_rows[:1]).create_node)
    columns = {name: column.with_nodes(create_node) for name, column in plan.columns.items()}
    result = replace(plan, order=order, columns=columns, annotations=None)
    return add_shuffle(result, plan.order.window_bytes) if plan.order.is_epoch_dependent else result


def _name_columns(left: Plan, right: Plan, keys: Sequence[str], suffix: str | None) -> dict[str, str]:
    """Return the name in the result of each column of `right` that is not a key."""
    names = {
        name: name + (suffix or "") if name in left.columns else name for name in right.columns if name not in keys
    }
    all_names = [*left.columns, *names.values()]
    if conflicts := [name for name in dict.fromkeys(names.values()) if all_names.count(name) > 1]:
        raise InputError(f"join would create the columns {conflicts} twice; pass a distinct suffix=, or drop them")
    return names


def _reject_missing_images(right: Plan, names: Iterable[str], unmatched_count: int) -> None:
    for name in names:
        column = right.columns[name]
        has_state = any(getattr(column, field) for field in NODE_FIELDS if field != "node")
        if column.is_geometric or column.role == "views" or has_state:
            raise InputError(
                f"{unmatched_count:,} rows have no match, but the images or annotations in {name!r} cannot be missing; "
                "pass how='inner', or drop that column from the other frame"
            )


def _join_columns(
    left: Plan,
    right: Plan,
    left_columns: Mapping[str, Column],
    names: Mapping[str, str],
    create_node: Callable[[Node], Node],
) -> dict[str, Column]:
    columns = {}
    for name, new_name in names.items():
        column = right.columns[name]
        image, origin = column.image_column, column.transformed_from
        if column.is_geometric and image and image not in names and image in left.columns:
            _validate_annotated_paths(left, image, name)
            # The declared size and EXIF convention, to which the coordinates refer.
            if image in right.columns and (sizes := right.columns[image].sizes):
                columns[image] = replace(left_columns[image], sizes=create_node(sizes))
        columns[new_name] = replace(
            column.with_nodes(create_node),
            image_column=image and names.get(image, image),
            transformed_from=origin and names.get(origin, origin),
        )
    return columns


def _validate_annotated_paths(left: Plan, key: str, name: str) -> None:
    """Raise unless `read_image` can later bind the annotation column `name` to the images at the paths `key`."""
    paths, nodes = left.columns[key], collect_dependencies(column.node for column in left.columns.values())
    if paths.is_image or any(isinstance(node, FileReadNode) and node.inputs[0] is paths.node for node in nodes):
        raise InputError(f"{name!r} annotates the images in {key!r}, so join must come before read_image")
    if left.get_annotation_columns(key):
        raise InputError(f"both frames annotate the images in {key!r}; drop the annotation columns of one of them")


@dataclass(frozen=True, eq=False)
class _RowLookup:
    """Evaluates nodes of the other frame on the rows that match those of a chunk."""

    matched_rows: Indices
    other_source_length: int
    first_row: Indices
    """Evaluated for a chunk without matches, whose missing values depend on the type. Empty if there are no rows."""

    def create_node(self, node: Node) -> Node:
        hints = SchedulingHints(
            max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS, is_lightweight=True, get_chunk_rows=create_chunk_limit([node])
        )
        return JoinNode(
            NodeKind.CONCAT,
            "join",
            partial(self._compute_values, node),
            indirect_inputs=(node,),
            hints=hints,
            read_arrow=partial(self._compute_arrow, node),
            matched_rows=self.matched_rows,
            other_source_length=self.other_source_length,
        )

    def _select_matches(self, chunk: Chunk) -> tuple[Chunk, Any]:
        rows = self.matched_rows.take(chunk.rows)
        if not (is_matched := rows >= 0).any():
            return Chunk(chunk.context, RowKeys.from_positions(self.first_row, chunk.keys.epoch)), is_matched
        # Rows with the same match get distinct random values.
        return Chunk(chunk.context, chunk.keys.with_repeat_id(chunk.rows).with_rows(rows)[is_matched]), is_matched

    def _compute_arrow(self, node: Node, chunk: Chunk) -> Any:
        matches, is_matched = chunk.get_or_compute(self, lambda: self._select_matches(chunk))
        return expand_matches(compute_arrow(matches, node), is_matched) if len(matches) else pa.nulls(len(chunk))

    def _compute_values(self, node: Node, chunk: Chunk) -> Values:
        matches, is_matched = chunk.get_or_compute(self, lambda: self._select_matches(chunk))
        values = matches[node] if len(matches) else []
        if len(values) == len(chunk) and is_matched.all():
            return values
        match_count = np.count_nonzero(is_matched)
        if isinstance(values, Ragged):
            lengths = np.zeros(len(chunk), np.int64)
            lengths[is_matched] = values.lengths[:match_count]
            return Ragged(values.items[: lengths.sum()], compute_offsets(lengths))
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            result = np.full((len(chunk), *values.shape[1:]), np.nan, values.dtype)
            result[is_matched] = values[:match_count]
            return result
        matched_values = iter(to_rows(values))
        return [next(matched_values) if has_match else None for has_match in is_matched.tolist()]
