"""Read a table of whole-model timings, as a spreadsheet may have saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tflite_tac.calibration.numerals import Numerals
from tflite_tac.errors import UsageError
from tflite_tac.settings import read_text

HEADER = ("model", "device", "milliseconds")

_DELIMITERS = ",;\t|"
# Words that a heading may hold, the most telling first: beside `backend`, `device` is the phone.
_MODEL_WORDS = ("model", "graph", "file", "filename", "network", "name")
_DEVICE_WORDS = ("backend", "delegate", "accelerator", "device", "hardware", "processor")
_TIME_WORDS = ("latency", "time", "timing", "duration", "inference", "avg", "average", "median")
_UNITS_US = {
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 1e3),
    **dict.fromkeys(("us", "μs", "usec", "usecs", "micros", "microsecond", "microseconds"), 1.0),
    **dict.fromkeys(("ns", "nsec", "nanosecond", "nanoseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1e6),
}
_BLANKS = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "#n/a", "null", "none", "nan")
_SUMMARY = re.compile(r"(grand |sub-? ?)?totals?|sum|average|mean|median", re.IGNORECASE)
_TIME = re.compile(r"(?P<number>.*?) ?(?P<unit>[^\W\d_]{0,15})", re.DOTALL)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_MAX_US = 1e12

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Timing:
    line: int
    model: str
    device: str
    """In upper case."""
    microseconds: float | None
    """None if the cell was left empty."""


@dataclass(frozen=True)
class _Layout:
    model: int
    device: int
    time: int
    width: int
    unit_us: float = 1e3

    def cells(self, row: list[str]) -> list[str]:
        return [row[at] if at < len(row) else "" for at in (self.model, self.device, self.time)]


def read_timings(path: Path) -> list[Timing]:
    """Raises UsageError, naming the line, for anything that could only be guessed at."""
    text = unicodedata.normalize("NFC", read_text(path))
    if text.startswith(("PK\x03\x04", "\xd0\xcf\x11\xe0")) or "\0" in text:
        raise UsageError(f"{path}: not a text file; in a spreadsheet, save it as CSV")
    for find in (_below_header, _without_header):
        for delimiter in _DELIMITERS:
            try:
                if found := find(list(_rows(text, delimiter))):
                    return _timings(*found, delimiter)
            except (csv.Error, ValueError) as error:
                raise UsageError(f"{path}: {error}") from error
    raise UsageError(f"{path}: found no header with the columns {', '.join(HEADER)}")


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [_clean(cell) for cell in row]
        if (any(cells) and not re.match(r"#|//", cells[0])) or _layout(cells):
            yield reader.line_num, cells


def _clean(cell: str) -> str:
    """Without invisible characters, and without the marks that keep a cell text in Excel."""
    cell = _COLOUR_CODE.sub("", cell)
    text = " ".join("".join(c for c in cell if unicodedata.category(c) != "Cf").split())
    return text[2:-1] if re.fullmatch(r'=".*"', text) else text.strip("'\x1a")


def _below_header(rows: list[_Row]) -> tuple[_Layout, list[_Row]] | None:
    """Whatever stands above the header is a title."""
    for at, (line, header) in enumerate(rows):
        if layout := _layout(header):
            if len(rivals := _time_columns(header)) > 1:
                names = " and ".join(repr(header[column]) for column in rivals)
                raise ValueError(f"line {line}: {names} could each be the time; keep one")
            return _below_units(layout, [row for row in rows[at + 1 :] if row[1] != header])
    return None


def _below_units(layout: _Layout, rows: list[_Row]) -> tuple[_Layout, list[_Row]]:
    """The unit may stand in a row of its own."""
    unit = "".join(_words(layout.cells(rows[0][1])[2])) if rows else ""
    if unit in _UNITS_US:
        return replace(layout, unit_us=_UNITS_US[unit]), rows[1:]
    return layout, rows


def _without_header(rows: list[_Row]) -> tuple[_Layout, list[_Row]] | None:
    first = rows[0][1] if rows else []
    fits = len(first) >= len(HEADER) and first[1].isidentifier() and first[2][:1].isdigit()
    return (_Layout(0, 1, 2, len(HEADER)), rows) if fits else None


def _words(heading: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", heading))
    # The s of "model's" is no unit.
    lower = re.sub(r"['\u2019]s\b", "", spaced.lower())
    return re.findall(r"[^\W_]+", lower)


def _layout(header: list[str]) -> _Layout | None:
    times = _time_columns(header)
    words = [[] if at in times else _words(heading) for at, heading in enumerate(header)]

    def column(wanted: tuple[str, ...], taken: int | None = None) -> int | None:
        matches = [
            (rank, len(found), at)
            for at, found in enumerate(words)
            for rank, word in enumerate(wanted)
            if at != taken and {word, f"{word}s"} & set(found)
        ]
        return min(matches)[2] if matches else None

    device = column(_DEVICE_WORDS)
    model = column(_MODEL_WORDS, device)
    if not times or device is None or model is None:
        return None
    units = [_UNITS_US[word] for word in _words(header[times[0]]) if word in _UNITS_US]
    width = max(at for at, heading in enumerate(header) if heading) + 1
    return _Layout(model, device, times[0], width, *units[:1])


def _time_columns(header: list[str]) -> list[int]:
    """The columns that pass the first test that any column passes."""
    units = set(_UNITS_US)
    tests: list[Callable[[set[str]], object]] = [
        lambda words: words == {HEADER[2]},
        lambda words: words & units and (words & set(_TIME_WORDS) or words <= units),
        lambda words: words & set(_TIME_WORDS),
        lambda words: words & units,
    ]
    words = [set(_words(heading)) for heading in header]
    found = ([at for at, each in enumerate(words) if test(each)] for test in tests)
    return next(filter(None, found), [])


def _timings(layout: _Layout, rows: list[_Row], delimiter: str) -> list[Timing]:
    entries = []
    for line, row in rows:
        model, device, time = layout.cells(row)
        is_note = time.lower() in _BLANKS or any(map(_SUMMARY.fullmatch, row))
        if is_note and device.lower() in _BLANKS:
            continue
        if any(row[layout.width :]):
            raise ValueError(
                f"line {line} has more cells than the {layout.width} columns; "
                f"put quotes around a value that holds {delimiter!r}"
            )
        if not model or not device:
            raise ValueError(f"line {line} names no {'device' if model else 'model'}")
        entries.append((line, model, unicodedata.normalize("NFKC", device).upper(), time))
    numerals = Numerals([_split_unit(entry[3])[0] for entry in entries], delimiter)
    return [
        Timing(line, model, device, _microseconds(line, time, numerals, layout.unit_us))
        for line, model, device, time in entries
    ]


def _split_unit(cell: str) -> tuple[str, str]:
    parts = _TIME.fullmatch(unicodedata.normalize("NFKC", cell).lower())
    assert parts
    return parts["number"], parts["unit"]


def _microseconds(line: int, cell: str, numerals: Numerals, unit_us: float) -> float | None:
    if cell.lower() in _BLANKS:
        return None
    number, unit = _split_unit(cell)
    try:
        if unit and unit not in _UNITS_US:
            raise ValueError("is not a number")
        value = numerals.read(number) * _UNITS_US.get(unit, unit_us)
        if not 1 / _MAX_US < value < _MAX_US:
            raise ValueError("is out of range" if value > 0 else "must be above 0")
    except ValueError as error:
        raise ValueError(f"line {line}: the time {cell!r} {error}") from None
    return value
