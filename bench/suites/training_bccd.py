"""Fine-tuning on BCCD with the defaults: its time, test AP50, parity with OpenCV, and the wait for data"""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from bench.config import BenchmarkConfig
from bench.processes import Limit, check_limit
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, train

IS_SLOW = True
MIN_AP50 = 0.85
_MIN_COMPARED_SCORE = 0.25
"""OpenCV zeroes scores under 0.2."""


@dataclass(frozen=True)
class Score:
    ap50: float
    images: int
    is_target_met: bool

    def get_cells(self) -> dict[str, str]:
        description = f"AP50 on {self.images} test images"
        return {"measurement": description, "value": f"{self.ap50:.3f}", "target": f"at least {MIN_AP50}"}

    def __str__(self) -> str:
        return "{measurement:<60} {value:>8}, target {target}".format(**self.get_cells())


def run(config: BenchmarkConfig) -> list[Limit | Score]:
    dataset = config.data / "datasets" / "bccd_full"
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        trained = train(dataset, config.weights, out=directory, device="cpu", threads=config.threads, progress=True)
        minutes = (time.perf_counter() - start) / 60
        test = DataFrame.from_annotations(dataset, "test")
        report = trained.detector.evaluate(test)
        pixels, score = compare_with_opencv(trained.path, test)
    return [
        check_limit("training, with validation after each epoch", minutes, 15, "minutes"),
        check_limit("fraction of the time spent waiting for data", 100 * trained.profile.waiting_share, 5, "%"),
        Score(report.ap50, report.images, is_target_met=report.ap50 >= MIN_AP50),
        check_limit("OpenCV on the darknet export: largest difference of a box", pixels, 0.5, "pixels"),
        check_limit("OpenCV on the darknet export: largest difference of a score", 100 * score, 1, "%"),
    ]


def compare_with_opencv(model: Path, frame: DataFrame) -> tuple[float, float]:
    """The maximum differences of coordinates and scores, over boxes above `_MIN_COMPARED_SCORE` before NMS."""
    detector = Detector.load(model, device="cpu", precision="fp32")
    weights, cfg, _ = detector.save(model.with_suffix(".weights"))
    opencv_network = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    pairs = []
    for batch in detector.prepare(frame).batch(1):
        actual = detector.decode(detector.heads(batch["image"]))[0, :, :5].numpy()
        opencv_network.setInput((batch["image"] / 255).numpy())
        by_cell = opencv_network.forward(opencv_network.getUnconnectedOutLayersNames())
        rows = np.concatenate([head[anchor::3] for head in by_cell for anchor in range(3)])
        centers, sizes = (rows[:, first : first + 2] * detector.network.input[:0:-1] for first in (0, 2))
        expected = np.column_stack([centers - sizes / 2, centers + sizes / 2, rows[:, 5:].max(axis=1)])
        pairs.append(abs(actual - expected)[np.maximum(actual[:, 4], expected[:, 4]) > _MIN_COMPARED_SCORE])
    differences = np.concatenate(pairs)
    return float(differences[:, :4].max()), float(differences[:, 4].max())
