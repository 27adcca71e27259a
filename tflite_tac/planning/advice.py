"""Put what rewrites did, and what they could do, into a report."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tflite_tac.analysis.placeholders import filled_shape, has_placeholder, real_shapes
from tflite_tac.errors import UsageError
from tflite_tac.graph import Model
from tflite_tac.graph.facts import dequantizes_constant
from tflite_tac.graph.interface import named_ends, subject
from tflite_tac.placement.blockers import cause_of
from tflite_tac.report.build import as_text
from tflite_tac.report.model import BlockerReport, RewriteEffect, RewriteReport, Standing
from tflite_tac.report.report import Report
from tflite_tac.report.wording import NO_FLEX_LEFT, cost, remedy, size
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.engine.result import Site
from tflite_tac.rewrites.judge import DRAFT, Gain, Judge
from tflite_tac.rewrites.obstacles import Obstacles
from tflite_tac.rewrites.options import ADAPTATIONS, RewriteOptions
from tflite_tac.rewrites.passes.adapt_io import is_adaptable
from tflite_tac.rewrites.passes.flex import has_flex_ops
from tflite_tac.rewrites.passes.float16.safe_forms import SafeForms
from tflite_tac.rewrites.passes.static_shapes import REAL_SIZES, may_be_resized, shape_flags
from tflite_tac.rewrites.pipeline import select_rules
from tflite_tac.rewrites.rewrite import drafted, rewrite

MOST_OPS_TO_FINISH = 500
"""On a larger model, advice rests on a draft of each rewrite."""


class Offer(NamedTuple):
    """Flags that include some that were not given, and the model that they lead to."""

    flags: list[str]
    result: Candidate


def with_rewrites(report: Report, before: Candidate, after: Candidate, final: Candidate) -> Report:
    """`final` is `after`, with the calls that keep some ops on the CPU if it needs any."""
    steps = dict.fromkeys(after.steps)
    if _drops_flex(before, after):
        report = replace(report, notes=[NO_FLEX_LEFT, *report.notes])
    told = [*_stored_sizes(before, after)] if any(step.rule == REAL_SIZES for step in steps) else []
    if any(step.rule in ("dequantize-weights", "scale-after-dequantize") for step in steps):
        told += _widened_weights(after)
    report = replace(report, notes=[*told, *report.notes], given_up=[*report.given_up, *told])
    if any(step.rule == "input-shape" for step in steps):
        before = after.first or after
    return replace(
        report,
        rewrites=[
            RewriteReport(
                step.subgraph, [] if step.op is None else [step.op], step.rule, step.lossy
            )
            for step in steps
        ],
        interface_changes=[*report.interface_changes, *after.interface_changes],
        rewrite_effect=RewriteEffect(_standing(before), _standing(final)),
    )


def _stored_sizes(before: Candidate, after: Candidate) -> Iterator[str]:
    ends = zip(named_ends(before.model), named_ends(after.model), strict=False)
    for (*_, old), (key, end, name, tensor) in ends:
        if end == "input" and has_placeholder(old):
            yield (
                f"{subject(after.model, key, end, name)} is stored as {list(tensor.shape)}, since "
                "the model can't run at the converter's placeholder. The app resizes it as before."
            )


def _widened_weights(after: Candidate) -> Iterator[str]:
    dequantizing = (op for each in after.model.subgraphs for op in each.ops_of({"DEQUANTIZE"}))
    stored = {op.present_inputs[0] for op in dequantizing if dequantizes_constant(op)}
    if weights := [tensor for tensor in stored if tensor.is_quantized]:
        before, held = sum(t.nbytes for t in weights), sum(2 * t.elements for t in weights)
        yield (
            f"The NPU's compiler stores {size(before)} of quantized weights as float16, which "
            f"{'doubles them' if held == 2 * before else 'grows them'} to {size(held)} in the "
            "compiled model. Keep the original for phones without this NPU, since their CPU or GPU "
            "would work the weights out in each run."
        )


def _drops_flex(before: Candidate, after: Candidate) -> bool:
    return has_flex_ops(before.model) and not has_flex_ops(after.model)


def with_advice(report: Report, start: Candidate, used: RewriteOptions) -> Report:
    """Try the flags that were not given, and say which blockers and hazards each would remove."""
    judge = _judge(start, used)
    offers = list(_offers(start, used, judge))
    fixed_by = [""] * len(report.blockers)
    for flags, better in offers:
        refused = _refused(better)
        for index, blocker in enumerate(report.blockers):
            if not fixed_by[index] and not any(
                (blocker.subgraph, op) in refused for op in blocker.ops
            ):
                fixed_by[index] = shlex.join(flags)
    blockers = [replace(b, fixed_by=f) for b, f in zip(report.blockers, fixed_by, strict=True)]
    notes = [
        f"With {remedy(shlex.join(flags))}: {_change(start, better)}." for flags, better in offers
    ]
    return replace(
        report,
        blockers=list(_explained(blockers, offers[-1] if offers else Offer([], start), used)),
        notes=[*notes, *report.notes],
        advised_flags=_advised(start, offers, judge, report.advised_flags or []),
    )


def advised_flags(draft: Candidate, used: RewriteOptions) -> list[str]:
    """Only the flags of `with_advice`, for a model other than the report's."""
    start = Candidate.unchanged(draft.forecast, draft.strategy, draft.pins)
    judge = _judge(start, used)
    return _advised(start, list(_offers(start, used, judge)), judge, [])


