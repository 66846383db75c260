"""Classification batches, as in S5, from Hugging Face Parquet files"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench.comparison import Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame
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
        shards = write_shards("parquet", paths, directory, 2 * config.threads)
        open_baseline = partial(_open_baseline, shards, directory)
        baseline = create_streaming_baseline(config, "datasets + Albumentations", 2, open_baseline)
        return compare_frame(config, build_batches("parquet", shards), "image", [baseline], len(paths))


def _open_baseline(shards: list[str], cache_directory: Path, transform: Callable[[bytes], Any]) -> Any:
    import datasets

    dataset = datasets.load_dataset("parquet", data_files=shards, streaming=True, cache_dir=str(cache_directory))[
        "train"
    ]
    # OpenCV decodes faster than Pillow, which `datasets` would use.
    dataset = dataset.cast_column("image", datasets.Image(decode=False))
    # By default, shuffling interleaves the files into fewer streams than there are workers.
    dataset = dataset.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER_ROWS, max_buffer_input_shards=1)
    return dataset.map(lambda row: {"image": transform(row["image"]["bytes"])})
