"""Ask every device about every op, once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from tflite_tac.analysis.repeats import first_alike
from tflite_tac.graph import Model, Subgraph
from tflite_tac.graph.facts import dequantizes_constant, predecessors
from tflite_tac.hardware.device import ACCEPTED, Device, Verdict
from tflite_tac.hardware.target import Target
from tflite_tac.placement.calls import call, is_cpu_only, partition_calls
from tflite_tac.placement.problem import HOST, Flow, Problem


@dataclass(frozen=True)
class CostTable:
    subgraph: Subgraph
    alike: Sequence[int]
    """For each op, the first that is like it."""
    verdicts: Sequence[Sequence[Verdict]]
    """By device, then op."""
    problem: Problem
    caller: tuple[int, int] | None = None
    """For a composite's body that runs as one kernel: the subgraph and op that it follows."""
    op_by_op: "CostTable | None" = None
    """For such a body: its table as an ordinary subgraph."""
    calls: Collection[int] = ()
    """The ops that only call a partition of an enforced plan."""

    @cached_property
    def predecessors(self) -> list[list[int]]:
        return predecessors(self.subgraph)

    def accepted(self, device: int) -> list[bool]:
        return [not verdict.refusals for verdict in self.verdicts[device]]


def cost_tables(model: Model, target: Target) -> list[CostTable]:
    alike = [first_alike(subgraph) for subgraph in model.subgraphs]
    verdicts = [
        [_verdicts(subgraph, firsts, device) for device in target.devices]
        for subgraph, firsts in zip(model.subgraphs, alike, strict=True)
    ]
    costs = [
        _op_costs(*each, target) for each in zip(model.subgraphs, alike, verdicts, strict=True)
    ]
    callers = _price_composites(model, target, verdicts, costs)
    tables = [
        CostTable(subgraph, alike[index], verdicts[index], _problem(subgraph, target, costs[index]))
        for index, subgraph in enumerate(model.subgraphs)
    ]
    for index, caller in callers.items():
        tables[index] = _as_body(tables[index], target, caller)
    return _as_enforced(model, target, tables)


def _verdicts(subgraph: Subgraph, alike: list[int], device: Device) -> list[Verdict]:
    found: list[Verdict] = []
    for op, first in zip(subgraph.ops, alike, strict=True):
        is_known = first < len(found) and found[first].is_general
        found.append(found[first] if is_known else device.verdict(op, subgraph))
    return found


def _op_costs(
    subgraph: Subgraph, alike: list[int], verdicts: list[list[Verdict]], target: Target
) -> list[tuple[float, ...]]:
    def cost(position: int, device: Device, verdict: Verdict) -> float:
        op = subgraph.ops[position]
        if dequantizes_constant(op):
            return 0.0
        return (
            target.devices[target.cpu] if device.is_users and verdict.refusals else device
        ).cost(op)

    firsts = range(len(alike)) if any(device.is_users for device in target.devices) else alike
    rows = {
        first: tuple(
            cost(first, device, column[first])
            for device, column in zip(target.devices, verdicts, strict=True)
        )
        for first in dict.fromkeys(firsts)
    }
    return [rows[first] for first in firsts]


def _price_composites(
    model: Model,
    target: Target,
    verdicts: list[list[list[Verdict]]],
    costs: list[list[tuple[float, ...]]],
) -> dict[int, tuple[int, int]]:
    """Charge each composite that a device runs whole with its body's work.

    Returns the caller of each such body.
    """
    fusing = [i for i, device in enumerate(target.devices) if device.support.runs_composites]
    entries = set(model.entry_subgraphs)
    callers: dict[int, tuple[int, int]] = {}
    totals = cache(lambda body: tuple(map(sum, zip(*costs[body], strict=True))))

    @cache
    def first_refusal(body: int, device: int) -> Verdict | None:
        """A device with no kernel for the composite has to run its body op by op."""
        for op, verdict in zip(model.subgraphs[body].ops, verdicts[body][device], strict=True):
            if verdict.refusals:
                return Verdict((f"{op.label} in its body is refused: {verdict.refusals[0]}",))
        return None

    # Converters put a body after its caller, so this order does the innermost first.
    for index, subgraph in reversed(list(enumerate(model.subgraphs))):
        for position, op in enumerate(subgraph.ops if model.callees[index] else ()):
            runs_whole = any(not verdicts[index][device][position].refusals for device in fusing)
            if op.type == "STABLEHLO_COMPOSITE" and runs_whole:
                for body in set(op.called_subgraphs) - entries:
                    callers.setdefault(body, (index, position))
                    costs[index][position] = totals(body) or costs[index][position]
                    for device in set(range(len(target.devices))) - set(fusing):
                        if refusal := first_refusal(body, device):
                            verdicts[index][device][position] = refusal
    return callers


def _as_body(table: CostTable, target: Target, caller: tuple[int, int]) -> CostTable:
    """Its work is charged to the composite, and a device with that kernel ignores its ops."""
    count, free = len(table.subgraph.ops), (0.0,) * len(target.devices)
    verdicts = [
        [ACCEPTED] * count if device.support.runs_composites else column
        for device, column in zip(target.devices, table.verdicts, strict=True)
    ]
    problem = Problem([free] * count, [], free, target.cpu)
    return replace(table, verdicts=verdicts, problem=problem, caller=caller, op_by_op=table)


def _problem(subgraph: Subgraph, target: Target, costs: list[tuple[float, ...]]) -> Problem:
    @cache
    def transfer(nbytes: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return (
            tuple(device.upload(nbytes) for device in target.devices),
            tuple(device.download(nbytes) for device in target.devices),
        )

    idle = frozenset(i for i, op in enumerate(subgraph.ops) if dequantizes_constant(op))
    producers, readers = subgraph.producers, subgraph.readers
    if target.profile.io_on_cpu:
        # Variable tensors, like inputs, have no producer and live on the CPU.
        producers = {tensor: HOST for tensor in readers if not tensor.is_constant} | producers
        readers = readers | {t: [*readers.get(t, ()), HOST] for t in subgraph.outputs}
    flows = [
        Flow(producer, readers[tensor], *transfer(target.moved_bytes(tensor)))
        for tensor, producer in producers.items()
        if tensor in readers and producer not in idle
    ]
    startup = [device.startup for device in target.devices]
    return Problem(costs, flows, startup, target.cpu, idle)


def call_cost(target: Target) -> float:
    """A call hands its tensors on without copying them, so their size plays no part."""
    return target.devices[target.cpu].cost(call(0, [], []))


def _as_enforced(model: Model, target: Target, tables: list[CostTable]) -> list[CostTable]:
    """With the prices of the calls and the CPU-only subgraphs that an enforced plan has."""
    calls, slowdown = partition_calls(model), target.devices[target.cpu].without_xnnpack
    for index, table in enumerate(tables):
        own, factor = calls.get(index, {}), slowdown if is_cpu_only(table.subgraph) else 1
        if own or factor != 1:
            costs = [
                (call_cost(target),) * len(row) if op in own else tuple(c * factor for c in row)
                for op, row in enumerate(table.problem.costs)
            ]
            tables[index] = replace(table, problem=replace(table.problem, costs=costs), calls=own)
    return tables
