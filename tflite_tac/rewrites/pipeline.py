"""The passes, in the order in which they run."""

from collections.abc import Callable
from dataclasses import replace

from tflite_tac.analysis.decoder import decoder_of
from tflite_tac.errors import UsageError
from tflite_tac.hardware.device import FLOAT32
from tflite_tac.hardware.target import Target
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.engine.result import PassResult
from tflite_tac.rewrites.engine.rewriter import Rewriter
from tflite_tac.rewrites.engine.selection import RuleIndex, Selection, selection
from tflite_tac.rewrites.engine.sweep import with_rules_at
from tflite_tac.rewrites.judge import Gain
from tflite_tac.rewrites.options import RewriteOptions
from tflite_tac.rewrites.passes import (
    adapt_io,
    attention,
    dead_variables,
    flex,
    flex_lists,
    indices,
    inline,
    ordering,
    outputs,
    prepared_sizes,
    recurrent,
    reducers,
    sharing,
    state,
    tied_weights,
)
from tflite_tac.rewrites.passes import static_shapes as shapes
from tflite_tac.rewrites.passes.float16 import safe_forms, splits
from tflite_tac.rewrites.passes.legalize import legalized
from tflite_tac.rewrites.passes.metadata import with_true_metadata
from tflite_tac.rewrites.passes.speed.passes import SPEED
from tflite_tac.rewrites.portability import KEEP_OFF_CLASSIC
from tflite_tac.rewrites.rules import RULES
from tflite_tac.rewrites.run import Pass, Run, Spared

# Up to here, float16 holds an angle to a sixteenth of a radian.
_SHORT_CACHE = 256


def select_rules(target: Target, options: RewriteOptions) -> Selection:
    """Raises UsageError for a name that is unknown, or that can't be used so."""
    rules = selection(target, options, PASS_NAMES)
    for name in rules.forced:
        if name not in RULES and name not in inline.STEPS.values():
            raise UsageError(f"--rule: {name} is a pass, which only --rewrite applies")
    return rules


def _given_shapes(start: Candidate, run: Run, _: Spared) -> Candidate:
    """Later changes are weighed against the model at the given size."""
    sized = start.after(shapes.with_given_shapes(start.model, run.options.input_shape))
    forecast = sized.forecast
    if run.cures.measure and any(each.support.measured for each in forecast.target.devices):
        target = forecast.target.configured(measured=run.cures.measure(sized))
        forecast = forecast_model(sized.model, target)
    return replace(sized, forecast=forecast, first=None)


def _static_shapes(start: Candidate, *_: object) -> Candidate:
    return start.after(shapes.with_static_shapes(start.model))


def _forced_rules(start: Candidate, run: Run, _: Spared) -> Candidate:
    """Shapes are fixed first if that is allowed, and lets more of the rules fit."""
    forced, unused = _force(start, run.rules)
    if (
        unused
        and run.options.static_shapes
        and (static := _static_shapes(start)).model is not start.model
    ):
        retried, fewer = _force(static, run.rules)
        if len(fewer) < len(unused):
            forced, unused = retried, fewer
    return forced.warned(*unused)


def _force(start: Candidate, rules: Selection) -> tuple[Candidate, list[str]]:
    """The model with the forced rules applied, and a warning for each that fits no op."""
    inlined = inline.with_calls_inlined(start.forecast, start.pins, rules.forced, gain_or_not=True)
    start, reasons = start.after(replace(inlined, warnings=())), dict[str, str]()
    if forced := [RULES[name] for name in rules.forced if name in RULES]:
        rewriter = Rewriter(start.forecast, rules)
        start = start.after(rewriter.forced(RuleIndex(forced)))
        reasons = {
            n: f": {why}" for each in rewriter.legalizers for n, why in each.declined.items()
        }
    told = {
        *(step.rule for step in start.steps),
        *(inline.STEPS.values() if inlined.warnings else ()),
    }
    unused = [name for name in rules.forced if name not in told]
    return start, [
        *inlined.warnings,
        *(f"--rule {n} fits no op{reasons.get(n, '')}" for n in unused),
    ]


def _own_outputs(start: Candidate, *_: object) -> PassResult:
    kinds = {each.hazard.kind for each in start.forecast.hazards}
    is_needed = not kinds.isdisjoint(("returned-input", "repeated-output", "returned-weights"))
    return outputs.with_own_outputs(start.model) if is_needed else PassResult(start.model)


def _prepared_sizes(start: Candidate, run: Run, _: Spared) -> PassResult:
    rules = prepared_sizes.packed_sizes(start.model) if start.forecast.loads is False else {}
    return with_rules_at(start.model, rules, run.rules.bugs)


