"""The batches of S5 from 12-megapixel JPEGs: enlarged images with added noise"""

import ctypes
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from bench.classification import (
    add_augmentation,
    build_labeled_frame,
    create_albumentations_baseline,
    decode_with_opencv,
)
from bench.comparison import NO_TARGET, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame

WIDTH = 4000
HEIGHT = 3000
QUALITY = 92
NOISE_LEVELS = 3
FILE_COUNT = 8
ROWS_PER_THREAD = 32
BATCH_SIZE = 4
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def run(config: BenchmarkConfig) -> list[Comparison]:
    noise = NOISE_LEVELS * np.random.default_rng(0).standard_normal((HEIGHT, WIDTH, 3), np.float32)
    with tempfile.TemporaryDirectory() as directory:
        files = []
        for source in config.list_image_paths(config.scale_count(FILE_COUNT)):
            enlarged = cv2.resize(decode_with_opencv(source)[..., ::-1], (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
            files.append(str(Path(directory) / Path(source).name))
            noisy = np.clip(enlarged + noise + 0.5, 0, 255).astype(np.uint8)
            cv2.imwrite(files[-1], noisy, [cv2.IMWRITE_JPEG_QUALITY, QUALITY])
        paths = [files[row % len(files)] for row in range(config.scale_count(ROWS_PER_THREAD * config.threads))]
        baseline = create_albumentations_baseline(config, paths, decode_with_opencv, 2, BATCH_SIZE)
        tuned = create_albumentations_baseline(config, paths, _decode_with_tuned_malloc, NO_TARGET, BATCH_SIZE)
        baselines = [baseline, replace(tuned, name="The same, with malloc tuned")]
        return compare_frame(
            config, add_augmentation(build_labeled_frame(paths), BATCH_SIZE), "image", baselines, len(paths)
        )


def _decode_with_tuned_malloc(path: str) -> Any:
    """By default glibc maps new memory for each 36 MB image, and page faults take a third of the time."""
    if sys.platform == "linux":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    return decode_with_opencv(path)
