"""Reads the cells of a CSV file as text. Arrow parses; this module finds the delimiter and the header."""

import codecs
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial, reduce
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedframe.dataframe.formats.csv_types import CsvCells, CsvError, convert_table, map_chunks
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath

_SAMPLE_RECORD_COUNT = 100
_NON_QUOTE_NON_NEWLINE_BYTES = bytes(set(range(256)) - set(b'"\r\n'))
_NUMERIC_CELL = re.compile(rb"-?[\d.,]*")

_Record = re.Match[bytes]


def read_csv_table(
    path: StrPath, types: Mapping[str, Any] | None = None, decimal: str | None = None, **options: Any
) -> pa.Table:
    """Read a CSV file into typed columns. `options` go to `read_csv_cells`."""
    try:
        return convert_table(read_csv_cells(Path(path), **options), types or {}, decimal)
    except CsvError as error:
        raise InputError(f"{path}: {error}") from None


def read_csv_cells(path: Path, delimiter: str | None = None, names: Sequence[str] | None = None) -> CsvCells:
    """Read a UTF-8 CSV file as trimmed strings, with null for empty cells and without blank rows."""
    if delimiter is not None and not re.fullmatch(r"[\t !#-~]", delimiter):
        raise CsvError(f"delimiter must be one ASCII character other than a quote, but is {delimiter!r}")
    source, delimiter, first_line, column_count, has_quotes = _locate_table(path, delimiter, names)
    try:
        columns = _parse_columns(source, delimiter, column_count, has_quotes)
    except CsvError:  # Arrow rejects short rows.
        content = pa.input_stream(source, compression=None).read()
        content = _compile_record(delimiter).sub(partial(_resize_record, delimiter, column_count), content)
        columns = _parse_columns(pa.py_buffer(content), delimiter, column_count, has_quotes)
    lines = np.arange(1, len(columns[0]) + 1, dtype=np.int32)
    for column in columns if has_quotes else ():
        newline_counts = map_chunks(partial(pc.count_substring, pattern="\n"), column, pa.int32())
        lines[1:] += np.cumsum(newline_counts.fill_null(0).to_numpy()[:-1], dtype=np.int32)
    columns = [map_chunks(_trim_cells, column, pa.string()) for column in columns]
    first_row = first_line - 1 if names else first_line
    names = names or [column[first_row - 1].as_py() or "" for column in columns]
    columns, lines = [column[first_row:] for column in columns], lines[first_row:]
    if all(column.null_count for column in columns):
        is_filled = reduce(pc.or_, map(pc.is_valid, columns))
        columns, lines = [column.filter(is_filled) for column in columns], lines[is_filled.to_numpy()]
    named_columns = {}
    for position, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if name in named_columns:
            raise CsvError(f"two columns are named {name!r}; rename one")
        if name or column.null_count < len(column):
            named_columns[name or f"column_{position}"] = column
    return CsvCells(named_columns, lines, delimiter)


def _locate_table(
    path: Path, delimiter: str | None, names: Sequence[str] | None
) -> tuple[Path | pa.Buffer, str, int, int, bool]:
    """Return Arrow's input, the delimiter, the first line, the column count and whether quotes occur."""
    original = path.read_bytes()
    try:
        original.isascii() or original.decode()
        invalid_offset = original.find(b"\0")
    except UnicodeDecodeError as error:
        invalid_offset = error.start
    if invalid_offset >= 0:
        line = _get_line_number(original, invalid_offset)
        raise CsvError(f"line {line} is not UTF-8 text, or has a NUL byte; save the file as 'CSV UTF-8'")
    content = original.removeprefix(codecs.BOM_UTF8)
    if marker := re.match(rb'(\s*)(?:```\w*|"?sep=([\t !#-~])"?(?=[\r\n]))', content):  # A code fence, or sep=.
        delimiter = delimiter or (marker[2] or b"").decode()
        content = marker[1] + content[marker.end() :].rstrip(b" \r\n").removesuffix(b"```")
    records = _compile_record(delimiter or ",;\t|").finditer(content)
    sample = list(islice((record for record in records if record[0].strip(b' ",;\t|')), _SAMPLE_RECORD_COUNT))
    if not sample:
        raise CsvError("the file is empty")
    delimiter = delimiter or _detect_delimiter(sample, names)
    first_record = sample[0] if names else _find_header(sample, delimiter)
    first_line = _get_line_number(content, first_record.start())
    # Titles become empty lines, which preserves the line numbers.
    content = _normalize_quotes(b"\n" * (first_line - 1) + content[first_record.start() :], delimiter)
    # Given the path, Arrow streams the file, so its bytes and its table are never in memory together.
    source = path.absolute() if content is original and path.is_file() else pa.py_buffer(content)
    return source, delimiter, first_line, len(names or _split_cells(first_record, delimiter)), b'"' in content


