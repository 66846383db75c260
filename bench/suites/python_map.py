"""A map in pure Python, which holds the GIL, with options(processes=)"""

import numpy as np

from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import TransformedDataset, compare_frame, create_loader_tasks
from feedframe.dataframe import DataFrame

ROWS_PER_THREAD = 4096
BATCH_SIZE = 64
STEP_COUNT = 5000


def run(config: BenchmarkConfig) -> list[Comparison]:
    seeds = np.arange(config.scale_count(ROWS_PER_THREAD * config.threads))
    frame = DataFrame({"value": seeds}).shuffle().map(_iterate_generator, "value").batch(BATCH_SIZE)
    frame = frame.options(processes=config.threads)
    loaders = create_loader_tasks(config, TransformedDataset(seeds, _create_row), BATCH_SIZE, "value")
    return compare_frame(config, frame, "value", [Baseline("DataLoader", 1, loaders)], len(seeds), unit="row")


def _iterate_generator(seed: int) -> int:
    state = int(seed)
    for _ in range(STEP_COUNT):
        state = (state * 48271 + 1) % 2147483647
    return state


def _create_row(seed: int) -> dict[str, int]:
    return {"value": _iterate_generator(seed)}
