"""Every public operation on a small and a large input, compared with its fastest common baseline"""

from collections.abc import Iterator

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.operations import arrays, detection, exports, images, rows, sources, tensors
from bench.operations.runner import compare_groups

IS_SLOW = True


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    return compare_groups(config, sources, rows, tensors, images, exports, arrays, detection)
