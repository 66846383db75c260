"""The orders of sources that are read in blocks."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedframe.dataframe import DataFrame
from feedframe.dataframe.plan.block_layout import DEFAULT_WINDOW_BYTES, BlockLayout
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.row_order import RowKeys, SequentialOrder
from tests.support.block_sources import create_block_frame
from tests.support.resume_assertions import assert_resumes_from_every_step

BLOCK_ROWS = 10
BLOCK_COUNT = 400
WINDOW_BLOCKS = 16
WINDOW_BYTES = WINDOW_BLOCKS * BLOCK_ROWS * 100


def create_source(**options):
    return create_block_frame([BLOCK_ROWS] * BLOCK_COUNT, **options)


def shuffle(frame):
    return frame.shuffle(window_bytes=WINDOW_BYTES)


def create_layout_frame(shard_count, blocks_per_shard, block_rows, row_bytes):
    """Return a frame without columns, which needs no memory per row."""
    blocks = np.arange(shard_count * blocks_per_shard)
    row_count, byte_counts = len(blocks) * block_rows, np.full(len(blocks), block_rows * row_bytes)
    layout = BlockLayout(np.append(blocks * block_rows, row_count), byte_counts, blocks // blocks_per_shard)
    order = SequentialOrder(length=row_count, source_length=row_count, source_layout=layout)
    return DataFrame.from_plan(Plan(order, {}))


def compute_peak_live_size(units, sizes=None):
    """Return the maximum total size of the units that are between their first and last occurrence."""
    changes = np.zeros(len(units) + 1)
    for unit in np.unique(units):
        positions, size = np.flatnonzero(units == unit), 1 if sizes is None else sizes[unit]
        changes[positions[0]] += size
        changes[positions[-1] + 1] -= size
    return changes.cumsum().max()


def count_fetches(blocks, capacity=2 * WINDOW_BLOCKS):
    """Count the misses of a least-recently-used buffer."""
    buffer, fetch_count = {}, 0
    for block in blocks.tolist():
        fetch_count += buffer.pop(block, 1)
        buffer[block] = 0
        if len(buffer) > capacity:
            del buffer[next(iter(buffer))]
    return fetch_count


@given(
    row_counts=st.lists(st.integers(0, 12), min_size=1, max_size=60),
    blocks_per_shard=st.integers(1, 9),
    window_bytes=st.integers(1, 9000),
    world_size=st.integers(1, 5),
    is_shard_first=st.booleans(),
    is_sequential=st.booleans(),
)
def test_each_row_occurs_once_within_the_window(
    row_counts, blocks_per_shard, window_bytes, world_size, is_shard_first, is_sequential
):
    source = create_block_frame(row_counts, blocks_per_shard, is_sequential=is_sequential, max_open_shards=3)
    if is_shard_first:
        frames = [source.shard(rank, world_size).shuffle(window_bytes=window_bytes) for rank in range(world_size)]
    else:
        frames = [source.shuffle(window_bytes=window_bytes).shard(rank, world_size) for rank in range(world_size)]
    assert sorted(row for frame in frames for row in frame.column("id")) == list(range(sum(row_counts)))
    assert [len(frame) for frame in frames] == [len(range(rank, len(source), world_size)) for rank in range(world_size)]
    blocks, sizes = [np.asarray(frame.column("block")) for frame in frames], np.array(row_counts) * 100
    assert sum(len(set(rank_blocks)) for rank_blocks in blocks) < np.count_nonzero(row_counts) + world_size
    max_live_bytes = max(window_bytes, window_bytes // 8 + sizes.max())
    assert all(compute_peak_live_size(rank_blocks, sizes) <= max_live_bytes for rank_blocks in blocks)


def test_default_window_mixes_a_class_sorted_dataset():
    """ImageNet's proportions: 1,000 classes of 1,280 images of 110 kB, in 500 shards of blocks of 16 images."""
    frame = create_layout_frame(500, 160, 16, 110_000).shuffle()
    assert frame.plan.order.source_layout.total_bytes > 500 * DEFAULT_WINDOW_BYTES
    labels = np.sort((frame.plan.order.compute_source_rows(0) // 1280).reshape(-1, 64), axis=1)
    class_counts = np.count_nonzero(np.diff(labels), axis=1) + 1
    # Of 64 rows, a uniform shuffle has 62 distinct classes, and a buffer of the same size behind one shard has about 7.
    assert class_counts.mean() > 42
    assert class_counts.min() > 25


def test_position_of_a_row_is_independent_of_its_index_and_epoch():
    frame = shuffle(create_source(blocks_per_shard=2))
    positions = [np.argsort(frame.epoch(epoch).column("id")) for epoch in range(3)]
    correlations = np.corrcoef([np.arange(len(frame)), *positions])
    assert np.abs(correlations - np.eye(4)).max() < 0.25  # The standard deviation for 200 shards is 0.07.
    is_ascending = np.diff(positions[0].reshape(-1, BLOCK_ROWS)) > 0
    assert is_ascending.mean() == pytest.approx(0.5, abs=0.03)
    assert list(shuffle(create_source(blocks_per_shard=2, seed=1)).column("id")) != list(frame.column("id"))


def test_rank_reads_a_few_of_its_own_shards_at_a_time():
    source = create_source(blocks_per_shard=5, max_open_shards=4)
    shards = [np.asarray(shuffle(source).shard(rank, 4).column("shard")) for rank in range(4)]
    assert [len(set(rank_shards)) for rank_shards in shards] == [20] * 4
    assert max(map(compute_peak_live_size, shards)) <= 8
    assert set(shuffle(source).shard(0, 4).epoch(1).column("shard")) != set(shards[0])


def test_blocks_of_a_sequential_shard_are_read_in_order():
    frame = shuffle(create_source(blocks_per_shard=100, is_sequential=True))
    blocks = np.asarray(frame.column("block"))
    for shard in range(4):
        shard_blocks = blocks[blocks // 100 == shard]
        assert (np.maximum.accumulate(shard_blocks) - shard_blocks).max() < WINDOW_BLOCKS / 2


def test_source_within_the_window_has_the_order_of_other_sources():
    expected = DataFrame({"id": range(BLOCK_COUNT * BLOCK_ROWS)}).shuffle().column("id")
    assert list(create_source().shuffle().column("id")) == list(expected)


def is_odd(ids):
    return ids % 2 == 1


COMPOSITIONS = {
    "filter": (lambda frame: shuffle(frame).filter(is_odd, "id", batched=True), range(1, 4000, 2), 1),
    "filter first": (lambda frame: shuffle(frame.filter(is_odd, "id", batched=True)), range(1, 4000, 2), 1),
    "take": (lambda frame: shuffle(frame.take(1995)), range(1995), 1),
    "take after shuffle": (lambda frame: shuffle(shuffle(frame).take(4000)), range(4000), 1),
    "split": (lambda frame: shuffle(DataFrame.concat(*shuffle(frame).split([0.5, 0.5]))), range(4000), 2),
    "shuffle twice": (lambda frame: shuffle(shuffle(frame)), range(4000), 1),
    "repeat": (lambda frame: shuffle(frame).repeat(2), sorted([*range(4000)] * 2), 2),
    "repeat first": (lambda frame: shuffle(frame.repeat(2)), sorted([*range(4000)] * 2), 2),
    "sample": (lambda frame: shuffle(frame).sample(), range(4000), 1),
    "concat": (lambda frame: shuffle(frame.concat(create_source(first_id=4000))), range(8000), 1),
}


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_row_steps_retain_locality(name, world_size):
    add_steps, expected_ids, pass_count = COMPOSITIONS[name]
    frames = [add_steps(create_source()).shard(rank, world_size).epoch(1) for rank in range(world_size)]
    ids = [np.asarray(frame.column("id")) for frame in frames]
    assert sorted(np.concatenate(ids)) == list(expected_ids)
    assert np.mean(np.diff(ids[0] // BLOCK_ROWS) == 0) < 0.2
    block_count = len({row // BLOCK_ROWS for row in expected_ids})
    assert sum(count_fetches(rank_ids // BLOCK_ROWS) for rank_ids in ids) <= 1.1 * pass_count * block_count


def test_weighted_sample_retains_locality():
    ids = np.asarray(shuffle(create_source()).sample(weights=np.arange(4000) % 2).column("id"))
    assert is_odd(ids).all()
    assert count_fetches(ids // BLOCK_ROWS) <= 1.1 * BLOCK_COUNT


def test_concat_interleaves_a_source_without_blocks():
    other = DataFrame({name: range(4000, 8000) for name in ("id", "block", "shard")})
    ids = np.asarray(shuffle(create_source().concat(other)).column("id"))
    assert sorted(ids) == list(range(8000))
    assert np.abs((ids < 4000).reshape(8, -1).mean(axis=1) - 0.5).max() < 0.25
    assert count_fetches(ids[ids < 4000] // BLOCK_ROWS) <= 1.1 * BLOCK_COUNT


def test_batches_are_sharded_and_shuffled_by_block():
    batches = [shuffle(create_source().batch(5)).shard(rank, 2) for rank in range(2)]
    ids = [np.concatenate([batch["id"] for batch in frame]) for frame in batches]
    assert sorted(np.concatenate(ids)) == list(range(4000))
    assert sum(count_fetches(rank_ids // BLOCK_ROWS) for rank_ids in ids) <= 1.1 * BLOCK_COUNT


def test_mixup_partners_are_within_the_window():
    frame = shuffle(create_source()).take(480).map(lambda _: np.zeros((2, 2, 3), np.uint8), "id", into="image")
    read_ids = []
    frame = frame.map(lambda image, row: read_ids.append(row) or image, "image", "id", into="image")
    list(frame.select("image").mixup("image").batch(48).options(workers=0))
    blocks = np.array(read_ids) // BLOCK_ROWS
    assert count_fetches(blocks) == len(set(blocks)) < 5 * WINDOW_BLOCKS


def test_source_rows_are_found_through_batch_and_concat():
    source = create_source()
    batches = shuffle(create_source(first_id=4000).concat(source)).shard(1, 2).batch(64).epoch(2)
    ids = np.concatenate([batch["id"] for batch in batches][40:])
    keys = RowKeys.from_positions(np.arange(40, len(batches)), 2)
    assert list(batches.plan.order.find_source_rows(keys, source.plan.order.source_layout)) == list(ids[ids < 4000])


def test_resuming_and_pickling_retain_the_order():
    def build_frame():
        return create_block_frame([3] * 12).shuffle(window_bytes=900).shard(1, 2, equal=True).batch(4)

    assert_resumes_from_every_step(build_frame)
    frame = shuffle(create_source())
    assert list(frame.column("id")) == list(pickle.loads(pickle.dumps(frame)).column("id"))


def test_order_of_100_million_rows_needs_memory_only_per_block():
    frame = create_layout_frame(10_000, 20, 500, 4000)
    keys = RowKeys.from_positions(np.arange(256), 0)
    shuffle(create_source()).column("id")  # Loads the kernels.
    tracemalloc.start()
    rows = frame.shuffle().plan.order.resolve(keys).rows
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(frame), len(set(rows))) == (100_000_000, 256)
    assert peak_bytes < 200 * 200_000
