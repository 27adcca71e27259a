"""Convolutions, pools, matrix products and other layers."""

import numpy as np

from tests.graphs.generator import STEP
from tests.graphs.ops.elementwise import unit_range
from tests.graphs.ops.makers import (
    FLOAT,
    QUANTIZED,
    SOME_RANK,
    Unfit,
    activation,
    integers,
    maker,
    partner,
)
from tflite_tac.graph import Padding, Quantization

_WEIGHT_SCALE = 1 / 256


def weights_and_bias(g, x, shape, axis, bias=0.8):
    """Operands that suit `x`, where `axis` of the weights runs over the output's channels."""
    channels, is_float = shape[axis], x.quantization is None
    if is_float and not (g.quantizes and g.chance(0.15)):
        # Values keep their size from layer to layer.
        weights = partner(g, shape, x.dtype, 0.85, gain=(channels / np.prod(shape)) ** 0.5)
    else:
        dtype = "UINT8" if x.dtype == "UINT8" else "INT8"
        count = channels if dtype == "INT8" and (g.chance(0.5) or (is_float and axis)) else 1
        zero = 128 * (dtype == "UINT8")
        quantization = Quantization((_WEIGHT_SCALE,) * count, (zero,) * count, axis * (count > 1))
        values = g.rng.integers(-100, 100, shape) + zero
        weights = g.constant(values, dtype, quantization)
    if not g.chance(bias):
        return [weights, *[None] * g.chance(0.5)]
    if is_float:
        return [weights, partner(g, (channels,), x.dtype, 0.93)]
    count = len(weights.quantization.scale)
    scale = x.quantization.scale[0] * _WEIGHT_SCALE
    dtype = "INT64" if x.dtype == "INT16" else "INT32"
    values = g.rng.integers(-2000, 2000, channels)
    return [
        weights,
        g.constant(values, dtype, Quantization((scale,) * count, (0,) * count)),
    ]