def _judge(start: Candidate, used: RewriteOptions) -> Judge:
    return Judge(SafeForms(select_rules(start.forecast.target, used).passes).as_placed)


def _refused(candidate: Candidate) -> dict[Site, list[Site]]:
    """The ops that the main accelerator refuses, by the op before any rewrite."""
    found: dict[Site, list[Site]] = {}
    for index, table in enumerate(candidate.forecast.tables):
        for op, is_accepted in enumerate(table.accepted(_main(candidate))):
            if not is_accepted:
                found.setdefault(candidate.sources[index][op], []).append((index, op))
    return found


def _main(candidate: Candidate) -> int:
    main = candidate.forecast.main_accelerator
    return candidate.forecast.target.cpu if main is None else main


def _explained(
    blockers: list[BlockerReport], offer: Offer, used: RewriteOptions
) -> Iterator[BlockerReport]:
    """A blocker that stays is blamed on what is left of it after the best rewrite."""
    flags, best = shlex.join(offer.flags), offer.result
    if all(blocker.fixed_by for blocker in blockers):
        yield from blockers
        return
    obstacles, refused = _obstacles(best, used), _refused(best)
    for blocker in blockers:
        staying = [site for op in blocker.ops if (site := (blocker.subgraph, op)) in refused]
        if blocker.fixed_by or not staying:
            yield blocker
            continue
        subgraph = refused[staying[0]][0][0]
        left = [op for site in staying for index, op in refused[site] if index == subgraph]
        op, reason, way_out = obstacles.root(subgraph, left)
        if gone := len(blocker.ops) - len(staying):
            reason = f"{flags} mends {gone:,} of its {len(blocker.ops):,} ops, but {reason}"
        table, device = best.forecast.tables[subgraph], _main(best)
        is_own = table.subgraph.ops[op].origin is not None and not gone
        is_own = is_own or table.verdicts[device][op].refusals[0].lacks_kernel
        if is_own:
            source = next(site[1] for site in staying if (subgraph, op) in refused[site])
            blocker = replace(blocker, cause=as_text(cause_of(table, device, op)), cause_op=source)
        yield replace(blocker, obstacle=as_text(reason), way_out=way_out)


def _advised(
    start: Candidate, offers: list[Offer], judge: Judge, enforcing: list[str]
) -> list[str]:
    """The mildest flags that mend as much as any. `enforcing` is empty if that gains nothing."""
    if not offers:
        return enforcing
    flags, best = min(offers, key=lambda each: judge.faults(each.result))
    if best.flaws:
        return [*flags, *enforcing]
    is_futile = not start.flaws and best.cost > start.forecast.cpu_only_cost
    return enforcing if enforcing and is_futile else flags


def _offers(best: Candidate, used: RewriteOptions, judge: Judge) -> Iterator[Offer]:
    """Add one flag after another, the mildest first. Each must help, and its model must load."""
    options = replace(used, rewrite=True, rule=(), input_shape=())
    attempt = drafted if _is_large(best) else rewrite
    # A model that is fixed at a placeholder's size serves no app, so that size must be given.
    open_sizes, example = _open_sizes(best.model), shape_flags(best.model, real_shapes(best.model))
    further: dict[str, Any] = {"rewrite": True, "input_shape": tuple(example)}
    further["static_shapes"] = may_be_resized(best.model) and bool(example or not open_sizes)
    further |= {"adapt_io": ADAPTATIONS if is_adaptable(best.model) else (), "allow_lossy": True}
    for name, value in further.items():
        # The other flags do nothing for a formula.
        faults = (judge if name == "rewrite" else DRAFT).faults(best)
        if not value or getattr(used, name) == value or not any(faults):
            continue
        if name == "allow_lossy" and not _may_need_lossy_rules(best, used):
            continue
        trial = replace(options, **{name: value})
        if name == "static_shapes" and not _is_sized(best):
            trial = replace(trial, input_shape=tuple(example))
        try:
            found = attempt(best, trial)
        except UsageError:
            # The example's size does not fit the model after all.
            continue
        if judge.gain(found, best) >= Gain.FASTER:
            told = (*used.input_shape, *open_sizes) if _is_sized(found) else used.input_shape
            best, options, flags = found, trial, _flags(replace(used, input_shape=told), found)
            if best.forecast.loads is not False and flags != _flags(used):
                yield Offer(flags, best)
        elif further["adapt_io"]:
            # A quantized LSTM with a resizable batch gains nothing until it has all three flags.
            options = trial


