"""Resuming an epoch on another number of ranks."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.dataframe.consumption.trainer_fixtures import create_worker_loader
from tests.support.block_sources import create_block_frame

ROW_COUNT = 61
SOURCES = {
    "rows": lambda: DataFrame({"id": range(ROW_COUNT)}),
    "blocks": lambda: create_block_frame([3] * 20 + [1]).select("id"),
}


def shuffle(frame):
    return frame.shuffle(window_bytes=1200)


def add_mixup(frame):
    return frame.map(lambda _: np.zeros((2, 2, 3), np.uint8), "id", into="image").mixup("image")


PIPELINES = {
    "unshuffled": lambda frame, shard: shard(frame),
    "shuffle, shard": lambda frame, shard: shard(shuffle(frame)),
    "shard, shuffle": lambda frame, shard: shuffle(shard(frame)),
    "filter": lambda frame, shard: shard(shuffle(frame).filter(lambda row: row % 5, "id")),
    "repeat, shard": lambda frame, shard: shard(shuffle(frame).repeat(2)),
    "shard, repeat": lambda frame, shard: shard(shuffle(frame)).repeat(2),
    "sample": lambda frame, shard: shard(shuffle(frame).sample(balance="id")),
    "concat": lambda frame, shard: shard(shuffle(frame)).concat(shard(frame)),
    "mixup": lambda frame, shard: add_mixup(shard(shuffle(frame))),
}


def run_job(build_frame, world_size, state=None, step_count=None):
    """Return the ids of each batch of each rank, and the state of rank 0."""
    batches, states = [], []
    for rank in range(world_size):
        frame = build_frame(rank, world_size).options(workers=0)
        if state:
            frame.load_state_dict(json.loads(json.dumps(state)))
        batches.append([batch["id"][batch.get("valid", ...)].tolist() for batch in islice(frame, step_count)])
        states.append(frame.state_dict())
    return batches, states[0]


def flatten(batches):
    return [row for rank_batches in batches for batch in rank_batches for row in batch]


@pytest.mark.parametrize("source", SOURCES)
@given(
    pipeline=st.sampled_from(list(PIPELINES)),
    parts=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=3),
    last_world_size=st.integers(1, 5),
    batch_size=st.integers(1, 4),
    last=st.sampled_from(["keep", "wrap"]),
)
def test_no_row_is_repeated_or_lost(source, pipeline, parts, last_world_size, batch_size, last):
    def build_frame(rank, world_size):
        frame = PIPELINES[pipeline](SOURCES[source](), lambda frame: frame.shard(rank, world_size))
        return frame.batch(batch_size, last=last)

    ids, state = [], None
    for world_size, step_count in [*parts, (last_world_size, None)]:
        batches, state = run_job(build_frame, world_size, state, step_count)
        ids += flatten(batches)
        if state["epoch"]:
            break
    assert Counter(ids) == Counter(flatten(run_job(build_frame, 1)[0]))
    assert run_job(build_frame, 2, state, 1)[0] == run_job(lambda *rank: build_frame(*rank).epoch(1), 2, None, 1)[0]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("pipeline", ["shuffle, shard", "mixup"])
def test_equal_shards_take_equal_steps_and_drop_only_the_last_remainder(source, pipeline):
    def build_frame(rank, world_size):
        return PIPELINES[pipeline](SOURCES[source](), lambda frame: frame.shard(rank, world_size, equal=True)).batch(4)

    first, state = run_job(build_frame, 2, step_count=2)
    second, state = run_job(build_frame, 4, state, step_count=1)
    third, state = run_job(build_frame, 3, state)
    assert [list(map(len, batches)) for batches in third] == [[4, 4, 1]] * 3  # 29 rows remained.
    ids = flatten(first + second + third)
    assert len(ids) == len(set(ids)) == ROW_COUNT - 2
    assert (state["epoch"], state["position"], state["history"]) == (1, 0, [])


@pytest.mark.parametrize("world_sizes", [(1, 2), (4, 1)])
@pytest.mark.parametrize(
    "add_step",
    [lambda frame: frame, lambda frame: frame.repeat(2), lambda frame: frame.concat(frame)],
    ids=["none", "repeat", "concat"],
)
def test_shuffles_before_and_after_shard_resume_to_or_from_one_rank(add_step, world_sizes):
    def build_frame(*rank):
        return shuffle(add_step(shuffle(SOURCES["blocks"]()).shard(*rank))).batch(2)

    first, state = run_job(build_frame, world_sizes[0], step_count=3)
    second, _ = run_job(build_frame, world_sizes[1], state)
    assert Counter(flatten(first + second)) == Counter(flatten(run_job(build_frame, 1)[0]))


def test_concat_of_different_world_sizes_is_rejected():
    def build_frame(*rank):
        return SOURCES["rows"]().shard(*rank).concat(SOURCES["rows"]().shard(0, 1)).batch(2)

    _, state = run_job(build_frame, 2, step_count=3)
    with pytest.raises(InputError, match="shards with different world sizes"):
        run_job(build_frame, 3, state)


def test_global_batches_and_augmentation_are_unchanged():
    def build_frame(rank, world_size):
        frame = DataFrame({"id": range(60)}).shuffle().shard(rank, world_size)
        return frame.map(lambda row, rng: row + rng.random(), "id", random=True).batch(12 // world_size)

    def get_global_batches(batches):
        return [sorted(flatten([step])) for step in zip(*batches, strict=True)]

    _, state = run_job(build_frame, 2, step_count=2)
    expected = get_global_batches(run_job(build_frame, 2)[0])[2:]
    assert get_global_batches(run_job(build_frame, 3, state)[0]) == expected


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "add_steps",
    [
        lambda frame, *rank: shuffle(frame).batch(3).shard(*rank),
        lambda frame, *rank: shuffle(frame).shard(*rank).reduce(list, 3),
    ],
    ids=["batch, shard", "reduce"],
)
def test_groups_resume(source, add_steps):
    def build_frame(*rank):
        return add_steps(SOURCES[source](), *rank).map(np.asarray, "id")

    first, state = run_job(build_frame, 2, step_count=3)
    assert sorted(flatten(first + run_job(build_frame, 3, state)[0])) == list(range(ROW_COUNT))


def test_state_of_the_parent_frame_has_the_world_size_of_the_loop():
    source = SOURCES["rows"]()
    ids = [next(iter(source.shard(rank, 2).shuffle().batch(5).epoch(0)))["id"] for rank in range(2)]
    next(iter(source.shard(0, 2).shuffle().batch(5)))
    state = source.state_dict()
    for rank in range(3):
        source.load_state_dict(state)
        ids += [batch["id"] for batch in source.shard(rank, 3).shuffle().batch(4)]
    assert sorted(np.concatenate(ids)) == list(range(ROW_COUNT))


@pytest.mark.filterwarnings("ignore")
def test_data_loader_workers_resume():
    def build_frame(*rank):
        return shuffle(SOURCES["blocks"]()).shard(*rank).batch(4)

    _, state = run_job(build_frame, 3, run_job(build_frame, 2, step_count=2)[1], step_count=1)
    frame = build_frame(1, 2)
    loader = create_worker_loader(frame, persistent_workers=True)
    list(loader)
    frame.load_state_dict(state)
    assert [batch["id"].tolist() for batch in loader] == run_job(build_frame, 2, state)[0][1]
    assert len(list(loader)) == len(frame)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("world_size", [2, 3])
def test_version_1_state_finishes_its_epoch_in_the_order_of_that_version(source, world_size):
    def build_frame(*rank):
        return shuffle(SOURCES[source]()).shard(*rank).batch(2)

    state = {"version": 1, "epoch": 0, "position": 8, "rows": ROW_COUNT, "seed": 0, "world_size": 2}
    first, state = run_job(build_frame, world_size, state, step_count=1)
    second, _ = run_job(build_frame, world_size, state)
    remaining_ids = list(SOURCES["rows"]().shuffle().column("id"))[8:]
    for rank in range(world_size):
        assert flatten([first[rank], second[rank]]) == remaining_ids[rank::world_size]


@pytest.mark.parametrize(
    ("add_steps", "message"),
    [
        (lambda frame, *rank: frame.shard(*rank).filter(bool, "id").batch(2), "filter, split or sample"),
        (lambda frame, *rank: frame.shard(*rank).batch(2).shuffle(), "a row step after batch"),
        (lambda frame, *rank: frame.shard(*rank).shard(0, 1).batch(2), "a second shard"),
        (lambda frame, rank, size: (frame.shard(rank, size) if size == 2 else frame).batch(2), r"no shard\(\)"),
        (lambda frame, rank, size: frame.shuffle(window_bytes=size).shard(rank, size).batch(2), "window_bytes"),
    ],
)
def test_position_that_cannot_be_converted_is_rejected(add_steps, message):
    def build_frame(*rank):
        return add_steps(SOURCES["blocks"](), *rank)

    _, state = run_job(build_frame, 2, step_count=1)
    with pytest.raises(InputError, match=message):
        run_job(build_frame, 3, state)
    assert flatten(run_job(build_frame, 3, state | {"position": 0})[0])
