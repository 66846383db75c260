"""Slices, index lists, `sort` and `join`, compared with Python lists and polars."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feedframe.dataframe import ColumnError, DataFrame
from feedframe.ops import InputError
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch
from tests.support.shape_datasets import write_shape_dataset

KEY_VALUES = {
    "integer": (pa.int64(), st.sampled_from([-1, 0, 1, 2**60, 2**60 + 1])),
    "float": (pa.float64(), st.sampled_from([-0.0, 0.0, 1.5, -np.inf, np.nan])),
    "text": (pa.string(), st.sampled_from(["", "a", "B", "é", "ab"])),
    "flag": (pa.bool_(), st.booleans()),
    "date": (pa.date32(), st.sampled_from([datetime.date(1960, 1, 1), datetime.date(2020, 2, 29)])),
}
KEY_NAMES = st.lists(st.sampled_from(list(KEY_VALUES)), min_size=1, max_size=3, unique=True)


@st.composite
def draw_table(draw, index_name):
    row_count = draw(st.integers(0, 20))
    columns = {
        name: pa.array(draw(st.lists(values | st.none(), min_size=row_count, max_size=row_count)), arrow_type)
        for name, (arrow_type, values) in KEY_VALUES.items()
    }
    return pl.from_arrow(pa.table(columns | {index_name: np.arange(row_count)}))


def replace_nan(table):
    return table.with_columns(pl.col("float").fill_nan(None))


@given(st.integers(0, 12), st.slices(14), st.slices(14))
def test_slices_match_list_slices(row_count, first, second):
    assert read_epoch(build_range_frame(row_count)[first][second]) == list(range(row_count))[first][second]


@given(st.lists(st.integers(-9, 8)), st.sampled_from([list, np.array, torch.tensor, pd.Series, pa.array]))
def test_index_lists_match_list_indexing(indices, convert):
    assert read_epoch(build_range_frame(9)[convert(indices)]) == [range(9)[index] for index in indices]


def test_masks_select_rows_and_scalar_arrays_select_one():
    frame = build_range_frame(5)
    assert read_epoch(frame[frame.column("x") % 2 == 1]) == [1, 3]
    assert frame[np.int64(1)] == frame[np.array(1)] == frame[torch.tensor(1)] == {"x": 1}
    assert [batch["x"].tolist() for batch in frame.batch(2)[[2, 0]]] == [[4], [0, 1]]


@pytest.mark.parametrize(
    ("selection", "error_type", "message"),
    [
        ([0, 3], IndexError, "row index 3 is out of range"),
        ([-4], IndexError, "row index -4 is out of range"),
        (np.array([2**64 - 1], np.uint64), IndexError, "out of range"),
        ([True, False], IndexError, "mask of 2 values"),
        ([0.5], InputError, "list of integers"),
        ([[0], [1, 2]], InputError, "list of integers"),
        (["x"], InputError, "use select"),
        ((0, 1), InputError, "use select"),
    ],
)
def test_invalid_selections_raise(selection, error_type, message):
    with pytest.raises(error_type, match=message):
        build_range_frame(3)[selection]


def test_slices_of_a_shuffled_frame_are_disjoint_in_every_epoch():
    frame = build_range_frame(30).shuffle()
    train, first_epoch, second_epoch = frame[:20], read_epoch(frame), read_epoch(frame)
    assert [read_epoch(train) + read_epoch(frame[20:]) for _ in range(2)] == [first_epoch] * 2
    assert read_epoch(frame.epoch(1)[5:9]) == second_epoch[5:9]


def test_repeated_indices_get_distinct_random_values():
    frame = add_noise_column(build_range_frame(4))
    noise = frame[[0, 0, 1]][[0, 0, 1]].repeat(2).column("noise")
    assert len(set(noise)) == 6
    assert frame[[2, 2]][0] == frame[2]
    with pytest.raises(InputError, match="split must come before an index list with duplicates"):
        frame[[2, 2]].split([0.5, 0.5])


def test_each_selection_has_its_own_epoch_counter():
    frame = build_range_frame(6)
    list(frame[:3]), list(frame[[0, 1]])
    selections = frame[:3], frame[3:], frame[[0, 1]], frame[[1, 0]]
    assert [selection.state_dict()["epoch"] for selection in selections] == [1, 0, 1, 0]


@given(draw_table("x"), KEY_NAMES, st.lists(st.booleans(), min_size=3, max_size=3))
def test_sort_matches_polars(table, names, flags):
    descending = flags[: len(names)]
    expected = replace_nan(table).sort(names, descending=descending, nulls_last=True, maintain_order=True)
    frame = DataFrame.from_arrow(table).shuffle().sort(names, descending=descending)
    assert read_epoch(frame) == read_epoch(frame) == expected["x"].to_list()


def test_sort_uses_computed_columns_and_precedes_other_row_steps():
    frame = build_range_frame(10).map(lambda x: x % 3, "x", into=".key").sort(".key", descending=True)
    assert read_epoch(frame.filter(lambda x: x > 2, "x")[:4]) == [5, 8, 4, 7]
    assert read_epoch(frame.shard(1, 2)) == [5, 1, 7, 3, 9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.sort(), "at least one column"),
        (lambda frame: frame.sort("x", descending=[True, False]), "descending must be"),
        (lambda frame: add_noise_column(frame).sort("noise"), "makes random"),
        (lambda frame: frame.map(lambda x: [x, x], "x").sort("x"), "one number, string or date"),
        (lambda frame: frame.map(lambda x: "a" if x else 1, "x").sort("x"), "no single Arrow type"),
        (lambda frame: frame.batch(2).sort("x"), "before batch"),
        (lambda frame: frame.sample(2).sort("x"), "sort must come before sample"),
        (lambda frame: frame.join({"x": [1]}, "x"), "not dict"),
        (lambda frame: frame.join(frame, []), "at least one column"),
        (lambda frame: frame.join(frame, "x", how="outer"), "how"),
        (lambda frame: frame.shard(0, 2).join(frame.repeat(2), "x"), "must come before shard"),
        (lambda frame: frame.join(frame.repeat(2), "x").split([0.5, 0.5]), "split must come before a join"),
        (lambda frame: frame.repeat(6000).join(frame.repeat(6000), "x"), "would create 144,000,000 rows"),
        (lambda frame: frame.join(frame.map(str, "x"), "x"), "cannot compare 'x'"),
        (lambda frame: add_noise_column(frame).join(add_noise_column(frame), "x"), r"\['noise'\] twice.*suffix="),
    ],
)
def test_invalid_calls_raise(call, message):
    with pytest.raises(InputError, match=message):
        call(build_range_frame(4))


@given(draw_table("x"), draw_table("y"), KEY_NAMES, st.sampled_from(["inner", "left", "semi", "anti"]), st.booleans())
def test_join_matches_polars(left, right, names, how, is_computed):
    expected = replace_nan(left).join(replace_nan(right), names, how, maintain_order="left_right")
    other = DataFrame.from_arrow(right)
    other = other.map(lambda y: y, "y").shuffle() if is_computed else other
    frame = DataFrame.from_arrow(left).join(other, names, how=how, suffix="_right")
    assert frame.columns == expected.columns
    for name in {"x", "y", "text_right", "integer_right"} & set(expected.columns):
        assert read_epoch(frame, name) == frame.to_arrow()[name].to_pylist() == expected[name].to_list()


def test_several_matches_are_shuffled_and_augmented_independently():
    captions = DataFrame({"x": [1, 0, 1, 1, 2], "y": range(5)})
    frame = add_noise_column(build_range_frame(4)).shuffle().join(captions, "x")
    epochs = [[(row["x"], row["y"]) for row in frame] for _ in range(3)]
    assert epochs[0] != epochs[1] and sorted(epochs[2]) == [(0, 1), (1, 0), (1, 2), (1, 3), (2, 4)]
    assert len(set(frame.column("noise"))) == 5


def test_left_join_fills_floats_and_lists():
    other = pd.DataFrame({"x": [2.0], "score": [0.5], "tokens": [[1, 2]]})
    frame = build_range_frame(3).join(other, "x", how="left")
    for rows in list(frame), [frame[index] for index in range(3)]:
        np.testing.assert_array_equal([row["score"] for row in rows], [np.nan, np.nan, 0.5])
        assert [row["tokens"].tolist() for row in rows] == [[], [], [1, 2]]


def test_join_computes_columns_of_the_other_frame_lazily():
    calls = []
    other = build_range_frame(100).map(lambda x: calls.append(x) or -x, "x", into="y")
    frame = build_range_frame(20).shuffle().join(other[10:], "x")
    assert not calls
    first_epoch, second_epoch = read_epoch(frame, "y"), read_epoch(frame, "y")
    assert first_epoch != second_epoch and sorted(first_epoch) == list(range(-19, -9))
    assert sorted(calls) == sorted([*range(10, 20)] * 2)
    assert read_epoch(pickle.loads(pickle.dumps(frame.epoch(1))), "y") == second_epoch
    with pytest.raises(ColumnError, match="no column 'y'"):
        other.join(build_range_frame(3), "y")


def test_join_compares_classes_by_name():
    frame = DataFrame({"label": ["dog", "cat", "dog"]}).encode("label")
    weights = DataFrame({"label": ["dog", "ant", "cat"], "weight": [1, 2, 3]})
    for other in weights, weights.encode("label"):
        assert frame.join(other, "label").column("weight").tolist() == [1, 3, 1]


def test_encode_of_a_joined_column_has_the_same_classes_in_each_split():
    frame, other = build_range_frame(4), DataFrame({"x": range(4), "name": list("dcba")})
    assert [part.join(other, "x").encode("name").classes for part in (frame[:1], frame[1:])] == [list("abcd")] * 2


def test_joined_annotations_follow_their_image(tmp_path):
    write_shape_dataset(tmp_path)
    dataset = DataFrame.from_annotations(tmp_path, masks=True, keypoints=True)
    captions = DataFrame({"image_id": [2, 1, 2], "caption": list("abc")})
    paths = DataFrame({"path": dataset[[1, 0, 1]].column("path")})

    def flip(frame):
        return (frame if "image" in frame else frame.read_image("path")).resize("image", 20).random_flip("image", 1)

    expected_rows = list(flip(dataset[[1, 0, 1]]))
    joined = captions.join(dataset, "image_id"), captions.join(dataset.read_image("path"), "image_id")
    joined += tuple(
        images.join(captions, "image_id").sort("caption") for images in (dataset, dataset.read_image("path"))
    )
    for frame in (*joined, paths.join(dataset, "path")):
        assert frame.classes == ["cat", "dog"]
        for row, expected in zip(flip(frame), expected_rows, strict=True):
            for name in "image", "boxes", "labels", "masks", "keypoints":
                np.testing.assert_array_equal(row[name], expected[name])
    with pytest.raises(InputError, match="join must come before read_image"):
        paths.read_image("path").join(dataset, "path")
    with pytest.raises(InputError, match="join must come before read_image"):
        paths.read_image("path").resize("image", 20).join(dataset.read_image("path").select("path", "boxes"), "path")
    with pytest.raises(InputError, match="both frames annotate"):
        dataset.join(dataset, "path", suffix="_2")
    with pytest.raises(InputError, match=r"2 rows have no match.*how='inner'"):
        captions.join(dataset[:1], "image_id", how="left")


def test_cache_after_join_follows_the_matches(tmp_path):
    images = np.arange(2, dtype=np.uint8).repeat(48).reshape(2, 4, 4, 3)
    for keys in [0, 1], [1, 0]:
        frame = build_range_frame(2).join(DataFrame({"x": keys, "image": images}), "x")
        frame = frame.resize("image", 2).cache("image", tmp_path)
        assert [row["image"].max() for row in frame] == keys
