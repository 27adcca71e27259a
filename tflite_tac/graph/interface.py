"""Changes to what an app sees of a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tflite_tac.graph.model import Model, entry_points
from tflite_tac.graph.tensor import Tensor

Named = Sequence[tuple[str, Tensor]]


@dataclass(frozen=True)
class InterfaceChange:
    """An input or output that is new, or that the app must treat differently."""

    kind: str
    """shape, int64, rank or state."""
    signature: str
    """Empty for a model that has none."""
    end: str
    """input or output."""
    name: str
    dtype: str
    shape: list[int]
    """Type and shape after the change, with -1 for a resizable size."""
    old_shape: list[int] | None
    """None for a new one."""
    message: str
    """What the app must do."""
    state: str = ""
    """The variable that it carries. An input takes what the last such output gave."""
    first_value: list[float] | None = None
    """For an input of state, as stored: one number for all elements, or each of them in order."""


def declared(tensor: Tensor) -> list[int]:
    return list(tensor.shape_signature or tensor.shape)


def named_ends(model: Model) -> Iterator[tuple[str, str, str, Tensor]]:
    """Signature, "input" or "output", name and tensor of all that an app passes or gets."""
    for key, entry in entry_points(model).items():
        for end, named in (("input", entry.inputs), ("output", entry.outputs)):
            yield from ((key, end, name, tensor) for name, tensor in named.items())


def changes_to(
    model: Model, kind: str, new: Mapping[Tensor, Tensor], wording: Mapping[str, str]
) -> list[InterfaceChange]:
    """For each end of the model that is among the keys of `new`.

    `wording` has a sentence's end for "input" and for "output", which may use {old} and {new}.
    """
    found = []
    for key, end, name, old in named_ends(model):
        if old in new:
            before, after = declared(old), declared(new[old])
            message = (
                f"{subject(model, key, end, name)} {wording[end].format(old=before, new=after)}"
            )
            found.append(
                InterfaceChange(kind, key, end, name, new[old].dtype, after, before, message)
            )
    return found


def subject(model: Model, key: str, end: str, name: str) -> str:
    of = f" of signature {key!r}" if len(model.signatures) > 1 else ""
    return f"{end.capitalize()} {name!r}{of}"


def with_new_ends(model: Model, index: int, inputs: Named, outputs: Named) -> Model:
    """These come after the inputs and outputs that a subgraph and its signatures have."""
    subgraphs = list(model.subgraphs)
    old = subgraphs[index]
    subgraphs[index] = replace(
        old,
        inputs=(*old.inputs, *(tensor for _, tensor in inputs)),
        outputs=(*old.outputs, *(tensor for _, tensor in outputs)),
    )
    signatures = (
        replace(each, inputs=(*each.inputs, *inputs), outputs=(*each.outputs, *outputs))
        if each.subgraph == index
        else each
        for each in model.signatures
    )
    return replace(model, subgraphs=tuple(subgraphs), signatures=tuple(signatures))
