"""Opening a generated COCO file of train2017's size, with polygons, compared with pycocotools (Linux)"""

import gc
import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools.coco import COCO

from bench.config import BenchmarkConfig
from bench.processes import Limit, check_limit, read_peak_mb, read_resident_mb, run_in_new_process
from feedframe.dataframe import DataFrame

IMAGE_COUNT = 118_000
ANNOTATION_COUNT = 860_000
MAX_RETAINED_MB = 200


class Cost(NamedTuple):
    """Memory is measured relative to just before the call, which excludes imports."""

    seconds: float
    peak_megabytes: float
    retained_mb: float


def run(config: BenchmarkConfig) -> list[Limit]:
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "instances.json"
        _generate_dataset(config, file)
        size = file.stat().st_size / 1e6
        candidate = run_in_new_process(_measure_reading, DataFrame.from_coco, file, config.images)
        baseline = run_in_new_process(_measure_reading, COCO, file)
    return [
        check_limit(
            f"time for {size:.0f} MB; pycocotools {baseline.seconds:.2f} s",
            candidate.seconds,
            baseline.seconds / 2,
            "s",
        ),
        check_limit(
            f"peak memory; pycocotools {baseline.peak_megabytes:.0f} MB",
            candidate.peak_megabytes,
            baseline.peak_megabytes / 2,
            "MB",
        ),
        check_limit(
            f"retained memory; pycocotools {baseline.retained_mb:.0f} MB", candidate.retained_mb, MAX_RETAINED_MB, "MB"
        ),
    ]


def _generate_dataset(config: BenchmarkConfig, file: Path) -> None:
    """Repeat the real records, including their polygons, under new ids."""
    source_dataset = json.loads(config.annotations.read_bytes())
    count = config.scale_count(IMAGE_COUNT)
    images = [record | {"id": index} for index, record in enumerate(islice(cycle(source_dataset["images"]), count))]
    image_indices = {record["id"]: image_index for image_index, record in enumerate(source_dataset["images"])}
    copy_count = max(1, count // len(image_indices))
    # Encoding the polygons again for each copy would take longer than the measurement.
    templates = [
        (
            image_indices[annotation["image_id"]],
            json.dumps({k: v for k, v in annotation.items() if k not in ("id", "image_id")}),
        )
        for annotation in source_dataset["annotations"]
    ]
    with file.open("w") as stream:
        stream.write(
            json.dumps({"images": images, "categories": source_dataset["categories"]})[:-1] + ', "annotations": ['
        )
        for index, (image_index, text) in enumerate(islice(cycle(templates), config.scale_count(ANNOTATION_COUNT))):
            image_id = (index // len(templates) % copy_count * len(image_indices) + image_index) % count
            stream.write(f'{"," if index else ""}{{"id": {index}, "image_id": {image_id}, {text[1:]}')
        stream.write("]}")


def _measure_reading(read: Callable[..., Any], *arguments: Path) -> Cost:
    before, start = read_resident_mb(), time.perf_counter()
    with redirect_stdout(io.StringIO()):
        opened = read(*arguments)
    seconds = time.perf_counter() - start
    gc.collect()
    cost = Cost(seconds, read_peak_mb() - before, read_resident_mb() - before)
    del opened
    return cost
