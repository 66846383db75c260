"""Opening a source and reading one column, so that no lazy work is omitted."""

from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
from pycocotools.coco import COCO
from torchvision.datasets import ImageFolder, VOCDetection

from bench.baseline_commands import scan_yolo_dataset
from bench.operations.case import CLASS_COUNT, BenchmarkCase, BenchmarkInputs, CaseTable
from bench.operations.epochs import create_epoch_case
from feedframe.dataframe import DataFrame


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    factories = {
        "DataFrame": _create_columns_case,
        "from_arrow": _create_arrow_case,
        "from_csv": _create_csv_case,
        "from_parquet": _create_parquet_case,
        "from_dataset": _create_dataset_case,
        "from_folder": _create_directory_case,
        "from_coco": _create_coco_case,
        "from_annotations, YOLO": _create_yolo_case,
        "from_annotations, VOC": _create_voc_case,
    }
    return {name: partial(create, inputs) for name, create in factories.items()}


def _create_table_case(
    source: Any, candidate: Callable[[Any], DataFrame], *readers: tuple[str, Callable[[Any], Any]]
) -> BenchmarkCase:
    def read_labels(read: Callable[[Any], Any]) -> Any:
        return read(source)["label"].to_numpy()

    return BenchmarkCase(
        lambda: candidate(source).column("label"), {name: partial(read_labels, read) for name, read in readers}
    )


def _create_columns_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    columns = {"label": inputs.table["label"].to_numpy(), "name": inputs.table["name"].tolist()}
    return _create_table_case(columns, DataFrame, ("pandas", pd.DataFrame))


def _create_arrow_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    return _create_table_case(pa.table(inputs.table), DataFrame.from_arrow, ("pandas", lambda table: table.to_pandas()))


def _create_csv_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    inputs.table.to_csv(file := inputs.directory / "table.csv", index=False)
    on_arrow = partial(pd.read_csv, engine="pyarrow")
    return _create_table_case(file, DataFrame.from_csv, ("pandas", pd.read_csv), ("pandas on pyarrow", on_arrow))


def _create_parquet_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    inputs.table.to_parquet(file := inputs.directory / "table.parquet")
    return _create_table_case(file, DataFrame.from_parquet, ("pandas", pd.read_parquet))


def _create_dataset_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    rows, batch = [{"image": image, "label": 0} for image in inputs.images], inputs.select_by_size(64, 8)
    frame = DataFrame.from_dataset(rows).batch(batch, layout="NHWC")
    return create_epoch_case(inputs, frame, "image", rows, {"torch": dict}, batch)


def _create_directory_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    root = inputs.directory / "classes"
    for label in range(CLASS_COUNT):
        (directory := root / str(label)).mkdir(parents=True)
        for index in range(inputs.count(10, 1000)):
            (directory / f"{index}.jpg").touch()
    return BenchmarkCase(
        lambda: DataFrame.from_folder(root).column("label"), {"ImageFolder": lambda: ImageFolder(root).targets}
    )


def _create_boxes_case(
    candidate: Callable[[], DataFrame], name: str, labels_by_image: Callable[[], list[Any]]
) -> BenchmarkCase:
    return BenchmarkCase(
        lambda: candidate().column("labels"),
        {name: labels_by_image},
        lambda labels: f"{len(labels)} images, {sum(map(len, labels))} boxes",
    )


def _create_coco_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    file = inputs.select_by_size(inputs.annotations, inputs.config.annotations)

    def run_baseline() -> list[Any]:
        with redirect_stdout(None):
            coco = COCO(file)
        return [[annotation["category_id"] for annotation in coco.imgToAnns[image]] for image in coco.imgs]

    return _create_boxes_case(
        partial(DataFrame.from_coco, file, inputs.config.images, crowd=True), "pycocotools", run_baseline
    )


def _create_yolo_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    candidate = partial(DataFrame.from_annotations, inputs.yolo / "data.yaml", "train")
    return _create_boxes_case(candidate, "Ultralytics, from its label cache", partial(scan_yolo_dataset, inputs.yolo))


def _create_voc_case(inputs: BenchmarkInputs) -> BenchmarkCase:
    root = inputs.config.data / "datasets" / inputs.select_by_size("voc_labelimg_raccoon", "bccd_full")
    directory = root / inputs.select_by_size("annotations", "Annotations")
    images = root / inputs.select_by_size("images", "JPEGImages")

    def read_objects(file: Path) -> Any:
        parsed = VOCDetection.parse_voc_xml(ElementTree.parse(file).getroot())["annotation"]
        return np.array([list(annotation["bndbox"].values()) for annotation in parsed["object"]], float)

    candidate = partial(DataFrame.from_annotations, directory, images=images)
    return _create_boxes_case(candidate, "torchvision", lambda: list(map(read_objects, directory.glob("*.xml"))))
