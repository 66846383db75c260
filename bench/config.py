"""The configuration of a benchmark run: the data directory, the thread count and the round count."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.ops.runtime.thread_pool import get_default_thread_count

SIZE = 416
"""The side of the network's input."""

Images = NDArray[np.uint8]
"""RGB, NHWC."""


@dataclass(frozen=True)
class BenchmarkConfig:
    data: Path
    rounds: int
    scale: float = 1
    threads: int = field(default_factory=get_default_thread_count)
    only: tuple[str, ...] = ()

    def is_selected(self, row: str) -> bool:
        """Whether `row` contains every word of at least one `--only` value."""
        return any(all(word in row.lower() for word in text.lower().split()) for text in self.only or [""])

    @property
    def weights(self) -> Path:
        return self.data / "models" / "yolov3-tiny.weights"

    @property
    def annotations(self) -> Path:
        return self.data / "coco" / "instances_val2017.json"

    @property
    def images(self) -> Path:
        return self.data / "coco" / "val2017"

    def scale_count(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def list_image_paths(self, count: int | None = None) -> list[str]:
        """The paths of the COCO images, repeated or truncated to `count`."""
        paths = sorted(map(str, self.images.glob("*.jpg")))
        return paths if count is None else list(islice(cycle(paths), count))

    def detector(self, precision: str = "auto", **options: Any) -> Detector:
        return Detector.load(self.weights, device="cpu", precision=precision, threads=self.threads, **options)

    def load_letterboxed_images(self, count: int, size: int | tuple[int, int] = SIZE) -> Images:
        """The first `count` images, letterboxed to `size`."""
        frame = DataFrame.from_coco(self.annotations, images=self.images)
        frame = frame.read_image("path").letterbox("image", size).select("image")
        return np.asarray(next(iter(frame.batch(count, layout="NHWC")))["image"])


def write_coco_subset(config: BenchmarkConfig, predicate: Callable[[dict[str, Any]], bool], file: Path) -> Path:
    """Write the annotations of the images whose record satisfies `predicate`."""
    dataset = json.loads(config.annotations.read_bytes())
    images = {record["id"]: record for record in dataset["images"] if predicate(record)}
    annotations = [record for record in dataset["annotations"] if record["image_id"] in images]
    file.write_text(json.dumps(dataset | {"images": list(images.values()), "annotations": annotations}))
    return file
