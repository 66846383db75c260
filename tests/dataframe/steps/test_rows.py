import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedframe.dataframe import DataFrame, to_source
from feedframe.detector import Evaluator
from feedframe.ops import InputError
from tests.support.frame_fixtures import add_noise_column, build_detection_frame, build_range_frame, read_epoch


def test_permutation_depends_on_epoch_and_seed():
    frame = build_range_frame(100).shuffle()
    orders = [
        read_epoch(frame),
        read_epoch(frame),
        read_epoch(build_range_frame(100, seed=1).shuffle()),
        list(range(100)),
    ]
    assert all(sorted(order) == list(range(100)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert read_epoch(build_range_frame(100).shuffle()) == orders[0]


def test_shuffle_allocates_no_index_table():
    frame = DataFrame({"x": np.broadcast_to(7, 10_000_000)})
    build_range_frame(9).shuffle()[0]
    tracemalloc.start()
    try:
        assert frame.shuffle().shard(1, 4).repeat(3).batch(2)[-1]["x"].tolist() == [7, 7]
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "select_rows",
    [
        lambda frame: frame.shuffle().filter(lambda x: x % 2, "x"),
        lambda frame: frame.shuffle().filter(lambda x: x % 2 == 1, "x", batched=True),
        lambda frame: frame.shuffle().split([0.5, 0.5])[1],
        lambda frame: frame.shuffle().take(30).shuffle(),
        lambda frame: frame.sample().take(30).shuffle(),
        lambda frame: frame.take(30).shuffle().concat(frame.take(30)).filter(lambda x: x < 15, "x"),
    ],
)
def test_row_set_is_constant_while_order_changes(select_rows):
    frame = select_rows(build_range_frame(60))
    first, second = read_epoch(frame), read_epoch(frame)
    assert len(first) == len(frame) == 30
    assert first != second
    assert sorted(first) == sorted(second)


def test_filter_runs_once_and_keeps_the_order():
    calls = []
    frame = build_range_frame(20).filter(lambda x: calls.append(x) or x % 3 == 0, "x")
    assert read_epoch(frame) == read_epoch(frame) == list(range(0, 20, 3))
    assert sorted(calls) == list(range(20))
    assert list(frame.filter(lambda x: False, "x").filter(bool, "x").shuffle().repeat(2).batch(2)) == []


def test_take_fixes_rows_but_not_random_values():
    expected = read_epoch(build_range_frame(50).shuffle())[:8]
    for frame in (
        add_noise_column(build_range_frame(50).shuffle()).take(8),
        add_noise_column(build_range_frame(50).shuffle()).batch(4).take(2),
    ):
        assert read_epoch(frame) == read_epoch(frame) == expected
        assert set(read_epoch(frame, "noise")).isdisjoint(read_epoch(frame, "noise"))
    assert len(build_range_frame(3).take(9)) == 3


@given(st.integers(10, 200), st.integers(0, 5))
def test_a_split_is_a_partition_that_shuffling_does_not_change(row_count, seed):
    fractions = [0.6, 0.25, 0.15]
    parts = [read_epoch(part) for part in build_range_frame(row_count, seed).split(fractions)]
    assert sorted(row for part in parts for row in part) == list(range(row_count))
    assert all(abs(len(part) - fraction * row_count) <= 1 for part, fraction in zip(parts, fractions, strict=True))
    assert [sorted(read_epoch(part)) for part in build_range_frame(row_count, seed).shuffle().split(fractions)] == parts


def test_split_depends_on_seed_and_parts_have_separate_epoch_counters():
    train, validation = build_range_frame(40).shuffle().split([0.5, 0.5])
    list(train), list(train), list(validation)
    assert [part.state_dict()["epoch"] for part in (train, validation)] == [2, 1]
    assert set(read_epoch(train)) != set(read_epoch(build_range_frame(40, seed=1).split([0.5, 0.5])[0]))


def test_split_keeps_proportions_and_groups():
    frame = DataFrame({"kind": ["a"] * 150 + ["b"] * 40 + ["c"] * 10, "patient": np.arange(200) // 2})
    for group in None, "patient":
        train, validation = frame.split([0.8, 0.2], stratify="kind", group=group)
        assert Counter(validation.column("kind")) == {"a": 30, "b": 8, "c": 2}
    for train, validation in [(train, validation), frame.split([0.7, 0.3], group="patient")]:  # noqa: B020
        assert set(train.column("patient")).isdisjoint(validation.column("patient"))


def test_sampling_frequencies_match_weights():
    frame = DataFrame({"x": range(4), "weight": [0, 1, 3, 0]})
    for sampled in frame.sample(4000, weights="weight"), frame.shuffle().sample(4000, weights=[0, 1, 3, 0]):
        counts = np.bincount(sampled.column("x"), minlength=4)
        assert counts[0] == counts[3] == 0
        assert counts[1] == pytest.approx(1000, abs=110)  # Four standard deviations.


def test_balance_makes_classes_equally_likely():
    frame = DataFrame({"kind": ["common"] * 3980 + ["rare"] * 20}).sample(balance="kind")
    assert frame.column("kind").count("rare") == pytest.approx(2000, abs=130)


def test_unweighted_sampling_uses_every_row_before_repeating():
    frame = build_range_frame(30).sample(45)
    first = read_epoch(frame)
    assert sorted(first[:30]) == list(range(30))
    assert set(first[30:]) != set(read_epoch(frame)[30:])


@pytest.mark.parametrize(
    "repeat_rows",
    [
        lambda frame: frame.repeat(2).repeat(3),
        lambda frame: frame.sample(30),
        lambda frame: frame.sample(30, balance="x"),
        lambda frame: frame.concat(frame).concat(frame).repeat(2),
        lambda frame: frame.batch(2).repeat(6),
    ],
)
def test_repeated_rows_have_independent_random_values(repeat_rows):
    assert len(set(read_epoch(repeat_rows(add_noise_column(build_range_frame(5))), "noise"))) == 30


def test_repetitions_are_shuffled_independently():
    rows = read_epoch(build_range_frame(20).shuffle().repeat(2))
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20))
    assert rows[:20] != rows[20:]


def test_concat_computes_each_row_with_the_steps_of_its_part():
    first = build_range_frame(20).map(lambda x: f"a{x}", "x", into="name").shuffle()
    last = DataFrame({"name": ["b20", "b21"], "x": [20, 21]})
    concatenated = first.concat(last.take(0), last)
    assert read_epoch(concatenated)[20:] == [20, 21]
    pairs = sorted((row["x"], row["name"]) for row in concatenated.shuffle())
    assert pairs == [(x, f"{'a' if x < 20 else 'b'}{x}") for x in range(22)]


def test_concat_preserves_annotations_and_source_transforms(tmp_path):
    frame = build_detection_frame(tmp_path).read_image("path")
    concatenated = frame.letterbox("image", 20).concat(frame).shuffle().letterbox("image", 80)
    batch = concatenated.batch(8)[0]
    assert [boxes[0].tolist() for boxes in batch["boxes"]] == [[8, 24, 24, 40]] * 8
    assert [boxes[0].tolist() for boxes in to_source(batch["boxes"], batch)] == [[4, 2, 12, 10]] * 8


def test_concat_rejects_different_classes(tmp_path):
    (tmp_path / "one" / "cat").mkdir(parents=True), (tmp_path / "two" / "dog").mkdir(parents=True)
    (tmp_path / "one/cat/a.png").touch(), (tmp_path / "two/dog/a.png").touch()
    with pytest.raises(InputError, match=r"same classes.*cat.*dog"):
        DataFrame.from_folder(tmp_path / "one").concat(DataFrame.from_folder(tmp_path / "two"))


def test_split_parts_can_be_concatenated_and_split_again():
    train, validation = build_range_frame(10).split([0.5, 0.5])
    assert [len(part) for part in train.concat(validation).split([0.8, 0.2])] == [8, 2]


@given(st.integers(0, 30), st.integers(1, 5), st.booleans())
def test_each_row_goes_to_one_rank(row_count, world_size, equal):
    frame = add_noise_column(build_range_frame(row_count).shuffle())
    shards = [list(frame.shard(rank, world_size, equal=equal)) for rank in range(world_size)]
    rows = [row for shard in shards for row in shard]
    assert len(rows) == (row_count - row_count % world_size if equal else row_count)
    assert len({row["x"] for row in rows}) == len({row["noise"] for row in rows}) == len(rows)
    assert max(map(len, shards)) - min(map(len, shards)) <= (not equal)


def test_ranks_have_different_random_values_after_batching():
    assert len({add_noise_column(build_range_frame(8).shard(rank, 2).batch(2))[0]["noise"] for rank in (0, 1)}) == 2


def test_shard_takes_its_defaults_from_torchrun(monkeypatch):
    assert len(build_range_frame(7).shard()) == 7
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "3")
    assert read_epoch(build_range_frame(8).shard()) == [1, 4, 7]


