"""The batches of S5 from decoded images in memory"""

import numpy as np

from bench.classification import (
    add_augmentation,
    build_labeled_frame,
    create_albumentations_baseline,
    decode_with_opencv,
)
from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame

REPEATS_PER_THREAD = 4


def run(config: BenchmarkConfig) -> list[Comparison]:
    paths, repeats = config.list_image_paths(), config.scale_count(REPEATS_PER_THREAD * config.threads)
    baseline = create_albumentations_baseline(config, list(map(decode_with_opencv, paths)) * repeats, np.asarray, 6)
    frame = add_augmentation(build_labeled_frame(paths, is_cached=True).repeat(repeats))
    return compare_frame(config, frame, "image", [baseline], len(paths) * repeats)
