"""Loaders on many cores (M3) and the GPU path (G1 to G4); without a GPU, G1 to G4 are only a smoke test"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bench.comparison import NO_TARGET
from bench.config import BenchmarkConfig
from bench.gpu_loading import measure_gpu_cache, measure_jpeg_files
from bench.many_cores import measure_many_cores
from bench.rates import report_missing_package
from feedframe.detector.ranks import choose_device

IS_SLOW = True

CPU_SCALE = 1 / 32


def run(config: BenchmarkConfig) -> Iterator[Any]:
    yield from measure_many_cores(config)
    device = choose_device()
    has_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if has_gpu else "no GPU"
    config = config if has_gpu else replace(config, scale=min(config.scale, CPU_SCALE))
    for case, task in {
        "G1 GPU cache": measure_gpu_cache,
        "G2 JPEG files": measure_jpeg_files,
        "G3 network and NMS": _compare_network,
        "G4 files to AP": _compare_files_to_ap,
    }.items():
        if config.is_selected(case):
            row = f"{case} ({name})"
            results: Iterator[Any] = report_missing_package(row, partial(task, config, device, row))
            for result in results:
                yield result if has_gpu else replace(result, target=NO_TARGET)


def _compare_network(config: BenchmarkConfig, device: torch.device, row: str) -> Iterator[Any]:
    from bench.gpu_detection import compare_network  # It imports torchvision.

    return compare_network(config, device, row)


def _compare_files_to_ap(config: BenchmarkConfig, device: torch.device, row: str) -> Iterator[Any]:
    from bench.gpu_detection import compare_files_to_ap

    return compare_files_to_ap(config, device, row)
