"""Tell which op of a changed graph was which op of the earlier one.

Positions shift when a layer is inserted, and converters number their tensors, so names shift
too. What stays is an op's ancestry above the change and its descendants below it. Ops are paired
by the surest of these marks first, each in one pass, so the time is linear.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class KnownOp(NamedTuple):
    """What a report tells of an op."""

    type: str
    label: str
    name: str
    output: str
    inputs: Sequence[int]
    on_cpu: bool


def match_ops(old: Sequence[KnownOp], new: Sequence[KnownOp]) -> dict[int, int]:
    """The old position of each new op that has one."""
    return pair(_marks(old), _marks(new))


def pair(old: Iterable[Sequence[Hashable]], new: Iterable[Sequence[Hashable]]) -> dict[int, int]:
    """Each list holds one mark for every item. Items with equal marks pair up in order."""
    pairs: dict[int, int] = {}
    for old_marks, new_marks in zip(old, new, strict=True):
        taken = set(pairs.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, mark in enumerate(old_marks):
            if index not in taken:
                waiting[mark].append(index)
        for index, mark in enumerate(new_marks):
            if index not in pairs and waiting.get(mark):
                pairs[index] = waiting[mark].popleft()
    return pairs


def _marks(ops: Sequence[KnownOp]) -> list[Sequence[Hashable]]:
    inputs = [[source for source in op.inputs if 0 <= source < i] for i, op in enumerate(ops)]
    readers: list[list[int]] = [[] for _ in ops]
    for index, sources in enumerate(inputs):
        for source in sources:
            readers[source].append(index)
    above = _lineage(ops, inputs, range(len(ops)))
    below = _lineage(ops, readers, reversed(range(len(ops))))
    around: list[Hashable] = [
        (op.label, op.output, *(frozenset(ops[other].label for other in side) for side in sides))
        for op, *sides in zip(ops, inputs, readers, strict=True)
    ]
    names = [op.name for op in ops]
    # The last marks say little, so they only pair ops that run in the same place.
    return [
        list(zip(names, above, strict=True)),
        list(zip(names, below, strict=True)),
        list(zip(above, around, strict=True)),
        list(zip(below, around, strict=True)),
        [(mark, op.name, op.on_cpu) for mark, op in zip(around, ops, strict=True)],
        [(op.label, op.name, op.on_cpu) for op in ops],
        [(mark, op.on_cpu) for mark, op in zip(around, ops, strict=True)],
        [(op.label, op.output, op.on_cpu) for op in ops],
    ]


def _lineage(ops: Sequence[KnownOp], links: list[list[int]], order: Iterable[int]) -> list[int]:
    """For each op, a hash of it and of all that its links lead to."""
    hashes = [0] * len(ops)
    for index in order:
        op = ops[index]
        hashes[index] = hash((op.label, op.output, *sorted(hashes[i] for i in links[index])))
    return hashes
