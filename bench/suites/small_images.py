"""50,000 images of 32 x 32 in memory: crop with 4 pixels of padding, flip, normalize, batches of 128"""

from functools import partial
from typing import Any

import albumentations
import numpy as np
from albumentations.pytorch import ToTensorV2

from bench.classification import MEAN, STD
from bench.comparison import Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.loaders import TransformedDataset, compare_frame, create_loader_tasks
from feedframe.dataframe import DataFrame

ROW_COUNT = 50_000
SIDE = 32
PADDING = 4
BATCH_SIZE = 128


def run(config: BenchmarkConfig) -> list[Comparison]:
    row_count = config.scale_count(ROW_COUNT)
    images = np.random.default_rng(0).integers(0, 256, (row_count, SIDE, SIDE, 3), np.uint8)
    frame = DataFrame({"image": images, "label": np.zeros(row_count, np.int64)}).shuffle()
    frame = frame.random_crop("image", SIDE, padding=PADDING, fill=0).random_flip("image")
    frame = frame.normalize("image", mean=MEAN, std=STD).batch(BATCH_SIZE)

    transform = albumentations.Compose(
        [
            albumentations.Pad(PADDING),
            albumentations.RandomCrop(SIDE, SIDE),
            albumentations.HorizontalFlip(),
            albumentations.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )
    loaders = create_loader_tasks(
        config, TransformedDataset(images, partial(_create_row, transform)), BATCH_SIZE, "image"
    )
    return compare_frame(config, frame, "image", [Baseline("Albumentations in DataLoader", 10, loaders)], row_count)


def _create_row(transform: Any, image: Any) -> dict[str, Any]:
    return {"image": transform(image=image)["image"], "label": 0}
