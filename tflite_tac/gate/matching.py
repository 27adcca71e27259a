"""Tell which op of a changed graph was which op of the earlier one.

Positions shift when a layer is inserted, and where a converter numbers its tensors, names shift
too. What stays is an op's lineage: its ancestors if it is above the change, its descendants if
below. Ops are paired by the surest mark first, in one pass for each, so the time is linear.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

# If more of the ops that are the same by lineage have new names, names mean nothing.
_FEW_RENAMED = 0.2


class KnownOp(NamedTuple):
    """What a report tells of an op."""

    type: str
    label: str
    name: str
    output: str
    inputs: Sequence[int]
    on_cpu: bool


class _Marks(NamedTuple):
    by_name: list[Sequence[Hashable]]
    by_lineage: list[Sequence[Hashable]]
    by_likeness: list[Sequence[Hashable]]


def match_ops(old: Sequence[KnownOp], new: Sequence[KnownOp]) -> dict[int, int]:
    """The old position of each new op that has one."""
    both = _marks(old), _marks(new)
    kin = pair(*(marks.by_lineage for marks in both))
    renamed = sum(new[now].name != old[was].name for now, was in kin.items())
    if renamed <= _FEW_RENAMED * len(kin):
        return pair(*(marks.by_name + marks.by_lineage + marks.by_likeness for marks in both))
    return pair(*(marks.by_lineage + marks.by_likeness for marks in both))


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


def _marks(ops: Sequence[KnownOp]) -> _Marks:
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
    uses = Counter(op.name for op in ops)
    return _Marks(
        by_name=[[(op.label, op.name) if uses[op.name] == 1 else object() for op in ops]],
        by_lineage=[list(zip(side, around, strict=True)) for side in (above, below)],
        # These say little, so they only pair ops that run in the same place.
        by_likeness=[
            [(op.label, op.name, op.on_cpu) for op in ops],
            [(mark, op.on_cpu) for mark, op in zip(around, ops, strict=True)],
            [(op.label, op.output, op.on_cpu) for op in ops],
        ],
    )


def _lineage(ops: Sequence[KnownOp], links: list[list[int]], order: Iterable[int]) -> list[int]:
    """For each op, a hash of it and of all that its links lead to."""
    hashes = [0] * len(ops)
    for index in order:
        op = ops[index]
        hashes[index] = hash((op.label, op.output, *sorted(hashes[i] for i in links[index])))
    return hashes
