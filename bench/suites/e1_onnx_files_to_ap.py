"""JPEG files to COCO AP with an ONNX model; the baseline is only the onnxruntime session, on ready batches"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import BenchmarkConfig
from bench.onnx_models import export_yolov3_tiny, get_yolox_path
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.runners.onnx_families import Family

TARGET = 0.85
READY_IMAGE_COUNT = 16


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    if config.is_selected(row := "YOLOX-Nano"):
        yield from _compare_model(config, row, get_yolox_path(config), "yolox", config.scale_count(310))
    if config.is_selected(row := "YOLOv3-tiny export"):
        with TemporaryDirectory() as directory:
            yield from _compare_model(config, row, export_yolov3_tiny(config, directory), None, config.scale_count(96))


def _compare_model(
    config: BenchmarkConfig, row: str, path: Path, family: Family | None, image_count: int
) -> list[Comparison]:
    detector = Detector.load(path, family=family, device="cpu", threads=config.threads)

    def open_frame() -> DataFrame:
        return DataFrame.from_coco(config.annotations, images=config.images).take(image_count)

    def evaluate_frame() -> str:
        return f"AP {detector.evaluate(open_frame()).ap:.4f}"

    images = config.load_letterboxed_images(READY_IMAGE_COUNT).transpose(0, 3, 1, 2)
    batches = np.divide(images, np.float32(1 if family == "yolox" else 255), order="C")[:, None]

    def create_task(intra_op_count: int, caller_count: int) -> Callable[[], str]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = intra_op_count
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = [{session.get_inputs()[0].name: batch} for batch in islice(cycle(batches), len(open_frame()))]

        def run_session() -> str:
            with ThreadPoolExecutor(caller_count) as pool:
                return f"{sum(map(len, pool.map(partial(session.run, None), inputs)))} outputs"

        return run_session

    settings = {
        f"{config.threads} intra-op threads": create_task(config.threads, 1),
        f"{config.threads} single-threaded callers": create_task(1, config.threads),
    }
    return run_comparison(
        evaluate_frame,
        [Baseline("Bare session", TARGET, settings)],
        item_count=len(open_frame()),
        rounds=config.rounds,
        describe_output=str,
        row=row,
    )
