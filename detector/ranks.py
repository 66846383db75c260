"""Collective operations of a torchrun job. Without a process group, they act as for a single rank."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from typing import Any

from feedframe.ops.runtime.devices import Device, resolve_device
from feedframe.ops.runtime.distributed import get_local_rank, get_rank, get_world_size, has_process_group
from feedframe.ops.runtime.lazy_imports import distributed, torch

TIMEOUT = timedelta(minutes=30)
"""The timeout of a collective operation. A rank that has exited is detected immediately."""

_ROWS_PER_GATHER = 64


class RankError(ConnectionError):
    """Another rank exited or timed out."""


def choose_device(device: Device = "auto") -> torch.device:
    """Resolve `device`, where "auto" is a CUDA GPU if one is available.

    "auto" and "cuda" assign the GPUs to the local ranks in round-robin order.
    """
    if str(device) in ("auto", "cuda") and torch.cuda.is_available():
        local_rank = get_local_rank()
        device = "cuda" if local_rank is None else f"cuda:{local_rank % torch.cuda.device_count()}"
    return resolve_device("cpu" if device == "auto" else device)


@contextmanager
def joined(device: Device = "auto", timeout: timedelta = TIMEOUT) -> Iterator[torch.device]:
    """Initialize torchrun's process group for the duration of a `with` block.

    CUDA tensors use NCCL, and all others use gloo. No group is created or destroyed if one already exists or the job
    has a single rank.

    Args:
        device: The device of this rank. "auto" is a CUDA GPU if one is available. "auto" and "cuda" assign the GPUs to
            the local ranks in round-robin order.
        timeout: The timeout of collective operations.

    Returns:
        A context manager that yields the `torch.device` of this rank.

    Raises:
        ConnectionError: If the process group cannot be initialized.

    Example:
        >>> with ranks.joined() as device:
        ...     report = Detector.load(device=device).evaluate(frame.shard())
    """
    rank_device = choose_device(device)
    if has_process_group() or get_world_size() == 1:
        yield rank_device
        return
    is_gpu = rank_device.type == "cuda"
    if is_gpu:
        torch.cuda.set_device(rank_device)
    try:
        backend = "cpu:gloo,cuda:nccl" if is_gpu else "gloo"
        distributed.init_process_group(backend, timeout=timeout, world_size=get_world_size(), rank=get_rank())
    except (RuntimeError, ValueError) as error:
        raise RankError(f"could not initialize the process group: {str(error).splitlines()[0]}") from error
    try:
        yield rank_device
    except BaseException:
        if not is_gpu:  # NCCL's shutdown would deadlock with the ranks that wait for this one.
            distributed.destroy_process_group()
        raise
    distributed.destroy_process_group()


def get_group_size() -> int:
    return distributed.get_world_size() if has_process_group() else 1


def is_first() -> bool:
    """Return whether this process is rank 0, which should print results and write files.

    Returns:
        True on rank 0, and without a process group.

    Example:
        >>> if ranks.is_first():
        ...     print(report)
    """
    return not has_process_group() or distributed.get_rank() == 0


def all_gather_object[Value](value: Value) -> list[Value]:
    """Return the `value` of each rank, in rank order. Every rank must call this, so it is also a barrier."""
    if not has_process_group():
        return [value]
    values: list[Any] = [None] * get_group_size()
    with translate_distributed_errors():
        distributed.all_gather_object(values, value)
    return values


def broadcast_object[Value](value: Value) -> Value:
    """Return the `value` of rank 0. Every rank must call this."""
    values = [value]
    if has_process_group():
        with translate_distributed_errors():
            distributed.broadcast_object_list(values, src=0)
    return values[0]


def gather_in_frame_order[Value](values: Iterable[Value]) -> Iterator[Value]:
    """Invert `frame.shard()`: interleave the per-row `values` of all ranks.

    Every rank must exhaust the iterator. Gathering `_ROWS_PER_GATHER` rows at a time bounds memory use and detects a
    failed rank early.
    """
    local_values = iter(values)
    if not has_process_group():
        yield from local_values
        return
    while any(parts := all_gather_object(list(islice(local_values, _ROWS_PER_GATHER)))):
        yield from (part[row] for row in range(len(parts[0])) for part in parts if row < len(part))


@contextmanager
def translate_distributed_errors() -> Iterator[None]:
    """Convert communication failures to `RankError`. Other errors propagate unchanged."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error):  # Gloo raises plain RuntimeError.
            raise RankError("another rank has ended or timed out; see its output for the cause") from error
        raise
