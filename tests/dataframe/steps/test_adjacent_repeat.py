"""Tests `repeat(adjacent=True)`: the order, the shared decode, sharding and resuming."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.distributed_sampler import RepeatAugSampler

from feedframe.dataframe import DataFrame
from feedframe.ops.codecs.image_decoder import ImageFile
from tests.support.block_sources import create_block_frame
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch
from tests.support.resume_assertions import assert_resumes_from_every_step


def encode_noise(seed, size=(40, 48)):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


def build_file_frame(count, size=(40, 48)):
    return DataFrame({"file": [encode_noise(seed, size) for seed in range(count)], "label": range(count)})


def test_repeats_follow_each_other_in_the_shuffled_order_and_draw_independently():
    frame = build_range_frame(10).shuffle()
    for epoch in range(2):
        rows = list(add_noise_column(frame.repeat(3, adjacent=True)).epoch(epoch))
        assert [row["x"] for row in rows] == np.repeat(read_epoch(frame.epoch(epoch)), 3).tolist()
        assert len({row["noise"] for row in rows}) == 30


@pytest.mark.parametrize("rank", range(2))
def test_shard_after_repeat_matches_the_sampler_of_timm(rank):
    sampler = RepeatAugSampler(range(10), 2, rank, shuffle=False, num_repeats=3, selected_ratio=2 / 3)
    assert read_epoch(build_range_frame(10).repeat(3, adjacent=True).shard(rank, 2)) == list(sampler)


@pytest.mark.parametrize("steps", ["shuffle shard repeat", "shuffle repeat shard", "repeat shuffle shard"])
def test_ranks_of_a_sharded_source_deliver_each_repeat_once(steps):
    counts = Counter()
    for rank in range(2):
        frame = create_block_frame([5, 3, 4, 6, 2, 7], blocks_per_shard=2)
        options = {"shuffle": {"window_bytes": 1000}, "shard": {"rank": rank, "world_size": 2}}
        for name in steps.split():
            frame = getattr(frame, name)(**options.get(name, {"count": 3, "adjacent": True}))
        counts.update(read_epoch(frame, "id"))
    assert counts == dict.fromkeys(range(27), 3)


def test_resumes_from_every_step():
    assert_resumes_from_every_step(
        lambda: add_noise_column(build_range_frame(9).shuffle().shard(1, 2).repeat(3, adjacent=True)).batch(5)
    )


def test_resuming_on_more_ranks_delivers_each_repeat_once():
    def build_frame(rank, world_size):
        return build_range_frame(12).shuffle().shard(rank, world_size).repeat(3, adjacent=True).batch(2)

    counts = Counter()
    for rank in range(2):
        frame = build_frame(rank, 2)
        for _, batch in zip(range(2), frame, strict=False):
            counts.update(batch["x"].tolist())
    for rank in range(3):
        resumed = build_frame(rank, 3)
        resumed.load_state_dict(frame.state_dict())
        counts.update(read_epoch(resumed))
    assert counts == dict.fromkeys(range(12), 3)


@pytest.mark.parametrize(
    "add_steps",
    [
        lambda frame: frame.read_image("file").repeat(3, adjacent=True),
        lambda frame: frame.repeat(3, adjacent=True).read_image("file"),
        lambda frame: frame.repeat(3, adjacent=True).read_image("file").rand_augment("image"),
        lambda frame: frame.repeat(3, adjacent=True).read_image("file").mixup_or_cutmix("image", classes=10),
        lambda frame: frame.read_image("file").concat(frame.read_image("file")).take(5).repeat(3, adjacent=True),
    ],
)
def test_each_file_is_decoded_once(add_steps, decoded_jpegs):
    frame = add_steps(build_file_frame(10).shuffle().shard(0, 2)).random_resized_crop("image", 16)
    (batch,) = frame.select("image").batch(15)
    assert len(decoded_jpegs) == 5
    assert len(batch["image"].flatten(1).unique(dim=0)) == 15


def test_other_pixel_formats_are_decoded_once_into_independent_rows(monkeypatch):
    calls, decode = [], ImageFile.decode_as
    monkeypatch.setattr(ImageFile, "decode_as", lambda *arguments: calls.append(1) or decode(*arguments))
    rows = list(build_file_frame(2).read_image("file", mode="L").repeat(2, adjacent=True).options(workers=0))
    assert len(calls) == 2
    assert np.array_equal(rows[0]["image"], rows[1]["image"])
    assert not np.shares_memory(rows[0]["image"], rows[1]["image"])


@pytest.mark.parametrize("is_cached", [False, True])
def test_sharing_a_decode_changes_no_pixel(is_cached):
    """The crops are decoded at different scales. A single row shares nothing."""
    source = build_file_frame(14, (96, 128)).shuffle().read_image("file")
    frames = [
        frame.repeat(3, adjacent=True).random_resized_crop("image", 12).select("image").epoch(1)
        for frame in (source, source.cache("image") if is_cached else source)
    ]
    expected = torch.tensor(np.stack([frames[0][row]["image"] for row in range(42)]))
    for size, workers in [(42, 0), (5, 2)]:
        batches = frames[1].batch(size, "NHWC").options(workers=workers)
        assert torch.equal(torch.cat([batch["image"] for batch in batches]), expected)


def test_randomly_selected_files_are_not_shared():
    files = [encode_noise(seed, (8, 8 + seed)) for seed in range(20)]
    frame = build_range_frame(1).repeat(6, adjacent=True)
    frame = frame.map(lambda x, rng: files[rng.integers(20)], "x", into="file", random=True).read_image("file")
    assert all(row["image"].shape[1] == 8 + files.index(row["file"]) for row in frame)


def test_mixing_never_selects_a_repeat_of_the_same_image():
    frame = DataFrame({"image": np.zeros((50, 2, 2, 3), np.uint8), "label": range(50)}).shuffle()
    rows = frame.repeat(3, adjacent=True).mixup("image", alpha=10, classes=50)
    assert all(np.count_nonzero(row["label"]) == 2 for row in rows)
