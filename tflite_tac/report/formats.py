"""The forms that a Report can take."""

import json

from tflite_tac.errors import UsageError
from tflite_tac.report.model import Report

FORMATS = ("text", "json")


def checked_format(name: str) -> str:
    if name.lower() not in FORMATS:
        raise UsageError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    return name.lower()


def render(report: Report, name: str, *, ops: bool = False) -> str:
    if checked_format(name) == "json":
        return json.dumps(report, default=vars)
    from tflite_tac.report.text import render_text

    return render_text(report, ops=ops)
