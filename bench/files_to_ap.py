"""Compares `Detector.evaluate` with OpenCV, OpenVINO, torchvision's NMS and hotcoco."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import hotcoco
import numpy as np
import openvino as ov
import torch
from numpy.typing import NDArray
from torchvision.ops import batched_nms

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import SIZE, BenchmarkConfig, Images
from bench.loaders import limit_libraries_to_one_thread
from bench.openvino_baseline import Heads, compile_model, convert, get_precision, infer
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.inference.postprocessing import EVALUATE_DETECTIONS, EVALUATE_THRESHOLD, NMS_IOU

# The limit of torchvision's detectors. It speeds up the baseline's NMS, and the resulting AP is printed.
MAX_NMS_CANDIDATES = 1000

DetectionArrays = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
"""Boxes, scores and labels."""


def compare_files_to_ap(config: BenchmarkConfig, annotations: Path, row: str = "") -> list[Comparison]:
    detector = config.detector()
    pipeline, compiled = BaselinePipeline(detector), compile_model(convert(detector.module), config.threads)

    def run_candidate() -> tuple[float, float]:
        report = detector.evaluate(DataFrame.from_coco(annotations, images=config.images))
        return report.ap, report.ap50

    # Use more threads than inference streams, so that decoding overlaps inference.
    settings = {
        f"{get_precision(compiled)}, {threads} threads": partial(
            pipeline.evaluate, compiled, annotations, config.images, threads
        )
        for threads in (config.threads, 2 * config.threads)
    }
    return run_comparison(
        run_candidate,
        [Baseline("Threaded pipeline", 2.5, settings)],
        item_count=len(DataFrame.from_coco(annotations, images=config.images)),
        rounds=config.rounds,
        describe_output=lambda aps: f"AP {aps[0]:.4f}, AP50 {aps[1]:.4f}",
        row=row,
    )


class BaselinePipeline:
    """Each thread decodes a file and detects its objects, with libraries that release the GIL."""

    def __init__(self, detector: Detector, *, is_limited: bool = True) -> None:
        self._limits = (MAX_NMS_CANDIDATES, EVALUATE_DETECTIONS) if is_limited else (None, None)
        self._anchors = [np.array(head.anchors, np.float32)[list(head.mask)] for head in detector.network.heads]

    def evaluate(
        self, compiled: ov.CompiledModel, annotations: Path, images: Path, threads: int
    ) -> tuple[float, float]:
        truth, thread = hotcoco.COCO(annotations), threading.local()
        category_ids = np.array(sorted(truth.get_cat_ids()))

        def initialize_thread() -> None:
            thread.request = compiled.create_infer_request()

        def compute_result_rows(record: dict[str, Any]) -> NDArray[np.float64]:
            """Image id, x, y, width, height, score and category id."""
            corners, scores, labels = self.detect_objects(thread.request, str(images / record["file_name"]))
            ids, sizes = np.full(len(scores), record["id"]), corners[:, 1] - corners[:, 0]
            return np.column_stack([ids, corners[:, 0], sizes, scores, category_ids[labels]])

        with limit_libraries_to_one_thread(), ThreadPoolExecutor(threads, initializer=initialize_thread) as pool:
            results = np.concatenate(list(pool.map(compute_result_rows, truth.imgs.values())))

        evaluation = hotcoco.COCOeval(truth, truth.load_res(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()
        return float(evaluation.stats[0]), float(evaluation.stats[1])

    def detect_objects(self, request: ov.InferRequest, path: str) -> DetectionArrays:
        """Boxes are (n, 2, 2) corners in the source image's pixels."""
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        assert image is not None
        size = np.array(image.shape[1::-1])
        scaled_size = size * SIZE // size.max()
        offset = (SIZE - scaled_size) // 2
        canvas: Images = np.full((SIZE, SIZE, 3), 128, np.uint8)
        (left, top), (right, bottom) = offset, offset + scaled_size
        canvas[top:bottom, left:right] = cv2.resize(image, scaled_size.tolist())

        boxes, scores, labels = self.select_detections(infer(request, canvas))
        return np.clip((boxes.reshape(-1, 2, 2) - offset) * (size / scaled_size), 0, size), scores, labels

    def select_detections(self, heads: Heads) -> DetectionArrays:
        max_candidates, max_detections = self._limits
        boxes, scores = map(np.concatenate, zip(*map(_decode_head, heads, self._anchors, strict=True), strict=True))
        candidates = np.flatnonzero(scores > EVALUATE_THRESHOLD)
        if max_candidates and len(candidates) > max_candidates:
            candidates = candidates[np.argpartition(scores.take(candidates), -max_candidates)[-max_candidates:]]
        rows, labels = np.divmod(candidates, scores.shape[1])
        boxes, scores = boxes[rows], scores.take(candidates)
        kept_indices = batched_nms(*map(torch.from_numpy, (boxes, scores, labels)), NMS_IOU).numpy()[:max_detections]
        return boxes[kept_indices], scores[kept_indices], labels[kept_indices]


def _decode_head(head: NDArray[np.float32], anchors: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The xyxy boxes and class scores of only those predictions whose objectness passes the threshold."""
    cells = head.shape[-1]
    head = head.reshape(len(anchors), -1, cells, cells)
    anchor_indices, rows, columns = np.nonzero(head[:, 4] > np.log(EVALUATE_THRESHOLD / (1 - EVALUATE_THRESHOLD)))
    raw = head[anchor_indices, :, rows, columns]
    sigmoid = 1 / (1 + np.exp(-raw))
    centers = (sigmoid[:, :2] + np.stack([columns, rows], axis=1, dtype=np.float32)) * (SIZE / cells)
    half_sizes = np.exp(raw[:, 2:4]) * anchors[anchor_indices] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes]), sigmoid[:, 5:] * sigmoid[:, 4:5]
