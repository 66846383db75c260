import pytest

from feedframe.ops import InputError
from tests.support.frame_fixtures import build_range_frame, read_epoch


def set_variables(monkeypatch, assignments):
    for assignment in assignments.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    ("assignments", "rank", "world_size"),
    [
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", 3, 4),
        ("WORLD_SIZE=4 LOCAL_RANK=2 NODE_RANK=0", 2, 4),
        ("WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1 LOCAL_WORLD_SIZE=2", 3, 4),
        ("SLURM_NTASKS=2 SLURM_PROCID=0", 0, 2),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", 1, 2),
        ("SLURM_NTASKS=2 SLURM_PROCID=1 WORLD_SIZE=2", 1, 2),
        ("SLURM_NTASKS=2 SLURM_PROCID=1 WORLD_SIZE=8 RANK=6", 6, 8),  # torchrun inside srun
        ("SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0", 0, 1),  # A batch script without srun
        ("OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=2", 2, 3),
        ("PMI_SIZE=3 PMI_RANK=1", 1, 3),
    ],
)
def test_shard_reads_the_rank_from_the_launcher(assignments, rank, world_size, monkeypatch):
    set_variables(monkeypatch, assignments)
    assert read_epoch(build_range_frame(16).shard()) == list(range(rank, 16, world_size))


@pytest.mark.parametrize(
    "assignments",
    [
        "WORLD_SIZE=4",
        "WORLD_SIZE=4 LOCAL_RANK=1",
        "WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1",
        "SLURM_NTASKS=2",
        "SLURM_NTASKS=2 SLURM_PROCID=1 WORLD_SIZE=8",
    ],
)
def test_undetermined_rank_requires_explicit_arguments(assignments, monkeypatch):
    set_variables(monkeypatch, assignments)
    with pytest.raises(InputError, match="rank= and world_size="):
        build_range_frame(8).shard()
    assert read_epoch(build_range_frame(8).shard(1, 4)) == [1, 5]


def test_frame_sharded_before_launch_is_rejected(monkeypatch):
    frame = build_range_frame(8).shard().batch(2)
    dataset = frame.to_dataset()
    set_variables(monkeypatch, "WORLD_SIZE=2 LOCAL_RANK=0 NODE_RANK=0")
    for iterable in (frame, dataset):
        with pytest.raises(InputError, match="before this process became one of 2 ranks"):
            iter(iterable)
