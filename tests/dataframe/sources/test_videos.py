import gc
import pickle
import wave
import weakref
from collections import Counter

import av
import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.sources import video_buffer, videos
from feedframe.ops import InputError
from feedframe.ops.codecs import video_decoder, video_index
from tests.support.video_files import HEIGHT, WIDTH, decode_video, draw_frame, encode_video, read_frame_index

FRAME_BYTES = HEIGHT * WIDTH * 3 // 2 + (16 << 10)
FORMATS = {
    "h264.mp4": {},
    "open_gop.mkv": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    "vp9.webm": {"codec": "libvpx-vp9", "deadline": "realtime"},
    "h264.ts": {},
    "h264.avi": {},
    "mjpeg.avi": {"codec": "mjpeg"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"},
    "raw.h264": {},
    "edit_list.mp4": {"milliseconds": list(range(-120, 3080, 40))},
}


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    """Give small videos the many blocks and shards that large ones have."""
    monkeypatch.setattr(videos, "_BLOCK_BYTES", 4 * FRAME_BYTES)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for name in "abc":
        encode_video(directory / f"{name}.mp4", 300, g="50", sc_threshold="0")
    return directory


@pytest.fixture
def decode_counts(monkeypatch):
    counts, decode = Counter(), video_decoder._decode_from_keyframe

    def count_frames(*arguments):
        counts["seeks"] += 1
        for item in decode(*arguments):
            counts["frames"] += 1
            yield item

    monkeypatch.setattr(video_decoder, "_decode_from_keyframe", count_frames)
    return counts


@pytest.mark.parametrize("name", FORMATS)
def test_rows_match_a_sequential_decode_in_any_order(name, tmp_path):
    path = encode_video(tmp_path / name, 80, **FORMATS[name])
    _, expected = decode_video(path)
    frame = DataFrame.from_videos(path)
    assert frame.columns == ["path", "frame_index", "timestamp", "image"]
    assert list(frame.column("frame_index")) == list(range(len(expected)))
    assert frame.column("timestamp") == pytest.approx(np.arange(len(expected)) / 25)
    single_rows = [frame[index] for index in (70, 41, 39, 9, 0)]
    for row in [*frame, *frame.shuffle(), *DataFrame.from_videos(path, stride=27), *single_rows]:
        assert row["path"] == str(path)
        np.testing.assert_array_equal(row["image"], expected[row["frame_index"]])


def test_timestamps_follow_a_variable_frame_rate(tmp_path):
    milliseconds = np.cumsum([0, 10, 500, 33, 34, 1000, 5, 40]).tolist()
    frame = DataFrame.from_videos(encode_video(tmp_path / "a.mp4", 8, milliseconds=milliseconds), stride=2)
    assert frame.column("timestamp") * 1000 == pytest.approx(milliseconds[::2])
    assert [read_frame_index(row["image"]) for row in frame] == list(frame.column("frame_index")) == [0, 2, 4, 6]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(degrees, is_mirrored, tmp_path):
    path = encode_video(
        tmp_path / "a.mov", 2, configure=lambda stream: stream.set_display_rotation(degrees, is_mirrored)
    )
    expected = np.rot90(decode_video(path)[1][1], degrees // 90)  # Both turn counterclockwise.
    np.testing.assert_array_equal(DataFrame.from_videos(path)[1]["image"], expected[:, :: -1 if is_mirrored else 1])


@pytest.mark.parametrize(("codec", "name"), [("libx264", "a.mp4"), ("mjpeg", "a.avi"), ("png", "a.mov")])
def test_colors_are_those_that_were_encoded(codec, name, tmp_path):
    image = DataFrame.from_videos(encode_video(tmp_path / name, 1, codec))[0]["image"]
    np.testing.assert_allclose(image[40, 8], draw_frame(0)[40, 8], atol=6)  # The loss of the encoder.


def test_paths_are_files_patterns_or_directories(directory):
    expected = [str(directory / f"{name}.mp4") for name in "abc"]
    for paths in (directory, directory / "*.mp4", str(directory / "{a,b,c}.mp4"), iter(expected)):
        assert DataFrame.from_videos(paths, stride=300).column("path") == expected


def shuffle(frame):
    return frame.shuffle(window_bytes=512 * FRAME_BYTES)


@pytest.mark.parametrize("worker_count", [0, 4])
@pytest.mark.parametrize(
    "add_steps",
    [
        lambda frame: frame,
        lambda frame: frame.shuffle(),
        shuffle,
        lambda frame: shuffle(frame).shard(1, 3),
        lambda frame: shuffle(frame).split([0.2, 0.8])[0],
        lambda frame: shuffle(frame).mixup("image", p=0),
    ],
    ids=["sequential", "small source", "window", "shard", "split", "mixup"],
)
def test_each_frame_is_decoded_about_once(add_steps, worker_count, directory, decode_counts):
    frame = add_steps(DataFrame.from_videos(directory)).options(workers=worker_count)
    for batch in frame.batch(16, "NHWC"):
        assert list(map(read_frame_index, batch["image"])) == batch["frame_index"].tolist()
    assert decode_counts["frames"] <= 1.15 * (350 if len(frame) == 300 else 900)
    assert decode_counts["seeks"] <= 24  # There are 18 keyframes.


def test_shuffled_batches_mix_the_videos(directory):
    batches = list(shuffle(DataFrame.from_videos(directory)).drop("image").batch(30))
    segment_counts = [
        len(set(zip(batch["path"], (batch["frame_index"] // 50).tolist(), strict=True))) for batch in batches
    ]
    assert np.mean(segment_counts) > 7


def test_large_stride_skips_to_keyframes(directory, decode_counts):
    frame = DataFrame.from_videos(directory / "a.mp4", stride=102)
    assert [read_frame_index(row["image"]) for row in frame] == [0, 102, 204]
    assert decode_counts["frames"] == 1 + 3 + 5


def test_other_columns_decode_nothing(directory, decode_counts):
    assert len(list(DataFrame.from_videos(directory).drop("image").batch(100))) == 9
    assert not decode_counts


def test_memory_is_bounded_and_released(directory, monkeypatch):
    buffers, frame_counts, get_frame = weakref.WeakSet(), [], video_buffer.VideoBuffer.get_frame

    def record_size(buffer, *arguments):
        buffers.add(buffer)
        frame_counts.append(len(buffer._pending._entries) + len(buffer._served._entries))
        return get_frame(buffer, *arguments)

    monkeypatch.setattr(video_buffer.VideoBuffer, "get_frame", record_size)
    frame = DataFrame.from_videos(directory).filter(lambda index: index % 9 == 0, "frame_index")
    gc.disable()
    try:
        rows = list(frame.shuffle(window_bytes=64 * FRAME_BYTES).options(workers=0))
        assert not buffers
    finally:
        gc.enable()
    assert len(rows) == 102
    assert max(frame_counts) <= 2.25 * 64


def test_image_steps_equal_those_on_arrays(directory):
    def augment(frame):
        frame = frame.random_resized_crop("image", 24).mosaic("image", 32).random_flip("image").select("image")
        return frame.batch(10, dtype="float32")

    arrays = DataFrame({"image": decode_video(directory / "a.mp4")[1]})
    frame = pickle.loads(pickle.dumps(augment(DataFrame.from_videos(directory / "a.mp4"))))
    for actual, expected in zip(frame, augment(arrays), strict=True):
        np.testing.assert_array_equal(actual["image"], expected["image"])


@pytest.mark.parametrize("max_side", [None, 40])
def test_cache_replaces_decoding_until_the_file_changes(max_side, tmp_path, decode_counts):
    def read_indices(stride=1):
        frame = DataFrame.from_videos(tmp_path / "a.mp4", stride=stride).cache("image", tmp_path / "cache", max_side)
        return [read_frame_index(row["image"]) for row in frame]

    encode_video(tmp_path / "a.mp4", 20)
    assert read_indices() == list(range(20))
    decode_counts.clear()
    assert read_indices() == list(range(20))
    assert not decode_counts
    assert read_indices(stride=2) == list(range(0, 20, 2))
    encode_video(tmp_path / "a.mp4", list(map(draw_frame, range(100, 120))))
    assert read_indices() == list(range(100, 120))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"muxer_options": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mjpeg"}),
    ],
)
def test_truncated_file_is_rejected(name, options, tmp_path):
    path = encode_video(tmp_path / name, 100, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name} .*is truncated"):
        DataFrame.from_videos(path)


def test_other_inputs_are_rejected(directory, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "image.jpg")
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video\n" * 100)
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    (directory / "a.mp4").copy(tmp_path / "clip.mp4")
    with wave.open(str(tmp_path / "sound.wav"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
    with av.open(tmp_path / "sound.mkv", "w") as container:
        stream, samples = container.add_stream("pcm_s16le", rate=8000), np.zeros((1, 800), np.int16)
        samples = av.AudioFrame.from_ndarray(samples, "s16", "stereo")
        samples.sample_rate, samples.pts = 8000, 0
        container.mux(stream.encode(samples))
    (tmp_path / "directory").mkdir()
    messages = dict.fromkeys(["image.jpg", "empty.mp4", "text.mp4", "playlist.mp4", "sound.wav"], " is not a video")
    messages |= {"sound.mkv": " has no video stream", "missing.mp4": ": ", "directory": ": there are no videos"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=name + message):
            DataFrame.from_videos([directory / "a.mp4", tmp_path / name])
    for paths, options, message in [
        ([], {}, "paths must"),
        (3, {}, "paths must"),
        (directory, {"stride": 0}, "stride"),
    ]:
        with pytest.raises(InputError, match=message):
            DataFrame.from_videos(paths, **options)


def test_corrupt_frame_fails_only_its_row(tmp_path):
    path = encode_video(tmp_path / "a.mov", 20, "png")
    with av.open(path) as container:
        packet = list(container.demux(video=0))[6]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    frame = DataFrame.from_videos(path).options(workers=0)
    with pytest.raises(InputError, match=r"a\.mov: frame 6 cannot be decoded"):
        list(frame)
    frame = frame.options(on_error="skip")
    assert all(read_frame_index(row["image"]) == row["frame_index"] for row in frame)
    assert [skip.row for skip in frame.skipped] == [6]


def test_changed_file_is_rejected(tmp_path):
    frame = DataFrame.from_videos(encode_video(tmp_path / "a.mp4", 10))
    encode_video(tmp_path / "a.mp4", 12)
    with pytest.raises(InputError, match=r"a\.mp4 changed after it was indexed"):
        list(frame)


def test_missing_extra_gives_the_install_command(directory, monkeypatch):
    monkeypatch.setattr(video_index, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'pip install "\.\[video\]"'):
        DataFrame.from_videos(directory)
