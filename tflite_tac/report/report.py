"""The Report that users get: its content, with the ways to render it."""

from dataclasses import dataclass
from typing import Any

from tflite_tac.report.formats import render
from tflite_tac.report.model import ReportData, as_plain


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """Where each op should run, where it will run, and why. Costs are in `cost_unit`."""

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as plain dicts and lists."""
        plain: dict[str, Any] = as_plain(self)
        return plain

    def render(self, format: str = "text", *, ops: bool = False) -> str:
        """The report in one of the forms of `--format`. `ops` adds a line for every op."""
        return render(self, format, ops=ops)

    def __str__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        """A notebook shows the page, in a frame that keeps its styles and script to itself."""
        from tflite_tac.report.markup import framed

        return framed(self.render("html"))

    def __repr__(self) -> str:
        return f"<Report of {self.model or 'a model'!r}: plan {self.plan.cost:g} {self.cost_unit}>"
