"""Opens video files through PyAV, and lists their frames without decoding them."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs.image_decoder import MAX_PIXELS
from feedframe.ops.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mxf", ".y4m"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc"),
)
_CONTAINER_FORMATS = "mov,matroska,avi,asf,flv,ogg,mxf,yuv4mpegpipe,mpeg,mpegts,mpegvideo,h264,hevc,gif"
"""FFmpeg would also open images, text and playlists, and follow a playlist's paths and URLs."""
_TIMESTAMPED_FORMATS = ("mov", "matroska", "flv", "mpegts")
"""For other containers FFmpeg infers timestamps, which can be wrong after a seek or for reordered frames."""
_DEFAULT_FRAME_RATE = 25
_DURATION_TOLERANCE_SECONDS = 0.25
_FRAME_OVERHEAD_BYTES = 16 << 10


@dataclass(frozen=True, eq=False)
class VideoIndex:
    path: str
    """As provided, for messages."""
    absolute_path: str
    file_version: tuple[int, int]
    pts: NDArray[np.int64]
    """The presentation timestamp of each frame, ascending, in units of `time_base`."""
    keyframe_pts: NDArray[np.int64]
    """Empty if the container's timestamps do not identify the frames, which are then counted from the start."""
    time_base: Fraction
    frame_rate: Fraction
    stored_size: tuple[int, int]
    is_transposed: bool
    axis_steps: tuple[int, int]
    """For y and x after the transposition, -1 if the display matrix reverses the axis, or else 1."""
    frame_bytes: int
    """The approximate size of a decoded frame, before its conversion to RGB."""

    @property
    def size(self) -> tuple[int, int]:
        """The (height, width) at which the frames are displayed."""
        return self.stored_size[::-1] if self.is_transposed else self.stored_size

    def compute_timestamps(self) -> NDArray[np.float64]:
        """Return the seconds from the first frame to each frame."""
        ticks = (self.pts - self.pts[0]).astype(np.float64)
        return np.asarray(ticks * self.time_base.numerator / self.time_base.denominator)

    def find_keyframes(self, frame_indices: Any) -> Any:
        """Return the index in `keyframe_pts` from which each frame is decoded, or -1 for the start of the file."""
        return self.keyframe_pts.searchsorted(self.pts[frame_indices], side="right") - 1


def import_av() -> Any:
    if not find_spec("av"):
        raise InputError('videos require the video extra: run pip install ".[video]" in a clone of Feedframe')
    return import_module("av")


@contextmanager
def translate_video_errors(subject: str) -> Iterator[None]:
    """Raise the errors of FFmpeg and the file system as an `InputError` that starts with `subject`."""
    try:
        yield
    except (import_av().FFmpegError, OSError) as error:
        raise InputError(f"{subject}: {error.strerror}") from None


def read_file_version(path: str) -> tuple[int, int]:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")
    return status.st_size, status.st_mtime_ns


def open_video(absolute_path: str) -> tuple[InputContainer, VideoStream | None]:
    """Return the container and its first video stream that is not cover art."""
    av = import_av()
    options = {"format_whitelist": _CONTAINER_FORMATS, "protocol_whitelist": "file"}
    container = av.open(absolute_path, container_options=options)
    streams = (
        stream for stream in container.streams.video if av.stream.Disposition.attached_pic not in stream.disposition
    )
    return container, next(streams, None)


def index_video(path: str) -> VideoIndex:
    """Read the packets of a video file, and decode its first frame or, if it is not seekable, all frames."""
    absolute_path = os.fspath(Path(path).absolute())
    with translate_video_errors(path):
        file_version = read_file_version(absolute_path)
    with translate_video_errors(f"{path} is not a video, or is truncated"):
        container, stream = open_video(absolute_path)
        with container:
            if stream is None or stream.codec_context is None:
                raise InputError(f"{path} has no video stream that can be decoded, or is truncated")
            frame, pts, keyframe_pts = _scan_packets(path, container, stream, file_version[0])
            time_base = Fraction(str(stream.time_base))
            frame_rate = Fraction(str(stream.guessed_rate or _DEFAULT_FRAME_RATE))
            format_name = container.format.name.partition(",")[0]
            is_seekable = format_name in _TIMESTAMPED_FORMATS or (
                format_name == "avi" and not stream.codec_context.has_b_frames
            )
        if not is_seekable or None in pts or len(set(pts)) < len(pts) or not keyframe_pts:
            container, stream = open_video(absolute_path)
            assert stream
            with container:
                pts, keyframe_pts = [frame.pts for frame in container.decode(stream)], []
            if None in pts or len(set(pts)) < len(pts):
                pts, time_base = list(range(len(pts))), 1 / frame_rate
    if frame is None or not pts:
        raise InputError(f"{path} has no frame that can be decoded")
    pixel_count = frame.height * frame.width
    return VideoIndex(
        path,
        absolute_path,
        file_version,
        np.sort(np.array(pts, np.int64)),
        np.sort(np.array(keyframe_pts, np.int64)),
        time_base,
        frame_rate,
        (frame.height, frame.width),
        *_read_orientation(frame),
        pixel_count * frame.format.padded_bits_per_pixel // 8 + _FRAME_OVERHEAD_BYTES,
    )


def _scan_packets(
    path: str, container: InputContainer, stream: VideoStream, file_size: int
) -> tuple[VideoFrame | None, list[Any], list[int]]:
    """Return the first frame, the timestamps of the frames from that one on, and those of the keyframes."""
    if stream.codec_context.height * stream.codec_context.width > MAX_PIXELS:
        raise InputError(f"{path}: a frame has more than {MAX_PIXELS:,} pixels")
    frames: list[VideoFrame] = []
    pts, keyframe_pts, end_seconds, last_packet, has_keyframe = [], [], 0.0, None, False
    for packet in container.demux():
        if not packet.size:
            continue
        last_packet = packet
        if packet.pts is not None:
            end_seconds = max(end_seconds, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream_index != stream.index or not (has_keyframe := has_keyframe or packet.is_keyframe):
            continue
        frames = frames or stream.decode(packet)
        if packet.is_keyframe and packet.pts is not None:
            keyframe_pts.append(packet.pts)
        # An edit list discards frames, and those before the first keyframe refer to frames that were cut off.
        if not packet.is_discard and (packet.pts is None or not keyframe_pts or packet.pts >= keyframe_pts[0]):
            pts.append(packet.pts)
    entries, declared_seconds = stream.index_entries, (container.duration or 0) / 1e6
    if (
        (last_packet is not None and last_packet.is_corrupt)
        or (len(entries) and entries[-1].pos + entries[-1].size > file_size)
        or ("matroska" in container.format.name and end_seconds < declared_seconds - _DURATION_TOLERANCE_SECONDS)
    ):
        raise InputError(
            f"{path} is truncated after {len(pts):,} frames. To recover those, run ffmpeg -i INPUT -c copy OUTPUT"
        )
    return next(iter(frames or stream.decode(None)), None), pts, keyframe_pts


def _read_orientation(frame: VideoFrame) -> tuple[bool, tuple[int, int]]:
    """Return the nearest rotation or reflection to the display matrix. `frame.rotation` would omit reflections."""
    side_data: Any = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return False, (1, 1)
    # The matrix maps the row vector (x, y) of a stored pixel to its displayed position.
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(x_to_y) > abs(x_to_x)
    y_scale, x_scale = (x_to_y, y_to_x) if is_transposed else (y_to_y, x_to_x)
    return is_transposed, (-1 if y_scale < 0 else 1, -1 if x_scale < 0 else 1)
