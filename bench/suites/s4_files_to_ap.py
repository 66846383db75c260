"""JPEG files to COCO AP; the baseline is OpenCV, OpenVINO's default, torchvision's NMS and hotcoco"""

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.files_to_ap import compare_files_to_ap


def run(config: BenchmarkConfig) -> list[Comparison]:
    return compare_files_to_ap(config, config.annotations)
