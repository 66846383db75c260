"""YOLO's training augmentation, as a frame and in Ultralytics, on one YOLO dataset."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from bench.comparison import Baseline, Comparison
from bench.config import SIZE, BenchmarkConfig
from bench.loaders import compare_frame, create_loader_tasks
from feedframe.dataframe import DataFrame

BATCH_SIZE = 32
TRANSLATE = 0.1
SCALE = 0.5
HUE = 0.015
SATURATION = 0.7
VALUE = 0.4
MASK_STRIDE = 4
"""The default `mask_ratio` of Ultralytics."""


def build_mosaic_frame(frame: DataFrame, *, is_cached: bool) -> DataFrame:
    frame = frame.read_image("path")
    if is_cached:  # Ultralytics, too, keeps images at this size.
        frame = frame.cache("image", max_side=SIZE)
    frame = frame.mosaic("image", SIZE)
    frame = frame.random_affine("image", translate=TRANSLATE, scale=(1 - SCALE, 1 + SCALE), size=SIZE)
    frame = frame.random_hsv("image", hue=HUE, saturation=SATURATION, value=VALUE).random_flip("image")
    if "masks" in frame.columns:
        return (
            frame.with_masks("image", stride=MASK_STRIDE).select("image", "boxes", "labels", "masks").batch(BATCH_SIZE)
        )
    return frame.select("image", "boxes", "labels").batch(BATCH_SIZE)


def compare_mosaics(
    config: BenchmarkConfig, file_count: int, rows: int, *, is_cached: bool, target: float, has_masks: bool = False
) -> list[Comparison]:
    """Each round produces `rows` mosaics from a dataset of `file_count` images."""
    with open_mosaic_workload(config, file_count, rows, is_cached, has_masks) as (frame, create_baseline):
        return compare_frame(config, frame, "image", [create_baseline(target)], rows)


@contextmanager
def open_mosaic_workload(
    config: BenchmarkConfig, file_count: int, rows: int, is_cached: bool, has_masks: bool = False
) -> Iterator[tuple[DataFrame, Callable[[float], Baseline[str]]]]:
    """Write a temporary dataset. Yield its batched frame, and a function from a target to the baseline."""
    coco = DataFrame.from_coco(config.annotations, images=config.images, masks=has_masks)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        dataset = write_yolo_dataset(coco, directory, file_count).shuffle().take(rows)
        create_baseline = partial(_create_ultralytics_baseline, config, coco, directory, rows, is_cached)
        yield build_mosaic_frame(dataset, is_cached=is_cached), create_baseline


def _create_ultralytics_baseline(
    config: BenchmarkConfig, coco: DataFrame, directory: Path, rows: int, is_cached: bool, target: float
) -> Baseline[str]:
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    settings = {"imgsz": SIZE, "translate": TRANSLATE, "scale": SCALE, "cache": is_cached and "ram"}
    if "masks" in coco.columns:  # It keeps its default of one map of object indices per image, its faster output.
        settings |= {"task": "segment", "mask_ratio": MASK_STRIDE}
    configuration: Any = get_cfg(overrides=settings | {"hsv_h": HUE, "hsv_s": SATURATION, "hsv_v": VALUE})
    configuration.augmentations = []  # Otherwise it adds blur and CLAHE, which Feedframe omits.
    data = {"names": dict(enumerate(coco.classes or ())), "channels": 3}
    dataset: Any = build_yolo_dataset(configuration, str(directory / "images"), BATCH_SIZE, data)
    # Ultralytics' loader is an infinite version of this DataLoader, which would prefetch during Feedframe's rounds.
    loaders = create_loader_tasks(config, dataset, BATCH_SIZE, "img", row_count=rows, collate_fn=dataset.collate_fn)
    return Baseline("Ultralytics", target, loaders)


def write_yolo_dataset(coco: DataFrame, directory: Path, file_count: int) -> DataFrame:
    """Write `file_count` symbolic links to the COCO images, with labels, and return a frame of them."""
    coco.to_yolo(directory / "export", images="link")
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, source in enumerate(map(Path, islice(cycle(coco.column("path")), file_count))):
        (directory / f"images/{index}.jpg").symlink_to(source.resolve())
        shutil.copyfile(directory / f"export/labels/train/{source.stem}.txt", directory / f"labels/{index}.txt")
    (directory / "data.yaml").write_text(f"train: images\nnames: {coco.classes}\n")
    return DataFrame.from_annotations(directory / "data.yaml", split="train", masks="masks" in coco.columns)
