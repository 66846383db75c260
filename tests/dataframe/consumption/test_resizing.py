"""Checkpoints that trainers save on one number of ranks and resume on another."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dataframe.consumption import resizing_job
from tests.dataframe.consumption.lightning_job import RecordingModule, fit
from tests.dataframe.consumption.trainer_fixtures import EPOCH_COUNT, build_frame, get_expected_steps

pytestmark = pytest.mark.filterwarnings("ignore")
EVERY_STEP = {"every_n_train_steps": 1}


def run_torchrun(rank_count, *arguments):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(rank_count), *rendezvous]
    command, environment = (
        [*launcher, "-m", resizing_job.__name__, *arguments],
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], check=True, timeout=400)


def test_job_stopped_on_two_ranks_resumes_on_three(tmp_path):
    run_torchrun(2, tmp_path, "start")
    run_torchrun(3, tmp_path, "resume")
    results = [json.loads(path.read_text()) for path in tmp_path.glob("rank*.json")]
    for loop in ("plain", "accelerate", "lightning"):
        assert sorted(len(result[loop]) for result in results) == [3, 3, 4, 4, 4]
        ids = [row for result in results for batch in result[loop] for row in batch]
        assert sorted(ids) == list(range(resizing_job.ROW_COUNT))


def create_module(rank, world_size):
    return RecordingModule(lambda: build_frame(lambda frame: frame.shard(rank, world_size)))


def get_epoch_rows(steps):
    return [(epoch, row) for epoch, _, ids in steps for row in ids]


@pytest.mark.parametrize(("first_world_size", "second_world_size"), [(1, 2), (3, 1)])
@pytest.mark.parametrize(
    ("checkpoint_options", "options"),
    [(EVERY_STEP, {}), (EVERY_STEP, {"max_steps": 100}), ({"save_on_train_epoch_end": True}, {})],
)
def test_lightning_finishes_the_epoch(checkpoint_options, options, first_world_size, second_world_size, tmp_path):
    """Each rank is a separate trainer. The checkpoints are from the end of epoch 0 and the middle of epoch 1."""
    first_steps = [
        fit(
            create_module(rank, first_world_size),
            tmp_path / str(rank),
            checkpoint_options=checkpoint_options,
            **options,
        )
        for rank in range(first_world_size)
    ]
    epoch_length = len(first_steps[0]) // EPOCH_COUNT
    step_counts = [epoch_length] + [epoch_length + 1] * (checkpoint_options == EVERY_STEP)
    for step_count in step_counts:
        steps = [step for rank_steps in first_steps for step in rank_steps[:step_count]]
        for rank in range(second_world_size):
            steps += fit(
                create_module(rank, second_world_size), checkpoint=tmp_path / f"0/step={step_count}.ckpt", **options
            )
        assert sorted(get_epoch_rows(steps)) == sorted(get_epoch_rows(get_expected_steps()))


def test_lightning_resumes_an_epoch_twice(tmp_path):
    options = {"checkpoint_options": EVERY_STEP}
    steps = [fit(create_module(rank, 2), tmp_path / f"first{rank}", **options)[0] for rank in range(2)]
    steps += fit(create_module(0, 1), tmp_path / "second", tmp_path / "first0/step=1.ckpt", **options)[:1]
    for world_size in (1, 3):
        checkpoint = tmp_path / "second/step=2.ckpt"
        last_steps = [fit(create_module(rank, world_size), checkpoint=checkpoint) for rank in range(world_size)]
        assert sorted(get_epoch_rows(sum(last_steps, steps))) == sorted(get_epoch_rows(get_expected_steps()))
