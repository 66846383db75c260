"""`options(processes=)`: values, errors, and what the workers see of the main process."""

import importlib
import io
import logging
import os
import sys
import tarfile
import threading
import traceback
from dataclasses import dataclass, replace
from pickle import PicklingError

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame, RowError, to_source
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints
from feedframe.ops import InputError
from tests.support.cuda_simulation import parametrize_gpu, use_as_gpu
from tests.support.frame_fixtures import add_noise_column, build_detection_frame, build_range_frame, read_epoch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="worker processes are tested on Linux")

PROCESS_COUNT = 2
PIXELS = np.random.default_rng(0).integers(0, 256, (22, 80, 96, 3), np.uint8)


def with_processes(frame):
    return frame.options(processes=PROCESS_COUNT)


def assert_values_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_values_equal(list(actual.values()), list(expected.values()))
        assert_values_equal(*(list(getattr(row, "source_transforms", {}).items()) for row in (actual, expected)))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_values_equal(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=expected.numel() > 1)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def augment(frame):
    return frame.shuffle().random_resized_crop("image", 64).random_flip("image")


def add_brightness(frame):
    def compute_brightness(batch):
        return batch["image"].mean((1, 2, 3)).tolist()

    return frame.map_batches(compute_brightness, "image", into="brightness", size=1, dtype="float32")


IMAGE_PIPELINES = {
    "rows": augment,
    "rows of different sizes": lambda frame: frame.map(lambda image, row: image[: 50 + row], "image", "row"),
    "batches": lambda frame: augment(frame).normalize("image", mean=0.5, std=0.25).batch(4),
    "bfloat16": lambda frame: augment(frame).batch(8, "NHWC", dtype="bfloat16", last="wrap"),
    "ragged": lambda frame: frame.batch(5, ragged=["image", "row"], dtype="float32"),
    "combine": lambda frame: augment(frame).combine(4, 2),
    "map after batch": lambda frame: frame.batch(4).map(lambda images: images.permute(0, 2, 3, 1), "image"),
    "mixup": lambda frame: augment(frame).mixup("image").batch(4),
    "reduce": lambda frame: frame.select("row").shuffle().reduce(sum, 3),
    "copy": lambda frame: augment(frame).batch(4).copy_to_gpu("cpu", columns="image"),
    "map_batches": lambda frame: add_brightness(augment(frame)),
    "batch after map_batches": lambda frame: add_brightness(augment(frame.map(np.flipud, "image"))).batch(
        4, dtype="float32"
    ),
    "concat after map_batches": lambda frame: add_brightness(frame).concat(
        add_brightness(DataFrame({"image": PIXELS[:3], "row": range(3), "name": list("xyz")}))
    ),
    "cache after map_batches": lambda frame: add_brightness(frame.resize("image", 32).map(np.fliplr, "image")).cache(
        "image"
    ),
}


@pytest.mark.parametrize("name", IMAGE_PIPELINES)
def test_processes_yield_the_values_of_threads(name):
    frame = IMAGE_PIPELINES[name](DataFrame({"image": PIXELS, "row": range(22), "name": list("ab" * 11)}))
    assert f"processes={PROCESS_COUNT}" in with_processes(frame).explain()
    for epoch in 0, 1:
        assert_values_equal(list(with_processes(frame)), list(frame.epoch(epoch)))


def test_annotations_and_source_transforms_match_threads(tmp_path):
    images = build_detection_frame(tmp_path, 12).shuffle().read_image("path")
    for frame in images.mosaic("image", 64).batch(4), images.letterbox("image", 64).batch(4):
        batches = list(with_processes(frame.epoch(0)))
        assert_values_equal(batches, list(frame.epoch(0)))
    np.testing.assert_allclose(to_source(batches[0]["boxes"], batches[0])[0], [[4, 2, 12, 10], [20, 0, 40, 20]], 1e-6)


def test_long_epochs_of_files_match_threads_and_skip_the_same_rows(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(10)]
    for path, pixels in zip(paths[1:], PIXELS, strict=False):
        Image.fromarray(pixels[:12, :12]).save(path)
    source = DataFrame({"path": paths[:1] + paths[1:] * 60}).shuffle().read_image("path")
    frame = source.random_crop("image", 8).batch(48).options(on_error="skip")
    expected, expected_skips = list(frame), frame.skipped
    frame.set_epoch(0)
    assert_values_equal(list(with_processes(frame)), expected)
    assert frame.skipped == expected_skips and len(expected_skips) == 1


