"""The cached batches of S6 on two threads, against two processes with one thread each"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

from bench.classification import add_augmentation, build_labeled_frame
from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame, run_epoch
from feedframe.dataframe import DataFrame

IS_SLOW = True
CORE_COUNT = 2
REPEATS_PER_CORE = 8


def run(config: BenchmarkConfig) -> list[Comparison]:
    frame = _build_frame(config, CORE_COUNT).options(workers=CORE_COUNT)
    row_count = len(config.list_image_paths()) * config.scale_count(REPEATS_PER_CORE) * CORE_COUNT
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(CORE_COUNT)]
        baseline = Baseline("Two processes", 0.92, {"workers=0": partial(_run_in_processes, config, pools)})
        return compare_frame(config, frame, "image", [baseline], row_count, name="Two threads")


@cache
def _build_frame(config: BenchmarkConfig, core_count: int) -> DataFrame:
    repeat_count = config.scale_count(REPEATS_PER_CORE) * core_count
    return add_augmentation(build_labeled_frame(config.list_image_paths(), is_cached=True).repeat(repeat_count))


def _run_serial_epoch(config: BenchmarkConfig) -> str:
    return run_epoch(_build_frame(config, 1).options(workers=0), "image")


def _run_in_processes(config: BenchmarkConfig, pools: list[ProcessPoolExecutor]) -> str:
    futures = [pool.submit(_run_serial_epoch, config) for pool in pools]
    return " and ".join(future.result() for future in futures)