def _is_large(candidate: Candidate) -> bool:
    return sum(map(len, candidate.forecast.assignments)) > MOST_OPS_TO_FINISH


def _open_sizes(model: Model) -> list[str]:
    """Values for `--input-shape`, in which the user must put a number for each SIZE."""
    shapes = {
        tensor: [size or "SIZE" for size in filled_shape(tensor, 0)]
        for *_, tensor in named_ends(model)
        if has_placeholder(tensor)
    }
    return shape_flags(model, shapes)


def _is_sized(candidate: Candidate) -> bool:
    return any(step.rule == "input-shape" for step in candidate.steps)


def _may_need_lossy_rules(best: Candidate, used: RewriteOptions) -> bool:
    """A quick look, which spares most float models a whole rewrite."""
    tensors = (tensor for each in best.model.subgraphs for tensor in each.tensors)
    if best.flaws or any(tensor.is_quantized for tensor in tensors):
        return True
    return _obstacles(best, used).has_lossy_cure()


def _obstacles(best: Candidate, used: RewriteOptions) -> Obstacles:
    rules = select_rules(best.forecast.target, replace(used, rule=(), allow_lossy=True))
    return Obstacles(best.forecast, rules)


def _flags(used: RewriteOptions, found: Candidate | None = None) -> list[str]:
    """Those that were given, and those that have had an effect on `found`."""
    steps, changes = (found.steps, found.interface_changes) if found else ((), ())
    kinds = {*used.adapt_io, *(change.kind for change in changes)}
    adapted = ",".join(kind for kind in ADAPTATIONS if kind in kinds)
    flags = {
        "--rewrite": used.rewrite or found,
        "--allow-lossy": used.allow_lossy or any(step.lossy for step in steps),
        "--static-shapes": used.static_shapes or any(s.rule == "static-shapes" for s in steps),
        f"--adapt-io {adapted}": adapted,
    }
    words = [word for flag, is_on in flags.items() if is_on for word in flag.split()]
    return [*words, *(word for text in used.input_shape for word in ("--input-shape", text))]


def _change(before: Candidate, after: Candidate) -> str:
    old, new = before.forecast, after.forecast
    parts = ["it loads"] if old.loads is False else []
    if _drops_flex(before, after):
        parts.append("it needs no Flex library")
    counts = [sum(hazard.strikes for hazard in each.hazards) for each in (old, new)]
    if counts[0] != counts[1]:
        parts.append(f"hazards go from {counts[0]} to {counts[1]}")
    if len(new.risks) < len(old.risks):
        parts.append(f"risks go from {len(old.risks)} to {len(new.risks)}")
    if new.cpu_ops != old.cpu_ops:
        parts.append(f"ops on the CPU go from {old.cpu_ops} to {new.cpu_ops}")
    first, second = (cost(each.cost, old.target.profile.cost_unit) for each in (before, after))
    change = f"is {second}" if old.loads is False else f"goes from {first} to {second}"
    if _is_large(before):
        change += ", before any rewrites for speed"
    if _is_sized(after):
        # An estimate for a made-up size would tell nothing.
        return f"{', '.join(parts) or 'it is faster'}; put the app's own number for each SIZE"
    gains = "; ".join(filter(None, (", ".join(parts), f"the estimate {change}")))
    if after.cost > 1.1 * old.cpu_only_cost:
        gains += ", which is more than on the CPU alone"
    return gains


def _standing(candidate: Candidate) -> Standing:
    forecast = candidate.forecast
    return Standing(
        forecast.loads,
        len(forecast.hazards),
        forecast.cpu_ops,
        candidate.plan_cost,
        forecast.cost_of(forecast.assignments),
        sum(map(len, forecast.assignments)),
        forecast.cpu_only_cost,
        kernels=forecast.kernels,
        npu_partitions=forecast.compiled_partitions,
    )
