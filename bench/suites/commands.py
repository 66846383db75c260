"""The commands on a small and a large input, including startup, compared with scripts on common libraries"""

from collections.abc import Iterator

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.operations import commands
from bench.operations.runner import compare_groups

IS_SLOW = True


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    return compare_groups(config, commands)
