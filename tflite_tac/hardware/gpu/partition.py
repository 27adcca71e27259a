"""The ops of one subgraph that ML Drift takes, for hazards that need more than one op."""

from collections.abc import Collection

from tflite_tac.graph import Subgraph, Tensor
from tflite_tac.hardware.gpu.forms import FORMS, key_of
from tflite_tac.hardware.gpu.node import Node


class Partition:
    def __init__(self, subgraph: Subgraph, taken: Collection[int]) -> None:
        self.subgraph = subgraph
        self.taken = set(taken)
        self._outputs = set(subgraph.outputs)
        self._readers: dict[Tensor, list[int]] = {}

    def node(self, position: int | None) -> Node | None:
        """None for an op that is not on the GPU."""
        if position is None or position not in self.taken:
            return None
        op = self.subgraph.ops[position]
        form = FORMS["litert"].get(key_of(op))
        return Node(op, self.subgraph, form) if form and form.fits(op) else None

    def producer(self, tensor: Tensor) -> Node | None:
        return self.node(self.subgraph.producers.get(tensor))

    def readers(self, tensor: Tensor) -> list[int]:
        """Those on the GPU."""
        if tensor not in self._readers:
            everywhere = self.subgraph.readers.get(tensor, ())
            self._readers[tensor] = [position for position in everywhere if position in self.taken]
        return self._readers[tensor]

    def only_reader(self, tensor: Tensor) -> Node | None:
        """The GPU merges two ops when no other op of its own reads what passes between them."""
        readers = self.readers(tensor)
        return self.node(readers[0]) if len(readers) == 1 else None

    def exports(self, tensor: Tensor) -> bool:
        """Whether the GPU must hand the tensor over: to the app, or to an op on the CPU."""
        everywhere = self.subgraph.readers.get(tensor, ())
        return tensor in self._outputs or len(self.readers(tensor)) < len(everywhere)
