"""The placement of one subgraph as plain numbers, and the one function that prices it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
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

    @cached_property
    def flows_by_op(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in range(len(self.costs) + 1)]
        for index, flow in enumerate(self.flows):
            for op in (flow.producer, *flow.readers):
                found[op].append(index)
        return found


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
    return Price(
        sum(costs[device] for costs, device in zip(problem.costs, assignment, strict=True)),
        _transfers(problem.flows, [*assignment, problem.cpu]),
        sum(problem.startup[device] for device in sorted(used)),
    )


def move(problem: Problem, devices: list[int], ops: Collection[int], device: int) -> float:
    """Give `ops` to `device`, and return what that saves, start-up aside.

    `devices` is an assignment with the host's device appended. The work is local to the ops.
    """
    flows = [problem.flows[i] for i in sorted({i for op in ops for i in problem.flows_by_op[op]})]
    saved = _transfers(flows, devices)
    for op in ops:
        saved += problem.costs[op][devices[op]] - problem.costs[op][device]
        devices[op] = device
    return saved - _transfers(flows, devices)


def _transfers(flows: Iterable[Flow], devices: Sequence[int]) -> float:
    """One download from the producer, and one upload to each other device that reads it."""
    total = 0.0
    for producer, readers, upload, download in flows:
        source = devices[producer]
        destinations = {devices[reader] for reader in readers}
        destinations.discard(source)
        if destinations:
            total += download[source] + sum(upload[device] for device in destinations)
    return total
