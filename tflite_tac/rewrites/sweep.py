"""One pass over a subgraph, in running order, that gives each op its turn."""

from collections.abc import Container
from dataclasses import dataclass, replace

from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.limits import MAX_RANK
from tflite_tac.placement.forecast import Forecast
from tflite_tac.rewrites.constraints import Constraints, constraints
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.mender import GLUE, NO_TROUBLE, Mender, Outcome, trouble_of
from tflite_tac.rewrites.overwrites import shielded
from tflite_tac.rewrites.proposal import Proposal, with_tensors
from tflite_tac.rewrites.selection import Selection

# Glue, and the clamps that stand in for a quantized range. None has an option that matters.
_SHARED = GLUE | {"MAXIMUM", "MINIMUM", "RELU6"}


@dataclass(frozen=True)
class Swept:
    subgraph: Subgraph
    sources: list[int]
    """For each op, the position of the old op that it stands for."""
    applied: dict[int, list[Proposal]]
    """By old position."""


def sweepers_for(forecast: Forecast, rules: Selection) -> list["Sweeper"]:
    limits = constraints(forecast.model)
    return [Sweeper(forecast, index, rules, each) for index, each in enumerate(limits)]


class Sweeper:
    """Rules only ever give a tensor a new, equal definition, so any subset of them is sound."""

    def __init__(
        self, forecast: Forecast, index: int, rules: Selection, limits: Constraints
    ) -> None:
        table = forecast.tables[index]
        self.subgraph = table.subgraph
        self.limits = limits
        self.mender = Mender(self.subgraph.name, forecast.target, rules, self.limits)
        blamed = self.mender.hazard_kinds
        for _, problem in forecast.problems:
            for position in problem.ops if problem.subgraph == index else ():
                blamed.setdefault(self.subgraph.ops[position], set()).add(problem.hazard.kind)
        self.troubled: set[int] = set()
        for device in rules.by_device:
            for position, verdict in enumerate(table.verdicts[device]):
                op = self.subgraph.ops[position]
                hazardous = bool(verdict.hazards) or op in blamed
                trouble = trouble_of(op, bool(verdict.refusals), hazardous)
                self.mender.troubles[op, device] = trouble
                if trouble != NO_TROUBLE:
                    self.troubled.add(position)
        self._inputs = set(self.subgraph.inputs)
        # The runtime runs such a body as one kernel, and never looks at its ops.
        self._is_kernel = table.caller is not None

    def sweep(self, spared: Container[int], forcing: bool = False) -> Swept:
        """With `forcing`, apply the forced rules and clean up after them, and do nothing else."""
        ops: list[tuple[int, Op]] = []
        applied: dict[int, list[Proposal]] = {}
        aliases: dict[Tensor, Tensor] = {}
        touched: set[Tensor | None] = set()
        written = self.limits.must_be_written
        glue: dict[object, Tensor] = {}
        self.mender.producers.clear()
        self.mender.former_producers.clear()
        for position, old in enumerate(self.subgraph.ops):
            op = with_tensors(old, aliases)
            if position in spared or position in self.limits.frozen or self._is_kernel:
                outcome = Outcome([op])
            else:
                tidy = not forcing or not touched.isdisjoint(old.inputs)
                outcome = self.mender.settle(op, force=forcing, tidy=tidy, mend=not forcing)
            if position not in self.limits.frozen:
                self.mender.former_producers.update(dict.fromkeys(op.outputs, op))
            if outcome.applied:
                applied[position] = outcome.applied
                touched.update(old.outputs)
            for new in outcome.ops:
                if position not in self.limits.frozen:
                    new = with_tensors(new, aliases) if outcome.applied else new
                    twin = _twin(new, glue)
                    if twin and outcome.applied and new.outputs[0] not in written:
                        aliases[new.outputs[0]] = twin
                        continue
                    self.mender.producers.update(dict.fromkeys(new.outputs, new))
                ops.append((position, new))
            for tensor, alias in outcome.aliases.items():
                aliases[tensor] = aliases.get(alias, alias)
        if not applied:
            return Swept(self.subgraph, list(range(len(ops))), {})
        live = self._live(ops)
        live.sort(key=lambda pair: not (pair[0] in applied and self._belongs_in_front(*pair)))
        return self._assemble(shielded(self.subgraph, live), applied)

    def _belongs_in_front(self, position: int, op: Op) -> bool:
        """Refused glue on an input. Further down, it would strand the ops of the other inputs."""
        return (
            op.type in GLUE
            and op.input(0) in self._inputs
            and all(tensor.is_constant for tensor in op.present_inputs[1:])
            and position not in self.limits.anchored
            and self.mender.trouble(op, 0) != NO_TROUBLE
        )

    def _live(self, ops: list[tuple[int, Op]]) -> list[tuple[int, Op]]:
        needed: set[Tensor | None] = {*self.limits.must_be_written}
        live = []
        for position, op in reversed(ops):
            if position in self.limits.anchored or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                live.append((position, op))
        return live[::-1]

    def _assemble(self, ops: list[tuple[int, Op]], applied: dict[int, list[Proposal]]) -> Swept:
        edges = self.subgraph.control_edges
        if edges:
            moved: dict[int, list[int]] = {}
            for new, (old, _) in enumerate(ops):
                moved.setdefault(old, []).append(new)
            edges = tuple(
                (first, second)
                for before, after in edges
                for first in moved.get(before, ())
                for second in moved.get(after, ())
            )
        subgraph = replace(self.subgraph, ops=tuple(op for _, op in ops), control_edges=edges)
        return Swept(subgraph, [position for position, _ in ops], applied)


def _twin(op: Op, seen: dict[object, Tensor]) -> Tensor | None:
    """An earlier tensor that equals this op's output, as when each reader got its own CAST."""
    if op.type not in _SHARED or len(op.outputs) != 1:
        return None
    operands = op.present_inputs[1:]
    if not all(tensor.data is not None and tensor.elements <= MAX_RANK for tensor in operands):
        return None
    (output,) = op.outputs
    values = tuple((bytes(t.data or b""), t.dtype, t.shape, t.quantization) for t in operands)
    key = (op.type, op.input(0), values, output.dtype, dims(output), output.quantization)
    earlier = seen.setdefault(key, output)
    return None if earlier is output else earlier
