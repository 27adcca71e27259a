"""Softmaxes, normalizations and L2 pooling, from ops that the GPU has."""

from tflite_tac.analysis.dims import dims, fixed, merged, normal_axis
from tflite_tac.graph import Op, Padding, Tensor
from tflite_tac.rewrites.builder import Builder, Declined, operands
from tflite_tac.rewrites.emit.basics import activated, clone_op, filled, float_input
from tflite_tac.rewrites.rule import rule

# The least norm by which the CPU's kernel divides.
_LEAST_NORM = 1e-6


@rule("softmax-at-rank-2", "SOFTMAX")
def softmax_at_rank_2(op: Op, build: Builder) -> Tensor:
    """SOFTMAX of a vector is done on a matrix of one row."""
    (source,) = operands(op, 1)
    if source.rank != 1:
        raise Declined(f"its rank is {source.rank}")
    row = build.reshape(source, (1, *dims(source)))
    return build.reshape(clone_op(op, build, [row], dims(row)), dims(source))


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


@rule("expand-l2-pool", "L2_POOL_2D")
def expand_l2_pool(op: Op, build: Builder) -> Tensor:
    """L2_POOL_2D becomes SQUARE, AVERAGE_POOL_2D and SQRT."""
    source, shape = float_input(op), dims(op.outputs[0])
    squares = build.op("SQUARE", [source], dims(source))
    options = {**op.options, "fused_activation_function": 0}
    means = build.op("AVERAGE_POOL_2D", [squares], shape, **options)
    return activated(op, build, build.op("SQRT", [means], shape))


@rule("expand-response-normalization", "LOCAL_RESPONSE_NORMALIZATION")
def expand_response_normalization(op: Op, build: Builder) -> Tensor:
    """LOCAL_RESPONSE_NORMALIZATION becomes a convolution along the channels, POW and MUL."""
    source = float_input(op)
    radius, bias, alpha, beta = (op.options[name] for name in ("radius", "bias", "alpha", "beta"))
    if radius < 0 or not (bias > 0 and alpha >= 0):
        raise Declined("the base of its power may not be positive")
    *pixels, channels = shape = dims(source)
    rows = (1, merged(pixels), *fixed(channels), 1)
    squares = build.reshape(build.op("SQUARE", [source], shape), rows)
    window = filled(build, alpha, source, (1, 1, 2 * min(radius, channels - 1) + 1, 1))
    inputs = [squares, window, filled(build, bias, source, [1])]
    sums = build.op("CONV_2D", inputs, rows, padding=Padding.SAME, stride_h=1, stride_w=1)
    factors = build.op("POW", [build.reshape(sums, shape), filled(build, -beta, source)], shape)
    return build.op("MUL", [source, factors], shape)


def _below_peak(build: Builder, source: Tensor) -> Tensor:
    return build.op("SUB", [source, _reduce_rows(build, "REDUCE_MAX", source)], dims(source))


def _reduce_rows(build: Builder, op_type: str, source: Tensor) -> Tensor:
    last = build.ints([normal_axis(-1, source.rank)])
    return build.op(op_type, [source, last], (*dims(source)[:-1], 1), keep_dims=True)
