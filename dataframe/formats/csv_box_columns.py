"""Finds the columns of a CSV of boxes by their names, and parses its coordinates."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from feedframe.dataframe.formats.csv import read_csv_cells
from feedframe.dataframe.formats.csv_types import (
    NOT_AVAILABLE,
    CsvCells,
    CsvError,
    convert_column,
    get_number_pattern,
    match_cells,
)
from feedframe.ops.errors import InputError

_COLUMN_ALIASES = {
    "image": "filename file imagepath path filepath imagename imagefile image img imageid frame id",
    "class": "class classname labelname label category categoryname celltype name type classid categoryid",
    "left": "xmin x1 left xtl bboxx x",
    "top": "ymin y1 top ytl bboxy y",
    "right": "xmax x2 right xbr",
    "bottom": "ymax y2 bottom ybr",
    "box width": "bboxwidth boxwidth bboxw w width",
    "box height": "bboxheight boxheight bboxh h height",
    "box": "bbox boundingbox box",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "difficult": "difficult",
    "crowd": "iscrowd crowd isgroupof",
    "split": "split subset",
}
"""The accepted column names of each role, in order of preference, in lowercase and without punctuation."""
_BOX_ROLES = {
    "xyxy": ("left", "top", "right", "bottom"),
    "xywh": ("left", "top", "box width", "box height"),
    None: ("box",),
}
_GLOBAL_WHEAT_HEADER = ["image_id", "width", "height", "bbox", "source"]
_OPEN_IMAGES_HEADER = {"ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax"}
_FIXES = {
    "delimiter": "quote the cells that contain the delimiter, or specify it (delimiter=, --delimiter)",
    "decimal": "specify the decimal mark, '.' or ',' (decimal=, --decimal)",
    "names": "add a header such as filename,class,xmin,ymin,xmax,ymax",
}
"""The advice for each `from_csv` argument that a `CsvError` can recommend."""


class BoxColumns(NamedTuple):
    cells: Mapping[str, list[str]]
    """Keyed by role. Numbers are in Python syntax, and an empty cell is ""."""
    boxes: list[Any]
    """The coordinate strings of each row."""
    lines: list[int]
    box_format: str | None
    """The format that the header states, if any."""
    is_open_images: bool


def read_box_columns(file: Path, delimiter: str | None, decimal: str | None) -> BoxColumns:
    try:
        table = read_csv_cells(file, delimiter)
        header = list(table.columns)
        box_format, names = _find_columns(header)
        numeric_roles = {"width", "height", *_BOX_ROLES[box_format]} - {"box"}
        cells = {
            role: _normalize_numbers(table, name, decimal) if role in numeric_roles else _list_cells(table, name)
            for role, name in names.items()
        }
    except CsvError as error:
        raise InputError(f"{file}: {'; '.join(filter(None, [error.cause, _FIXES.get(error.argument)]))}") from None
    boxes: list[Any]
    if box_format is None:
        boxes = [_split_box_cell(cell) for cell in cells["box"]]
    else:
        boxes = list(zip(*(cells[role] for role in _BOX_ROLES[box_format]), strict=True))
    is_open_images = set(header) >= _OPEN_IMAGES_HEADER
    if is_open_images:
        display_names = _read_display_names(file.parent)
        cells["class"] = [display_names.get(label, label) for label in cells["class"]]
    box_format = "xywh" if header == _GLOBAL_WHEAT_HEADER else box_format
    return BoxColumns(cells, boxes, table.lines.tolist(), box_format, is_open_images)


def _find_columns(header: list[str]) -> tuple[str | None, dict[str, str]]:
    """Return the box format that the names in `header` state, and the column's name for each role."""
    all_box_roles = {role for roles in _BOX_ROLES.values() for role in roles}
    for box_format, box_roles in _BOX_ROLES.items():
        unused_names = {re.sub(r"[\W_]", "", name.lower()): name for name in header}
        names = {}
        for role, aliases in _COLUMN_ALIASES.items():
            alias = next(filter(unused_names.__contains__, aliases.split()), None)
            if alias and (role in box_roles or role not in all_box_roles):
                names[role] = unused_names.pop(alias)
        if {"image", *box_roles} <= set(names):
            return box_format, names
    raise CsvError(
        "a CSV of boxes needs columns such as filename, class, xmin, ymin, xmax and ymax, "
        f"but has {', '.join(header):.300}"
    )


def _list_cells(table: CsvCells, name: str) -> list[str]:
    return list(table.columns[name].fill_null("").to_pylist())


def _normalize_numbers(table: CsvCells, name: str, decimal: str | None) -> list[str]:
    """Convert numbers to Python syntax. Non-numeric cells keep their text, to be reported with their line."""
    text = table.columns[name]
    is_number = match_cells(text, "|".join(get_number_pattern(mark, allows_leading_zeros=True) for mark in ".,"))
    numbers = convert_column(table._replace(columns={name: pc.if_else(is_number, text, None)}), name, float, decimal)
    other_text = pc.if_else(match_cells(text, NOT_AVAILABLE), "", text)
    return list(pc.coalesce(numbers.cast(pa.string()), other_text, "").to_pylist())


def _split_box_cell(cell: str) -> list[str]:
    """Split `[1, 2, 3, 4]`, `(1,2,3,4)` or `1 2 3 4`."""
    return [] if re.fullmatch(NOT_AVAILABLE, cell) else re.findall(r"[^\s,;()\[\]]+", cell)


def _read_display_names(directory: Path) -> dict[str, str]:
    """Map Open Images' ids, such as /m/01g317, to the names in a class description file in `directory`."""
    if (file := max(directory.glob("*class-descriptions*.csv"), default=None)) is None:
        return {}
    try:
        table = read_csv_cells(file, ",", ["id", "name"])
    except CsvError as error:
        raise InputError(f"{file}: {error.cause}") from None
    labels, names = _list_cells(table, "id"), _list_cells(table, "name")
    counts = Counter(names)  # Two ids with one name must stay two classes.
    return {
        label: name if counts[name] == 1 else f"{name} ({label})" for label, name in zip(labels, names, strict=True)
    }
