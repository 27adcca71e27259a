"""Enforce a plan for a compiler plugin, which takes every op that it is shown and accepts.

LiteRT hides the body of an `odml.cpu_call` from the plugin, and inlines it once the partitions are
cut. So the compiled model has no call left, and its CPU ops keep XNNPACK.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from tflite_tac.enforcing.arrangement import Arrangement, CallCutter
from tflite_tac.enforcing.outlining import with_partitions_raised
from tflite_tac.errors import UsageError
from tflite_tac.graph import Model, Subgraph
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.builtin import TYPE_CODES
from tflite_tac.graph.edit import rewired, with_ops
from tflite_tac.graph.facts import is_cpu_call
from tflite_tac.hardware.litert.common.terms import VALIDATION_PREFIX
from tflite_tac.hardware.litert.qualcomm.graphs import dropped_initializers, unknown_tensor
from tflite_tac.placement.calls import TOKEN, call, partition_calls
from tflite_tac.placement.plan import Plan, lifted_pins
from tflite_tac.placement.problem import Assignment
from tflite_tac.placement.table import CostTable
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.engine.result import PassResult
from tflite_tac.rewrites.passes.metadata import with_true_metadata
from tflite_tac.rewrites.passes.ordering import with_bodies_last


class _Cutter(CallCutter):
    """The plugin reads a call's operands too, so none may be a tensor that it does not know."""

    def __init__(self, table: CostTable) -> None:
        super().__init__(table)
        # A handle only names its variable, so each group can have one of its own.
        self.unpackers |= {at: [at] for at in self.subgraph.positions_of({"VAR_HANDLE"})}

    def orderings(self, positions: Iterable[int]) -> Iterator[tuple[int, int]]:
        live, subgraph = list(positions), self.subgraph
        yield from super().orderings(live)
        for reader in live:
            for tensor in filter(unknown_tensor, subgraph.ops[reader].present_inputs):
                writer = subgraph.producers.get(tensor)
                if writer is not None and writer not in self.unpackers:
                    yield reader, writer


def shielded(start: Candidate, npu: int) -> tuple[Candidate, Plan]:
    """The new model and its plan. Raises UsageError if the NPU would be left no op, which the
    plugin takes for a failure, and for a pin that a later device would not obey."""
    for strategy in dict.fromkeys((start.strategy, "greedy")):
        after = _following(replace(start, strategy=strategy), npu)
        if any(npu in each for each in after.forecast.assignments):
            _check_held(start, after)
            assignments = after.forecast.assignments
            return after, replace(start.plan, assignments=assignments, slack=None)
    name = start.forecast.target.names[npu]
    raise UsageError(f"the plan leaves no op on the {name}; leave that out of --devices")


def _following(start: Candidate, npu: int) -> Candidate:
    """The cut makes other partitions than the plan's order of ops, so it may make new hazards."""
    forecast = start.forecast
    assignments = [list(each) for each in start.plan.assignments]
    while True:
        own = (index for index, table in enumerate(forecast.tables) if not table.caller)
        layouts = {i: found for i in own if (found := _layout(start, i, assignments[i], npu))}
        after = start.after(raised := with_partitions_raised(forecast.model, layouts, shields=True))
        sites = {
            raised.sources[index][op]
            for index, device, op in after.forecast.barred
            if raised.sources and device == npu == after.forecast.assignments[index][op]
        }
        if not (leaving := [(i, op) for i, op in sites if assignments[i][op] == npu]):
            after = after.after(_with_results_read(after.model))
            after = after.after(_with_ops_apart(after.model, _kept_off_the_gpu(after)))
            after = after.after(replace(with_bodies_last(after.forecast), steps=()))
            return after.after(with_true_metadata(after.model, forecast.model))
        for index, op in leaving:
            assignments[index][op] = forecast.target.cpu


def _layout(start: Candidate, index: int, planned: Assignment, npu: int) -> Arrangement | None:
    """None if the plugin follows the plan by itself."""
    forecast = start.forecast
    table, cpu = forecast.tables[index], forecast.target.cpu
    ops, stock, pinned = table.subgraph.ops, forecast.assignments[index], _at_risk(start, index)
    must_hide = [at in pinned or any(map(unknown_tensor, op.tensors)) for at, op in enumerate(ops)]
    is_barred = [(index, npu, op) in forecast.barred for op in range(len(ops))]
    wanted = [npu if device == npu else cpu for device in planned]
    if not any(must_hide) and all(
        (op in table.problem.idle and not is_barred[op]) or wanted[op] == npu
        for op, device in enumerate(stock)
        if device == npu
    ):
        return None
    cutter = _Cutter(table)
    groups = [group for group in cutter.groups(cutter.runs(wanted)) if group.ops]
    called = [
        group
        for group in groups
        if group.device != npu and any(must_hide[op] or stock[op] == npu for op in group.positions)
    ]
    for group in called:
        written = (tensor for at in group.ops for tensor in ops[at].outputs)
        group.outputs.extend(tensor for tensor in written if table.subgraph.is_unread(tensor))
    order = (node for group in groups for node in ([group] if group in called else group.positions))
    return Arrangement(called, list(dict.fromkeys(order)), False, [], 0.0)


