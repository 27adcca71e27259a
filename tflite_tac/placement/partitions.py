"""Group ops into runs of one kind, the way the runtime does."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from tflite_tac.graph.facts import inference_type
from tflite_tac.placement.problem import Assignment
from tflite_tac.placement.table import CostTable


@dataclass(frozen=True)
class Partition:
    name: str
    device: int
    ops: list[int]


def subsets(predecessors: Sequence[Sequence[int]], kinds: Sequence[int]) -> list[list[int]]:
    """Groups of one kind each, in an order in which they can run.

    The first ready node sets a group's kind, and every node of that kind joins as it becomes
    ready. So a group need be neither contiguous nor connected.
    """
    if len(set(kinds)) <= 1:
        return [list(range(len(kinds)))] if kinds else []
    if len(set(kinds)) == 2 and (alternating := _alternating(predecessors, kinds)):
        return alternating
    missing = [len(before) for before in predecessors]
    successors: list[list[int]] = [[] for _ in kinds]
    ready: dict[int, list[int]] = {kind: [] for kind in kinds}
    for node, before in enumerate(predecessors):
        for source in before:
            successors[source].append(node)
        if not before:
            ready[kinds[node]].append(node)
    groups = []
    while queue := min(filter(None, ready.values()), key=lambda nodes: nodes[0], default=None):
        group = []
        while queue:
            node = heappop(queue)
            group.append(node)
            for successor in successors[node]:
                missing[successor] -= 1
                if not missing[successor]:
                    heappush(ready[kinds[successor]], successor)
        groups.append(group)
    return groups


def _alternating(predecessors: Sequence[Sequence[int]], kinds: Sequence[int]) -> list[list[int]]:
    """Two kinds take turns, so a node joins the first group of its kind that it can run in.

    Empty if a node is listed before its predecessor, as `split` may list them.
    """
    groups: list[list[int]] = []
    group_of: list[int] = []
    for node, before in enumerate(predecessors):
        index = 0
        for source in before:
            if source >= node:
                return []
            if group_of[source] > index:
                index = group_of[source]
        # The groups at even places have the first node's kind.
        if (index % 2 == 0) != (kinds[node] == kinds[0]):
            index += 1
        if index == len(groups):
            groups.append([])
        groups[index].append(node)
        group_of.append(index)
    return groups


def connected(predecessors: Sequence[Sequence[int]], ops: Collection[int]) -> Iterator[list[int]]:
    """The connected parts of these ops."""
    neighbours: dict[int, list[int]] = {op: [] for op in ops}
    for op in ops:
        for before in predecessors[op]:
            if before in neighbours:
                neighbours[op].append(before)
                neighbours[before].append(op)
    seen = set()
    for op in ops:
        if op not in seen:
            seen.add(op)
            cluster = [op]
            for member in cluster:
                new = set(neighbours[member]) - seen
                seen |= new
                cluster += new
            yield sorted(cluster)


def partitions(
    tables: Sequence[CostTable], assignments: Sequence[Assignment], names: Sequence[str]
) -> list[list[Partition]]:
    """Each subgraph's partitions in running order, numbered through the model as upstream does."""
    found: list[list[Partition]] = []
    count = 0
    for table, assignment in zip(tables, assignments, strict=True):
        found.append([])
        for ops in _groups(table, assignment):
            device = assignment[ops[0]]
            kind = inference_type(table.subgraph.ops[ops[0]])
            found[-1].append(Partition(f"func_{count}_{names[device]}_{kind}", device, ops))
            count += 1
    return found


def _groups(table: CostTable, assignment: Assignment) -> list[list[int]]:
    """A constant's DEQUANTIZE goes with its first reader, and never opens a partition alone."""
    riders = {
        op: reader
        for op in table.problem.idle
        if (reader := first_reader(table, op)) is not None and assignment[reader] == assignment[op]
    }
    if not riders:
        return subsets(table.predecessors, assignment)
    nodes = [op for op in range(len(assignment)) if op not in riders]
    node_of = {op: node for node, op in enumerate(nodes)}
    before = [[node_of[p] for p in table.predecessors[op] if p in node_of] for op in nodes]
    groups = [[nodes[n] for n in g] for g in subsets(before, [assignment[op] for op in nodes])]
    group_of = {op: group for group in groups for op in group}
    for op, reader in riders.items():
        group_of[reader].append(op)
    return [sorted(group) for group in groups]


def first_reader(table: CostTable, op: int) -> int | None:
    outputs, readers = table.subgraph.ops[op].outputs, table.subgraph.readers
    working = (r for t in outputs for r in readers.get(t, ()) if r not in table.problem.idle)
    return min(working, default=None)