def _get_line_number(content: bytes, offset: int) -> int:
    return len(content[: offset + 1].splitlines())


@cache
def _compile_quoted_cell(delimiters: str) -> re.Pattern[bytes]:
    """Match from a quote that opens a cell. Group 1 is missing unless a quote closes the cell."""
    cell_character, padding = rf"[^{re.escape(delimiters)}\r\n]", "" if delimiters == " " else " *+"
    return re.compile(rf'(?<!{cell_character}){padding}"(?:((?:[^"]++|"")*+"){padding}(?!{cell_character}))?'.encode())


def _compile_record(delimiters: str) -> re.Pattern[bytes]:
    return re.compile(rb'(?:%b|[^\r\n][^" \r\n]*+)++' % _compile_quoted_cell(delimiters).pattern)


def _split_cells(record: _Record, delimiter: str) -> list[bytes]:
    """Split a record to count and classify its cells. Delimiters inside quoted cells are removed."""
    separator = delimiter.encode()
    text = _compile_quoted_cell(delimiter).sub(lambda cell: cell[0].replace(separator, b""), record[0])
    return [cell.strip(b' "') for cell in text.split(separator)]


def _is_image_name(cell: bytes) -> bool:
    return cell.decode().lower().endswith(IMAGE_SUFFIXES)


def _is_data(cells: list[bytes]) -> bool:
    is_pandas_header = cells == [b"%d" % index for index in range(len(cells))]
    return any(map(_is_image_name, cells)) or (not is_pandas_header and all(map(_NUMERIC_CELL.fullmatch, cells)))


def _has_header_evidence(rows: Sequence[list[bytes]]) -> bool:
    """Whether some column has text in the first row, and numbers or image names in most of the other rows."""
    for first, *cells in zip_longest(*rows, fillvalue=b""):
        is_value = [_is_image_name(cell) or bool(_NUMERIC_CELL.fullmatch(cell)) for cell in cells if cell]
        if not _NUMERIC_CELL.fullmatch(first) and 2 * sum(is_value) > len(is_value):
            return True
    return False


def _detect_delimiter(sample: Sequence[_Record], names: Sequence[str] | None) -> str:
    """Return the delimiter that splits the most consecutive records, which must be half of `sample`."""
    scores = {}
    for delimiter in filter(lambda text: any(text.encode() in record[0] for record in sample), ",;\t|"):
        rows = [_split_cells(record, delimiter) for record in sample]
        split_rows = [cells for cells in rows if len(cells) > 1]
        # In a file of one column, list cells contain a delimiter that the first record lacks.
        if 2 * len(split_rows) >= len(rows) and (len(rows[0]) > 1 or not _is_data(split_rows[0])):
            runs = (list(run) for is_split, run in groupby(rows, lambda cells: len(cells) > 1) if is_split)
            scores[delimiter] = len(rows[0]) == len(names or ()), max(map(len, runs))
    best, *alternatives = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())] or [","]
    if alternatives:
        raise CsvError(f"the delimiter may be {best!r} or {alternatives[0]!r}", "delimiter", "pass delimiter=")
    return "," if names and len(names) == 1 else best


