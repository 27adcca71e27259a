"""Decide which ops of one subgraph go into which piece."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tflite_tac.analysis.liveness import live_ops, misordered
from tflite_tac.errors import ModelError
from tflite_tac.graph import Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.placement.partitions import subsets
from tflite_tac.placement.table import CostTable
from tflite_tac.splitting.state import NO_STATE, Keys, State


@dataclass(frozen=True)
class Group:
    device: int
    ops: list[int]
    """Positions, ascending. Each is in this group alone."""
    copied: list[int]
    """Ops that unpack weights or set up state, which each group that needs them repeats."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    state: Keys

    @cached_property
    def positions(self) -> list[int]:
        return sorted(self.ops + self.copied)


class Cutter:
    def __init__(self, table: CostTable, state: State) -> None:
        self.table = table
        self.subgraph = table.subgraph
        self.cpu = table.problem.cpu
        self.keys = state.of_ops(self.subgraph)
        self._check_order()

    def groups(self, assignment: Sequence[int]) -> list[Group]:
        """In running order. Ops that can't be parted go to the CPU, unless they share a device."""
        before = self._predecessors(assignment)
        nodes = components(list(before.values()))
        positions = list(before)
        node_of = {at: node for node, members in enumerate(nodes) for at in members}
        edges = [
            sorted({node_of[source] for at in members for source in before[positions[at]]} - {node})
            for node, members in enumerate(nodes)
        ]
        ops = [[positions[at] for at in members] for members in nodes]
        devices = [self._device(members, assignment) for members in ops]
        found = [
            (devices[group[0]], sorted(op for node in group for op in ops[node]))
            for group in subsets(edges, devices)
        ]
        return self._with_ends(found)

    @cached_property
    def unpackers(self) -> dict[int, list[int]]:
        """Each DEQUANTIZE or DENSIFY of weights, with the one that feeds it, if any, and itself."""
        found: dict[int, list[int]] = {}
        for position, op in enumerate(self.subgraph.ops):
            if op.type in ("DEQUANTIZE", "DENSIFY") and len(op.inputs) == 1 and op.inputs[0]:
                earlier = found.get(self.subgraph.producers.get(op.inputs[0], -1), [])
                if op.inputs[0].is_constant or len(earlier) == 1:
                    found[position] = [*earlier, position]
        return found

    @cached_property
    def initializers(self) -> list[int]:
        """The CALL_ONCE ops that come before any use of state."""
        found = []
        for position, op in enumerate(self.subgraph.ops):
            if op.type == "CALL_ONCE" and not op.tensors:
                found.append(position)
            elif self.keys[position] and op.type not in ("VAR_HANDLE", "HASHTABLE"):
                break
        return found

    def _check_order(self) -> None:
        for position, tensor, is_write in misordered(self.subgraph):
            if is_write:
                raise ModelError(f"op {position} overwrites tensor {tensor.name!r}")
            if not tensor.is_variable:
                raise ModelError(f"op {position} reads {tensor.name!r} before it is written")

    def _copies(self, tensor: Tensor, device: int) -> list[int]:
        """The ops with which a piece on that device makes this tensor from its own weights."""
        chain = self.unpackers.get(self.subgraph.producers.get(tensor, -1), [])
        verdicts = [self.table.verdicts[device][op] for op in chain]
        return [] if any(verdict.refusals or verdict.hazards for verdict in verdicts) else chain

    def _needs(self, position: int, device: int) -> Iterator[Tensor]:
        """The outputs of other ops that this one must be given."""
        producers = self.subgraph.producers
        for tensor in self.subgraph.ops[position].present_inputs:
            if producers.get(tensor, position) < position and not self._copies(tensor, device):
                yield tensor

    def _predecessors(self, assignment: Sequence[int]) -> dict[int, list[int]]:
        """For each op that counts, by position, the ops before it, by their rank among those.

        Ops that can't be parted come before each other, so that they lie on a cycle.
        """
        subgraph = self.subgraph

        def has_effect(position: int) -> bool:
            op = subgraph.ops[position]
            acts = self.keys[position] or op.type == "CUSTOM" or not op.outputs
            return bool(acts) and position not in self.initializers

        def needs(position: int) -> Iterator[Tensor]:
            return self._needs(position, self._own(position, assignment))

        live = live_ops(subgraph.ops, subgraph.outputs, has_effect, needs)
        sources = {at: [subgraph.producers[tensor] for tensor in needs(at)] for at in live}
        for first, second in subgraph.control_edges or ():
            if first < second and first in sources and second in sources:
                sources[second].append(first)
        rank = {position: at for at, position in enumerate(sorted(sources))}
        holders: dict[Hashable, int] = {}
        for position in rank:
            for key in (*self.keys[position], *filter(_stays, subgraph.ops[position].tensors)):
                holder = holders.setdefault(key, position)
                sources[position].append(holder)
                sources[holder].append(position)
        return {position: [rank[source] for source in sources[position]] for position in rank}

    def _own(self, position: int, assignment: Sequence[int]) -> int:
        """Weights that are unpacked for another piece or for the app are unpacked on the CPU."""
        return self.cpu if position in self.unpackers else assignment[position]

    def _device(self, ops: list[int], assignment: Sequence[int]) -> int:
        first, *others = {self._own(position, assignment) for position in ops}
        return self.cpu if others else first

    def _with_ends(self, found: list[tuple[int, list[int]]]) -> list[Group]:
        subgraph = self.subgraph
        groups = [self._group(device, ops) for device, ops in found]
        owners = {t: g for g in groups for op in g.ops for t in subgraph.ops[op].outputs}
        for group in groups:
            owners |= {key: group for key in group.state if isinstance(key, Tensor)}
        given = set(subgraph.inputs)
        wanted = [tensor for group in groups for tensor in group.inputs] + list(subgraph.outputs)
        for tensor in dict.fromkeys(wanted):
            if tensor in owners and (tensor not in given or tensor.is_variable):
                owners[tensor].outputs.append(tensor)
            elif tensor not in given:
                # A constant that the model returns.
                if not groups or groups[-1].device != self.cpu:
                    groups.append(self._group(self.cpu, []))
                groups[-1].outputs.append(tensor)
        return groups

    def _group(self, device: int, ops: list[int]) -> Group:
        subgraph = self.subgraph
        made = {tensor for position in ops for tensor in subgraph.ops[position].outputs}
        copied: set[int] = set()
        inputs = []
        for tensor in dict.fromkeys(t for at in ops for t in subgraph.ops[at].present_inputs):
            if tensor in made:
                continue
            if chain := self._copies(tensor, device):
                copied.update(chain)
            elif tensor in subgraph.producers or tensor in self._given:
                inputs.append(tensor)
        state = NO_STATE.union(*(self.keys[position] for position in ops))
        copied.update(at for at in self.initializers if not state.isdisjoint(self.keys[at]))
        return Group(device, ops, sorted(copied.difference(ops)), inputs, [], state)

    @cached_property
    def _given(self) -> set[Tensor]:
        return set(self.subgraph.inputs)