def test_exif_option_and_pillow_limit_reach_the_workers(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.png", exif=exif)
    monkeypatch.chdir(tmp_path)
    frame = with_processes(DataFrame({"path": ["a.png"] * 2}).read_image("path", exif="ignore"))
    assert [row["image"].shape for row in frame] == [(20, 40, 3)] * 2
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match=r"a\.png"):
        list(frame)


def test_state_dict_counts_received_batches_and_resumes_on_threads():
    frame = add_noise_column(build_range_frame(50).shuffle()).batch(4)
    expected = list(frame.epoch(0))
    for received_count in 1, 7:
        frame.set_epoch(0)
        batches = iter(with_processes(frame))
        received = [next(batches) for _ in range(received_count)]
        state = frame.state_dict()
        assert (state["epoch"], state["position"]) == (0, 4 * received_count)
        frame.load_state_dict(state)
        assert_values_equal(received + list(frame), expected)


def test_resuming_on_another_number_of_ranks_matches_threads():
    source = add_noise_column(build_range_frame(61).shuffle())
    saved, resumed = source.shard(0, 2).batch(6), source.shard(1, 3).batch(4)
    next(batches := iter(saved))
    state, results = saved.state_dict(), []
    batches.close()
    for frame in resumed, with_processes(resumed):
        frame.load_state_dict(state)
        results.append(list(frame))
    assert_values_equal(*results)
    assert len(results[0]) < len(resumed)


@parametrize_gpu
def test_gpu_rendering_stays_in_the_main_process(device):
    source = DataFrame({"image": PIXELS[:3, :8, :8]}).map(
        lambda image: (image[::-1], os.getpid()), "image", into=["image", "pid"]
    )
    with use_as_gpu(device):
        frame = source.random_flip("image").batch(2, device=device).epoch(0)
        actual, expected = list(with_processes(frame)), list(frame)
    assert "In the main process: random_flip, batch" in with_processes(frame).explain()
    assert os.getpid() not in actual[0]["pid"].tolist()
    assert_values_equal(*([batch["image"] for batch in batches] for batches in (actual, expected)))


def test_two_loops_share_the_workers():
    first, second = (with_processes(build_range_frame(300).map(fn, "x").batch(7)) for fn in (np.negative, np.square))
    pairs = [(left["x"], right["x"]) for left, right in zip(first, second, strict=True)]
    assert [torch.cat(values).tolist() for values in zip(*pairs, strict=True)] == [
        [-x for x in range(300)],
        [x * x for x in range(300)],
    ]


def test_models_and_their_consumers_run_in_the_main_process():
    lock = threading.Lock()  # It cannot be pickled.

    def run_model(batch):
        with lock:
            return [os.getpid()] * len(batch["x"])

    frame = with_processes(build_range_frame(20).map(lambda _: os.getpid(), "x"))
    frame = frame.map_batches(run_model, "x", into="model", size=4).map(lambda _: os.getpid(), "model", into="after")
    assert "In the main process: map_batches, map\n" in frame.explain() + "\n"
    for variant in frame, frame.batch(8):
        assert os.getpid() not in read_epoch(variant)
        assert set(read_epoch(variant, "model")) == set(read_epoch(variant, "after")) == {os.getpid()}
    assert os.getpid() not in read_epoch(frame.select("x").batch(8))


def test_block_sources_are_read_once_and_in_the_main_process():
    read_rows = []

    def read_blocks(chunk):
        if 99 in chunk.rows:
            raise InputError("block 9 is corrupt")
        read_rows.extend(chunk.rows.tolist())
        return chunk.rows * 2

    source = build_range_frame(100)
    node = Node(NodeKind.SOURCE, "source", read_blocks, hints=SchedulingHints(buffers_blocks=True))
    frame = source.with_plan(replace(source.plan, columns={"x": Column(node)})).map(np.negative, "x")
    assert read_epoch(with_processes(frame.take(90).batch(8))) == [-2 * row for row in range(90)]
    assert sorted(read_rows) == list(range(90))
    with pytest.raises(InputError, match="block 9 is corrupt"):
        list(with_processes(frame))


