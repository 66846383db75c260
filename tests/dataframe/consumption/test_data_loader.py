import time

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from feedframe.ops import InputError
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch


def read_values(loader):
    return [value for batch in loader for value in batch["x"].tolist()]


@pytest.mark.parametrize(
    "create_loader",
    [
        lambda: DataLoader(build_range_frame(8).shuffle(), batch_size=4),
        lambda: DataLoader(add_noise_column(build_range_frame(8)).batch(4), batch_size=None),
        lambda: DataLoader(
            Subset(add_noise_column(build_range_frame(8)), [1, 2]), num_workers=1, multiprocessing_context="fork"
        ),
    ],
)
def test_indexing_an_epoch_dependent_frame_is_rejected(create_loader):
    with pytest.raises(InputError, match=r"to_dataset\(\)"):
        next(iter(create_loader()))


def test_an_epoch_independent_frame_can_be_indexed():
    assert read_values(DataLoader(build_range_frame(8), batch_size=3)) == list(range(8))
    pinned = build_range_frame(8).shuffle().epoch(2)
    assert read_values(DataLoader(pinned, batch_size=3)) == read_epoch(pinned)


def delay_second_worker(worker_id):
    time.sleep(0.5 * worker_id)


@pytest.mark.parametrize(
    ("context", "is_persistent"), [("fork", False), ("fork", True), ("forkserver", True), ("spawn", True)]
)
def test_workers_agree_on_the_epoch_after_a_peek(context, is_persistent):
    frame = build_range_frame(40).shuffle().batch(4)
    loader = DataLoader(
        frame.to_dataset(),
        batch_size=None,
        num_workers=2,
        multiprocessing_context=context,
        persistent_workers=is_persistent,
        worker_init_fn=delay_second_worker,
    )
    next(iter(loader))
    for epoch in (1, 2):
        torch.manual_seed(0)  # Every iterator then has the same base seed.
        assert read_values(loader) == read_epoch(frame.epoch(epoch))


def test_workers_of_different_pipelines_have_separate_epoch_counters():
    source = build_range_frame(12).shuffle()
    frames = source.batch(4), source.take(8).shuffle().batch(4)
    loaders = [
        DataLoader(frame.to_dataset(), batch_size=None, num_workers=2, multiprocessing_context="fork")
        for frame in frames
    ]
    for epoch in range(2):
        assert list(map(read_values, loaders)) == [read_epoch(frame.epoch(epoch)) for frame in frames]