def _real_sizes(start: Candidate, run: Run, _: Spared) -> PassResult:
    """Any other model is left as it is until the user gives a size, which costs its app nothing.
    One with Flex ops would keep its need for their library."""
    is_wanted = start.forecast.loads is False and flex.has_flex_ops(run.start.model)
    return shapes.with_real_sizes_stored(start.model) if is_wanted else PassResult(start.model)


def _has_large_angles(start: Candidate, run: Run) -> bool:
    """Angles too small for the hazard are often wrong too, which only emulation can rule out."""
    forecast = start.forecast
    if any(each.hazard.kind == "rotary-angle" for each in forecast.hazards):
        return True
    is_narrow = any(device.precision != FLOAT32 for device in forecast.target.devices)
    decoder = decoder_of(start.model) if run.cures.careful and is_narrow else None
    return decoder is not None and decoder.capacity > _SHORT_CACHE


def _split(name: str, is_due: Callable[[Candidate, Run], bool] = lambda *_: False) -> Pass:
    """It waits for emulation to ask for it, unless the file shows that it is due."""

    def split(start: Candidate, run: Run, _: Spared) -> PassResult:
        is_wanted = run.cures.splits or is_due(start, run)
        rules = splits.split_rules(start.model, name) if is_wanted else {}
        return with_rules_at(start.model, rules, run.rules.bugs)

    return Pass([name], split, lambda options: options.rewrite)


def _signed_flags(start: Candidate, run: Run, _: Spared) -> PassResult:
    """The hazard takes an integer input for a mask. The other form costs no more, and is right for
    negative values too."""
    forecast, rule = start.forecast, RULES["cast-to-not-equal"]
    rules = {
        (index, at): rule
        for index, subgraph in enumerate(start.model.subgraphs)
        for at in subgraph.positions_of({"CAST"})
        if forecast.assignments[index][at] == forecast.target.npu
    }
    is_wanted = rule.name not in run.rules.skipped
    return with_rules_at(start.model, rules if is_wanted else {}, run.rules.bugs)


def _safe_forms(start: Candidate, run: Run, spared: Spared) -> PassResult:
    """It goes early, while formulas are as the converter wrote them."""
    left = {
        (i, op) for i, own in enumerate(start.sources) for op, s in enumerate(own) if s in spared
    }
    return with_rules_at(start.model, run.safe_forms.wherever(start.forecast, left), run.rules.bugs)


def _late_safe_forms(start: Candidate, run: Run, spared: Spared) -> PassResult:
    """For the formulas that other passes have brought to light, as by inlining a composite."""
    found, wanted = run.safe_forms.as_placed(start.forecast), start.other_than(spared)
    return with_rules_at(start.model, {s: found[s] for s in found if s in wanted}, run.rules.bugs)


def _legalize(start: Candidate, run: Run, spared: Spared) -> Candidate:
    rules = run.rules
    if names := [each for each in spared if each in RULES]:
        fewer = replace(run.options, skip_rule=(*run.options.skip_rule, *names), rule=())
        rules = replace(select_rules(start.forecast.target, fewer), bugs=rules.bugs)
    return legalized(start, rules, run.search, spared)


def _shared_tables(start: Candidate, run: Run, _: Spared) -> PassResult:
    is_split = any(step.rule == "split-large-table" for step in start.steps)
    rules = tied_weights.sharing_rules(start.model) if is_split else {}
    return with_rules_at(start.model, rules, run.rules.bugs)


def _shared_constants(start: Candidate, run: Run, _: Spared) -> PassResult:
    return sharing.with_shared_constants(start.model, start.model is not run.start.model)


def _always(options: RewriteOptions) -> bool:
    return True


def _adapts(kind: str) -> Callable[[RewriteOptions], bool]:
    return lambda options: options.rewrite and kind in options.adapt_io


def _clearing(
    names: str,
    run: Callable[[Candidate, Run, Spared], PassResult],
    permission: Callable[[RewriteOptions], bool] | None = None,
) -> Pass:
    """An estimate of speed alone does not justify so large a change."""
    return Pass(names.split(), run, permission, Gain.FEWER_CPU_OPS, clears_way=True)


