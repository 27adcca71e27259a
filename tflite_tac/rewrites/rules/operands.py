"""Elementwise ops whose operands the GPU refuses, or broadcasts wrongly."""

from collections.abc import Sequence

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.rewrites.builder import Builder, ints_of, operands, present
from tflite_tac.rewrites.dims import Dims, dims, fixed
from tflite_tac.rewrites.rule import Declined, rule
from tflite_tac.rewrites.weights import at_rank

_IDEMPOTENT = "MAXIMUM MINIMUM LOGICAL_AND LOGICAL_OR"
_BINARY = (
    f"{_IDEMPOTENT} ADD MUL SUB DIV FLOOR_DIV FLOOR_MOD POW SQUARED_DIFFERENCE ATAN2 RIGHT_SHIFT "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
)


@rule("match-operand-ranks", _BINARY)
def match_operand_ranks(op: Op, build: Builder) -> Tensor:
    """A scalar or other low-rank operand of an elementwise op gets the output's rank."""
    inputs = operands(op, 2)
    (output,) = op.outputs
    if all(tensor.rank == output.rank for tensor in inputs):
        raise Declined("its operands have the output's rank")
    return again(op, build, [at_rank(build, tensor, output.rank) for tensor in inputs])


@rule("separate-operands", _BINARY)
def separate_operands(op: Op, build: Builder) -> Tensor:
    """An elementwise op with one tensor as both operands reads a copy, or is removed."""
    left, right = operands(op, 2)
    if left is not right:
        raise Declined("its operands are two tensors")
    if op.type in _IDEMPOTENT.split():
        return left
    # Not a RESHAPE, which would be tidied away. Nor is x - x folded: that is NaN for some x.
    if left.is_quantized:
        lowest = np.iinfo(NUMPY_TYPES[left.dtype]).min
        copy = build.op("MAXIMUM", [left, _single(build, lowest, left)], dims(left))
    elif left.dtype in ("FLOAT32", "INT32", "INT64"):
        copy = build.op("MUL", [left, _single(build, 1, left)], dims(left))
    else:
        raise Declined(f"no op copies {left.dtype} values")
    return again(op, build, [left, copy])


@rule("add-n-to-adds", "ADD_N")
def add_n_to_adds(op: Op, build: Builder) -> Tensor:
    """ADD_N becomes a chain of ADD."""
    total, *others = map(present, op.inputs)
    for other in others:
        total = build.op("ADD", [total, other], dims(op.outputs[0]))
    return total


@rule("broadcast-to-tile", "BROADCAST_TO")
def broadcast_to_tile(op: Op, build: Builder) -> Tensor:
    """BROADCAST_TO becomes TILE."""
    source, shape = operands(op, 2)
    return broadcast(build, source, ints_of(shape))


@rule("fill-to-tile", "FILL")
def fill_to_tile(op: Op, build: Builder) -> Tensor:
    """FILL with a value that is computed at run time becomes TILE."""
    shape, value = operands(op, 2)
    if value.is_constant:
        raise Declined("its value is constant")
    return broadcast(build, value, ints_of(shape))


def again(op: Op, build: Builder, inputs: Sequence[Tensor | None]) -> Tensor:
    """The same op on other inputs."""
    (output,) = op.outputs
    return build.op(op.type, inputs, dims(output), like=output, **op.options)


def broadcast(build: Builder, source: Tensor, shape: Dims) -> Tensor:
    source = at_rank(build, source, len(shape))
    # A resizable dimension may turn out to be 1 or full, and TILE must know which.
    pairs = list(zip(fixed(*dims(source)), fixed(*shape), strict=True))
    if any(size not in (1, wanted) or not wanted for size, wanted in pairs):
        raise Declined(f"shape {list(source.shape)} does not broadcast to {list(shape)}")
    if source.shape == shape:
        return source
    multiples = build.ints([wanted // size for size, wanted in pairs])
    return build.op("TILE", [source, multiples], shape)


def _single(build: Builder, value: float, like: Tensor) -> Tensor:
    return build.constant(np.full((1,) * like.rank, value), like.dtype, like.quantization)
