"""Ask every device about every op, once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tflite_tac.analysis.decoder import decoder_of
from tflite_tac.analysis.repeats import first_alike
from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.graph.facts import dequantizes_constant, predecessors, shielded_subgraphs
from tflite_tac.hardware.device import ACCEPTED, CONNECTED, IN_ORDER, Device, Launch, Verdict
from tflite_tac.hardware.latency import LatencyCosts
from tflite_tac.hardware.refusals import (
    Refusal,
)
from tflite_tac.hardware.target import Target
from tflite_tac.placement.calls import call, is_cpu_only, partition_calls, slowdown
from tflite_tac.placement.problem import HOST, Flow, Problem


@dataclass(frozen=True)
class CostTable:
    subgraph: Subgraph
    alike: Sequence[int]
    """For each op, an earlier one that is like it, or else itself."""
    verdicts: Sequence[Sequence[Verdict]]
    """By device, then op."""
    problem: Problem
    alone: Sequence[tuple[float, ...]]
    """By op, then device: the cost of one run of that op, whatever its neighbours."""
    caller: tuple[int, int] | None = None
    """For a composite's body that runs as one kernel: the subgraph and op that it follows."""
    op_by_op: "CostTable | None" = None
    """For such a body: its table as an ordinary subgraph."""
    calls: Collection[int] = ()
    """The ops that only call a partition of an enforced plan."""
    runs: int = 1
    """How often the subgraph runs in one call of the model. `problem` has the costs of them all."""

    @property
    def predecessors(self) -> Sequence[Sequence[int]]:
        return self.problem.predecessors

    def accepted(self, device: int) -> list[bool]:
        return [not verdict.refusals for verdict in self.verdicts[device]]


_SHIELDED = Verdict((Refusal("an odml.cpu_call keeps it from the compiler"),))

_Known = dict[Op, tuple[CostTable, int]]
"""Ops that were asked about before, each with its table and position."""


def cost_tables(model: Model, target: Target, earlier: Sequence[CostTable] = ()) -> list[CostTable]:
    """`earlier` holds tables of other edits of the model, whose ops need not be asked again."""
    known = _known(earlier, target)
    alike, verdicts, costs = zip(
        *(_asked(subgraph, target, known) for subgraph in model.subgraphs), strict=True
    )
    if target.npu is not None:
        for index in shielded_subgraphs(model):
            verdicts[index][target.npu][:] = [_SHIELDED] * len(model.subgraphs[index].ops)
    callers = _price_composites(model, target, verdicts, costs)
    caches = decoder.cache_tensors if (decoder := decoder_of(model)) else set()
    tables = [
        CostTable(
            subgraph,
            alike[index],
            verdicts[index],
            _problem(subgraph, target, costs[index], caches),
            costs[index],
        )
        for index, subgraph in enumerate(model.subgraphs)
    ]
    for index, caller in callers.items():
        tables[index] = _as_body(tables[index], target, caller)
    tables = _as_enforced(model, target, tables)
    return [
        table if runs == 1 else replace(table, problem=table.problem.repeated(runs), runs=runs)
        for table, runs in zip(tables, _runs(model), strict=True)
    ]


def _runs(model: Model) -> list[int]:
    if not any(subgraph.ops_of({"WHILE"}) for subgraph in model.subgraphs):
        return [1] * len(model.subgraphs)
    # A model without loops need not wait for the import of the rules for shapes and values.
    from tflite_tac.analysis.trips import subgraph_runs

    return subgraph_runs(model)


def priced_by_kernel(
    table: CostTable, target: Target, assignment: Sequence[int], launches: Sequence[Launch]
) -> CostTable:
    """Each op that is assigned to the GPU costs there what its kernels do.

    One that is folded or linked into another's kernel has none, and is free.
    """
    gpu = target.gpu
    if gpu is None or table.caller or not launches:
        return table
    model = target.devices[gpu].cost
    if not isinstance(model, LatencyCosts) or not model.in_float:
        return table
    shares = {op: 0.0 for op, device in enumerate(assignment) if device == gpu}
    for launch in launches:
        shares[launch.position] += model.of_launch(launch, table.alone[launch.position][gpu])
    costs = list(table.problem.costs)
    for op, share in shares.items():
        costs[op] = (*costs[op][:gpu], table.runs * share, *costs[op][gpu + 1 :])
    return replace(table, problem=replace(table.problem, costs=costs))


