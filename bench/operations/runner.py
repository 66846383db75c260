"""Runs the cases of groups of operations on the small and the large inputs."""

import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import cv2

from bench.comparison import NO_TARGET, Baseline, Comparison, run_comparison
from bench.config import BenchmarkConfig
from bench.operations.case import BenchmarkCase, BenchmarkInputs

SETTLE_SECONDS = 0.01
ROUND_SECONDS = 0.01
SLOW_ROUND_COUNT = 2


def compare_groups(config: BenchmarkConfig, *groups: ModuleType) -> Iterator[Comparison]:
    """`--only` also matches the group names."""
    cv2.setNumThreads(config.threads)
    # A garbage collection traverses everything that the baselines import, which would distort a short round.
    gc.freeze()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        inputs_by_size = {
            "small": BenchmarkInputs(config, False, Path(small)),
            "large": BenchmarkInputs(config, True, Path(large)),
        }
        for group in groups:
            tables = {size: group.create_cases(inputs) for size, inputs in inputs_by_size.items()}
            for name in tables["small"]:
                for size, table in tables.items():
                    has_target = size == "large" and not getattr(group, "HAS_NO_TARGET", False)
                    target = 1 if has_target else NO_TARGET
                    if config.is_selected(f"{group.__name__.rpartition('.')[2]} {name}, {size}"):
                        yield from _compare_case(config, table[name](), f"{name}, {size}", target)


def _compare_case(config: BenchmarkConfig, case: BenchmarkCase, row: str, target: float) -> list[Comparison]:
    return run_comparison(
        case.candidate,
        [Baseline("", target, case.baselines)],
        item_count=1,
        rounds=min(config.rounds, SLOW_ROUND_COUNT) if case.is_slow else config.rounds,
        describe_output=case.describe,
        unit="call",
        row=row,
        settle_seconds=SETTLE_SECONDS,
        min_seconds=ROUND_SECONDS,
    )
