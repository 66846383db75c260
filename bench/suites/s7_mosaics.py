"""Mosaic batches with boxes from JPEG files: 416, affine, HSV, flip, uint8"""

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.mosaics import compare_mosaics

ROWS_PER_THREAD = 384
# Each Ultralytics worker caches its last 256 images, which must be a small fraction of the dataset.
FILE_COUNT = 5000


def run(config: BenchmarkConfig) -> list[Comparison]:
    row_count = ROWS_PER_THREAD * config.threads
    return compare_mosaics(
        config, config.scale_count(max(FILE_COUNT, row_count)), config.scale_count(row_count), is_cached=False, target=2
    )
