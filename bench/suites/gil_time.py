"""Time per row with the GIL held on one thread, and the core count at which it limits the pipeline"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from bench.classification import add_augmentation, build_labeled_frame
from bench.comparison import NO_TARGET
from bench.config import BenchmarkConfig
from bench.mosaics import build_mosaic_frame
from feedframe.dataframe import DataFrame

IS_SLOW = True
GIL_RELEASING_CALLS = (
    "feedframe.ops.codecs.batch_reader._read_into_block",
    "feedframe.ops.codecs.jpeg._parse_headers",
    "feedframe.ops.codecs.libjpeg._decode_table",
    "feedframe.ops.rendering.cpu_renderer.decode_and_render",
    "feedframe.ops.convolution.task_scheduler._run_tasks",
    "feedframe.ops.geometry.nms._suppress_overlaps",
)

Epoch = Callable[[], int]
"""Iterates one epoch and returns its row count."""


@dataclass(frozen=True)
class GilTime:
    pipeline: str
    cpu_microseconds: float
    gil_microseconds: float
    target: float
    is_target_met: bool

    def get_cells(self) -> dict[str, str]:
        return {
            "pipeline": self.pipeline,
            "CPU per row": f"{self.cpu_microseconds:.0f} µs",
            "GIL per row": f"{self.gil_microseconds:.0f} µs",
            "caps at": f"{self.cpu_microseconds / self.gil_microseconds:.0f} cores",
            "target": f"under {self.target:g} µs" if self.target else "none",
        }

    def __str__(self) -> str:
        line = "{pipeline:<28} CPU {CPU per row:>8}, GIL {GIL per row:>16}, caps at {caps at} (target {target})"
        return line.format_map(self.get_cells())


def _create_evaluation_task(config: BenchmarkConfig) -> Epoch:
    detector = BenchmarkConfig(config.data, config.rounds, threads=1).detector()
    return lambda: detector.evaluate(DataFrame.from_coco(config.annotations, images=config.images)).images


def _create_classification_task(config: BenchmarkConfig, *, is_cached: bool) -> Epoch:
    return _create_epoch_task(
        add_augmentation(
            build_labeled_frame(config.list_image_paths(), is_cached=is_cached).repeat(config.scale_count(8))
        )
    )


def _create_mosaic_task(config: BenchmarkConfig, *, is_cached: bool) -> Epoch:
    frame = DataFrame.from_coco(config.annotations, images=config.images)
    return _create_epoch_task(build_mosaic_frame(frame.shuffle().repeat(config.scale_count(8)), is_cached=is_cached))


def _create_epoch_task(frame: DataFrame) -> Epoch:
    frame = frame.options(workers=0)
    return lambda: sum(len(batch["image"]) for batch in frame)


PIPELINES: dict[str, tuple[Callable[[BenchmarkConfig], Epoch], float]] = {
    "S4 files to AP": (_create_evaluation_task, NO_TARGET),
    "S5 classification": (partial(_create_classification_task, is_cached=False), 50),
    "S6 classification, cached": (partial(_create_classification_task, is_cached=True), 12),
    "S7 mosaics": (partial(_create_mosaic_task, is_cached=False), 50),
    "S8 mosaics, cached": (partial(_create_mosaic_task, is_cached=True), 25),
}


def run(config: BenchmarkConfig) -> Iterator[GilTime]:
    for name in filter(config.is_selected, PIPELINES):
        yield _measure_pipeline(config, name)


def _measure_pipeline(config: BenchmarkConfig, name: str) -> GilTime:
    """All CPU time outside the calls that release the GIL counts as held, numpy's own loops included."""
    prepare, target = PIPELINES[name]
    epoch = prepare(config)
    epoch()
    cpu, gil_microseconds = min(_time_epoch(epoch) for _ in range(config.rounds))
    return GilTime(name, cpu, gil_microseconds, target, not target or gil_microseconds < target)


def _time_epoch(epoch: Epoch) -> tuple[float, float]:
    """Microseconds per row: in total, and with the GIL held."""
    released_seconds: list[float] = []

    def call_timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        try:
            return call(*arguments, **options)
        finally:
            released_seconds.append(time.thread_time() - start)

    with ExitStack() as patches:
        for name in GIL_RELEASING_CALLS:
            patches.enter_context(patch(name, partial(call_timed, resolve_name(name))))
        start = time.process_time()
        rows = epoch()
        cpu = time.process_time() - start
    return 1e6 * cpu / rows, 1e6 * (cpu - sum(released_seconds)) / rows
