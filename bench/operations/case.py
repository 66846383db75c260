"""The type of a benchmark case, and the inputs that the cases share."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import torch

from bench.classification import decode_with_opencv
from bench.config import BenchmarkConfig, write_coco_subset
from bench.mosaics import write_yolo_dataset
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector

Task = Callable[[], Any]
CLASS_COUNT = 10
PHOTO_COUNT = 128
"""Enough that thread startup is negligible in an epoch."""


def describe(output: Any) -> str:
    """Return a string unchanged, and for an array its dtype, shape and mean."""
    if isinstance(output, str):
        return output
    values = np.asarray(output)
    mean = f" mean {values.mean(dtype=float):.3g}" if values.size else ""
    return f"{values.dtype} {'x'.join(map(str, values.shape)) or 'scalar'}{mean}"


def consume_batches(batches: Iterable[Mapping[str, Any]], column: str) -> tuple[int, Any]:
    """Return the batch count, and `column` of the last batch."""
    count = 0
    for batch in batches:
        count, last = count + 1, batch[column]
    return count, last


def describe_epoch(output: tuple[int, Any]) -> str:
    count, last = output
    values = torch.cat(list(map(torch.as_tensor, last))) if isinstance(last, list | tuple) else last
    return f"{count} batches, {describe(values)}"


@dataclass(frozen=True)
class BenchmarkCase:
    candidate: Task
    baselines: Mapping[str, Task]
    """The fastest one is reported."""
    describe: Callable[[Any], str] = describe
    is_slow: bool = False
    """Whether a call takes seconds, in which case fewer rounds are timed."""


CaseTable = dict[str, Callable[[], BenchmarkCase]]
"""Factories, so that only the selected cases are constructed."""


@dataclass(frozen=True)
class BenchmarkInputs:
    config: BenchmarkConfig
    large: bool
    directory: Path

    def select_by_size[Value](self, small: Value, large: Value) -> Value:
        return large if self.large else small

    def count(self, small: int, large: int) -> int:
        return max(4, self.config.scale_count(self.select_by_size(small, large)))

    @cached_property
    def images(self) -> Any:
        """Images of one size: many 32x32 tiles, or fewer complete COCO images."""
        if self.large:
            decoded = (
                image
                for image in map(decode_with_opencv, self.config.list_image_paths())
                if image.shape == (480, 640, 3)
            )
            return np.stack(list(islice(cycle(decoded), self.count(0, PHOTO_COUNT))))
        tiles = (
            decode_with_opencv(self.config.list_image_paths()[0])[:256, :256].reshape(8, 32, 8, 32, 3).swapaxes(1, 2)
        )
        return np.resize(tiles, (self.count(512, 0), 32, 32, 3))

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = np.arange(10 * CLASS_COUNT * self.count(10, 1000))
        labels = np.random.default_rng(0).permutation(rows) % CLASS_COUNT
        names = np.array([f"class {label}" for label in range(CLASS_COUNT)])[labels]
        return pd.DataFrame({"x": rows / len(rows), "label": labels, "name": names})

    @cached_property
    def detector(self) -> Detector:
        return self.config.detector()

    @cached_property
    def annotations(self) -> Path:
        """A COCO file with 8 or 64 of the images."""
        images = json.loads(self.config.annotations.read_bytes())["images"][: self.count(8, 64)]
        return write_coco_subset(self.config, images.__contains__, self.directory / "instances.json")

    @cached_property
    def coco(self) -> DataFrame:
        return DataFrame.from_coco(self.annotations, images=self.config.images)

    @cached_property
    def results(self) -> Path:
        """The detector's results file for `annotations`."""
        self.detector.evaluate(self.coco).save_results(file := self.directory / "results.json")
        return file

    @cached_property
    def yolo(self) -> Path:
        """The directory of a YOLO dataset."""
        (directory := self.directory / "yolo").mkdir()
        write_yolo_dataset(self.coco, directory, self.count(20, 2000))
        return directory
