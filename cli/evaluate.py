"""Evaluate a detector or a results file on a labeled dataset with the COCO metrics."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedframe.cli.dataset_options import (
    add_class_options,
    add_dataset_options,
    get_class_mapping,
    get_dataset_options,
    parse_class_pair,
)
from feedframe.cli.model_options import (
    add_model_options,
    get_network_options,
    get_provided_options,
    get_tile_options,
    join_process_group,
    load_detector,
)
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger

if TYPE_CHECKING:
    from feedframe.dataframe import DataFrame
    from feedframe.detector import Detector, Report

_SHAPE_OPTIONS: dict[str, dict[str, Any]] = {"bbox": {}, "segm": {"masks": True}, "keypoints": {"keypoints": True}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_options(parser)
    add = parser.add_argument
    add("--results", metavar="FILE", help="evaluate the detections in this COCO file instead of a model")
    add("--save-results", type=Path, metavar="FILE", help="write a COCO results file")
    add_model_options(parser)


def add_scoring_options(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser, split_help="the split to evaluate (default: the validation split)")
    add = parser.add_argument
    add("--id-scheme", metavar="dataset|zero-based|one-based|coco", help="the ids in a results file (default: dataset)")
    add("--max-detections", type=int, metavar="N", help="limit per image (default: 100, or the largest object count)")
    add("--iou-type", choices=_SHAPE_OPTIONS, default="bbox", help="what to score in a results file (default: bbox)")
    add("--keypoint-sigmas", type=parse_numbers, metavar="S,S,...", help="each keypoint's tolerance (default: COCO's)")
    add("--class-map", type=parse_class_pair, action="append", metavar="MODEL=DATASET", help="rename a model class")
    add("--report", type=Path, metavar="FILE", help="write an HTML report")
    add("--json", action="store_true", help="print the metrics as JSON, on the 0..1 scale")
    add_class_options(parser)


def parse_numbers(text: str) -> list[float]:
    return list(map(float, text.split(",")))


def has_model_options(arguments: argparse.Namespace) -> bool:
    return bool(arguments.family or get_network_options(arguments) or get_tile_options(arguments))


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.detector import ranks

    if arguments.results and (arguments.model or has_model_options(arguments)):
        raise InputError("--results cannot be combined with --model or the network options")
    if arguments.id_scheme and not arguments.results:
        raise InputError("--id-scheme requires --results")
    with join_process_group(arguments):
        report = _compute_report(arguments)
        if not ranks.is_first():
            return
    if arguments.save_results:
        report.save_results(arguments.save_results)
    if arguments.report:
        report.save_html(arguments.report)
        logger.info("Wrote %s", arguments.report)
    # Print last, because a reader such as `head` terminates the command by closing the pipe.
    print(json.dumps(report.to_dict()) if arguments.json else report)


def _compute_report(arguments: argparse.Namespace) -> "Report":
    from feedframe.detector import ranks

    frame = open_scored_frame(arguments).shard()
    assert frame.annotations is not None
    detector = None if arguments.results else load_detector(arguments)
    if ranks.is_first():
        inputs = [arguments.dataset, frame.annotations.origin, *frame.annotations.paths.to_pylist()]
        _prepare_outputs(arguments, [*inputs, *(detector.files if detector else [arguments.results])])
    ranks.all_gather_object(None)  # A barrier: no rank starts before rank 0 has validated the outputs.
    if detector:
        return score_detector(arguments, frame, detector)
    return score_results(arguments, frame, arguments.results, dict(arguments.class_map or ()))


def score_detector(arguments: argparse.Namespace, frame: "DataFrame", detector: "Detector") -> "Report":
    from feedframe.detector import ranks

    if arguments.iou_type != "bbox" or arguments.keypoint_sigmas:
        raise InputError("--iou-type and --keypoint-sigmas apply only to results files, because models detect boxes")
    options = get_provided_options(arguments, "max_detections", "batch_size") | get_tile_options(arguments)
    return detector.evaluate(frame, class_map=dict(arguments.class_map or ()), progress=ranks.is_first(), **options)


def score_results(
    arguments: argparse.Namespace, frame: "DataFrame", path: str, class_map: dict[str, str] | None
) -> "Report":
    from feedframe.detector import Evaluator

    evaluator = Evaluator(frame, **get_provided_options(arguments, "max_detections", "iou_type", "keypoint_sigmas"))
    evaluator.load_results(path, id_scheme=arguments.id_scheme, class_map=class_map)
    return evaluator.compute()


def _prepare_outputs(arguments: argparse.Namespace, inputs: list[StrPath | None]) -> None:
    """Validate the output paths before the evaluation starts."""
    from feedframe.cli.paths import prepare_outputs
    from feedframe.detector.evaluation.coco_results import check_results_target
    from feedframe.detector.evaluation.html.page import check_page_target

    prepare_outputs(inputs, [path for path in (arguments.save_results, arguments.report) if path])
    if arguments.save_results:
        check_results_target(arguments.save_results)
    if arguments.report:
        check_page_target(arguments.report)


def open_scored_frame(arguments: argparse.Namespace) -> "DataFrame":
    from feedframe.dataframe import DataFrame
    from feedframe.dataframe.formats import validation_split
    from feedframe.dataframe.formats.format_detection import open_dataset
    from feedframe.detector import ranks
    from feedframe.detector.evaluation.leakage import log_training_overlap

    split, options = arguments.split, get_dataset_options(arguments)
    if split is None and (split := validation_split(arguments.dataset, images=arguments.images, **options)):
        logger.info("Scoring the split %r; --split selects another", split)
    shape_options = _SHAPE_OPTIONS[arguments.iou_type]
    frame = DataFrame.from_annotations(arguments.dataset, split, images=arguments.images, **options, **shape_options)
    if ranks.is_first():
        dataset = open_dataset(arguments.dataset, arguments.images, **options)
        log_training_overlap(dataset, dataset.resolve_split(split), frame.column("path"))
    return frame.map_classes(mapping) if (mapping := get_class_mapping(arguments)) else frame