def _stays(tensor: Tensor) -> bool:
    """Whether an app could not pass it on, or a piece could not declare it as an input."""
    if tensor.is_constant:
        return False
    is_plain = tensor.dtype in NUMPY_TYPES or tensor.dtype == "STRING"
    return not is_plain or not (tensor.shape or tensor.has_rank)


def components(predecessors: Sequence[Sequence[int]]) -> list[list[int]]:
    """The sets of nodes that lie on a common cycle, each ascending, in order of their first."""
    successors: list[list[int]] = [[] for _ in predecessors]
    for node, before in enumerate(predecessors):
        for source in before:
            successors[source].append(node)
    # Kosaraju: walk backwards from each node, the one that finished last first.
    placed = [False] * len(predecessors)
    found = []
    for root in reversed(_finishing_order(successors)):
        if not placed[root]:
            placed[root] = True
            members = [root]
            for node in members:
                for source in predecessors[node]:
                    if not placed[source]:
                        placed[source] = True
                        members.append(source)
            found.append(sorted(members))
    return sorted(found)


def _finishing_order(successors: Sequence[Sequence[int]]) -> list[int]:
    seen = [False] * len(successors)
    order = []
    for root in range(len(successors)):
        stack = [] if seen[root] else [(root, iter(successors[root]))]
        seen[root] = True
        while stack:
            following = next((node for node in stack[-1][1] if not seen[node]), None)
            if following is None:
                order.append(stack.pop()[0])
            else:
                seen[following] = True
                stack.append((following, iter(successors[following])))
    return order
