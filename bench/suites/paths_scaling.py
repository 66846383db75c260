"""10 million paths and labels, from a Parquet file, a CSV file or a list, to shuffled batches (Linux)"""

import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch  # noqa: F401  A training script has it, so its memory counts and its time does not.

from bench.config import BenchmarkConfig
from bench.processes import Limit, check_limit, read_peak_mb, read_resident_mb, run_in_new_process
from feedframe.dataframe import DataFrame

ROW_COUNT = 10_000_000
BATCH_SIZE = 1024
EPOCH_COUNT = 3
LIMIT_SECONDS = 3
LIMIT_MB = 1500
LIMIT_GROWTH_MB = 20


def run(config: BenchmarkConfig) -> list[Limit]:
    row_count = config.scale_count(ROW_COUNT)
    run_in_new_process(_measure_list, BATCH_SIZE)  # This run may compile kernels, so it is discarded.
    with tempfile.TemporaryDirectory() as directory:
        table, parquet, csv = (
            pa.table(_generate_columns(row_count)),
            Path(directory, "a.parquet"),
            Path(directory, "a.csv"),
        )
        pq.write_table(table, parquet)
        pyarrow.csv.write_csv(table, csv, pyarrow.csv.WriteOptions(quoting_style="none"))
        del table
        files = run_in_new_process(_measure_parquet, parquet) + run_in_new_process(_measure_csv, csv)
    return files + run_in_new_process(_measure_list, row_count)


def _generate_columns(row_count: int) -> dict[str, Any]:
    return {
        "path": [f"train/n{row % 1000:08}/{row:08}.jpg" for row in range(row_count)],
        "label": np.arange(row_count) % 1000,
    }


def _measure_parquet(file: Path) -> list[Limit]:
    return _measure_source("Parquet", lambda: DataFrame.from_parquet(file), "", 0)


def _measure_csv(file: Path) -> list[Limit]:
    return _measure_source("CSV", lambda: DataFrame.from_csv(file), "", 0)


def _measure_list(row_count: int) -> list[Limit]:
    before = read_resident_mb()
    columns = _generate_columns(row_count)
    list_mb = read_resident_mb() - before - columns["label"].nbytes / 1e6
    return _measure_source(
        "a list", lambda: DataFrame(columns), f", less the caller's list of {list_mb:.0f} MB", list_mb
    )


def _measure_source(source: str, open_frame: Callable[[], DataFrame], note: str, excluded_mb: float) -> list[Limit]:
    start = time.perf_counter()
    frame = open_frame().shuffle().batch(BATCH_SIZE)
    next(iter(frame))
    seconds = time.perf_counter() - start
    resident_by_epoch = []
    for _ in range(EPOCH_COUNT):
        deque(frame, maxlen=0)
        resident_by_epoch.append(read_resident_mb())
    return [
        check_limit(f"from {source} to the first batch", seconds, LIMIT_SECONDS, "s"),
        check_limit(f"peak of the process{note}", read_peak_mb() - excluded_mb, LIMIT_MB, "MB"),
        check_limit(
            f"growth from epoch 1 to epoch {EPOCH_COUNT}",
            resident_by_epoch[-1] - resident_by_epoch[0],
            LIMIT_GROWTH_MB,
            "MB",
        ),
    ]
