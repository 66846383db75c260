"""Compares `Detector.heads` with baselines on letterboxed images."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import Images
from bench.openvino_baseline import Heads
from feedframe.detector import Detector

IMAGE_COUNT = 96
BATCH_SIZE = 32


def compare_heads(
    detector: Detector, baselines: Sequence[Baseline[Heads]], images: Images, *, batch: int, rounds: int, row: str = ""
) -> list[Comparison]:
    """Each implementation returns the last image's heads. Their maximum error against float32 is reported."""
    last_image = torch.from_numpy(images[-1:])
    with torch.no_grad():
        reference = [head[0].numpy() for head in detector.module.eval()(last_image.permute(0, 3, 1, 2) / 255)]

    def describe_error(heads: Heads) -> str:
        max_error = max(np.abs(head - expected).max() for head, expected in zip(heads, reference, strict=True))
        return f"head error {max_error:.2g}"

    candidate = create_heads_task(detector, images, batch)
    return run_comparison(
        candidate, baselines, item_count=len(images), rounds=rounds, describe_output=describe_error, row=row
    )


def create_heads_task(detector: Detector, images: Images, batch: int) -> Callable[[], Heads]:
    batches = torch.split(torch.from_numpy(images), batch)

    def run_task() -> Heads:
        for image_batch in batches:
            heads = detector.heads(image_batch)
        return [head[-1].numpy() for head in heads]

    return run_task


def create_torch_baseline(detector: Detector, images: Images, target: float) -> Baseline[Heads]:
    """`detector` must use the torch backend."""
    return Baseline(
        "Feedframe's torch backend", target, {f"batch {n}": create_heads_task(detector, images, n) for n in (1, 4)}
    )
