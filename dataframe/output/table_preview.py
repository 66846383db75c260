"""Formats the first rows of a frame as a text or HTML table."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from html import escape
from itertools import islice
from typing import Any

import numpy as np

from feedframe.dataframe.execution.executor import iterate_rows
from feedframe.dataframe.output.contact_sheet import draw_thumbnail, split_into_rows
from feedframe.dataframe.output.explain import format_summary
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.steps.images.read import read_image
from feedframe.dataframe.values.row import Row
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES
from feedframe.ops.errors import InputError
from feedframe.ops.image.visualization import encode_data_url
from feedframe.ops.io.urls import redact_url
from feedframe.ops.runtime.lazy_imports import is_tensor

MAX_PREVIEW_ROW_COUNT = 1000
_MAX_CELL_LENGTH = 48
_MAX_LISTED_ITEM_COUNT = 8
_THUMBNAIL_SIDE = 128
_MAX_THUMBNAILS_PER_CELL = 4
_NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"
"""Without these, a notebook would typeset the text between two dollar signs."""


def format_text_table(frame: FrameBase, row_count: int) -> str:
    plan = frame.plan
    results = _format_first_rows(frame, row_count, lambda row: list(_format_cells(plan, row).values()))
    table = [list(plan.columns), *(cells for cells in results if isinstance(cells, list))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        str(cells) if isinstance(cells, InputError) else "  ".join(map(str.ljust, cells, widths, strict=True)).rstrip()
        for cells in (table[0], *results)
    ]
    return "\n".join([format_summary(plan), *lines, *_describe_remainder(plan, len(results))])


def format_html_table(frame: FrameBase, row_count: int) -> str:
    """Thumbnails come from the frame's images, or else from its encoded files, or else from its paths."""
    plan, file_names, path_names = frame.plan, set[str](), set[str]()

    def format_row(row: Row) -> tuple[dict[str, str], dict[str, str]]:
        file_names.update(name for name, value in row.items() if isinstance(value, bytes))
        path_names.update(name for name, value in row.items() if _is_image_path(value))
        return _format_cells(plan, row), {name: _format_thumbnails(plan, row, name) for name in row}

    results = _format_first_rows(frame, row_count, format_row)
    thumbnails = [{} if isinstance(result, InputError) else result[1] for result in results]
    for names in file_names, path_names:
        if any(html for row_thumbnails in thumbnails for html in row_thumbnails.values()):
            break
        for name in names:
            for row_thumbnails, html in zip(thumbnails, _format_file_thumbnails(frame, row_count, name), strict=True):
                row_thumbnails[name] = html
    rows = [
        f'<td colspan="{len(plan.columns)}">{escape(str(result))}</td>'
        if isinstance(result, InputError)
        else "".join(f"<td>{row_thumbnails[name]}{escape(text)}</td>" for name, text in result[0].items())
        for result, row_thumbnails in zip(results, thumbnails, strict=True)
    ]
    header = "".join(f"<th>{escape(name)}</th>" for name in plan.columns)
    body = "".join(f"<tr><th>{index}</th>{cells}</tr>" for index, cells in enumerate(rows))
    footer = "".join(f"<p>{text}</p>" for text in _describe_remainder(plan, len(results)))
    return (
        f'<div class="{_NO_MATH_CLASSES}"><p>{escape(format_summary(plan))}</p>'
        f"<table><thead><tr><th></th>{header}</tr></thead><tbody>{body}</tbody></table>{footer}</div>"
    )


def _format_first_rows[Result](
    frame: FrameBase, row_count: int, format_row: Callable[[Row], Result]
) -> list[Result | InputError]:
    """Return a result or an error for each row, because displaying a frame must not raise `InputError`."""

    def format_rows(positions: range) -> list[Result | InputError]:
        try:
            return list(map(format_row, iterate_rows(frame.plan, frame.next_epoch, positions)))
        except InputError as error:
            if len(positions) <= 1:
                return [error]
        return [result for position in positions for result in format_rows(range(position, position + 1))]

    return format_rows(range(min(row_count, frame.plan.order.length, MAX_PREVIEW_ROW_COUNT)))


def _describe_remainder(plan: Plan, shown_count: int) -> list[str]:
    return [f"... and {plan.order.length - shown_count:,} more"] if shown_count < plan.order.length else []


def _format_cells(plan: Plan, row: Row) -> dict[str, str]:
    # The result of `value_counts` has a column for the names.
    has_names = "class_name" in row
    return {
        name: _format_value(value, () if has_names else plan.columns[name].classes or ()) for name, value in row.items()
    }


def _format_value(value: Any, classes: tuple[str, ...]) -> str:
    if classes and getattr(value, "ndim", 0) == 1 and (summary := _summarize_labels(value.tolist(), classes)):
        value = summary
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        if value.ndim > 1 or (value.ndim and max(value.shape) > _MAX_LISTED_ITEM_COUNT):
            return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
        value = value.tolist()
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, list | tuple):
        is_short = len(value) <= _MAX_LISTED_ITEM_COUNT
        text = f"[{', '.join(_format_value(item, classes) for item in value)}]" if is_short else f"{len(value)} items"
    else:
        value = f"{value} ({classes[value]})" if _is_class_index(value, classes) else value
        text = f"{value:.6g}" if isinstance(value, float) else " ".join(redact_url(str(value)).split())
    half_length = _MAX_CELL_LENGTH // 2
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: half_length - 3]}...{text[-half_length:]}"


def _summarize_labels(labels: list[Any], classes: tuple[str, ...]) -> str:
    """Return a text such as "3 person, 1 boat", or an empty one unless all `labels` index `classes`."""
    if not all(_is_class_index(label, classes) for label in labels):
        return ""
    return ", ".join(f"{count} {classes[label]}" for label, count in Counter(labels).most_common())


def _is_class_index(value: Any, classes: tuple[str, ...]) -> bool:
    return type(value) is int and 0 <= value < len(classes)


def _is_image_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and redact_url(str(value)).lower().endswith(IMAGE_SUFFIXES)


def _format_file_thumbnails(frame: FrameBase, row_count: int, name: str) -> list[str]:
    """Return the HTML of each row. It is empty for a file that `read_image` cannot read, or a URL that it may not."""
    columns = {name: frame.plan.columns[name], **frame.plan.get_annotation_columns(name)}
    # A replacement row would show another file than the one that the cell names.
    plan = replace(frame.plan, columns=columns, options=replace(frame.plan.options, on_error="raise"))
    plan = read_image(FrameBase.from_plan(plan), name, name).plan
    results = _format_first_rows(frame.with_plan(plan), row_count, lambda row: _format_thumbnails(plan, row, name))
    return [html if isinstance(html, str) else "" for html in results]


def _format_thumbnails(plan: Plan, row: Row, name: str) -> str:
    urls, members = [], split_into_rows(plan, row)
    if (column := plan.columns[name]).role == "views":  # Show the views of one row.
        plan = replace(plan, columns={name: replace(column, role="plain")})
        members = ({name: view} for member in islice(members, 1) for view in member[name])
    with suppress(InputError):  # Annotations that do not fit the image must not hide the row's values.
        for member in islice(members, _MAX_THUMBNAILS_PER_CELL):
            if image := draw_thumbnail(plan, member, name, _THUMBNAIL_SIDE):
                urls.append(encode_data_url(image, _THUMBNAIL_SIDE, "jpeg", quality=90, subsampling=0))
    return " ".join(f'<img alt="" src="{url}">' for url in urls) + "<br>" if urls else ""
