"""Finds the rows of one frame that have the same keys as each row of another, for `join`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.steps.rows.index_selection import compute_keys
from feedframe.dataframe.values.arrow_columns import has_class_indices, lookup_class_names, normalize_keys
from feedframe.dataframe.values.column_values import Indices, compute_offsets
from feedframe.ops.errors import InputError

_MAX_PAIR_COUNT = 100_000_000


class _KeyPair(NamedTuple):
    left: pa.ChunkedArray
    right: pa.ChunkedArray


def match_keys(left: Plan, right: Plan, names: Sequence[str]) -> tuple[Indices, Indices]:
    """For each position of `left` and of `right`, return the first of `right` with its keys, or -1. Null has none."""
    keys = zip(names, compute_keys(left, names, "join"), compute_keys(right, names, "join"), strict=True)
    pairs = [
        _unify_types(name, _KeyPair(*columns), left.columns[name].classes, right.columns[name].classes)
        for name, *columns in keys
    ]
    combined = pairs[0]
    for pair in pairs[1:]:
        # Each code is less than the row count, so this product fits in int64.
        high_codes, low_codes = _find_first_positions(combined), _find_first_positions(pair)
        combined = _KeyPair(
            *(
                pc.add(pc.multiply(high, right.order.length), low)
                for high, low in zip(high_codes, low_codes, strict=True)
            )
        )
    codes = _find_first_positions(combined)
    return np.asarray(codes.left.fill_null(-1).to_numpy()), np.asarray(codes.right.fill_null(-1).to_numpy())


def pair_positions(left_codes: Indices, right_codes: Indices) -> tuple[Indices, Indices]:
    """Return the left and right positions of all pairs of equal `match_keys` codes. -1 occurs in one pair, with -1."""
    group_sizes = np.bincount(right_codes + 1, minlength=1)
    if group_sizes[1:].max(initial=0) <= 1:
        return np.arange(len(left_codes)), left_codes
    counts = np.where(left_codes < 0, 1, group_sizes[left_codes + 1])
    if (pair_count := int(counts.sum())) > max(_MAX_PAIR_COUNT, len(left_codes) + len(right_codes)):
        raise InputError(
            f"join would create {pair_count:,} rows, above the limit of {_MAX_PAIR_COUNT:,}, because the keys repeat "
            "in both frames; add columns to on=, or pass how='semi' to only select rows"
        )
    shifts = compute_offsets(group_sizes)[left_codes + 1] - compute_offsets(counts)[:-1]
    right_positions = right_codes.argsort(kind="stable")[np.arange(pair_count) + shifts.repeat(counts)]
    return np.arange(len(left_codes)).repeat(counts), np.where(left_codes.repeat(counts) < 0, -1, right_positions)


def _find_first_positions(keys: _KeyPair) -> _KeyPair:
    """Replace each key by the position of its first occurrence on the right, or by null. One hash table serves both."""
    both = pa.chunked_array([*keys.left.chunks, *keys.right.chunks], keys.left.type)
    positions = pc.index_in(both, value_set=keys.right, skip_nulls=True).cast(pa.int64())
    return _KeyPair(positions[: len(keys.left)], positions[len(keys.left) :])


def _unify_types(
    name: str, keys: _KeyPair, left_classes: Sequence[str] | None, right_classes: Sequence[str] | None
) -> _KeyPair:
    """Class indices are compared by name with strings, and with the indices of other classes."""

    def resolve_names(column: pa.ChunkedArray, classes: Sequence[str] | None) -> pa.ChunkedArray:
        has_names = classes is not None and has_class_indices(column.type)
        return normalize_keys(lookup_class_names(column, classes or ())) if has_names else column

    has_other_classes = left_classes and right_classes and left_classes != right_classes
    if has_other_classes or pa.large_string() in (keys.left.type, keys.right.type):
        keys = _KeyPair(resolve_names(keys.left, left_classes), resolve_names(keys.right, right_classes))
    # The type of a column without values is arbitrary.
    types = [column.type for column in keys if column.null_count < len(column)] or [pa.int64()]
    try:
        schemas = [pa.schema({"key": arrow_type}) for arrow_type in types]
        key_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return _KeyPair(
            *(
                column.cast(key_type)
                if column.null_count < len(column)
                else pa.chunked_array([pa.nulls(len(column), key_type)])
                for column in keys
            )
        )
    except pa.ArrowException:
        raise InputError(
            f"join cannot compare {name!r}, which is {keys.left.type} in this frame and {keys.right.type} in the "
            "other; convert one of them with map"
        ) from None
