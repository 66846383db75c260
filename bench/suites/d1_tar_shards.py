"""Classification batches, as in S5, from local tar shards"""

from collections.abc import Callable
from functools import partial
from typing import Any

import webdataset

from bench.classification import add_augmentation, build_labeled_frame
from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame, run_epoch
from bench.shards import (
    SHUFFLE_BUFFER_ROWS,
    build_batches,
    create_data_directory,
    create_streaming_baseline,
    write_shards,
)

ROWS_PER_THREAD = 1024


def run(config: BenchmarkConfig) -> list[Comparison]:
    paths = config.list_image_paths(config.scale_count(ROWS_PER_THREAD * config.threads))
    with create_data_directory() as directory:
        shards = write_shards("tar", paths, directory, 2 * config.threads)
        loose_files = partial(run_epoch, add_augmentation(build_labeled_frame(paths)), "image")
        baselines = [
            create_streaming_baseline(config, "webdataset + Albumentations", 1.8, partial(_open_baseline, shards)),
            Baseline("Feedframe", 0.95, {"loose files": loose_files}),
        ]
        return compare_frame(config, build_batches("tar", shards), "image", baselines, len(paths))


def _open_baseline(shards: list[str], transform: Callable[[bytes], Any]) -> Any:
    dataset = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(SHUFFLE_BUFFER_ROWS)
    return dataset.map(lambda sample: {"image": transform(sample["jpg"]), "label": int(sample["cls"])})
