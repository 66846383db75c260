"""`Detector` and `Evaluator`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.baseline_commands import OpenCvYolo, score
from bench.classification import decode_with_opencv
from bench.config import SIZE
from bench.files_to_ap import BaselinePipeline
from bench.operations.case import BenchmarkCase, BenchmarkInputs, CaseTable
from feedframe.dataframe import DataFrame
from feedframe.detector import Detections, Detector, Evaluator
from feedframe.detector.inference.postprocessing import EVALUATE_DETECTIONS, EVALUATE_THRESHOLD
from feedframe.detector.network.graph import Network


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    factories: dict[str, Callable[[BenchmarkInputs], BenchmarkCase]] = {
        "Detector.detect": _create_detect_case,
        "Detector.stream": _create_stream_case,
        "Detector.predict": _create_predict_case,
        "Detector.postprocess": _create_postprocess_case,
        "Detector.decode": _create_decode_case,
        "Detector.load, first boxes": _create_load_case,
        "Detector.save, GGUF": partial(_create_save_case, suffix=".gguf"),
        "Detector.save, darknet": partial(_create_save_case, suffix=".weights"),
        "Evaluator": _create_evaluator_case,
    }
    return {name: partial(create, inputs) for name, create in factories.items()}


def prepare_opencv_files(inputs: BenchmarkInputs) -> tuple[Path, Path]:
    """YOLOv3-tiny's cfg, with Feedframe's mask and without OpenCV's own threshold, and its weights."""
    text = inputs.config.weights.with_suffix(".cfg").read_text().replace("mask = 0,1,2", "mask = 1,2,3")
    (cfg := inputs.directory / "opencv.cfg").write_text(text.replace("[yolo]", "[yolo]\nthresh=0"))
    return cfg, inputs.config.weights


def get_model_files(inputs: BenchmarkInputs) -> tuple[Path, Path]:
    """The cfg and weights of a small or a large model."""
    weights = inputs.select_by_size(inputs.config.weights.with_name("yolo-fastest-1.1.weights"), inputs.config.weights)
    return weights.with_suffix(".cfg"), weights


def format_file_size(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:.2g} MB"


def _describe_box_count(results: list[Any]) -> str:
    return f"{sum(len(values if isinstance(values, Detections) else values[0]) for values in results)} boxes"


def _load_sample_image(inputs: BenchmarkInputs) -> Any:
    return decode_with_opencv(str(inputs.config.data / "darknet-photos" / "dog.jpg"))


def _create_detect_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    image = np.ascontiguousarray(
        inputs.select_by_size(
            _load_sample_image(inputs)[::2, ::2], _load_sample_image(inputs).repeat(4, 0).repeat(4, 1)
        )
    )
    baseline = OpenCvYolo(*prepare_opencv_files(inputs))
    return BenchmarkCase(
        lambda: [inputs.detector.detect(image)], {"OpenCV dnn": lambda: [baseline.detect(image)]}, _describe_box_count
    )


def _create_stream_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    images, baseline = (
        list(map(decode_with_opencv, inputs.config.list_image_paths(inputs.select_by_size(2, 8)))),
        OpenCvYolo(*prepare_opencv_files(inputs)),
    )
    return BenchmarkCase(
        lambda: list(inputs.detector.stream(images)),
        {"OpenCV dnn": lambda: list(map(baseline.detect, images))},
        _describe_box_count,
    )


def _create_predict_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    paths, baseline = (
        inputs.config.list_image_paths(inputs.select_by_size(2, 16)),
        OpenCvYolo(*prepare_opencv_files(inputs)),
    )
    return BenchmarkCase(
        lambda: [row["detections"] for row in inputs.detector.predict(DataFrame({"path": paths}))],
        {"OpenCV dnn": lambda: [baseline.detect(decode_with_opencv(path)) for path in paths]},
        _describe_box_count,
    )


