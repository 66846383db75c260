"""YOLOv3-tiny in the default precision, on cases that differ from S1 or S4 in one parameter"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import SIZE, BenchmarkConfig, write_coco_subset
from bench.files_to_ap import BaselinePipeline, compare_files_to_ap
from bench.heads import BATCH_SIZE, compare_heads
from bench.models import create_seeded_model
from bench.openvino_baseline import (
    LATENCY,
    compile_model,
    convert,
    create_latency_tasks,
    create_throughput_tasks,
    get_precision,
)
from feedframe.dataframe import DataFrame
from feedframe.detector import Detections, Detector
from feedframe.detector.inference.postprocessing import EVALUATE_DETECTIONS, EVALUATE_THRESHOLD
from feedframe.detector.models.yolov3_tiny import build_yolov3_tiny_cfg

IMAGE_COUNT = 32


@dataclass(frozen=True)
class Variant:
    batch: int = BATCH_SIZE
    size: int | tuple[int, int] = SIZE
    classes: int | None = None
    threads: int | None = None
    target: float = 2


VARIANTS = {
    "batch 1": Variant(batch=1, target=1.3),
    "batch 3": Variant(batch=3),
    "batch 8": Variant(batch=8),
    "batch 64": Variant(batch=64),
    "input 320": Variant(size=320),
    "input 608": Variant(size=608),
    "input 640x384": Variant(size=(384, 640)),
    "one class": Variant(classes=1),
    "one thread": Variant(threads=1),
}


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    for row, variant in VARIANTS.items():
        if config.is_selected(row):
            yield from _compare_variant(replace(config, threads=variant.threads or config.threads), row, variant)
    if config.is_selected(row := "portrait files to AP"):
        with tempfile.TemporaryDirectory() as directory:
            file = write_coco_subset(
                config, lambda record: record["height"] > record["width"], Path(directory) / "tall.json"
            )
            yield from compare_files_to_ap(config, file, row)
    dataset = json.loads(config.annotations.read_bytes())
    [(crowded_id, _)] = Counter(record["image_id"] for record in dataset["annotations"]).most_common(1)
    image = next(config.images / record["file_name"] for record in dataset["images"] if record["id"] == crowded_id)
    for row, is_limited in (("crowded, best 100", True), ("crowded, all", False)):
        if config.is_selected(row):
            yield from _compare_crowded(config, row, str(image), is_limited)


def _compare_variant(config: BenchmarkConfig, row: str, variant: Variant) -> list[Comparison]:
    if variant.classes:
        model = create_seeded_model(config, build_yolov3_tiny_cfg(variant.classes))
        detector = Detector(model, backend="cpu", threads=config.threads)
    else:
        detector = config.detector(size=variant.size)
    images = config.load_letterboxed_images(
        variant.batch * config.scale_count(IMAGE_COUNT // variant.batch), detector.network.input[1:]
    )
    converted = convert(detector.module)
    if variant.batch < BATCH_SIZE:
        settings = create_latency_tasks(converted, images, config.threads, variant.batch)
    else:
        settings = create_throughput_tasks(converted, images, config.threads)
    baseline = Baseline("OpenVINO default", variant.target, settings)
    return compare_heads(detector, [baseline], images, batch=variant.batch, rounds=config.rounds, row=row)


def _compare_crowded(config: BenchmarkConfig, row: str, image: str, is_limited: bool) -> Iterator[Comparison]:
    """Use the image with the most objects, at the evaluation threshold."""
    detector = config.detector()
    options: dict[str, Any] = {
        "threshold": EVALUATE_THRESHOLD,
        "max_detections": EVALUATE_DETECTIONS if is_limited else None,
    }
    pipeline = BaselinePipeline(detector, is_limited=is_limited)
    compiled = compile_model(convert(detector.module), config.threads, 1, **LATENCY)
    batch = detector.prepare(DataFrame({"path": [image]})).batch(1)[0]
    heads = detector.heads(batch["image"])
    planar = [head[0].contiguous().numpy() for head in heads]  # OpenVINO's output layout.
    detect = partial(pipeline.detect_objects, compiled.create_infer_request(), image)
    stages: dict[str, tuple[Any, Baseline[Any]]] = {
        "file to boxes": (
            partial(detector.detect, image, **options),
            Baseline("OpenCV, OpenVINO, torchvision", 1.3, {get_precision(compiled): detect}),
        ),
        "decode + NMS": (
            lambda: detector.postprocess(heads, batch, **options)[0],
            Baseline("NumPy, torchvision", 1, {"batched_nms": partial(pipeline.select_detections, planar)}),
        ),
    }
    for stage, (candidate, baseline) in stages.items():
        yield from run_comparison(
            candidate,
            [baseline],
            item_count=1,
            rounds=config.rounds,
            describe_output=_describe_detections,
            row=f"{row}: {stage}",
            min_seconds=0.1,
        )


def _describe_detections(detections: Any) -> str:
    scores = detections.scores if isinstance(detections, Detections) else detections[1]
    return f"{len(scores)} boxes, scores sum to {scores.sum():.1f}"
