"""Inputs that an app may resize, though the file does not mark them as resizable.

Files from before TensorFlow 2.2 have no `shape_signature`. One that was made for any size shows
it only by reading sizes at run time, with SHAPE.
"""

from tflite_tac.graph import Model, Op, Subgraph, Tensor


def unmarked_inputs(model: Model) -> list[Tensor]:
    """The inputs of each entry subgraph that reads sizes, unless one of them has a signature."""
    return [tensor for index in unmarked_entries(model) for tensor in _inputs(model, index)]


def unmarked_entries(model: Model) -> list[int]:
    return [
        index
        for index in model.entry_subgraphs
        if not any(
            tensor.shape_signature or tensor.is_resizable for tensor in _inputs(model, index)
        )
        and _reads_sizes(model, model.subgraphs[index], set(_inputs(model, index)))
    ]


def _inputs(model: Model, index: int) -> list[Tensor]:
    return [tensor for tensor in model.subgraphs[index].inputs if tensor.rank]


def _reads_sizes(model: Model, subgraph: Subgraph, varying: set[Tensor]) -> bool:
    """Whether a SHAPE reads a tensor whose size may follow from those of `varying`."""
    for op in subgraph.ops:
        if varying.isdisjoint(op.inputs) or _sets_whole_shape(op):
            continue
        callees = (model.subgraphs[index] for index in model.reachable(op.called_subgraphs))
        if op.type == "SHAPE" or any(inner.type == "SHAPE" for s in callees for inner in s.ops):
            return True
        varying.update(op.outputs)
    return False


def _sets_whole_shape(op: Op) -> bool:
    shape = op.input(1) if op.type == "RESHAPE" else None
    sizes = shape.ints() if shape else None
    return sizes is not None and -1 not in sizes
