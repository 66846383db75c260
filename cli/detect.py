"""Detect objects in images or videos, and print and draw the detections."""

import argparse
import hashlib
import json
import sys
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedframe.cli.model_options import (
    add_model_options,
    get_provided_options,
    get_tile_options,
    join_process_group,
    load_detector,
)
from feedframe.ops.errors import InputError

if TYPE_CHECKING:
    from feedframe.cli.detect_outputs import DetectionWriter
    from feedframe.detector import Detections, Detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE", help="an image, a video, a directory of images or a quoted glob")
    add("-i", "--inp", action="append", default=[], metavar="IMAGE", help="equivalent to IMAGE, for ggml compatibility")
    add("-th", "--thresh", "--threshold", dest="threshold", type=float, help="score threshold (default: 0.5)")
    add("--classes", type=parse_classes, metavar="A,B", help="keep only these classes, by name or index")
    add("--json", action="store_true", help="print one JSON line per image or video frame")
    add("--stride", type=int, default=1, metavar="N", help="process every N-th frame of a video (default: 1)")
    add("--layers", action="store_true", help="print the network's layers first")
    file_group = parser.add_argument_group("files")
    drawing_group = file_group.add_mutually_exclusive_group()
    drawing_group.add_argument("-o", "--out", help="output path (default: predictions.jpg, .mp4, or predictions/)")
    drawing_group.add_argument("--no-draw", action="store_true", help="do not write drawings")
    file_group.add_argument("--save-coco", type=Path, metavar="FILE", help="write COCO JSON instead of drawing")
    file_group.add_argument("--save-yolo", type=Path, metavar="DIR", help="write YOLO text instead of drawing")
    add = parser.add_argument_group("drawing").add_argument
    add("--captions", choices=("auto", "all", "none"), help="auto, the default, omits those that would hide an object")
    add("--line-width", type=int, metavar="PIXELS", help="the width of boxes' lines (default: scaled to each box)")
    add("--font-size", type=int, metavar="PIXELS", help="the size of captions (default: scaled to the boxes)")
    add_model_options(parser)


def parse_classes(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.cli.paths import expand_images
    from feedframe.detector import ranks
    from feedframe.ops.codecs.video_index import VIDEO_SUFFIXES

    image_paths = expand_images([*arguments.images, *arguments.inp])
    if not image_paths and not arguments.layers:
        raise InputError("specify an image, a directory or a glob, for example: feedframe detect dog.jpg")
    video_paths = [path for path in image_paths if path.lower().endswith(VIDEO_SUFFIXES)]
    if 0 < len(video_paths) < len(image_paths):
        raise InputError(f"{video_paths[0]} is a video; run separate commands for videos and for images")
    with join_process_group(arguments):
        detector = load_detector(arguments)
        if arguments.layers and ranks.is_first():
            print(detector.layer_table(), file=sys.stderr if arguments.json else sys.stdout)
        if video_paths:
            from feedframe.cli.detect_videos import detect_videos

            detect_videos(detector, arguments, video_paths, _get_detection_options(arguments))
        elif image_paths:
            _detect_and_report(detector, arguments, image_paths)


def _get_detection_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_provided_options(arguments, "threshold", "classes") | get_tile_options(arguments)


def _detect_and_report(detector: "Detector", arguments: argparse.Namespace, image_paths: list[str]) -> None:
    from tqdm import tqdm

    from feedframe.cli.detect_outputs import DetectionWriter
    from feedframe.detector import ranks

    writer = DetectionWriter(arguments, image_paths, detector.files)
    # This collective is also a barrier: no rank writes a file before all ranks have checked that it is absent.
    if len(set(ranks.all_gather_object(hashlib.sha256(json.dumps(image_paths).encode()).digest()))) > 1:
        raise InputError("the ranks found different images; the image paths must be identical on every machine")
    results = ranks.gather_in_frame_order(_detect_images(detector, arguments, image_paths, writer))
    if not ranks.is_first():
        deque(results, maxlen=0)
        return
    with tqdm(results, total=len(image_paths), unit="image", leave=False, disable=None) as progress:
        for image_path, detections in zip(image_paths, progress, strict=True):
            writer.collect_detections(image_path, detections)
            progress.write(_format_detections(image_path, detections, as_json=arguments.json))
    writer.write_shared_files(detector.names)


def _detect_images(
    detector: "Detector", arguments: argparse.Namespace, image_paths: list[str], writer: "DetectionWriter"
) -> "Iterable[Detections]":
    """Return the detections of this rank's images."""
    from feedframe.dataframe import DataFrame
    from feedframe.detector import ranks

    options = _get_detection_options(arguments)
    # A frame would process a single image on one worker, whereas `detect` uses all cores.
    if len(image_paths) == ranks.get_group_size() == 1:
        return [writer.write_image_files(image_paths[0], detector.detect(image_paths[0], **options))]
    frame = DataFrame({"path": image_paths}).shard()
    frame = detector.predict(frame, batch_size=arguments.batch_size, **options)
    frame = frame.map(writer.write_image_files, "path", "detections", into="written")
    return (row["written"] for row in frame.select("written"))


def _format_detections(image_path: str, detections: "Detections", *, as_json: bool) -> str:
    if as_json:
        return json.dumps({"path": image_path, "detections": detections.to_list()})
    return "\n  ".join([image_path, *(detections.lines() or ["no detections"])])
