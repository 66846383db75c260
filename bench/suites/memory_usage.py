"""Peak resident memory when evaluating the images once and ten times (Linux)"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.config import BenchmarkConfig
from bench.processes import read_peak_mb, run_in_new_process
from feedframe.dataframe import DataFrame

COPY_COUNT = 10
LIMIT_MB = 1500
# Only the scorer's data may grow: the detections, hotcoco's copy of them, and the ground truth.
MAX_BYTES_PER_DETECTION = 500


@dataclass(frozen=True)
class PeakMemory:
    images: int
    detections: int
    mb: float

    def __str__(self) -> str:
        return f"{self.images:6,} images {self.detections:8,} detections {self.mb:6.0f} MB"


@dataclass(frozen=True)
class MemoryGrowth:
    small: PeakMemory
    large: PeakMemory
    bytes_per_detection: float
    is_target_met: bool

    def __str__(self) -> str:
        return (
            f"{self.small}\n  {self.large}\n    {self.bytes_per_detection:.0f} bytes an added detection, "
            f"target under {MAX_BYTES_PER_DETECTION} and under {LIMIT_MB} MB in all"
        )


def run(config: BenchmarkConfig) -> list[MemoryGrowth]:
    with tempfile.TemporaryDirectory() as directory:
        repeated = Path(directory) / "repeated.json"
        _write_repeated(config.annotations, repeated)
        # Each runs in a new process. The first may compile the kernels, so it is discarded.
        files = (config.annotations, config.annotations, repeated)
        _, small, large = (run_in_new_process(_measure_evaluation, config, file) for file in files)
    growth = (large.mb - small.mb) * 1e6 / (large.detections - small.detections)
    return [MemoryGrowth(small, large, growth, is_target_met=growth < MAX_BYTES_PER_DETECTION and large.mb < LIMIT_MB)]


def _write_repeated(source: Path, target: Path) -> None:
    dataset = json.loads(source.read_bytes())
    for records, key in (("images", "id"), ("annotations", "image_id")):
        dataset[records] = [
            record | {key: record[key] * COPY_COUNT + copy} for copy in range(COPY_COUNT) for record in dataset[records]
        ]
    target.write_text(json.dumps(dataset))


def _measure_evaluation(config: BenchmarkConfig, annotations: Path) -> PeakMemory:
    report = config.detector().evaluate(DataFrame.from_coco(annotations, images=config.images))
    return PeakMemory(report.images, report.detections, read_peak_mb())
