"""Loading, preprocessing, NMS and scoring around an ONNX model; the baseline is Ultralytics' val on the same file"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import onnxruntime

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import SIZE, BenchmarkConfig
from bench.onnx_models import write_ultralytics_layout
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.inference.postprocessing import EVALUATE_DETECTIONS, EVALUATE_THRESHOLD, NMS_IOU


def run(config: BenchmarkConfig) -> list[Comparison]:
    with TemporaryDirectory() as directory, _replay_session_outputs():
        os.environ.update(
            YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=directory
        )
        from ultralytics import YOLO

        model_path, dataset = write_ultralytics_layout(config, directory), Path(directory) / "dataset"
        frame = DataFrame.from_coco(config.annotations, images=config.images).take(config.scale_count(310))
        frame.to_yolo(dataset, split="val")
        data_path = dataset / "data.yaml"
        data_path.write_text(f"{data_path.read_text()}train: images/val\n")  # Ultralytics requires both splits.

        def evaluate_with_feedframe() -> float:
            detector = Detector.load(model_path, device="cpu", threads=config.threads)
            rows = DataFrame.from_annotations(data_path, "val")
            return detector.evaluate(rows, max_detections=EVALUATE_DETECTIONS).ap

        def evaluate_with_ultralytics() -> float:
            limits = {"conf": EVALUATE_THRESHOLD, "iou": NMS_IOU, "max_det": EVALUATE_DETECTIONS}
            validate = partial(YOLO(model_path).val, imgsz=SIZE, device="cpu", plots=False, project=directory)
            return float(validate(data=data_path, verbose=False, **limits).box.map)

        return run_comparison(
            evaluate_with_feedframe,
            [Baseline("Ultralytics", 2, {"val without plots": evaluate_with_ultralytics})],
            item_count=len(frame),
            rounds=config.rounds,
            describe_output=lambda ap: f"AP {ap:.4f}",
        )


@contextmanager
def _replay_session_outputs() -> Iterator[None]:
    """Remove the session's time from both sides: an input runs once, in the warm-up, and is then looked up."""
    run_session = onnxruntime.InferenceSession.run
    outputs_by_sample: dict[bytes, list[Any]] = {}

    def replay_outputs(session: Any, names: list[str], inputs: dict[str, Any]) -> list[Any]:
        if (sample := inputs["images"][..., ::29, ::29].tobytes()) not in outputs_by_sample:
            outputs_by_sample[sample] = run_session(session, names, inputs)
        return [output.copy() for output in outputs_by_sample[sample]]  # Ultralytics modifies its outputs.

    with patch.object(onnxruntime.InferenceSession, "run", replay_outputs):
        yield
