"""Turn one entry point of a planned model into standalone models."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

from tflite_tac.analysis.propagation import proven_shapes
from tflite_tac.errors import ModelError
from tflite_tac.graph import Model, Op, Subgraph, Tensor, constant
from tflite_tac.graph.builder import signature_of
from tflite_tac.graph.edit import renumbered, rewired, with_ops
from tflite_tac.graph.facts import has_side_effects
from tflite_tac.graph.model import EntryPoint
from tflite_tac.placement.cut import Group
from tflite_tac.placement.forecast import Forecast
from tflite_tac.splitting.cut import PieceCutter
from tflite_tac.splitting.state import Keys, State

SIGNATURE = "serving_default"

# Entries that stay true of any part of a model.
_KEPT_METADATA = ("min_runtime_version", "reduced_precision_support")
# Moving an op changes its neighbours' inputs. After this many rounds, whole pieces move.
_PATIENT_ROUNDS = 8
_MAX_NAME = 48
_TIED = "state, or a tensor that can't pass between files, binds them to an op there"


@dataclass(frozen=True)
class Piece:
    group: Group
    model: Model
    estimate: float
    is_stateful: bool


@dataclass(frozen=True)
class Chain:
    """One entry point's pieces, in running order."""

    entry: EntryPoint
    pieces: list[Piece]
    ports: dict[Tensor, Tensor]
    """Each tensor that enters or leaves a piece or the model, as the pieces declare it."""
    moved: dict[int, str]
    """The ops that run on the CPU against the plan, and why."""
    state: Keys
    written: Keys
    """The state that it changes, and that which it reads without setting it up."""


def cut_chain(forecast: Forecast, planned: Sequence[int], entry: EntryPoint, state: State) -> Chain:
    """Raises ModelError if the subgraph can't be cut."""
    return _ChainBuilder(forecast, entry, state).build(planned)


