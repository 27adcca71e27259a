"""Look at a model without changing it."""

from typing import Unpack

from tflite_tac.placement.blockers import blockers
from tflite_tac.placement.pins import Pins
from tflite_tac.placement.stored_plan import read_stored
from tflite_tac.planning.options import Planning, PlanningOptions, given, planning_from
from tflite_tac.planning.pipeline import Planned, advised, on_enforcing, plan_file, with_warnings
from tflite_tac.report.build import build_report
from tflite_tac.report.phones import with_phones
from tflite_tac.report.report import Report
from tflite_tac.serde import runtime_metadata
from tflite_tac.serde.reader import blaming, read_model
from tflite_tac.serde.source import ModelInput


def inspect(model: ModelInput, **options: Unpack[PlanningOptions]) -> Report:
    """Report on the stored plan, or on a new one if there is none or any option is given.

    A stored plan that no longer fits the graph is set aside with a warning.
    """
    planning = planning_from(options)
    file = read_model(model)
    stored = read_stored(file.model)
    if stored.found and not given(options):
        forecast, plan = stored.found
        name = file.source.file_name
        report = build_report(
            forecast,
            plan,
            blockers(forecast),
            name=name,
            stored_plan="current",
            stored=True,
            warnings=stored.warnings,
        )
        if stored.has_stand_ins:
            return report
        no_pins: Pins = [{} for _ in file.model.subgraphs]
        planning = Planning(forecast.target)
        planned = on_enforcing(Planned(forecast, plan, report), planning, no_pins)
        return with_phones(advised(planned, planning, no_pins).report, forecast)
    planned = plan_file(file, planning, stored, advise=True)
    report = with_phones(planned.report, planned.forecast)
    if stored.state == "stale":
        return with_warnings(report, f"the stored plan is stale ({stored.problem}); annotate again")
    return report


def read_metadata(model: ModelInput) -> runtime_metadata.RuntimeMetadata | None:
    """The stored plan as it is, or None. `inspect` tells whether it still fits the graph."""
    file = read_model(model)
    data = file.model.find_metadata(runtime_metadata.NAME)
    with blaming(file.source.name):
        return None if data is None else runtime_metadata.decode(data)
