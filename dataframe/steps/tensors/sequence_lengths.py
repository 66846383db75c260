"""The steps that compute attention masks and truncate batches from sequence lengths."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.steps.tensors.value_dispatch import (
    as_flat,
    create_tensor_like,
    get_groups,
    map_groups,
    require_numpy_dtype,
)
from feedframe.dataframe.values.column_values import Ragged, Values, as_numpy, as_ragged, slice_rows, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import is_tensor, torch
from feedframe.ops.runtime.memory import BufferPool
from feedframe.ops.sequences import require_integer_range, write_square_masks
from feedframe.ops.validation import normalize_names, require_integer

_MASK_CHUNK_BYTES = 16 << 20
"""Bounds a chunk's masks at `max_length`: with `variable_size`, earlier batches do not predict their size."""
_MAX_LENGTH = 1 << 31


@step
def one_squared[Frame: FrameBase](
    self: Frame,
    columns: str | Iterable[str],
    max_length: int,
    variable_size: bool = False,
    into: str | Iterable[str] | None = None,
    *,
    dtype: Any = "int32",
) -> Frame:
    """Convert each length to a square attention mask that is 1 where both indices are below the length.

    Args:
        columns: The columns of lengths.
        max_length: The maximum length, and the side of the masks unless `variable_size` is true.
        variable_size: If true, the side is the batch's maximum length over all `columns` and groups.
        into: One output name per column. By default, the results replace `columns`.
        dtype: The dtype of the result.

    Returns:
        A new frame with the masks.

    Raises:
        InputError: If an argument is invalid or, during iteration, if a length exceeds `max_length`.

    Example:
        >>> frame.batch(32).one_squared("length", 128, variable_size=True, into="mask")
    """
    plan = self.plan
    names = normalize_names(columns)
    outputs = _pair_output_names(names, into)
    max_length, output_dtype = require_integer("max_length", max_length), require_numpy_dtype(dtype)
    max_length_node = _create_max_length_node(plan, "one_squared", names, max_length)

    def create_masks(buffers: BufferPool, side: int, lengths: NDArray[np.int64]) -> NDArray[Any]:
        output_masks = buffers.allocate((*lengths.shape, side, side), output_dtype)
        write_square_masks(lengths, output_masks)
        return output_masks

    def compute_masks(name: str, chunk: Chunk, values: Values, sides: Any = None) -> Values:
        if not plan.is_batched and sides is None and isinstance(flat := as_flat(values), np.ndarray):
            return create_masks(chunk.context.buffers, max_length, _require_lengths(name, flat, max_length))
        _require_lengths(name, _flatten_lengths(chunk, values).items, max_length)
        buffers = chunk.context.buffers

        def create_group_masks(side: int, group: Any) -> Any:
            output_masks = create_masks(buffers, side, np.asarray(as_numpy(group), np.int64))
            return create_tensor_like(output_masks, group) if plan.is_batched else output_masks

        sides = [max_length] * len(chunk) if sides is None else sides.tolist()
        rows = zip(to_rows(values), sides, strict=True)
        return [map_groups(row, partial(create_group_masks, side)) for row, side in rows]

    row_bytes = max_length**2 * output_dtype.itemsize * (plan.global_rows_per_step // plan.world_size)
    hints = SchedulingHints(max_chunk_rows=max(1, _MASK_CHUNK_BYTES // row_bytes), returns_new_memory=True)

    def create_column(name: str) -> Column:
        inputs = (plan.get_column(name).node, *([max_length_node] if variable_size else []))
        node = Node(NodeKind.COMPUTE, "one_squared", partial(compute_masks, name), inputs, hints=hints)
        return Column(node, "not-an-image")

    return self.with_plan(plan.with_columns({output: create_column(name) for name, output in outputs}))


@step
def truncate[Frame: FrameBase](
    self: Frame, columns: str | Iterable[str], lengths: str | Iterable[str], *, into: str | Iterable[str] | None = None
) -> Frame:
    """Truncate a batch of padded sequences to its maximum length.

    The result is contiguous, and retains its dtype and the padding of shorter sequences. Before `batch`, each row
    is truncated to its own length.

    Args:
        columns: The columns of padded sequences.
        lengths: The columns of lengths. The maximum is taken over all of them and over all groups.
        into: One output name per column. By default, the results replace `columns`.

    Returns:
        A new frame with the truncated sequences.

    Raises:
        InputError: If `into` is invalid or, during iteration, if a sequence is not padded or is shorter than its
            length.

    Example:
        >>> frame.pad("tokens", 128, lengths="length").batch(32).truncate("tokens", "length")
    """
    plan = self.plan
    outputs = _pair_output_names(normalize_names(columns), into)
    max_length_node = _create_max_length_node(plan, "truncate", normalize_names(lengths), _MAX_LENGTH)
    first_lengths = plan.get_column(normalize_names(lengths)[0]).node

    def compute(name: str, chunk: Chunk, values: Values, length_values: Values, widths: Any) -> Values:
        # The sequence axis is the first axis that the lengths do not have.
        axis = np.ndim(get_groups(to_rows(slice_rows(length_values, slice(0, 1)))[0])[0])
        if axis == 0 and not plan.is_batched:
            return _truncate_rows(name, as_ragged(values), widths)
        rows = zip(to_rows(values), widths.tolist(), strict=True)
        return [map_groups(row, partial(_truncate_batch, name, axis, width)) for row, width in rows]

    def create_column(name: str) -> Column:
        source = plan.get_column(name)
        node = Node(NodeKind.COMPUTE, "truncate", partial(compute, name), (source.node, first_lengths, max_length_node))
        return replace(source, node=node, sizes=None, box_polygons=None)

    return self.with_plan(plan.with_columns({output: create_column(name) for name, output in outputs}))


def _pair_output_names(names: tuple[str, ...], into: str | Iterable[str] | None) -> list[tuple[str, str]]:
    outputs = names if into is None else normalize_names(into)
    if not names or not len(names) == len(outputs) == len(set(outputs)):
        raise InputError(f"each of the columns {list(names)} needs a distinct name in into, but got {list(outputs)}")
    return list(zip(names, outputs, strict=True))


def _require_lengths(name: str, lengths: Any, maximum: int) -> NDArray[np.int64]:
    return require_integer_range(f"the lengths in {name!r}", np.asarray(as_numpy(lengths)), maximum)


def _flatten_lengths(chunk: Chunk, values: Values) -> Ragged:
    """Return each row's lengths over all its groups, so that one vectorized call validates them."""

    def flatten_row(row: Any) -> NDArray[Any]:
        return np.concatenate(list(map(as_numpy, row)), None) if isinstance(row, tuple) else np.ravel(as_numpy(row))

    key = _flatten_lengths, id(values)  # The chunk keeps `values` alive, so the id is unique.
    return chunk.get_or_compute(key, lambda: Ragged.from_rows(list(map(flatten_row, to_rows(values)))))


def _create_max_length_node(plan: Plan, operation: str, names: tuple[str, ...], maximum: int) -> Node:
    """Return a node of each row's maximum length over the columns `names`."""
    if not names:
        raise InputError(f"{operation} needs at least one column of lengths")

    def compute_maxima(chunk: Chunk, name: str, values: Values) -> Any:
        if isinstance(values, np.ndarray):
            return _require_lengths(name, values, maximum).reshape(len(values), -1).max(axis=1, initial=0)
        flat_lengths, result = _flatten_lengths(chunk, values), np.zeros(len(chunk), np.int64)
        np.maximum.at(result, flat_lengths.row_indices, _require_lengths(name, flat_lengths.items, maximum))
        return result

    def compute(chunk: Chunk, *values: Values) -> Values:
        return reduce(np.maximum, map(partial(compute_maxima, chunk), names, values, strict=True))  # type: ignore[no-any-return]

    return Node(NodeKind.COMPUTE, operation, compute, tuple(plan.get_column(name).node for name in names))


def _truncate_rows(name: str, rows: Ragged, widths: NDArray[np.int64]) -> Ragged:
    if len(short_rows := np.flatnonzero(widths > rows.lengths)):
        raise _create_length_error(name, widths[short_rows[0]], (int(rows.lengths[short_rows[0]]),))
    return rows.filter_items(np.arange(len(rows.items)) < np.repeat(rows.offsets[:-1] + widths, rows.lengths))


def _truncate_batch(name: str, axis: int, width: int, padded: Any) -> Any:
    if not (isinstance(padded, np.ndarray) or is_tensor(padded)):
        raise InputError(f"truncate needs padded sequences, but {name!r} is a list; pad it first")
    if padded.ndim <= axis or padded.shape[axis] < width:
        raise _create_length_error(name, width, tuple(padded.shape))
    slices = (*[slice(None)] * axis, slice(width))
    if isinstance(padded, np.ndarray):
        return padded[slices].copy()
    # Copy with NumPy, because torch would start its own threads in addition to the workers.
    is_numpy_compatible = padded.is_cpu and padded.dtype != torch.bfloat16
    return torch.from_numpy(as_numpy(padded)[slices].copy()) if is_numpy_compatible else padded[slices].contiguous()


def _create_length_error(name: str, width: int, shape: tuple[int, ...]) -> InputError:
    return InputError(f"cannot truncate {name!r} to the length {width}: its shape is {shape}")
