"""What an app sees of a model: its entry points, and their inputs and outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tflite_tac.graph.model import Model
from tflite_tac.graph.tensor import Tensor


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
