"""The forms that a Report can take. Each renderer is imported when it is asked for."""

import json
from collections.abc import Sequence

from tflite_tac.errors import UsageError, suggestion
from tflite_tac.report.model import ReportData
from tflite_tac.settings import normal_key

EXPLORER = "model-explorer"
METRICS = ("device", "forecast", "reason", "cost")
"""Model Explorer reads one file a metric. `model-explorer:cost` picks one; the first is usual."""
FORMATS = ("text", "json", "markdown", "html", EXPLORER, *(f"{EXPLORER}:{m}" for m in METRICS))


def checked_format(name: str, known: Sequence[str] = FORMATS) -> str:
    """The format as `known` spells it."""
    for each in known:
        if normal_key(each) == normal_key(name):
            return each
    hint = suggestion(name, known) or f"; choose from {', '.join(known)}"
    raise UsageError(f"unknown format {name!r}{hint}")


def render(report: ReportData, name: str, *, ops: bool = False) -> str:
    form, _, metric = checked_format(name).partition(":")
    if form == "json":
        return json.dumps(report, default=vars)
    if form == "markdown":
        from tflite_tac.report.markdown import render_markdown

        return render_markdown(report, ops=ops)
    if form == "html":
        from tflite_tac.report.page import render_page

        return render_page(report)
    if form == EXPLORER:
        from tflite_tac.report.explorer import render_overlay

        return render_overlay(report, metric or METRICS[0])
    from tflite_tac.report.text import render_text

    return render_text(report, ops=ops)


def is_json(format: str) -> bool:
    """These reports have two forms. Raises UsageError for any other."""
    name = format.strip().lower()
    if name not in ("text", "json"):
        raise UsageError(f"unknown format {format!r}; choose from text, json")
    return name == "json"
