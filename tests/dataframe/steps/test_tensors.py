import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from feedframe.dataframe import ColumnError, DataFrame
from feedframe.ops import InputError

TOKENS = st.lists(st.lists(st.integers(1, 99), max_size=9), min_size=1, max_size=12)


@given(TOKENS, st.integers(1, 5), st.integers(1, 10), st.sampled_from(["before", "after", "ragged"]))
def test_token_batches_equal_a_collate_function(tokens, size, max_length, pad_stage):
    frame = DataFrame({"x": tokens})
    if pad_stage == "before":
        frame = frame.pad("x", max_length, -1, "n").batch(size)
    else:
        frame = frame.batch(size, ragged=["x"] if pad_stage == "ragged" else []).pad("x", max_length, -1, "n")
    for batch_index, batch in enumerate(frame.truncate("x", "n").one_squared("n", max_length, True, "mask")):
        rows = [torch.tensor(row[:max_length], dtype=torch.int64) for row in tokens[batch_index * size :][:size]]
        expected = pad_sequence(rows, batch_first=True, padding_value=-1)
        is_token = expected > 0
        assert batch["x"].tolist() == expected.tolist() and batch["x"].is_contiguous()
        assert batch["n"].tolist() == [len(row) for row in rows]
        assert torch.equal(batch["mask"], (is_token[:, None] & is_token[:, :, None]).int())


@pytest.mark.parametrize("workers", [0, 2])
def test_masks_are_equal_for_the_consumer_and_for_later_steps(workers):
    lengths = np.random.default_rng(0).integers(0, 9, 500)
    is_token = np.arange(8) < lengths[:, None]
    masks = DataFrame({"n": lengths}).options(workers=workers).batch(7).one_squared("n", 8, into="mask")
    with_sums = masks.map(lambda mask: mask.sum((1, 2)), "mask", into="sum")
    for frame in masks, with_sums:
        assert np.array_equal(torch.cat([batch["mask"] for batch in frame]), is_token[:, None] & is_token[:, :, None])
    assert torch.cat([batch["sum"] for batch in with_sums]).tolist() == (lengths**2).tolist()


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_function_that_changes_lengths_in_place_changes_no_mask(prefetch):
    frame = DataFrame({"n": np.full(64, 5)}).options(prefetch=prefetch).batch(4).one_squared("n", 8, into="mask")
    for batch in frame.map(lambda n: n.sub_(1), "n"):
        assert (batch["n"].tolist(), batch["mask"].sum((1, 2)).tolist()) == ([4] * 4, [25] * 4)


@pytest.mark.parametrize("shape", [(50,), (50, 3)])
def test_mutating_a_numeric_batch_affects_no_other_column_or_epoch(shape):
    values = np.ones(shape, np.int64)
    frame = DataFrame({"a": values, "b": values}).batch(4)
    for batch in frame:
        assert batch["a"].eq(1).all()
        batch["a"].zero_()
        assert batch["b"].eq(1).all()
    assert values.all() and all(batch["a"].eq(1).all() for batch in frame)


def test_maximum_length_spans_all_columns_and_groups():
    frame = DataFrame({"x": np.ones((4, 6), np.int16), "a": [1, 2, 1, 1], "b": [1, 1, 1, 4]}).combine(2, 2)
    batch = frame.truncate("x", ["a", "b"]).one_squared(["a", "b"], 6, True, dtype=torch.float16)[0]
    assert [(tensor.shape, tensor.dtype) for tensor in batch["x"]] == [((2, 4), torch.int16)] * 2
    assert [tensor.shape for tensor in (*batch["a"], *batch["b"])] == [(2, 4, 4)] * 4
    assert [tensor.sum((1, 2)).tolist() for tensor in batch["b"]] == [[1, 1], [1, 16]]


