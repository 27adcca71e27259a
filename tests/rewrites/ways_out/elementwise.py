"""Broadcasting, operands, activations and casts."""

import numpy as np

from tests.rewrites.ways_out.draw import MOVABLE, REAL, case
from tflite_tac.graph import Activation, Quantization

CLAMPS = (Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1)
_COMPARISONS = ("LESS", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")


def _narrower(draw, shape):
    """A shape that broadcasts to `shape`."""
    return [draw.pick(size, 1) for size in shape[draw.number(0, len(shape)) :]]


def _binary(draw, op_type, inputs, shape, kind, **options):
    kind = "BOOL" if op_type in _COMPARISONS else kind
    return draw.result(op_type, inputs, shape, kind, spread=4, **options)


@case("broadcast-to-tile")
def broadcast_to(draw):
    shape = draw.shape()
    source = draw.data(_narrower(draw, shape), draw.pick(*MOVABLE, "BOOL"))
    return draw.op("BROADCAST_TO", [source, draw.ints(shape)], shape, version=3)


@case("fill-to-tile")
def fill(draw):
    shape, kind = draw.shape(), draw.pick("FLOAT32", "INT32")
    return draw.result("FILL", [draw.ints(shape), draw.data([], kind)], shape, kind)


@case("match-operand-ranks")
def mixed_ranks(draw):
    shape, kind = draw.shape(), draw.pick(*REAL, "INT32")
    short = draw.pick(draw.data, draw.weights)(_narrower(draw, shape[1:]), kind)
    inputs = [draw.data(shape, kind), short][:: draw.pick(1, -1)]
    return _binary(draw, draw.pick("ADD", "SUB", "MUL"), inputs, shape, kind)


@case("match-operand-ranks")
def scalar_and_resizable(draw):
    inputs = [draw.data([-1, 3]), draw.data([])]
    return _binary(draw, draw.pick("MAXIMUM", "LESS", "SUB"), inputs, [-1, 3], "FLOAT32")


@case("elementwise-at-rank-4")
def constant_along_first_axis(draw):
    shape, kind = draw.shape(1, 3), draw.pick(*REAL)
    stored = draw.pick(kind, "FLOAT16") if kind == "FLOAT32" else kind
    inputs = [draw.data(_narrower(draw, shape), kind), draw.weights(shape, stored)]
    return _binary(draw, draw.pick("ADD", "SUB", "MUL"), inputs[:: draw.pick(1, -1)], shape, kind)


@case("tile-operand-batch")
def constant_raises_batch(draw):
    shape, kind = draw.shape(4, 4), draw.pick(*REAL)
    inputs = [draw.data(_narrower(draw, shape[1:]), kind), draw.weights(shape, kind)]
    return _binary(draw, draw.pick("ADD", "SUB", "MUL"), inputs[:: draw.pick(1, -1)], shape, kind)


@case("broadcast-select")
def select_v2(draw):
    shape, kind = draw.shape(2, 4), draw.pick("FLOAT32", "INT32")
    condition = draw.data(_narrower(draw, shape[1:]), "BOOL")
    branches = [
        draw.data(shape, kind),
        draw.pick(draw.data, draw.weights)(_narrower(draw, shape), kind),
    ]
    return draw.result("SELECT_V2", [condition, *branches[:: draw.pick(1, -1)]], shape, kind)


@case("broadcast-select")
def select_rows(draw):
    shape = draw.shape(2, 4)
    inputs = [draw.data(shape[:1], "BOOL"), draw.data(shape), draw.data(shape)]
    return draw.result("SELECT", inputs, shape, "FLOAT32")


@case("widen-float16-constants")
def float16_constant(draw):
    shape = draw.shape()
    inputs = [draw.data(shape), draw.weights(shape, "FLOAT16")]
    if len(shape) < 4 and draw.pick(True, False):
        return draw.op("PACK", inputs, [2, *shape], values_count=2)
    inputs.insert(0, draw.data(shape, "BOOL"))
    return draw.result(draw.pick("SELECT", "SELECT_V2"), inputs, shape, "FLOAT32")


@case("add-n-to-adds")
def add_n(draw):
    shape, kind = draw.shape(0, 4), draw.pick("FLOAT32", "INT32")
    inputs = [draw.data(shape, kind) for _ in range(draw.number(2, 4))]
    return draw.op("ADD_N", [*inputs, draw.pick(inputs[0], draw.weights(shape, kind))])


@case("separate-operands")
def same_operands(draw):
    kind = draw.pick(*REAL, "INT32")
    source = draw.data([draw.pick(-1, 2), *draw.shape(0, 3)], kind)
    op_type = draw.pick("SUB", "MAXIMUM", "NOT_EQUAL", "GREATER_EQUAL")
    if op_type == "MAXIMUM":
        return draw.op(op_type, [source, source])
    return _binary(draw, op_type, [source, source], source.shape_signature or source.shape, kind)


@case("separate-operands")
def pack_of_copies(draw):
    shape, count = draw.shape(1, 3), draw.number(2, 4)
    source = draw.data(shape, draw.pick(*MOVABLE))
    return draw.op("PACK", [source] * count, [*shape, count], values_count=count, axis=len(shape))


@case("separate-operands")
def gram_matrix(draw):
    rows, columns = draw.shape(2, 2)
    source = draw.data([1, rows, columns])
    return draw.op("BATCH_MATMUL", [source, source], [1, rows, rows], adj_y=True)


@case("compute-left-constant")
def integer_constant_first(draw):
    shape = draw.shape()
    right = draw.indices(draw.rng.integers(1, 20, _narrower(draw, shape)))
    left = draw.ints(draw.rng.integers(1, 50, shape))
    op_type = draw.pick("SUB", "LESS", "GREATER_EQUAL", "FLOOR_DIV", "FLOOR_MOD")
    return _binary(draw, op_type, [left, right], shape, "INT32")


@case("widen-to-int32")
def narrow_constant(draw):
    shape, kind = draw.shape(), draw.pick("INT16", "qINT16", "INT8", "UINT8")
    source = draw.data(shape, kind)
    inputs = [source, draw.weights(shape, kind, like=source)]
    if draw.pick(True, False):
        return draw.op("MAXIMUM", inputs)
    return draw.op("CONCATENATION", inputs, [*shape[:-1], 2 * shape[-1]], axis=-1)


@case("cast-stored-values")
def cast_8_bit(draw):
    kinds = [("UINT8", "INT8"), ("qUINT8", "INT8"), ("qINT8", "UINT8"), ("qINT8", "INT32")]
    before, after = draw.pick(*kinds, ("qUINT8", "FLOAT32"))
    shape = draw.shape()
    return draw.result("CAST", [draw.data(shape, before)], shape, after)


@case("expand-relu-0-to-1")
def relu_0_to_1(draw):
    shape, kind = draw.shape(0, 4), draw.pick(*REAL, "qUINT8")
    source = draw.data(shape, kind)
    if kind == "FLOAT32":
        draw.given[source.name] = np.float32(draw.rng.uniform(-2, 2, shape))
    return draw.result("RELU_0_TO_1", [source], shape, kind, spread=draw.pick(0.125, 1))


@case("unfuse-activation")
def integer_activation(draw):
    shape = draw.shape()
    inputs = [draw.indices(draw.rng.integers(-5, 5, shape)) for _ in range(2)]
    op_type = draw.pick("ADD", "SUB", "MUL")
    return draw.op(op_type, inputs, fused_activation_function=draw.pick(*CLAMPS))


@case("prelu-alpha-per-channel")
def prelu_with_one_alpha(draw):
    shape, kind = draw.shape(2, 4), draw.pick(*REAL)
    alpha = draw.weights([1] * draw.number(1, len(shape)), kind)
    return draw.result("PRELU", [draw.data(shape, kind), alpha], shape, kind, spread=4)


@case("expand-prelu")
def prelu(draw):
    shape = draw.shape(2, 4)
    alpha = draw.pick(draw.data, draw.weights)([shape[-2], draw.pick(1, shape[-1])])
    return draw.op("PRELU", [draw.data(shape), alpha])


@case("arg-min-to-arg-max")
def arg_min(draw):
    shape = draw.shape()
    source, axis = draw.data(shape, draw.pick(*MOVABLE)), draw.number(0, len(shape) - 1)
    # The GPU breaks ties in its own way, so there are none along the axis.
    values = draw.rng.random(shape).argsort(axis) * 9 - 20 * (source.dtype != "UINT8")
    draw.given[source.name] = values.astype(source.dtype.lower())
    inputs = [source, draw.ints(draw.pick(draw.axis(axis, len(shape)), [axis]))]
    return draw.result("ARG_MIN", inputs, shape[:axis] + shape[axis + 1 :], "INT32", output_type=2)


@case("arg-max-off-channels")
def arg_max_of_negatives(draw):
    shape = [*draw.shape(1, 3), draw.pick(3, 5, 6)]
    source = draw.indices(-1 - draw.rng.random(shape), "FLOAT32")
    inputs = [source, draw.ints(draw.axis(len(shape) - 1, len(shape)))]
    return draw.result("ARG_MAX", inputs, shape[:-1], "INT32", output_type=2)


@case("repeat-integer-scalar")
def large_integer(draw):
    inputs = [draw.data(draw.shape(), "INT32"), draw.ints(draw.pick(1, -1) * (2**25 + 1))]
    return draw.op(draw.pick("ADD", "SUB"), inputs)


@case("pow-to-products")
def whole_power(draw):
    shape = draw.shape()
    base = draw.indices(
        draw.rng.uniform(0.8, 1.2, shape) * draw.rng.choice([-1, 1], shape), "FLOAT32"
    )
    power = draw.op("POW", [base, draw.constant(draw.pick(-3, -1, 0, 1, 4, 7, 32))])
    return draw.op("ADD", [power, base])


@case("scalar-as-vector")
def scalar_results(draw):
    shape = draw.shape()
    op_type = draw.pick("SUM", "MEAN", "REDUCE_MAX")
    total = draw.op(op_type, [draw.data(shape), draw.ints(range(len(shape)))], [])
    total = draw.op("ADD", [total, draw.op("TANH", [total])])
    return draw.op("MUL", [draw.data(shape), total])


@case("dequantize-to-cast")
def runtime_float16(draw):
    shape = draw.shape()
    half = draw.result("CAST", [draw.data(shape)], shape, "FLOAT16")
    return draw.result("DEQUANTIZE", [half], shape, "FLOAT32", version=3)


@case("dequantize-at-rank-4")
def dequantized_constant(draw):
    shape = draw.shape(1, 3)
    axis = draw.number(0, len(shape) - 1)
    count = draw.pick(1, shape[axis])
    scales = Quantization(tuple(np.arange(1, count + 1) / 128), (0,) * count, axis)
    stored = draw.constant(draw.rng.integers(-99, 99, shape), "INT8", scales)
    values = draw.result("DEQUANTIZE", [stored], shape, "FLOAT32", version=2 + 3 * (count > 1))
    return draw.op("MUL", [draw.data(shape), values])


@case("softmax-at-rank-2")
def softmax_of_vector(draw):
    return draw.op("SOFTMAX", [draw.data([draw.pick(-1, 5, 9)])], beta=1.0)


def _rows(draw):
    return draw.data([*draw.pick([], [-1]), *draw.shape(1, 3)])


@case("scale-before-softmax")
def softmax_with_beta(draw):
    return draw.op("SOFTMAX", [_rows(draw)], beta=draw.pick(0.125, 3.0))


@case("expand-log-softmax")
def log_softmax(draw):
    source = _rows(draw)
    # Far enough apart that a SOFTMAX underflows.
    spread = draw.op("MUL", [source, draw.constant(draw.pick(1, 200))])
    return draw.op("LOG_SOFTMAX", [spread])


@case("expand-l2-normalization")
def l2_normalization(draw):
    scaled = draw.op("MUL", [_rows(draw), draw.constant(draw.pick(1, 1e-7))])
    return draw.op("L2_NORMALIZATION", [scaled])
