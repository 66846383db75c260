"""The steps that convert numeric labels to training targets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import MAX_LIGHTWEIGHT_ROW_BYTES
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.steps.tensors.value_dispatch import (
    Flat,
    as_flat,
    create_rowwise_node,
    require_numpy_dtype,
    require_representable,
)
from feedframe.dataframe.values.column_values import Ragged, Values, as_ragged
from feedframe.ops.errors import InputError
from feedframe.ops.sequences import require_integer_range, write_one_hot
from feedframe.ops.validation import require_integer


@step
def one_hot[Frame: FrameBase](
    self: Frame,
    column: str,
    classes: int | None = None,
    on: float = 1,
    off: float = 0,
    dtype: Any = "float32",
    *,
    into: str | None = None,
) -> Frame:
    """Convert each label to a vector that is `on` at the label's index and `off` elsewhere.

    Args:
        column: The column of integer labels.
        classes: The vector length. The default is the number of classes of `column`, or else of the frame.
        on: The value at the label's index.
        off: The value at all other indices.
        dtype: The dtype of the result.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the vectors.

    Raises:
        InputError: If `dtype` cannot represent `on` or `off` or, during iteration, if a label is out of range.

    Example:
        >>> frame.one_hot("label", 1000, on=0.9, off=0.1 / 999)
    """
    class_names = self.plan.get_classes(column)
    class_count = require_integer("classes", len(class_names) if classes is None and class_names else classes)
    output_dtype = require_numpy_dtype(dtype)
    require_representable("on", on, output_dtype)
    require_representable("off", off, output_dtype)

    def expand_labels(chunk: Chunk, labels: NDArray[Any]) -> NDArray[Any]:
        if labels.dtype.kind in "US":
            raise InputError(f"column {column!r} contains text; convert it first with encode({column!r})")
        output = chunk.context.buffers.allocate((*labels.shape, class_count), output_dtype)
        write_one_hot(require_integer_range(f"the labels in {column!r}", labels, class_count - 1), on, off, output)
        return output

    frame = _transform_labels(self, "one_hot", column, into, expand_labels, class_count * output_dtype.itemsize)
    if (into or column) != "label" or output_dtype.kind != "f":  # Integer vectors would be taken for class indices.
        return frame
    vectors = replace(frame.plan.columns["label"], classes=class_names)  # `show` names the largest entries.
    return frame.with_plan(frame.plan.with_columns({"label": vectors}))


@step
def copy_scalar[Frame: FrameBase](
    self: Frame, column: str, dtype: Any = "float32", *, into: str | None = None
) -> Frame:
    """Convert each number to an array of shape (1,), so that a batch matches a regression head's (size, 1).

    Args:
        column: The column of numbers.
        dtype: The dtype of the result.
        into: The output column. By default, the result replaces `column`.

    Returns:
        A new frame with the arrays.

    Raises:
        InputError: If `dtype` is unsupported or, during iteration, if a value is not a single number.

    Example:
        >>> frame.copy_scalar("age").batch(32)
    """
    output_dtype = require_numpy_dtype(dtype)

    def add_axis(chunk: Chunk, scalars: NDArray[Any]) -> NDArray[Any]:
        if scalars.dtype.kind not in "biuf" or scalars.size != len(scalars):
            first_value = scalars[0].tolist() if scalars.ndim > 1 else scalars.tolist()[0]
            raise InputError(f"column {column!r} must hold one number per row, but has {first_value!r:.60}")
        return scalars.reshape(-1, 1).astype(output_dtype)

    return _transform_labels(self, "copy_scalar", column, into, add_axis, output_dtype.itemsize)


def _transform_labels[Frame: FrameBase](
    frame: Frame,
    operation: str,
    name: str,
    into: str | None,
    transform: Callable[[Chunk, NDArray[Any]], NDArray[Any]],
    result_bytes: int,
) -> Frame:
    column = frame.plan.get_column(name)

    def compute(chunk: Chunk, values: Values) -> Flat:
        rows = as_ragged(values) if column.is_per_object else values
        flat = as_flat(rows)
        if isinstance(flat, Ragged):
            return Ragged(transform(chunk, flat.items), flat.offsets)
        return transform(chunk, flat)

    is_lightweight = result_bytes <= MAX_LIGHTWEIGHT_ROW_BYTES
    node = create_rowwise_node(frame.plan, operation, column.node, compute, is_lightweight=is_lightweight)
    result = Column(node, "per-object", column.image_column) if column.is_per_object else Column(node, "not-an-image")
    return frame.with_plan(frame.plan.with_columns({into or name: result}))
