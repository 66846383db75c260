"""`compare`, which scores two detectors on one frame and resamples their difference."""

import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path

from feedframe.dataframe import DataFrame
from feedframe.detector.detector import Detector
from feedframe.detector.evaluation.comparison import Comparison, compare_reports
from feedframe.detector.evaluation.evaluator import Evaluator
from feedframe.detector.evaluation.report import Report
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.validation import require_integer, require_seed

CONFIDENCE = 0.95
RESAMPLE_COUNT = 2000


def compare(
    frame: DataFrame,
    a: Detector | Report | StrPath,
    b: Detector | Report | StrPath,
    *,
    class_map: Mapping[str, str] | None = None,
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> Comparison:
    """Compute the difference in AP between two detectors, with a paired bootstrap interval over the images.

    Args:
        frame: An unbatched frame with annotations, such as `DataFrame.from_coco` returns.
        a: The baseline: a `Detector`, a model file or a `.json` results file, which is evaluated with default
            settings, or a `Report` on `frame` for any other settings.
        b: The candidate, in any of the same forms.
        class_map: Maps the class names of each detector to the dataset's. It does not apply to a results file.
        confidence: The confidence level of each interval, between 0 and 1.
        resamples: The number of bootstrap resamples, from 100 to 100,000.
        seed: The seed of the resamples.

    Returns:
        The `Comparison`, whose differences are `b` minus `a`.

    Raises:
        InputError: If an argument is invalid, a detector cannot be evaluated on `frame`, or `a` and `b` are scored on
            different images, annotations or classes.

    Example:
        >>> comparison = compare(frame, "old.gguf", "new_results.json")
        >>> print(comparison.ap.difference, comparison.ap.low, comparison.ap.high)
    """
    validate_bootstrap_options(confidence, resamples, seed)
    sides = [_load_side(name, side) for name, side in (("a", a), ("b", b))]
    reports = [_compute_report(frame, side, class_map) for side in sides]
    return compare_reports(reports[0], reports[1], float(confidence), int(resamples), int(seed))


def validate_bootstrap_options(confidence: float = CONFIDENCE, resamples: int = RESAMPLE_COUNT, seed: int = 0) -> None:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.95, but is {confidence!r}")
    require_integer("resamples", resamples, minimum=100, maximum=100_000)
    require_seed(seed)


def is_results_path(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".json"


def _load_side(name: str, side: Detector | Report | StrPath) -> Detector | Report | Path:
    """Load a model file, so that an invalid `b` fails before `a` is evaluated."""
    if isinstance(side, Detector | Report):
        return side
    if not isinstance(side, str | os.PathLike):
        raise InputError(f"{name} must be a Detector, a Report or a path, but is {side!r:.60}")
    return Path(side) if is_results_path(side) else Detector.load(side)


def _compute_report(frame: DataFrame, side: Detector | Report | Path, class_map: Mapping[str, str] | None) -> Report:
    if isinstance(side, Report):
        return side
    if isinstance(side, Detector):
        return side.evaluate(frame, class_map=class_map)
    evaluator = Evaluator(frame)
    evaluator.load_results(side)
    return evaluator.compute()
