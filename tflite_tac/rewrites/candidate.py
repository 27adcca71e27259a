"""A model on its way through the rewriter, and the order in which such models are judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tflite_tac.placement.forecast import Forecast, forecast_model
from tflite_tac.placement.pins import Pins
from tflite_tac.placement.plan import Plan, plan
from tflite_tac.rewrites.passes.result import InterfaceChange, PassResult, Site, Step

_LOAD_RANK = {True: 0, None: 1, False: 2}


@dataclass(frozen=True)
class Candidate:
    forecast: Forecast
    strategy: str
    first_pins: Pins
    """By position before any rewrite."""
    sources: Sequence[Sequence[Site]]
    """For each op of each subgraph, the op before any rewrite that it descends from."""
    steps: tuple[Step, ...] = ()
    interface_changes: tuple[InterfaceChange, ...] = ()
    warnings: tuple[str, ...] = ()

    @staticmethod
    def unchanged(forecast: Forecast, strategy: str, pins: Pins) -> Candidate:
        sources = [
            [(index, op) for op in range(len(each))]
            for index, each in enumerate(forecast.assignments)
        ]
        return Candidate(forecast, strategy, pins, sources)

    def after(self, result: PassResult) -> Candidate:
        """This candidate with the result of a pass on its model."""
        old = self.forecast
        if result.model is old.model and not result.warnings:
            return self
        same_graph = result.model.subgraphs is old.model.subgraphs
        return replace(
            self,
            forecast=replace(old, model=result.model)
            if same_graph
            else forecast_model(result.model, old.target),
            sources=self.sources
            if result.sources is None
            else [[self.sources[index][op] for index, op in each] for each in result.sources],
            steps=(*self.steps, *map(self._at_source, result.steps)),
            interface_changes=(*self.interface_changes, *result.interface_changes),
            warnings=(*self.warnings, *result.warnings),
        )

    def _at_source(self, step: Step) -> Step:
        sites = self.sources[step.subgraph]
        subgraph, op = sites[step.op or 0] if sites else (step.subgraph, None)
        return Step(subgraph, None if step.op is None else op, step.rule, step.lossy)

    @cached_property
    def pins(self) -> Pins:
        """Replacement ops inherit pins."""
        pinned = {(i, op): d for i, pins in enumerate(self.first_pins) for op, d in pins.items()}
        return [
            {
                op: pinned[source]
                for op, source in enumerate(sources if pinned else ())
                if source in pinned
            }
            for sources in self.sources
        ]

    @cached_property
    def plan(self) -> Plan:
        """It leaves out the pins that can't be obeyed."""
        return plan(self.forecast, self.strategy, self._obeyable_pins)

    @cached_property
    def plan_cost(self) -> float:
        return self.forecast.cost_of(self.plan.assignments)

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