def op_cost(op: Op, device: Device, is_refused: bool, target: Target) -> float:
    """Users' own code is asked only about the ops that it accepts."""
    if dequantizes_constant(op):
        return 0.0
    return (target.devices[target.cpu] if device.is_users and is_refused else device).cost(op)


def _known(earlier: Sequence[CostTable], target: Target) -> _Known:
    if any(device.is_users for device in target.devices):
        return {}
    return {
        op: (table, position)
        for table in earlier
        if not table.caller and not is_cpu_only(table.subgraph)
        for position, op in enumerate(table.subgraph.ops)
        if op.type != "STABLEHLO_COMPOSITE"
    }


def _asked(
    subgraph: Subgraph, target: Target, known: _Known
) -> tuple[list[int], list[list[Verdict]], list[tuple[float, ...]]]:
    """Which ops are alike, the verdicts by device, and the costs by op."""
    ops, devices = subgraph.ops, target.devices
    reused = _reusable(subgraph, known) if known and not is_cpu_only(subgraph) else {}
    alike = _alike_again(subgraph, reused) if reused else first_alike(subgraph)
    verdicts: list[list[Verdict]] = [[] for _ in devices]
    for index, (device, column) in enumerate(zip(devices, verdicts, strict=True)):
        for position, first in enumerate(alike):
            like = column[first] if first < position else None
            if position in reused:
                table, at = reused[position]
                like = table.verdicts[index][at]
            column.append(
                like if like and like.is_general else device.verdict(ops[position], subgraph)
            )
    firsts = range(len(ops)) if any(device.is_users for device in devices) else alike
    rows = {position: table.alone[at] for position, (table, at) in reused.items()}
    for first in dict.fromkeys(firsts).keys() - rows.keys():
        rows[first] = tuple(
            op_cost(ops[first], device, bool(column[first].refusals), target)
            for device, column in zip(devices, verdicts, strict=True)
        )
    return alike, verdicts, [rows[first] for first in firsts]


def _reusable(subgraph: Subgraph, known: _Known) -> dict[int, tuple[CostTable, int]]:
    """Even a general verdict depends on which of the op's inputs are dequantized."""
    dequantized = {t for op in subgraph.ops_of({"DEQUANTIZE"}) for t in op.outputs}
    return {
        position: known[op]
        for position, op in enumerate(subgraph.ops)
        if op in known and op.type != "DEQUANTIZE" and dequantized.isdisjoint(op.inputs)
    }


def _alike_again(subgraph: Subgraph, reused: dict[int, tuple[CostTable, int]]) -> list[int]:
    """Reused ops are alike if they were. The others are compared among themselves."""
    alike = list(range(len(subgraph.ops)))
    firsts: dict[tuple[Subgraph, int], int] = {}
    for position, (table, at) in reused.items():
        alike[position] = firsts.setdefault((table.subgraph, table.alike[at]), position)
    others = [position for position in range(len(alike)) if position not in reused]
    ops = tuple(subgraph.ops[position] for position in others)
    for position, first in zip(others, first_alike(Subgraph("", (), (), ops)), strict=True):
        alike[position] = others[first]
    return alike


