"""YOLOv3-tiny heads at 416, in batches, default precision"""

import nncf

from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.heads import BATCH_SIZE, IMAGE_COUNT, compare_heads
from bench.openvino_baseline import convert, create_throughput_tasks

CALIBRATION_IMAGE_COUNT = 32


def run(config: BenchmarkConfig) -> list[Comparison]:
    detector, images = config.detector(), config.load_letterboxed_images(IMAGE_COUNT)
    model = convert(detector.module)
    calibration = nncf.Dataset([image[None] for image in images[:CALIBRATION_IMAGE_COUNT]])
    quantized = nncf.quantize(model.clone(), calibration, subset_size=CALIBRATION_IMAGE_COUNT)
    baselines = [
        Baseline("OpenVINO default", 2.5, create_throughput_tasks(model, images, config.threads)),
        Baseline("OpenVINO int8", 1, create_throughput_tasks(quantized, images, config.threads)),
    ]
    return compare_heads(detector, baselines, images, batch=BATCH_SIZE, rounds=config.rounds)
