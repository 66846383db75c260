"""Tiles of a 24-megapixel JPEG with YOLOv3-tiny; the baseline is SAHI on onnxruntime with Feedframe's export"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import onnxruntime
from PIL import Image
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from bench.comparison import NO_TARGET, Baseline, Comparison, run_comparison
from bench.config import SIZE, BenchmarkConfig
from bench.onnx_models import export_yolov3_tiny
from feedframe.detector import Detector
from feedframe.detector.inference.postprocessing import NMS_IOU

TILE = 640
THRESHOLD = 0.25
COLUMN_COUNT = 10
ROW_COUNT = 6


class SahiModel(DetectionModel):  # type: ignore[misc]
    """The export, with OpenCV's resizing and NMS."""

    def __init__(self, path: Path, thread_count: int) -> None:
        super().__init__(confidence_threshold=THRESHOLD, device="cpu", load_at_init=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def perform_inference(self, image: Any) -> None:
        size = np.array(image.shape[1::-1])
        scaled_size = size * SIZE // size.max()
        (left, top), (right, bottom) = offset, _ = (SIZE - scaled_size) // 2, (SIZE + scaled_size) // 2
        canvas = np.full((SIZE, SIZE, 3), 128, np.uint8)
        canvas[top:bottom, left:right] = cv2.resize(image, scaled_size.tolist())
        rows = self._session.run(None, {"input": cv2.dnn.blobFromImage(canvas, 1 / 255)})[0][0]
        rows = rows[(rows[:, 4] > THRESHOLD) & (rows[:, 5] >= 0)]
        boxes = np.clip((rows[:, :4].reshape(-1, 2, 2) - offset) * (size / scaled_size), 0, size).reshape(-1, 4)
        rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
        scores, labels = rows[:, 4].tolist(), rows[:, 5].astype(int).tolist()
        retained = cv2.dnn.NMSBoxesBatched(rectangles, scores, labels, THRESHOLD, NMS_IOU)
        self._original_predictions = [(boxes[index].tolist(), labels[index], scores[index]) for index in retained]

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        shift, full_shape = (np.ravel(values).tolist() for values in (shift_amount_list, full_shape_list))
        create_prediction = partial(ObjectPrediction, shift_amount=shift, full_shape=full_shape)
        self._object_prediction_list_per_image = [
            [
                create_prediction(bbox=box, category_id=label, category_name=str(label), score=score)
                for box, label, score in self._original_predictions
            ]
        ]


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    with TemporaryDirectory() as directory:
        image_path, model_path = _write_collage(config, directory), export_yolov3_tiny(config, directory)
        model = SahiModel(model_path, config.threads)

        def count_with_sahi() -> int:
            result = get_sliced_prediction(image_path, model, slice_height=TILE, slice_width=TILE, verbose=0)
            return len(result.object_prediction_list)

        def count_with_feedframe(detector: Detector) -> int:
            return len(detector.detect(image_path, THRESHOLD, tile=TILE))

        exported_detector = Detector.load(model_path, device="cpu", threads=config.threads)
        # With the same file on both sides, over 95% of Feedframe's time is in onnxruntime, so the ratio is near 1.
        for row, detector, target in (
            ("darknet weights on Feedframe's kernels", config.detector(), 2),
            ("the same ONNX file on both sides", exported_detector, NO_TARGET),
        ):
            if config.is_selected(row):
                yield from run_comparison(
                    partial(count_with_feedframe, detector),
                    [Baseline("SAHI", target, {f"{config.threads} intra-op threads": count_with_sahi})],
                    item_count=1,
                    rounds=config.rounds,
                    describe_output=lambda count: f"{count} objects",
                    row=row,
                )


def _write_collage(config: BenchmarkConfig, directory: str) -> str:
    """Paste COCO images on a grid, which is 6400 x 3840 at scale 1."""
    row_count = config.scale_count(ROW_COUNT)
    canvas = Image.new("RGB", (COLUMN_COUNT * TILE, row_count * TILE), "gray")
    for index, path in enumerate(config.list_image_paths(row_count * COLUMN_COUNT)):
        with Image.open(path) as image:
            canvas.paste(image, (index % COLUMN_COUNT * TILE, index // COLUMN_COUNT * TILE))
    canvas.save(output_path := f"{directory}/collage.jpg", quality=92)
    return output_path
