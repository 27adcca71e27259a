"""`--enforce-plan`: change a model so that a stock runtime runs each op where the plan says."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from tflite_tac.enforcing.arrangement import AS_GOOD, Arrangement
from tflite_tac.enforcing.enforcer import Enforcer
from tflite_tac.enforcing.outlining import (
    with_partitions_inlined,
    with_partitions_raised,
)
from tflite_tac.enforcing.shielding import shielded
from tflite_tac.errors import UsageError
from tflite_tac.graph import Model
from tflite_tac.graph.model import entry_points
from tflite_tac.hardware.device import LOAD_FAILURE
from tflite_tac.hardware.litert.classic.book import CLASSIC
from tflite_tac.hardware.target import Target
from tflite_tac.placement.cut import unpackers
from tflite_tac.placement.forecast import Forecast, forecast_model, graph_hazards, outermost_caller
from tflite_tac.placement.pins import Pins
from tflite_tac.placement.plan import Plan, lifted_pins
from tflite_tac.report.wording import NEEDS_OWN_BUFFERS, cost
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.engine.result import PassResult, Site
from tflite_tac.rewrites.judge import ALLOWED_GROWTH
from tflite_tac.rewrites.passes.metadata import with_true_metadata
from tflite_tac.serde.reader import ModelFile, blaming

# Keeping one op off the GPU makes a new edge, where another may go wrong. After this many rounds,
# the whole subgraph does without the GPU.
_PATIENT_ROUNDS = 8
# The GPU looks for such tensors only in the subgraphs that it is offered.
_DYNAMIC = "dynamic-tensor"


def without_enforcement(model: Model) -> Model:
    """The model with the calls of an earlier run undone, so that new ones never nest."""
    return with_partitions_inlined(model).model


def enforced_plan(start: Candidate, file: ModelFile) -> tuple[Candidate, Plan]:
    """`enforced`, for a model that descends from the file's. If that one is laid out in just this
    way already, it is kept, so that the file does not grow."""
    with blaming(f"{file.source.name}: cannot enforce its plan"):
        after, plan = enforced(start)
    earlier = with_partitions_inlined(file.model).sources
    if earlier and not after.steps and _is_round_trip(file.model, earlier, after):
        after = replace(after, forecast=forecast_model(file.model, after.forecast.target))
    return after, plan


def _is_round_trip(model: Model, earlier: Sequence[Sequence[Site]], after: Candidate) -> bool:
    new = after.forecast.model
    outline = [[(each.name, len(each.ops)) for each in m.subgraphs] for m in (model, new)]
    return outline[0] == outline[1] and all(
        earlier[subgraph][op] == (index, position) or position in after.forecast.tables[index].calls
        for index, sites in enumerate(after.sources)
        for position, (subgraph, op) in enumerate(sites)
    )


def uses_gpu(forecast: Forecast) -> bool:
    return any(forecast.target.gpu in each for each in forecast.assignments)


def delegates_a_loop(forecast: Forecast) -> bool:
    model = forecast.model
    loops = (op for each in model.subgraphs for op in each.ops_of({"WHILE"}))
    inner = model.reachable(callee for op in loops for callee in op.called_subgraphs)
    return any(forecast.target.gpu in forecast.assignments[index] for index in inner)


def can_enforce(forecast: Forecast) -> bool:
    """A file can only say "no delegate", so it can't choose between two accelerators."""
    return set(forecast.willing) <= {forecast.target.gpu}


