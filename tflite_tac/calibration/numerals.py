"""Read a column of numbers whose decimal mark may be a point or a comma."""

import re
from collections.abc import Sequence
from contextlib import suppress

_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_NAMES = {".": "point", ",": "comma"}


class Numerals:
    """1,234 can be read two ways, so the column's other numbers decide, or else nothing does."""

    def __init__(self, column: Sequence[str], delimiter: str) -> None:
        readings = [_readings(text) for text in column]
        self._marks = {mark for found in readings if len(found) == 1 for mark in found}
        # Spreadsheets that write decimal commas put semicolons between cells.
        if not self._marks and delimiter != ";" and not any("," in text for text in column):
            self._marks = {"."}

    def read(self, text: str) -> float:
        """Raises ValueError with the end of a sentence about the number."""
        readings = _readings(text)
        if not readings:
            raise ValueError("is not a number")
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if len(self._marks) == 1:
            return readings[next(iter(self._marks))]
        mark = "," if "," in text else "."
        raise ValueError(
            f"is ambiguous: write {text}0 if that is a decimal {_NAMES[mark]}, "
            f"or {text.replace(mark, '')} if it separates thousands"
        )


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark with which the text is a number."""
    found = {}
    for mark, other in (".,", ",."):
        whole = rf"\d*|[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+"
        if re.fullmatch(rf"[+-]?(?:{whole})(?:[{mark}]\d*)?(?:e[+-]?\d+)?", text):
            with suppress(ValueError):
                found[mark] = float(re.sub(f"[{other}{_SPACERS}]", "", text).replace(mark, "."))
    return found
