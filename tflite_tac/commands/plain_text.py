"""Lay out the short reports of `verify`, `split` and `run`."""

from collections.abc import Sequence

from tflite_tac.errors import UsageError
from tflite_tac.report.summary import Table
from tflite_tac.report.text import table_lines
from tflite_tac.report.wording import printable


def is_json(format: str) -> bool:
    """These reports have two forms. Raises UsageError for any other."""
    name = format.strip().lower()
    if name not in ("text", "json"):
        raise UsageError(f"unknown format {format!r}; choose from text, json")
    return name == "json"


def table(header: Sequence[str], align: str, rows: Sequence[Sequence[str]]) -> list[str]:
    """`align` has an l or an r for each column."""
    return table_lines(Table(list(header), align, [list(map(printable, row)) for row in rows]))
