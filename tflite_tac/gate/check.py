"""The CI gate: hold models to budgets and baselines."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Unpack, cast

from tflite_tac.errors import TacError, UsageError, suggestion
from tflite_tac.gate.baseline import Baseline, baseline_of, find_baselines
from tflite_tac.gate.formats import CheckResult
from tflite_tac.gate.inputs import Input, find_inputs
from tflite_tac.gate.judge import judge
from tflite_tac.gate.result import ModelCheck
from tflite_tac.graph.builtin import OP_CODES
from tflite_tac.placement.pins import resolve_pins
from tflite_tac.planning.budgets import CHECKING, WAIVERS, Budgets, budgets_from
from tflite_tac.planning.config import Config, read_config
from tflite_tac.planning.flags import as_flags
from tflite_tac.planning.options import (
    PLACEMENT,
    Planning,
    PlanningOptions,
    Samples,
    Texts,
    flag_of,
    given,
    is_left_alone,
    planning_from,
)
from tflite_tac.planning.pipeline import Planned, advised, on_enforcing, plan_file, reported
from tflite_tac.report.build import as_text
from tflite_tac.report.model import FORMAT, UNITS_PER_MS
from tflite_tac.report.report import Report
from tflite_tac.serde.provenance import Provenance, history
from tflite_tac.serde.reader import ModelFile, read_model
from tflite_tac.serde.source import ModelInput, PathLike, Source

# A process takes about as long to start as this many ordinary models take to check.
_MODELS_PER_WORKER = 4
_MAX_DEFAULT_JOBS = 8


@dataclass(frozen=True)
class _Job:
    input: Input
    options: PlanningOptions
    budgets: Budgets
    baseline: Baseline | Path | Source | None
    lacks_baseline: bool
    """Whether one was asked for that has no entry for this model."""
    runs: bool


def check(
    models: ModelInput | Iterable[ModelInput],
    *,
    max_cpu_ops: int | None = None,
    min_gpu_share: float | str | None = None,
    max_latency_ms: float | None = None,
    max_size_mb: float | None = None,
    max_risks: int | None = None,
    allow_fallback: Texts | None = None,
    waive: Texts | None = None,
    baseline: PathLike | None = None,
    tolerance: float | str | None = None,
    config: PathLike | None = None,
    jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[PlanningOptions],
) -> CheckResult:
    """Judge the forecast of each model, given as files, folders or bytes, just as it is.

    Each is also run on the CPU, rounded as its devices round, unless `no_run` is set.
    A bad model is part of the result; only a wrong option raises. Arguments win over the TOML
    file `config`. `progress` is called with the number of models done, and of all.
    """
    arguments = locals()
    if rewriting := [key for key in given(options) if key not in PLACEMENT | CHECKING]:
        raise UsageError(f"check takes no {rewriting[0]}: rewrite with annotate, and check that")
    if baseline == "":
        # As from a variable that is not set. It would mean this folder, and so the models.
        raise UsageError("--baseline is empty")
    flags = {key: arguments[key] for key in CHECKING if arguments.get(key) is not None}
    flags |= given(options)
    settings = read_config(config)
    todo = _jobs(find_inputs(models), settings, flags)
    if baseline is not None and all(job.lacks_baseline for job in todo):
        raise UsageError(f"baseline {baseline}: none of these models has a namesake in it")
    done: dict[int, ModelCheck] = {}
    tell = progress or (lambda done, total: None)
    tell(0, len(todo))
    for index, outcome in _run(todo, settings.values.get("jobs") if jobs is None else jobs):
        done[index] = outcome
        tell(len(done), len(todo))
    checked = [done[index] for index in range(len(todo))]
    warnings = list(dict.fromkeys(_warnings(todo, checked, settings)))
    return CheckResult(FORMAT, all(m.status == "passed" for m in checked), warnings, checked)


def _jobs(inputs: list[Input], settings: Config, flags: dict[str, Any]) -> list[_Job]:
    """Every option is checked here, before any model is."""
    names = [each.name for each in inputs]
    baselines = cache(lambda path: find_baselines(Path(path), names))
    units: dict[str, str] = {}
    jobs = []
    for each in inputs:
        values = settings.values_for(each.path) | flags
        budgets = budgets_from(values, flag_of)
        options = cast(PlanningOptions, {key: values[key] for key in PLACEMENT if key in values})
        if repr(options) not in units:
            units[repr(options)] = planning_from(options).target.profile.cost_unit
        if (
            budgets.max_latency_ms is not None
            and (unit := units[repr(options)]) not in UNITS_PER_MS
        ):
            raise UsageError(f"--max-latency-ms needs a profile of times; this one counts {unit}")
        found = baselines(values["baseline"]).get(each.name) if "baseline" in values else None
        lacks_baseline = "baseline" in values and found is None
        jobs.append(_Job(each, options, budgets, found, lacks_baseline, not values.get("no_run")))
    return jobs


def _run(jobs: list[_Job], wanted: int | None) -> Iterator[tuple[int, ModelCheck]]:
    count = _worker_count(jobs, wanted)
    if count < 2:
        yield from enumerate(map(_check_one, jobs))
        return
    from tflite_tac.gate.workers import in_workers

    for index, outcome in in_workers(_check_one, jobs, count):
        name = jobs[index].input.name
        died = ModelCheck(name, "error", f"{name}: its process died, perhaps for lack of memory")
        yield index, outcome or died


def _worker_count(jobs: list[_Job], wanted: int | None) -> int:
    if wanted is None:
        wanted = min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS, len(jobs) // _MODELS_PER_WORKER)
    elif not isinstance(wanted, int) or wanted < 1:
        raise UsageError(f"--jobs must be a whole number of 1 or more, not {wanted!r}")
    # Hardware given as an object lives in this process, and a frozen app has no Python to start.
    devices = jobs[0].options.get("devices") or ""
    by_name = isinstance(devices, Sequence) and all(isinstance(each, str) for each in devices)
    can_start = by_name and sys.executable and not getattr(sys, "frozen", False)
    return min(wanted, len(jobs)) if can_start else 1


def _check_one(job: _Job) -> ModelCheck:
    name, model = job.input.name, job.input.model
    if model is None:
        return ModelCheck(name, "error", job.input.error)
    try:
        return _judged(job, model)
    except Exception as error:
        # Whatever one model does to us, the others still get their verdicts.
        message = as_text(str(error) if isinstance(error, TacError) else f"unexpected {error!r}")
        is_named = message.startswith((name, as_text(str(job.input.path))))
        return ModelCheck(name, "error", message if is_named else f"{name}: {message}")


def _judged(job: _Job, model: Path | bytes | Source) -> ModelCheck:
    file = read_model(model)
    job = replace(job, options=_recorded(history(file.model), job.options, model) | job.options)
    if is_left_alone(model, job.options):
        # It is meant to be on the CPU.
        budgets = replace(job.budgets, max_cpu_ops=None, min_gpu_share=None, allow_fallback=None)
        job = replace(job, budgets=budgets, baseline=None)
    planning = planning_from(job.options, model)
    # Emulation judges the samples, so the forecast need not measure them.
    told, planning = (planning.inputs, planning.input_range), replace(planning, inputs=None)
    planned = plan_file(file, planning)
    if job.runs:
        planned = replace(planned, report=_emulated(file, planned, *told))
    baseline = job.baseline
    if isinstance(baseline, Path | Source):
        # Pins were written for today's model, and change no forecast.
        earlier = plan_file(read_model(baseline), Planning(planning.target, "greedy"))
        baseline = baseline_of(earlier.report.to_dict())
    compared = None
    if baseline and (profile := baseline.other_profile(planning.target)):
        # Only the comparison follows the baseline, so that an old one can't switch hazards off.
        then = planning_from(job.options | {"profile": profile}, model).target
        compared = plan_file(file, Planning(then, "greedy")).report
    judged = partial(
        judge,
        job.input.name,
        budgets=job.budgets,
        baseline=baseline,
        file_bytes=file.source.size,
        flags=as_flags(job.options, rewrites=False),
        compared=compared,
        bundle=job.input.bundle,
    )
    outcome = judged(planned.report)
    if outcome.failures:
        # Trying rewrites takes time, so only a failure is told which of them would help.
        pins = resolve_pins(file.model, planning.target, planning.filters).pins
        report = advised(on_enforcing(planned, planning, pins), planning, pins).report
        outcome = judged(report)
    return outcome


def _recorded(
    provenance: Provenance, given: PlanningOptions, model: Path | bytes | Source
) -> PlanningOptions:
    """What the file says about the app that it was made for."""
    options = PlanningOptions()
    if release := provenance.options.get("runtime_version"):
        options["runtime_version"] = release
    devices = provenance.npu_devices
    if devices and "NPU" in planning_from(given, model).target.profile.devices:
        options["devices"] = devices
    return options


def _emulated(
    file: ModelFile, planned: Planned, inputs: Samples | None, input_range: Sequence[str]
) -> Report:
    """Raises UsageError if the user has said what the inputs hold, and that could not be tried."""
    from tflite_tac.verification.assessor import Assessor
    from tflite_tac.verification.reporting import with_assessment, with_samples

    with Assessor(file, planned.forecast, inputs, input_range, resizes=False) as assessor:
        forecast = planned.forecast if inputs is None else with_samples(planned.forecast, assessor)
        if forecast is not planned.forecast:
            planned = reported(file, forecast, planned.plan, planned.report.warnings)
        report = with_assessment(planned.report, assessor)
    if (inputs is not None or input_range) and report.emulated and report.emulated.failure:
        raise UsageError(f"nothing can be checked on these inputs: {report.emulated.failure}")
    return report


def _warnings(jobs: list[_Job], checked: list[ModelCheck], settings: Config) -> Iterator[str]:
    """Settings that did nothing may be misspelled."""
    reports = [each.report for each in checked if each.report]
    for job, each in zip(jobs, checked, strict=True):
        if each.report:
            yield from (f"{each.path}: {warning}" for warning in each.report.warnings)
            if job.lacks_baseline:
                yield f"{each.path}: the baseline has no model of that name"
    compares = any(job.baseline or job.lacks_baseline for job in jobs)
    if not compares and any(job.budgets.tolerance != Budgets.tolerance for job in jobs):
        yield "--tolerance does nothing without a baseline"
    if any(not job.runs and {"inputs", "input_range"} & job.options.keys() for job in jobs):
        yield "--inputs and --input-range do nothing with --no-run"
    used = {pattern for job in jobs for pattern in settings.patterns_for(job.input.path)}
    for pattern in settings.models:
        if pattern not in used:
            yield f'{settings.path}: models."{pattern}" matches none of these models'
    known = {
        *WAIVERS,
        *(hazard.kind for report in reports for hazard in report.hazards + report.risks),
    }
    for name in sorted({name for job in jobs for name in job.budgets.waive} - known):
        hint = suggestion(name, known) or f"; name a hazard's kind, or {', '.join(WAIVERS)}"
        yield f"--waive {name} waives nothing{hint}"
    if types := {name for job in jobs for name in job.budgets.allow_fallback or ()} - set(OP_CODES):
        labels = {op.label.upper() for report in reports for s in report.subgraphs for op in s.ops}
        for name in sorted(n for n in types if n.removeprefix("CUSTOM:") not in labels):
            yield f"--allow-fallback {name} names no op{suggestion(name, {*OP_CODES, *labels})}"
