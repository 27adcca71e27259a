"""Ops that turn the zeros with which the GPU pads a last axis into infinities."""

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, merged
from tflite_tac.rewrites.idioms.weights import stored
from tflite_tac.rewrites.rule import rule


@rule("compute-flattened", "LOG RSQRT DIV", mends="infinite-channels")
def compute_flattened(op: Op, build: Builder) -> Tensor:
    """A float LOG, RSQRT or DIV is done on a flattened tensor, and a RESHAPE clears its padding."""
    (output,) = op.outputs
    inputs = operands(op, 2 if op.type == "DIV" else 1)
    if output.dtype != "FLOAT32":
        raise Declined("it is not FLOAT32")
    if any(dims(tensor) != dims(output) and dims(tensor) not in ((), (1,)) for tensor in inputs):
        raise Declined("an operand is broadcast")
    size = merged(dims(output))
    flat = (1, 1, size, 1) if dims(output) != (1, 1, size, 1) else (1, size, 1, 1)
    inputs = [build.reshape(t, flat if dims(t) == dims(output) else (1, 1, 1, 1)) for t in inputs]
    return build.reshape(build.op(op.type, inputs, flat, **op.options), dims(output))


@rule("div-to-mul", "DIV", mends="infinite-channels")
def div_to_mul(op: Op, build: Builder) -> Tensor:
    """A float DIV by a constant becomes MUL by its inverse."""
    source, divisor = operands(op, 2)
    if source.dtype != "FLOAT32":
        raise Declined("it is not FLOAT32")
    values = values_of(stored(build, divisor))
    if values.dtype.kind != "f" or not np.all((abs(values) > 1e-4) & (abs(values) < 6e4)):
        raise Declined("the divisor's inverse would not fit every float type")
    inverse = build.constant(1 / values.astype(np.float64), "FLOAT32")
    return build.op("MUL", [source, inverse], dims(op.outputs[0]), **op.options)
