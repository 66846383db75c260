"""In-place writes by a user function or the consumer change no source, other column or other row."""

import threading
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame, RowError
from feedframe.dataframe.execution import isolation

Pair = namedtuple("Pair", ["boxes", "name"])


@dataclass(frozen=True, slots=True)
class Target:
    boxes: np.ndarray


class Sample:
    def __init__(self, boxes):
        self.boxes = boxes


CONTAINERS = {
    "array": (lambda array: array, lambda value: value),
    "dict": (lambda array: {"boxes": array}, lambda value: value["boxes"]),
    "tensor in dict": (lambda array: {"boxes": torch.from_numpy(array)}, lambda value: value["boxes"]),
    "nested list": (lambda array: ["name", {"boxes": (array,)}], lambda value: value[1]["boxes"][0]),
    "namedtuple": (lambda array: {"pair": Pair(array, "name")}, lambda value: value["pair"].boxes),
    "dataclass": (Target, lambda value: value.boxes),
    "object": (Sample, lambda value: value.boxes),
    "namespace": (lambda array: SimpleNamespace(boxes=array), lambda value: value.boxes),
    "UserDict": (lambda array: UserDict(boxes=array), lambda value: value["boxes"]),
}
SOURCES = {
    "list": lambda value: DataFrame({"x": [value] * 4}),
    "dataset": lambda value: DataFrame.from_dataset([{"x": value}] * 4),
    "map result": lambda value: DataFrame({"x": range(4)}).map(lambda _: value, "x"),
    "concat": lambda value: DataFrame({"x": [value] * 2}).concat(DataFrame({"x": [value] * 2})),
}


def double_in_place(array):
    """Write through torch, which ignores numpy's read-only flag. Return the new maximum."""
    return torch.as_tensor(array).mul_(2).max().item()


