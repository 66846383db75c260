"""COCO's results file: a list of `{"image_id", "category_id", "bbox", "score"}`."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.annotations import Annotations
from feedframe.detector.evaluation.shape_scoring import DetectionShapes, ShapeFields
from feedframe.ops.io.files import StrPath, write_atomically
from feedframe.ops.io.overwrite_protection import reject_unrecognized_file

ResultRows = NDArray[np.float64]
"""The detections of one image, one per row: x, y, width, height, score and the dataset's class index."""

SCORE = 4
LABEL = 5

WRITTEN_RESULTS = re.compile(rb'\[\n\{"image_id":[^\n]*,"category_id":')
"""Matches the start of what `write_results` writes. Darknet's files have a space after the comma."""


class ResultRecord(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float


def check_results_target(path: StrPath) -> None:
    reject_unrecognized_file(path, "results", b'[\n{"image_id":', b"[\n]\n")


def _add_shape(record: ResultRecord, fields: ShapeFields) -> dict[str, Any]:
    """A box that was derived from the shape is omitted, because readers would take the area from it."""
    omitted_keys = ("bbox", "area") if "area" in fields else ()
    return {key: value for key, value in (msgspec.structs.asdict(record) | fields).items() if key not in omitted_keys}


def write_results(
    path: StrPath, detections: Mapping[int, ResultRows], annotations: Annotations, shapes: Mapping[int, DetectionShapes]
) -> None:
    """Write `detections`, keyed by image index, with the image and category ids of `annotations`."""
    check_results_target(path)
    ids = annotations.list_image_ids()
    with write_atomically(path) as file:
        # Encode one record at a time to bound memory use.
        file.write(b"[")
        separator = b"\n"
        for image, rows in detections.items():
            for index, (x, y, width, height, score, label) in enumerate(rows.tolist()):
                record = ResultRecord(ids[image], annotations.category_ids[int(label)], (x, y, width, height), score)
                file.write(
                    separator + msgspec.json.encode(_add_shape(record, shapes[image][index]) if shapes else record)
                )
                separator = b",\n"
        file.write(b"\n]\n")
