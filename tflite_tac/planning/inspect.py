"""Look at a model without changing it."""

from dataclasses import replace
from typing import Unpack

from tflite_tac.placement.blockers import blockers
from tflite_tac.placement.pins import Pins, resolve_pins
from tflite_tac.placement.stored_plan import read_stored
from tflite_tac.planning.flags import as_flags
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
    planning = planning_from(options, model)
    file = read_model(model)
    planning, stored = planning.for_model(file.model), read_stored(file.model)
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
    if planning.is_plain:
        pins = resolve_pins(file.model, planning.target, planning.filters).pins
        planned = on_enforcing(plan_file(file, planning, stored), planning, pins)
        planned = advised(planned, planning, pins)
    else:
        from tflite_tac.planning.planner import Planner, Purpose

        with Planner(file, planning, Purpose.LOOK, stored) as planner:
            planned = planner.plan()
    report = planned.report
    if report.rewrite_effect:
        from tflite_tac.planning.annotate import sized_report

        report = sized_report(file, planning, planned)
    if planned.forecast.model is not file.model:
        # Nothing has been written, so the next command must make these changes too.
        flags = _merged(as_flags(options, rewrites=True), report.advised_flags or [])
        report = replace(report, advised_flags=flags)
    report = with_phones(report, planned.forecast)
    if stored.state == "stale":
        return with_warnings(report, f"the stored plan is stale ({stored.problem}); annotate again")
    return report


def _merged(given: list[str], advised: list[str]) -> list[str]:
    """Advice on rewriting repeats the flags that were given."""
    return (
        advised
        if "--rewrite" in advised
        else given + [each for each in advised if each not in given]
    )


def read_metadata(model: ModelInput) -> runtime_metadata.RuntimeMetadata | None:
    """The stored plan as it is, or None. `inspect` tells whether it still fits the graph."""
    file = read_model(model)
    data = file.model.find_metadata(runtime_metadata.NAME)
    with blaming(file.source.name):
        return None if data is None else runtime_metadata.decode(data)
