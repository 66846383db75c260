"""A source with a row for each frame of several videos."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.block_layout import DEFAULT_WINDOW_BYTES, BlockLayout
from feedframe.dataframe.plan.column import Column, with_source_geometry
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import describe_call
from feedframe.dataframe.sources.memory import build_source_plan, create_source_node
from feedframe.dataframe.sources.video_buffer import CONCURRENT_WINDOW_COUNT, LazyVideoFrame, VideoBuffer, VideoTable
from feedframe.dataframe.values.column_values import Values, compute_offsets
from feedframe.ops.codecs.image_decoder import is_visible_directory
from feedframe.ops.codecs.video_index import VIDEO_SUFFIXES, VideoIndex, import_av, index_video
from feedframe.ops.errors import InputError
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.io.files import MIB, StrPath
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_url, redact_url
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.thread_pool import map_in_parallel
from feedframe.ops.validation import require_integer

MAX_STRIDE = 1 << 31
_BLOCK_BYTES = 2 * MIB
_MIN_SHARD_ROWS = 32
"""Each shard costs opening its file and a seek."""
_MAX_OPEN_SHARDS = 16
_DECODER_FRAME_COUNT = 8
"""The approximate number of frames that a decoder holds for reference."""
_MAX_DECODER_THREADS = 4
_CHUNK_ROWS = 32
_PROGRESS_DELAY_SECONDS = 0.5


class VideoSourceMixin(FrameBase):
    @classmethod
    def from_videos(cls, paths: StrPath | Iterable[StrPath], *, stride: int = 1, seed: int = 0) -> Self:
        """Create a frame with a row for each frame of some videos. It requires the `video` extra.

        Each file is read once, without decoding, to list its frames. Images are decoded during iteration, and are
        rotated according to the file's metadata.

        Args:
            paths: A local file, a directory, a glob or brace pattern, or a list of those.
            stride: Selects frames 0, `stride`, 2 * `stride` and so on of each video.
            seed: The seed of all random steps.

        Returns:
            A frame with the columns `path`, `frame_index`, `timestamp` (seconds since the video's first frame) and
            `image` (RGB uint8).

        Raises:
            InputError: If a file is missing, truncated or not a video. During iteration, if a frame cannot be decoded
                or its file has changed.

        Example:
            >>> DataFrame.from_videos("clips/*.mp4", stride=5).shuffle().random_resized_crop("image", 224).batch(64)
        """
        stride = require_integer("stride", stride, maximum=MAX_STRIDE)
        is_single = isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable)
        arguments: list[Any] = [paths] if is_single else list(paths)  # type: ignore[arg-type]
        if not arguments or not all(isinstance(argument, str | os.PathLike) for argument in arguments):
            raise InputError("paths must be a file, a directory, a pattern, or a non-empty list of those")
        names = list(map(os.fspath, arguments))
        videos = _index_videos([path for name in names for path in _find_videos(name)])
        call = describe_call("from_videos", names[0] if is_single else names, stride=stride)
        return cls.from_plan(build_plan_from_videos(videos, stride, seed, call))


def _find_videos(name: str) -> list[str]:
    if is_url(name):
        raise InputError(f"{redact_url(name)}: from_videos reads only local files; download it first")
    if not Path(name).is_dir():
        return [info.location for info in Storage().expand_patterns(name)]
    paths = (path for path in Path(name).rglob("*") if path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir())
    if visible_paths := [str(path) for path in paths if all(map(is_visible_directory, path.relative_to(name).parts))]:
        return sorted(visible_paths)
    raise InputError(f"{name}: there are no videos in this directory")


def _index_videos(paths: list[str]) -> list[VideoIndex]:
    import_av()
    options: dict[str, Any] = {"leave": False, "disable": None, "delay": _PROGRESS_DELAY_SECONDS}
    with tqdm(desc="Indexing", total=len(paths), unit="video", **options) as progress:

        def index_with_progress(path: str) -> VideoIndex:
            video = index_video(path)
            progress.update()
            return video

        return map_in_parallel(index_with_progress, paths, should_parallelize=len(paths) > 1)


def build_plan_from_videos(videos: list[VideoIndex], stride: int, seed: int, call: str) -> Plan:
    layouts = [_create_layout(video, stride) for video in videos]
    row_offsets = compute_offsets([layout.row_offsets[-1] for layout in layouts])
    table = VideoTable(videos, row_offsets, stride, BlockLayout.concatenate(layouts))

    def get_paths(chunk: Chunk) -> Values:
        return [videos[index].path for index in table.find_videos(chunk.rows).tolist()]

    def create_buffer(chunk: Chunk) -> VideoBuffer:
        cursor, thread_count = chunk.context.cursor, chunk.context.execution_plan.thread_count
        # A shuffled loop has many decoders, which already run in parallel.
        is_shuffled = cursor is not None and cursor.order.is_epoch_dependent
        decoder_thread_count = 1 if is_shuffled else min(max(thread_count, 1), _MAX_DECODER_THREADS)
        window_bytes = max(
            cursor.order.window_bytes if cursor else DEFAULT_WINDOW_BYTES, CONCURRENT_WINDOW_COUNT * _BLOCK_BYTES
        )
        return VideoBuffer(table, window_bytes, decoder_thread_count)

    def read_frames(chunk: Chunk, *_: Values) -> Values:
        buffer = chunk.context.get_or_compute(table, lambda: create_buffer(chunk))
        rows = zip(chunk.rows.tolist(), table.find_videos(chunk.rows).tolist(), strict=True)
        return Recipe.from_files([LazyVideoFrame(buffer, row, index, videos[index]) for row, index in rows])

    hints = SchedulingHints(is_lightweight=True)
    nodes = {
        "path": Node(NodeKind.SOURCE, "source", get_paths, hints=hints),
        "frame_index": Node(
            NodeKind.SOURCE, "source", lambda chunk: table.compute_frame_indices(chunk.rows), hints=hints
        ),
        "timestamp": create_source_node(
            "timestamp", np.concatenate([video.compute_timestamps()[::stride] for video in videos])
        ),
    }
    # `cache` derives the version of a row from these inputs.
    inputs, hints = (nodes["path"], nodes["frame_index"]), SchedulingHints(max_chunk_rows=_CHUNK_ROWS)
    nodes["image"] = Node(NodeKind.LAZY_IMAGE_READ, "from_videos", read_frames, inputs, hints=hints)
    plan = build_source_plan(nodes, int(row_offsets[-1]), seed, call)
    image = with_source_geometry(Column(nodes["image"]), lambda _, images: images.sizes)
    return replace(plan, order=replace(plan.order, source_layout=table.layout)).with_columns({"image": image})


def _create_layout(video: VideoIndex, stride: int) -> BlockLayout:
    """Divide the rows into shards that can be decoded independently, and those into blocks of equal size."""
    keyframes = video.find_keyframes(slice(None, None, stride))
    block_rows = max(1, _BLOCK_BYTES // video.frame_bytes)
    shard_starts = [0]
    for row in (np.flatnonzero(np.diff(keyframes)) + 1).tolist():
        if row - shard_starts[-1] >= max(_MIN_SHARD_ROWS, block_rows):
            shard_starts.append(row)
    shards = zip(shard_starts, [*shard_starts[1:], len(keyframes)], strict=True)
    block_starts = [np.arange(start, end, block_rows) for start, end in shards]
    row_offsets = np.concatenate([*block_starts, [len(keyframes)]])
    return BlockLayout(
        row_offsets,
        np.diff(row_offsets) * video.frame_bytes * CONCURRENT_WINDOW_COUNT,
        np.arange(len(block_starts)).repeat(list(map(len, block_starts))),
        max_open_shards=min(
            _MAX_OPEN_SHARDS, ceil_divide(DEFAULT_WINDOW_BYTES, _DECODER_FRAME_COUNT * video.frame_bytes)
        ),
        is_sequential=True,
    )
