"""D1 and D2 from an S3 server on loopback with 30 ms of latency, against the same shards on disk (Linux)"""

import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import BenchmarkConfig
from bench.loaders import run_epoch
from bench.processes import Limit, check_limit
from bench.s3_server import serve_directory
from bench.shards import SHARD_FORMATS, build_batches, create_data_directory, write_shards

ROWS_PER_THREAD = 1280


def run(config: BenchmarkConfig) -> Iterator[Comparison | Limit]:
    paths = config.list_image_paths(config.scale_count(ROWS_PER_THREAD * config.threads))
    with create_data_directory() as directory, serve_directory(directory) as bucket:
        for shard_format in filter(config.is_selected, SHARD_FORMATS):
            shards = write_shards(shard_format, paths, directory, 2 * config.threads)
            remote = build_batches(shard_format, bucket.get_urls(shards), storage_options=bucket.storage_options)
            local = build_batches(shard_format, shards)
            run_remote, run_local = (partial(_run_unbuffered_epoch, pickle.dumps(frame)) for frame in (remote, local))
            bucket.sent_bytes.value = 0
            yield from run_comparison(
                run_remote,
                [Baseline("Feedframe", 0.9, {f"local {shard_format}": run_local})],
                item_count=len(paths),
                rounds=config.rounds,
                describe_output=str,
                name=f"Feedframe, {shard_format} from S3",
            )
            stored_bytes = sum(Path(shard).stat().st_size for shard in shards)
            fetch_count = bucket.sent_bytes.value / (config.rounds + 1) / stored_bytes
            yield check_limit(f"{shard_format}: fetches of each byte in an epoch", fetch_count, 1.1, "times")


def _run_unbuffered_epoch(pickled_frame: bytes) -> str:
    """A copy of a frame has none of the blocks that its last epoch fetched."""
    return run_epoch(pickle.loads(pickled_frame), "image")
