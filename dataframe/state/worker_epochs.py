"""Shared memory through which the worker processes of a DataLoader agree on an epoch."""

import multiprocessing
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.state.loop_progress import MAX_HISTORY_LENGTH, EpochPosition

_MAX_ITERATOR_COUNT = 16
"""The number of recent DataLoader iterators that a late-starting worker can still join."""
_POSITION_DTYPE = f"S{256 + 32 * MAX_HISTORY_LENGTH}"
"""A pickled `EpochPosition`."""
_ITERATOR_FIELDS = [("key", np.int64, 2), ("position", _POSITION_DTYPE), ("missing_worker_count", np.int64)]
_STATE_DTYPE = np.dtype(
    [("position", _POSITION_DTYPE), ("is_started", np.bool_), ("iterators", _ITERATOR_FIELDS, _MAX_ITERATOR_COUNT)],
    align=True,
)
"""The layout of the shared memory. `iterators` is ordered from newest to oldest."""


class WorkerEpochs:
    """The start position of the workers' next loop. It can be pickled only to start a child process."""

    def __init__(self, position: EpochPosition) -> None:
        # A lock created for spawning works in forked processes too, but not the reverse.
        self._memory = multiprocessing.get_context("spawn").Array("B", _STATE_DTYPE.itemsize)
        self.set_position(position)

    def set_position(self, position: EpochPosition) -> None:
        with self._memory.get_lock():
            state = self._get_state()
            state["position"], state["is_started"] = pickle.dumps(position), False

    def get_started_epoch(self) -> int | None:
        """Return the last epoch that workers started since `set_position`, or None."""
        with self._memory.get_lock():
            state = self._get_state()
            return _load_position(state["position"]).epoch if state["is_started"] else None

    def join_iterator(self, key: tuple[int, int], worker_count: int, can_advance: bool) -> EpochPosition:
        """Return the start position of the iterator `key`. With `can_advance`, a new key takes the next epoch."""
        with self._memory.get_lock():
            state = self._get_state()
            iterators = state["iterators"]
            is_match = (iterators["key"] == key).all(axis=1) & (iterators["missing_worker_count"] > 0)
            if not is_match.any():
                if state["is_started"] and can_advance:
                    state["position"] = pickle.dumps(EpochPosition(_load_position(state["position"]).epoch + 1))
                state["is_started"] = True
                iterators[1:] = iterators[:-1].copy()
                iterators[0] = key, state["position"], worker_count
            index = is_match.argmax()
            iterators["missing_worker_count"][index] -= 1
            return _load_position(iterators["position"][index])

    def _get_state(self) -> NDArray[np.void]:
        return np.ndarray((), _STATE_DTYPE, self._memory.get_obj())


def _load_position(field: Any) -> EpochPosition:
    position: EpochPosition = pickle.loads(field.item())
    return position
