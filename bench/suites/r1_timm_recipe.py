"""timm's A1 recipe from JPEG files: 3 repeats, bicubic crop to 224, flip, RandAugment, mixup or cutmix, soft labels"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from PIL import Image
from timm.data import FastCollateMixup, create_transform
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.loader import PrefetchLoader

from bench.classification import BATCH_SIZE, MEAN, SIZE, STD, build_labeled_frame
from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import TransformedDataset, compare_frame, create_data_loader, run_epoch
from feedframe.dataframe import DataFrame

FILES_PER_THREAD = 192
REPEAT_COUNT = 3
CLASS_COUNT = 1000
TARGET = 2


def run(config: BenchmarkConfig) -> list[Comparison]:
    """timm normalizes on the training device, so the uint8 case is the CPU's part of training on a GPU."""
    # timm's mixup requires an even number of rows.
    paths = config.list_image_paths(2 * config.scale_count(FILES_PER_THREAD * config.threads // 2))
    loaders = {f"{count} workers": _create_timm_loader(paths, count) for count in (config.threads, 2 * config.threads)}
    normalize = partial(PrefetchLoader, mean=MEAN, std=STD, device=torch.device("cpu"))
    frame = add_augmentation(build_labeled_frame(paths))
    cases: dict[str, tuple[DataFrame, Callable[[Any], Any]]] = {
        "float32": (frame.normalize("image", MEAN, STD), normalize),
        "uint8": (frame, lambda loader: loader),
    }
    comparisons = []
    for dtype, (case_frame, wrap_loader) in cases.items():
        if config.is_selected(dtype):
            tasks = {name: partial(_run_timm_epoch, wrap_loader(loader)) for name, loader in loaders.items()}
            baselines, row_count = [Baseline("timm", TARGET, tasks)], REPEAT_COUNT * len(paths)
            batches = case_frame.select("image", "label").batch(BATCH_SIZE)
            comparisons += compare_frame(config, batches, "image", baselines, row_count, name=f"Feedframe, {dtype}")
    return comparisons


def add_augmentation(frame: DataFrame) -> DataFrame:
    frame = frame.repeat(REPEAT_COUNT, adjacent=True)
    frame = frame.random_resized_crop("image", SIZE, interpolation="bicubic").random_flip("image")
    frame = frame.rand_augment("image", 2, 7, magnitude_std=0.5, policy="timm-inc1", interpolation="bicubic", fill=MEAN)
    return frame.mixup_or_cutmix("image", label_smoothing=0.1, classes=CLASS_COUNT)


def _create_timm_loader(paths: list[str], worker_count: int) -> Any:
    """Assemble the parts that `timm.data.create_loader` uses. It only repeats rows in a distributed job."""
    transform = create_transform(
        SIZE, is_training=True, auto_augment="rand-m7-mstd0.5-inc1", interpolation="bicubic", use_prefetcher=True
    )
    dataset = TransformedDataset(paths, partial(_load_sample, transform))
    sampler = RepeatAugSampler(
        dataset, 1, 0, num_repeats=REPEAT_COUNT, selected_round=0, selected_ratio=1 / REPEAT_COUNT
    )
    collate = FastCollateMixup(0.2, 1.0, label_smoothing=0.1, num_classes=CLASS_COUNT)
    return create_data_loader(dataset, BATCH_SIZE, worker_count, sampler=sampler, collate_fn=collate)


def _load_sample(transform: Any, path: str) -> tuple[Any, int]:
    with Image.open(path) as image:
        return transform(image.convert("RGB")), 0


def _run_timm_epoch(loader: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> str:
    return run_epoch(({"image": images} for images, _ in loader), "image")
