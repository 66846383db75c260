"""DINO's multi-crop batches from JPEG files: 2 crops of 224 and 8 of 96, color jitter, blur, solarize, float32"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.utils.data import RandomSampler
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import InterpolationMode, v2

from bench.classification import MEAN, STD, build_labeled_frame
from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import BenchmarkConfig
from bench.loaders import TransformedDataset, create_data_loader
from feedframe.dataframe import DataFrame

ROWS_PER_THREAD = 128
BATCH_SIZE = 32
JITTER = (0.4, 0.4, 0.2, 0.1)


class View(NamedTuple):
    size: int
    scale: tuple[float, float]
    blur_p: float
    solarize_p: float = 0


VIEWS = [View(224, (0.4, 1.0), 1.0), View(224, (0.4, 1.0), 0.1, 0.2), *[View(96, (0.05, 0.4), 0.5)] * 8]


def run(config: BenchmarkConfig) -> list[Comparison]:
    paths = config.list_image_paths(config.scale_count(ROWS_PER_THREAD * config.threads))
    frame = build_labeled_frame(paths).multi_view("image", *(partial(_add_view, view) for view in VIEWS))
    tasks = {}
    for backend, load in (("tensors", partial(decode_image, mode=ImageReadMode.RGB)), ("Pillow", _decode_with_pillow)):
        dataset = TransformedDataset(paths, partial(_create_row, load, list(map(_create_transform, VIEWS))))
        for worker_count in (config.threads, 2 * config.threads):
            loader = create_data_loader(dataset, BATCH_SIZE, worker_count, sampler=RandomSampler(dataset))
            tasks[f"{backend}, {worker_count} workers"] = partial(_run_epoch, loader)
    candidate = partial(_run_epoch, frame.select("image", "label").batch(BATCH_SIZE))
    baselines = [Baseline("torchvision v2", 5, tasks)]
    return run_comparison(candidate, baselines, item_count=len(paths), rounds=config.rounds, describe_output=str)


def _add_view(view: View, frame: DataFrame) -> DataFrame:
    frame = frame.random_resized_crop("image", view.size, scale=view.scale, interpolation="bicubic")
    frame = frame.random_flip("image").color_jitter("image", *JITTER, p=0.8).random_grayscale("image", 0.2)
    frame = frame.random_blur("image", p=view.blur_p)
    if view.solarize_p:
        frame = frame.random_solarize("image", p=view.solarize_p)
    return frame.normalize("image", mean=MEAN, std=STD)


def _create_transform(view: View) -> Any:
    return v2.Compose(
        [
            v2.RandomResizedCrop(view.size, view.scale, interpolation=InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*JITTER)], 0.8),
            v2.RandomGrayscale(0.2),
            # Feedframe's kernel has 3 to 13 taps, depending on sigma. Meta's DINOv2 uses 9.
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], view.blur_p),
            *([v2.RandomSolarize(128, view.solarize_p)] if view.solarize_p else []),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
            v2.ToPureTensor(),
        ]
    )


def _decode_with_pillow(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def _create_row(load: Any, transforms: list[Any], path: str) -> dict[str, Any]:
    image = load(path)
    return {"image": [transform(image) for transform in transforms], "label": 0}


def _run_epoch(batches: Iterable[Mapping[str, Any]]) -> str:
    row_count, views = 0, []
    for batch in batches:
        views = batch["image"]
        row_count += len(views[0])
    return f"{row_count:,} rows, {views[0].dtype}, sides {[view.shape[-1] for view in views]}"
