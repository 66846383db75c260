"""Count a labeled dataset's boxes, list its problems and draw a contact sheet."""

import argparse
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedframe.cli.dataset_options import add_dataset_options, get_dataset_options
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

if TYPE_CHECKING:
    from feedframe.dataframe.formats.inspection import Inspection


_DEFAULT_SHEET_PATH = "contact-sheet.jpg"
_SHEET_IMAGE_COUNT = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser, split_help="the split to inspect (default: all)")
    sheet_group = parser.add_mutually_exclusive_group()
    sheet_group.add_argument("-o", "--out", metavar="FILE", help=f"contact sheet path (default: {_DEFAULT_SHEET_PATH})")
    sheet_group.add_argument("--no-draw", action="store_true", help="do not write a contact sheet")
    parser.add_argument("--json", action="store_true", help="print the counts and problems as JSON")


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.dataframe.formats.inspection import inspect_dataset

    inspection = inspect_dataset(arguments.dataset, arguments.split, arguments.images, **get_dataset_options(arguments))
    summary = inspection.to_dict()
    try:
        if arguments.out is None and not arguments.no_draw and _is_inside_dataset(arguments, inspection):
            logger.info("Skipped the contact sheet inside the dataset directory; specify a path with --out")
        elif not arguments.no_draw:
            _save_contact_sheet(inspection, arguments.out)
    finally:  # Print last, because a reader such as `head` terminates the command by closing the pipe.
        print(json.dumps(summary) if arguments.json else "\n".join(_format_summary(summary, inspection)))


def _is_inside_dataset(arguments: argparse.Namespace, inspection: "Inspection") -> bool:
    """Whether a contact sheet in the working directory would be read as one of the dataset's images."""
    cwd = Path.cwd()
    roots = [Path(path).resolve() for path in (arguments.dataset, arguments.images) if path]
    if any(cwd.is_relative_to(root) or (root.is_file() and root.parent == cwd) for root in roots):
        return True
    directories = {path.rpartition(os.sep)[0] for path in inspection.get_image_paths()}
    return str(cwd) in map(os.path.realpath, filter(os.path.isdir, directories))


def _save_contact_sheet(inspection: "Inspection", output_path: str | None) -> None:
    from feedframe.dataframe import DataFrame
    from feedframe.dataframe.sources.detection_dataset import build_plan_from_annotations
    from feedframe.ops.io.drawing_files import check_drawing_target, save_drawing
    from feedframe.ops.io.overwrite_protection import reject_input_overwrite

    path = output_path or _DEFAULT_SHEET_PATH
    if not output_path:
        try:
            check_drawing_target(Path(path))
        except InputError as error:  # The counts are the result, so the command still succeeds.
            logger.warning("Skipped the contact sheet: %s", error)
            return
    sample, captions = inspection.select_images(_SHEET_IMAGE_COUNT)
    if not len(sample):
        logger.info("Skipped the contact sheet: no image is readable")
        return
    reject_input_overwrite(inspection.get_image_paths(), [Path(path)])
    plan = build_plan_from_annotations(sample, "inspect", crowd=True)
    frame = DataFrame.from_plan(
        plan.with_columns(DataFrame({"label": captions}).plan.columns)
    )  # `show` prints `label`.
    sheet = frame.show(_SHEET_IMAGE_COUNT, output_path)
    if not output_path:
        save_drawing(sheet, path, quality=92)
    logger.info("Drew %s", path)


def _format_summary(summary: dict[str, Any], inspection: "Inspection") -> Iterator[str]:
    yield "{format}: {images:,} images, {boxes:,} boxes".format_map(summary)
    yield "Images without boxes: {background_images:,}".format_map(summary)
    yield "Crowd or difficult boxes: {crowd_boxes:,}\n".format_map(summary)
    splits = summary["splits"] | ({"total": summary} if len(summary["splits"]) > 1 else {})
    rows = [["", *splits]]
    rows += [[key, *(f"{split[key]:,}" for split in splits.values())] for key in ("images", "boxes")]
    for name in summary["classes"]:
        rows.append([f"  {name}", *(f"{split['classes'].get(name, 0):,}" for split in splits.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
    if sizes := summary["box_sizes"]:
        yield "\nBox areas: {small:,} under 32 x 32, {medium:,} under 96 x 96, {large:,} larger".format_map(sizes)
        for side in ("width", "height"):
            yield "Box {}s: {min:g} to {max:g} pixels, median {median:g}".format(side, **sizes[side])
    counts_by_kind = Counter(problem.kind for problem in inspection.problems)
    yield "\nProblems: " + (", ".join(f"{count:,} {kind}" for kind, count in counts_by_kind.items()) or "none")
    cwd_prefix = f"{Path.cwd()}{os.sep}"
    for problem in inspection.problems:
        yield f"  {problem}".replace(f" {cwd_prefix}", " ")