CALLERS = {
    "map": lambda frame, fn: list(frame.map(fn, "x")),
    "batched map": lambda frame, fn: list(frame.map(lambda rows: list(map(fn, rows)), "x", batched=True)),
    "filter": lambda frame, fn: frame.filter(fn, "x"),
    "reduce": lambda frame, fn: list(frame.reduce(lambda rows: list(map(fn, rows)), 2)),
    "map after batch": lambda frame, fn: list(frame.batch(2).map(lambda rows: list(map(fn, rows)), "x")),
    "map_batches": lambda frame, fn: list(
        frame.map_batches(lambda batch: list(map(fn, batch["x"])), "x", into="y", size=2)
    ),
    "loop": lambda frame, fn: [fn(row["x"]) for row in frame],
    "index": lambda frame, fn: [fn(frame[index]["x"]) for index in range(4)],
    "column": lambda frame, fn: list(map(fn, frame.column("x"))),
    "batch": lambda frame, fn: [fn(value) for batch in frame.batch(2) for value in batch["x"]],
    "combine": lambda frame, fn: [fn(value) for group in frame.combine(2, 2)[0]["x"] for value in group],
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("source", SOURCES)
def test_in_place_writes_change_neither_the_source_nor_other_rows(source, caller):
    def get_maxima(wrap, unwrap):
        array, maxima = np.ones((2, 4), np.float32), []
        frame = SOURCES[source](wrap(array))
        CALLERS[caller](frame, lambda value: maxima.append(double_in_place(unwrap(value))))
        return array.max(), maxima

    actual = {name: get_maxima(*functions) for name, functions in CONTAINERS.items()}
    assert actual == dict.fromkeys(CONTAINERS, (1, [2] * 4))


def test_in_place_writes_in_a_process_change_no_other_row():
    def double_boxes(target):
        target["boxes"] *= 2
        return target["boxes"].max()

    frame = DataFrame({"x": [{"boxes": np.ones(4)}] * 20}).map(double_boxes, "x").options(processes=1)
    assert frame.column("x") == [2] * 20


@pytest.mark.parametrize("batch_size", [None, 2, 64])
@pytest.mark.parametrize(
    "values",
    [np.ones((64, 4, 4, 3), np.uint8), np.ones((64, 4, 4, 3)), np.ones((64, 5)), [np.ones(3)] * 64],
    ids=["images", "float64 images", "vectors", "ragged storage"],
)
def test_in_place_functions_change_no_other_column(values, batch_size):
    frame = DataFrame({"x": values})
    frame = frame.batch(batch_size) if batch_size else frame
    frame = frame.map(lambda x: torch.as_tensor(x).add_(1), "x", into="first")
    frame = frame.map(lambda x: torch.as_tensor(x).add_(10), "x", into="second")
    frame = frame.map(lambda x: (x, x), "x", into=["left", "right"]).map(double_in_place, "left")
    for row in frame:
        assert [torch.as_tensor(value).max() for value in row.values()] == [1, 2, 11, 2, 1]
    assert np.max(values) == 1


def test_in_place_functions_change_no_other_group_column_or_retained_tensor():
    constant = torch.ones(3)
    frame = DataFrame({"x": np.ones((8, 3))}).combine(2, 2).copy_to_gpu("cpu")
    frame = frame.map(lambda groups: groups[0].add_(1), "x", into="first")
    frame = frame.map(lambda _: constant, "x", into="constant").map(double_in_place, "constant", into="doubled")
    for batch in frame:
        assert (batch["x"][0].max(), batch["first"].max(), batch["doubled"]) == (1, 2, 2)
        batch["constant"].zero_()
    assert constant.tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_batched", [False, True])
def test_columns_of_one_row_share_no_memory(is_batched):
    frame = DataFrame({"x": np.ones((4, 3), np.int64), "length": [3] * 4})
    frame = frame.batch(2) if is_batched else frame
    frame = frame.pad("x", 3, into="padded").map(lambda x: (x, x), "x", into=["left", "right"])
    row = (frame.truncate("x", "length", into="truncated") if is_batched else frame)[0]
    del row["length"]
    assert [double_in_place(value) for value in row.values()] == [2] * len(row)


def test_a_ragged_batch_copies_the_tensors_that_a_function_returned():
    constant = torch.ones(3)
    frame = DataFrame({"x": range(4)}).map_batches(lambda batch: [constant] * len(batch["x"]), "x", into="y", size=2)
    assert list(map(double_in_place, frame.batch(4, ragged="y")[0]["y"])) == [2] * 4


def test_error_in_an_in_place_batched_function_names_the_failing_row():
    def invert_offset(values):
        values -= 3
        return [1 / int(value) for value in values]

    with pytest.raises(RowError, match="row 3: ZeroDivisionError"):
        DataFrame({"x": range(8)}).map(invert_offset, "x", batched=True).options(workers=0).column("x")


def test_a_rendered_image_or_batch_with_one_consumer_is_not_copied(monkeypatch):
    copied_values = []
    monkeypatch.setattr(isolation, "_copy_values", lambda values: copied_values.append(values) or values)
    frame = DataFrame({"image": np.ones((4, 8, 8, 3), np.uint8)}).resize("image", 4)
    assert len(list(frame)) + len(list(frame.batch(2).copy_to_gpu("cpu"))) == 6
    assert frame.map(double_in_place, "image").column("image") == [2] * 4
    assert frame.batch(2).map(double_in_place, "image").column("image") == [2] * 2
    assert {value for values in copied_values for value in values} == {2}  # Only the results.


def test_resources_and_read_only_memory_maps_are_passed_by_reference(tmp_path):
    np.save(tmp_path / "volume.npy", np.zeros((3, 3)))
    shared_values = [threading.Lock(), object(), torch.nn.ReLU(), np.load(tmp_path / "volume.npy", "r")]
    cyclic_value = {"shared": shared_values}
    cyclic_value["self"] = cyclic_value
    actual = DataFrame({"x": [cyclic_value]})[0]["x"]
    assert actual["self"] is actual is not cyclic_value
    assert list(map(id, actual["shared"])) == list(map(id, shared_values))