def _find_header(sample: Sequence[_Record], delimiter: str) -> _Record:
    """Skip titles: records narrower than the table that have one cell or lie above a blank line."""
    rows = [_split_cells(record, delimiter) for record in sample]
    widths = [max((count for count, cell in enumerate(cells, 1) if cell), default=1) for cells in rows]
    table_width = max(widths, key=lambda width: (widths.count(width), width))
    header_index, is_ambiguous = 0, False
    for index in range(1, next(index for index, width in enumerate(widths) if width >= table_width) + 1):
        gap = sample[0].string[sample[index - 1].end() : sample[index].start()]
        has_blank_line = len(gap.splitlines()) > 1
        if (widths[header_index] == 1 or has_blank_line) and not _is_data(rows[index]):
            # The previous record may instead belong to a single column whose cells contain `delimiter`.
            header_index, is_ambiguous = index, len(rows[index - 1]) == 1 and not has_blank_line
    if _is_data(rows[header_index]):
        line = _get_line_number(sample[0].string, sample[0].start())
        cause = f"line {line} holds data, {sample[0][0].decode()!r:.60}, not column names"
        raise CsvError(cause, "names", "add a header, or pass names=[...]")
    if is_ambiguous and len(rows[header_index]) > 1 and not _has_header_evidence(rows[header_index:]):
        line = _get_line_number(sample[0].string, sample[header_index].start())
        cause = f"line {line} may be a header below a title, or a single cell that contains {delimiter!r}"
        fix = "remove the title, or for a single column pass delimiter= with a character that no cell contains"
        raise CsvError(cause, "delimiter", fix)
    return sample[header_index]


def _normalize_quotes(content: bytes, delimiter: str) -> bytes:
    """Arrow takes a quote after a space literally, and extends an unclosed quote over the following rows."""

    def strip_cell(cell: re.Match[bytes]) -> bytes:
        if cell[1] is None:
            raise CsvError(f"line {_get_line_number(content, cell.start())}: a quote is misplaced or never closed")
        return b'"' + cell[1]

    if b'"' not in content:
        return content
    has_unbalanced_quotes = b'"' in content.translate(None, _NON_QUOTE_NON_NEWLINE_BYTES).replace(b'""', b"")
    is_regular = not has_unbalanced_quotes and b' "' not in content
    return content if is_regular else _compile_quoted_cell(delimiter).sub(strip_cell, content)


def _resize_record(delimiter: str, column_count: int, record: _Record) -> bytes:
    """Pad a short record with empty cells, and remove the trailing delimiters of a long one."""
    excess_count, separator = len(_split_cells(record, delimiter)) - column_count, delimiter.encode()
    if not record[0].endswith(separator * excess_count):
        line = _get_line_number(record.string, record.start())
        cause = f"line {line} has {column_count + excess_count} cells, but there are {column_count} columns"
        raise CsvError(cause, "delimiter", f"quote the cells that contain {delimiter!r}, or pass delimiter=")
    return record[0].removesuffix(separator * excess_count) + separator * -excess_count


def _parse_columns(source: Path | pa.Buffer, delimiter: str, count: int, has_quotes: bool) -> list[pa.ChunkedArray]:
    names = list(map(str, range(count)))
    options = pyarrow.csv.ConvertOptions(check_utf8=False, null_values=[""], strings_can_be_null=True)
    options.column_types = dict.fromkeys(names, pa.string())
    try:
        table = pyarrow.csv.read_csv(
            pa.input_stream(source, compression=None),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False),
            options,
        )
    except pa.ArrowInvalid as error:
        raise CsvError(str(error)) from None
    return list(table.columns)


def _trim_cells(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(cells)
    return cells if trimmed.equals(cells) else pc.if_else(pc.not_equal(trimmed, ""), trimmed, None)
