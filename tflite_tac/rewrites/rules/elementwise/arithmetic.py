"""Arithmetic and activations that the GPU refuses or gets wrong, spelled with simpler ops."""

import numpy as np

from tflite_tac.analysis.dims import dims, fixed, merged
from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.emit.basics import activated, broadcast, clone_op, filled, float_input
from tflite_tac.rewrites.emit.weights import at_rank, fp16_source, reshaped
from tflite_tac.rewrites.engine.builder import Builder, Declined, operands, present, values_of
from tflite_tac.rewrites.engine.rule import rule

# The rounding error of a product grows with the power, and passes 1e-5 at about 100.
_MAX_POWER = 32


@rule("expand-relu-0-to-1", "RELU_0_TO_1")
def expand_relu_0_to_1(op: Op, build: Builder) -> Tensor:
    """RELU_0_TO_1 becomes RELU_N1_TO_1 and RELU."""
    (source,) = operands(op, 1)
    # Unlike MAXIMUM and MINIMUM, these rescale a quantized tensor, and just as the op does.
    clamped = build.op("RELU_N1_TO_1", [source], dims(source), like=op.outputs[0])
    return build.op("RELU", [clamped], dims(source))


@rule("unfuse-activation", "ADD SUB MUL DIV TRANSPOSE_CONV")
def unfuse_activation(op: Op, build: Builder) -> Tensor:
    """The fused activation of TRANSPOSE_CONV or of INT32 arithmetic becomes ops of its own."""
    if not op.activation:
        raise Declined("it has no fused activation")
    if op.type != "TRANSPOSE_CONV" and op.outputs[0].dtype != "INT32":
        raise Declined("its arithmetic is not INT32")
    return activated(op, build, clone_op(op, build, op.inputs, fused_activation_function=0))


@rule("prelu-alpha-per-channel", "PRELU")
def prelu_alpha_per_channel(op: Op, build: Builder) -> Tensor:
    """The single `alpha` of a PRELU is repeated for each channel."""
    source, alpha = operands(op, 2)
    channels = fixed(dims(source)[-1])
    if alpha.elements != 1 or alpha.is_resizable or alpha.rank > source.rank or channels == (1,):
        raise Declined("its channels share no single alpha")
    return clone_op(op, build, [source, broadcast(build, reshaped(build, alpha, [1]), channels)])


@rule("expand-prelu", "PRELU")
def expand_prelu(op: Op, build: Builder) -> Tensor:
    """A float PRELU becomes RELU(x) + alpha * MINIMUM(x, 0)."""
    source, shape = float_input(op), dims(op.outputs[0])
    below = build.op("MINIMUM", [source, build.constant(0, "FLOAT32")], dims(source))
    scaled = build.op("MUL", [below, operands(op, 2)[1]], shape)
    return build.op("ADD", [build.op("RELU", [source], dims(source)), scaled], shape)


@rule("square-constant-base", "POW", mends="pow-constant-base")
def square_constant_base(op: Op, build: Builder) -> Tensor:
    """POW of a constant base c becomes POW(c * c, x / 2)."""
    base, exponent = operands(op, 2)
    values = values_of(fp16_source(build, base)).astype("f4")
    if exponent.dtype != "FLOAT32" or values.min() <= 0:
        raise Declined("the base is not a positive float")
    half = build.op("MUL", [exponent, build.constant(0.5)], dims(exponent))
    return clone_op(op, build, [build.constant(values * values), half])


@rule("pow-to-products", "POW")
def pow_to_products(op: Op, build: Builder) -> Tensor:
    """A float POW with a small whole exponent becomes MULs, and a DIV if it is negative.
    One with 0.5 becomes SQRT."""
    base, shape = float_input(op), dims(op.outputs[0])
    exponents = values_of(fp16_source(build, operands(op, 2)[1]))
    power = float(exponents.flat[0])
    if exponents.size == 1 and power == 0.5:
        return build.op("SQRT", [at_rank(build, base, len(shape))], shape)
    if exponents.size > 1 or not power.is_integer() or abs(power) > _MAX_POWER:
        raise Declined(f"its exponent is not one whole number of at most {_MAX_POWER}")
    if not power:
        return filled(build, 1, base, shape)
    base = at_rank(build, base, len(shape))
    if power < 0:
        base = build.op("DIV", [filled(build, 1, base), base], shape)
    result = base
    for bit in f"{abs(int(power)):b}"[1:]:
        result = build.op("SQUARE", [result], shape)
        if bit == "1":
            result = build.op("MUL", [result, base], shape)
    return result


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
    activation = op.activation
    shape = dims(op.outputs[0])
    return build.op("ADD", [left, negated], shape, fused_activation_function=activation)


@rule("add-n-to-adds", "ADD_N")
def add_n_to_adds(op: Op, build: Builder) -> Tensor:
    """ADD_N becomes a chain of ADD."""
    total, *others = map(present, op.inputs)
    for other in others:
        total = build.op("ADD", [total, other], dims(op.outputs[0]))
    return total


@rule(
    "compute-left-constant",
    "SUB DIV FLOOR_DIV FLOOR_MOD RIGHT_SHIFT LESS LESS_EQUAL GREATER GREATER_EQUAL",
)
def compute_left_constant(op: Op, build: Builder) -> Tensor:
    """An INT32 constant on the left of an ordered op is computed, as 0 * right + constant."""
    left, right = operands(op, 2)
    if left.dtype != "INT32" or not left.is_constant or right.is_constant:
        raise Declined("the left operand is not the only constant, or not INT32")
    zeros = build.op("MUL", [right, build.ints(0)], dims(right))
    return clone_op(op, build, [build.op("ADD", [zeros, left], dims(op.outputs[0])), right])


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
    values = values_of(fp16_source(build, divisor))
    if values.dtype.kind != "f" or not np.all((abs(values) > 1e-4) & (abs(values) < 6e4)):
        raise Declined("the divisor's inverse would not fit every float type")
    inverse = build.constant(1 / values.astype(np.float64), "FLOAT32")
    return build.op("MUL", [source, inverse], dims(op.outputs[0]), **op.options)


def _plain_operands(op: Op) -> list[Tensor]:
    """A quantized kernel keeps its middle result in 32 bits, which no tensor between ops can."""
    found = operands(op, 2)
    if found[0].dtype not in ("FLOAT32", "INT32", "INT64"):
        raise Declined(f"a result between the steps would be rounded to {found[0].dtype}")
    if found[0].dtype != found[1].dtype:
        raise Declined("its operands differ in type")
    return found