def test_parquet_and_tar_sources_match_threads(tmp_path):
    files = [io.BytesIO() for _ in PIXELS]
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        for index, file in enumerate(files):
            Image.fromarray(PIXELS[index]).save(file, "JPEG")
            member = tarfile.TarInfo(f"{index}.jpg")
            member.size = file.tell()
            archive.addfile(member, io.BytesIO(file.getvalue()))
    table = pa.table({"jpg": [file.getvalue() for file in files]})
    pq.write_table(table, tmp_path / "images.parquet", row_group_size=5)
    for source in DataFrame.from_parquet(tmp_path / "images.parquet"), DataFrame.from_webdataset(tmp_path / "*.tar"):
        images = source.read_image("jpg").select("image")
        for variant in images, images.cache("image"):
            frame = augment(variant).batch(4).epoch(0)
            assert_values_equal(list(with_processes(frame)), list(frame))


class ProcessIdDataset:
    def __init__(self, handle):
        self.handle = handle

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"x": os.getpid()}


def test_only_an_unpicklable_dataset_is_read_in_the_main_process(caplog):
    assert os.getpid() not in read_epoch(with_processes(DataFrame.from_dataset(ProcessIdDataset(None))))
    frame = DataFrame.from_dataset(ProcessIdDataset(threading.Lock())).map(lambda _: os.getpid(), "x", into="map")
    rows = list(with_processes(frame))
    assert {(row["x"], row["map"] == os.getpid()) for row in rows} == {(os.getpid(), False)}
    assert "from_dataset reads its items in the main process: cannot pickle" in caplog.text


def test_unpicklable_functions_and_results_are_errors():
    lock = threading.Lock()
    frame = with_processes(build_range_frame(20).map(lambda _: lock.locked(), "x", into="y"))
    with pytest.raises(InputError, match=r"can be pickled: cannot pickle '_thread.lock'.*processes=0"):
        list(frame)
    assert read_epoch(frame.map(abs, "x").batch(4).select("x")) == list(range(20))
    objects = DataFrame({"lock": [lock] * 2, "x": [-1, -2]}).map(abs, "x")
    assert list(with_processes(objects)) == [{"lock": lock, "x": 1}, {"lock": lock, "x": 2}]
    with pytest.raises(PicklingError, match="requires values that can be pickled"):
        list(with_processes(build_range_frame(20).map(lambda _: threading.Lock(), "x")))


def test_error_keeps_its_type_cause_and_traceback_and_follows_earlier_batches():
    class RecordError(Exception):
        def __init__(self, index, reason):
            super().__init__(f"record {index} is {reason}")
            self.index = index

    def load_record(index):
        if index in (151, 190):
            raise RecordError(index, "missing")
        return index

    received = []
    with pytest.raises(RowError, match="row 151: RecordError: record 151 is missing") as error_info:
        received.extend(with_processes(build_range_frame(200).map(load_record, "x").batch(2)))
    assert len(received) == 75
    cause = error_info.value.__cause__
    assert (type(cause), cause.index) == (RecordError, 151)
    assert "in load_record" in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize("is_batched", [False, True])
def test_skipped_rows_match_threads(is_batched):
    frame = build_range_frame(60).shuffle().map(lambda x: 1 / int(x % 25), "x").options(on_error="skip")
    frame = frame.batch(8) if is_batched else frame
    expected, expected_skips = read_epoch(frame), frame.skipped
    frame.set_epoch(0)
    assert read_epoch(with_processes(frame)) == expected
    assert sorted(frame.skipped) == sorted(expected_skips) and len(expected_skips) == 3


def test_profile_includes_the_stages_of_the_workers(tmp_path):
    frame = with_processes(build_detection_frame(tmp_path).read_image("path").letterbox("image", 8).batch(2))
    profile = frame.profile()
    assert profile.steps == 2 and min(profile.stages[name] for name in ("read_image", "decode", "render")) > 0


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_workers_fill_one_cache(tmp_path, is_on_disk):
    images = build_detection_frame(tmp_path, 40).read_image("path")
    frame = images.cache("image", tmp_path / "cache" if is_on_disk else None).letterbox("image", 8).batch(4)
    assert "decode" in with_processes(frame).profile().stages
    for variant in frame, with_processes(frame):
        assert "decode" not in variant.profile().stages