def enforced(start: Candidate) -> tuple[Candidate, Plan]:
    """The new model and its plan, which is its forecast unless the model can't load at all.

    Raises UsageError for devices that a file can't steer, and for a pin that can't be held.
    """
    forecast, cpu = start.forecast, start.forecast.target.cpu
    if forecast.target.npu is not None:
        return shielded(start, forecast.target.npu)
    if not can_enforce(forecast):
        raise UsageError(
            "--enforce-plan steers LiteRT's NPU, or its GPU before the CPU with no other device; "
            f"for {','.join(forecast.target.names)} of profile {forecast.target.profile.name}, "
            "use split"
        )
    if forecast.target.gpu is None:
        return start, start.plan
    if futile := futility(forecast):
        reason = futile.reason
        if futile.split_helps:
            reason += "; split can still use the GPU"
        warning = f"the plan is not enforced, because the model would not run anyway: {reason}"
        return start.after(PassResult(forecast.model, warnings=[warning])), start.plan

    asked = lifted_pins(forecast, start.pins)
    cpu_only, doubtful = _doubtful(forecast, asked)
    pins = [dict.fromkeys(ops, cpu) | own for own, ops in zip(asked, doubtful, strict=True)]
    first = enforcer = Enforcer(forecast, start.strategy, pins)
    for attempt in count(1):
        layouts = _layouts(enforcer, cpu_only)
        bodies = _bodies(enforcer, layouts, cpu_only)
        raised = with_partitions_raised(forecast.model, layouts, bodies)
        after = start.after(raised)
        misplaced = list(_misplaced(layouts, raised, after.forecast))
        if not misplaced:
            break
        closing = {index for (index, _), reason in misplaced if reason is None} - cpu_only
        sites = [site for site, reason in misplaced if reason is not None]
        leaving = _leaving(enforcer, sites, is_patient=attempt < _PATIENT_ROUNDS)
        if not closing and not any(leaving):
            raise UsageError(_unheld(forecast, *misplaced[0]))
        cpu_only |= closing
        pins = [own | dict.fromkeys(ops, cpu) for own, ops in zip(pins, leaving, strict=True)]
        enforcer = Enforcer(forecast, start.strategy, pins)
    after = after.after(with_true_metadata(after.forecast.model, forecast.model))
    cautions = list(_cautions((start.first or start).forecast, forecast, after.forecast))
    if start.strategy != "greedy" and not _is_gpu_pinned(asked, forecast.target):
        cautions += _slower_than_cpu(forecast, after.forecast)
    after = after.after(PassResult(after.forecast.model, warnings=cautions))
    return after, _plan(after.forecast, forecast, first.plan)


def _doubtful(forecast: Forecast, pins: Pins) -> tuple[set[int], list[set[int]]]:
    """The subgraphs that delegates must skip, and by subgraph the further ops to keep off the GPU:
    those that may stop the load, and the bodies of composites that are pinned to the CPU."""
    model = forecast.model
    closed = {each.subgraph for each in forecast.hazards if each.hazard.kind == _DYNAMIC}
    doubtful: list[set[int]] = [set() for _ in model.subgraphs]
    for device, each in forecast.graph_hazards:
        if device == forecast.target.gpu and not each.certain:
            doubtful[each.subgraph].update(each.ops)
    # Where a branch or a loop has dynamic tensors, no size inside it is known at load time.
    unsized = model.reachable(
        callee
        for (index, _, op), hazard in forecast.barred.items()
        if hazard.kind == _DYNAMIC
        for callee in model.subgraphs[index].ops[op].called_subgraphs
    )
    pinned = (
        subgraph.ops[op]
        for subgraph, own in zip(model.subgraphs, pins, strict=True)
        for op, device in own.items()
        if device != forecast.target.gpu
    )
    bodies = (i for op in pinned if op.type == "STABLEHLO_COMPOSITE" for i in op.called_subgraphs)
    for index in (*unsized, *model.reachable(bodies)):
        if not forecast.tables[index].caller:
            doubtful[index].update(range(len(model.subgraphs[index].ops)))
    return closed.union(unsized), doubtful


def _is_gpu_pinned(pins: Pins, target: Target) -> bool:
    return any(target.gpu in own.values() for own in pins)