def _with_results_read(model: Model) -> PassResult:
    """LiteRT crashes if it inlines an op with a result that nothing reads, such as the values of a
    TOPK_V2. So the call returns each of those to a SHAPE, which no NPU takes."""
    subgraphs, sources, calls = [], [], partition_calls(model)
    for index, subgraph in enumerate(model.subgraphs):
        build, ops = GraphBuilder(), list(enumerate(subgraph.ops))
        for at in sorted(calls.get(index, ()), reverse=True):
            build.ops = []
            for tensor in filter(subgraph.is_unread, subgraph.ops[at].outputs):
                if tensor.name != TOKEN:
                    shape = build.tensor([tensor.rank], "INT32", f"{tensor.name}/kept")
                    build.add("SHAPE", [tensor], [shape], out_type=TYPE_CODES["INT32"])
            ops[at + 1 : at + 1] = [(at, op) for op in build.ops]
        subgraphs.append(with_ops(subgraph, ops) if len(ops) > len(subgraph.ops) else subgraph)
        sources.append([(index, at) for at, _ in ops])
    if tuple(subgraphs) == model.subgraphs:
        return PassResult(model)
    return PassResult(replace(model, subgraphs=tuple(subgraphs)), sources)


def _at_risk(candidate: Candidate, index: int) -> set[int]:
    """The ops that are pinned to the CPU, and that a GPU behind the NPU would accept."""
    target, table = candidate.forecast.target, candidate.forecast.tables[index]
    if target.gpu is None:
        return set()
    pinned = (at for at, device in candidate.pins[index].items() if device == target.cpu)
    return {at for at in pinned if not table.verdicts[target.gpu][at].refusals}


def _kept_off_the_gpu(after: Candidate) -> set[int]:
    bodies = (body for calls in partition_calls(after.model).values() for body in calls.values())
    return {body for body in bodies if _at_risk(after, body)}


def _with_ops_apart(model: Model, cpu_only: Collection[int]) -> PassResult:
    """Some ops move to a subgraph that has nothing else, which an IF calls.

    LiteRT takes a CALL_ONCE for dead code in each subgraph that it edits. And the GPU would take
    one of the `cpu_only` bodies once that is inlined, unless it lands where no delegate goes.
    """
    subgraphs = list(model.subgraphs)
    sources = [[(index, at) for at in range(len(each.ops))] for index, each in enumerate(subgraphs)]
    for index, subgraph in enumerate(model.subgraphs):
        ops, names = list(subgraph.ops), dict.fromkeys(dropped_initializers(model, index), "")
        for at, op in enumerate(ops):
            if is_cpu_call(op) and op.called_subgraphs[0] in cpu_only:
                names[at] = VALIDATION_PREFIX
        for at, prefix in names.items():
            op, sources = ops[at], [*sources, [(index, at)]]
            inputs = [tensor for tensor in op.present_inputs if not tensor.is_constant]
            own = {tensor: replace(tensor, origin=None) for tensor in (*inputs, *op.outputs)}
            alone = Subgraph(f"{prefix}apart_{len(subgraphs)}", tuple(inputs), op.outputs, (op,))
            ops[at] = call(len(subgraphs), inputs, list(op.outputs))
            subgraphs.append(rewired(alone, own))
        if names or index in cpu_only:
            name = VALIDATION_PREFIX * (index in cpu_only) + subgraph.name
            subgraphs[index] = replace(subgraph, name=name, ops=tuple(ops))
    if len(subgraphs) == len(model.subgraphs):
        return PassResult(model)
    return PassResult(replace(model, subgraphs=tuple(subgraphs)), sources)


def _check_held(start: Candidate, after: Candidate) -> None:
    pins, names = lifted_pins(after.forecast, after.pins), start.forecast.target.names
    for table, own, devices in zip(
        after.forecast.tables, pins, after.forecast.assignments, strict=True
    ):
        for at, device in own.items():
            if devices[at] != device and at not in table.calls and at not in table.problem.idle:
                op = table.subgraph.ops[at]
                raise UsageError(
                    f"{op.label} {op.name[-80:]!r} is pinned to {names[device]}, but the runtime "
                    f"would give it to the {names[devices[at]]}; use split, or fewer devices"
                )
