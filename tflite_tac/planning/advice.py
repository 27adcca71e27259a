"""Put what rewrites did, and what they could do, into a report."""

from collections.abc import Iterator
from dataclasses import replace

from tflite_tac.planning.options import flag_of
from tflite_tac.report.model import RewriteEffect, RewriteReport, Standing
from tflite_tac.report.report import Report
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.options import RewriteOptions
from tflite_tac.rewrites.passes.static_shapes import fixed_placeholders, may_be_resized
from tflite_tac.rewrites.pipeline import rewrite


def with_rewrites(report: Report, before: Candidate, after: Candidate) -> Report:
    steps = dict.fromkeys(after.steps)
    return replace(
        report,
        rewrites=[
            RewriteReport(
                step.subgraph, [] if step.op is None else [step.op], step.rule, step.lossy
            )
            for step in steps
        ],
        rewrite_effect=RewriteEffect(_standing(before), _standing(after)),
    )


def with_advice(report: Report, start: Candidate, used: RewriteOptions) -> Report:
    """Try the flags that were not given, and say which blockers and hazards each would remove."""
    fixed_by = [""] * len(report.blockers)
    notes = []
    for flags, better in _further_steps(start, used):
        notes.append(f"With {flags}: {_change(start, better)}.")
        refused = {
            source
            for sources, table in zip(better.sources, better.forecast.tables, strict=True)
            for source, ok in zip(sources, table.accepted(0), strict=True)
            if not ok
        }
        for index, blocker in enumerate(report.blockers):
            if not fixed_by[index] and refused.isdisjoint(
                (blocker.subgraph, op) for op in blocker.ops
            ):
                fixed_by[index] = flags
    return replace(
        report,
        blockers=[replace(b, fixed_by=f) for b, f in zip(report.blockers, fixed_by, strict=True)],
        notes=[*notes, *report.notes],
    )


def _further_steps(best: Candidate, used: RewriteOptions) -> Iterator[tuple[str, Candidate]]:
    """Add one flag after another, the mildest first, and keep each that helps."""
    options = replace(used, rewrite=True, rule=())
    for name in ("rewrite", "static_shapes", "allow_lossy"):
        if getattr(used, name) or not any(best.faults):
            continue
        trial = replace(options, **{name: True})  # type: ignore[arg-type]
        if name == "static_shapes" and not may_be_resized(best.forecast.model):
            continue
        found = rewrite(best, trial)
        if found.beats(best):
            best, options = found, trial
            flags = [flag_of(key) for key, on in vars(trial).items() if on is True]
            yield " ".join(flags), best


def _change(before: Candidate, after: Candidate) -> str:
    old, new = before.forecast, after.forecast
    parts = ["it loads"] if new.loads is not False and old.loads is False else []
    if len(new.hazards) != len(old.hazards):
        parts.append(f"hazards go from {len(old.hazards)} to {len(new.hazards)}")
    if new.cpu_ops != old.cpu_ops:
        parts.append(f"ops on the CPU go from {old.cpu_ops} to {new.cpu_ops}")
    gains = ", ".join(parts) or "more of the model works"
    fixed = fixed_placeholders(after.interface_changes)
    return f"{gains}, but that fixes {' and '.join(fixed)}" if fixed else gains


def _standing(candidate: Candidate) -> Standing:
    forecast = candidate.forecast
    return Standing(
        forecast.loads,
        len(forecast.hazards),
        forecast.cpu_ops,
        candidate.plan_cost,
        forecast.cost_of(forecast.assignments),
        sum(map(len, forecast.assignments)),
    )
