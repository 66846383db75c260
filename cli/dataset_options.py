"""The options of every command that opens a dataset."""

import argparse
from typing import Any

from feedframe.cli.model_options import get_provided_options


def add_dataset_options(parser: argparse.ArgumentParser, split_help: str) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="a directory, .zip or file: COCO, YOLO, VOC, CVAT, LabelMe or CSV")
    add("--images", metavar="DIR", help="the directory of the dataset's images")
    add("--split", help=split_help)
    add = parser.add_argument_group("dataset options (an error message names any that is required)").add_argument
    add("--size-mismatch", metavar="rescale|ignore", help="how to handle images that differ from their declared size")
    add("--exif", metavar="apply|ignore|per_image", help="whether the boxes follow EXIF orientations")
    add("--delimiter", type=_parse_delimiter, metavar="CHAR", help="the CSV field delimiter; \\t is a tab")
    add("--decimal", metavar=".|,", help="the CSV decimal separator")
    add("--box-format", metavar="FORMAT", help="the CSV box format: xyxy, xywh or cxcywh, optionally normalized_*")


def get_dataset_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_provided_options(arguments, "size_mismatch", "exif", "delimiter", "decimal", "box_format")


def _parse_delimiter(text: str) -> str:
    return "\t" if text == "\\t" else text


def add_class_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("class options (repeatable)").add_argument
    add("--rename-class", type=parse_class_pair, action="append", metavar="OLD=NEW", help="rename or merge a class")
    add("--drop-class", action="append", metavar="NAME", help="remove a class of the dataset, with its objects")


def get_class_mapping(arguments: argparse.Namespace) -> dict[str, str | None]:
    return dict(arguments.rename_class or ()) | dict.fromkeys(arguments.drop_class or ())


def parse_class_pair(text: str) -> tuple[str, str]:
    source, target = text.split("=", 1)
    return source.strip(), target.strip()