def test_worker_warnings_are_logged_once(tmp_path, caplog):
    frame = build_detection_frame(tmp_path, 40).read_image("path").cache("image", max_bytes=1).batch(4)
    with caplog.at_level(logging.WARNING, "feedframe"):
        list(with_processes(frame))
    assert caplog.text.count("The image cache is now read-only") == 1


def test_each_loop_sees_the_current_closures_arrays_and_environment(monkeypatch):
    values, settings = np.zeros(5000), {"offset": 0}
    frame = DataFrame({"x": values}).map(lambda x: x + settings["offset"] + int(os.environ["OFFSET"]), "x")
    frame = with_processes(frame.batch(1000))
    monkeypatch.setenv("OFFSET", "0")
    assert set(read_epoch(frame)) == {0}
    values[-1] = 1
    assert read_epoch(frame)[-2:] == [0, 1]
    settings["offset"] = 10
    assert read_epoch(frame)[-2:] == [10, 11]
    monkeypatch.setenv("OFFSET", "100")
    assert read_epoch(frame)[-2:] == [110, 111]


def test_a_local_class_keeps_its_identity_and_its_current_attributes():
    @dataclass
    class Record:
        scale = 1
        value: int

    first, second = (with_processes(build_range_frame(40).map(lambda x: Record(Record.scale), "x")) for _ in range(2))
    for frame, scale in (first, 1), (second, 2), (first, 1):
        Record.scale = scale
        assert read_epoch(frame) == [Record(scale)] * 40


def test_a_function_keeps_its_state_while_it_is_unchanged():
    calls = []
    frame = with_processes(build_range_frame(4).map(lambda x: calls.append(x) or len(calls), "x").batch(4))
    assert [read_epoch(frame) for _ in range(2)] == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert not calls


def test_workers_use_one_thread_and_start_no_processes():
    inner = build_range_frame(4).map(lambda _: os.getpid(), "x").options(processes=1)
    frame = build_range_frame(2).map(lambda _: (torch.get_num_threads(), read_epoch(inner) == [os.getpid()] * 4), "x")
    assert read_epoch(with_processes(frame)) == [(1, True)] * 2


def test_workers_see_assigned_module_settings_but_initialize_their_own_state(tmp_path, monkeypatch):
    source = """
SCALE, OPTIONS, is_loaded, table = 1, {"offset": 0}, False, None

def convert(x):
    global is_loaded, table
    if not is_loaded:
        is_loaded, table = True, range(100)
    return table[x] * SCALE + OPTIONS["offset"]
"""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "settings_module.py").write_text(source)
    module = importlib.import_module("settings_module")
    frame = build_range_frame(3).map(module.convert, "x")
    for module.SCALE, module.OPTIONS["offset"] in (2, 0), (2, 5), (1, 0):
        expected = [x * module.SCALE + module.OPTIONS["offset"] for x in range(3)]
        assert read_epoch(frame) == read_epoch(with_processes(frame)) == expected
    del sys.modules["settings_module"]


def test_a_reloaded_module_replaces_the_workers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_module.py").write_text("def convert(x): return 1")
    module = importlib.import_module("edited_module")
    assert read_epoch(build_range_frame(2).map(module.convert, "x").options(processes=1)) == [1, 1]
    (tmp_path / "edited_module.py").write_text("def convert(x): return 200")
    importlib.reload(module)
    assert read_epoch(build_range_frame(2).map(module.convert, "x").options(processes=1)) == [200, 200]
    del sys.modules["edited_module"]


def test_function_before_a_fetch_is_called_once_and_in_a_worker(tmp_path):
    def write_image(row):
        path = tmp_path / f"{row}-{os.getpid()}.png"
        Image.fromarray(PIXELS[row]).save(path)
        return str(path)

    # `allow_urls` adds the fetch step, which runs in the main process and passes local paths through.
    frame = (
        DataFrame({"path": np.arange(4)}).map(write_image, "path").read_image("path", allow_urls="http://127.0.0.1/")
    )
    rows = list(with_processes(frame))
    np.testing.assert_array_equal([row["image"] for row in rows], PIXELS[:4])
    assert sorted(map(str, tmp_path.iterdir())) == [row["path"] for row in rows]