def window(g, x, dilates):
    """The kernel's size, the output's height and width, and the options that give them."""
    kernel, strides = g.pick(*g.windows), g.pick(*g.strides)
    dilations = g.pick(*[(1, 1)] * 4 + [(2, 2), (2, 1)]) if dilates else (1, 1)
    padding = g.pick(*Padding)
    lost = np.multiply(np.subtract(kernel, 1), dilations) * (padding == Padding.VALID)
    sizes = -((lost - x.shape[1:3]) // strides)
    if min(sizes) < 1:
        raise Unfit
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
    if dilates:
        options |= {"dilation_h_factor": dilations[0], "dilation_w_factor": dilations[1]}
    return kernel, sizes, options | activation(g)


@maker("CONV_2D", ranks=(4,), weight=5)
def conv(g, op, x):
    kernel, sizes, options = window(g, x, dilates=True)
    groups = g.pick(*[n for n in (1, 1, 1, 1, 1, 2, x.shape[3]) if x.shape[3] % n == 0])
    channels = groups * g.pick(*g.filters)
    operands = weights_and_bias(g, x, (channels, *kernel, x.shape[3] // groups), 0, bias=1)
    return g.op(op, [x, *operands], (x.shape[0], *sizes, channels), **options)


@maker("DEPTHWISE_CONV_2D", ranks=(4,), weight=3)
def depthwise_conv(g, op, x):
    kernel, sizes, options = window(g, x, dilates=True)
    multiplier = g.pick(1, 1, 2, 3)
    channels = x.shape[3] * multiplier
    operands = weights_and_bias(g, x, (1, *kernel, channels), 3)
    options["depth_multiplier"] = 0 if g.rarely(0.05) else multiplier
    return g.op(op, [x, *operands], (x.shape[0], *sizes, channels), **options)


@maker("TRANSPOSE_CONV", ranks=(4,))
def transpose_conv(g, op, x):
    kernel, stride, padding = (
        g.pick(1, 2, 3, 4),
        g.pick(1, 2, 2),
        g.pick(*Padding),
    )
    extra = kernel - stride if padding == Padding.VALID else 0
    extra += g.chance(0.2) * (stride - 1) * (1 if padding == Padding.VALID else -1)
    shape = (x.shape[0], *(size * stride + extra for size in x.shape[1:3]), g.size())
    weights, *bias = weights_and_bias(g, x, (shape[3], kernel, kernel, x.shape[3]), 0, 0.6)
    inputs = [integers(g, shape), weights, x, *filter(None, bias)]
    options = {"padding": padding, "stride_h": stride, "stride_w": stride, **activation(g)}
    return g.writing(op, inputs, [g.like(x, shape)], **options)


@maker("AVERAGE_POOL_2D MAX_POOL_2D", ranks=(4,), weight=2)
@maker("L2_POOL_2D", FLOAT, (4,), weight=0)
def pool(g, op, x):
    (height, width), sizes, options = window(g, x, dilates=False)
    shape = (x.shape[0], *sizes, x.shape[3])
    return g.op(op, [x], shape, filter_height=height, filter_width=width, **options)


@maker("FULLY_CONNECTED", ranks=SOME_RANK, weight=5)
def fully_connected(g, op, x):
    keep, channels = g.chance(0.5), g.size()
    flattened = 1 if keep or g.chance(0.7) else g.number(1, x.rank)
    width = int(np.prod(x.shape[-flattened:]))
    shape = (*x.shape[:-1], channels) if keep else (x.elements // width, channels)
    operands = weights_and_bias(g, x, (channels, width), 0)
    return g.op(op, [x, *operands], shape, keep_num_dims=keep, **activation(g))


@maker("BATCH_MATMUL", "FLOAT32 " * 5 + "INT8 INT16", SOME_RANK[2:], weight=4)
def batch_matmul(g, op, x):
    adj_x, adj_y, columns = g.chance(0.25), g.chance(0.35), g.size()
    rows, depth = x.shape[-2:][:: -1 if adj_x else 1]
    batch = x.shape[:-2]
    if g.chance(0.4):
        batch = [g.pick(1, size if size > 1 else 2) for size in (1, *batch)]
        batch = batch[g.number(x.rank > 3, len(batch)) :]
    right = partner(g, (*batch, *(depth, columns)[:: -1 if adj_y else 1]), x.dtype)
    shape = (*np.broadcast_shapes(x.shape[:-2], batch), rows, columns)
    return g.op(op, [x, right], shape, adj_x=adj_x, adj_y=adj_y)


@maker("SOFTMAX", ranks=SOME_RANK, weight=2)
def softmax(g, op, x):
    beta = 0.5 if g.rarely(0.1) else 1.0
    return g.result(op, [x], x.shape, x.dtype, quantization=unit_range(x), beta=beta)


@maker("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", QUANTIZED, (4,))
def resize(g, op, x):
    sizes = [g.pick(size * 2, size * 2, g.size()) for size in x.shape[1:3]]
    mode = g.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return g.op(op, [x, integers(g, sizes)], (x.shape[0], *sizes, x.shape[3]), **mode)


@maker("LSTM", FLOAT, (2,), weight=0)
def basic_lstm(g, op, x):
    """The full kernel needs variable tensors, which CompiledModel refuses."""
    (batch, width), cells = x.shape, g.pick(3, 4, 8)
    previous, state = g.data((batch, cells), FLOAT), g.data((batch, cells), FLOAT)
    weights = g.constant(g.values((4 * cells, width + cells), FLOAT) * STEP)
    inputs = [x, previous, weights, g.weights((4 * cells,), FLOAT), state]
    outputs = [g.like(x, (batch, size)) for size in (cells, cells, width + cells, 4 * cells)]
    options = {"fused_activation_function": 4, "cell_clip": g.pick(0.0, 0.0, 0.0, 5.0)}
    return g.writing(op, inputs, outputs, kernel_type=1, version=2, **options)[:1]
