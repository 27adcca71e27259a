"""Convolutions, pools, matrix products and other layers."""

import numpy as np

from tests.hardware.litert.cases.draw import FLOAT, QUANTIZED, SCALE, SOME_RANK, Unfit, maker
from tests.hardware.litert.cases.elementwise import unit_range
from tflite_tac.graph import Padding, Quantization

_WEIGHT_SCALE = 1 / 256


def weights_and_bias(draw, x, shape, axis, bias=0.8):
    """Operands that suit `x`, where `axis` of the weights runs over the output's channels."""
    channels, is_float = shape[axis], x.quantization is None
    if is_float and not draw.chance(0.15):
        weights = draw.operand(shape, x.dtype, 0.85)
    else:
        dtype = "UINT8" if x.dtype == "UINT8" else "INT8"
        count = channels if dtype == "INT8" and (draw.chance(0.5) or (is_float and axis)) else 1
        zero = 128 * (dtype == "UINT8")
        quantization = Quantization((_WEIGHT_SCALE,) * count, (zero,) * count, axis * (count > 1))
        values = draw.numbers.integers(-100, 100, shape) + zero
        weights = draw.graph.constant(values, dtype, quantization)
    if not draw.chance(bias):
        return [weights, *[None] * draw.chance(0.5)]
    if is_float:
        return [weights, draw.operand((channels,), x.dtype, 0.93)]
    count = len(weights.quantization.scale)
    scale = x.quantization.scale[0] * _WEIGHT_SCALE
    dtype = "INT64" if x.dtype == "INT16" else "INT32"
    values = draw.numbers.integers(-2000, 2000, channels)
    return [
        weights,
        draw.graph.constant(values, dtype, Quantization((scale,) * count, (0,) * count)),
    ]


