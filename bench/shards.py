"""The classification benchmark's images as tar shards and Hugging Face Parquet, written by those formats' packages."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np

from bench.classification import BATCH_SIZE, add_augmentation, create_albumentations_transform
from bench.comparison import Baseline
from bench.config import BenchmarkConfig
from bench.loaders import create_data_loader, run_epoch
from feedframe.dataframe import DataFrame

os.environ["HF_HUB_OFFLINE"] = "1"

type ShardFormat = Literal["tar", "parquet"]

SHARD_FORMATS: tuple[ShardFormat, ...] = ("tar", "parquet")
SHUFFLE_BUFFER_ROWS = 1000
_HUB_ROW_GROUP_ROWS = 100


@contextmanager
def create_data_directory() -> Iterator[Path]:
    """A temporary directory, which also receives the indexes of its shards."""
    with tempfile.TemporaryDirectory() as directory, redirect_indexes(Path(directory)):
        yield Path(directory)


def redirect_indexes(directory: Path) -> Any:
    """Unlike setting FEEDFRAME_CACHE, this does not make the kernels compile again."""
    return patch("feedframe.dataframe.formats.shard_index.get_cache_directory", lambda: directory)


def write_shards(shard_format: ShardFormat, paths: list[str], directory: Path, shard_count: int) -> list[str]:
    directory.mkdir(exist_ok=True)
    shard_count = min(shard_count, len(paths))
    shards = [str(directory / f"train-{index:05}.{shard_format}") for index in range(shard_count)]
    for index, shard in enumerate(shards):
        contents = [Path(path).read_bytes() for path in paths[index::shard_count]]
        (write_tar if shard_format == "tar" else write_parquet)(shard, contents)
    return shards


def write_tar(path: str, contents: list[bytes]) -> None:
    import webdataset

    with Path(path).open("wb") as file, webdataset.TarWriter(file) as writer:
        for index, content in enumerate(contents):
            writer.write({"__key__": f"{index:08}", "jpg": content, "cls": 0})


def write_parquet(path: str, contents: list[bytes], row_group_rows: int = _HUB_ROW_GROUP_ROWS) -> None:
    import datasets

    datasets.disable_progress_bars()
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["photo"])})
    columns = {"image": [{"bytes": content, "path": None} for content in contents], "label": [0] * len(contents)}
    datasets.Dataset.from_dict(columns, features).to_parquet(path, batch_size=row_group_rows)


def open_shards(shard_format: ShardFormat, shards: str | list[str], **options: Any) -> DataFrame:
    """A shuffled frame of encoded `image` and `label`."""
    if shard_format == "tar":
        return DataFrame.from_webdataset(shards, {"image": "jpg", "label": "cls"}, **options).shuffle()
    return DataFrame.from_parquet(shards, **options).shuffle()


def build_batches(shard_format: ShardFormat, shards: str | list[str], **options: Any) -> DataFrame:
    return add_augmentation(open_shards(shard_format, shards, **options).read_image("image"))


def create_streaming_baseline(
    config: BenchmarkConfig, name: str, target: float, add_transform: Callable[[Callable[[bytes], Any]], Any]
) -> Baseline[str]:
    """`add_transform` returns an iterable dataset that applies its argument to each encoded image."""
    dataset = add_transform(partial(_decode_and_transform, create_albumentations_transform()))
    loaders = {count: create_data_loader(dataset, BATCH_SIZE, count) for count in (config.threads, 2 * config.threads)}
    tasks = {f"{count} workers": partial(run_epoch, loader, "image") for count, loader in loaders.items()}
    return Baseline(name, target, tasks)


def _decode_and_transform(transform: Any, content: bytes) -> Any:
    import cv2  # D4 measures the memory of a process without it.

    return transform(image=cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB))["image"]
