"""Compare the AP of two models or results files on a labeled dataset, with confidence intervals."""

import argparse
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from feedframe.cli import evaluate
from feedframe.cli.model_options import add_inference_options, add_network_options, get_provided_options, load_detector
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

if TYPE_CHECKING:
    from feedframe.detector import Detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    evaluate.add_scoring_options(parser)
    add = parser.add_argument
    add("a", metavar="A", help="the baseline: a model file, or a .json results file")
    add("b", metavar="B", help="the candidate, likewise")
    add("--confidence", type=float, metavar="LEVEL", help="the confidence level of the intervals (default: 0.95)")
    add("--resamples", type=int, metavar="N", help="the number of bootstrap resamples (default: 2000)")
    add("--seed", type=int, metavar="N", help="the seed of the resamples (default: 0)")
    group = parser.add_argument_group("options of both models")
    add_network_options(group)
    add_inference_options(parser, group)


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.cli.paths import prepare_outputs
    from feedframe.detector.evaluation.html.page import check_page_target
    from feedframe.detector.model_comparison import compare, is_results_path, validate_bootstrap_options

    options = get_provided_options(arguments, "confidence", "resamples", "seed")
    validate_bootstrap_options(**options)
    paths = [arguments.a, arguments.b]
    if all(map(is_results_path, paths)) and evaluate.has_model_options(arguments):
        raise InputError("the model options do not apply to results files")
    if arguments.id_scheme and not any(map(is_results_path, paths)):
        raise InputError("--id-scheme requires a .json results file")
    frame = evaluate.open_scored_frame(arguments)
    detectors = {path: _load_model(arguments, path) for path in paths if not is_results_path(path)}
    if arguments.report:
        prepare_outputs([arguments.dataset, *paths], [arguments.report])
        check_page_target(arguments.report)
    class_map = dict(arguments.class_map or ())
    reports = {
        path: evaluate.score_results(arguments, frame, path, None if detectors else class_map)
        for path in filter(is_results_path, paths)
    }
    reports |= {path: evaluate.score_detector(arguments, frame, detector) for path, detector in detectors.items()}
    if Path(arguments.a).name == Path(arguments.b).name:  # Such as best.gguf from two runs.
        reports = {path: replace(report, model=path) for path, report in reports.items()}
    comparison = compare(frame, reports[arguments.a], reports[arguments.b], **options)
    if arguments.report:
        comparison.save_html(arguments.report)
        logger.info("Wrote %s", arguments.report)
    print(json.dumps(comparison.to_dict()) if arguments.json else comparison)


def _load_model(arguments: argparse.Namespace, path: str) -> "Detector":
    """With two models, each receives only the options of its format, and `--family` only if its file needs one."""
    from feedframe.detector.model_comparison import is_results_path
    from feedframe.detector.models.loader import is_onnx_path
    from feedframe.detector.runners.onnx_families import UnknownFamilyError

    values = vars(arguments) | {"model": path}
    is_onnx = [is_onnx_path(side) for side in (arguments.a, arguments.b) if not is_results_path(side)]
    if len(set(is_onnx)) > 1:
        values |= dict.fromkeys(("cfg", "mask", "backend", "precision") if is_onnx_path(path) else ("family",))
    elif is_onnx == [True, True] and arguments.family:
        with suppress(UnknownFamilyError):
            return load_detector(argparse.Namespace(**values | {"family": None}))
    return load_detector(argparse.Namespace(**values))
