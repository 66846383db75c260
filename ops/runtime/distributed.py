"""This process's rank in a distributed job. No other module reads a launcher's environment variables."""

import os

from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import distributed, is_torch_imported

_MPI_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))


def has_process_group() -> bool:
    """Whether `torch.distributed` is initialized in this process."""
    return is_torch_imported() and distributed.is_available() and distributed.is_initialized()


def get_world_size() -> int:
    """The number of ranks: from the process group, else from the launcher's environment, else 1."""
    if has_process_group():
        return distributed.get_world_size()
    return _read_integer("WORLD_SIZE") or _read_scheduler_rank()[1]


def get_rank() -> int:
    """This process's rank. Raises `InputError` if there are several ranks and it cannot be determined."""
    if has_process_group():
        return distributed.get_rank()
    world_size = get_world_size()
    if world_size == 1:
        return 0
    if (rank := _read_integer("RANK")) is not None:
        return rank
    scheduler_rank, task_count = _read_scheduler_rank()
    if scheduler_rank is not None and task_count == world_size:
        return scheduler_rank
    # Lightning's launcher sets LOCAL_RANK and NODE_RANK, but not RANK.
    local_rank, local_world_size = _read_integer("LOCAL_RANK"), _read_integer("LOCAL_WORLD_SIZE")
    node_rank = 0 if local_world_size == world_size else _read_integer("NODE_RANK")
    if local_rank is not None and node_rank is not None and (node_rank == 0 or local_world_size):
        return node_rank * (local_world_size or 0) + local_rank
    raise InputError(
        f"the environment shows {world_size} ranks, but not the rank of this process. Set RANK, initialize "
        "torch.distributed first (in Lightning, build the frame in train_dataloader()), or pass rank= and "
        "world_size= to shard()"
    )


def get_local_rank() -> int | None:
    """This process's index among the ranks of its machine, or None outside a distributed job."""
    if (local_rank := _read_integer("LOCAL_RANK")) is not None or get_world_size() == 1:
        return local_rank
    return _read_integer("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def get_local_world_size() -> int:
    """The number of ranks that share this machine's cores. SLURM divides them by CPU affinity instead."""
    return _read_integer("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1


def _read_scheduler_rank() -> tuple[int | None, int]:
    """The (rank, task count) that mpirun or srun assigned."""
    for rank_variable, size_variable in _MPI_VARIABLES:
        if task_count := _read_integer(size_variable):
            return _read_integer(rank_variable), task_count
    rank = _read_integer("SLURM_PROCID")
    if task_count := _read_integer("SLURM_STEP_NUM_TASKS"):
        return rank, task_count
    # A batch script or an salloc shell has the job's SLURM_NTASKS, but is one process outside any step.
    if not rank and "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ:
        return 0, 1
    return rank, _read_integer("SLURM_NTASKS") or 1


def _read_integer(*variables: str) -> int | None:
    """The value of the first of the environment variables that is set."""
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal():
                raise InputError(f"the environment variable {variable} must be an integer >= 0, not {text!r}")
            return int(text)
    return None