def _price_composites(
    model: Model,
    target: Target,
    verdicts: Sequence[list[list[Verdict]]],
    costs: Sequence[list[tuple[float, ...]]],
) -> dict[int, tuple[int, int]]:
    """Charge each composite that a device runs whole with its body's work.

    Returns the caller of each such body.
    """
    fusing = [i for i, device in enumerate(target.devices) if device.support.runs_composites]
    inlining = [i for i in fusing if target.devices[i].support.inlines_composites]
    entries = set(model.entry_subgraphs)
    callers: dict[int, tuple[int, int]] = {}
    totals = cache(lambda body: tuple(map(sum, zip(*costs[body], strict=True))))

    @cache
    def first_refusal(body: int, device: int) -> Verdict | None:
        """A device with no kernel for the composite has to run its body op by op."""
        for op, verdict in zip(model.subgraphs[body].ops, verdicts[body][device], strict=True):
            if verdict.refusals:
                first, name = verdict.refusals[0], target.devices[device].name
                message = f"{op.label} in its body is refused: {first.by(name)}"
                return Verdict((Refusal(message, first.kind),))
        return None

    # Converters put a body after its caller, so this order does the innermost first.
    for index, subgraph in reversed(list(enumerate(model.subgraphs))):
        for position, op in enumerate(subgraph.ops if model.callees[index] else ()):
            for device in inlining if op.type == "STABLEHLO_COMPOSITE" else ():
                if verdicts[index][device][position].refusals and op.called_subgraphs:
                    refusal = first_refusal(op.called_subgraphs[0], device)
                    verdicts[index][device][position] = refusal or Verdict()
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
    problem = Problem([free] * count, [], free, target.cpu, predecessors=table.predecessors)
    return replace(table, verdicts=verdicts, problem=problem, caller=caller, op_by_op=table)


def _problem(
    subgraph: Subgraph, target: Target, costs: list[tuple[float, ...]], caches: set[Tensor]
) -> Problem:
    """A decoder's `caches` stay on whichever device updates them."""

    @cache
    def transfer(nbytes: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return (
            tuple(device.upload(nbytes) for device in target.devices),
            tuple(device.download(nbytes) for device in target.devices),
        )

    by_look: dict[object, tuple[tuple[float, ...], tuple[float, ...]]] = {}

    def flow(tensor: Tensor, producer: int) -> Flow:
        if (look := (tensor.dtype, tensor.shape, tensor.shape_signature)) not in by_look:
            by_look[look] = transfer(target.moved_bytes(tensor))
        return Flow(producer, readers[tensor], *by_look[look])

    dequantizing = subgraph.positions_of({"DEQUANTIZE"})
    idle = frozenset(at for at in dequantizing if dequantizes_constant(subgraph.ops[at]))
    producers, readers = subgraph.producers, subgraph.readers
    if target.profile.io_on_cpu:
        # Variable tensors, like inputs, have no producer and live on the CPU.
        producers = {t: HOST for t in readers if not (t.is_constant or t in caches)} | producers
        readers = readers | {
            t: [*readers.get(t, ()), HOST] for t in subgraph.outputs if t not in caches
        }
    flows = [
        flow(tensor, producer)
        for tensor, producer in producers.items()
        if tensor in readers and producer not in idle
    ]
    ways = dict(enumerate(device.partitioning for device in target.devices))
    return Problem(
        costs,
        flows,
        startup=[device.startup for device in target.devices],
        cpu=target.cpu,
        idle=idle,
        handover=[device.handover for device in target.devices],
        predecessors=predecessors(subgraph),
        joined=[index for index, way in ways.items() if way.method == CONNECTED],
        in_order=[index for index, way in ways.items() if way.method == IN_ORDER],
        partition_costs={index: way.cost for index, way in ways.items() if way.cost is not None},
    )


def call_cost(target: Target) -> float:
    """A call hands its tensors on without copying them, so their size plays no part."""
    return target.devices[target.cpu].cost(call(0, [], []))


def _as_enforced(model: Model, target: Target, tables: list[CostTable]) -> list[CostTable]:
    """With the prices of the calls and the CPU-only subgraphs that an enforced plan has."""
    calls, cpu = partition_calls(model), target.devices[target.cpu]
    for index, table in enumerate(tables):
        own, is_slowed = calls.get(index, {}), is_cpu_only(table.subgraph)
        if own or is_slowed:
            factors = [slowdown(op, cpu) if is_slowed else 1 for op in table.subgraph.ops]
            costs = [
                (call_cost(target),) * len(row) if op in own else tuple(c * factor for c in row)
                for op, (row, factor) in enumerate(zip(table.problem.costs, factors, strict=True))
            ]
            tables[index] = replace(table, problem=replace(table.problem, costs=costs), calls=own)
    # The CPU calls each partition, and waits for it.
    for index in {callee for own in calls.values() for callee in own.values()}:
        tables[index] = replace(tables[index], problem=tables[index].problem.with_handover())
    return tables
