"""Recipes that are computed for several batches at once must give the batches of `prefetch=`, which disables that."""

import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.execution import row_spans
from feedframe.ops import InputError
from feedframe.ops.codecs import jpeg
from feedframe.ops.codecs.image_decoder import ImageFile

ROW_COUNT = 700


@pytest.fixture(autouse=True)
def span_sizes(monkeypatch):
    """Make the spans independent of the machine's speed, and record their sizes."""
    sizes, get_values = {}, row_spans.RowSpans.get_values

    def record_size(spans, context, span):
        sizes[span.positions] = len(span.positions)
        return get_values(spans, context, span)

    for limit in ("_MAX_CPU_SECONDS", "_MAX_ELAPSED_SECONDS", "_MAX_WAIT_FRACTION"):
        monkeypatch.setattr(row_spans, limit, 1e9)
    monkeypatch.setattr(row_spans.RowSpans, "get_values", record_size)
    return sizes


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(10):
        Image.fromarray(rng.integers(0, 256, (20 + index, 24, 3), np.uint8)).save(directory / f"{index}.jpg")
    return [str(directory / f"{index % 10}.jpg") for index in range(ROW_COUNT)]


def read_images(paths):
    boxes = [np.array([[2, 2, 15, 15]] * (row % 3), np.float32).reshape(-1, 4) for row in range(len(paths))]
    frame = DataFrame({"path": paths, "row": np.arange(len(paths)), "boxes": boxes})
    return frame.read_image("path").with_boxes("image", "boxes").drop("path")


def assert_batches_equal(actual, expected):
    torch.testing.assert_close(list(map(dict, actual)), list(map(dict, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("batch_size", [5, 50, 300])
@pytest.mark.parametrize(
    "augment",
    [lambda frame: frame.random_resized_crop("image", 8), lambda frame: frame.cache("image").mosaic("image", 8, p=0.7)],
    ids=["crop", "mosaic"],
)
def test_spans_change_no_value(paths, span_sizes, augment, batch_size, workers):
    frame = augment(read_images(paths).shuffle()).batch(batch_size)
    expected = list(frame.options(workers=0, prefetch=1))
    assert not span_sizes
    frame.set_epoch(0)
    assert_batches_equal(frame.options(workers=workers), expected)
    assert sum(span_sizes.values()) == ROW_COUNT  # No row is computed twice.
    assert workers or max(span_sizes.values()) > 128


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40]], ids=["header", "pixels"])
def test_corrupt_file_affects_only_its_batch(paths, tmp_path, damage):
    corrupt_path = tmp_path / "corrupt.jpg"
    corrupt_path.write_bytes(damage(np.fromfile(paths[0], np.uint8).tobytes()))
    frame = read_images([*paths[:430], str(corrupt_path), *paths[431:]]).resize("image", (8, 8)).batch(20)
    delivered_rows = []
    with pytest.raises(InputError, match=r"corrupt\.jpg"):
        for batch in frame:
            delivered_rows += batch["row"].tolist()
    assert delivered_rows == list(range(420))

    frame.set_epoch(0)
    expected = list(frame.options(on_error="skip", prefetch=1))
    frame.set_epoch(0)
    skipping_frame = frame.options(on_error="skip")
    assert_batches_equal(skipping_frame, expected)
    assert len(skipping_frame.skipped) == 1


def test_user_function_is_not_called_ahead(paths, span_sizes):
    frame = read_images(paths).map(lambda row: row, "row").resize("image", (8, 8)).batch(20)
    assert len(list(frame)) == ROW_COUNT // 20
    assert not span_sizes


@pytest.mark.parametrize(
    "augment",
    [
        lambda frame: frame.mosaic("image", 8, p=0.5).random_affine("image", scale=(0.5, 1.5), size=8),
        lambda frame: frame.random_resized_crop("image", 8, into="view").random_resized_crop("image", 8),
    ],
    ids=["mosaic", "two views"],
)
def test_span_does_not_accumulate_decoded_images(paths, monkeypatch, decoded_jpegs, augment):
    references, decode_streams = [], jpeg.decode_streams

    def decode_and_record(*arguments):
        references.extend(map(weakref.ref, images := decode_streams(*arguments)))
        return images

    monkeypatch.setattr(jpeg, "decode_streams", decode_and_record)
    batches = augment(read_images(paths)).batch(32).options(workers=0)
    live_counts = [sum(reference() is not None for reference in references) for _ in batches]
    assert max(live_counts) <= 64
    assert len(decoded_jpegs) <= ROW_COUNT + 16  # The last window of a mosaic overlaps the previous one.


def test_span_is_abandoned_when_files_become_much_larger(paths, tmp_path, monkeypatch):
    large_path, large_bytes = tmp_path / "large.jpg", 1 << 16
    large_path.write_bytes(np.fromfile(paths[0], np.uint8).tobytes().ljust(large_bytes, b"\0"))
    frame = read_images([*paths[:400], *[str(large_path)] * 600]).resize("image", (8, 8)).batch(32)
    expected = list(frame.options(workers=0, prefetch=1))
    large_files, live_counts, open_file = weakref.WeakSet(), [], ImageFile.__init__

    def open_and_count(file, source, *arguments):
        open_file(file, source, *arguments)
        if source == str(large_path):
            large_files.add(file)
            live_counts.append(len(large_files))

    monkeypatch.setattr(ImageFile, "__init__", open_and_count)
    monkeypatch.setattr(row_spans, "_MAX_FILE_BYTES", 40 * large_bytes)
    assert_batches_equal(frame.options(workers=0), expected)
    assert max(live_counts) <= 2 * (40 + 32)  # Two spans, each of which checks its limit after every 32 files.
