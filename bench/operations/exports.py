"""Passing a frame to files, to a DataLoader and to a function of batches."""

import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from ultralytics.data.converter import convert_coco

from bench.operations.case import BenchmarkCase, BenchmarkInputs, CaseTable, consume_batches
from bench.operations.epochs import create_epoch_case
from feedframe.dataframe import DataFrame


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    factories = {
        "to_coco": _create_to_coco_case,
        "to_yolo": _create_to_yolo_case,
        "to_dataset": _create_to_dataset_case,
        "map_batches": _create_map_batches_case,
    }
    return {name: partial(create, inputs) for name, create in factories.items()}


def _write_coco_file(inputs: BenchmarkInputs) -> Path:
    """Write a COCO file, alone in its directory, with only the fields that `to_coco` writes."""
    (directory := inputs.directory / "exported").mkdir(exist_ok=True)
    source = inputs.select_by_size(inputs.annotations, inputs.config.annotations)
    DataFrame.from_coco(source, inputs.config.images).to_coco(file := directory / "instances_val.json")
    return file


def _create_to_coco_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    file = _write_coco_file(inputs)
    frame, content = DataFrame.from_coco(file), json.loads(file.read_bytes())

    def run_candidate() -> Path:
        frame.to_coco(output_path := inputs.directory / "candidate.json")
        return output_path

    def run_baseline() -> Path:
        (output_path := inputs.directory / "baseline.json").write_text(json.dumps(content))
        return output_path

    return BenchmarkCase(
        run_candidate, {"json": run_baseline}, lambda path: f"{len(json.loads(path.read_bytes())['images'])} images"
    )


def _create_to_yolo_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    """From a COCO file. Ultralytics writes only the labels; Feedframe also links the images and reads their EXIF."""
    file = _write_coco_file(inputs)

    def write_to_new_directory(write: Callable[[Path], Any]) -> Path:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            write(directory := Path(tempfile.mkdtemp(dir=inputs.directory), "set"))
        return directory

    return BenchmarkCase(
        partial(write_to_new_directory, lambda directory: DataFrame.from_coco(file).to_yolo(directory, images="link")),
        {
            "Ultralytics": partial(
                write_to_new_directory,
                lambda directory: convert_coco(str(file.parent), str(directory), cls91to80=False),
            )
        },
        lambda directory: f"{sum(item.read_text().count(chr(10)) for item in directory.glob('labels/*/*'))} boxes",
    )


def _create_to_dataset_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    batch = inputs.select_by_size(64, 8)
    frame = DataFrame({"image": inputs.images}).batch(batch)
    planar = {"torch": lambda image: {"image": torch.from_numpy(image).permute(2, 0, 1)}}
    case = create_epoch_case(inputs, frame, "image", inputs.images, planar, batch)
    loader = DataLoader(frame.to_dataset(), batch_size=None)
    return BenchmarkCase(partial(consume_batches, loader, "image"), case.baselines, case.describe)


def _create_map_batches_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    size = inputs.select_by_size(64, 8)

    def compute_maximum(batch: Any) -> Any:
        return batch["image"].flatten(1).amax(1)

    frame = DataFrame({"image": inputs.images}).map_batches(compute_maximum, "image", into="x", size=size)
    loader = DataLoader([{"image": item.permute(2, 0, 1)} for item in torch.from_numpy(inputs.images)], size)  # type: ignore[arg-type, var-annotated]
    return BenchmarkCase(partial(frame.column, "x"), {"torch": lambda: torch.cat(list(map(compute_maximum, loader)))})
