"""Converts the text columns of a CSV file to numbers and booleans."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedframe.ops.errors import InputError
from feedframe.ops.runtime.thread_pool import map_in_parallel

NOT_AVAILABLE = r"(?i:na|n/a|nan|null|none)"
_MISSING_CELL = rf"{NOT_AVAILABLE}|(?i:#n/a|#[^\s#]{{2,12}}[!?]|err:\d{{3}})"  # Also spreadsheet formula errors.
_GROUPING_SEPARATORS = {".": "[,'\u2019\u00a0\u202f]", ",": "[.'\u2019\u00a0\u202f]"}  # By decimal mark.
_SIGN = "[-+\N{MINUS SIGN}]?"
_MIN_PARALLEL_CELL_COUNT = 20_000
_PREFIX_CELL_COUNT = 64


class CsvError(InputError):
    """An error without the file's name. `fix` recommends `argument` as `from_csv` accepts it."""

    def __init__(self, cause: str, argument: str = "", fix: str = "") -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.argument = cause, argument


class CsvCells(NamedTuple):
    columns: Mapping[str, pa.ChunkedArray]
    lines: NDArray[np.int32]
    delimiter: str

    def describe_cell(self, name: str, row: int) -> str:
        return f"line {self.lines[row]}: {self.columns[name][row].as_py()!r:.60} in column {name!r}"


