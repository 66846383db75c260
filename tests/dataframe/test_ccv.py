"""One test per row of docs/ccv.md, named after the ccv function. Expected values come from ccv's unit tests."""

import gc
import math
import re
import weakref
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame

DATA = list(range(2, 10))


class RecordingDataset:
    def __init__(self):
        self.fetched_indices = []

    def __len__(self):
        return len(DATA)

    def __getitem__(self, row):
        self.fetched_indices.append(row)
        return DATA[row]


@pytest.fixture
def frame():
    return DataFrame({"x": DATA})


@pytest.fixture
def two_column_frame(frame):
    return frame.map(lambda x: x + 1, "x", into="plus")


def read_column(frame, name="x"):
    return [row[name] for row in frame]


def test_every_row_of_the_table_has_a_test():
    table = (Path(__file__).parents[2] / "docs/ccv.md").read_text().split("```")[0]
    names = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert len(names) == 30
    assert [name for name in names if f"test_{name}" not in globals()] == []


def test_new():
    source = RecordingDataset()
    frame = DataFrame.from_dataset(source, "x")
    assert source.fetched_indices == []
    assert read_column(frame) == DATA


def test_from_array_new():
    array = np.array(DATA)
    frame = DataFrame({"x": array})
    array[0] = 1
    assert read_column(frame) == [1, *DATA[1:]]


