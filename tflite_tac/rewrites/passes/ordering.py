"""List ops and subgraphs in the order that suits a compiler plugin."""

from dataclasses import replace

from tflite_tac.graph.edit import renumbered, with_ops
from tflite_tac.graph.facts import is_pure
from tflite_tac.placement.forecast import Forecast
from tflite_tac.placement.partitions import first_readers, runs, subsets
from tflite_tac.placement.table import CostTable
from tflite_tac.rewrites.engine.commit import is_editable
from tflite_tac.rewrites.engine.result import PassResult, Step

NAME, SUBGRAPHS = "order-ops", "order-subgraphs"


def in_partition_order(forecast: Forecast) -> PassResult:
    """Ops that can run together come to stand together. No op changes."""
    model = forecast.model
    orders = [*map(_order, forecast.tables, forecast.assignments)]
    steps = [Step(index, None, NAME) for index, own in enumerate(orders) if own != sorted(own)]
    subgraphs = list(model.subgraphs)
    for index in (step.subgraph for step in steps):
        ops = subgraphs[index].ops
        subgraphs[index] = with_ops(subgraphs[index], [(at, ops[at]) for at in orders[index]])
    if not steps:
        return PassResult(model)
    sources = [[(index, at) for at in own] for index, own in enumerate(orders)]
    return PassResult(replace(model, subgraphs=tuple(subgraphs)), sources, steps)


def with_bodies_last(forecast: Forecast) -> PassResult:
    """Composites' bodies come to stand behind all other subgraphs, so that LiteRT can drop them
    without changing the number of any other."""
    model, found = forecast.model, (each.hazard.kind for each in forecast.hazards)
    if "npu-renumbered-subgraph" not in found:
        return PassResult(model)
    composites = (op for each in model.subgraphs for op in each.ops_of({"STABLEHLO_COMPOSITE"}))
    bodies = {index for op in composites for index in op.called_subgraphs} - {0}
    order = sorted(range(len(model.subgraphs)), key=bodies.__contains__)
    numbers = {old: new for new, old in enumerate(order)}
    subgraphs = tuple(renumbered(model.subgraphs[index], numbers) for index in order)
    signatures = tuple(replace(each, subgraph=numbers[each.subgraph]) for each in model.signatures)
    sources = [[(index, at) for at in range(len(model.subgraphs[index].ops))] for index in order]
    ordered = replace(model, subgraphs=subgraphs, signatures=signatures)
    return PassResult(ordered, sources, [Step(0, None, SUBGRAPHS)])


def _order(table: CostTable, assignment: list[int]) -> list[int]:
    """The one in the file, unless another is better."""
    subgraph, stored = table.subgraph, list(range(len(assignment)))
    kinds = [device in table.problem.in_order for device in assignment]
    has_state = any(tensor.is_variable for tensor in subgraph.tensors)
    if table.caller or not any(kinds) or has_state or not is_editable(subgraph):
        return stored
    # Alone, the weights of a later partition would make one with no input.
    riders = {
        op: reader
        for op, reader in first_readers(table.predecessors, table.problem.idle).items()
        if kinds[op] == kinds[reader] and is_pure(subgraph.ops[op])
    }
    orders = [stored]
    for first_kind in (False, True):
        # A node that goes ahead of all decides which kind begins.
        before = [[], *([p + 1 for p in each if p not in riders] for each in table.predecessors)]
        groups = subsets(before, [first_kind, *kinds])
        order = [node - 1 for group in groups for node in group if node and node - 1 not in riders]
        orders.append([*{op: None for at in order for op in (*_riding(table, at, riders), at)}])
    return min(orders, key=lambda order: _partitions([kinds[op] for op in order]))


def _riding(table: CostTable, reader: int, riders: dict[int, int]) -> list[int]:
    return [op for op in table.predecessors[reader] if op in riders]


def _partitions(kinds: list[bool]) -> int:
    return sum(kinds[run[0]] for run in runs(kinds))