def window(draw, x, dilates):
    """The kernel's size, the output's height and width, and the options that give them."""
    kernel = draw.pick([(1, 1), (1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 2)])
    strides = draw.pick([(1, 1), (1, 1), (2, 2), (1, 2), (3, 1)])
    dilations = draw.pick([(1, 1)] * 4 + [(2, 2), (2, 1)]) if dilates else (1, 1)
    padding = draw.pick(list(Padding))
    lost = np.multiply(np.subtract(kernel, 1), dilations) * (padding == Padding.VALID)
    sizes = -((lost - x.shape[1:3]) // strides)
    if min(sizes) < 1:
        raise Unfit
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
    if dilates:
        options |= {"dilation_h_factor": dilations[0], "dilation_w_factor": dilations[1]}
    return kernel, sizes, options | draw.activation()


@maker("CONV_2D", ranks=(4,), weight=5)
def conv(draw, op, x):
    kernel, sizes, options = window(draw, x, dilates=True)
    groups = draw.pick([n for n in (1, 1, 1, 1, 1, 2, x.shape[3]) if x.shape[3] % n == 0])
    channels = groups * draw.pick([1, 2, 3, 4, 8])
    operands = weights_and_bias(draw, x, (channels, *kernel, x.shape[3] // groups), 0, bias=1)
    return draw.op(op, [x, *operands], (x.shape[0], *sizes, channels), **options)


@maker("DEPTHWISE_CONV_2D", ranks=(4,), weight=3)
def depthwise_conv(draw, op, x):
    kernel, sizes, options = window(draw, x, dilates=True)
    multiplier = draw.pick([1, 1, 2, 3])
    channels = x.shape[3] * multiplier
    operands = weights_and_bias(draw, x, (1, *kernel, channels), 3)
    options["depth_multiplier"] = 0 if draw.rarely(0.05) else multiplier
    return draw.op(op, [x, *operands], (x.shape[0], *sizes, channels), **options)


@maker("TRANSPOSE_CONV", ranks=(4,))
def transpose_conv(draw, op, x):
    kernel, stride, padding = (
        draw.pick([1, 2, 3, 4]),
        draw.pick([1, 2, 2]),
        draw.pick(list(Padding)),
    )
    extra = kernel - stride if padding == Padding.VALID else 0
    extra += draw.chance(0.2) * (stride - 1) * (1 if padding == Padding.VALID else -1)
    shape = (x.shape[0], *(size * stride + extra for size in x.shape[1:3]), draw.size())
    weights, *bias = weights_and_bias(draw, x, (shape[3], kernel, kernel, x.shape[3]), 0, 0.6)
    inputs = [draw.ints(shape), weights, x, *filter(None, bias)]
    options = {"padding": padding, "stride_h": stride, "stride_w": stride, **draw.activation()}
    return draw.add(op, inputs, [draw.like(x, shape)], **options)


@maker("AVERAGE_POOL_2D MAX_POOL_2D", ranks=(4,), weight=2)
@maker("L2_POOL_2D", FLOAT, (4,), weight=0)
def pool(draw, op, x):
    (height, width), sizes, options = window(draw, x, dilates=False)
    shape = (x.shape[0], *sizes, x.shape[3])
    return draw.op(op, [x], shape, filter_height=height, filter_width=width, **options)


@maker("FULLY_CONNECTED", ranks=SOME_RANK, weight=5)
def fully_connected(draw, op, x):
    keep, channels = draw.chance(0.5), draw.size()
    flattened = 1 if keep or draw.chance(0.7) else draw.rng.randint(1, x.rank)
    width = int(np.prod(x.shape[-flattened:]))
    shape = (*x.shape[:-1], channels) if keep else (x.elements // width, channels)
    operands = weights_and_bias(draw, x, (channels, width), 0)
    return draw.op(op, [x, *operands], shape, keep_num_dims=keep, **draw.activation())


@maker("BATCH_MATMUL", "FLOAT32 " * 5 + "INT8 INT16", SOME_RANK[2:], weight=4)
def batch_matmul(draw, op, x):
    adj_x, adj_y, columns = draw.chance(0.25), draw.chance(0.35), draw.size()
    rows, depth = x.shape[-2:][:: -1 if adj_x else 1]
    batch = x.shape[:-2]
    if draw.chance(0.4):
        batch = [draw.pick([1, size if size > 1 else 2]) for size in (1, *batch)]
        batch = batch[draw.rng.randint(x.rank > 3, len(batch)) :]
    right = draw.operand((*batch, *(depth, columns)[:: -1 if adj_y else 1]), x.dtype)
    shape = (*np.broadcast_shapes(x.shape[:-2], batch), rows, columns)
    return draw.op(op, [x, right], shape, adj_x=adj_x, adj_y=adj_y)


@maker("SOFTMAX", ranks=SOME_RANK, weight=2)
def softmax(draw, op, x):
    return draw.op(op, [x], quantization=unit_range(x), beta=0.5 if draw.rarely(0.1) else 1.0)


@maker("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", QUANTIZED, (4,))
def resize(draw, op, x):
    sizes = [draw.pick([size * 2, size * 2, draw.size()]) for size in x.shape[1:3]]
    mode = draw.pick([{}, {"align_corners": True}, {"half_pixel_centers": True}])
    return draw.op(op, [x, draw.ints(sizes)], (x.shape[0], *sizes, x.shape[3]), **mode)


@maker("LSTM", FLOAT, (2,), weight=0)
def basic_lstm(draw, op, x):
    """The full kernel needs variable tensors, which CompiledModel refuses."""
    (batch, width), cells = x.shape, draw.pick([3, 4, 8])
    previous, state = draw.input((batch, cells), FLOAT), draw.input((batch, cells), FLOAT)
    weights = draw.graph.constant(draw.array((4 * cells, width + cells), FLOAT) * SCALE)
    inputs = [x, previous, weights, draw.constant((4 * cells,), FLOAT), state]
    outputs = [draw.like(x, (batch, size)) for size in (cells, cells, width + cells, 4 * cells)]
    options = {"fused_activation_function": 4, "cell_clip": draw.pick([0.0, 0.0, 0.0, 5.0])}
    return draw.add(op, inputs, outputs, kernel_type=1, version=2, **options)[:1]
