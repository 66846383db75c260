"""YOLOv3-tiny heads at 416, one image at a time, default precision"""

from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.heads import IMAGE_COUNT, compare_heads
from bench.openvino_baseline import convert, create_latency_tasks


def run(config: BenchmarkConfig) -> list[Comparison]:
    detector, images = config.detector(), config.load_letterboxed_images(IMAGE_COUNT)
    baseline = Baseline("OpenVINO", 2, create_latency_tasks(convert(detector.module), images, config.threads, 1))
    return compare_heads(detector, [baseline], images, batch=1, rounds=config.rounds)
