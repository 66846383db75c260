"""Label and sequence steps: an epoch of batches, against torch in a DataLoader's collate function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bench.loaders import create_data_loader
from bench.operations.case import BenchmarkCase, BenchmarkInputs, CaseTable, consume_batches, describe_epoch
from bench.operations.epochs import Transform
from feedframe.dataframe import DataFrame

BATCH_SIZE = 32


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    class_count, max_length = inputs.select_by_size((10, 16), (1000, 256))

    def pad_rows(rows: list[torch.Tensor]) -> torch.Tensor:
        tokens = pad_sequence(rows, batch_first=True)
        return functional.pad(tokens, (0, max_length - tokens.shape[1]))

    def create_square_masks(lengths: list[int]) -> torch.Tensor:
        is_token = (torch.arange(max_length) < torch.tensor(lengths)[:, None]).int()
        return is_token[:, :, None] & is_token[:, None, :]

    def one_hot(labels: list[int]) -> torch.Tensor:
        return torch.zeros(len(labels), class_count).scatter_(1, torch.tensor(labels)[:, None], 1)

    def create_case(
        candidate: Callable[[DataFrame], DataFrame], collate: Transform, upper_bound: int | None = None
    ) -> BenchmarkCase:
        """Rows are integers below `upper_bound`, or sequences if that is None."""
        rng = np.random.default_rng(0)
        integers = rng.integers(1, upper_bound or max_length, BATCH_SIZE * inputs.count(8, 128))
        values: Any = integers if upper_bound else [rng.integers(1, 30_000, length) for length in integers]
        rows = integers.tolist() if upper_bound else list(map(torch.from_numpy, values))
        loaders = {
            f"torch, {workers} workers": create_data_loader(
                rows, BATCH_SIZE, workers, collate_fn=lambda batch_rows: {"x": collate(batch_rows)}
            )
            for workers in (0, inputs.config.threads)
        }
        baselines = {name: partial(consume_batches, loader, "x") for name, loader in loaders.items()}
        return BenchmarkCase(
            partial(consume_batches, candidate(DataFrame({"x": values})), "x"), baselines, describe_epoch
        )

    steps: dict[str, tuple[Callable[[DataFrame], DataFrame], Transform, int | None]] = {
        "one_hot": (lambda frame: frame.one_hot("x", class_count).batch(BATCH_SIZE), one_hot, class_count),
        "copy_scalar": (
            lambda frame: frame.copy_scalar("x").batch(BATCH_SIZE),
            lambda rows: torch.tensor(rows, dtype=torch.float32)[:, None],
            class_count,
        ),
        "one_squared": (
            lambda frame: frame.batch(BATCH_SIZE).one_squared("x", max_length),
            create_square_masks,
            max_length,
        ),
        "pad": (lambda frame: frame.pad("x", max_length).batch(BATCH_SIZE), pad_rows, None),
        "truncate": (
            lambda frame: frame.pad("x", max_length, lengths="length").batch(BATCH_SIZE).truncate("x", "length"),
            partial(pad_sequence, batch_first=True),
            None,
        ),
        "combine": (
            lambda frame: frame.combine(BATCH_SIZE // 2, 2),
            lambda rows: torch.tensor(rows).chunk(2),
            class_count,
        ),
        "copy_to_gpu, to the CPU": (
            lambda frame: frame.batch(BATCH_SIZE).copy_to_gpu("cpu"),
            lambda rows: torch.tensor(rows).to("cpu"),
            class_count,
        ),
    }
    return {name: partial(create_case, *step) for name, step in steps.items()}
