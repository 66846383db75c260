"""Resuming training after SIGKILL, in subprocesses."""

import re
import signal
import socket

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from feedframe.ops import InputError
from tests.support.training_fixtures import (
    read_run_outputs,
    run_small_training,
    start_training_process,
    wait_for_result,
)


def parse_steps(stderr):
    """Return the parameter digest and the loss after each step."""
    return re.findall(r"parameters (\w+) after loss (\S+)", stderr)


def test_repeatedly_killed_run_matches_uninterrupted_run(input_directory, uninterrupted_run, tmp_path):
    # Before the first checkpoint, in the middle of an epoch, and between an epoch's end and its checkpoint.
    for kill_point in ("checkpoint.pt:1", "checkpoint.pt:6", "best.gguf:1"):
        exit_code, _, stderr = wait_for_result(start_training_process(input_directory, tmp_path, kill_point))
        assert exit_code == -signal.SIGKILL, stderr
    exit_code, metrics, stderr = wait_for_result(start_training_process(input_directory, tmp_path))

    assert exit_code == 0, stderr
    assert "Resuming at step 15 of epoch 1" in stderr and len(parse_steps(stderr)) == 16
    assert re.search(r"Epoch 2/2  loss +[\d.]+  AP [\d.]+  AP50 [\d.]+", stderr)
    assert metrics == uninterrupted_run.report.to_dict()
    assert read_run_outputs(tmp_path) == read_run_outputs(uninterrupted_run.path.parent)
    assert not list(tmp_path.glob("*.partial"))


def run_two_ranks(input_directory, output_directory, rank_one_kill_point=""):
    """Start two ranks as torchrun would on two machines, with no shared directory and no supervisor process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2}
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    rank_zero = start_training_process(input_directory, output_directory, RANK=0, **environment)
    rank_one = start_training_process(
        input_directory, output_directory.with_name("unused"), rank_one_kill_point, RANK=1, **environment
    )
    return wait_for_result(rank_zero), wait_for_result(rank_one)


def test_two_ranks_synchronize_weights_detect_failure_and_resume(input_directory, tmp_path):
    rank_zero, rank_one = run_two_ranks(input_directory, tmp_path / "uninterrupted")
    assert (rank_zero[0], rank_one[0]) == (0, 0), rank_zero[2] + rank_one[2]
    assert len(parse_steps(rank_zero[2])) == 2 * 12
    for (digest, loss), (other_digest, other_loss) in zip(
        parse_steps(rank_zero[2]), parse_steps(rank_one[2]), strict=True
    ):
        assert digest == other_digest and loss != other_loss
    assert rank_zero[1]["images"] == 5 and not rank_one[1] and "Epoch" not in rank_one[2]

    (exit_code, _, stderr), (killed_exit_code, _, _) = run_two_ranks(
        input_directory, tmp_path / "interrupted", "step:16"
    )
    assert (exit_code, killed_exit_code) == (1, -signal.SIGKILL)
    assert "feedframe: error: another rank has ended" in stderr and "Traceback" not in stderr

    resized_directory = (tmp_path / "interrupted").copy(tmp_path / "resized")
    with pytest.raises(InputError, match="ranks times batch_size is 4"):
        run_small_training(input_directory, resized_directory)
    optimizers = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        run_small_training(input_directory, resized_directory, batch_size=4)
    assert len(optimizers) == 2 * 12 - 15

    resumed, _ = run_two_ranks(input_directory, tmp_path / "interrupted")
    assert parse_steps(resumed[2]) == parse_steps(rank_zero[2])[15:]
    assert read_run_outputs(tmp_path / "interrupted") == read_run_outputs(tmp_path / "uninterrupted")
    assert not (tmp_path / "unused").exists()