def test_from_csv_new(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('"head 1","""header"" 2",,\na,b,c,d\ne,f\n')
    frame = DataFrame.from_csv(path)
    assert frame.columns == ["head 1", '"header" 2', "column_3", "column_4"]
    assert list(frame[1].values()) == ["e", "f", None, None]
    names = [f"c{index}" for index in range(3213)]
    path.write_text(",".join(names) + "\n" + ",".join("x" * 3213))
    assert DataFrame.from_csv(path).columns == names
    assert len(DataFrame.from_csv(path, names=names)) == 2


def test_add():
    assert read_column(DataFrame({"row": range(8)}).map(DATA.__getitem__, "row", into="x")) == DATA


def test_map(frame, two_column_frame):
    assert (
        read_column(two_column_frame, "plus")
        == read_column(frame.map(lambda x: x + 1, "x", batched=True))
        == list(range(3, 11))
    )


def test_column_name(two_column_frame):
    assert two_column_frame.columns == ["x", "plus"]


def test_row_count(frame):
    assert len(frame) == 8


def test_free():
    source = RecordingDataset()
    reference, derived = weakref.ref(source), DataFrame.from_dataset(source, "x").reduce(sum, 8)
    del source
    assert read_column(derived.options(workers=0)) == [44]
    del derived
    gc.collect()
    assert reference() is None


def test_shuffle(frame):
    order = read_column(frame.shuffle())
    assert order != DATA == sorted(order)


def test_make_tuple(two_column_frame):
    assert tuple(two_column_frame.select("plus", "x")[0].values()) == (3, 2)
    assert two_column_frame.map(lambda *items: items, "plus", "x", into="pair")[0]["pair"] == (3, 2)


def test_tuple_size(two_column_frame):
    assert len(two_column_frame.select("plus", "x").columns) == 2


def test_extract_tuple(two_column_frame):
    assert two_column_frame.select("plus")[0] == {"plus": 3}
    assert two_column_frame.combine(3, 2).map(itemgetter(1), "x")[0]["x"].tolist() == [5, 6, 7]


def test_extract_value():
    records = DataFrame({"record": [{"label": x} for x in DATA]})
    assert read_column(records.map(itemgetter("label"), "record", into="x")) == DATA


def test_sample_new(frame, two_column_frame):
    assert read_column(frame.reduce(sum, 3)) == [9, 18, 17]
    assert read_column(two_column_frame.reduce(sum, 3), "plus") == [12, 21, 19]
    assert read_column(frame.reduce(sum, 3).map(lambda x: x + 1, "x")) == [10, 19, 18]
    assert sorted(read_column(frame.reduce(sum, 3).shuffle())) == [9, 17, 18]


def test_combine_new(frame):
    first, second = frame.one_hot("x", 10).combine(3, 2)[0]["x"]
    assert torch.equal(first, torch.eye(10)[2:5]) and torch.equal(second, torch.eye(10)[5:8])
    rows = DataFrame({"x": range(8)})
    assert [group.tolist() for group in rows.combine(3, 1)[-1]["x"]] == [[6, 7, 6]]
    assert [group.tolist() for group in rows.combine(3, 2)[-1]["x"]] == [[6, 7, 6], [7, 6, 7]]


def test_iter_new(frame):
    first, second = iter(frame.select("x")), iter(frame.select("x"))
    assert [next(rows)["x"] for rows in (first, first, second)] == [2, 3, 2]


def test_iter_next(frame):
    rows = iter(frame)
    assert [next(rows)["x"] for _ in DATA] == DATA
    assert next(rows, None) is next(rows, None) is None


def test_iter_peek(two_column_frame):
    pinned = two_column_frame.shuffle().map(lambda x: 1 // 0, "x", into="unused").epoch(1)
    peeked = [{name: pinned.select(name)[i][name] for name in ("x", "plus")} for i in range(8)]
    assert peeked == list(pinned.drop("unused"))


@pytest.mark.parametrize("depth", [1, 3, 100])
def test_iter_prefetch(depth):
    source = RecordingDataset()
    batches = DataFrame.from_dataset(source, "x").batch(1).options(workers=2, prefetch=depth)
    assert [batch["x"].item() for batch in batches] == DATA
    assert sorted(source.fetched_indices) == list(range(8))


def test_iter_set_cursor(frame):
    assert frame[5]["x"] == 7
    frame.load_state_dict({**frame.state_dict(), "position": 5})
    assert read_column(frame) == [7, 8, 9]


def test_iter_free(frame):
    rows = iter(frame)
    next(rows)
    rows.close()
    assert list(rows) == []


def test_read_image(tmp_path):
    Image.new("LA", (3, 2), (7, 0)).save(tmp_path / "a.png")
    image = DataFrame({"path": [tmp_path / "a.png"]}).read_image("path")[0]["image"]
    assert image.dtype == np.uint8 and np.array_equal(image, np.full((2, 3, 3), 7))


def test_image_random_jitter():
    gray = DataFrame({"image": np.full((1, 40, 50, 3), 51, np.uint8)})
    image = gray.random_jitter("image", size=24, resize=(30, 36), symmetric=True)[0]["image"]
    np.testing.assert_allclose(image, np.full((24, 24, 3), 0.2), atol=1e-3)


def test_one_hot(frame):
    rows = frame.one_hot("x", 10).column("x")
    assert rows.dtype == np.float32 and np.array_equal(rows, np.eye(10)[2:])


def test_copy_scalar(frame):
    rows = frame.copy_scalar("x").column("x")
    assert rows.dtype == np.float32 and rows.tolist() == [[x] for x in DATA]


@pytest.mark.parametrize(("variable_size", "side"), [(False, 4), (True, 3)])
def test_one_squared(variable_size, side):
    expected = np.zeros((2, side, side), np.int32)
    expected[0, :2, :2] = expected[1, :3, :3] = 1
    for frame in DataFrame({"n": [[2, 3]]}), DataFrame({"n": [2, 3]}).batch(2):
        masks = np.asarray(frame.one_squared("n", 4, variable_size)[0]["n"])
        np.testing.assert_array_equal(masks, expected, strict=True)


def test_truncate():
    matrix = [[1, 2, 3, 4], [5, 6, 7, 8]]
    for frame in DataFrame({"x": [matrix], "n": [[2, 3]]}), DataFrame({"x": matrix, "n": [2, 3]}).batch(2):
        assert frame.truncate("x", "n")[0]["x"].tolist() == [[1, 2, 3], [5, 6, 7]]


def test_copy_to_gpu(two_column_frame):
    batch = two_column_frame.combine(3, 2).copy_to_gpu(["cpu", "meta"], columns="x")[0]
    assert [group.device.type for group in (*batch["x"], *batch["plus"])] == ["cpu", "meta", "cpu", "cpu"]
    assert batch["x"][0].tolist() == [2, 3, 4]


def test_cmd_exec():
    logged = DataFrame({"x": [183]}).copy_scalar("x").batch(1).map(torch.log, "x")
    assert logged[0]["x"].item() == pytest.approx(math.log(183), abs=1e-6)


def test_add_aux(frame):
    first, second = read_column(frame.batch(4).map(lambda _: torch.empty((2, 5)), "x", into="aux"), "aux")
    assert first.shape == (2, 5) and first.data_ptr() != second.data_ptr()