def _compute_heads(inputs: BenchmarkInputs) -> tuple[list[torch.Tensor], Any]:
    count = inputs.select_by_size(1, 32)
    batch = inputs.detector.prepare(DataFrame({"path": inputs.config.list_image_paths(count)})).batch(count)[0]
    return inputs.detector.heads(batch["image"]), batch


def _create_postprocess_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    (heads, batch), baseline = _compute_heads(inputs), BaselinePipeline(inputs.detector)
    by_image = [list(values) for values in zip(*(head.contiguous().numpy() for head in heads), strict=True)]
    run_candidate = partial(
        inputs.detector.postprocess, heads, batch, EVALUATE_THRESHOLD, max_detections=EVALUATE_DETECTIONS
    )
    return BenchmarkCase(
        run_candidate,
        {"NumPy, torchvision": lambda: list(map(baseline.select_detections, by_image))},
        _describe_box_count,
    )


def _create_decode_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    heads, _ = _compute_heads(inputs)
    layouts = {"torch": heads, "torch, planar": [head.contiguous() for head in heads]}
    baselines = {name: partial(_decode_in_torch, values, inputs.detector.network) for name, values in layouts.items()}
    return BenchmarkCase(partial(inputs.detector.decode, heads), baselines)


def _decode_in_torch(heads: list[torch.Tensor], network: Network) -> torch.Tensor:
    rows = []
    for raw, head in zip(heads, network.heads, strict=True):
        cells, anchors = raw.shape[-1], torch.tensor(head.anchors)[list(head.mask), :, None, None]
        raw = torch.unflatten(raw, 1, (len(anchors), -1))
        grid = torch.stack(torch.meshgrid(torch.arange(cells), torch.arange(cells), indexing="xy"))
        centers, half_sizes = ((raw[:, :, :2].sigmoid() + grid) * (SIZE / cells), raw[:, :, 2:4].exp() * anchors / 2)
        best_logits, labels = raw[:, :, 5:].max(2, keepdim=True)
        fields = [centers - half_sizes, centers + half_sizes, best_logits.sigmoid() * raw[:, :, 4:5].sigmoid(), labels]
        rows.append(torch.cat(fields, 2).permute(0, 1, 3, 4, 2).flatten(1, 3))
    return torch.cat(rows, 1)


def _create_load_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    """OpenCV prepares its weights at the first image, so both implementations detect once."""
    (cfg, weights), image = get_model_files(inputs), _load_sample_image(inputs)
    run_candidate = partial(Detector.load, weights, cfg, size=SIZE, device="cpu", threads=inputs.config.threads)
    return BenchmarkCase(
        lambda: [run_candidate().detect(image)],
        {"OpenCV dnn": lambda: [OpenCvYolo(cfg, weights).detect(image)]},
        _describe_box_count,
    )


def _create_save_case(inputs: BenchmarkInputs, suffix: str) -> BenchmarkCase:
    _, weights = get_model_files(inputs)
    detector, state = (Detector.load(weights, device="cpu"), Detector.load(weights, device="cpu").module.state_dict())

    def run_baseline() -> Path:
        torch.save(state, file := inputs.directory / "saved.pt")
        return file

    return BenchmarkCase(
        lambda: detector.save(inputs.directory / f"saved{suffix}")[0], {"torch.save": run_baseline}, format_file_size
    )


def _create_evaluator_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    results = inputs.detector.predict(inputs.coco, EVALUATE_THRESHOLD, max_detections=EVALUATE_DETECTIONS)
    rows, results = list(results.select("image_id", "detections")), json.loads(inputs.results.read_bytes())

    def run_candidate() -> float:
        evaluator = Evaluator(DataFrame.from_coco(inputs.annotations, inputs.config.images), inputs.detector.names)
        fields = ([getattr(row["detections"], name) for row in rows] for name in ("boxes", "scores", "labels"))
        evaluator.update([row["image_id"] for row in rows], *fields)
        return evaluator.compute().ap

    baselines = {"pycocotools": lambda: score(inputs.annotations, results)["ap"]}
    return BenchmarkCase(run_candidate, baselines, lambda ap: f"AP {ap:.4f}", is_slow=True)
