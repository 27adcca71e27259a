"""Ask every device about every op, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from tflite_tac.graph import Model, Subgraph
from tflite_tac.graph.facts import dequantizes_constant, predecessors
from tflite_tac.hardware.device import ACCEPTED, Verdict
from tflite_tac.hardware.target import Target
from tflite_tac.placement.problem import HOST, Flow, Problem


@dataclass(frozen=True)
class CostTable:
    subgraph: Subgraph
    verdicts: Sequence[Sequence[Verdict]]
    """By device, then op."""
    problem: Problem
    caller: tuple[int, int] | None = None
    """For a composite's body that runs as one kernel: the subgraph and op that it follows."""

    @cached_property
    def predecessors(self) -> list[list[int]]:
        return predecessors(self.subgraph)

    def accepted(self, device: int) -> list[bool]:
        return [not verdict.refusals for verdict in self.verdicts[device]]


def cost_tables(model: Model, target: Target) -> list[CostTable]:
    verdicts = [
        [[device.verdict(op, subgraph) for op in subgraph.ops] for device in target.devices]
        for subgraph in model.subgraphs
    ]
    costs = [_op_costs(*pair, target) for pair in zip(model.subgraphs, verdicts, strict=True)]
    callers = _price_composites(model, target, verdicts, costs)
    return [
        _body_table(subgraph, target, verdicts[index], callers[index])
        if index in callers
        else CostTable(subgraph, verdicts[index], _problem(subgraph, target, costs[index]))
        for index, subgraph in enumerate(model.subgraphs)
    ]


def _op_costs(
    subgraph: Subgraph, verdicts: list[list[Verdict]], target: Target
) -> list[tuple[float, ...]]:
    cpu = target.devices[target.cpu]
    columns = [
        [
            0.0
            if dequantizes_constant(op)
            else (device if device.prices_refused_ops or not verdict.refusals else cpu).cost(op)
            for op, verdict in zip(subgraph.ops, column, strict=True)
        ]
        for device, column in zip(target.devices, verdicts, strict=True)
    ]
    return list(zip(*columns, strict=True))


def _price_composites(
    model: Model,
    target: Target,
    verdicts: list[list[list[Verdict]]],
    costs: list[list[tuple[float, ...]]],
) -> dict[int, tuple[int, int]]:
    """Charge each composite that a device runs whole with its body's work.

    Returns the caller of each such body. The runtime offers those bodies to no delegate.
    """
    fusing = [i for i, device in enumerate(target.devices) if device.support.runs_composites]
    entries = {0, *(signature.subgraph for signature in model.signatures)}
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


def _body_table(
    subgraph: Subgraph, target: Target, verdicts: list[list[Verdict]], caller: tuple[int, int]
) -> CostTable:
    count, free = len(subgraph.ops), (0.0,) * len(target.devices)
    own = [
        [ACCEPTED] * count if device.support.runs_composites else column
        for device, column in zip(target.devices, verdicts, strict=True)
    ]
    return CostTable(subgraph, own, Problem([free] * count, [], free, target.cpu), caller)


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
