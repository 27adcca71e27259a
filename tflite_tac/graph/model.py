"""Subgraphs, signatures and the model that holds them, and what an app sees of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from tflite_tac.graph.op import SUBGRAPH_OPTIONS, Op
from tflite_tac.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Ops in execution order. An edit makes a new Subgraph, so the indexes below stay true."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    control_edges: tuple[tuple[int, int], ...] | None = None
    """(before, after) op positions from `model_control_dependencies`; None without that entry."""
    unused_tensors: tuple[Tensor, ...] = ()
    """Stored tensors that nothing refers to. The runtime still parses them."""
    origin: int | None = None
    """Its index in the file that it was read from. A changed copy keeps it."""

    @cached_property
    def producers(self) -> dict[Tensor, int]:
        """The position of the op that writes each computed tensor."""
        producers: dict[Tensor, int] = {}
        for index, op in enumerate(self.ops):
            for tensor in op.outputs:
                producers.setdefault(tensor, index)
        return producers

    @cached_property
    def readers(self) -> dict[Tensor, list[int]]:
        """The positions of the ops that read each tensor, ascending and each once."""
        readers: dict[Tensor, list[int]] = {}
        for index, op in enumerate(self.ops):
            for tensor in op.inputs:
                if tensor is None:
                    continue
                if tensor not in readers:
                    readers[tensor] = [index]
                elif readers[tensor][-1] != index:
                    readers[tensor].append(index)
        return readers

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor once, in order of first use."""
        used = chain.from_iterable([op.inputs + op.outputs + op.intermediates for op in self.ops])
        found = dict.fromkeys(
            chain(self.inputs, filter(None, used), self.outputs, self.unused_tensors)
        )
        for tensor in list(found):
            if tensor.quantization and (details := tensor.quantization.details):
                found.update(dict.fromkeys(filter(None, (details.scales, details.zero_points))))
        return tuple(found)

    @cached_property
    def _by_type(self) -> dict[str, list[int]]:
        found = defaultdict[str, list[int]](list)
        for index, op in enumerate(self.ops):
            found[op.type].append(index)
        return dict(found)

    @cached_property
    def has_dequantize(self) -> bool:
        return "DEQUANTIZE" in self._by_type

    def positions_of(self, types: Container[str]) -> list[int]:
        """Those of the ops of these types, ascending. It takes no time for the other ops."""
        return sorted(chain(*(found for each, found in self._by_type.items() if each in types)))

    def ops_of(self, types: Container[str]) -> list[Op]:
        return [*map(self.ops.__getitem__, self.positions_of(types))]

    def producer(self, tensor: Tensor) -> Op | None:
        index = self.producers.get(tensor)
        return None if index is None else self.ops[index]

    def is_unread(self, tensor: Tensor) -> bool:
        """Whether neither an op nor the caller reads it."""
        return tensor not in self.readers and tensor not in self.outputs

    def consumers(self, tensor: Tensor) -> list[Op]:
        return [self.ops[index] for index in self.readers.get(tensor, ())]


@dataclass(frozen=True)
class Signature:
    """A named entry point: a subgraph, and the app's names for its tensors."""

    key: str
    subgraph: int
    inputs: tuple[tuple[str, Tensor], ...]
    outputs: tuple[tuple[str, Tensor], ...]


@dataclass(frozen=True, eq=False)
class Metadata:
    name: str
    data: bytes | memoryview


@dataclass(frozen=True, eq=False)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    metadata: tuple[Metadata, ...] = ()
    description: str = ""

    def find_metadata(self, name: str) -> bytes | None:
        """The last entry of that name, which is the one that the runtime keeps."""
        entries = [entry for entry in self.metadata if entry.name == name]
        return bytes(entries[-1].data) if entries else None

    @cached_property
    def subgraph_names(self) -> list[str]:
        """Each one's name, else its signature's key, else `main` or `subgraph_N`."""
        keys = {signature.subgraph: signature.key for signature in reversed(self.signatures)}
        return [
            subgraph.name or keys.get(index) or (f"subgraph_{index}" if index else "main")
            for index, subgraph in enumerate(self.subgraphs)
        ]

    @cached_property
    def entry_subgraphs(self) -> list[int]:
        """The subgraphs that an app can call, ascending."""
        return sorted({0, *(signature.subgraph for signature in self.signatures)})

    @cached_property
    def callees(self) -> list[set[int]]:
        """For each subgraph, the subgraphs that its ops call."""
        return [
            {index for op in subgraph.ops_of(SUBGRAPH_OPTIONS) for index in op.called_subgraphs}
            for subgraph in self.subgraphs
        ]

    def reachable(self, roots: Iterable[int]) -> list[int]:
        """These subgraphs and all that they call, ascending."""
        found = set(roots)
        waiting = list(found)
        while waiting:
            new = self.callees[waiting.pop()] - found
            found |= new
            waiting += new
        return sorted(found)


@dataclass(frozen=True)
class EntryPoint:
    key: str
    """The signature's key; empty for the main subgraph of a model without signatures."""
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def entry_points(model: Model) -> dict[str, EntryPoint]:
    """By key, with the names under which a loaded model takes and gives its arrays."""
    if model.signatures:
        return {
            s.key: EntryPoint(s.key, s.subgraph, dict(s.inputs), dict(s.outputs))
            for s in model.signatures
        }
    main = model.subgraphs[0]
    return {"": EntryPoint("", 0, _by_name(main.inputs), _by_name(main.outputs))}


def unique_names(names: Iterable[str]) -> list[str]:
    """A name that is empty or was used before gets "#<position>" appended."""
    found: dict[str, None] = {}
    for position, name in enumerate(names):
        while not name or name in found:
            name += f"#{position}"
        found[name] = None
    return list(found)


def _by_name(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(unique_names(tensor.name for tensor in tensors), tensors, strict=True))
