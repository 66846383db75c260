import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from feedframe.detector import Detector
from tests.support.video_files import decode_video, draw_frame, encode_video, read_frame_index

MODEL = ("-m", "small.weights")
NO_DETECTIONS = ("--threshold", 1)


def test_json_has_the_detections_of_each_frame(run_cli):
    timestamps, images = decode_video(encode_video("clip.mp4", 5, milliseconds=[0, 10, 500, 520, 900]))
    status, stdout, _ = run_cli("detect", "clip.mp4", *MODEL, "--json", "--stride", 2, "--threshold", 0.1)
    lines = list(map(json.loads, stdout.splitlines()))
    assert (status, [line["frame_index"] for line in lines]) == (0, [0, 2, 4])
    detector = Detector.load("small.weights")
    for line in lines:
        expected = detector.detect(images[line["frame_index"]], 0.1).to_list()
        assert expected
        assert line == {
            **line,
            "path": "clip.mp4",
            "timestamp": timestamps[line["frame_index"]],
            "detections": expected,
        }
    assert not list(Path().glob("predictions*"))


def test_video_shows_the_detections(run_cli, data):
    image = np.asarray(Image.open(data / "darknet-photos/dog.jpg").resize((384, 288)))
    _, images = decode_video(encode_video("clip.mp4", [image, image[:, ::-1].copy()]))
    weights = data / "models/yolov3-tiny.weights"
    status, stdout, stderr = run_cli("detect", "clip.mp4", "-m", weights)
    assert (status, stdout) == (0, "") and "Drew predictions.mp4" in stderr
    detector = Detector.load(weights)
    for source, actual in zip(images, decode_video("predictions.mp4")[1], strict=True):
        expected = np.asarray(detector.detect(source).draw(source)).astype(int)
        is_drawn = (expected != source).any(axis=2)
        assert np.abs(actual - expected)[is_drawn].mean() < np.abs(source - expected)[is_drawn].mean() / 2
        assert np.abs(actual - expected)[~is_drawn].mean() < 8  # The loss of the encoder.


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_output_retains_timestamps_and_colors(run_cli, name):
    timestamps, _ = decode_video(encode_video("clip.mp4", 5, milliseconds=[0, 10, 500, 520, 900]))
    assert run_cli("detect", "clip.mp4", *MODEL, *NO_DETECTIONS, "-o", name).status == 0
    output_timestamps, images = decode_video(name)
    assert output_timestamps == pytest.approx(timestamps)
    assert list(map(read_frame_index, images)) == list(range(5))
    np.testing.assert_allclose(images[0][40, 8], draw_frame(0)[40, 8], atol=8)


def test_output_is_rotated_and_padded_to_even_sides(run_cli):
    encode_video(
        "clip.mov", [draw_frame(0)[1:, 1:].copy()], "png", configure=lambda stream: stream.set_display_rotation(90)
    )
    assert run_cli("detect", "clip.mov", *MODEL, *NO_DETECTIONS).status == 0
    (image,) = decode_video("predictions.mp4")[1]
    assert image.shape == (80, 48, 3)
    np.testing.assert_allclose(image[70, 40], draw_frame(0)[40, 8], atol=8)


def test_several_videos_go_to_a_directory_and_replace_only_drawings(run_cli, get_cli_error):
    arguments = ("detect", encode_video("a.mkv", 2), encode_video("b.avi", 2), *MODEL)
    assert [run_cli(*arguments).status for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in Path("predictions").iterdir()) == ["a.mkv", "b.avi.mp4"]
    encode_video("predictions/a.mkv", 2)
    assert "is not a Feedframe drawing" in get_cli_error(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "clip.mp4"], "clip.mp4"),
        (["-o", "a.jpg"], "must end in .mp4"),
        (["a.jpg"], "separate commands"),
        (["--save-coco", "a.json"], "use --json"),
        (["--stride", 0], "--stride must be"),
        (["cut.mp4"], "cut.mp4 is not a video, or is truncated"),
    ],
)
def test_invalid_arguments_write_nothing(get_cli_error, arguments, message):
    content = encode_video(Path("clip.mp4"), 2).read_bytes()
    Path("cut.mp4").write_bytes(content[:500])
    files = set(Path().iterdir())
    assert message in get_cli_error("detect", "clip.mp4", *arguments, *MODEL)
    assert (set(Path().iterdir()), Path("clip.mp4").read_bytes()) == (files, content)
