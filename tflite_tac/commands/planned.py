"""From a model and planning options to a plan and its report."""

from dataclasses import dataclass, replace

from tflite_tac.commands.options import Planning
from tflite_tac.commands.stored_plan import Stored, read_stored
from tflite_tac.placement.blockers import blockers
from tflite_tac.placement.forecast import Forecast, forecast
from tflite_tac.placement.pins import resolve_pins
from tflite_tac.placement.plan import Plan, plan
from tflite_tac.report.build import build_report
from tflite_tac.report.model import Report
from tflite_tac.serde.reader import ModelFile


@dataclass(frozen=True)
class Planned:
    forecast: Forecast
    """Its `model` is the one that was planned: the file's own, or that after rewrites."""
    plan: Plan
    report: Report


def plan_file(file: ModelFile, planning: Planning, stored: Stored | None = None) -> Planned:
    """Compute a plan, whatever the file holds already."""
    stored = stored or read_stored(file.model)
    pinned = resolve_pins(file.model, planning.target, planning.filters)
    stock = forecast(file.model, planning.target)
    chosen = plan(stock, planning.strategy, pinned.pins)
    report = build_report(
        stock,
        chosen,
        blockers(stock),
        name=file.source.file_name,
        stored_plan=stored.state,
        warnings=[*planning.warnings, *pinned.warnings],
    )
    return Planned(stock, chosen, report)


def with_warnings(report: Report, *warnings: str) -> Report:
    return replace(report, warnings=[*report.warnings, *warnings])
