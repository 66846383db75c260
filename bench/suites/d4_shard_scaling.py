"""Memory with ten times as many shards, and the time to the first batch of 100 million indexed rows (Linux)"""

import io
import os
import tarfile
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bench.classification import BATCH_SIZE
from bench.config import BenchmarkConfig
from bench.processes import Limit, check_limit, read_peak_mb, run_in_new_process
from bench.s3_server import Bucket, serve_directory
from bench.shards import (
    SHARD_FORMATS,
    ShardFormat,
    build_batches,
    create_data_directory,
    open_shards,
    redirect_indexes,
    write_parquet,
    write_shards,
)
from feedframe.dataframe.formats.shard_index import ShardIndex
from feedframe.dataframe.formats.tar_index import TarSummary, build_index_file
from feedframe.ops.io.storage import Storage

SHARD_ROW_COUNT = 512
SHARD_COUNT = 8
LARGE_ROW_COUNT = 100_000_000
LARGE_SHARD_ROW_COUNT = 10_000
LARGE_MEMBER_BYTES = 200 * tarfile.BLOCKSIZE
LARGE_BATCH_COUNT = 20
LIMIT_SECONDS = 3
LIMIT_MB = 1500
LIMIT_GROWTH_MB = 150


def run(config: BenchmarkConfig) -> Iterator[Limit]:
    with create_data_directory() as directory, serve_directory(directory) as bucket:
        for shard_format in SHARD_FORMATS:
            if config.is_selected(f"{shard_format} memory"):
                yield from _measure_growth(config, shard_format, bucket)
            if config.is_selected(f"{shard_format} first batch"):
                yield from _measure_large_dataset(config, shard_format, directory)


def _create_links(shard: Path, count: int) -> list[str]:
    """Hard links are distinct shards to the reader, and take no disk space."""
    paths = [str(shard.with_stem(f"part-{index:05}")) for index in range(count)]
    for path in paths:
        os.link(shard, path)
    return paths


def _measure_growth(config: BenchmarkConfig, shard_format: ShardFormat, bucket: Bucket) -> Iterator[Limit]:
    paths = config.list_image_paths(config.scale_count(SHARD_ROW_COUNT))
    (shard,) = write_shards(shard_format, paths, bucket.directory / shard_format, 1)
    urls = bucket.get_urls(_create_links(Path(shard), 10 * SHARD_COUNT))
    open_shards(shard_format, urls, storage_options=bucket.storage_options)
    arguments = _measure_epoch_peak, bucket.directory, bucket.storage_options, shard_format
    peak_mb = run_in_new_process(*arguments, urls[:SHARD_COUNT], True)
    yield check_limit(f"{shard_format} from S3: peak of an augmented epoch", peak_mb, LIMIT_MB, "MB")
    # Without decoding, ten times the data takes seconds.
    small_mb, large_mb = (run_in_new_process(*arguments, shards, False) for shards in (urls[:SHARD_COUNT], urls))
    description = f"{shard_format} from S3: growth of the peak with 10x the data"
    yield check_limit(description, large_mb - small_mb, LIMIT_GROWTH_MB, "MB")


def _measure_epoch_peak(
    directory: Path, options: dict[str, Any], shard_format: ShardFormat, urls: list[str], is_decoded: bool
) -> float:
    with redirect_indexes(directory):
        frame = (build_batches if is_decoded else open_shards)(shard_format, urls, storage_options=options)
        deque(frame if is_decoded else frame.batch(BATCH_SIZE), maxlen=0)
    return read_peak_mb()


def _measure_large_dataset(config: BenchmarkConfig, shard_format: ShardFormat, directory: Path) -> Iterator[Limit]:
    shard = directory / f"large-{shard_format}" / f"original.{shard_format}"
    shard.parent.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(file := io.BytesIO(), "jpeg")
    shard_count = config.scale_count(LARGE_ROW_COUNT // LARGE_SHARD_ROW_COUNT)
    if shard_format == "tar":
        _write_sparse_tar(shard, file.getvalue())
        _link_indexes(shard, _create_links(shard, shard_count), directory / "indexes")
    else:
        write_parquet(str(shard), [file.getvalue()] * LARGE_SHARD_ROW_COUNT, LARGE_SHARD_ROW_COUNT // 10)
        _create_links(shard, shard_count)
    arguments = _measure_first_batch, directory, shard_format, str(shard.with_stem("part-*"))
    run_in_new_process(*arguments)  # This run indexes the Parquet files and may compile kernels.
    seconds, peak_mb = run_in_new_process(*arguments)
    subject = f"{shard_format}, {shard_count * LARGE_SHARD_ROW_COUNT:,} rows in {shard_count:,} shards"
    yield check_limit(f"{subject}: first batch", seconds, LIMIT_SECONDS, "s")
    yield check_limit(f"{subject}: peak", peak_mb, LIMIT_MB, "MB")


def _write_sparse_tar(path: Path, image: bytes) -> None:
    """A hole in the file pads each image to the size of a photo, so that the shard has as many blocks as a real one."""
    with path.open("wb") as file:
        for row in range(LARGE_SHARD_ROW_COUNT):
            for field, content, size in (("jpg", image, LARGE_MEMBER_BYTES), ("cls", b"0", 1)):
                member = tarfile.TarInfo(f"{row:08}.{field}")
                member.size = size
                file.write(member.tobuf() + content)
                file.seek(size + -size % tarfile.BLOCKSIZE - len(content), os.SEEK_CUR)
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _link_indexes(shard: Path, links: list[str], index_directory: Path) -> None:
    """The links have the same index as `shard`, so scanning each would only take time and disk space."""
    (index_path := shard.with_suffix(".index")).write_bytes(build_index_file(shard))
    index_directory.mkdir(exist_ok=True)
    for info in map(Storage().get_info, links):
        os.link(index_path, ShardIndex(info, TarSummary, lambda _: index_path.read_bytes(), index_directory).path)


def _measure_first_batch(directory: Path, shard_format: ShardFormat, pattern: str) -> tuple[float, float]:
    with redirect_indexes(directory):
        start = time.perf_counter()
        batches = iter(build_batches(shard_format, pattern))
        next(batches)
        seconds = time.perf_counter() - start
        deque(islice(batches, LARGE_BATCH_COUNT), maxlen=0)
    return seconds, read_peak_mb()
