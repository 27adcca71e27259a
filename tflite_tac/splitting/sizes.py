"""Work out resizable dimensions, for which converters store 1 whatever the size will be.

That does no harm inside a model. But a piece is prepared at the stored shapes of its inputs.
"""

import math
from collections.abc import Mapping

from tflite_tac.graph import Op, Subgraph, Tensor

Shapes = dict[Tensor, tuple[int, ...]]

_MAX_SIZE = 2**31 - 1


def actual_shapes(subgraph: Subgraph) -> Shapes:
    """The tensors whose shape is not the stored one when the inputs have theirs.

    It follows a single resizable dimension, such as a batch that is folded into another axis.
    """
    shapes: Shapes = {}
    for op in subgraph.ops:
        for output in op.outputs:
            axis = _free_axis(output)
            size = None if axis is None else _size(op, output, axis, shapes)
            if axis is not None and size and size != output.shape[axis] and size <= _MAX_SIZE:
                shapes[output] = (*output.shape[:axis], size, *output.shape[axis + 1 :])
    return shapes


def _free_axis(tensor: Tensor) -> int | None:
    signature = tensor.shape_signature
    is_sole = signature.count(-1) == 1 and len(signature) == tensor.rank
    return signature.index(-1) if is_sole else None


def _size(
    op: Op, output: Tensor, axis: int, shapes: Mapping[Tensor, tuple[int, ...]]
) -> int | None:
    sizes = [
        shapes.get(tensor, tensor.shape)[free]
        for tensor in op.present_inputs
        if (free := _free_axis(tensor)) is not None
    ]
    source = op.input(0)
    if source is None or not sizes:
        return None
    if op.type == "RESHAPE" or (op.type == "FULLY_CONNECTED" and output.rank < source.rank):
        # Both keep the count of values, the second but for its last axis.
        end = None if op.type == "RESHAPE" else -1
        others = math.prod(size for size in output.shape_signature[:end] if size != -1)
        return math.prod(shapes.get(source, source.shape)[:end]) // others if others > 0 else None
    if op.type == "CONCATENATION" and op.options.get("axis", 0) % output.rank == axis:
        parts = [shapes.get(tensor, tensor.shape) for tensor in op.present_inputs]
        return sum(part[axis] for part in parts if len(part) > axis)
    return max(sizes) if max(sizes) > 1 == output.shape[axis] else None
