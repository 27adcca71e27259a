"""The model in float32, with which an emulation is compared."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tflite_tac.analysis.constants import dequantized
from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.builtin import options_for
from tflite_tac.graph.edit import with_ops
from tflite_tac.graph.ops import LAYERS

# Larger weights are converted anew in each run, so that only one of them is ever held in float.
_MOST_CONVERTED_ONCE = 2**20
# A language model's last layer would take a gigabyte in float, so it is run in parts of this size.
_MOST_CONVERTED_WHOLE = 2**24


def reference(model: Model) -> Model:
    """The model with float weights in each layer that has quantized ones and a float input.

    That is how the GPU runs such a layer. The CPU would quantize the input too, which adds an
    error of its own and turns a changed last bit into a whole step.
    """
    subgraphs = tuple(map(_with_float_weights, model.subgraphs))
    return model if subgraphs == model.subgraphs else replace(model, subgraphs=subgraphs)


def hybrid_layers(model: Model) -> int:
    """How many layers the reference changes."""
    return sum(_is_hybrid(op) for subgraph in model.subgraphs for op in subgraph.ops)


def _with_float_weights(subgraph: Subgraph) -> Subgraph:
    if not any(map(_is_hybrid, subgraph.ops)):
        return subgraph
    build, ops = GraphBuilder(), list[tuple[int, Op]]()
    for position, op in enumerate(subgraph.ops):
        build.ops = []
        build.append(with_float_weights(build, op))
        ops += [(position, each) for each in build.ops]
    return with_ops(subgraph, ops)


def with_float_weights(build: GraphBuilder, op: Op) -> Op:
    """The op as the reference has it. Any ops that convert its weights are added to `build`."""
    if not _is_hybrid(op):
        return op
    first, weights, *others = op.inputs
    assert weights is not None
    if not runs_in_parts(op):
        return replace(op, inputs=(first, in_float(build, weights), *others))
    (rows, depth), bias, parts = weights.shape, op.input(2), []
    step = max(_MOST_CONVERTED_WHOLE // depth, 1)
    for start in range(0, rows, step):
        part = range(start, min(start + step, rows))
        inputs = first, rows_in_float(build, weights, part), bias and _rows(build, bias, part)
        parts.append(build.tensor((*dims(op.outputs[0])[:-1], len(part))))
        build.append(replace(op, inputs=inputs, outputs=(parts[-1],)))
    return Op("CONCATENATION", tuple(parts), op.outputs, options_for("CONCATENATION", axis=-1))


def runs_in_parts(op: Op) -> bool:
    if op.type != "FULLY_CONNECTED" or not _is_hybrid(op):
        return False
    weights = op.present_inputs[1]
    is_by_rows = weights.rank == 2 and weights.quantization and not weights.quantization.axis
    return bool(is_by_rows) and weights.elements > _MOST_CONVERTED_WHOLE


def _is_hybrid(op: Op) -> bool:
    if op.type not in LAYERS or not op.has_operands or op.outputs[0].dtype != "FLOAT32":
        return False
    weights, source = op.present_inputs[1], op.operand("input") or op.present_inputs[0]
    return source.dtype == "FLOAT32" and can_convert(weights)


def can_convert(weights: Tensor) -> bool:
    """Whether it is a quantized constant that `in_float` understands."""
    found = weights.quantization
    if found is None or weights.data is None or weights.sparsity:
        return False
    if found.details is None:
        return bool(found.scale and found.zero_point)
    return found.details.kind == "blockwise" and found.details.scales is not None


def in_float(build: GraphBuilder, weights: Tensor) -> Tensor:
    """The real values of a quantized constant: another constant, or the result of new ops."""
    if weights.elements <= _MOST_CONVERTED_ONCE:
        with suppress(Unknown):
            return build.constant(dequantized(weights))
    return rows_in_float(build, weights, range(weights.shape[0] if weights.rank else 1))


def rows_in_float(build: GraphBuilder, weights: Tensor, rows: range) -> Tensor:
    """New ops that give the real values of these rows."""
    found = weights.quantization
    assert found is not None
    stored = Tensor(weights.name, weights.dtype, weights.shape, data=weights.data)
    values = build.op("CAST", [_rows(build, stored, rows)], dtype="FLOAT32")
    if found.details is None:
        along = [-1 if axis == found.axis else 1 for axis in range(weights.rank)]
        own = slice(rows.start, rows.stop) if found.per_channel and not found.axis else slice(None)
        if any(found.zero_point[own]):
            zeros = np.reshape(found.zero_point[own], along)
            values = build.op("SUB", [values, build.constant(zeros)])
        return build.op("MUL", [values, build.constant(np.reshape(found.scale[own], along))])
    assert found.details.scales is not None
    shape, blocks = values.shape, found.details.scales.elements
    size = weights.elements // blocks
    own_blocks = range(*(end * blocks // weights.shape[0] for end in (rows.start, rows.stop)))
    values = _reshaped(build, values, (len(own_blocks), size))
    for op_type, each in (("SUB", found.details.zero_points), ("MUL", found.details.scales)):
        if each is not None:
            column = _rows(
                build, Tensor(each.name, each.dtype, (blocks, 1), data=each.data), own_blocks
            )
            values = build.op(op_type, [values, build.op("CAST", [column], dtype="FLOAT32")])
    return _reshaped(build, values, shape)


def _rows(build: GraphBuilder, tensor: Tensor, rows: range) -> Tensor:
    if not tensor.rank or len(rows) == tensor.shape[0]:
        return tensor
    begin, shape = [rows.start, *[0] * (tensor.rank - 1)], (len(rows), *tensor.shape[1:])
    return build.op("SLICE", [tensor, build.ints(begin), build.ints(shape)], shape)


def _reshaped(build: GraphBuilder, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return build.op("RESHAPE", [tensor, build.ints(shape)], shape)
