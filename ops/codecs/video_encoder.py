"""Writes annotated videos, with a metadata marker that distinguishes them from the user's videos."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs.video_index import VideoIndex, import_av, open_video, translate_video_errors
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import write_atomically

_H264 = "libx264", {"preset": "veryfast", "crf": "20"}
_VP9 = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"}
_FORMATS_BY_SUFFIX = {
    ".mp4": ("mp4", _H264),
    ".mov": ("mov", _H264),
    ".mkv": ("matroska", _H264),
    ".webm": ("webm", _VP9),
}
OUTPUT_SUFFIXES = tuple(_FORMATS_BY_SUFFIX)
_MARKER = "Drawn by Feedframe"
_BT709 = 1
"""FFmpeg's code for the color matrix, the primaries and the transfer function."""


@contextmanager
def write_video(path: Path, source: VideoIndex, stride: int) -> Iterator[Callable[[NDArray[np.uint8], int], None]]:
    """Yield a function that appends an RGB image in place of the frame of `source` with a given index.

    The video has the timestamps of `source`. An odd side is padded by one pixel, as 4:2:0 subsampling requires.
    """
    av, (height, width) = import_av(), source.size
    container_format, (codec_name, options) = _FORMATS_BY_SUFFIX[path.suffix.lower()]
    reformatter, padding = av.video.reformatter.VideoReformatter(), ((0, height % 2), (0, width % 2), (0, 0))
    with (
        write_atomically(path) as file,
        translate_video_errors(str(path)),
        av.open(file, "w", container_format) as output,
    ):
        output.metadata["comment"] = _MARKER
        stream = output.add_stream(
            codec_name, rate=(source.frame_rate / stride).limit_denominator(1001) or Fraction(1), options=options
        )
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.time_base = stream.time_base = source.time_base

        def write_frame(pixels: NDArray[np.uint8], frame_index: int) -> None:
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge") if height % 2 or width % 2 else pixels)
            frame = reformatter.reformat(frame, format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            frame.pts, frame.time_base = int(source.pts[frame_index] - source.pts[0]), source.time_base
            output.mux(stream.encode(frame))

        yield write_frame
        output.mux(stream.encode())


def check_video_target(path: Path) -> None:
    """Raise `InputError` if `path` exists and `write_video` did not write it. Use this for derived paths only."""
    if not os.path.lexists(path):
        return
    with suppress(InputError), translate_video_errors(str(path)):
        if path.is_file():
            with open_video(os.fspath(path.absolute()))[0] as container:
                if _MARKER in container.metadata.values():
                    return
    raise InputError(f"{path} exists and is not a Feedframe drawing; remove it, or pass another path to --out")
