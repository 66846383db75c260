"""Array operations for labels and sequences: one-hot encoding, padding and square masks."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel
from feedframe.ops.compiler.pointers import clear_elements, copy_elements, create_pointer, get_pointer, prefetch
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.memory import CACHE_LINE, get_address

_PREFETCH_DISTANCE = 4


def require_integer_range(name: str, values: NDArray[Any], maximum: int) -> NDArray[np.int64]:
    """Return `values` as int64. Raise InputError unless all of them are integers from 0 to `maximum`."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must be integers, but one is {values.ravel().tolist()[0]!r:.60}")
    if values.dtype == np.int64 and values.view(np.uint64).max(initial=0) <= maximum:  # Fast path: a single pass.
        return values
    is_invalid = (values < 0) | (values > maximum)
    if values.dtype.kind == "f":
        is_invalid |= values != np.floor(values)
    if is_invalid.any():
        raise InputError(f"{name} must be integers from 0 to {maximum}, but one is {values[is_invalid][0]}")
    return values.astype(np.int64, copy=False)


def write_one_hot(labels: NDArray[np.int64], on_value: float, off_value: float, output: NDArray[Any]) -> None:
    """Write the one-hot encoding of `labels` to `output`, whose shape is (*labels.shape, class count)."""
    output.fill(off_value)
    np.put_along_axis(output, labels[..., None], on_value, axis=-1)


def gather_runs(items: NDArray[Any], starts: NDArray[np.int64], offsets: NDArray[np.int64]) -> NDArray[Any]:
    """Concatenate runs of `items`: run i starts at `starts[i]` and is copied to `offsets[i]:offsets[i + 1]`."""
    output = np.empty((offsets[-1], *items.shape[1:]), items.dtype)
    _copy_runs(items, starts, offsets[1:] - offsets[:-1], output, offsets[:-1])
    return output


def pad(items: NDArray[Any], offsets: NDArray[np.int64], length: int, value: Any) -> NDArray[Any]:
    """Return (rows, length, ...), where row i is `items[offsets[i]:offsets[i + 1]]`, padded or truncated."""
    lengths = np.minimum(offsets[1:] - offsets[:-1], length)
    output = np.full((len(lengths) * length, *items.shape[1:]), value, items.dtype)
    _copy_runs(items, offsets[:-1], lengths, output, np.arange(len(lengths)) * length)
    return output.reshape(len(lengths), length, *items.shape[1:])


def _copy_runs(items: NDArray[Any], starts: Any, lengths: Any, output: NDArray[Any], target_starts: Any) -> None:
    if items.dtype.hasobject or not items.flags.c_contiguous:
        run_offsets = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        output[np.repeat(target_starts, lengths) + run_offsets] = items[np.repeat(starts, lengths) + run_offsets]
    elif output.size:
        runs = np.array([starts, lengths, target_starts], np.int64) * (output.nbytes // len(output))
        if not _copy_bytes(get_address(items), items.nbytes, get_address(output), output.nbytes, runs):
            raise IndexError("a run exceeds the bounds of items or output")


@kernel
def _copy_bytes(source: int, source_size: int, target: int, target_size: int, runs: NDArray[np.int64]) -> bool:
    for run in range(runs.shape[1]):
        start, length, target_start = runs[0, run], runs[1, run], runs[2, run]
        if min(start, target_start) < 0 or start + length > source_size or target_start + length > target_size:
            return False
        prefetch_run = min(run + _PREFETCH_DISTANCE, runs.shape[1] - 1)  # Shuffled runs defeat the hardware prefetcher.
        for line_offset in range(0, min(runs[1, prefetch_run], 16 * CACHE_LINE), CACHE_LINE):
            prefetch(create_pointer(source + runs[0, prefetch_run] + line_offset, np.uint8))
        copy_elements(create_pointer(target + target_start, np.uint8), create_pointer(source + start, np.uint8), length)
    return True


def write_square_masks(lengths: NDArray[np.int64], output: NDArray[Any]) -> None:
    """Fill `output`, (..., side, side), with one mask per length: 1 where both indices are less than the length."""
    side = output.shape[-1]
    if output.size != lengths.size * side * side or not output.flags.c_contiguous:
        raise ValueError(f"output must be contiguous and hold {lengths.size} masks, but has shape {output.shape}")
    one_bits = _get_one_bits(output.dtype)
    _fill_square_masks(lengths.flatten(), side, one_bits, output.ravel().view(one_bits.dtype))


@cache
def _get_one_bits(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return 1 in `dtype`, viewed as unsigned, so that one kernel handles every dtype of that item size."""
    return np.ones(1, dtype).view(f"u{dtype.itemsize}")


@kernel
def _fill_square_masks(lengths: NDArray[np.int64], side: int, one_bits: NDArray[Any], output: NDArray[Any]) -> None:
    for index in range(len(lengths)):
        mask, length = get_pointer(output) + index * side * side, max(0, min(lengths[index], side))
        for x in range(side):
            mask[x] = one_bits[0] if x < length else 0
        # Copy in doubling blocks: on long runs, memcpy avoids the read-for-ownership that a loop of stores incurs.
        filled_row_count = 1
        while filled_row_count < length:
            copy_row_count = min(filled_row_count, length - filled_row_count)
            copy_elements(mask + filled_row_count * side, mask, copy_row_count * side)
            filled_row_count += copy_row_count
        clear_elements(mask + length * side, (side - length) * side)
