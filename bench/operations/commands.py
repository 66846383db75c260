"""The commands, each in a new process, compared with a script on common libraries."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bench.operations.case import BenchmarkCase, BenchmarkInputs, CaseTable
from bench.operations.detection import format_file_size, get_model_files, prepare_opencv_files
from bench.processes import get_script_path, run_command
from feedframe.detector.models.loader import load_model


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    factories = {
        "detect": _create_detect_case,
        "eval": _create_eval_case,
        "eval --results": _create_results_case,
        "inspect": _create_inspect_case,
        "convert": _create_convert_case,
    }
    return {f"feedframe {name}": partial(create, inputs) for name, create in factories.items()}


def _create_command_case(
    candidate: Sequence[object], baseline: str, baseline_arguments: Sequence[object], describe: Callable[[str], str]
) -> BenchmarkCase:
    run_baseline = partial(run_command, sys.executable, "-m", "bench.baseline_commands", *baseline_arguments)
    return BenchmarkCase(
        partial(run_command, get_script_path("feedframe"), *candidate), {baseline: run_baseline}, describe, is_slow=True
    )


def _describe_box_count(output: str) -> str:
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return f"{sum(record['boxes'] if 'boxes' in record else len(record['detections']) for record in records)} boxes"


def _describe_ap(output: str) -> str:
    return f"AP {json.loads(output)['ap']:.3f}"


def _get_model_arguments(inputs: BenchmarkInputs) -> list[object]:
    return ["-m", inputs.config.weights, "-d", "cpu", "--json"]


def _create_detect_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    paths = inputs.config.list_image_paths(inputs.count(0, 64) if inputs.large else 1)
    (baseline_directory := inputs.directory / "drawn").mkdir()
    candidate = [
        "detect",
        *paths,
        "-o",
        inputs.directory / inputs.select_by_size("drawn.jpg", "candidate"),
        *_get_model_arguments(inputs),
    ]
    return _create_command_case(
        candidate,
        "OpenCV dnn",
        ["detect", *prepare_opencv_files(inputs), baseline_directory, *paths],
        _describe_box_count,
    )


def _create_eval_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    candidate = ["eval", inputs.annotations, "--images", inputs.config.images, *_get_model_arguments(inputs)]
    baseline_arguments = ["evaluate", *prepare_opencv_files(inputs), inputs.annotations, inputs.config.images]
    return _create_command_case(candidate, "OpenCV dnn, pycocotools", baseline_arguments, _describe_ap)


def _create_results_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    candidate = ["eval", inputs.annotations, "--images", inputs.config.images, "--results", inputs.results, "--json"]
    return _create_command_case(candidate, "pycocotools", ["score", inputs.annotations, inputs.results], _describe_ap)


def _create_inspect_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    candidate = ["inspect", inputs.yolo / "data.yaml", "--no-draw", "--json"]
    return _create_command_case(candidate, "Ultralytics' scan", ["inspect", inputs.yolo], _describe_box_count)


def _create_convert_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    _, weights = get_model_files(inputs)
    network = load_model(weights).network
    layers = [(network.get_kernel_shape(index), layer.batch_norm) for index, layer in network.convolutions.items()]
    output_path: Path = inputs.directory / "converted.gguf"

    def describe(_: str) -> str:
        size = format_file_size(output_path)
        output_path.unlink()  # Prevents a stale output file in the next description.
        return size

    return _create_command_case(
        ["convert", weights, output_path], "gguf", ["convert", weights, output_path, json.dumps(layers)], describe
    )
