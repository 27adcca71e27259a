"""Which ops are needed, and whether each tensor is written once, before it is read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tflite_tac.graph import Op, Subgraph, Tensor


def live_ops(
    ops: Sequence[Op],
    results: Iterable[Tensor],
    is_kept: Callable[[int], bool] = lambda position: False,
    reads: Callable[[int], Iterable[Tensor | None]] | None = None,
) -> list[int]:
    """The positions, ascending, of the kept ops and of all that they or the results depend on.

    `reads` gives the tensors that an op needs, where those are fewer than its inputs.
    """
    needed: set[Tensor | None] = {*results}
    live = []
    for position in reversed(range(len(ops))):
        if not needed.isdisjoint(ops[position].outputs) or is_kept(position):
            needed.update(reads(position) if reads else ops[position].inputs)
            live.append(position)
    return live[::-1]


class Misorder(NamedTuple):
    position: int
    tensor: Tensor
    is_write: bool


def misordered(subgraph: Subgraph) -> Iterator[Misorder]:
    """Each write to a tensor that has a value already, and each read before the write."""
    known = set(subgraph.inputs)
    for position, op in enumerate(subgraph.ops):
        for tensor in op.present_inputs:
            if tensor not in known and tensor in subgraph.producers:
                yield Misorder(position, tensor, is_write=False)
        for tensor in op.outputs:
            if tensor in known or tensor.is_constant:
                yield Misorder(position, tensor, is_write=True)
            known.add(tensor)
