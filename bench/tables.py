"""Results as lines of text and as Markdown tables."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from bench.comparison import Comparison

_LISTED_RESULT_COUNT = 10


def format_line(result: Any) -> str:
    verdict = "" if _has_no_target(result) else ": met" if result.is_target_met else ": NOT MET"
    return f"  {result}{verdict}"


def format_markdown(results: Iterable[Any]) -> str:
    """A table for each run of results with the same columns."""
    tables = []
    for columns, rows in groupby(map(_get_cells, results), tuple):
        lines = [columns, ["---"] * len(columns), *(row.values() for row in rows)]
        tables.append("\n".join(f"| {' | '.join(map(_escape_cell, line))} |" for line in lines))
    return "\n\n".join(tables)


def find_lowest_ratios(results: Iterable[Any]) -> list[Comparison]:
    """The comparisons with the lowest ratio to their target, or none if the results are few."""
    comparisons = [result for result in results if isinstance(result, Comparison) and result.target]
    return (
        sorted(comparisons, key=lambda comparison: comparison.ratio / comparison.target)[:_LISTED_RESULT_COUNT]
        if len(comparisons) > _LISTED_RESULT_COUNT
        else []
    )


def _has_no_target(result: Any) -> bool:
    return not getattr(result, "target", True)


def _get_cells(result: Any) -> dict[str, str]:
    cells: dict[str, str] = result.get_cells() if hasattr(result, "get_cells") else {"result": str(result)}
    if _has_no_target(result):
        return cells | {"met": ""} if "target" in cells else cells
    return cells | {"met": "yes" if result.is_target_met else "**no**"}


def _escape_cell(text: str) -> str:
    return " ".join(text.replace("|", "\\|").split())