class _ChainBuilder:
    def __init__(self, forecast: Forecast, entry: EntryPoint, state: State) -> None:
        self.forecast, self.entry, self.state = forecast, entry, state
        self.target, self.table = forecast.target, forecast.tables[entry.subgraph]
        self.subgraph = _as_declared(self.table.subgraph, entry)
        self.cutter = PieceCutter(replace(self.table, subgraph=self.subgraph), state)
        self.shapes = proven_shapes(forecast.model)
        self.ends = {*self.subgraph.inputs, *self.subgraph.outputs}

    def build(self, planned: Sequence[int]) -> Chain:
        assignment, cpu = list(planned), self.target.cpu
        reasons: dict[int, str] = {}
        for attempt in count():
            groups = self.cutter.groups(self.cutter.runs(assignment))
            ports = self._ports(groups)
            pieces = [self._piece(group, ports, is_alone=len(groups) == 1) for group in groups]
            objections = {
                position: reason
                for piece in pieces
                for culprit, reason in self._objections(piece)
                for position in ([culprit] if attempt < _PATIENT_ROUNDS else piece.group.ops)
            }
            if not objections:
                break
            reasons |= objections
            for position in objections:
                assignment[position] = cpu
        moved = {
            position: reasons.get(position, _TIED)
            for group in groups
            for position in group.ops
            if group.device != planned[position] and position not in self.cutter.unpackers
        }
        return Chain(self.entry, pieces, ports, moved, *self._state(groups))

    def _piece(self, group: Group, ports: dict[Tensor, Tensor], is_alone: bool) -> Piece:
        is_stateful, estimate = bool(self.cutter.state_of(group.ops)), self._estimate(group)
        if not is_alone:
            # Devices wait for each other between files as they do within one.
            estimate += self.target.devices[group.device].handover
        return Piece(group, self._model(group, ports), estimate, is_stateful)

    def _state(self, groups: list[Group]) -> tuple[Keys, Keys]:
        keys, ops = self.cutter.keys, self.subgraph.ops
        used = self.cutter.state_of(position for group in groups for position in group.ops)
        set_up = {key for position in self.cutter.initializers for key in keys[position]}
        writers = (at for g in groups for at in g.ops if keys[at] and self.state.writes(ops[at]))
        return used, (used - set_up).union(*(keys[position] for position in writers))

    def _ports(self, groups: list[Group]) -> dict[Tensor, Tensor]:
        """Names in a file may be empty, repeated or very long, and ports need good ones."""
        stems = {t: name for name, t in (*self.entry.outputs.items(), *self.entry.inputs.items())}
        passed = [tensor for group in groups for tensor in group.outputs]
        ports, taken = {}, set[str]()
        for tensor in dict.fromkeys([*self.subgraph.inputs, *self.subgraph.outputs, *passed]):
            at = self.subgraph.producers.get(tensor)
            stem = "" if at is None else f"{self.subgraph.ops[at].type.lower()}_{at}"
            stem = re.sub(r"\W+", "_", stems.get(tensor, stem), flags=re.ASCII)[-_MAX_NAME:]
            name = stem.strip("_") or "tensor"
            while name in taken:
                name += f"_{len(taken)}"
            taken.add(name)
            # Converters store 1 for a resizable size, but a piece is prepared at its stored shapes.
            shape = self.shapes.get(tensor, tensor.shape) if tensor.is_resizable else tensor.shape
            ports[tensor] = replace(tensor, name=name, shape=shape)
        return ports

    def _draft(self, group: Group) -> Subgraph:
        """With the model's own op objects, which is how a stored plan's hardware knows them."""
        ops = tuple(self.subgraph.ops[position] for position in group.positions)
        edges = with_ops(self.subgraph, list(zip(group.positions, ops, strict=True))).control_edges
        if edges is not None:
            # A listed order may have led through an op that is now in another piece.
            chained = pairwise(at for at, op in enumerate(ops) if has_side_effects(op))
            edges = tuple(sorted({*edges, *chained}))
        return Subgraph(self.subgraph.name, tuple(group.inputs), tuple(group.outputs), ops, edges)

    def _model(self, group: Group, ports: dict[Tensor, Tensor]) -> Model:
        whole, draft = self.forecast.model, self._draft(group)
        callees = {index: whole.subgraphs[index] for index in self._callees(group.ops)}
        for position in set(group.copied).intersection(self.cutter.initializers):
            for index in set(self.subgraph.ops[position].called_subgraphs) - callees.keys():
                callees[index] = self.state.initializer(index, self.cutter.state_of(group.ops))
                further = whole.reachable(whole.callees[index])
                callees |= {inner: whole.subgraphs[inner] for inner in further}
        numbers = {old: new for new, old in enumerate(sorted(callees), 1)}
        main = renumbered(
            rewired(draft, {t: ports[t] for t in (*group.inputs, *group.outputs)}), numbers
        )
        producers, unpackers = self.subgraph.producers, self.cutter.unpackers
        if weights := [ports[t] for t in group.outputs if producers.get(t) in unpackers]:
            main = _with_copies(main, weights)
        return Model(
            (main, *(renumbered(replace(callees[i], unused_tensors=()), numbers) for i in numbers)),
            (signature_of(main, SIGNATURE, 0),),
            tuple(entry for entry in whole.metadata if entry.name in _KEPT_METADATA),
            "A piece of a model that tflite-tac split.",
        )

    def _callees(self, positions: list[int]) -> list[int]:
        ops = (self.subgraph.ops[position] for position in positions)
        return self.forecast.model.reachable(index for op in ops for index in op.called_subgraphs)

    def _estimate(self, group: Group) -> float:
        """As for a model of its own, with its own start-up. What it calls runs on its device."""
        target, device = self.target, self.target.devices[group.device]
        tables, costs = self.forecast.tables, self.table.problem.costs
        rows = [costs[position] for position in group.positions]
        rows += [row for index in self._callees(group.ops) for row in tables[index].problem.costs]
        transfers = [
            transfer(target.moved_bytes(tensor))
            for transfer, tensors in (
                (device.upload, group.inputs),
                (device.download, group.outputs),
            )
            for tensor in tensors
            if target.profile.io_on_cpu or tensor not in self.ends
        ]
        fixed = device.startup + self.table.problem.partition_costs.get(group.device, 0.0)
        return sum(row[group.device] for row in rows) + sum(transfers) + fixed

    def _objections(self, piece: Piece) -> Iterator[tuple[int, str]]:
        """Why ops can't run on the piece's device, now that some of their inputs are a model's."""
        group = piece.group
        if group.device == self.target.cpu:
            return
        device, draft = self.target.devices[group.device], self._draft(group)
        found: dict[int, str] = {}
        for position, op in enumerate(draft.ops):
            verdict = device.verdict(op, draft)
            if reasons := [
                *(each.by(device.name) for each in verdict.refusals),
                *(hazard.message for hazard in verdict.hazards),
            ]:
                found[position] = reasons[0]
        taken = [range(len(subgraph.ops)) for subgraph in piece.model.subgraphs]
        for problem in device.support.graph_hazards(piece.model, taken):
            # A doubt is enough, because a GPU piece has nothing to fall back on.
            culprits = (problem.barred_ops or problem.ops) if problem.subgraph == 0 else ()
            found |= dict.fromkeys(culprits or taken[0], problem.hazard.message)
        if not group.inputs or not group.outputs:
            found |= dict.fromkeys(taken[0], "its piece would have no input or no output")
        own = set(group.ops)
        for position, reason in found.items():
            for culprit in self._blamed(group.positions[position], own):
                yield culprit, reason

    def _blamed(self, position: int, own: set[int]) -> list[int]:
        """A copied op goes wherever its readers go."""
        if position in own:
            return [position]
        outputs = self.subgraph.ops[position].outputs
        readers = [at for t in outputs for at in self.subgraph.readers.get(t, ()) if at in own]
        return readers or sorted(own)


def _with_copies(subgraph: Subgraph, outputs: Sequence[Tensor]) -> Subgraph:
    """XNNPACK unpacks weights once, into memory of its own, and fails if they are an output."""
    inner = {tensor: replace(tensor, name=f"{tensor.name}/unpacked") for tensor in outputs}
    copies = (
        Op("RESHAPE", (source, constant(tensor.shape, "INT32", f"{tensor.name}/shape")), (tensor,))
        for tensor, source in inner.items()
    )
    return replace(subgraph, ops=(*rewired(subgraph, inner).ops, *copies))


def _as_declared(subgraph: Subgraph, entry: EntryPoint) -> Subgraph:
    """With the signature's outputs, which are all that an app can ask for."""
    inputs = tuple(entry.inputs.values())
    for tensor in subgraph.inputs:
        if tensor not in inputs and tensor in subgraph.readers:
            raise ModelError(f"it gives no name to input {tensor.name!r}")
    return replace(subgraph, inputs=inputs, outputs=tuple(entry.outputs.values()))
