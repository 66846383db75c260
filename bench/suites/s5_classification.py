"""Classification batches from JPEG files: random resized crop to 224, flip, color jitter, normalize, float32"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import simplejpeg

from bench.classification import (
    add_augmentation,
    add_ccv_jitter,
    build_labeled_frame,
    create_albumentations_baseline,
    decode_with_opencv,
)
from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame

ROWS_PER_THREAD = 512


def run(config: BenchmarkConfig) -> list[Comparison]:
    paths = config.list_image_paths(config.scale_count(ROWS_PER_THREAD * config.threads))
    baseline = create_albumentations_baseline(config, paths, decode_with_opencv, 1.8)
    decoding = Baseline("Decoding alone", 0.9, {"libjpeg-turbo": partial(_decode_all, paths, config.threads)})
    frame, row_count = build_labeled_frame(paths), len(paths)
    return [
        *compare_frame(config, add_augmentation(frame), "image", [baseline, decoding], row_count),
        *compare_frame(config, add_ccv_jitter(frame), "image", [baseline], row_count, name="Feedframe, random_jitter"),
    ]


def _decode_all(paths: list[str], threads: int) -> str:
    with ThreadPoolExecutor(threads) as pool:
        heights = pool.map(lambda path: len(simplejpeg.decode_jpeg(Path(path).read_bytes())), paths)
        return f"{len(list(heights)):,} rows"
