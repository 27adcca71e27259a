"""Choose the assignment that is written into the model."""

from dataclasses import dataclass

from tflite_tac.errors import UsageError
from tflite_tac.placement.delegation import delegate
from tflite_tac.placement.forecast import Forecast, follow_callers
from tflite_tac.placement.partitions import first_reader
from tflite_tac.placement.pins import Pins
from tflite_tac.placement.solver import solve
from tflite_tac.placement.table import CostTable

STRATEGIES = ("optimal", "greedy")


@dataclass(frozen=True)
class Plan:
    assignments: list[list[int]]
    strategy: str
    slack: float | None
    """How much cheaper the best plan may be: 0 if this is proven best, None if nobody looked."""


def plan(forecast: Forecast, strategy: str, pins: Pins) -> Plan:
    """It obeys pins, and puts no op where it is refused or known to go wrong."""
    assignments, slack = [], 0.0
    barred = _barred(forecast)
    for index, table in enumerate(forecast.tables):
        takes = _usable(table, barred.get(index, {}))
        _check_pins(forecast, index, takes, pins[index], barred.get(index, {}))
        if strategy == "greedy":
            assignment = delegate(table, forecast.target, takes, pins[index]).assignment
        else:
            solution = solve(table.problem, _choices(table, takes, pins[index]))
            assignment = solution.assignment
            slack += solution.slack
        for op in table.problem.idle - pins[index].keys():
            reader = first_reader(table, op)
            device = table.problem.cpu if reader is None else assignment[reader]
            assignment[op] = device if takes[device][op] else table.problem.cpu
        assignments.append(assignment)
    follow_callers(forecast.tables, assignments)
    return Plan(assignments, strategy, None if strategy == "greedy" else slack)


def _barred(forecast: Forecast) -> dict[int, dict[tuple[int, int], str]]:
    """By subgraph, then device and op: why an op that is accepted there must not go there."""
    barred: dict[int, dict[tuple[int, int], str]] = {}
    causes = [(p.subgraph, device, p.barred_ops, p.hazard) for device, p in forecast.problems]
    causes += [(h.subgraph, h.device, frozenset(h.ops), h.hazard) for h in forecast.hazards]
    for subgraph, device, ops, hazard in causes:
        if device != forecast.target.cpu:
            barred.setdefault(subgraph, {}).update({(device, op): hazard.message for op in ops})
    return barred


def _usable(table: CostTable, barred: dict[tuple[int, int], str]) -> list[list[bool]]:
    takes = [table.accepted(device) for device in range(len(table.verdicts))]
    for device, op in barred:
        takes[device][op] = False
    return takes


def _choices(table: CostTable, takes: list[list[bool]], pins: dict[int, int]) -> list[list[int]]:
    choices = [[d for d, usable in enumerate(row) if usable] for row in zip(*takes, strict=True)]
    for op in table.problem.idle:
        choices[op] = [table.problem.cpu]
    for op, device in pins.items():
        choices[op] = [device]
    return choices


def _check_pins(
    forecast: Forecast,
    subgraph: int,
    takes: list[list[bool]],
    pins: dict[int, int],
    barred: dict[tuple[int, int], str],
) -> None:
    table = forecast.tables[subgraph]
    broken = sorted((op, device) for op, device in pins.items() if not takes[device][op])
    if broken:
        position, device = broken[0]
        op, refusals = table.subgraph.ops[position], table.verdicts[device][position].refusals
        reason = f"refuses it: {'; '.join(refusals)}" if refusals else ""
        reason = reason or f"would go wrong: {barred[device, position]}"
        others = f" (and {len(broken) - 1} more ops)" if len(broken) > 1 else ""
        raise UsageError(
            f"op {position} of subgraph {subgraph} ({op.label} {op.name[-80:]!r}) is pinned to "
            f"{forecast.target.names[device]}, which {reason}{others}"
        )
