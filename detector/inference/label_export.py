"""Writes detections as datasets, for labeling tools and for training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.formats import writers
from feedframe.dataframe.formats.files import pack_paths
from feedframe.dataframe.values.annotations import Annotations, compute_box_areas
from feedframe.dataframe.values.column_values import compute_offsets
from feedframe.detector.inference.detections import Detections
from feedframe.ops.io.files import write_atomically


def write_coco(path: Path, detections_by_path: Mapping[str, Detections], names: Sequence[str]) -> None:
    """Write a COCO dataset with scores and 1-based ids. The image paths are relative to the directory of `path`."""
    annotations, scores = _build_annotations(path.resolve().parent, detections_by_path, names)
    writers.write_coco(annotations, path, scores)


def write_yolo(path: Path, detections: Detections) -> None:
    """Write one line per object: its label, then its center and size as fractions of the image size."""
    annotations, _ = _build_annotations(Path(), {"unnamed": detections}, names=())
    with write_atomically(path) as file:
        file.write(writers.format_yolo_labels(annotations)[0].encode())


def _build_annotations(
    directory: Path, detections_by_path: Mapping[str, Detections], names: Sequence[str]
) -> tuple[Annotations, NDArray[np.float32]]:
    """Return the annotations and their scores. Empty boxes, which lay in the letterbox padding, are dropped."""
    images = list(detections_by_path.values())
    boxes = np.concatenate([image.boxes for image in images], dtype=np.float64).round(2)
    has_area = compute_box_areas(boxes) > 0
    annotations = Annotations(
        origin=directory,
        classes=tuple(names),
        category_ids=tuple(range(1, len(names) + 1)),
        paths=pack_paths([str(directory / name) for name in detections_by_path]),
        image_ids=np.arange(1, len(images) + 1),
        sizes=np.array([image.image_size for image in images], np.int64),
        offsets=compute_offsets(has_area.tolist())[compute_offsets(list(map(len, images)))],
        boxes=boxes[has_area],
        labels=np.concatenate([image.labels for image in images])[has_area],
        area=compute_box_areas(boxes[has_area]).round(4),
        crowd=np.zeros(np.count_nonzero(has_area), bool),
        difficult=np.zeros(np.count_nonzero(has_area), bool),
        image_directory=directory,
    )
    return annotations, np.concatenate([image.scores for image in images])[has_area]
