"""Fix a model's resizable dimensions at their stored size."""

from dataclasses import replace

from tflite_tac.graph import Model, Signature, Subgraph, Tensor
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.inference.propagation import proven_shapes
from tflite_tac.rewrites.proposal import with_tensors

Changes = dict[Tensor, Tensor]


def with_static_shapes(model: Model) -> Model:
    """The same ops at the same positions. The same object if nothing is resizable.

    Inputs keep their stored sizes. Any other tensor gets the shape that follows from them, and
    stays as it is if that can't be proved.
    """
    if not any(tensor.is_resizable for each in model.subgraphs for tensor in each.tensors):
        return model
    # A fixed shape that the app sees stays as it is, even if it is wrong.
    ends = {tensor for signature in model.signatures for _, tensor in signature.outputs}
    ends.update(model.subgraphs[0].outputs)
    changes = {
        tensor: replace(tensor, shape=shape, shape_signature=(), has_rank=True)
        for tensor, shape in proven_shapes(model).items()
        if (tensor.is_resizable or (tensor.shape != shape and tensor not in ends))
        and not tensor.has_unknown_fields
    }
    # Such an op can't be written anew, so it must keep its tensors.
    for subgraph in model.subgraphs:
        for op in subgraph.ops:
            if op.has_unknown_fields and not changes.keys().isdisjoint(op.tensors):
                return model
    if not changes:
        return model
    return replace(
        model,
        subgraphs=tuple(_subgraph(subgraph, changes) for subgraph in model.subgraphs),
        signatures=tuple(_signature(signature, changes) for signature in model.signatures),
    )


def fixed_placeholders(before: Model, after: Model) -> list[str]:
    """A phrase for each input that lost a resizable size other than the batch, at a size of 1.

    Converters store 1 for a size that they don't know, so an image would be one pixel.
    """
    entries = sorted({0, *(signature.subgraph for signature in before.signatures)})
    return [
        f"input {old.name!r} at {list(new.shape)}"
        for index in entries
        for old, new in zip(
            before.subgraphs[index].inputs, after.subgraphs[index].inputs, strict=True
        )
        if -1 in dims(old)[1:] and not new.is_resizable
    ]


def _subgraph(subgraph: Subgraph, changes: Changes) -> Subgraph:
    if changes.keys().isdisjoint(subgraph.tensors):
        return subgraph
    return replace(
        subgraph,
        inputs=tuple(changes.get(tensor, tensor) for tensor in subgraph.inputs),
        outputs=tuple(changes.get(tensor, tensor) for tensor in subgraph.outputs),
        ops=tuple(with_tensors(op, changes) for op in subgraph.ops),
    )


def _signature(signature: Signature, changes: Changes) -> Signature:
    inputs, outputs = (
        tuple((name, changes.get(tensor, tensor)) for name, tensor in ends)
        for ends in (signature.inputs, signature.outputs)
    )
    return replace(signature, inputs=inputs, outputs=outputs)
