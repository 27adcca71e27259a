"""What a stock runtime will do with a model, and whether it will load it at all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tflite_tac.graph import Model
from tflite_tac.hardware.device import Hazard, LoadProblem
from tflite_tac.hardware.target import Target
from tflite_tac.placement.delegation import Delegation, Offer, delegate
from tflite_tac.placement.table import CostTable, cost_tables


@dataclass(frozen=True)
class PlacedHazard:
    hazard: Hazard
    device: int
    subgraph: int
    ops: tuple[int, ...]
    strikes: bool
    """False if the forecast happens to leave the op on another device."""


@dataclass(frozen=True)
class Forecast:
    model: Model
    target: Target
    tables: list[CostTable]
    assignments: list[list[int]]
    offers: list[Offer | None]
    """How the first device divided each subgraph."""
    problems: list[tuple[int, LoadProblem]]
    """Each with its device."""

    @cached_property
    def hazards(self) -> list[PlacedHazard]:
        found = [
            PlacedHazard(problem.hazard, device, problem.subgraph, problem.ops, True)
            for device, problem in self.problems
            if problem.certain
        ]
        for index, (table, assignment) in enumerate(
            zip(self.tables, self.assignments, strict=True)
        ):
            found += [
                PlacedHazard(hazard, device, index, (op,), assignment[op] == device)
                for device, verdicts in enumerate(table.verdicts)
                for op, verdict in enumerate(verdicts)
                if not verdict.refusals
                for hazard in verdict.hazards
            ]
        return found

    @cached_property
    def barred(self) -> dict[tuple[int, int, int], Hazard]:
        """By subgraph, device and op: why a plan must not use a device that accepts the op."""
        causes = [(p.subgraph, device, p.barred_ops, p.hazard) for device, p in self.problems]
        causes += [(h.subgraph, h.device, frozenset(h.ops), h.hazard) for h in self.hazards]
        return {
            (subgraph, device, op): hazard
            for subgraph, device, ops, hazard in causes
            if device != self.target.cpu
            for op in ops
        }

    @cached_property
    def usable(self) -> list[list[list[bool]]]:
        """By subgraph, device and op: whether it is accepted there, and safe."""
        devices = range(len(self.target.devices))
        usable = [[table.accepted(device) for device in devices] for table in self.tables]
        for subgraph, device, op in self.barred:
            usable[subgraph][device][op] = False
        return usable

    @property
    def loads(self) -> bool | None:
        """None when that depends on the app."""
        if any(h.strikes and h.hazard.effect == "load-failure" for h in self.hazards):
            return False
        return None if any(not problem.certain for _, problem in self.problems) else True

    @property
    def cpu_ops(self) -> int:
        return sum(assignment.count(self.target.cpu) for assignment in self.assignments)


def forecast_model(model: Model, target: Target) -> Forecast:
    """It ignores cost, pins and hazards, because the runtime does."""
    tables = cost_tables(model, target)
    devices = range(len(target.devices))

    def offer(table: CostTable) -> Delegation:
        return delegate(table, target, [table.accepted(device) for device in devices], {})

    results = list(map(offer, tables))
    assignments = [result.assignment for result in results]
    follow_callers(tables, assignments)
    for index, table in enumerate(tables):
        # The body of a stranded composite is offered to the devices like any other subgraph.
        if table.op_by_op and target.cpu in assignments[index]:
            assignments[index] = offer(table.op_by_op).assignment
    problems = load_problems(model, target, assignments, range(target.cpu + 1))
    offers = [result.first_offer for result in results]
    return Forecast(model, target, tables, assignments, offers, problems)


def load_problems(
    model: Model, target: Target, assignments: list[list[int]], devices: Iterable[int]
) -> list[tuple[int, LoadProblem]]:
    return [
        (device, problem)
        for device in devices
        for problem in target.devices[device].support.load_problems(
            model, [{op for op, d in enumerate(each) if d == device} for each in assignments]
        )
    ]


def follow_callers(tables: Sequence[CostTable], assignments: list[list[int]]) -> None:
    """Put the body of each composite that runs as one kernel where that composite is."""
    for index, table in enumerate(tables):
        if caller := outermost_caller(tables, index):
            assignments[index] = [assignments[caller[0]][caller[1]]] * len(table.subgraph.ops)


def outermost_caller(tables: Sequence[CostTable], index: int) -> tuple[int, int] | None:
    caller = tables[index].caller
    while caller and (further := tables[caller[0]].caller):
        caller = further
    return caller
