import io
import itertools
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame, RowError
from feedframe.dataframe.state import profiler
from feedframe.ops import InputError
from feedframe.ops.runtime.thread_pool import get_default_thread_count
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch
from tests.support.resume_assertions import assert_resumes_from_every_step, assert_rows_equal

ERROR_BY_ROW = {3: "cut short", 4: "empty", 11: "not an image"}


def build_image_frame():
    """Return 20 images whose gray level is 10 times their row index. Row 3 has a valid header but corrupt pixels."""
    files = []
    for row in range(20):
        Image.new("RGB", (16, 16), (10 * row,) * 3).save(file := io.BytesIO(), "PNG", compress_level=0)
        files.append(file.getvalue())
    files[3], files[4], files[11] = files[3][:-200], b"", b"junk"
    return DataFrame({"file": files, "x": range(20)}).read_image("file").drop("file")


def test_skip_replacements_are_independent_of_workers_and_batch_size(caplog):
    frame = build_image_frame().shuffle().options(on_error="skip").epoch(1)
    rows = list(frame)
    expected = [row["x"] for row in rows]
    assert [row["image"][0, 0, 0] for row in rows] == [10 * x for x in expected]
    assert len(caplog.records) == 3
    assert all(ERROR_BY_ROW[skip.row] in skip.error for skip in frame.skipped)
    replacements = {skip.row: skip.replacement for skip in frame.skipped}
    assert expected == [replacements.get(x, x) for x in read_epoch(frame.select("x"))]
    for size, workers in (1, 0), (7, 3), (20, 1):
        batches = frame.options(workers=workers).batch(size)
        assert [x for batch in batches for x in (batch["image"][:, 0, 0, 0] // 10).tolist()] == expected
        assert read_epoch(batches) == expected
        assert sorted(skip.row for skip in batches.skipped) == sorted(ERROR_BY_ROW)


def test_skip_replacement_stays_in_its_shard_and_resumes_exactly():
    assert all(x % 2 for x in read_epoch(build_image_frame().shard(1, 2).options(on_error="skip")))
    assert_resumes_from_every_step(lambda: build_image_frame().shuffle().batch(8).options(on_error="skip"))


def test_skips_are_limited_by_max_skips_and_attempt_count():
    frame = build_image_frame().batch(4).options(on_error="skip")
    assert len(list(frame.options(max_skips=3))) == 5
    received = []
    with pytest.raises(InputError, match=r"more than 2 rows failed.*row 11"):
        received.extend(frame.options(max_skips=2))
    assert len(received) == 2
    with pytest.raises(InputError, match=r"ZeroDivisionError.*all of them failed"):
        list(build_range_frame(5).map(lambda x: 1 / 0, "x").options(on_error="skip"))


def test_skip_raises_errors_that_are_not_caused_by_one_row():
    with pytest.raises(InputError, match="cannot batch"):
        list(DataFrame({"tokens": [[1], [1, 2]]}).batch(2).options(on_error="skip"))
    with pytest.raises(RowError):
        list(build_range_frame(4).batch(2).map(lambda x: 1 / int(x[0]), "x").options(on_error="skip"))
    with pytest.raises(InputError, match="row 3"):
        build_image_frame().take(4).options(on_error="skip").filter(np.any, "image")


def test_pickle_preserves_the_epoch_position():
    frame = add_noise_column(build_image_frame().take(3).repeat(3).shuffle()).letterbox("image", 8).batch(2)
    list(frame)
    restored = pickle.loads(pickle.dumps(frame))
    assert_rows_equal(list(restored), list(frame))
    assert restored.letterbox("image", 4)[0]["image"].shape == (2, 3, 4, 4)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(
    ("workers", "start_method", "is_persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (1, "spawn", True), (2, "forkserver", False)],
)
def test_data_loader_yields_the_frame_batches_in_each_epoch(workers, start_method, is_persistent):
    frame = add_noise_column(build_range_frame(50).shuffle()).batch(4)
    with_thread_count = frame.map(
        lambda x: sum("feedframe" in thread.name for thread in threading.enumerate()), "x", into="threads"
    )
    open_iterator = iter(frame.epoch(9))
    next(open_iterator)  # The parent has running threads when it forks.
    loader = DataLoader(
        with_thread_count.to_dataset(),
        batch_size=None,
        num_workers=workers,
        multiprocessing_context=start_method,
        persistent_workers=is_persistent,
        timeout=120 if workers else 0,
    )
    for epoch in 0, 1, 5:
        if epoch == 5:
            frame.set_epoch(5)
        batches = list(loader)
        thread_counts = [batch.pop("threads") for batch in batches]
        assert not workers or not any(thread_counts)
        assert_rows_equal(batches, list(frame.epoch(epoch)))


def test_frame_is_iterable_after_a_failure_and_preserves_torch_thread_count():
    initial_thread_count, failures = torch.get_num_threads(), [ValueError()]

    def fail_once(x):
        if x == 30 and failures:
            raise failures.pop()
        return x

    frame = build_range_frame(100).map(fail_once, "x").batch(4)
    with pytest.raises(RowError):
        list(frame)
    assert read_epoch(frame) == list(range(100))
    assert torch.get_num_threads() == initial_thread_count


def test_default_thread_count_is_divided_among_local_ranks(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    single_rank_count = get_default_thread_count()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert get_default_thread_count() == max(1, single_rank_count // 2)


INTERRUPTED_PROGRAM = """
import signal, time
from feedframe.dataframe import DataFrame
signal.signal(signal.SIGINT, signal.default_int_handler)
frame = DataFrame({"x": range(10**6)}).map(lambda x: time.sleep(0.01) or x, "x").batch(2)
try:
    for batch in frame:
        print("running", flush=True)
except KeyboardInterrupt:
    abandoned = iter(frame), iter(frame.options(processes=1))
    print("again", [next(rows)["x"].tolist() for rows in abandoned])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_sigint_stops_the_loop_and_process_exits_with_open_iterators():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED_PROGRAM], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")
    assert output.endswith("again [[0, 1], [0, 1]]\n")


def test_explain_reports_pruned_and_fused_steps():
    frame = build_image_frame().random_crop("image", 8).random_flip("image").map(abs, "x", into="unused")
    text = frame.map(np.copy, "image").letterbox("image", 4).drop("unused").batch(2).explain()
    assert "map(abs, 'x', into='unused')  [pruned" in text
    assert text.count("pruned") == 1
    assert "random_flip('image')  [random]" in text
    assert text.endswith("pixels: read_image + random_crop + random_flip")


def test_profile_records_stage_time_and_consumer_wait_time(monkeypatch):
    clock = [0]
    monkeypatch.setattr(profiler, "perf_counter", lambda: clock[0])

    def advance_clock(x):
        clock[0] += 1
        return x

    frame = build_range_frame(8).map(advance_clock, "x").options(workers=0)
    with frame.profiling() as profile:
        for _ in frame.batch(2):
            clock[0] += 6
    list(frame.batch(2))
    assert (profile.steps, profile.waited, profile.first_wait, profile.waiting_share) == (4, 8, 2, 0.25)
    assert {stage: seconds for stage, seconds in profile.stages.items() if seconds} == {"map(advance_clock)": 8}
    assert "25% of the time" in str(profile)


def test_profile_separates_decoding_from_rendering(monkeypatch):
    monkeypatch.setattr(profiler, "perf_counter", itertools.count().__next__)
    frame = build_image_frame().take(3).letterbox("image", 8)
    for variant in frame, frame.batch(2):
        assert {"read_image", "decode", "render"} <= variant.profile().stages.keys()


def test_previews_escape_values_and_display_errors():
    frame = DataFrame({"<b>": ["<script>x</script>"], "image": np.zeros((1, 4, 5, 3), np.uint8)})
    html = frame._repr_html_()
    assert "<script>" not in html and "<b>" not in html
    assert "&lt;script&gt;" in html and "<img" in html
    assert repr(frame) == "DataFrame(1 rows: <b>, image)"
    assert repr(frame.head()).splitlines()[-1] == "<script>x</script>  uint8 (4, 5, 3)"
    assert "the file is" in build_image_frame()._repr_html_()


def test_every_batch_before_a_failure_is_delivered():
    rows = [[1, 2]] * 200
    rows[151] = [1]
    received = []
    with pytest.raises(InputError, match="cannot batch"):
        received.extend(DataFrame({"tokens": rows}).batch(2))
    assert len(received) == 75