def test_subset_of_a_detection_frame_is_evaluated_only_on_its_images(tmp_path):
    frame = build_detection_frame(tmp_path)
    for part in frame.shard(1, 2), frame.shuffle().split([0.5, 0.5])[0]:
        evaluator = Evaluator(part)
        for row in part:
            evaluator.update([row["image_id"]], [row["boxes"]], [np.ones(2)], [row["labels"]])
        assert evaluator.compute().ap == pytest.approx(1)


def create_mixup_frame():
    frame = DataFrame({"image": np.zeros((8, 4, 4, 3), np.uint8), "x": range(8)})
    return frame.one_hot("x", 8).mixup("image", "x")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.repeat(2).split([0.5, 0.5]), "split must come before repeat"),
        (lambda frame: frame.sample().split([0.5, 0.5]), "split must come before sample"),
        (lambda frame: frame.concat(frame).split([0.5, 0.5]), "split must come before concat"),
        (lambda frame: frame.shuffle().shard(0, 2).split([0.5, 0.5]), "split must come before shard"),
        (lambda frame: frame.shuffle().batch(2).filter(len, "x"), "filter must come before batch"),
        (lambda frame: frame.sample().filter(bool, "x"), "filter must come before sample"),
        (lambda frame: create_mixup_frame().split([0.5, 0.5]), "split must come before mixup"),
        (lambda frame: create_mixup_frame().repeat(2).filter(len, "x"), "filter must come before mixup"),
        (lambda frame: create_mixup_frame().shuffle(), "shuffle must come before mixup"),
        (lambda frame: create_mixup_frame().shard(), "shard must come before mixup"),
        (lambda frame: add_noise_column(frame).filter(bool, "noise"), "cannot use 'noise', which map.* makes random"),
        (lambda frame: add_noise_column(frame).split([0.5, 0.5], stratify="noise"), "makes random"),
        (lambda frame: frame.filter(lambda x: np.ones(2), "x"), "one truth value per row"),
        (lambda frame: frame.split([0.5, 0.4]), "add up to 1"),
        (lambda frame: frame.split(0.8), "add up to 1"),
        (lambda frame: frame.split([0.99, 0.01]), "10 rows are too few"),
        (lambda frame: frame.map(lambda x: [x, x], "x").sample(balance="x"), "one number or string per row"),
        (lambda frame: frame.sample(weights=[1, 2]), "each of the 10 rows"),
        (lambda frame: frame.sample(weights=[-1] * 10), "row 0 has -1"),
        (lambda frame: frame.sample(weights=[0] * 10), "all be zero"),
        (lambda frame: frame.shard(2, 2), "less than world_size"),
        (lambda frame: frame.shard(world_size=2), "needs rank="),
        (lambda frame: frame.concat(add_noise_column(frame)), "same columns"),
        (lambda frame: frame.concat(frame.batch(2)), "same row type"),
    ],
)
def test_invalid_calls_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call(build_range_frame(10))
