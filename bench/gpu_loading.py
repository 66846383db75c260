"""G1 and G2: classification batches that are rendered on the GPU, from its cache and from JPEG files."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

from bench.classification import add_augmentation, build_labeled_frame
from bench.config import BenchmarkConfig
from bench.rates import Rate, measure_rate
from feedframe.dataframe import DataFrame

BATCH_SIZE = 256
LARGE_BATCH_SIZE = 1024
CACHED_IMAGE_COUNT = 2048
"""The cache is far larger than the GPU's L2."""
CACHED_REPEAT_COUNT = 64
CACHED_TARGET = 100_000
FILE_ROW_COUNT = 32768
FILE_SIZE = (500, 375)
FILE_QUALITY = 90
FILE_TARGET = 20_000


def measure_gpu_cache(config: BenchmarkConfig, device: torch.device, row: str) -> Iterator[Rate]:
    paths = config.list_image_paths(config.scale_count(CACHED_IMAGE_COUNT))
    repeat_count = config.scale_count(CACHED_REPEAT_COUNT)
    frame = build_labeled_frame(paths).cache("image", device=device).repeat(repeat_count)
    # Cache hits leave the workers little to do without the GIL, so fewer of them may be faster.
    frames = {
        f"batch {size}, workers={count}": add_augmentation(frame.options(workers=count), size, device)
        for size in (BATCH_SIZE, LARGE_BATCH_SIZE)
        for count in sorted({2, config.threads})
    }
    yield from _measure_fastest(config, row, frames, len(frame), CACHED_TARGET)


def measure_jpeg_files(config: BenchmarkConfig, device: torch.device, row: str) -> Iterator[Rate]:
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        for source in config.list_image_paths()[: config.scale_count(FILE_ROW_COUNT)]:
            paths.append(str(Path(directory, Path(source).name)))
            with Image.open(source) as image:
                image.convert("RGB").resize(FILE_SIZE).save(paths[-1], quality=FILE_QUALITY, subsampling="4:2:0")
        frame = build_labeled_frame(list(islice(cycle(paths), config.scale_count(FILE_ROW_COUNT))))
        frames = {
            f"workers={count}": add_augmentation(frame.options(workers=count), BATCH_SIZE, device)
            for count in (config.threads, config.threads * 3 // 2)
        }
        yield from _measure_fastest(config, row, frames, len(frame), FILE_TARGET)
        copied = add_augmentation(frame.options(processes=config.threads), BATCH_SIZE).copy_to_gpu(device)
        name = f"{row}, rendered on the CPU, processes={config.threads}"
        yield measure_rate(name, partial(_run_epoch, copied), len(frame), config.rounds)


def _measure_fastest(
    config: BenchmarkConfig, row: str, frames: dict[str, DataFrame], row_count: int, target: float
) -> Iterator[Rate]:
    """Yield the rate of each of `frames`, and then the fastest with its target."""
    rates = []
    for settings, frame in frames.items():
        rates.append(measure_rate(f"{row}, {settings}", partial(_run_epoch, frame), row_count, config.rounds))
        yield rates[-1]
    yield replace(max(rates, key=lambda rate: rate.value), row=row, target=target)


def _run_epoch(batches: DataFrame) -> str:
    """A delivered batch is complete, so the loop needs no synchronization."""
    row_count = 0
    for batch in batches:
        row_count += len(images := batch["image"])
    return f"{row_count:,} rows on {images.device.type}, mean {images.mean().item():.1f}"