SAFE_FORMS = Pass(safe_forms.NAMES, _safe_forms)
LATE_SAFE_FORMS = Pass(safe_forms.NAMES, _late_safe_forms)
LEGALIZE = Pass((), _legalize)
ORDER = Pass(
    [ordering.NAME], lambda c, *_: ordering.in_partition_order(c.forecast), worth=Gain.FEWER_FAULTS
)
LOW_RANK_ENDS = _clearing(
    "adapt-io-rank", lambda c, _, kept: adapt_io.with_low_rank_ends(c.model, kept), _adapts("rank")
)
INT32_ENDS = _clearing(
    "adapt-io-int64", lambda c, _, kept: adapt_io.with_int32_ends(c.model, kept), _adapts("int64")
)
SHARE_CONSTANTS = Pass([sharing.SHARE_CONSTANTS], _shared_constants)
SHARE_TABLES = Pass([tied_weights.NAME], _shared_tables, _always, Gain.COSTLIER, is_final=True)
METADATA = Pass(
    (), lambda c, run, _: c.after(with_true_metadata(c.model, run.start.model)), _always
)

ASKED_FOR = (
    # No estimate outweighs a library of many megabytes, without which the model does not load.
    Pass([flex_lists.NAME], lambda c, *_: flex_lists.with_builtin_lists(c.model)),
    Pass([flex.NAME], lambda c, *_: flex.with_real_arithmetic(c.model)),
    Pass(["input-shape"], _given_shapes, lambda options: options.input_shape),
    Pass((), _forced_rules, lambda options: options.rule),
    _split(splits.ANGLE, _has_large_angles),
    _split(splits.OFFSET),
    Pass((), _signed_flags),
    Pass([reducers.NAME], lambda c, *_: reducers.with_stablehlo_bodies(c.model)),
)
"""By the user or by the evidence, so that their price is not weighed."""
PORTABLE = tuple(
    Pass(names, run, worth=Gain.FEWER_FAULTS, is_final=True)
    # Each detour for one runtime gives its ops new neighbours on the others.
    for _ in range(2)
    for names, run in (
        ([], lambda c, run, _: run.portability.reformed(c, run.rules)),
        ([outputs.NAME], lambda c, run, _: run.portability.with_copied_outputs(c)),
        ([KEEP_OFF_CLASSIC], lambda c, run, _: run.portability.kept_off_classic(c)),
    )
)
PIPELINE = (
    *ASKED_FOR,
    Pass([outputs.NAME], _own_outputs),
    Pass([ordering.SUBGRAPHS], lambda c, *_: ordering.with_bodies_last(c.forecast)),
    Pass([attention.NAME], lambda c, *_: attention.with_queries_by_key(c.forecast)),
    SAFE_FORMS,
    Pass(
        ["static-shapes"],
        _static_shapes,
        lambda options: options.rewrite and options.static_shapes,
        Gain.FASTER,
        clears_way=True,
    ),
    _clearing(
        "infer-shapes",
        lambda c, *_: shapes.with_inferred_shapes(c.model, c.forecast.target.npu is not None),
    ),
    Pass(
        [inline.SELECT],
        lambda c, *_: inline.with_branches_selected(c.forecast, c.pins),
        worth=Gain.FEWER_FAULTS,
        clears_way=True,
    ),
    _clearing(
        " ".join(inline.STEPS.values()),
        lambda c, run, _: inline.with_calls_inlined(c.forecast, c.pins, run.rules.passes),
    ),
    _clearing(dead_variables.NAME, lambda c, *_: dead_variables.without_dead_variables(c.model)),
    _clearing(state.NAME, lambda c, *_: state.with_variables_as_ends(c.model), _adapts("state")),
    _clearing(
        recurrent.NAME, lambda c, run, _: recurrent.with_plain_recurrent_ops(c.model, run.options)
    ),
    Pass([shapes.REAL_SIZES], _real_sizes, worth=Gain.FEWER_FAULTS, clears_way=True),
    Pass([prepared_sizes.NAME], _prepared_sizes, worth=Gain.FEWER_FAULTS, clears_way=True),
    LOW_RANK_ENDS,
    INT32_ENDS,
    _clearing(indices.NAME, lambda c, *_: indices.with_int32_indices(c.model)),
    ORDER,
    LEGALIZE,
    Pass(
        [sharing.COMMON_SUBEXPRESSIONS],
        lambda c, *_: sharing.without_repeated_ops(c.model),
        worth=Gain.FASTER,
    ),
    LATE_SAFE_FORMS,
    LEGALIZE,
    ORDER,
    SHARE_CONSTANTS,
    *PORTABLE,
    *SPEED,
    SHARE_TABLES,
    SHARE_CONSTANTS,
    METADATA,
)
KEEP_ON_CPU = "keep-on-cpu"
"""The last cure, which follows the pipeline."""
PASS_NAMES = frozenset({KEEP_ON_CPU, *(name for each in PIPELINE for name in each.names)})
