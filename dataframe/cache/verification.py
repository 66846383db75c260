"""Recomputes a sample of cached rows, to detect changes in user code that the fingerprint does not cover."""

import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.cache.adoption import adopt_released_file
from feedframe.dataframe.cache.dependencies import CacheDependencies, VersionTokens
from feedframe.dataframe.cache.store import ImageStore
from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.plan.logical_plan import Options, Plan
from feedframe.dataframe.plan.node import Node
from feedframe.dataframe.plan.planner import build_execution_plan
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.dataframe.values.pillow_conversion import convert_index_arrays_to_rgb
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

_VERIFIED_ROW_COUNT = 4
_RANDOMNESS_TRIAL_COUNT = 8
"""A transform that applies with probability 0.5 passes all trials once in 256 times."""
_MAX_TRIAL_SECONDS = 2.0


def to_uint8_images(column: str, values: Values) -> list[NDArray[np.uint8]]:
    images = [np.asarray(value) for value in convert_index_arrays_to_rgb(to_rows(values))]
    for image in images:
        if image.dtype != np.uint8 or image.ndim != 3:
            raise InputError(
                f"cache keeps uint8 HWC images, but column {column!r} has dtype {image.dtype} and shape "
                f"{image.shape}; call cache before the step that converts the images"
            )
    return images


def _compute_image(column: str, target: Node, context: ExecutionContext, key: RowKeys) -> NDArray[np.uint8]:
    return to_uint8_images(column, Chunk(context, key)[target])[0]


def _create_randomness_error(column: str, key: RowKeys) -> InputError:
    return InputError(
        f"cannot cache column {column!r}: row {key.rows[0]} gave different pixels when computed twice, so a "
        "cache would repeat the same random result in every epoch. Remove the random transforms from the dataset or "
        "function, and apply them after cache()"
    )


def require_deterministic(plan: Plan, column: str, target: Node) -> None:
    """Compute a few rows of `target` twice, and raise InputError if their pixels differ."""
    trial_count = min(_RANDOMNESS_TRIAL_COUNT, plan.order.length)
    positions = np.linspace(0, plan.order.length - 1, trial_count).astype(np.int64)
    context = ExecutionContext(build_execution_plan(replace(plan, options=Options(workers=0)), [target]))
    deadline = None
    for index in range(trial_count):
        key = plan.order.resolve(RowKeys.from_positions(positions[index : index + 1], 0))
        images = []
        with suppress(Exception):  # Iteration reports or skips a failing row later.
            images = [_compute_image(column, target, context, key) for _ in range(2)]
        if images and not np.array_equal(images[0], images[1]):
            raise _create_randomness_error(column, key)
        deadline = deadline or monotonic() + _MAX_TRIAL_SECONDS  # The first row may include a warm-up.
        if monotonic() > deadline:
            break


@dataclass
class _IterationState:
    store: ImageStore | None
    """None if the iteration bypasses the cache."""
    is_started: bool = False
    is_verified: bool = False
    """False while the store has had no current entry to compare."""
    random_key: RowKeys | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Verifier:
    """Holds the current store of a cached column, and replaces it when `target` no longer matches it."""

    column: str
    target: Node
    dependencies: CacheDependencies
    store: ImageStore

    def __post_init__(self) -> None:
        self.store = adopt_released_file(self.store, self.dependencies)

    def get_store(self, chunk: Chunk, tokens: VersionTokens) -> ImageStore | None:
        """Return the store that the iteration of `chunk` may read and write, or None to bypass the cache."""
        if not self.dependencies.calls_user_code:
            return self.store
        state = chunk.context.get_or_compute(self, lambda: _IterationState(self.store))
        if not state.is_verified:
            with state.lock:
                try:
                    self._verify_store(state, chunk, tokens)
                except CancelledError:
                    raise
                except Exception as error:  # The error may be transient, so the file is retained.
                    logger.warning("This iteration bypasses the cache of column %r: %s", self.column, error)
                    state.store, state.is_verified = None, True
        if state.random_key is not None:
            raise _create_randomness_error(self.column, state.random_key)
        return state.store

    def _verify_store(self, state: _IterationState, chunk: Chunk, tokens: VersionTokens) -> None:
        """Runs before the first write too, so that old and new pixels are never mixed in one store."""
        while (store := state.store) and not state.is_verified:
            hit_rows = chunk.rows[store.read_entries(chunk.rows, tokens)[1]]
            if state.is_started and not len(hit_rows):
                return
            state.is_started = False
            # A requested row comes first, so that frame[i] verifies exactly the row that it returns.
            rng = np.random.default_rng([chunk.keys.epoch, *chunk.rows[:1]])
            rows = list(dict.fromkeys([*hit_rows[:1], *store.sample_rows(rng)]))
            del rows[min(_VERIFIED_ROW_COUNT, chunk.context.row_count) :]
            sample = Chunk(chunk.context, RowKeys.from_positions(np.array(rows, np.int64), chunk.keys.epoch))
            entries, is_current = store.read_entries(sample.rows, self.dependencies.compute_version_tokens(sample))
            for index in np.flatnonzero(is_current):
                key, entry = sample.keys[index : index + 1], entries[index]
                image = _compute_image(self.column, self.target, chunk.context, key)
                if not np.array_equal(image, store.read_pixels(entry["offsets"][0], tuple(entry["shape"]))):
                    state.store = self.store = store.recreate()
                    if self._is_random(chunk.context, key, image):
                        state.random_key, state.is_verified = key, True
                    else:
                        message = "Row %d of column %r differs from its cached pixels. Starting a new cache."
                        logger.warning(message, key.rows[0], self.column)
                    break  # Another process may have filled the new store already, so verify it too.
            else:
                state.is_started, state.is_verified = True, bool(is_current.any())
                return

    def _is_random(self, context: ExecutionContext, key: RowKeys, image: NDArray[np.uint8]) -> bool:
        trials = (_compute_image(self.column, self.target, context, key) for _ in range(_RANDOMNESS_TRIAL_COUNT))
        return not all(np.array_equal(trial, image) for trial in trials)
