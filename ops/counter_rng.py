"""Counter-based random numbers: each value depends only on a key and its counters, not on call order.

Saved iteration states depend on these values, so changing the algorithm changes every resumed run.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline, kernel

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUND_COUNT = 8


def derive_rng_key(*parts: object) -> int:
    """Hash `parts`, which must have a stable repr, into a key for `generate_uniform` and `permute`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


def generate_uniform(key: int, counters: Sequence[NDArray[np.int64] | int], count: int) -> NDArray[np.float64]:
    """Return (rows, count) values in [0, 1). `counters[0]` has one value per row; the others may be scalars."""
    counter_table = np.empty((len(counters), np.size(counters[0])), np.int64)
    for row, counter in enumerate(counters):
        counter_table[row] = counter
    output = np.empty((counter_table.shape[1], count))
    _fill_uniform(key, counter_table, output)
    return output


def permute(key: int, length: int, positions: NDArray[np.int64], epochs: NDArray[np.int64] | int) -> NDArray[np.int64]:
    """Map `positions` through each epoch's random permutation of `range(length)`, without materializing it."""
    output, scratch = np.array(positions, np.int64), np.empty((3, len(positions)), np.int64)
    if output.view(np.uint64).max(initial=0) >= max(length, 1):
        raise IndexError(f"positions must be in range({length})")
    scratch[0] = epochs
    _permute_in_place(key, length, output, scratch)
    return output


def permute_ranges(key: int, offsets: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map `positions` through an independent random permutation of each range `offsets[i]:offsets[i + 1]`."""
    ranges = offsets.searchsorted(positions, side="right") - 1
    starts = offsets[ranges]
    output = positions - starts
    _permute_each_in_place(key, ranges, offsets[ranges + 1] - starts, output)
    return output + starts


@inline
def _mix_counter(state: np.uint64, value: int) -> np.uint64:
    """Mix `value` into `state` with one SplitMix64 step."""
    bits = state + (np.uint64(value) + np.uint64(1)) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def compute_uniform(state: np.uint64, index: int) -> float:
    """Return value `index` of the sequence in [0, 1) that `state` identifies. For use in kernels."""
    return (_mix_counter(state, index) >> np.uint64(11)) * 2.0**-53


@inline
def _count_half_bits(length: int) -> int:
    half_bit_count = 3
    while 1 << (2 * half_bit_count) < length:
        half_bit_count += 1
    return half_bit_count


@inline
def _apply_round(state: np.uint64, value: int, half_bit_count: int, round_index: int) -> int:
    """Apply one round of a Feistel network to `value`."""
    mask = (1 << half_bit_count) - 1
    left, right = value >> half_bit_count, value & mask
    mixed = np.int64(_mix_counter(state, right * _FEISTEL_ROUND_COUNT + round_index))
    return right << half_bit_count | (left + mixed) & mask  # type: ignore[return-value]


@kernel
def _fill_uniform(key: int, counters: NDArray[np.int64], output: NDArray[np.float64]) -> None:
    for row in range(output.shape[0]):
        state = np.uint64(key)
        for counter in range(len(counters)):
            state = _mix_counter(state, counters[counter, row])
        for column in range(output.shape[1]):
            output[row, column] = compute_uniform(state, column)


@kernel
def _permute_in_place(key: int, length: int, positions: NDArray[np.int64], scratch: NDArray[np.int64]) -> None:
    """Permute `positions` in place. `scratch` is (3, rows), and `scratch[0]` holds the epochs on entry."""
    # The Feistel network permutes a power-of-four range; cycle walking restricts the result to `length`.
    half_bit_count, pending_count = _count_half_bits(length), len(positions)
    states, values, rows = scratch[0], scratch[1], scratch[2]
    for row in range(pending_count):
        states[row], values[row], rows[row] = _mix_counter(np.uint64(key), states[row]), positions[row], row
    while pending_count:
        for round_index in range(_FEISTEL_ROUND_COUNT):  # The row loop is innermost, so that it is vectorized.
            for index in range(pending_count):
                values[index] = _apply_round(np.uint64(states[index]), values[index], half_bit_count, round_index)
        retry_count = 0
        for index in range(pending_count):
            positions[rows[index]] = value = values[index]
            states[retry_count], values[retry_count], rows[retry_count] = states[index], value, rows[index]
            retry_count += value >= length
        pending_count = retry_count


@kernel
def _permute_each_in_place(
    key: int, counters: NDArray[np.int64], lengths: NDArray[np.int64], positions: NDArray[np.int64]
) -> None:
    for row in range(len(positions)):
        state, half_bit_count = _mix_counter(np.uint64(key), counters[row]), _count_half_bits(lengths[row])
        while True:
            for round_index in range(_FEISTEL_ROUND_COUNT):
                positions[row] = _apply_round(state, positions[row], half_bit_count, round_index)
            if positions[row] < lengths[row]:
                break
