"""Serves the frames of videos to the threads of one loop, in any order, while decoding each video in order."""

from collections import OrderedDict
from dataclasses import dataclass, field
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.plan.block_layout import BlockLayout
from feedframe.dataframe.values.column_values import Indices
from feedframe.ops.codecs.jpeg import Window
from feedframe.ops.codecs.video_decoder import VideoDecoder, convert_to_rgb, copy_frame
from feedframe.ops.codecs.video_index import VideoIndex
from feedframe.ops.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame

CONCURRENT_WINDOW_COUNT = 4
"""Each batch in flight is at its own position of the shuffle, with its own window and possibly its own decoders."""


@dataclass(frozen=True, eq=False)
class VideoTable:
    """The frames of several videos as rows. A shard of `layout` is a range of one video that starts at a keyframe."""

    videos: list[VideoIndex]
    row_offsets: Indices
    """The first row of each video, followed by the row count."""
    stride: int
    layout: BlockLayout

    def find_videos(self, rows: Indices) -> Indices:
        return self.row_offsets.searchsorted(rows, side="right") - 1

    def compute_frame_indices(self, rows: Indices) -> Indices:
        return (rows - self.row_offsets[self.find_videos(rows)]) * self.stride


@dataclass(eq=False)
class _Cursor:
    """A decoder within one shard."""

    decoder: VideoDecoder
    shard_rows: range
    next_row: int
    lock: Lock = field(default_factory=Lock)


class _FrameQueue:
    """Frames by row, of which the oldest are evicted beyond `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[int, tuple[VideoFrame | InputError, int]] = OrderedDict()
        self.free_bytes = max_bytes

    def add_frame(self, row: int, frame: VideoFrame | InputError, byte_count: int) -> None:
        self.pop_frame(row)
        while self._entries and self.free_bytes < byte_count:
            self.pop_frame(next(iter(self._entries)))
        self._entries[row] = frame, byte_count
        self.free_bytes -= byte_count

    def pop_frame(self, row: int) -> VideoFrame | InputError | None:
        frame, byte_count = self._entries.pop(row, (None, 0))
        self.free_bytes += byte_count
        return frame


class VideoBuffer:
    """Holds the frames that a decoder has passed until they are requested, and briefly afterward for other uses."""

    def __init__(self, table: VideoTable, window_bytes: int, decoder_thread_count: int) -> None:
        self._table, self._decoder_thread_count = table, decoder_thread_count
        self._window_bytes = window_bytes
        self._request_counts = np.zeros(table.row_offsets[-1], np.int32)
        """Identifies the rows that a new decoder passes although they were already served."""
        self._pending, self._served = _FrameQueue(2 * window_bytes), _FrameQueue(window_bytes // 4)
        self._cursors: list[_Cursor] = []
        """From the least recently used."""
        self._lock = Lock()

    def get_frame(self, row: int, video_index: int) -> VideoFrame:
        video, video_start = self._table.videos[video_index], int(self._table.row_offsets[video_index])
        while True:
            with self._lock:
                if (frame := self._serve_frame(row, video)) is not None:
                    break
                cursor, block_end = self._select_cursor(row, video, video_start)
            with cursor.lock:
                if cursor.next_row > row:  # Another thread has decoded it in the meantime.
                    continue
                frame = self._decode_rows(cursor, row, block_end, video, video_start)
                break
        if isinstance(frame, InputError):
            raise InputError(*frame.args)
        return frame

    def _serve_frame(self, row: int, video: VideoIndex) -> VideoFrame | InputError | None:
        is_pending = (frame := self._pending.pop_frame(row)) is not None
        if (frame := frame or self._served.pop_frame(row)) is not None:
            self._served.add_frame(row, frame, video.frame_bytes)
            self._request_counts[row] += is_pending
        return frame

    def _select_cursor(self, row: int, video: VideoIndex, video_start: int) -> tuple[_Cursor, int]:
        """Return the nearest cursor before `row` in its shard, or else a new one, and the end of the row's block."""
        layout, stride = self._table.layout, self._table.stride
        block = int(layout.row_offsets.searchsorted(row, side="right")) - 1
        candidates = [cursor for cursor in self._cursors if cursor.next_row <= row and row in cursor.shard_rows]
        if candidates:
            cursor = max(candidates, key=lambda cursor: cursor.next_row)
            self._cursors.remove(cursor)
        else:
            shard = layout.shard_indices[block]
            shard_rows = range(*layout.row_offsets[layout.shard_indices.searchsorted([shard, shard + 1])].tolist())
            # Start at the keyframe, because the decoder passes the rows between it and the block anyway.
            keyframe = video.find_keyframes((layout.row_offsets[block] - video_start) * stride)
            first_index = int(video.pts[::stride].searchsorted(video.keyframe_pts[keyframe])) if keyframe >= 0 else 0
            cursor = _Cursor(VideoDecoder(video, self._decoder_thread_count), shard_rows, video_start + first_index)
        self._cursors = [*self._cursors[1 - CONCURRENT_WINDOW_COUNT * layout.max_open_shards :], cursor]
        return cursor, int(layout.row_offsets[block + 1])

    def _decode_rows(
        self, cursor: _Cursor, row: int, end_row: int, video: VideoIndex, video_start: int
    ) -> VideoFrame | InputError:
        """Advance `cursor` to `end_row`, and return the frame of `row`. An error concerns only its own row."""
        window_start = end_row - self._window_bytes // (CONCURRENT_WINDOW_COUNT * video.frame_bytes)
        request_count = self._request_counts[row]
        for current_row in range(cursor.next_row, end_row):
            # Rows before this thread's window belong to slower threads, and must not evict the rows of any window.
            has_capacity = current_row >= window_start or self._pending.free_bytes > self._window_bytes // 2
            frame = None
            if current_row == row or (has_capacity and self._request_counts[current_row] <= request_count):
                frame = _read_frame(cursor.decoder, (current_row - video_start) * self._table.stride)
            with self._lock:
                if frame is not None:
                    self._pending.add_frame(current_row, frame, video.frame_bytes)
                if current_row == row:
                    requested_frame = self._serve_frame(row, video)
                cursor.next_row = current_row + 1
                if cursor.next_row == cursor.shard_rows.stop and cursor in self._cursors:
                    self._cursors.remove(cursor)
        assert requested_frame is not None
        return requested_frame


def _read_frame(decoder: VideoDecoder, index: int) -> VideoFrame | InputError:
    try:
        return copy_frame(decoder.read_frame(index))
    except InputError as error:
        return InputError(*error.args)  # Without the traceback, which refers to the decoder.


class LazyVideoFrame:
    """A `LazySource` for one row of a `VideoTable`."""

    max_reduction = 1
    flipped_axes = False, False

    def __init__(self, buffer: VideoBuffer, row: int, video_index: int, video: VideoIndex) -> None:
        self._buffer, self._row, self._video_index, self._video = buffer, row, video_index, video
        self.size = video.size

    def decode_pixels(self, reduction: int, window: Window | None = None, /) -> NDArray[np.uint8]:
        return convert_to_rgb(self._video, self._buffer.get_frame(self._row, self._video_index))
