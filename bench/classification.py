"""The usual ImageNet augmentation, as a frame and in Albumentations, which is imported only when used."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench.comparison import Baseline
from bench.config import BenchmarkConfig
from bench.loaders import TransformedDataset, create_loader_tasks
from feedframe.dataframe import DataFrame
from feedframe.ops.runtime.devices import Device

SIZE = 224
BATCH_SIZE = 64
JITTER = 0.4
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def build_labeled_frame(paths: list[str], *, is_cached: bool = False) -> DataFrame:
    frame = DataFrame({"path": paths, "label": [0] * len(paths)}).shuffle().read_image("path")
    return frame.cache("image") if is_cached else frame


def add_augmentation(frame: DataFrame, batch_size: int = BATCH_SIZE, device: Device | None = None) -> DataFrame:
    frame = frame.random_resized_crop("image", SIZE).random_flip("image")
    frame = frame.color_jitter("image", brightness=JITTER, contrast=JITTER, saturation=JITTER)
    return frame.normalize("image", mean=MEAN, std=STD).select("image", "label").batch(batch_size, device=device)


def add_ccv_jitter(frame: DataFrame) -> DataFrame:
    """The equivalent augmentation with ccv's `random_jitter`."""
    color_options: dict[str, Any] = {"brightness": JITTER, "contrast": JITTER, "saturation": JITTER, "lighting": 0.1}
    frame = frame.random_jitter(
        "image", size=SIZE, resize=(256, 480), aspect_ratio=0.33, symmetric=True, mean=MEAN, std=STD, **color_options
    )
    return frame.select("image", "label").batch(BATCH_SIZE)


def decode_with_opencv(path: str) -> Any:
    import cv2

    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def create_albumentations_transform() -> Any:
    import albumentations
    from albumentations.pytorch import ToTensorV2

    return albumentations.Compose(
        [
            albumentations.RandomResizedCrop((SIZE, SIZE)),
            albumentations.HorizontalFlip(),
            albumentations.ColorJitter(JITTER, JITTER, JITTER, hue=0, p=1),
            albumentations.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )


def create_albumentations_baseline(
    config: BenchmarkConfig, items: list[Any], load: Callable[[Any], Any], target: float, batch_size: int = BATCH_SIZE
) -> Baseline[str]:
    dataset = TransformedDataset(items, partial(_create_row, load, create_albumentations_transform()))
    return Baseline("Albumentations + OpenCV", target, create_loader_tasks(config, dataset, batch_size, "image"))


def _create_row(load: Callable[[Any], Any], transform: Any, item: Any) -> dict[str, Any]:
    return {"image": transform(image=load(item))["image"], "label": 0}
