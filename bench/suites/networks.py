"""The heads of every network in models/, at its own size, with seeded weights where there are none"""

from collections.abc import Iterator
from pathlib import Path

from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.heads import BATCH_SIZE, compare_heads, create_torch_baseline
from bench.models import count_multiply_adds, load_or_create_model
from bench.openvino_baseline import convert, create_throughput_tasks
from feedframe.detector import Detector

IS_SLOW = True
TARGET = 1.5
PRECISIONS = {"fp32": ("fp32", {"INFERENCE_PRECISION_HINT": "f32"}), "default": ("auto", {})}
MULTIPLY_ADDS_PER_THREAD = 30e9
MAX_IMAGES_PER_THREAD = 16


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    for cfg in sorted(config.weights.parent.glob("*.cfg")):
        if labels := [label for label in PRECISIONS if config.is_selected(f"{cfg.name} {label}")]:
            yield from _compare_network(config, cfg, labels)


def _compare_network(config: BenchmarkConfig, cfg: Path, labels: list[str]) -> Iterator[Comparison]:
    model = load_or_create_model(config, cfg)
    images_per_thread = min(MAX_IMAGES_PER_THREAD, int(MULTIPLY_ADDS_PER_THREAD / count_multiply_adds(model.network)))
    images = config.load_letterboxed_images(
        config.scale_count(images_per_thread) * config.threads, model.network.input[1:]
    )
    torch_detector = Detector(model, backend="torch", threads=config.threads)
    converted = convert(torch_detector.module)
    for label in labels:
        precision, options = PRECISIONS[label]
        settings = create_throughput_tasks(converted, images, config.threads, **options)
        baselines = [Baseline("OpenVINO", TARGET if label == "default" else 1, settings)]
        if precision == "fp32":  # The torch backend supports only float32 on a CPU.
            baselines.append(create_torch_baseline(torch_detector, images, 1))
        detector = Detector(model, backend="cpu", precision=precision, threads=config.threads)
        yield from compare_heads(
            detector, baselines, images, batch=BATCH_SIZE, rounds=config.rounds, row=f"{cfg.name} {label}"
        )
        del detector, baselines, settings  # Large networks should not be in memory twice.
