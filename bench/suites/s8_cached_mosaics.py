"""The batches of S7 from decoded images in memory"""

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.mosaics import compare_mosaics

ROWS_PER_THREAD = 768


def run(config: BenchmarkConfig) -> list[Comparison]:
    row_count = config.scale_count(ROWS_PER_THREAD * config.threads)
    return compare_mosaics(config, row_count, row_count, is_cached=True, target=6)