def map_chunks(function: Callable[..., pa.Array], cells: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """Apply `function` to the chunks in parallel. Arrow's compute functions use one core."""
    chunks = map_in_parallel(function, cells.chunks, should_parallelize=len(cells) > _MIN_PARALLEL_CELL_COUNT)
    return pa.chunked_array(chunks, dtype)


def match_cells(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return map_chunks(partial(pc.match_substring_regex, pattern=f"^(?:{pattern})$"), cells, pa.bool_())


def get_number_pattern(mark: str, *, allows_leading_zeros: bool) -> str:
    digits = r"\d+" if allows_leading_zeros else r"0|[1-9]\d*"
    integer = rf"(?:{digits}|[1-9]\d{{0,2}}(?:{_GROUPING_SEPARATORS[mark]}\d{{3}})+)"
    return rf"{_SIGN}(?:(?:{integer}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE]{_SIGN}\d+)?|(?i:inf))"


def convert_column(cells: CsvCells, name: str, requested_type: Any, decimal: str | None) -> pa.ChunkedArray:
    """Convert to `requested_type`, or if that is None to int64, float64 or bool where all cells fit."""
    if decimal not in (None, ".", ","):
        raise CsvError(f"decimal must be '.' or ',', but is {decimal!r}")
    text, is_typed = cells.columns[name], requested_type is not None
    dtype = _get_arrow_type(name, requested_type) if is_typed else None
    if dtype in (pa.string(), pa.large_string()):
        return text
    if not is_typed and (integers := parse_integers(text)) is not None:
        return integers
    if marks := _find_decimal_marks(text, allows_leading_zeros=is_typed):
        mark = _select_decimal_mark(cells, name, marks, decimal, is_typed)
        if mark == "," or not _match_all_cells(text, r"-?[\d.]+"):
            text = pc.if_else(match_cells(text, _MISSING_CELL), None, pc.utf8_ltrim(text, "+"))
            text = pc.replace_substring_regex(text, _GROUPING_SEPARATORS[mark], "")
            text = pc.replace_substring(pc.replace_substring(text, mark, "."), "\N{MINUS SIGN}", "-")
        dtype = dtype or (pa.int64() if _match_all_cells(text, r"-?\d+") else pa.float64())
        text = pc.replace_substring_regex(text, r"\.0*$", "") if pa.types.is_integer(dtype) else text
    elif not is_typed:
        return text.cast(pa.bool_()) if _match_all_cells(text, "(?i:true|false)") else text
    try:
        return map_chunks(lambda chunk: chunk.cast(dtype), text, dtype)
    except pa.ArrowException as error:
        if not is_typed:  # Ids too long for int64, whose last digits a float would lose.
            return cells.columns[name]
        row = pc.index(text, str(error).partition("'")[2].rpartition("'")[0]).as_py()  # Arrow quotes the cell.
        subject = cells.describe_cell(name, row) if row >= 0 else f"column {name!r}"
        raise CsvError(f"{subject} cannot be read as {dtype}") from None


def convert_table(cells: CsvCells, types: Mapping[str, Any], decimal: str | None) -> pa.Table:
    """Convert every column. A first row of units or a last row of totals is an error."""
    columns = cells.columns
    if unknown_names := [name for name in types if name not in columns]:
        raise CsvError(f"types names {unknown_names}, but the columns are {list(columns)}")
    if len(cells.lines) > 2:
        starts_with_text = not any(_find_decimal_marks(text[:1], True) for text in columns.values())
        for index, (name, text) in enumerate(columns.items()):
            fix = f"remove the line, or pass types={{{name!r}: str}} to read it as data"
            is_label = starts_with_text and text[0].is_valid and not _match_all_cells(text[:1], _MISSING_CELL)
            if name not in types and is_label and _find_decimal_marks(text[1:], False):
                raise CsvError(f"{cells.describe_cell(name, 0)} stands above numbers, like units; {fix}")
            if name not in types and not index and _match_all_cells(text[-1:], r"(?i:(grand )?totals?|sum):?"):
                raise CsvError(f"{cells.describe_cell(name, -1)} looks like a row of totals; {fix}")
    return pa.table({name: convert_column(cells, name, types.get(name), decimal) for name in columns})


def parse_integers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return the cells as int64 if that loses nothing, such as leading zeros. Faster than a regex."""
    with suppress(pa.ArrowInvalid):
        cells[:_PREFIX_CELL_COUNT].cast(pa.int64())
        integers = map_chunks(lambda chunk: chunk.cast(pa.int64()), cells, pa.int64())
        is_exact = map_chunks(lambda chunk: chunk.cast(pa.string()), integers, pa.string()).equals(cells)
        return integers if is_exact and cells.null_count < len(cells) else None
    return None


def _get_arrow_type(name: str, requested: Any) -> pa.DataType:
    with suppress(TypeError, pa.ArrowException):
        return requested if isinstance(requested, pa.DataType) else pa.from_numpy_dtype(np.dtype(requested))
    raise CsvError(f"the type of {name!r} must be str, int, float, bool or a numpy type, but is {requested!r}")


def _match_all_cells(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Whether the non-null cells all match, and there is one. A prefix is checked first to avoid a full pass."""
    prefix = [cell for cell in cells[:_PREFIX_CELL_COUNT].to_pylist() if cell is not None]
    if not all(map(re.compile(pattern, re.ASCII).fullmatch, prefix)):
        return False
    return bool(prefix if len(cells) <= _PREFIX_CELL_COUNT else pc.all(match_cells(cells, pattern)).as_py())


def _find_decimal_marks(cells: pa.ChunkedArray, allows_leading_zeros: bool) -> str:
    """Return the decimal marks with which every cell is a number or missing."""
    patterns = {mark: get_number_pattern(mark, allows_leading_zeros=allows_leading_zeros) for mark in ".,"}
    marks = "".join(mark for mark, pattern in patterns.items() if _match_all_cells(cells, f"{pattern}|{_MISSING_CELL}"))
    return "" if _match_all_cells(cells, _MISSING_CELL) else marks


def _select_decimal_mark(cells: CsvCells, name: str, marks: str, decimal: str | None, is_typed: bool) -> str:
    text, has_semicolons = cells.columns[name], cells.delimiter == ";"
    if marks == "." and decimal != ",":
        return "."
    comma_row, point_row = (pc.index(pc.match_substring(text, mark), True).as_py() for mark in ",.")
    if (row := max(comma_row, point_row)) < 0 or (decimal and decimal in marks):
        return decimal or "."
    if not decimal and comma_row < 0 and not has_semicolons:
        return "."
    if not decimal and marks == ",":
        # 3,1 may be a list. Spreadsheets with decimal commas write semicolons, and never both 3,1 and 3,10.
        fractions = text.filter(pc.match_substring(text, ",")).unique()
        if is_typed or (has_semicolons and len(pc.utf8_rtrim(fractions, "0").unique()) == len(fractions)):
            return ","
    cause = f"does not fit decimal={decimal!r}" if decimal else "can be read in more than one way"
    fix = f"pass decimal=',' or decimal='.', or types={{{name!r}: str}} to keep the text"
    raise CsvError(f"{cells.describe_cell(name, row)} {cause}", "decimal", fix)
