"""The `pad` step, which pads sequences to a fixed length."""

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import row_step, step
from feedframe.dataframe.steps.tensors.value_dispatch import Flat, create_rowwise_node, require_representable
from feedframe.dataframe.values.column_values import Ragged, Values, as_ragged
from feedframe.ops import sequences
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_integer


def pad[Frame: FrameBase](
    self: Frame, column: str, max_length: int, value: float = 0, lengths: str | None = None, *, into: str | None = None
) -> Frame:
    """Pad each sequence with `value` to `max_length`, and truncate longer sequences.

    Pad boxes and keypoints after the last geometric step on their image.

    Args:
        column: The column of sequences.
        max_length: The output length.
        value: The padding value.
        lengths: A new column for the number of items of each sequence that are not padding.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the padded sequences.

    Raises:
        InputError: If an argument is invalid or, during iteration, if a row is not a numeric sequence or its dtype
            cannot represent `value`.

    Example:
        >>> frame.pad("tokens", 128, lengths="length").batch(32).truncate("tokens", "length")
    """
    # Sequences of different lengths cannot be stacked, so padding is applied before a `batch` that stacks them.
    batching = self.plan.batching
    is_stacked = batching is not None and column not in batching.ragged
    record_call = row_step if is_stacked else step
    return record_call(_pad)(self, column, max_length, value=value, lengths=lengths, into=into)


def _pad[Frame: FrameBase](
    frame: Frame, column: str, max_length: int, value: float, lengths: str | None, into: str | None
) -> Frame:
    plan = frame.plan
    source = plan.get_column(column)
    max_length = require_integer("max_length", max_length)
    require_representable("value", value, np.dtype(np.float64))
    if lengths == (into or column):
        raise InputError(f"lengths must differ from the name of the padded column, but is {lengths!r}")

    def pad_rows(chunk: Chunk, values: Values) -> Flat:
        rows = _require_sequences(column, values)
        # Empty Python lists have no dtype.
        is_untyped = isinstance(values, list) and not len(rows.items) and not isinstance(values[0], np.ndarray)
        items = rows.items.astype(np.asarray(value).dtype) if is_untyped else rows.items
        if not len(items) and source.role == "boxes":
            items = np.empty((0, 4), np.float32)
        require_representable("value", value, items.dtype)
        return sequences.pad(items, rows.offsets, max_length, value)

    def compute_lengths(chunk: Chunk, values: Values) -> Flat:
        return np.minimum(_require_sequences(column, values).lengths, max_length)

    node = create_rowwise_node(plan, "pad", source.node, pad_rows)
    outputs = {into or column: Column(node, "not-an-image", source.image_column)}
    if lengths is not None:
        outputs[lengths] = Column(create_rowwise_node(plan, "pad", source.node, compute_lengths))
    return frame.with_plan(plan.with_columns(outputs))


_pad.__name__ = "pad"  # The step name that the plan records.


def _require_sequences(column: str, values: Values) -> Ragged:
    try:
        rows = as_ragged(values)
    except TypeError, ValueError:
        rows = None
    if rows is None or rows.items.dtype.kind not in "biuf":
        raise InputError(f"column {column!r} must hold a sequence of numbers in each row")
    return rows