def _slower_than_cpu(before: Forecast, after: Forecast) -> Iterator[str]:
    """A file can't turn the GPU off without turning XNNPACK off too, but the app can."""
    costs = before.cpu_only_cost, after.cost_of(after.assignments)
    needs_gpu = any(each.device == before.target.cpu for each in before.hazards)
    if uses_gpu(after) and not needs_gpu and costs[1] > AS_GOOD * costs[0]:
        alone, kept = (cost(each, before.target.profile.cost_unit) for each in costs)
        yield (
            f"the CPU alone is faster ({alone} against {kept}), but ops that a file keeps off the "
            "GPU lose XNNPACK; turn the GPU off in the app instead"
        )


def _cautions(original: Forecast, before: Forecast, after: Forecast) -> Iterator[str]:
    """What an app that ran the `original` may have to do otherwise. `before` has its rewrites."""
    old, new = before.model, after.model
    if new is old:
        return
    if original.loads and not original.cpu_ops:
        yield "the GPU took every op before; now the model loads only if the CPU is allowed too"
    if not uses_gpu(after):
        yield "the plan leaves no op on the GPU; an app that turns the GPU off keeps XNNPACK"
    if after.cpu_only_cost > ALLOWED_GROWTH * before.cpu_only_cost:
        unit = before.target.profile.cost_unit
        first, second = (cost(each.cpu_only_cost, unit) for each in (before, after))
        yield f"enforcing the plan raises the estimate for the CPU alone from {first} to {second}"
    if any(device.support.name == CLASSIC.name for device in before.target.devices):
        yield (
            "on the classic delegate, only the placement of an enforced plan was checked, and "
            "not its results; MediaPipe's OpenGL delegate can't run it"
        )
    if shuts_out_mediapipe(old, new):
        yield "MediaPipe Tasks refuses models with several subgraphs, which this one now has"
    varying = {
        tensor
        for (index, _, op), hazard in before.barred.items()
        if hazard.kind == _DYNAMIC
        for tensor in old.subgraphs[index].ops[op].outputs
    }
    ends = (end for entry in entry_points(old).values() for end in entry.outputs.items())
    if names := [name for name, tensor in ends if tensor in varying and tensor.is_resizable]:
        yield f"the size of outputs {names} {NEEDS_OWN_BUFFERS}"


def shuts_out_mediapipe(old: Model, new: Model) -> bool:
    """Metadata marks a model for MediaPipe Tasks, which takes only one subgraph."""
    has_metadata = any(entry.name == "TFLITE_METADATA" for entry in old.metadata)
    return has_metadata and len(old.subgraphs) == 1 < len(new.subgraphs)


def _leaving(enforcer: Enforcer, sites: list[Site], is_patient: bool) -> list[set[int]]:
    """By subgraph, the ops to take off the GPU. For a pinned op, those are its neighbours."""
    found: list[set[int]] = [set() for _ in enforcer.pins]
    for index, op in sites:
        table = enforcer.forecast.tables[index]
        if not is_patient:
            found[index].update(range(len(table.subgraph.ops)))
        elif op in enforcer.pins[index]:
            readers = (table.subgraph.readers.get(t, ()) for t in table.subgraph.ops[op].outputs)
            found[index].update(table.predecessors[op], *readers)
        else:
            found[index].add(op)
    return [ops - pins.keys() for ops, pins in zip(found, enforcer.pins, strict=True)]


@dataclass(frozen=True)
class Futility:
    """What stops a model wherever its ops run."""

    reason: str
    split_helps: bool


def futility(forecast: Forecast) -> Futility | None:
    if forecast.loads is not False:
        return None
    on_cpu = [[forecast.target.cpu] * len(each) for each in forecast.assignments]
    devices = range(len(forecast.target.devices))
    problems = graph_hazards(forecast.model, forecast.target, on_cpu, devices)
    for device, each in reversed(problems):
        if each.certain and each.hazard.effect == LOAD_FAILURE and each.hazard.kind != _DYNAMIC:
            return Futility(each.hazard.message, split_helps=device != forecast.target.cpu)
    for found in forecast.hazards:
        if found.hazard.kind == _DYNAMIC and found.subgraph in forecast.model.entry_subgraphs:
            subgraph = forecast.model.subgraphs[found.subgraph]
            for tensor in (tensor for op in found.ops for tensor in subgraph.ops[op].outputs):
                if tensor in subgraph.outputs and tensor.dtype != "STRING":
                    reason = (
                        f"output {tensor.name[-80:]!r} is itself a dynamic tensor, which "
                        "CompiledModel can't return from any device"
                    )
                    return Futility(reason, split_helps=True)
    return None


