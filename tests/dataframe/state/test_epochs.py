import random

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch
from tests.support.resume_assertions import assert_resumes_from_every_step, assert_rows_equal


def build_training_frame(count=10, seed=0):
    return add_noise_column(build_range_frame(count, seed).shuffle())


def build_augmented_frame():
    images = np.random.default_rng(0).integers(0, 256, (10, 12, 12, 3), np.uint8)
    return DataFrame({"image": images}).shuffle().random_crop("image", 8).random_flip("image")


@pytest.mark.parametrize(
    "add_steps",
    [
        lambda frame: frame.options(workers=0),
        lambda frame: frame.options(workers=5, prefetch=1).batch(7),
        lambda frame: frame.batch(64).select("noise"),
        lambda frame: add_noise_column(frame, "other").drop("x"),
    ],
)
def test_values_are_independent_of_execution_options(add_steps):
    assert read_epoch(add_steps(build_training_frame(100)), "noise") == read_epoch(build_training_frame(100), "noise")


def test_random_values_differ_between_rows_epochs_columns_and_seeds():
    frames = [add_noise_column(build_training_frame(seed=seed), "other") for seed in (0, 1)]
    rows = [row for frame in frames for _ in range(2) for row in frame]
    assert len({row[name] for row in rows for name in ("noise", "other")}) == 80


def test_global_generators_are_neither_read_nor_advanced():
    def run_with_global_seed(seed, function):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return function(), (random.random(), np.random.random(), torch.rand(1).item())

    first, global_values = run_with_global_seed(1, lambda: list(build_augmented_frame().batch(4)))
    assert global_values == run_with_global_seed(1, list)[1]
    assert_rows_equal(run_with_global_seed(2, lambda: list(build_augmented_frame().batch(4)))[0], first)


def test_each_loop_takes_the_next_epoch_even_if_it_rebuilds_the_frame():
    frame = build_training_frame()
    expected = [read_epoch(frame.epoch(epoch)) for epoch in range(6)]
    assert [read_epoch(frame.batch(4)) for _ in range(2)] == expected[:2]
    frame.set_epoch(4)
    assert [read_epoch(frame), read_epoch(frame.options(workers=1))] == expected[4:]


def test_inspection_does_not_advance_the_epoch():
    frame = build_training_frame()
    list(frame)
    state, expected = frame.state_dict(), read_epoch(frame.epoch(1))
    assert frame[2]["x"] == expected[2]
    assert read_epoch(frame.head(3)) == expected[:3]
    assert frame.column("x").tolist() == expected
    frame.profile(), frame.explain(), frame._repr_html_(), repr(frame.head())
    assert frame.state_dict() == state
    assert read_epoch(frame) == expected


def test_different_filters_have_separate_epoch_counters():
    frame = build_range_frame(20)
    low, high = (frame.filter(predicate, "x").shuffle() for predicate in (lambda x: x < 10, lambda x: x >= 10))
    list(low)
    assert (low.state_dict()["epoch"], high.state_dict()["epoch"]) == (1, 0)


def test_a_size_change_applies_from_its_epoch():
    frame, reference = build_augmented_frame(), build_augmented_frame()
    for epoch, size in enumerate([6, 6, 4]):
        frame.set_epoch(epoch)
        assert_rows_equal(
            list(frame.center_crop("image", size).batch(4)),
            list(reference.center_crop("image", size).batch(4).epoch(epoch)),
        )


@pytest.mark.parametrize(
    ("build_frame", "add_steps"),
    [
        (lambda: build_training_frame(5), lambda frame: frame),
        (lambda: build_training_frame().batch(4), lambda frame: frame),
        (build_training_frame, lambda frame: frame.batch(3, last="drop")),
        (build_training_frame, lambda frame: frame.shard(1, 2).batch(2, last="wrap")),
        (lambda: build_range_frame(7), lambda frame: frame.batch(3)),
        (
            lambda: build_training_frame().split([0.8, 0.2])[0].sample(balance="x").repeat(2),
            lambda frame: frame.batch(6),
        ),
        (lambda: build_training_frame(3).concat(build_training_frame(4)).shuffle(), lambda frame: frame.batch(3)),
        (build_augmented_frame, lambda frame: frame.batch(4)),
    ],
)
def test_resuming_from_any_step_continues_the_sequence(build_frame, add_steps):
    assert_resumes_from_every_step(build_frame, add_steps)


def get_state_after(step_count, frame):
    batches = iter(frame)
    for _ in range(step_count):
        next(batches)
    return frame.state_dict()


def test_resuming_recomputes_no_row():
    calls = []
    frame = build_training_frame(20).map(lambda x: calls.append(x) or x, "x").batch(4)
    frame.load_state_dict(get_state_after(3, build_training_frame(20).batch(4)))
    assert sorted(read_epoch(frame)) == sorted(calls)
    assert len(calls) == 8


def test_state_of_one_rank_restores_every_rank():
    def build_shard(rank):
        return build_training_frame(25).shard(rank, 3).batch(2)

    for rank in range(3):
        resumed = build_shard(rank)
        resumed.load_state_dict(get_state_after(2, build_shard(0)))
        assert_rows_equal(list(resumed), list(build_shard(rank))[2:])


def test_resuming_requires_a_batch_size_that_divides_the_position():
    frame, state = build_training_frame(20), get_state_after(2, build_training_frame(20).batch(4))
    frame.load_state_dict(state)
    with pytest.raises(InputError, match="after 8 rows in steps of 3"):
        iter(frame.batch(3))
    assert read_epoch(frame.batch(8)) == read_epoch(build_training_frame(20))[8:]


@pytest.mark.parametrize(
    ("frame", "changes", "message"),
    [
        (build_training_frame(11), {}, "row count was 10 .* is 11"),
        (build_training_frame().filter(bool, "x"), {}, "row count was 10 .* is 9"),
        (build_training_frame(seed=1), {}, "seed was 0 .* is 1"),
        (build_training_frame().epoch(3), {}, "pinned to epoch 3"),
        (build_training_frame(), {"version": 3}, "version 3"),
        (build_training_frame(), {"history": [[2]]}, "history must have"),
        (build_training_frame(), {"history": [[0, 4]]}, "world_size must be"),
        (build_training_frame(), {"position": -1}, "position must be"),
    ],
)
def test_incompatible_state_is_rejected(frame, changes, message):
    with pytest.raises(InputError, match=message):
        frame.batch(2).load_state_dict(build_training_frame().state_dict() | changes)


def test_version_1_state_restores_the_same_rows():
    frame = build_training_frame(20, seed=7).shard(1, 2).batch(2)
    frame.load_state_dict({"version": 1, "epoch": 3, "position": 8, "rows": 20, "seed": 7, "world_size": 2})
    remaining_batches = list(frame)
    assert [batch["x"].tolist() for batch in remaining_batches] == [[4, 13], [2, 0], [12, 14]]
    assert remaining_batches[0]["noise"].tolist() == pytest.approx([0.66841299, 0.19773796])
