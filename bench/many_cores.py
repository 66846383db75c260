"""M3: the loaders of S5 to S8 on every core, compared with one core and with a DataLoader."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bench.classification import (
    add_augmentation,
    build_labeled_frame,
    create_albumentations_baseline,
    decode_with_opencv,
)
from bench.comparison import Baseline
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame, run_epoch
from bench.mosaics import open_mosaic_workload
from bench.rates import Rate, measure_rate, report_missing_package
from feedframe.dataframe import DataFrame

ROWS_PER_THREAD = 512
CACHED_REPEAT_COUNT = 4
"""Cached rows are several times faster, so their rounds repeat the dataset."""
TARGET_CORE_COUNT = 16
SPEEDUP_PER_CORE = 13 / TARGET_CORE_COUNT
DATA_LOADER_TARGET = 2


def measure_many_cores(config: BenchmarkConfig) -> Iterator[Any]:
    file_count = config.scale_count(ROWS_PER_THREAD * config.threads)
    for row, is_cached in (("M3 S5", False), ("M3 S6", True)):
        if config.is_selected(row):
            paths, repeat_count = config.list_image_paths(file_count), CACHED_REPEAT_COUNT if is_cached else 1
            frame = add_augmentation(build_labeled_frame(paths, is_cached=is_cached).repeat(repeat_count))
            create_baseline = partial(_create_classification_baseline, config, paths * repeat_count, is_cached)
            yield from _measure_scaling(config, row, frame, file_count * repeat_count, create_baseline)
    for row, is_cached in (("M3 S7", False), ("M3 S8", True)):
        if config.is_selected(row):
            with open_mosaic_workload(config, file_count, file_count, is_cached) as (frame, create_ultralytics):
                create_baseline = partial(create_ultralytics, DATA_LOADER_TARGET)
                yield from _measure_scaling(config, row, frame, file_count, create_baseline)


def _create_classification_baseline(config: BenchmarkConfig, paths: list[str], is_cached: bool) -> Baseline[str]:
    if not is_cached:
        return create_albumentations_baseline(config, paths, decode_with_opencv, DATA_LOADER_TARGET)
    images = {path: decode_with_opencv(path) for path in set(paths)}
    return create_albumentations_baseline(config, [images[path] for path in paths], np.asarray, DATA_LOADER_TARGET)


def _measure_scaling(
    config: BenchmarkConfig, row: str, frame: DataFrame, row_count: int, create_baseline: Callable[[], Baseline[str]]
) -> Iterator[Any]:
    """`frame` is batched, and has `row_count` rows before batching."""
    core_count = config.threads
    frames = {f"{row}, workers={core_count}": frame.options(workers=core_count)}
    for process_count in sorted({max(2, core_count // 4), core_count}):
        frames[f"{row}, processes={process_count}"] = frame.options(processes=process_count)
    rates = []
    for name, configured in frames.items():
        rates.append(measure_rate(name, partial(run_epoch, configured, "image"), row_count, config.rounds))
        yield rates[-1]
    fastest = max(rates, key=lambda rate: rate.value)

    serial = frame.options(workers=0).take(max(1, len(frame) // core_count))
    serial_row_count = sum(len(batch["image"]) for batch in serial)
    one_core = measure_rate(f"{row}, one core", partial(run_epoch, serial, "image"), serial_row_count, config.rounds)
    yield one_core
    target = SPEEDUP_PER_CORE * min(core_count, TARGET_CORE_COUNT)
    yield Rate(f"{row}, {core_count} cores", fastest.value / one_core.value, target, "x one core", fastest.row)
    yield from report_missing_package(
        f"{row}, DataLoader",
        lambda: compare_frame(config, frames[fastest.row], "image", [create_baseline()], row_count, row=fastest.row),
    )
