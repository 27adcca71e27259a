"""Runs of ops as networks have them, and the forms that the GPU merges, drops or pads."""

import numpy as np

from tests.graphs.generator import STRIDE_1
from tests.graphs.ops.makers import FLOAT, MAKERS, Unfit, activation, add_op, any_axis
from tflite_tac.graph import Padding

BLOCKS = []
"""Each takes a graph and one of its float tensors, adds ops, and returns their last result."""

_SMOOTH = ("TANH", "LOGISTIC", "GELU", "RELU", "NEG", "ABS", "SIN", "HARD_SWISH", "ELU")
_BINARY = ("ADD", "ADD", "MUL", "MUL", "SUB", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")
_KEEP_SIGN = str.split(
    """RESHAPE RESHAPE TRANSPOSE SLICE STRIDED_SLICE SPLIT TILE SQUEEZE EXPAND_DIMS GATHER
    REVERSE_V2 MIRROR_PAD RESIZE_BILINEAR REDUCE_MAX MEAN UNPACK DEPTH_TO_SPACE SPACE_TO_DEPTH"""
)


def block(weight):
    def declare(build):
        BLOCKS.extend([build] * weight)
        return build

    return declare


def _per_channel(g, x, **settings):
    return g.weights(g.pick((), (1,), x.shape[-1:], x.shape[-1:]) if x.rank else (), **settings)


def _maybe(g, x, op_types, probability=0.5):
    fitting = [op for op in op_types if MAKERS[op].fits(x)]
    return g.pick(*add_op(g, g.pick(*fitting), x)) if fitting and g.chance(probability) else x


def _binary(g, left, right):
    op_type = g.pick(*_BINARY)
    options = activation(g) if op_type in ("ADD", "SUB", "MUL") else {}
    return g.op(op_type, [left, right], np.broadcast_shapes(left.shape, right.shape), **options)


def _mean(g, x):
    return g.op("MEAN", [x, g.ints([-1])], (*x.shape[:-1], 1), keep_dims=True)


@block(10)
def skip_connection(g, x):
    def fits(other):
        sizes = zip(other.shape[::-1], x.shape[::-1], strict=False)
        is_alike = other.dtype == FLOAT and other is not x and other.rank <= x.rank
        return is_alike and all(size in (1, wanted) for size, wanted in sizes)

    earlier = [t for op in g.ops for t in op.outputs if fits(t) and op.type != "DEQUANTIZE"]
    other = g.pick(*earlier[-6:]) if earlier else _maybe(g, x, _SMOOTH, 1)
    return _binary(g, *[x, other][:: g.pick(1, -1)])


@block(6)
def scale_or_shift(g, x):
    inputs = [x, _per_channel(g, x)][:: g.pick(1, 1, -1)]
    return g.op(g.pick("ADD", "MUL", "ADD", "MUL", "SUB"), inputs, x.shape, **activation(g))


@block(4)
def parts_joined(g, x):
    """A gated unit, a swap of channels, and whatever else reads several parts of one tensor."""
    if not x.rank:
        raise Unfit
    parts = add_op(g, g.pick("SPLIT", "SPLIT", "SPLIT_V", "UNPACK"), x)
    parts = [_maybe(g, parts[at], _SMOOTH, 0.35) for at in g.rng.permutation(len(parts))]
    alike = [part for part in parts if part.shape == parts[0].shape]
    if len(alike) > 1 and (not alike[0].rank or g.chance(0.7)):
        return _binary(g, *alike[:2])
    if not alike[0].rank:
        raise Unfit
    axis, spelled = any_axis(g, alike[0].rank)
    shape = [size * len(alike) if at == axis else size for at, size in enumerate(alike[0].shape)]
    return g.op("CONCATENATION", alike, shape, axis=spelled)


def _positive(g, x):
    form = g.pick("fed", "scalar", "vector", "vector", "EXP", "LOGISTIC", "MAXIMUM", "SOFTMAX")
    if form == "fed":
        return g.fed(g.values(x.shape, FLOAT, positive=True), FLOAT)
    if form == "MAXIMUM":
        return g.op(form, [x, g.constant(g.values(g.pick((), x.shape[-1:]), FLOAT, positive=True))])
    if form in ("scalar", "vector"):
        floor = g.values(x.shape[-1:] if form == "vector" else (), FLOAT, positive=True)
        return g.op("ADD", [g.op(g.pick("ABS", "SQUARE", "RELU"), [x]), g.constant(floor)])
    if form == "SOFTMAX" and x.rank:
        return g.op(form, [g.op("TANH", [x])], beta=1.0)
    return g.op("EXP" if form == "EXP" else "LOGISTIC", [g.op("TANH", [x])])


@block(5)
def of_positive_values(g, x):
    positive = _maybe(g, _positive(g, x), _KEEP_SIGN, 0.4)
    op_type = g.pick("LOG", "RSQRT", "SQRT", "DIV", "DIV", "POW")
    if op_type == "DIV":
        return g.op(
            op_type, [x if x.shape == positive.shape else g.weights(()), positive], positive.shape
        )
    if op_type == "POW":
        return g.op(op_type, [positive, g.constant(g.pick(-1, -0.5, 0.5, 1.5, 2, 3))])
    return g.op(op_type, [positive])


@block(2)
def divided_by_constant(g, x):
    return g.op("DIV", [x, _per_channel(g, x)], **activation(g))


@block(1)
def whole_power(g, x):
    return g.op("POW", [g.op("TANH", [x]), g.constant(g.pick(2, 3, 4))])


@block(2)
def masked(g, x):
    limit = g.constant(g.values(g.pick((), x.shape[-1:]), FLOAT) / 4)
    mask = g.result(g.pick("LESS", "GREATER", "GREATER_EQUAL"), [x, limit], x.shape, "BOOL")
    if g.chance(0.5):
        return g.op("MUL", [g.op("CAST", [mask], dtype=FLOAT), x])
    branches = [x, g.pick(g.weights(()), _maybe(g, x, _SMOOTH, 1))][:: g.pick(1, -1)]
    return g.result("SELECT_V2", [mask, *branches], x.shape)


@block(3)
def doing_nothing(g, x):
    op_type = g.pick("RESHAPE", "RESHAPE", "SLICE", "TRANSPOSE", "TILE", "PAD", "RESIZE_BILINEAR")
    if x.rank < 1 or (op_type == "RESIZE_BILINEAR" and x.rank != 4):
        raise Unfit
    operands = {
        "RESHAPE": [x.shape],
        "SLICE": [[0] * x.rank, x.shape],
        "TRANSPOSE": [range(x.rank)],
        "TILE": [[1] * x.rank],
        "PAD": [[[0, 0]] * x.rank],
        "RESIZE_BILINEAR": [x.shape[1:3]],
    }
    return g.op(op_type, [x, *map(g.ints, operands[op_type])])


@block(2)
def other_rank(g, x):
    """The same rows and channels, with an axis of size 1 more or less."""
    shape = [size for size in x.shape[:-1] if size > 1][:3]
    while len(shape) < 3 and g.chance(0.6):
        shape.insert(g.pick(0, 0, len(shape)), 1)
    if not x.rank or np.prod(shape) * x.shape[-1] != x.elements:
        raise Unfit
    return g.reshape(x, [*shape, x.shape[-1]])


@block(2)
def padded_layer(g, x):
    if x.rank != 4:
        raise Unfit
    if g.chance(0.4):
        axis = g.pick(1, 2, 3)
        zeros = g.constant(np.zeros([1 if at == axis else n for at, n in enumerate(x.shape)]))
        shape = [size + (at == axis) for at, size in enumerate(x.shape)]
        padded = g.op("CONCATENATION", [x, zeros][:: g.pick(1, -1)], shape, axis=axis)
    else:
        amounts = g.pick([[0, 0], [1, 1], [0, 1], [0, 0]], [[0, 0], [0, 0], [0, 0], [0, 4]])
        padded = g.op("PAD", [x, g.ints(amounts)], np.add(x.shape, np.sum(amounts, 1)))
    readers = ("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D", "ADD")
    return _maybe(g, padded, readers, 1)


@block(1)
def separable_convolution(g, x):
    if x.rank != 4:
        raise Unfit
    depth, count = x.shape[3], g.pick(4, 8, x.shape[3])
    inputs = [x, g.filter([1, 3, 3, depth]), g.weights([depth])]
    spread = g.op("DEPTHWISE_CONV_2D", inputs, depth_multiplier=1, **STRIDE_1, **activation(g))
    inputs = [spread, g.filter([count, 1, 1, depth]), g.weights([count])]
    padding = g.pick(*Padding)
    mixed = g.op("CONV_2D", inputs, (*x.shape[:3], count), padding=padding, **STRIDE_1)
    return g.op("ADD", [x, mixed]) if count == depth else mixed


@block(1)
def normalization(g, x):
    if x.rank < 2 or x.shape[-1] < 3:
        raise Unfit
    mean, form = _mean(g, x), g.pick("rms", "centred", "centred", "keras", "moments")
    centred = x if form in ("rms", "keras") else g.op("SUB", [x, mean])
    if form == "keras":
        variance = _mean(g, g.op("SQUARED_DIFFERENCE", [x, mean]))
    elif form == "moments":
        variance = g.op("SUB", [_mean(g, g.op("SQUARE", [x])), g.op("SQUARE", [mean])])
    else:
        variance = _mean(g, g.op(*g.pick(("SQUARE", [centred]), ("MUL", [centred] * 2))))
    scale = g.op("RSQRT", [g.op("ADD", [variance, g.constant(0.1)])])
    if form in ("keras", "moments"):
        gamma = g.weights(x.shape[-1:]) if form == "keras" else g.constant(np.ones(x.shape[-1]))
        scale = g.op("MUL", [scale, gamma], x.shape)
    scaled = g.op("MUL", [centred, scale])
    if form != "keras":
        return scaled
    shift = g.op("SUB", [g.weights(x.shape[-1:]), g.op("MUL", [mean, scale], x.shape)], x.shape)
    return g.op("ADD", [scaled, shift])


@block(1)
def self_gated(g, x):
    """Swish or mish."""
    if g.chance(0.6):
        return g.op("MUL", [x, g.op("LOGISTIC", [x])][:: g.pick(1, -1)])
    bounded = g.op("RELU6", [x])
    softplus = g.op("LOG", [g.op("ADD", [g.op("EXP", [bounded]), g.constant(1)])])
    return g.op("MUL", [bounded, g.op("TANH", [softplus])])


@block(1)
def attention(g, x):
    if x.rank < 2:
        raise Unfit
    keys = g.op("TANH", [x])
    scores = g.op("BATCH_MATMUL", [x, keys], (*x.shape[:-1], x.shape[-2]), adj_y=True)
    return g.op("BATCH_MATMUL", [g.op("SOFTMAX", [scores], beta=1.0), keys], x.shape)