def _layouts(enforcer: Enforcer, cpu_only: set[int]) -> dict[int, Arrangement]:
    own = (index for index, table in enumerate(enforcer.forecast.tables) if not table.caller)
    layouts = {index: enforcer.layout(index, cpu_only=index in cpu_only) for index in own}
    return {index: layout for index, layout in layouts.items() if layout}


def _bodies(enforcer: Enforcer, layouts: dict[int, Arrangement], cpu_only: set[int]) -> list[int]:
    """The bodies of composites that are to run on the CPU. The GPU would be offered their ops."""
    forecast, found = enforcer.forecast, []
    for index in range(len(forecast.tables)):
        if caller := outermost_caller(forecast.tables, index):
            subgraph, op = caller
            if subgraph in layouts:
                stays = all(op not in group.ops for group in layouts[subgraph].accelerated)
            else:
                stays = enforcer.pins[subgraph].get(op) == enforcer.cpu
            found += [index] if stays or index in cpu_only else []
    return found


def _misplaced(
    layouts: dict[int, Arrangement], raised: PassResult, after: Forecast
) -> Iterator[tuple[Site, str | None]]:
    """The ops that would not run where their layout says, or would go wrong at its new edges.

    Each comes with the reason why it must leave the GPU, or None if its subgraph must be CPU-only.
    """
    wanted = {(i, op) for i, each in layouts.items() for g in each.accelerated for op in g.ops}
    for index, layout in layouts.items():
        for group in layout.accelerated:
            if not group.inputs:
                yield from (((index, op), "it would read only constants") for op in group.ops)
    sources, gpu = raised.sources or (), after.target.gpu
    assert gpu is not None
    for each in after.hazards if sources else ():
        if each.hazard.kind == _DYNAMIC:
            yield from ((sources[each.subgraph][op], None) for op in each.ops)
    for index, sites in enumerate(sources):
        table, weights = after.tables[index], unpackers(after.tables[index].subgraph)
        for op, source in enumerate(sites):
            if source[0] not in layouts or op in table.calls:
                continue
            is_taken = after.assignments[index][op] == gpu
            hazard = after.barred.get((index, gpu, op))
            if source in wanted and (hazard or not is_taken):
                refusal = next(iter(table.verdicts[gpu][op].refusals), "it would be stranded")
                yield source, hazard.message if hazard else str(refusal)
            elif is_taken and op in weights and hazard:
                readers = table.subgraph.readers.get(table.subgraph.ops[op].outputs[0], ())
                blamed = wanted.intersection(sites[reader] for reader in readers)
                yield from (
                    (site, hazard.message if blamed else None) for site in blamed or [source]
                )
            elif is_taken and op not in weights and source not in wanted:
                yield source, None


def _unheld(forecast: Forecast, site: Site, reason: str | None) -> str:
    op = forecast.model.subgraphs[site[0]].ops[site[1]]
    return (
        f"op {site[1]} of subgraph {site[0]} ({op.label} {op.name[-80:]!r}) can't run where it is "
        f"pinned once the plan is enforced: {reason or 'the runtime would place it elsewhere'}"
    )


def _plan(after: Forecast, before: Forecast, least: Plan) -> Plan:
    """No enforced plan is cheaper than the best one that pays a single start-up."""
    plan = replace(least, assignments=after.assignments)
    if least.slack is None:
        return plan
    price, bound = after.cost_of(after.assignments), before.cost_of(least.assignments) - least.slack
    return replace(plan, slack=price - bound if price > bound * (1 + 1e-9) else 0.0)
