"""Decide which ops of one subgraph go into which piece. State can't pass between files."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property

from tflite_tac.graph import Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.placement.cut import Cutter, Group
from tflite_tac.placement.table import CostTable
from tflite_tac.splitting.state import NO_STATE, Keys, State


class PieceCutter(Cutter):
    def __init__(self, table: CostTable, state: State) -> None:
        super().__init__(table)
        self.keys = state.of_ops(self.subgraph)

    def state_of(self, ops: Iterable[int]) -> Keys:
        return NO_STATE.union(*(self.keys[position] for position in ops))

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

    def is_kept(self, position: int) -> bool:
        op = self.subgraph.ops[position]
        acts = self.keys[position] or op.type == "CUSTOM" or not op.outputs
        return bool(acts) and position not in self.initializers

    def orderings(self, positions: Iterable[int]) -> Iterator[tuple[int, int]]:
        holders: dict[Hashable, int] = {}
        for position in positions:
            for key in (*self.keys[position], *filter(_stays, self.subgraph.ops[position].tensors)):
                holder = holders.setdefault(key, position)
                yield from ((holder, position), (position, holder))

    def _held(self, group: Group) -> Iterator[Tensor]:
        yield from super()._held(group)
        yield from (key for key in self.state_of(group.ops) if isinstance(key, Tensor))

    def _set_up(self, ops: list[int]) -> Iterator[int]:
        state = self.state_of(ops)
        return (at for at in self.initializers if not state.isdisjoint(self.keys[at]))


def _stays(tensor: Tensor) -> bool:
    """Whether an app could not pass it on, or a piece could not declare it as an input."""
    if tensor.is_constant:
        return False
    is_plain = tensor.dtype in NUMPY_TYPES or tensor.dtype == "STRING"
    return not is_plain or not (tensor.shape or tensor.has_rank)
