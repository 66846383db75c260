"""YOLOv3-tiny heads at 416, in batches, float32"""

from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.heads import BATCH_SIZE, IMAGE_COUNT, compare_heads
from bench.openvino_baseline import convert, create_throughput_tasks


def run(config: BenchmarkConfig) -> list[Comparison]:
    detector, images = config.detector("fp32"), config.load_letterboxed_images(IMAGE_COUNT)
    settings = create_throughput_tasks(convert(detector.module), images, config.threads, INFERENCE_PRECISION_HINT="f32")
    return compare_heads(
        detector, [Baseline("OpenVINO", 2.2, settings)], images, batch=BATCH_SIZE, rounds=config.rounds
    )
