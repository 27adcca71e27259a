"""Activations and normalizations that the GPU lacks, from ops that it has."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, normal_axis
from tflite_tac.rewrites.idioms.basics import activated, again, broadcast, filled, float_input
from tflite_tac.rewrites.idioms.weights import at_rank, reshaped, stored
from tflite_tac.rewrites.rule import rule

# The least norm by which the CPU's kernel divides.
_LEAST_NORM = 1e-6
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
    if not op.options.get("fused_activation_function"):
        raise Declined("it has no fused activation")
    if op.type != "TRANSPOSE_CONV" and op.outputs[0].dtype != "INT32":
        raise Declined("its arithmetic is not INT32")
    return activated(op, build, again(op, build, op.inputs, fused_activation_function=0))


@rule("prelu-alpha-per-channel", "PRELU")
def prelu_alpha_per_channel(op: Op, build: Builder) -> Tensor:
    """The single `alpha` of a PRELU is repeated for each channel."""
    source, alpha = operands(op, 2)
    channels = fixed(dims(source)[-1])
    if alpha.elements != 1 or alpha.is_resizable or alpha.rank > source.rank or channels == (1,):
        raise Declined("its channels share no single alpha")
    return again(op, build, [source, broadcast(build, reshaped(build, alpha, [1]), channels)])


@rule("expand-prelu", "PRELU")
def expand_prelu(op: Op, build: Builder) -> Tensor:
    """A float PRELU becomes RELU(x) + alpha * MINIMUM(x, 0)."""
    source, shape = float_input(op), dims(op.outputs[0])
    below = build.op("MINIMUM", [source, build.constant(0, "FLOAT32")], dims(source))
    scaled = build.op("MUL", [below, operands(op, 2)[1]], shape)
    return build.op("ADD", [build.op("RELU", [source], dims(source)), scaled], shape)


@rule("pow-to-products", "POW")
def pow_to_products(op: Op, build: Builder) -> Tensor:
    """A float POW with a small whole exponent becomes MULs, and a DIV if it is negative."""
    base, shape = float_input(op), dims(op.outputs[0])
    exponents = values_of(stored(build, operands(op, 2)[1]))
    power = float(exponents.flat[0])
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


@rule("softmax-at-rank-2", "SOFTMAX")
def softmax_at_rank_2(op: Op, build: Builder) -> Tensor:
    """SOFTMAX of a vector is done on a matrix of one row."""
    (source,) = operands(op, 1)
    if source.rank != 1:
        raise Declined(f"its rank is {source.rank}")
    row = build.reshape(source, (1, *dims(source)))
    return build.reshape(again(op, build, [row], dims(row)), dims(source))


@rule("scale-before-softmax", "SOFTMAX")
def scale_before_softmax(op: Op, build: Builder) -> Tensor:
    """The `beta` of a float SOFTMAX becomes a MUL."""
    source, beta = float_input(op), op.options.get("beta", 0.0)
    if beta == 1 or not beta > 0:
        raise Declined(f"beta is {beta:g}")
    # Scaling large values first would overflow, or round away their differences.
    inputs = [_below_peak(build, source), build.constant(beta, "FLOAT32")]
    scaled = build.op("MUL", inputs, dims(source))
    return build.op("SOFTMAX", [scaled], dims(source), beta=1.0)


@rule("expand-log-softmax", "LOG_SOFTMAX")
def expand_log_softmax(op: Op, build: Builder) -> Tensor:
    """A float LOG_SOFTMAX becomes reductions and elementwise ops."""
    # The LOG of a SOFTMAX would be shorter, but is -inf for every unlikely class.
    shifted = _below_peak(build, float_input(op))
    total = _reduce_rows(build, "SUM", build.op("EXP", [shifted], dims(shifted)))
    return build.op("SUB", [shifted, build.op("LOG", [total], dims(total))], dims(shifted))


@rule("expand-l2-normalization", "L2_NORMALIZATION")
def expand_l2_normalization(op: Op, build: Builder) -> Tensor:
    """A float L2_NORMALIZATION becomes SUM and elementwise ops."""
    source = float_input(op)
    total = _reduce_rows(build, "SUM", build.op("SQUARE", [source], dims(source)))
    norm = build.op("SQRT", [total], dims(total))
    norm = build.op("MAXIMUM", [norm, build.constant(_LEAST_NORM, "FLOAT32")], dims(total))
    return build.op("DIV", [source, norm], dims(source))


def _below_peak(build: Builder, source: Tensor) -> Tensor:
    return build.op("SUB", [source, _reduce_rows(build, "REDUCE_MAX", source)], dims(source))


def _reduce_rows(build: Builder, op_type: str, source: Tensor) -> Tensor:
    last = build.ints([normal_axis(-1, source.rank)])
    return build.op(op_type, [source, last], (*dims(source)[:-1], 1), keep_dims=True)