def test_lengths_work_on_single_rows():
    frame = DataFrame({"x": [[1, 2, 3], [4, 5, 6]], "n": [1, 2]})
    assert [row["x"].tolist() for row in frame.truncate("x", "n")] == [[1], [4, 5]]
    assert torch.equal(frame.one_squared("n", 3).batch(2)[0]["n"], frame.batch(2).one_squared("n", 3)[0]["n"])


def test_rank_three_masks_are_not_collated_as_images():
    batch = DataFrame({"n": [[1, 2], [2, 0]]}).one_squared("n", 3).batch(2, dtype=torch.float32)[0]
    assert batch["n"].shape == (2, 2, 3, 3) and batch["n"].sum((2, 3)).tolist() == [[1, 4], [4, 0]]


def test_pad_takes_rows_of_vectors_and_lists_from_a_map():
    boxes = DataFrame({"x": [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]]}).pad("x", 2).column("x")
    assert boxes.tolist() == [[[1, 2], [0, 0]], [[0, 0], [0, 0]], [[3, 4], [5, 6]]]
    mapped = DataFrame({"n": [2, 0]}).map(lambda n: [7] * n, "n").pad("n", 3).batch(1)
    assert [(batch["n"].tolist(), batch["n"].dtype) for batch in mapped] == [
        ([[7, 7, 0]], torch.int64),
        ([[0, 0, 0]], torch.int64),
    ]


@pytest.mark.parametrize(
    "apply_step",
    [
        lambda frame: frame.one_hot("x", 4, on=0.7, off=0.1, dtype=torch.float16),
        lambda frame: frame.copy_scalar("x", "int32"),
    ],
)
def test_label_steps_agree_before_and_after_batching(apply_step):
    frame = DataFrame({"x": [3, 0, 1, 2]})
    expected = apply_step(frame).batch(4)[0]["x"]
    torch.testing.assert_close(apply_step(frame.batch(4))[0]["x"], expected)
    torch.testing.assert_close(torch.cat(apply_step(frame.combine(2, 2))[0]["x"]), expected)


def test_lists_of_labels_are_encoded_item_by_item():
    frame = DataFrame({"tags": [["b", "a"], [], ["c"]]}).encode("tags").one_hot("tags")
    assert [row["tags"].tolist() for row in frame] == [[[0, 1, 0], [1, 0, 0]], [], [[0, 0, 1]]]


def test_encode_uses_the_same_indices_for_all_parts_and_ranks():
    frame = DataFrame({"name": list("dcbaefgh"), "row": range(8)})
    for part in (*frame.split([0.5, 0.5]), frame.shard(rank=1, world_size=4), frame.shuffle().take(1)):
        encoded = part.encode("name", into="label")
        assert encoded.classes == list("abcdefgh")
        assert all(row["label"] == ord(row["name"]) - ord("a") for row in encoded)


def test_encode_sorts_numerically_and_works_after_batch():
    frame = DataFrame({"x": [10, 9, 100]}).batch(3).encode("x")
    assert frame.classes == ["9", "10", "100"] and frame[0]["x"].tolist() == [1, 0, 2]


def test_encode_rejects_unknown_classes_only_in_selected_rows():
    frame = DataFrame({"x": ["dog", "cat", "eel", None]})
    with pytest.raises(InputError, match=r"row 2.*'eel'.*'dog', 'cat'"):
        frame.encode("x", ["dog", "cat"])
    with pytest.raises(InputError, match=r"row 3.*missing"):
        list(frame.encode("x"))
    assert frame.take(2).encode("x", ["dog", "cat"]).column("x").tolist() == [0, 1]


@pytest.mark.parametrize(("layout", "axes"), [("NCHW", (0, 3, 1, 2)), ("NHWC", (0, 1, 2, 3))])
def test_combine_groups_images_and_text(layout, axes):
    images = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    batch = DataFrame({"image": images, "name": list("abc")}).combine(2, 2, layout)[0]
    assert np.array_equal(torch.cat(batch["image"]), images[[0, 1, 2, 0]].transpose(axes))
    assert batch["name"] == (["a", "b"], ["c", "a"])
    assert [group.tolist() for group in batch["valid"]] == [[True, True], [True, False]]


