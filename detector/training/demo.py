"""An end-to-end demo, from a synthetic dataset to an evaluation report. It needs no download."""

from pathlib import Path
from typing import NamedTuple, cast

from feedframe.dataframe import DataFrame
from feedframe.detector.evaluation.report import Report
from feedframe.detector.network.graph import ResizeMode
from feedframe.detector.training.config import TrainingConfig
from feedframe.detector.training.data_pipeline import build_training_frame
from feedframe.detector.training.run_directory import lock_run_directory
from feedframe.detector.training.shapes import paint_dataset
from feedframe.detector.training.train import train
from feedframe.ops.log import logger

IMAGE_COUNTS = {"train": 480, "val": 48, "test": 100}
SIZE = 128
EPOCHS = 6


class Demo(NamedTuple):
    report: Report
    """The evaluation on the test images, which are not used for training or model selection."""
    dataset: Path
    test_pictures: Path
    sheet: Path
    model: Path
    page: Path


def run_demo(out: Path, progress: bool = False) -> Demo:
    """Generate a synthetic dataset, train a detector on it from scratch, and evaluate the detector.

    Args:
        out: The output directory. It must be new or empty, or contain an earlier demo, which is resumed.
        progress: Whether to show progress bars.

    Returns:
        A named tuple of the test `report` and the paths `dataset`, `test_pictures` (the test image directory),
        `sheet` (a contact sheet of training images), `model` and `page` (the HTML report).

    Raises:
        InputError: If `out` contains other files, or another process is using it.

    Example:
        >>> detector = Detector.load(run_demo(Path("demo")).model)
    """
    dataset, sheet, page = out / "shapes", out / "contact-sheet.jpg", out / "report.html"
    with lock_run_directory(out, "demo.json", {"pictures": IMAGE_COUNTS}):
        if not (dataset / "data.yaml").exists():
            logger.info("Generating %d synthetic images of shapes in %s", sum(IMAGE_COUNTS.values()), dataset)
            paint_dataset(dataset, IMAGE_COUNTS)
        run = train(dataset, out=out / "run", scratch=True, size=SIZE, epochs=EPOCHS, progress=progress)
        if not sheet.exists():  # The sheet is the same in every run, so an existing file is never replaced.
            frame = DataFrame.from_annotations(dataset, "train")
            fit = cast(ResizeMode, run.detector.fit)
            augmented_frame = build_training_frame(frame, (SIZE, SIZE), fit, TrainingConfig())
            augmented_frame.show(24, sheet, size=2 * SIZE, per_row=6)
        report = run.detector.evaluate(DataFrame.from_annotations(dataset, "test"), progress=progress)
        report.save_html(page)
    return Demo(report, dataset, dataset / "test" / "images", sheet, run.path, page)
