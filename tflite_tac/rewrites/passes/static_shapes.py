"""Fix a model's resizable dimensions at their stored size."""

from collections.abc import Iterable
from dataclasses import replace

from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.propagation import proven_shapes
from tflite_tac.analysis.resizing import unmarked_inputs
from tflite_tac.graph import Model
from tflite_tac.graph.edit import replace_tensors
from tflite_tac.rewrites.passes.result import InterfaceChange, PassResult, Step


def with_static_shapes(model: Model) -> PassResult:
    """Inputs keep their stored sizes. Any other tensor gets the shape that follows from them, and
    stays as it is if that can't be proved.
    """
    if not may_be_resized(model):
        return PassResult(model)
    # A fixed shape that the app sees stays as it is, even if it is wrong.
    ends = {tensor for signature in model.signatures for _, tensor in signature.outputs}
    ends.update(model.subgraphs[0].outputs)
    changes = {
        tensor: replace(tensor, shape=shape, shape_signature=(), has_rank=True)
        for tensor, shape in proven_shapes(model).items()
        if (tensor.is_resizable or (tensor.shape != shape and not (tensor in ends and tensor.rank)))
        and not tensor.has_unknown_fields
    }
    # A signature without -1 says that the size is fixed, though the graph still reads it.
    olds = {new: old for old, new in changes.items()}
    for tensor in unmarked_inputs(replace_tensors(model, changes)):
        changes[olds.get(tensor, tensor)] = replace(tensor, shape_signature=tensor.shape)
    # Such an op can't be written anew, so it must keep its tensors.
    for subgraph in model.subgraphs:
        for op in subgraph.ops:
            if op.has_unknown_fields and not changes.keys().isdisjoint(op.tensors):
                return PassResult(model)
    fixed = replace_tensors(model, changes)
    pairs = enumerate(zip(model.subgraphs, fixed.subgraphs, strict=True))
    inputs = (tensor for index in model.entry_subgraphs for tensor in model.subgraphs[index].inputs)
    changed = [InterfaceChange("shape", old, changes[old]) for old in inputs if old in changes]
    return PassResult(
        fixed,
        steps=[Step(index, None, "static-shapes") for index, (old, new) in pairs if old is not new],
        interface_changes=changed,
        warnings=[
            f"--static-shapes fixed {what}; for another size, convert the model at that size"
            for what in fixed_placeholders(changed)
        ],
    )


def may_be_resized(model: Model) -> bool:
    is_marked = any(tensor.is_resizable for each in model.subgraphs for tensor in each.tensors)
    return is_marked or bool(unmarked_inputs(model))


def fixed_placeholders(changes: Iterable[InterfaceChange]) -> list[str]:
    """A phrase for each input that lost a resizable size other than the batch, at a size of 1.

    Converters store 1 for a size that they don't know, so an image would be one pixel.
    """
    return [
        f"input {each.before.name!r} at {list(each.after.shape)}"
        for each in changes
        if each.kind == "shape" and -1 in dims(each.before)[1:]
    ]
