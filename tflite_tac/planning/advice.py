"""Put what rewrites did, and what they could do, into a report."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tflite_tac.report.model import RewriteEffect, RewriteReport, Standing
from tflite_tac.report.report import Report
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.options import ADAPTATIONS, RewriteOptions
from tflite_tac.rewrites.passes.adapt_io import is_adaptable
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
        interface_changes=[*report.interface_changes, *after.interface_changes],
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
    options = replace(used, rewrite=True, rule=(), input_shape=())
    model = best.forecast.model
    further: dict[str, Any] = {"rewrite": True, "static_shapes": may_be_resized(model)}
    further |= {"adapt_io": ADAPTATIONS if is_adaptable(model) else (), "allow_lossy": True}
    for name, value in further.items():
        if not value or getattr(used, name) == value or not any(best.faults):
            continue
        trial = replace(options, **{name: value})
        found = rewrite(best, trial)
        if found.beats(best):
            best, options = found, trial
            yield _flags(used, found), best
        elif further["adapt_io"]:
            # A quantized LSTM with a resizable batch gains nothing until it has all three flags.
            options = trial


def _flags(used: RewriteOptions, found: Candidate) -> str:
    """Those that were given, and those that have had an effect."""
    steps = found.steps
    kinds = {*used.adapt_io, *(change.kind for change in found.interface_changes)}
    adapted = ",".join(kind for kind in ADAPTATIONS if kind in kinds)
    flags = {
        "--rewrite": True,
        "--allow-lossy": used.allow_lossy or any(step.lossy for step in steps),
        "--static-shapes": used.static_shapes or any(s.rule == "static-shapes" for s in steps),
        f"--adapt-io {adapted}": bool(adapted),
    }
    given = [f"--input-shape {shlex.quote(text)}" for text in used.input_shape]
    return " ".join([*(flag for flag, is_on in flags.items() if is_on), *given])


def _change(before: Candidate, after: Candidate) -> str:
    old, new = before.forecast, after.forecast
    parts = ["it loads"] if new.loads is not False and old.loads is False else []
    if len(new.hazards) != len(old.hazards):
        parts.append(f"hazards go from {len(old.hazards)} to {len(new.hazards)}")
    if new.cpu_ops != old.cpu_ops:
        parts.append(f"ops on the CPU go from {old.cpu_ops} to {new.cpu_ops}")
    gains = ", ".join(parts) or "more of the model works"
    fixed = fixed_placeholders(after.interface_changes)
    return (
        f"{gains}, but that fixes {' and '.join(fixed)}; give a size with --input-shape"
        if fixed
        else gains
    )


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
