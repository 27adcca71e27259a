"""A model on its way through the rewriter, and the order in which such models are judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tflite_tac.placement.forecast import Forecast, forecast_model
from tflite_tac.placement.pins import Pins
from tflite_tac.placement.plan import Plan, plan
from tflite_tac.placement.problem import price
from tflite_tac.rewrites.sweep import Swept

_LOAD_RANK = {True: 0, None: 1, False: 2}


@dataclass(frozen=True)
class Step:
    subgraph: int
    op: int | None
    """Its position in the model before any rewrite; None for a change to the whole subgraph."""
    rule: str
    lossy: bool


@dataclass(frozen=True)
class Candidate:
    forecast: Forecast
    strategy: str
    first_pins: Pins
    """By position before any rewrite."""
    sources: list[list[int]]
    """For each op of each subgraph, the position of the op that it descends from."""
    steps: tuple[Step, ...] = ()

    @staticmethod
    def unchanged(forecast: Forecast, strategy: str, pins: Pins) -> Candidate:
        sources = [list(range(len(subgraph.ops))) for subgraph in forecast.model.subgraphs]
        return Candidate(forecast, strategy, pins, sources)

    def after(self, sweeps: Sequence[Swept]) -> Candidate:
        if not any(swept.applied for swept in sweeps):
            return self
        model = replace(self.forecast.model, subgraphs=tuple(swept.subgraph for swept in sweeps))
        steps = [
            Step(index, self.sources[index][position], proposal.rule.name, proposal.lossy)
            for index, swept in enumerate(sweeps)
            for position, proposals in swept.applied.items()
            for proposal in proposals
        ]
        return replace(
            self,
            forecast=forecast_model(model, self.forecast.target),
            sources=[
                [sources[position] for position in swept.sources]
                for sources, swept in zip(self.sources, sweeps, strict=True)
            ],
            steps=(*self.steps, *steps),
        )

    @cached_property
    def pins(self) -> Pins:
        """Replacement ops inherit pins."""
        return [
            {op: pins[source] for op, source in enumerate(sources) if source in pins}
            for pins, sources in zip(self.first_pins, self.sources, strict=True)
        ]

    @cached_property
    def plan(self) -> Plan:
        """It leaves out the pins that can't be obeyed."""
        return plan(self.forecast, self.strategy, self._obeyable_pins)

    @cached_property
    def plan_cost(self) -> float:
        pairs = zip(self.forecast.tables, self.plan.assignments, strict=True)
        return sum(price(table.problem, assignment).total for table, assignment in pairs)

    @cached_property
    def faults(self) -> tuple[int, ...]:
        """A pin that can't be obeyed stops the whole run, so it comes before all else."""
        broken_pins = sum(map(len, self.pins)) - sum(map(len, self._obeyable_pins))
        forecast = self.forecast
        return broken_pins, _LOAD_RANK[forecast.loads], len(forecast.hazards), forecast.cpu_ops

    def beats(self, other: Candidate) -> bool:
        """Strictly better: it loads, fewer hazards, fewer ops on the CPU, a cheaper plan."""
        if self.faults != other.faults:
            return self.faults < other.faults
        return self is not other and self.plan_cost < other.plan_cost * (1 - 1e-9)

    @cached_property
    def _obeyable_pins(self) -> Pins:
        if not any(self.pins):
            return self.pins
        return [
            {op: device for op, device in pins.items() if usable[device][op]}
            for pins, usable in zip(self.pins, self.forecast.usable, strict=True)
        ]
