"""Token batches of 32, padded and truncated to their longest row, with a square int32 mask for each row"""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import compare_frame, create_loader_tasks
from feedframe.dataframe import DataFrame

ROW_COUNT = 50_000
MAX_LENGTH = 128
BATCH_SIZE = 32
VOCABULARY_SIZE = 30_000


def run(config: BenchmarkConfig) -> list[Comparison]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, MAX_LENGTH + 1, config.scale_count(ROW_COUNT))
    sequences = [rng.integers(1, VOCABULARY_SIZE, length) for length in lengths]
    frame = DataFrame({"tokens": sequences}).shuffle().pad("tokens", MAX_LENGTH, lengths="length").batch(BATCH_SIZE)
    frame = frame.truncate("tokens", "length").one_squared("length", MAX_LENGTH, variable_size=True, into="mask")

    tensors = list(map(torch.from_numpy, sequences))
    loaders = create_loader_tasks(
        config, tensors, BATCH_SIZE, "mask", include_in_process=True, collate_fn=_collate_sequences
    )
    in_process = {"0 workers": loaders.pop("0 workers")}
    baselines = [Baseline("DataLoader with workers", 2, loaders), Baseline("DataLoader in-process", 1, in_process)]
    return compare_frame(config, frame, "mask", baselines, len(lengths), unit="row")


def _collate_sequences(sequences: list[torch.Tensor]) -> dict[str, Any]:
    tokens = pad_sequence(sequences, batch_first=True)
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    is_token = (torch.arange(tokens.shape[1]) < lengths[:, None]).int()
    return {"tokens": tokens, "length": lengths, "mask": is_token[:, :, None] & is_token[:, None, :]}
