"""Float ops over a window of squared values, from ops that the GPU has."""

from tflite_tac.graph import Op, Padding, Tensor
from tflite_tac.rewrites.builder import Builder
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, merged
from tflite_tac.rewrites.idioms.basics import activated, filled, float_input
from tflite_tac.rewrites.rule import rule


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
