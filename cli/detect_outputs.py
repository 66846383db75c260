"""Writes the output files of `feedframe detect`."""

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from feedframe.cli.model_options import get_provided_options
from feedframe.cli.paths import get_drawing_paths, get_mirrored_paths, prepare_outputs
from feedframe.dataframe.formats.writers import check_coco_target
from feedframe.detector import Detections
from feedframe.detector.inference.label_export import write_coco, write_yolo
from feedframe.ops.errors import InputError
from feedframe.ops.io.drawing_files import check_drawing_target, save_drawing
from feedframe.ops.io.files import write_atomically
from feedframe.ops.log import logger

_JPEG_QUALITY = 90


def get_draw_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_provided_options(arguments, "captions", "line_width", "font_size")


class DetectionWriter:
    """Checks all output paths for conflicts on construction, before any image is read."""

    def __init__(self, arguments: argparse.Namespace, images: list[str], model_files: Iterable[Path]) -> None:
        self._draw_options = get_draw_options(arguments)
        self._coco_path: Path | None = arguments.save_coco
        self._classes_path: Path | None = arguments.save_yolo and arguments.save_yolo / "classes.txt"
        should_draw = arguments.out or not (arguments.no_draw or self._coco_path or self._classes_path)
        drawings = get_drawing_paths(images, arguments.out) if should_draw else []
        mirrored_paths = get_mirrored_paths(images, arguments.save_yolo) if self._classes_path else []
        label_paths = [path.with_suffix(".txt") for path in mirrored_paths]
        yolo_files = [*label_paths, self._classes_path] if self._classes_path else []
        if existing := next(filter(os.path.lexists, yolo_files), None):
            raise InputError(f"{existing} exists and may contain labels; choose another directory for --save-yolo")
        prepare_outputs([*images, *model_files], [*drawings, *yolo_files, *filter(None, [self._coco_path])])
        for drawing in drawings:
            if not arguments.out or drawing != Path(arguments.out):
                check_drawing_target(drawing)
        if self._coco_path:
            check_coco_target(self._coco_path)
        self._drawing_paths = dict(zip(images, drawings, strict=False))
        self._label_paths = dict(zip(images, label_paths, strict=False))
        self._detections_by_image: dict[str, Detections] = {}

    def write_image_files(self, image: str, detections: Detections) -> Detections:
        """Write the drawing and the labels of one image. Safe to call from any thread or rank, in any order."""
        if target := self._drawing_paths.get(image):
            save_drawing(detections.draw(image, **self._draw_options), target, quality=_JPEG_QUALITY)
        if target := self._label_paths.get(image):
            write_yolo(target, detections)
        return detections

    def collect_detections(self, image: str, detections: Detections) -> None:
        """Retain `detections` for `write_shared_files`."""
        if self._coco_path:
            self._detections_by_image[image] = detections

    def write_shared_files(self, class_names: Sequence[str]) -> None:
        if drawings := list(self._drawing_paths.values()):
            logger.info("Drew %s%s", drawings[0], f" and {len(drawings) - 1} more" if len(drawings) > 1 else "")
        if self._classes_path:
            with write_atomically(self._classes_path) as file:
                file.write("".join(f"{name}\n" for name in class_names).encode())
            logger.info("Wrote YOLO labels to %s", self._classes_path.parent)
        if self._coco_path:
            directory = self._coco_path.resolve().parent
            paths = [Path(os.path.relpath(image, directory)).as_posix() for image in self._detections_by_image]
            write_coco(self._coco_path, dict(zip(paths, self._detections_by_image.values(), strict=True)), class_names)
            logger.info("Wrote %s", self._coco_path)
