"""Mosaic batches with boxes and quarter-resolution instance masks from JPEG files: 416, affine, HSV, flip, uint8"""

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.mosaics import compare_mosaics
from bench.suites.s7_mosaics import FILE_COUNT, ROWS_PER_THREAD


def run(config: BenchmarkConfig) -> list[Comparison]:
    row_count = ROWS_PER_THREAD * config.threads
    file_count = config.scale_count(max(FILE_COUNT, row_count))
    return compare_mosaics(config, file_count, config.scale_count(row_count), is_cached=False, target=3, has_masks=True)
