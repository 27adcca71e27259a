"""Rewrite a model: the forced rules first, then whatever strictly improves it."""

from dataclasses import dataclass, replace

from tflite_tac.placement.forecast import forecast_model
from tflite_tac.rewrites.candidate import Candidate, Step
from tflite_tac.rewrites.metadata import with_true_metadata
from tflite_tac.rewrites.options import RewriteOptions
from tflite_tac.rewrites.search import improve
from tflite_tac.rewrites.selection import Selection, select_rules
from tflite_tac.rewrites.static_shapes import fixed_placeholders, with_static_shapes
from tflite_tac.rewrites.sweep import sweepers_for

STATIC_SHAPES = "static-shapes"


@dataclass(frozen=True)
class Rewritten:
    candidate: Candidate
    warnings: list[str]


def rewrite(start: Candidate, options: RewriteOptions) -> Rewritten:
    """The result holds `start`'s own model if nothing was changed."""
    rules = select_rules(
        start.forecast.target, options.rule, options.skip_rule, options.allow_lossy
    )
    best, warnings = _force(start, rules)
    if options.static_shapes and warnings and (static := _made_static(start)):
        forced, fewer = _force(static, rules)
        if len(fewer) < len(warnings):
            best, warnings = forced, fewer
    if options.rewrite:
        best = improve(best, rules)
        # Shapes are fixed only where that gains something more.
        if options.static_shapes and (static := _made_static(best)):
            static = improve(static, rules)
            best = static if static.beats(best) else best
    if best is not start:
        model, dropped = with_true_metadata(best.forecast.model, start.forecast.model)
        best = replace(best, forecast=replace(best.forecast, model=model))
        warnings += dropped
        warnings += [
            f"--static-shapes fixed {what}; for another size, convert the model at that size"
            for what in fixed_placeholders(start.forecast.model, model)
        ]
    return Rewritten(best, warnings)


def _force(start: Candidate, rules: Selection) -> tuple[Candidate, list[str]]:
    if not rules.forced.rules:
        return start, []
    sweepers = sweepers_for(start.forecast, rules)
    forced = start.after([sweeper.sweep((), forcing=True) for sweeper in sweepers])
    used = {step.rule for step in forced.steps}
    reasons = {name: why for each in sweepers for name, why in each.mender.declined.items()}
    return forced, [
        f"--rule {rule.name} fits no op"
        + (f": {reasons[rule.name]}" if rule.name in reasons else "")
        for rule in rules.forced.rules
        if rule.name not in used
    ]


def _made_static(start: Candidate) -> Candidate | None:
    old = start.forecast.model
    new = with_static_shapes(old)
    if new is old:
        return None
    steps = [
        Step(index, None, STATIC_SHAPES, lossy=False)
        for index, (before, after) in enumerate(zip(old.subgraphs, new.subgraphs, strict=True))
        if before is not after
    ]
    forecast = forecast_model(new, start.forecast.target)
    if any(placed.hazard.kind == "placeholder-size" for placed in forecast.hazards):
        # It can't run at the stored size, so it must stay resizable to run at all.
        return None
    return replace(start, forecast=forecast, steps=(*start.steps, *steps))
