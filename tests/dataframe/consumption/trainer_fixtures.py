"""A frame whose batches identify their rows, epoch and scheduled size, and the loaders that pass it to a trainer."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame

ROW_COUNT = 12
BATCH_SIZE = 2
EPOCH_COUNT = 3
CROP_SIZE_BY_EPOCH = {0: 4, 1: 6, 2: 8}

LOADERS = {
    "frame": lambda frame: frame,
    "dataset": lambda frame: frame.to_dataset(),
    "loader": lambda frame: DataLoader(frame.to_dataset(), batch_size=None),
    "workers": lambda frame: create_worker_loader(frame),
    "persistent workers": lambda frame: create_worker_loader(frame, persistent_workers=True),
}


def create_worker_loader(frame, **options):
    dataset = frame.to_dataset()
    return DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork", **options)


def build_frame(shard=lambda frame: frame, batch_size=BATCH_SIZE):
    source = DataFrame({"id": range(ROW_COUNT), "image": np.zeros((ROW_COUNT, 8, 8, 3), np.uint8)})
    return shard(source.shuffle()).center_crop("image", CROP_SIZE_BY_EPOCH).batch(batch_size)


def describe_batch(epoch, batch):
    return [epoch, batch["image"].shape[-1], batch["id"].tolist()]


def get_expected_steps(rank=0, world_size=1, step_limit=None):
    """Slice each epoch's order directly, independently of the frame's sharding, batching and epoch counter."""
    steps = []
    for epoch in range(EPOCH_COUNT):
        order = DataFrame({"id": range(ROW_COUNT)}).shuffle().epoch(epoch).column("id")[rank::world_size]
        steps += [
            [epoch, CROP_SIZE_BY_EPOCH[epoch], ids] for ids in order.reshape(-1, BATCH_SIZE).tolist()[:step_limit]
        ]
    return steps


def start_rank(module, directory, variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-m", module, directory]
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[3])


def get_rendezvous_variables():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}


def read_rank_results(processes, directory):
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(2)]
