"""Selects the predictions to decode. A score never exceeds its objectness, so most can be discarded early."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.network.graph import Yolo
from feedframe.detector.network.head_decoding import OBJECTNESS, compute_raw_threshold, view_by_anchor
from feedframe.ops.geometry.nms import Floats
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import torch

_CANDIDATES_PER_IMAGE = 256
"""The initial capacity of a GPU-to-host copy, in predictions per image and head. It is pooled over the batch."""


class Candidates(NamedTuple):
    indices: NDArray[np.int64]
    """Ascending flat indices into (image, row, column, anchor)."""
    predictions: Floats
    """The raw values, (candidates, 5 + classes)."""


def select_candidates_on_host(raw: Floats, head: Yolo, threshold: float) -> Candidates:
    predictions = view_by_anchor(raw, head)
    is_candidate = predictions[..., OBJECTNESS] > compute_raw_threshold(threshold, head)
    indices = np.flatnonzero(is_candidate)
    return Candidates(indices, predictions[np.unravel_index(indices, is_candidate.shape)])


def select_candidates_on_gpu(
    raw_heads: Sequence[torch.Tensor], heads: Sequence[Yolo], threshold: float
) -> list[Candidates]:
    """Select the candidates of each head. Synchronizes once, or twice if they exceed the initial capacity."""

    def copy_all_heads(capacities: list[int]) -> list[list[torch.Tensor]]:
        with gpu.run_on_stream(gpu.get_current_stream(raw_heads[0].device)):
            return [_copy_to_host(*inputs, threshold) for inputs in zip(raw_heads, heads, capacities, strict=True)]

    copies = copy_all_heads([len(raw) * _CANDIDATES_PER_IMAGE for raw in raw_heads])
    candidate_counts = [int(count) for count, _, _ in copies]
    if any(count > len(indices) for count, (_, indices, _) in zip(candidate_counts, copies, strict=True)):
        copies = copy_all_heads([max(1, count) for count in candidate_counts])
    return [
        Candidates(indices.numpy()[:count], rows.numpy()[:count])
        for count, (_, indices, rows) in zip(candidate_counts, copies, strict=True)
    ]


def _copy_to_host(raw: torch.Tensor, head: Yolo, capacity: int, threshold: float) -> list[torch.Tensor]:
    """Copy the candidate count and the first `capacity` indices and predictions. Static shapes avoid a sync."""
    predictions = view_by_anchor(raw, head).flatten(0, 3)
    is_candidate = predictions[:, OBJECTNESS] > compute_raw_threshold(threshold, head)
    indices = torch.nonzero_static(is_candidate, size=min(capacity, len(is_candidate)), fill_value=0)[:, 0]
    return [tensor.to("cpu", non_blocking=True) for tensor in (is_candidate.sum(), indices, predictions[indices])]
