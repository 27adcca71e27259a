"""Cut one subgraph into groups of ops, each for one device: for `split` and `--enforce-plan`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tflite_tac.analysis.liveness import live_ops, misordered
from tflite_tac.errors import ModelError
from tflite_tac.graph import Subgraph, Tensor
from tflite_tac.placement.partitions import subsets
from tflite_tac.placement.problem import Assignment
from tflite_tac.placement.table import CostTable

Run = tuple[int, list[int]]
"""A device, and the positions of its ops, ascending."""


@dataclass(frozen=True, eq=False)
class Group:
    device: int
    ops: list[int]
    """Positions, ascending. Each is in this group alone."""
    copied: list[int]
    """Ops that unpack weights or set up state, which each group that needs them repeats."""
    inputs: list[Tensor]
    outputs: list[Tensor]

    @cached_property
    def positions(self) -> list[int]:
        return sorted(self.ops + self.copied)


def unpackers(subgraph: Subgraph) -> dict[int, list[int]]:
    """Each DEQUANTIZE or DENSIFY of weights, with the one that feeds it, if any, and itself."""
    found: dict[int, list[int]] = {}
    for position, op in enumerate(subgraph.ops):
        if op.type in ("DEQUANTIZE", "DENSIFY") and len(op.inputs) == 1 and op.inputs[0]:
            earlier = found.get(subgraph.producers.get(op.inputs[0], -1), [])
            if op.inputs[0].is_constant or len(earlier) == 1:
                found[position] = [*earlier, position]
    return found


class Cutter:
    """A subclass says which ops must run, and which must keep their order or stay together."""

    def __init__(self, table: CostTable) -> None:
        """Raises ModelError if a tensor is written twice, or read too early."""
        self.table = table
        self.subgraph = table.subgraph
        self.cpu = table.problem.cpu
        self.unpackers = unpackers(self.subgraph)
        self._given = set(self.subgraph.inputs)
        self._check_order()

    def is_kept(self, position: int) -> bool:
        """Whether the op runs even if nothing reads its outputs."""
        raise NotImplementedError

    def orderings(self, positions: Iterable[int]) -> Iterable[tuple[int, int]]:
        """(before, after) pairs among these ops, besides those of tensors and control edges.

        Ops that come before each other can't be parted.
        """
        raise NotImplementedError

    def runs(self, assignment: Assignment) -> list[Run]:
        """In running order. Ops that can't be parted go to the CPU, unless they share a device."""
        before = self.predecessors(assignment)
        positions = list(before)
        rank = {position: at for at, position in enumerate(positions)}
        nodes = components([[rank[source] for source in sources] for sources in before.values()])
        ops = [[positions[at] for at in members] for members in nodes]
        node_of = {op: node for node, members in enumerate(ops) for op in members}
        edges = [
            sorted({node_of[source] for op in members for source in before[op]} - {node})
            for node, members in enumerate(ops)
        ]
        devices = [self._device(members, assignment) for members in ops]
        return [
            (devices[group[0]], sorted(op for node in group for op in ops[node]))
            for group in subsets(edges, devices)
        ]

    def groups(self, runs: Iterable[Run]) -> list[Group]:
        """Each run with what it takes from the others, and what it gives to them or the caller."""
        groups = [self._group(device, ops) for device, ops in runs]
        owners = {tensor: group for group in groups for tensor in self._held(group)}
        wanted = [tensor for group in groups for tensor in group.inputs]
        for tensor in dict.fromkeys([*wanted, *self.subgraph.outputs]):
            if tensor in owners and (tensor not in self._given or tensor.is_variable):
                owners[tensor].outputs.append(tensor)
            elif tensor not in self._given:
                # A constant that the model returns.
                if not groups or groups[-1].device != self.cpu:
                    groups.append(self._group(self.cpu, []))
                groups[-1].outputs.append(tensor)
        return groups

    def predecessors(self, assignment: Assignment) -> dict[int, list[int]]:
        """For each op that runs and is not copied, ascending, the ops before it."""
        subgraph = self.subgraph

        def needs(position: int) -> Iterator[Tensor]:
            return self._needs(position, self._own(position, assignment))

        live = live_ops(subgraph.ops, subgraph.outputs, self.is_kept, needs)
        sources = {at: [subgraph.producers[tensor] for tensor in needs(at)] for at in live}
        for first, second in subgraph.control_edges or ():
            if first < second and first in sources and second in sources:
                sources[second].append(first)
        for first, second in self.orderings(live):
            sources[second].append(first)
        return sources

    def _check_order(self) -> None:
        for position, tensor, is_write in misordered(self.subgraph):
            if is_write:
                raise ModelError(f"op {position} overwrites tensor {tensor.name!r}")
            if not tensor.is_variable:
                raise ModelError(f"op {position} reads {tensor.name!r} before it is written")

    def _copies(self, tensor: Tensor, device: int) -> list[int]:
        """The ops with which a group on that device makes this tensor from its own weights."""
        chain = self.unpackers.get(self.subgraph.producers.get(tensor, -1), [])
        verdicts = [self.table.verdicts[device][op] for op in chain]
        return [] if any(verdict.refusals or verdict.hazards for verdict in verdicts) else chain

    def _needs(self, position: int, device: int) -> Iterator[Tensor]:
        """The outputs of other ops that this one must be given."""
        producers = self.subgraph.producers
        for tensor in self.subgraph.ops[position].present_inputs:
            if producers.get(tensor, position) < position and not self._copies(tensor, device):
                yield tensor

    def _own(self, position: int, assignment: Assignment) -> int:
        """Weights that are unpacked for another group or for the app are unpacked on the CPU."""
        return self.cpu if position in self.unpackers else assignment[position]

    def _device(self, ops: list[int], assignment: Assignment) -> int:
        first, *others = {self._own(position, assignment) for position in ops}
        return self.cpu if others else first

    def _held(self, group: Group) -> Iterator[Tensor]:
        """The tensors whose values only this group can give."""
        return (tensor for op in group.ops for tensor in self.subgraph.ops[op].outputs)

    def _set_up(self, ops: list[int]) -> Iterable[int]:
        """Further ops that a group of these must repeat."""
        return ()

    def _group(self, device: int, ops: list[int]) -> Group:
        subgraph = self.subgraph
        made = {tensor for position in ops for tensor in subgraph.ops[position].outputs}
        copied = set(self._set_up(ops))
        inputs = []
        for tensor in dict.fromkeys(t for at in ops for t in subgraph.ops[at].present_inputs):
            if tensor in made:
                continue
            if chain := self._copies(tensor, device):
                copied.update(chain)
            elif tensor in subgraph.producers or tensor in self._given:
                inputs.append(tensor)
        return Group(device, ops, sorted(copied.difference(ops)), inputs, [])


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
