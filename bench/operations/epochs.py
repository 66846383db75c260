"""Compares an epoch of a frame with a baseline's transform: in process, in workers and on threads."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from bench.loaders import TransformedDataset, create_data_loader, limit_libraries_to_one_thread
from bench.operations.case import BenchmarkCase, BenchmarkInputs, Task, consume_batches, describe_epoch
from feedframe.dataframe import DataFrame

Transform = Callable[[Any], Any]


def create_epoch_case(
    inputs: BenchmarkInputs,
    batched: DataFrame,
    column: str,
    rows: Sequence[Any],
    transforms: Mapping[str, Transform],
    batch: int,
    collate: Transform = default_collate,
) -> BenchmarkCase:
    threads = inputs.config.threads
    baselines: dict[str, Task] = {}
    for name, transform in transforms.items():
        dataset = TransformedDataset(rows, transform)
        for worker_count in (0, threads):
            loader = create_data_loader(dataset, batch, worker_count, collate_fn=collate)
            baselines[f"{name}, {worker_count} workers"] = partial(consume_batches, loader, column)
        baselines[f"{name}, threads"] = partial(_run_on_threads, dataset, batch, collate, threads, column)
    return BenchmarkCase(partial(consume_batches, batched, column), baselines, describe_epoch)


def _run_on_threads(dataset: TransformedDataset, batch: int, collate: Transform, threads: int, column: str) -> Any:
    def create_batch(start: int) -> Any:
        return collate([dataset[row] for row in range(start, min(start + batch, len(dataset)))])

    with limit_libraries_to_one_thread(), ThreadPoolExecutor(threads) as pool:
        return consume_batches(pool.map(create_batch, range(0, len(dataset), batch)), column)
