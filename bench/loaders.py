"""Compares an epoch of a frame with an epoch of torch DataLoaders."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import BenchmarkConfig
from feedframe.dataframe import DataFrame

Epoch = Callable[[], str]
"""Iterates one epoch and returns a description of its output."""


class TransformedDataset(Dataset[Any]):
    """A map-style dataset that applies `transform` to each of `items`."""

    def __init__(self, items: Any, transform: Callable[[Any], Any]) -> None:
        self._items, self._transform = items, transform

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._items[index])


def create_loader_tasks(
    config: BenchmarkConfig,
    dataset: Any,
    batch: int,
    column: str,
    *,
    row_count: int | None = None,
    include_in_process: bool = False,
    **options: Any,
) -> dict[str, Epoch]:
    """A task that iterates `row_count` shuffled rows, for each worker count that may be the fastest."""
    epochs: dict[str, Epoch] = {}
    for worker_count in (*([0] if include_in_process else []), config.threads, 2 * config.threads):
        sampler = RandomSampler(dataset, num_samples=row_count)
        loader = create_data_loader(dataset, batch, worker_count, sampler=sampler, **options)
        epochs[f"{worker_count} workers"] = partial(run_epoch, loader, column)
    return epochs


def create_data_loader(dataset: Any, batch: int, worker_count: int, **options: Any) -> DataLoader[Any]:
    if worker_count:
        options |= {"persistent_workers": True, "worker_init_fn": _disable_opencv_threads, "prefetch_factor": 4}
    # More workers than cores is sometimes fastest.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return DataLoader(dataset, batch, num_workers=worker_count, **options)


@contextmanager
def limit_libraries_to_one_thread() -> Iterator[None]:
    """Keep torch and OpenCV from starting threads while the baseline's own threads occupy the cores."""
    import cv2

    previous_counts = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_counts[0])
        cv2.setNumThreads(previous_counts[1])


def compare_frame(
    config: BenchmarkConfig,
    frame: DataFrame,
    column: str,
    baselines: Sequence[Baseline[str]],
    row_count: int,
    **labels: Any,
) -> list[Comparison]:
    candidate = partial(run_epoch, frame, column)
    return run_comparison(
        candidate, baselines, item_count=row_count, rounds=config.rounds, describe_output=str, **labels
    )


def run_epoch(batches: Iterable[Mapping[str, torch.Tensor]], column: str) -> str:
    row_count, description = 0, ""
    for batch in batches:
        values = batch[column]
        row_count += len(values)
        description = description or f"{str(values.dtype).removeprefix('torch.')} {tuple(values.shape)}"
    return f"{row_count:,} rows, {description}"


def _disable_opencv_threads(worker: int) -> None:
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
