"""Implements `on_error="skip"`, which replaces failing rows with other rows of the frame."""

from collections.abc import Callable, Iterable

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.state.loop_progress import Skip
from feedframe.dataframe.values.column_values import DeferredImages
from feedframe.ops import counter_rng
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

_RNG_KEY = counter_rng.derive_rng_key("skip")
_MAX_ATTEMPT_COUNT = 64
_NO_REPLACEMENT = -1
_MIN_DEFAULT_MAX_SKIPS = 10


def compute_or_replace[Result](
    context: ExecutionContext, plan: Plan, nodes: Iterable[Node], keys: RowKeys, task: Callable[[Chunk], Result]
) -> Result:
    """Run `task` on the chunk of `keys`, and retry with failing rows replaced. Batches are never replaced."""
    try:
        return task(Chunk(context, keys))
    except InputError:
        if context.options.on_error == "raise" or plan.is_batched:
            raise
        row_keys = (keys[index : index + 1] for index in range(len(keys)))
        valid_keys = RowKeys.concatenate([_find_valid_key(context, plan, nodes, key) for key in row_keys])
        if np.array_equal(valid_keys.to_array(), keys.to_array()):
            raise  # No single row fails. For example, the rows have incompatible shapes.
    return task(Chunk(context, valid_keys))


def _find_valid_key(context: ExecutionContext, plan: Plan, nodes: Iterable[Node], key: RowKeys) -> RowKeys:
    """Return `key` if its row can be computed, or else a replacement from `plan` that depends only on `key`."""
    error = _find_row_error(context, nodes, key)
    if error is None:
        return key
    row, order = int(key.rows[0]), plan.order
    if plan.options.on_error == "omit":
        context.skips[row, int(key.repeat_ids[0])] = Skip(row, _NO_REPLACEMENT, error)
        return key[:0]
    for position in (key.generate_uniform(_RNG_KEY, _MAX_ATTEMPT_COUNT).T * order.length).astype(np.int64):
        replacement = order.resolve(key.with_rows(position)).with_repeat_id(-2 - row)
        if _find_row_error(context, nodes, replacement) is None:
            context.skips[row, int(key.repeat_ids[0])] = Skip(row, int(replacement.rows[0]), error)
            return replacement
    raise InputError(f"{error}. on_error='skip' tried {_MAX_ATTEMPT_COUNT} replacement rows, and all of them failed")


def _find_row_error(context: ExecutionContext, nodes: Iterable[Node], key: RowKeys) -> str | None:
    chunk = Chunk(context, key)
    try:
        for node in nodes:
            if isinstance(values := chunk[node], DeferredImages):  # A valid header may precede corrupt pixel data.
                context.call_timed("render", values.to_pixels)
    except InputError as error:
        return str(error)
    return None


def record_skips(plan: Plan, skips: Iterable[Skip], epoch_skips: list[Skip]) -> None:
    """Log `skips` and append them to `epoch_skips`. Raise `InputError` if the total exceeds `max_skips`."""
    max_skips = plan.options.max_skips
    if max_skips is None:
        max_skips = max(_MIN_DEFAULT_MAX_SKIPS, plan.total_row_count // plan.world_size // 100)
    for skip in sorted(skips):
        if len(epoch_skips) >= max_skips:
            raise InputError(
                f"more than {max_skips} rows failed in one epoch with on_error='skip'. To allow more, pass "
                f"options(max_skips=). The last failure: {skip.error}"
            )
        epoch_skips.append(skip)
        if skip.replacement == _NO_REPLACEMENT:
            logger.warning("Row %d was omitted: %s", skip.row, skip.error)
        else:
            logger.warning("Row %d was replaced by row %d: %s", *skip)
