"""Decodes the frames of an indexed video, seeking only where that skips work."""

import threading
from collections.abc import Generator
from itertools import chain, dropwhile
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs.video_index import (
    VideoIndex,
    import_av,
    open_video,
    read_file_version,
    translate_video_errors,
)
from feedframe.ops.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame

_MIN_SEEK_DISTANCE = 16
"""Decoding fewer frames than this costs less than opening the file again."""
_thread_state = threading.local()


class VideoDecoder:
    """It is not thread-safe. The file is closed when the decoder is deleted."""

    def __init__(self, video: VideoIndex, thread_count: int = 1) -> None:
        self._video, self._thread_count = video, thread_count
        self._frames: Generator[tuple[int, VideoFrame]] | None = None
        self._last_index = -1

    def read_frame(self, index: int) -> VideoFrame:
        """Return frame `index` in its stored format, for `convert_to_rgb`. Ascending indices are the fastest."""
        video, subject = self._video, f"{self._video.path}: frame {index} cannot be decoded"
        frames, self._frames = self._frames, None  # After an error, the next call seeks.
        keyframe = int(video.find_keyframes(index))
        nearby_index = min(index, self._last_index + _MIN_SEEK_DISTANCE)
        if frames is None or index <= self._last_index or video.find_keyframes(nearby_index) < keyframe:
            frames = _decode_from_keyframe(video, keyframe, self._thread_count)
        with translate_video_errors(subject):
            self._last_index, frame = next(dropwhile(lambda item: item[0] < index, frames), (-1, None))
        if frame is None or self._last_index != index or frame.is_corrupt:
            raise InputError(f"{subject}: its data is missing or corrupt")
        self._frames = frames
        return frame


def _decode_from_keyframe(video: VideoIndex, keyframe: int, thread_count: int) -> Generator[tuple[int, VideoFrame]]:
    """Yield frames with their indices, from `video.keyframe_pts[keyframe]` or earlier."""
    if read_file_version(video.absolute_path) != video.file_version:
        raise InputError(f"{video.path} changed after it was indexed; call from_videos again")
    backoff = 0
    while True:
        container, stream = open_video(video.absolute_path)
        assert stream
        with container:
            stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", thread_count
            if keyframe > backoff:
                container.seek(int(video.keyframe_pts[keyframe - backoff]), stream=stream)
            packets = dropwhile(lambda packet: packet.size and not packet.is_keyframe, container.demux(stream))
            first_packet = next(packets)
            # In a container without an index, such as MPEG-TS, a seek can end after its target.
            if keyframe > backoff and (first_packet.pts is None or first_packet.pts > video.keyframe_pts[keyframe]):
                backoff = 2 * backoff + 1
                continue
            frames = (frame for packet in chain([first_packet], packets) for frame in stream.decode(packet))
            if not len(video.keyframe_pts):
                yield from enumerate(frames)
                return
            for frame in frames:
                index = int(video.pts.searchsorted(frame.pts or 0))
                if index < len(video.pts) and video.pts[index] == frame.pts:
                    yield index, frame
            return


def copy_frame(frame: VideoFrame) -> VideoFrame:
    """Copy a frame that will be retained. A decoder's buffer pool never shrinks, so it must not back many frames."""
    if not frame.format.is_planar:  # Such a frame may have a palette, or be stored from the bottom.
        return frame
    copy: VideoFrame = import_av().VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    copy.chroma_location = frame.chroma_location
    for source, target in zip(frame.planes, copy.planes, strict=True):
        source_rows, target_rows = (
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in (source, target)
        )
        byte_count = min(source_rows.shape[1], target_rows.shape[1])  # The padding of the rows may differ.
        target_rows[:, :byte_count] = source_rows[:, :byte_count]
    return copy


def convert_to_rgb(video: VideoIndex, frame: VideoFrame) -> NDArray[np.uint8]:
    """Return a frame of `video` as it is displayed, with the shape (*video.size, 3). Any thread may call this."""
    if not hasattr(_thread_state, "reformatter"):  # Reuse saves the setup of the conversion tables.
        _thread_state.reformatter = import_av().video.reformatter.VideoReformatter()
    height, width = video.stored_size
    with translate_video_errors(f"{video.path}: a frame cannot be converted to RGB"):
        pixels = _thread_state.reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
    y_step, x_step = video.axis_steps
    # Moving whole pixels is several times faster than moving their channels.
    records = pixels.view("V3").swapaxes(0, 1) if video.is_transposed else pixels.view("V3")
    return np.ascontiguousarray(records[::y_step, ::x_step]).view(np.uint8)
