"""Runs `feedframe detect` on videos."""

import argparse
import json
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from feedframe.cli.detect_outputs import get_draw_options
from feedframe.cli.paths import get_drawing_paths, prepare_outputs
from feedframe.dataframe import DataFrame
from feedframe.dataframe.sources.videos import MAX_STRIDE, build_plan_from_videos
from feedframe.dataframe.values.row import Row
from feedframe.detector import Detections, Detector, ranks
from feedframe.ops.codecs.video_encoder import OUTPUT_SUFFIXES, check_video_target, write_video
from feedframe.ops.codecs.video_index import VideoIndex, index_video
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger
from feedframe.ops.validation import require_integer


def detect_videos(
    detector: Detector, arguments: argparse.Namespace, paths: list[str], options: Mapping[str, Any]
) -> None:
    """`options` are passed to `Detector.predict`."""
    if arguments.save_coco or arguments.save_yolo:
        raise InputError("--save-coco and --save-yolo label image files; for the detections of a video, use --json")
    if ranks.get_group_size() > 1:
        raise InputError("a video is processed by one rank; run feedframe detect without a launcher")
    should_draw = arguments.out or not (arguments.no_draw or arguments.json)
    targets = get_drawing_paths(paths, arguments.out, OUTPUT_SUFFIXES) if should_draw else []
    videos = list(map(index_video, paths))
    prepare_outputs([*paths, *detector.files], targets)
    for target in targets:
        if not arguments.out or target != Path(arguments.out):
            check_video_target(target)
    stride = require_integer("--stride", arguments.stride, maximum=MAX_STRIDE)
    for index, video in enumerate(videos):
        frame = DataFrame.from_plan(build_plan_from_videos([video], stride, 0, f"from_videos({video.path!r})"))
        frame = detector.predict(frame, batch_size=arguments.batch_size, **options)
        if targets:
            frame = frame.map(
                partial(_draw_frame, **get_draw_options(arguments)), "image", "detections", into="drawing"
            )
        _write_results(frame, video, stride, targets[index] if targets else None, as_json=arguments.json)


def _draw_frame(image: NDArray[np.uint8], detections: Detections, **options: Any) -> NDArray[np.uint8]:
    # The default font size depends on the boxes, so it would change from frame to frame.
    options.setdefault("font_size", max(11, max(image.shape) // 80))
    return np.asarray(detections.draw(image, **options))


def _write_results(frame: DataFrame, video: VideoIndex, stride: int, target: Path | None, *, as_json: bool) -> None:
    frame, detection_count = frame.drop("image"), 0
    with (
        write_video(target, video, stride) if target else nullcontext() as write_frame,
        tqdm(desc=Path(video.path).name, total=len(frame), unit="frame", leave=False, disable=None) as progress,
    ):
        for row in frame:
            detection_count += len(row["detections"])
            if write_frame:
                write_frame(row["drawing"], row["frame_index"])
            if as_json or not target:
                progress.write(_format_row(row, as_json=as_json))
            progress.update()
    if target:
        logger.info("Drew %s: %d detections in %d frames", target, detection_count, len(frame))


def _format_row(row: Row, *, as_json: bool) -> str:
    path, index, timestamp, detections = (
        row["path"],
        int(row["frame_index"]),
        float(row["timestamp"]),
        row["detections"],
    )
    if as_json:
        return json.dumps(
            {"path": path, "frame_index": index, "timestamp": timestamp, "detections": detections.to_list()}
        )
    return "\n  ".join([f"{path}, frame {index} at {timestamp:.3f} s", *(detections.lines() or ["no detections"])])
