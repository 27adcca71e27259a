"""Differences, spelled with simpler arithmetic."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.rule import rule


@rule("squared-difference-to-mul", "SQUARED_DIFFERENCE")
def squared_difference_to_mul(op: Op, build: Builder) -> Tensor:
    """SQUARED_DIFFERENCE becomes SUB, then MUL of the result with itself."""
    shape = dims(op.outputs[0])
    difference = build.op("SUB", _plain_operands(op), shape)
    return build.op("MUL", [difference, difference], shape)


@rule("sub-to-add", "SUB")
def sub_to_add(op: Op, build: Builder) -> Tensor:
    """x - y becomes x + y * -1."""
    left, right = _plain_operands(op)
    if right.is_constant:
        negated = build.constant(-values_of(right), right.dtype)
    else:
        negated = build.op("MUL", [right, build.constant(-1, right.dtype)], dims(right))
    activation = op.options.get("fused_activation_function", 0)
    shape = dims(op.outputs[0])
    return build.op("ADD", [left, negated], shape, fused_activation_function=activation)


def _plain_operands(op: Op) -> list[Tensor]:
    """A quantized kernel keeps its middle result in 32 bits, which no tensor between ops can."""
    found = operands(op, 2)
    if found[0].dtype not in ("FLOAT32", "INT32", "INT64"):
        raise Declined(f"a result between the steps would be rounded to {found[0].dtype}")
    if found[0].dtype != found[1].dtype:
        raise Declined("its operands differ in type")
    return found
