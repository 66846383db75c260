"""Chunk sizes adapt to the cost of rows, and never affect the results."""

import itertools

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.dataframe.execution import executor
from feedframe.dataframe.plan import chunk_sizing


@pytest.mark.parametrize("prefetch", [None, 1])
def test_concatenated_frames_preserve_their_dtypes(prefetch):
    ids = 2**60 + np.arange(64)
    frame = DataFrame({"x": ids}).concat(DataFrame({"x": np.full(64, 0.5, np.float32)}))
    frame = frame.options(prefetch=prefetch)
    batches = [batch["x"] for batch in frame.batch(8)]
    assert [batch.dtype for batch in batches] == [torch.int64] * 8 + [torch.float32] * 8
    assert torch.cat(batches[:8]).tolist() == ids.tolist()
    assert [row["x"].item() for row in frame] == ids.tolist() + [0.5] * 64


def test_slow_function_receives_one_batch_per_call(monkeypatch):
    monkeypatch.setattr(executor, "perf_counter", itertools.count().__next__)
    sizes = set()

    def record_size(values):
        sizes.add(len(values))
        return values

    frame = DataFrame({"x": np.arange(400)}).map(record_size, "x", batched=True).batch(4)
    assert len(list(frame)) == 100
    assert sizes == {4}


def test_read_ahead_of_fast_function_is_bounded(monkeypatch):
    monkeypatch.setattr(chunk_sizing, "_CHUNK_SECONDS", 1e9)
    calls = []
    frame = DataFrame({"x": np.arange(40_000)}).map(calls.append, "x").batch(16).options(workers=0)
    assert max(len(calls) - 16 * batch_index for batch_index, _ in enumerate(frame)) <= 2048


def test_stored_array_preserves_mask_and_exact_bytes():
    values = np.array([np.nan, -0.0, np.inf, -300.5], np.float32).repeat(6).reshape(2, 2, 2, 3)
    (batch,) = DataFrame({"x": values}).batch(2, images=[])
    assert batch["x"].numpy().tobytes() == values.tobytes()
    assert DataFrame({"x": np.ma.masked_invalid(values)})[0]["x"].count() == 6


def test_modifying_a_batch_affects_neither_other_batches_nor_source():
    values = np.arange(100)
    frame = DataFrame({"x": values}).map(lambda x: x, "x", into="y", batched=True).batch(8)
    batches = list(frame)
    for batch in batches[::2]:
        batch["x"].zero_()
    assert values.tolist() == torch.cat([batch["y"] for batch in batches]).tolist() == list(range(100))
    assert [batch["x"][0] for batch in batches[1::2]] == list(range(8, 100, 16))
    frame = DataFrame({"x": values})
    frame.column("x")[:] = 0
    assert frame[5]["x"] == 5


def test_partial_batch_can_be_shuffled_to_any_position():
    batches = [batch["x"].tolist() for batch in DataFrame({"x": range(50)}).batch(8).shuffle().repeat(4)]
    assert sorted(batches) == sorted([list(range(50))[start : start + 8] for start in range(0, 50, 8)] * 4)


def test_chunk_sizes_do_not_depend_on_earlier_loops():
    sizes = []
    frame = DataFrame({"x": np.arange(1000)}).map(lambda x: sizes.append(len(x)) or x, "x", batched=True)
    frame = frame.options(workers=0)
    list(frame)
    first_sizes, sizes[:] = sizes.copy(), []
    list(frame)
    assert sizes == first_sizes
    assert sizes[0] < sizes[1]


def test_explain_prints_the_execution_plan():
    batches = DataFrame({"x": np.arange(100)}).batch(4)
    assert "on the calling thread" in batches.explain()
    assert "small batches coalesced" in batches.explain()
    assert batches.options(workers=3, prefetch=5).explain().endswith("workers=3, prefetch=5, initial chunk size 1")