def test_reduce_evaluates_only_required_nodes_once_per_row():
    calls = []
    frame = DataFrame({"x": range(50)}).map(lambda x: calls.append(x) or (x, -x), "x", into=["a", "b"])
    rows = frame.map(lambda x: 1 // 0, "x").reduce(sum, 20).select("a", "b")
    assert [(row["a"], row["b"]) for row in rows] == [(190, -190), (590, -590), (445, -445)]
    assert sorted(calls) == list(range(50))


def test_reduce_takes_batches_and_resumes():
    frame = DataFrame({"x": range(7)}).batch(2).reduce(torch.cat, 2)
    assert next(iter(frame))["x"].tolist() == [0, 1, 2, 3]
    frame.load_state_dict(frame.state_dict())
    assert [row["x"].tolist() for row in frame] == [[4, 5, 6]]


def test_rows_are_numpy_and_batches_are_torch_and_lists():
    columns = {"x": [1, 2], "vector": torch.eye(2), "name": ["a", "b"], "tokens": [[1], [2, 3]]}
    frame = DataFrame(columns)
    assert [type(value) for value in frame[0].values()] == [np.int64, np.ndarray, str, np.ndarray]
    batch = frame.batch(2, ragged="tokens").copy_to_gpu("meta")[0]
    assert isinstance(batch, dict) and batch["name"] == ["a", "b"]
    assert all(tensor.is_meta for tensor in (batch["x"], batch["vector"], *batch["tokens"]))
    for batches in frame.batch(2), frame.combine(1, 2):
        with pytest.raises(InputError, match=r"'tokens'.*\(1,\) in row 0 but \(2,\) in row 1"):
            batches[0]


def test_copy_to_gpu_requires_a_gpu_or_an_explicit_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(InputError, match="no GPU"):
        DataFrame({"x": [1]}).batch(1).copy_to_gpu()


@pytest.fixture
def frame():
    return DataFrame({"n": [1, 5], "name": ["a", "b"], "x": np.ones((2, 3), np.uint8)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.one_hot("n", 0), "classes must be"),
        (lambda frame: frame.one_hot("n", 9, on=0.5, dtype="int32"), "on must be"),
        (lambda frame: frame.copy_scalar("n", "text"), "dtype must be"),
        (lambda frame: frame.pad("x", 4, "<pad>"), "value must be"),
        (lambda frame: frame.one_squared(["n", "x"], 4, into="mask"), "a distinct name"),
        (lambda frame: frame.encode("name", ["a", "b", "a"]), "twice"),
        (lambda frame: frame.combine(2, 0), "group_count"),
        (lambda frame: frame.reduce(3, sum), "a function"),
        (lambda frame: frame.copy_to_gpu("cpu"), "after batch"),
        (lambda frame: frame.batch(2).copy_to_gpu("abacus"), "'abacus'"),
    ],
)
def test_invalid_arguments_raise_when_the_step_is_added(frame, call, message):
    with pytest.raises(InputError, match=message):
        call(frame)
    with pytest.raises(ColumnError, match="Did you mean 'name'"):
        frame.truncate("x", "nam")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.one_hot("n", 5), "row 1.*0 to 4, but one is 5"),
        (lambda frame: frame.one_hot("name", 5), "encode"),
        (lambda frame: frame.copy_scalar("x"), "one number per row"),
        (lambda frame: frame.pad("x", 4, -1), "uint8 can represent"),
        (lambda frame: frame.pad("name", 4), "sequence of numbers"),
        (lambda frame: frame.batch(2).one_squared("n", 4), "0 to 4, but one is 5"),
        (lambda frame: frame.batch(2).truncate("x", "n"), "length 5"),
        (lambda frame: frame.combine(1, 2).copy_to_gpu(["cpu"] * 3), "3 devices for 2"),
    ],
)
def test_errors_report_invalid_values(frame, call, message):
    with pytest.raises(InputError, match=message):
        list(call(frame))
