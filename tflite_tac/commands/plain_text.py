"""Lay out the short reports of `verify`, `split` and `run`."""

from collections.abc import Sequence

from tflite_tac.errors import UsageError


def is_json(format: str) -> bool:
    """These reports have two forms. Raises UsageError for any other."""
    name = format.strip().lower()
    if name not in ("text", "json"):
        raise UsageError(f"unknown format {format!r}; choose from text, json")
    return name == "json"


def printable(text: str) -> str:
    """A name from a file must not break a line or steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
