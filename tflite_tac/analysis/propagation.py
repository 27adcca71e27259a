"""The shapes that a model's tensors take when its inputs have their stored sizes."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tflite_tac.analysis.constants import FOLDABLE, output_values
from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.op_facts import Array, OpFacts, Shape
from tflite_tac.analysis.shapes import SHAPES, output_shapes
from tflite_tac.analysis.unknown import Malformed, Unknown
from tflite_tac.graph import Activation, Model, Op, Quantization, Tensor
from tflite_tac.graph.facts import unknown_parts
from tflite_tac.graph.ops import group
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.limits import MAX_SUBGRAPH_NESTING

Shapes = dict[Tensor, Shape]

# Sizes are computed from short lists. Longer values are not worth following.
_MAX_FOLLOWED_ELEMENTS = 4096
# Their output shapes follow from their input shapes, though by no rule that is known here.
_STEADY = group(
    """LSTM RNN SVDF BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BITCAST MATRIX_DIAG
    HASHTABLE_LOOKUP LSH_PROJECTION READ_VARIABLE VAR_HANDLE HASHTABLE"""
)


def stored_shape(tensor: Tensor) -> Shape | None:
    """None if the file does not fix it."""
    return None if tensor.is_resizable or min(tensor.shape, default=0) < 0 else tensor.shape


def stored_values(tensor: Tensor) -> Array | None:
    if tensor.is_variable:
        return None
    if tensor.shape == (0,) and tensor.dtype in NUMPY_TYPES and not tensor.is_resizable:
        return np.empty(0, NUMPY_TYPES[tensor.dtype])
    return tensor.values()


def proven_shapes(model: Model, *, scale: int = 1) -> Shapes:
    """It leaves out each tensor whose shape may depend on the data, or can't be worked out.

    Each resizable dimension of an input is `scale` times its stored size.
    """
    propagation = _Propagation(model)
    shapes: Shapes = {}
    for index, subgraph in enumerate(model.subgraphs):
        if not propagation.callers[index]:
            sizes = [_input_shape(tensor, scale) for tensor in subgraph.inputs]
            shapes |= propagation.through(index, sizes, depth=0)
    return shapes


def contradicted(model: Model) -> set[Tensor]:
    """Tensors that may take a shape which the file rules out, at the stored sizes or others."""
    resizable = any(t.is_resizable for subgraph in model.subgraphs for t in subgraph.inputs)
    return {
        tensor
        for scale in ((1, 2) if resizable else (1,))
        for tensor, shape in proven_shapes(model, scale=scale).items()
        if shape != tensor.shape and not _may_take(tensor, shape)
    }


def _may_take(tensor: Tensor, shape: Shape) -> bool:
    pairs = zip(dims(tensor), shape, strict=False)
    return tensor.rank == len(shape) and all(size < 0 or size == real for size, real in pairs)


def _input_shape(tensor: Tensor, scale: int) -> Shape | None:
    if min(tensor.shape, default=0) < 0:
        return None
    pairs = zip(tensor.shape, dims(tensor), strict=True)
    return tuple(size * scale if declared < 0 else size for size, declared in pairs)


class _Propagation:
    def __init__(self, model: Model) -> None:
        self.model = model
        ops = (op for subgraph in model.subgraphs for op in subgraph.ops)
        self.callers = Counter(index for op in ops for index in op.called_subgraphs)
        self.entries = set(model.entry_subgraphs)

    def through(self, index: int, inputs: Sequence[Shape | None], depth: int) -> Shapes:
        """The shapes in a subgraph and in those that it calls."""
        subgraph = self.model.subgraphs[index]
        pairs = zip(subgraph.inputs, inputs, strict=False)
        shapes = {tensor: shape for tensor, shape in pairs if shape is not None}
        # What is neither given nor computed is a constant, or state.
        held = subgraph.readers.keys() - subgraph.producers.keys() - set(subgraph.inputs)
        held |= {tensor for tensor in subgraph.outputs if tensor.is_constant}
        values = {t: stored_values(t) for t in held if stored_shape(t) is not None}
        shapes |= {tensor: tensor.shape for tensor in values}
        for op in subgraph.ops:
            facts = OpFacts(
                op,
                [shapes.get(tensor) if tensor else None for tensor in op.inputs],
                [values.get(tensor) if tensor else None for tensor in op.inputs],
            )
            with suppress(Unknown):
                found = self._called(facts, depth) if op.called_subgraphs else _own(facts)
                shapes |= found
                values |= _values(facts, found)
        return shapes

    def _called(self, facts: OpFacts, depth: int) -> Shapes:
        """A subgraph takes the shapes of its one caller, if it gives back steady ones."""
        op, callees = facts.op, facts.op.called_subgraphs
        if op.type not in ("IF", "WHILE", "STABLEHLO_COMPOSITE") or depth >= MAX_SUBGRAPH_NESTING:
            raise Unknown("its subgraphs are not followed")
        if any(self.callers[index] > 1 or index in self.entries for index in callees):
            raise Unknown("a subgraph has other uses")
        inputs = facts.shapes[op.type == "IF" :]
        shapes: Shapes = {}
        results = [inputs] if op.type == "WHILE" else []
        for index in callees:
            shapes |= self.through(index, inputs, depth + 1)
        for index in callees[op.type == "WHILE" :]:
            results.append([shapes.get(tensor) for tensor in self.model.subgraphs[index].outputs])
        if any(list(result) != list(results[0]) for result in results):
            raise Unknown("its results change shape")
        pairs = zip(op.outputs, results[0], strict=False)
        return shapes | {tensor: shape for tensor, shape in pairs if shape is not None}


def _own(facts: OpFacts) -> Shapes:
    op = facts.op
    if unknown_parts(op):
        raise Unknown("it is newer than this package")
    if op.type in SHAPES:
        return dict(zip(op.outputs, output_shapes(facts), strict=True))
    pairs = zip(op.inputs, facts.shapes, strict=True)
    as_stored = all(t is None or t.dtype == "RESOURCE" or t.shape == shape for t, shape in pairs)
    if op.type not in _STEADY or not as_stored:
        raise Unknown("its shapes can't be worked out")
    # Old files store no shape for an output, which then looks like a scalar.
    return {t: t.shape for t in op.outputs if stored_shape(t) or t.dtype == "RESOURCE"}


def _values(facts: OpFacts, shapes: Shapes) -> dict[Tensor, Array | None]:
    op = facts.op
    if op.type not in FOLDABLE:
        return {}
    wanted = [shapes[tensor] for tensor in op.outputs]
    sizes = [*map(math.prod, wanted), *(each.size for each in facts.values if each is not None)]
    if max(sizes, default=0) > _MAX_FOLLOWED_ELEMENTS:
        return {}
    return dict(zip(op.outputs, output_values(facts, wanted), strict=True))


def malformation(op: Op) -> str | None:
    """Why no kernel could run the op as it is stored, as far as its shapes show; else None."""
    if not op.has_operands:
        return "an input or its output is missing"
    if op.activation not in set(Activation):
        return f"its fused activation is {op.activation}"
    for tensor in op.tensors:
        scales = tensor.quantization or Quantization()
        if not tensor.elements or len(scales.scale) != len(scales.zero_point):
            return f"{tensor.name!r} is empty, or its quantization is incomplete"
    shapes = [tensor.shape if tensor else None for tensor in op.inputs]
    facts = OpFacts(op, shapes, [stored_values(tensor) if tensor else None for tensor in op.inputs])
    try:
        found = output_shapes(facts)
    except Malformed as reason:
        return str(reason)
    except Unknown:
        return None
    fits = all(map(_may_take, op.outputs, found))
    return None if fits else f"its inputs give the output shapes {found}"
