"""Tar shards and Parquet files in a bucket: fetch counts, read-ahead, memory, faults and caching."""

import io
import multiprocessing
import os
import pickle
import threading
import weakref
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import range_reader, tar_index
from feedframe.dataframe.formats.shard_metadata import ShardMetadata
from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.sources import block_reader
from feedframe.dataframe.sources.block_buffer import BlockBuffer
from feedframe.dataframe.sources.block_reader import BlockReader
from feedframe.dataframe.sources.sharded import build_sharded_plan, create_reader_node
from feedframe.ops.errors import InputError
from feedframe.ops.io.storage import Storage
from tests.support.shard_files import (
    create_payload,
    encode_noise,
    encode_tar,
    index_directory,  # noqa: F401
)

ROW_BYTES = 10_000
ROWS_PER_BLOCK = 10


class SimulatedSource:
    """Blocks of 1 MiB whose rows are their own indices. It records the fetches and the blocks in memory."""

    def __init__(self, block_count):
        self.fetch_counts, self.max_live_count, self._live_blocks = Counter(), 0, weakref.WeakValueDictionary()
        self.fetch_events = [threading.Event() for _ in range(block_count)]
        blocks = np.arange(block_count)
        layout = BlockLayout(np.arange(block_count + 1) * ROWS_PER_BLOCK, np.full(block_count, 1 << 20), blocks // 8)
        reader = block_reader.BlockReader(layout, Storage(), self._load_block, {"x": 1})

        def read(chunk):
            return reader.read_rows(chunk, "x", lambda _, values, rows: values[rows])

        node = create_reader_node("simulated", read, 1 << 20, buffers_blocks=True, reads_encoded_files=False)
        self.frame = DataFrame.from_plan(build_sharded_plan({"x": node}, layout, ShardMetadata(), 0, "simulated()"))

    def _load_block(self, _column, block):
        self.fetch_counts[block] += 1
        values = self._live_blocks[object()] = np.arange(ROWS_PER_BLOCK) + block * ROWS_PER_BLOCK
        self.max_live_count = max(self.max_live_count, len(self._live_blocks))
        self.fetch_events[block].set()
        return values


@pytest.mark.parametrize(
    "add_steps",
    [
        lambda frame: frame,
        lambda frame: frame.shuffle(window_bytes=32 << 20),
        lambda frame: frame.shuffle(window_bytes=32 << 20).shard(1, 3),
        lambda frame: frame.split([0.8, 0.2])[0].shuffle(window_bytes=32 << 20),
    ],
)
def test_each_block_is_fetched_once_in_bounded_memory(monkeypatch, add_steps):
    monkeypatch.setattr(block_reader, "get_read_ahead_bytes", lambda: 16 << 20)
    source = SimulatedSource(500)
    frame = add_steps(source.frame)
    expected = add_steps(source.frame).plan.order.compute_source_rows(0).tolist()
    assert [value for batch in frame.batch(16) for value in batch["x"].tolist()] == expected
    assert set(source.fetch_counts) == {row // ROWS_PER_BLOCK for row in expected}
    # After `split`, no block is read completely, so a few may be evicted just before their last row.
    assert source.fetch_counts.total() <= len(source.fetch_counts) * (1.03 if len(expected) == 4000 else 1)
    assert source.max_live_count <= 100


def test_blocks_are_fetched_ahead_of_the_loop_but_not_past_its_end(monkeypatch):
    monkeypatch.setattr(block_reader, "get_read_ahead_bytes", lambda: 128 << 20)
    source = SimulatedSource(1000)
    batches = iter(source.frame.options(workers=0).batch(4))
    next(batches)
    assert source.fetch_events[100].wait(10) and not source.fetch_events[200].is_set()
    source = SimulatedSource(1000)
    assert len(list(source.frame.take(25))) == 25 and sorted(source.fetch_counts) == [0, 1, 2]


def encode_parquet(rows, payloads):
    pq.write_table(pa.table({"bin": payloads, "cls": rows}), buffer := io.BytesIO(), row_group_size=ROWS_PER_BLOCK)
    return buffer.getvalue()


def encode_shard(rows, payloads):
    pairs = ({f"{row}.bin": payload, f"{row}.cls": b"%d" % row} for row, payload in zip(rows, payloads, strict=True))
    return encode_tar({name: content for pair in pairs for name, content in pair.items()})


class RemoteDataset:
    def __init__(self, server, bucket, suffix):
        self.server, self.directory, self.suffix, self.size = server, f"{bucket}/data", suffix, 0

    def upload(self, index, rows, create_content=lambda row: create_payload(row, ROW_BYTES)):
        encode = encode_shard if self.suffix == "tar" else encode_parquet
        content = encode(list(rows), list(map(create_content, rows)))
        self.server.put_object(f"{self.directory}/{index}.{self.suffix}", content)
        self.size += len(content)

    def open(self, location=None, **options):
        constructor = DataFrame.from_webdataset if self.suffix == "tar" else DataFrame.from_parquet
        return constructor(location or self.directory, storage_options=self.server.storage_options | options)


@pytest.fixture(params=["tar", "parquet"])
def remote(request, s3_server, bucket, monkeypatch):
    """Two shards of 40 rows, in blocks of about 10 rows."""
    monkeypatch.setattr(tar_index, "_BLOCK_BYTES", ROWS_PER_BLOCK * ROW_BYTES)
    dataset = RemoteDataset(s3_server, bucket, request.param)
    for index in range(2):
        dataset.upload(index, range(40 * index, 40 * index + 40))
    return dataset


def read_labels(frame):
    """Return the labels of an epoch, after checking that each row has its own payload."""
    rows = list(frame)
    assert all(row["bin"] == create_payload(row["cls"], ROW_BYTES) for row in rows)
    return [int(row["cls"]) for row in rows]


def test_epoch_fetches_each_byte_once_with_concurrent_requests(remote, s3_server):
    remote.open()
    s3_server.reset()
    frame = remote.open(f"{remote.directory}/*.{remote.suffix}")
    assert s3_server.downloaded_bytes < 2000  # Only the listing, because the indexes are cached.
    s3_server.latency_seconds = 0.03
    labels = read_labels(frame.shuffle(window_bytes=400_000))
    assert sorted(labels) == list(range(80)) != labels
    assert s3_server.downloaded_bytes < 1.02 * remote.size
    assert len(s3_server.requests) < 20 and s3_server.max_active_request_count > 2


def test_resumed_epoch_fetches_only_the_blocks_of_the_remaining_rows(remote, s3_server):
    first, second, unbroken = (remote.open().shuffle(window_bytes=250_000) for _ in range(3))
    expected = read_labels(unbroken)
    assert [row["cls"] for row in islice(first, 70)] == expected[:70]
    second.load_state_dict(first.state_dict())
    s3_server.reset()
    assert read_labels(second) == expected[70:]
    assert s3_server.downloaded_bytes < remote.size * 0.6


def test_transient_failures_change_no_row(remote, s3_server, monkeypatch):
    monkeypatch.setattr(range_reader, "_MAX_REQUEST_BYTES", 60_000)
    for is_indexed in (False, True):
        for kind in ("unavailable", "drop", "truncate"):
            s3_server.inject_fault(kind, 2, path=f".{remote.suffix}", method="GET")
        frame = remote.open().options(on_error="skip")
        assert not is_indexed or read_labels(frame) == list(range(80))


def test_failed_requests_are_never_skipped_and_the_next_loop_retries(remote, s3_server):
    frame = remote.open(max_retries=0).options(on_error="skip")
    for kind, message in (("unavailable", "failed after 0 retries"), ("deny", "access denied")):
        s3_server.inject_fault(kind, path=f"1.{remote.suffix}")
        with pytest.raises(OSError, match=rf"data/1\.{remote.suffix}: .*{message}"):
            list(frame)
        s3_server.reset()
    assert read_labels(frame) == list(range(80))


def test_request_of_an_earlier_loop_that_fails_later_is_repeated():
    failure, is_requested = Future(), threading.Event()
    layout = BlockLayout(np.array([0, 2]), np.array([100]), np.array([0]))
    reader = BlockReader(layout, Storage(), lambda _column, _block: [5, 6], {"label": 1})
    buffer = reader._buffers[os.getpid()] = BlockBuffer()
    buffer.request(("label", 0), 100, 2, lambda: failure, is_upcoming=True)
    buffer.evict = lambda *_: is_requested.set()

    def read_labels(chunk):
        return reader.read_rows(chunk, "label", lambda _block, labels, rows: [labels[row] for row in rows])

    plan = DataFrame({"id": [0, 1]}).plan.with_columns({"label": Column(Node(NodeKind.SOURCE, "label", read_labels))})
    with ThreadPoolExecutor(1) as executor:
        labels = executor.submit(DataFrame.from_plan(plan).column, "label")
        assert is_requested.wait(30)
        failure.set_exception(OSError("denied"))
        assert list(labels.result(30)) == [5, 6]


def test_replaced_object_is_reported_and_indexed_again(remote):
    frame = remote.open()
    remote.upload(1, range(100, 140))
    with pytest.raises(OSError, match=rf"data/1\.{remote.suffix}: the object was changed"):
        list(frame)
    assert read_labels(remote.open()) == [*range(40), *range(100, 140)]


def test_http_url_with_a_signature_is_read_and_not_shown(remote, s3_server):
    url = s3_server.get_http_url(f"{remote.directory}/{{0,1}}.{remote.suffix}?token=secret")
    frame = remote.open(url)
    assert read_labels(frame) == list(range(80))
    assert "secret" not in f"{frame.explain()} {frame.state_dict()}"


def test_pickled_and_forked_frames_read_their_own_blocks(remote):
    frame = remote.open()
    assert frame[0]["cls"] == 0
    assert len(content := pickle.dumps(frame)) < 5 * ROW_BYTES
    assert read_labels(pickle.loads(content)) == list(range(80))
    process = multiprocessing.get_context("fork").Process(target=read_labels, args=(frame,), daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_cache_serves_every_scale_without_fetching_until_a_shard_changes(remote, s3_server, tmp_path, is_concatenated):
    def read_images(size, is_cached=True):
        frame = remote.open()
        frame = (frame.concat(frame) if is_concatenated else frame).read_image("bin")
        s3_server.reset()
        frame = frame.cache("image", tmp_path / "images") if is_cached else frame
        return frame.resize("image", size).column("image")

    for index in range(2):
        remote.upload(index, range(3 * index, 3 * index + 3), encode_noise)
    read_images(128)
    for size in (128, 32, 16):
        actual = read_images(size)
        assert s3_server.requests == []
        np.testing.assert_equal(actual, read_images(size, is_cached=False))
    remote.upload(1, range(10, 13), encode_noise)
    actual = read_images(128)
    if not is_concatenated:  # There, the miss also starts a read-ahead of the following rows.
        assert {request.path.rpartition("/")[2] for request in s3_server.requests} == {f"1.{remote.suffix}"}
    np.testing.assert_equal(actual, read_images(128, is_cached=False))


def test_blocks_of_a_large_dataset_are_merged(s3_server, bucket, monkeypatch):
    monkeypatch.setattr(tar_index, "_BLOCK_BYTES", ROW_BYTES)
    monkeypatch.setattr("feedframe.dataframe.sources.webdataset._TARGET_BLOCK_COUNT", 2)
    dataset = RemoteDataset(s3_server, bucket, "tar")
    dataset.upload(0, range(10))
    frame = dataset.open()
    s3_server.reset()
    assert read_labels(frame) == list(range(10)) and len(s3_server.requests) == 3


def test_index_beside_a_remote_shard_replaces_the_scan(s3_server, bucket, index_directory):  # noqa: F811
    dataset = RemoteDataset(s3_server, bucket, "tar")
    dataset.upload(0, range(200))
    DataFrame.from_webdataset(dataset.directory, write_index=True, storage_options=s3_server.storage_options)
    for path in index_directory.iterdir():
        path.unlink()
    s3_server.reset()
    assert dataset.open().column("cls").tolist() == list(range(200))
    assert s3_server.downloaded_bytes < 0.1 * dataset.size
    dataset.upload(0, range(1, 201))
    with pytest.raises(InputError, match=r"0\.tar\.ffindex: stale"):
        dataset.open()
