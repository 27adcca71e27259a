"""The placement of one subgraph as plain numbers, and the one function that prices it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

Assignment = Sequence[int]
"""A device index for each op."""

HOST = -1
"""Stands for the app, which writes a model's inputs and reads its outputs on the CPU."""


class Flow(NamedTuple):
    """A tensor that may have to move. Its two costs are by device."""

    producer: int
    readers: Sequence[int]
    upload: tuple[float, ...]
    download: tuple[float, ...]


@dataclass(frozen=True)
class Problem:
    costs: Sequence[Sequence[float]]
    """By op, then device. Finite even where the device refuses the op."""
    flows: Sequence[Flow]
    startup: Sequence[float]
    cpu: int
    idle: frozenset[int] = frozenset()
    """Ops that do no work at inference time, and so start no device."""
    handover: Sequence[float] = ()
    """What each device adds to its start-up if the CPU runs ops too. Empty for nothing."""

    def with_handover(self) -> Problem:
        """The same problem, for assignments that are known to use the CPU."""
        if not self.handover:
            return self
        pairs = zip(self.startup, self.handover, strict=True)
        return replace(self, startup=[first + second for first, second in pairs], handover=())


@dataclass(frozen=True)
class Price:
    ops: float
    transfers: float
    startup: float

    @property
    def total(self) -> float:
        return self.ops + self.transfers + self.startup


def price(problem: Problem, assignment: Assignment) -> Price:
    """The plan, the forecast and the CPU alone are all priced here, so they compare directly."""
    used = {device for op, device in enumerate(assignment) if op not in problem.idle}
    devices = [*assignment, problem.cpu]
    transfers = 0.0
    for flow in problem.flows:
        source = devices[flow.producer]
        for reader in flow.readers:
            if devices[reader] != source:
                transfers += _moving(flow, source, {devices[op] for op in flow.readers})
                break
    ops = sum(costs[device] for costs, device in zip(problem.costs, assignment, strict=True))
    startup = (problem.with_handover() if problem.cpu in used else problem).startup
    return Price(ops, transfers, sum(startup[device] for device in sorted(used)))


def _moving(flow: Flow, source: int, destinations: set[int]) -> float:
    """One download from the producer, and one upload to each other device that reads it."""
    destinations.discard(source)
    if not destinations:
        return 0.0
    return flow.download[source] + sum(flow.upload[device] for device in destinations)


class Ledger:
    """An assignment that changes op by op. A move takes time for that op's tensors alone."""

    def __init__(self, problem: Problem, assignment: Assignment) -> None:
        self._problem = problem
        self._devices = [*assignment, problem.cpu]
        self._written: list[list[int]] = [[] for _ in self._devices]
        self._read: list[list[int]] = [[] for _ in self._devices]
        self._readers = [[0] * len(problem.startup) for _ in problem.flows]
        for index, flow in enumerate(problem.flows):
            self._written[flow.producer].append(index)
            for op in flow.readers:
                self._read[op].append(index)
                self._readers[index][self._devices[op]] += 1

    def move(self, ops: Collection[int], device: int) -> float:
        """Give these ops to the device, and return what that saves, start-up aside."""
        flows = sorted({flow for op in ops for flow in self._written[op] + self._read[op]})
        saved = self._transfers(flows)
        for op in ops:
            old, self._devices[op] = self._devices[op], device
            saved += self._problem.costs[op][old] - self._problem.costs[op][device]
            for flow in self._read[op]:
                self._readers[flow][old] -= 1
                self._readers[flow][device] += 1
        return saved - self._transfers(flows)

    def _transfers(self, flows: list[int]) -> float:
        total = 0.0
        for index in flows:
            flow = self._problem.flows[index]
            reading = {device for device, count in enumerate(self._readers[index]) if count}
            total += _moving(flow, self._devices[flow.producer], reading)
        return total
