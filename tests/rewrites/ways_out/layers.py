"""Matrix products, convolutions and sparse weights."""

import math
from dataclasses import replace

import numpy as np

from tests.rewrites.ways_out.draw import REAL, case
from tests.rewrites.ways_out.elementwise import CLAMPS
from tests.rewrites.ways_out.layout import from_batches, to_batches
from tflite_tac.graph import Padding, Quantization, SparseDimension, Sparsity


def _activation(draw):
    return {"fused_activation_function": draw.pick(0, *CLAMPS)}


def _weights(draw, shape, kind, hybrid=False):
    if kind == "FLOAT32" and not hybrid:
        return draw.weights(shape, draw.pick("FLOAT32", "FLOAT16"))
    return draw.weights(shape, "qINT8", symmetric=True)


@case("flatten-before-fully-connected")
def flattening_fully_connected(draw):
    shape, kind, batch = draw.shape(2, 3), draw.pick(*REAL), draw.pick(1, 2, -1)
    depth = draw.pick(math.prod(shape), shape[-1])
    source = draw.data([batch, *shape], kind)
    weights = _weights(draw, [5, depth], kind, hybrid=draw.pick(True, False))
    inputs = [source, weights, draw.pick(None, draw.bias(5, source, weights))]
    result = [max(batch * math.prod(shape) // depth, -1), 5]
    return draw.result("FULLY_CONNECTED", inputs, result, kind, **_activation(draw))


@case("swap-fully-connected")
def fully_connected_of_constant(draw):
    rows, depth, units = draw.shape(3, 3)
    source = _weights(draw, [2, rows, depth], "FLOAT32")
    inputs = [source, draw.data([units, depth]), draw.pick(None, draw.weights([units]))]
    return draw.op(
        "FULLY_CONNECTED", inputs, [2, rows, units], keep_num_dims=True, **_activation(draw)
    )


def _matmul(draw, kind, left, right, batches, **flags):
    """`left` and `right` each make an operand from the shape of its matrices."""
    rows, depth, columns = draw.shape(3, 3)
    flags = {"adj_x": draw.pick(True, False), "adj_y": draw.pick(True, False), **flags}
    first = left([depth, rows] if flags["adj_x"] else [rows, depth])
    second = right([columns, depth] if flags["adj_y"] else [depth, columns])
    shape = [*batches, rows, columns]
    return draw.result("BATCH_MATMUL", [first, second], shape, kind, spread=8, **flags)


@case("swap-matmul-operands")
def constant_left_operand(draw):
    kind, batches = draw.pick(*REAL), draw.pick(draw.shape(0, 2), [-1])
    own = [] if -1 in batches else draw.pick(batches, [], [1] * len(batches))
    stored = draw.pick(kind, "FLOAT16") if kind == "FLOAT32" else kind
    return _matmul(
        draw,
        kind,
        lambda shape: draw.weights(own + shape, stored),
        lambda shape: draw.data(batches + shape, kind),
        batches,
    )


@case("transpose-matmul-operands")
def adjoint(draw):
    kind, batches = draw.pick(*REAL), draw.shape(0, 2)

    def operand(shape):
        return draw.data(batches + shape, kind)

    return _matmul(draw, kind, operand, operand, batches, **{draw.pick("adj_x", "adj_y"): True})


@case("flatten-matmul-batches")
def shared_right_matrix(draw):
    kind, batches = draw.pick(*REAL), [draw.pick(2, -1), *draw.shape(0, 1)]
    ones, right = draw.pick([], [1]), draw.pick(draw.data, draw.weights)
    return _matmul(
        draw,
        kind,
        lambda shape: draw.data(batches + shape, kind),
        lambda shape: right(ones + shape, kind),
        batches,
    )


@case("tile-matmul-batches")
def broadcast_batches(draw):
    kind, (first, second) = draw.pick(*REAL), draw.shape(2, 2)
    return _matmul(
        draw,
        kind,
        lambda shape: draw.data([first, 1, *shape], kind),
        lambda shape: draw.data([*draw.pick([], [first]), second, *shape], kind),
        [first, second],
    )


def convolution(draw, op_type, source, weights, *, bias=None, **options):
    options = {"stride_h": 1, "stride_w": 1, "padding": Padding.SAME, **options}
    batch, *sizes, _ = source.shape_signature or source.shape
    if options["padding"] == Padding.VALID:
        sizes = [size - taps + 1 for size, taps in zip(sizes, weights.shape[1:3], strict=True)]
    sizes = [-(-sizes[0] // options["stride_h"]), -(-sizes[1] // options["stride_w"])]
    channels = weights.shape[0 if op_type == "CONV_2D" else 3]
    inputs = [source, weights, bias or draw.bias(channels, source, weights)]
    kind = "q" * source.is_quantized + source.dtype
    return draw.result(
        op_type, inputs, [batch, *sizes, channels], kind, spread=2, **options, **_activation(draw)
    )


def _image(draw, channels, kind="FLOAT32"):
    return draw.data([draw.pick(1, 2, -1), *draw.shape(2, 2), channels], kind)


@case("slice-pointwise-stride")
def strided_pointwise(draw):
    kind = draw.pick(*REAL)
    weights = _weights(draw, [5, 1, 1, 4], kind, hybrid=draw.pick(True, True, False))
    options = {"stride_h": 2, "stride_w": draw.number(1, 3), "padding": draw.pick(*Padding)}
    return convolution(draw, "CONV_2D", _image(draw, 4, kind), weights, **options)


@case("widen-pointwise-kernel")
def grouped_pointwise(draw):
    groups, depth, outputs = draw.shape(3, 3)
    weights = _weights(draw, [groups * outputs, 1, 1, depth], "qINT8")
    count = weights.shape[0]
    weights = replace(weights, quantization=Quantization((1 / 256,) * count, (0,) * count))
    source = _image(draw, groups * depth, draw.pick(*REAL))
    options = {"stride_w": draw.number(1, 2), "padding": draw.pick(*Padding)}
    return convolution(draw, "CONV_2D", source, weights, **options)


@case("split-grouped-conv")
def grouped_with_runtime_weights(draw):
    groups, depth, outputs = draw.shape(3, 3)
    weights = draw.data([groups * outputs, 2, 3, depth])
    return convolution(draw, "CONV_2D", _image(draw, groups * depth), weights)


def _depthwise(draw, taps, is_misstated):
    kind, multiplier = draw.pick(*REAL), draw.number(2, 3)
    weights = _weights(draw, [1, taps, taps, 3 * multiplier], kind)
    if kind == "FLOAT32" and draw.pick(True, False):
        weights = draw.data([1, 3, 3, 3 * multiplier])
    stated = 0 if is_misstated else multiplier
    source = _image(draw, 3, kind)
    return convolution(draw, "DEPTHWISE_CONV_2D", source, weights, depth_multiplier=stated)


@case("restate-depth-multiplier")
def misstated_multiplier(draw):
    return _depthwise(draw, 3, is_misstated=True)


@case("repeat-depthwise-channels")
def pointwise_multiplier(draw):
    return _depthwise(draw, 1, is_misstated=False)


@case("add-bias-after")
def runtime_bias(draw):
    bias, op_type = draw.data([4]), draw.pick("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    if op_type == "FULLY_CONNECTED":
        inputs = [draw.data([3, 5]), draw.pick(draw.weights, draw.data)([4, 5]), bias]
        return draw.op(op_type, inputs, [3, 4], **_activation(draw))
    weights = draw.weights([4 if op_type == "CONV_2D" else 1, 3, 3, 4])
    options = {} if op_type == "CONV_2D" else {"depth_multiplier": 1}
    return convolution(draw, op_type, _image(draw, 4), weights, bias=bias, **options)


@case("unfuse-activation")
def transpose_conv_activation(draw):
    kind, size = draw.pick(*REAL), 2 * draw.number(1, 3)
    shape = [1, 2 * size, 2 * size, 4]
    inputs = [
        draw.ints(shape),
        _weights(draw, [4, 3, 3, 3], kind),
        draw.data([1, size, size, 3], kind),
    ]
    options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": draw.pick(*CLAMPS)}
    return draw.result("TRANSPOSE_CONV", inputs, shape, kind, version=4, **options)


@case("crop-transpose-conv")
def transpose_conv_of_odd_size(draw):
    kind, stride, sizes = draw.pick(*REAL), draw.number(2, 3), [draw.pick(3, 5), draw.number(2, 5)]
    source = draw.data([draw.pick(1, 2), *sizes, 3], kind)
    weights = _weights(draw, [4, 3, draw.number(1, 4), 3], kind)
    shape = [source.shape[0], *(stride * size - draw.pick(0, 0, 1) for size in sizes), 4]
    inputs = [draw.ints(shape), weights, source, draw.bias(4, source, weights)]
    return draw.result(
        "TRANSPOSE_CONV", inputs, shape, kind, stride_h=stride, stride_w=stride, version=3
    )


@case("prevent-layer-merge")
def scaled_output_of_layer(draw):
    layer = convolution(draw, "CONV_2D", _image(draw, 4), draw.weights([4, 3, 3, 4]))
    factor = _weights(draw, draw.pick([4], [1, 1, 1, 4], [1]), "FLOAT32")
    inputs = [layer, factor][:: draw.pick(1, -1)]
    shape = layer.shape_signature or layer.shape
    scaled = draw.op(draw.pick("ADD", "MUL"), inputs, shape, **_activation(draw))
    if draw.pick(True, False):
        return [layer, scaled]
    return [scaled, convolution(draw, "CONV_2D", scaled, draw.weights([4, 1, 1, 4]))]


@case("prevent-layer-merge")
def padded_pool(draw):
    source = _image(draw, 4)
    batch, height, width, _ = source.shape_signature or source.shape
    paddings = draw.ints([(0, 0), (1, 1), (1, 1), (0, 0)])
    padded = draw.op("PAD", [source, paddings], [batch, height + 2, width + 2, 4])
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    op_type = draw.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
    return draw.op(op_type, [padded], [batch, height, width, 4], padding=Padding.VALID, **window)


@case("expand-l2-pool")
def l2_pool(draw):
    source = _image(draw, 3)
    batch, height, width, _ = source.shape_signature or source.shape
    window = {"filter_height": draw.number(1, 3), "filter_width": 2, "stride_h": 2, "stride_w": 1}
    shape = [batch, (height + 1) // 2, width, 3]
    return draw.op("L2_POOL_2D", [source], shape, **window, **_activation(draw))


@case("expand-response-normalization")
def response_normalization(draw):
    options = {"radius": draw.number(0, 5), "bias": draw.pick(1.0, 2.0), "alpha": 0.5}
    source = _image(draw, draw.number(2, 9))
    return draw.op("LOCAL_RESPONSE_NORMALIZATION", [source], beta=draw.pick(0.5, 0.75), **options)


@case("dilate-convolution")
def convolution_in_batches(draw):
    kind, blocks = draw.pick(*REAL), [draw.number(2, 3), draw.number(1, 3)]
    sizes = [draw.number(7, 10) for _ in blocks]
    paddings, crops = [], []
    for size, block in zip(sizes, blocks, strict=True):
        margin = draw.pick(block, block, 0, 1)
        extra = -(size + 2 * margin) % block
        paddings.append((margin, margin + extra))
        crops.append((draw.pick(0, 0, 1), extra))
    batches = to_batches(draw, draw.data([draw.pick(1, 2, -1), *sizes, 3], kind), blocks, paddings)
    op_type, padding = draw.pick("CONV_2D", "DEPTHWISE_CONV_2D"), draw.pick(*Padding)
    weights = _weights(draw, [4 if op_type == "CONV_2D" else 1, 3, draw.pick(2, 3), 3], kind)
    options = {} if op_type == "CONV_2D" else {"depth_multiplier": 1}
    result = convolution(draw, op_type, batches, weights, padding=padding, **options)
    return from_batches(draw, result, blocks, crops)


@case("dilate-convolution")
def sequence_convolution_in_batches(draw):
    kind, block, size = draw.pick(*REAL), draw.number(2, 4), draw.number(9, 14)
    margin, batch = draw.pick(block, 0, 1), draw.pick(1, 2, -1)
    extra = -(size + 2 * margin) % block
    source = draw.data([batch, size, 3], kind)
    batches = to_batches(draw, source, [block], [(margin, margin + extra)])
    count, width, _ = batches.shape_signature or batches.shape
    image = draw.op("EXPAND_DIMS", [batches, draw.ints(-3)], [count, 1, width, 3])
    weights = _weights(draw, [4, 1, draw.pick(2, 3), 3], kind)
    result = convolution(draw, "CONV_2D", image, weights, padding=draw.pick(*Padding))
    shape = [count, *result.shape[2:]]
    sequence = draw.op("RESHAPE", [result, draw.ints(shape)], shape)
    return from_batches(draw, sequence, [block], [(0, extra)])


@case("fold-zero-product")
def product_of_zeros(draw):
    rows = draw.shape(1, 2)
    source = draw.constant(np.zeros([*rows, 4]))
    weights = _weights(draw, [5, 4], "FLOAT32", hybrid=draw.pick(True, False))
    inputs = [source, weights, draw.pick(None, draw.weights([5]), draw.weights([5]))]
    state = draw.op("FULLY_CONNECTED", inputs, [*rows, 5], keep_num_dims=True, **_activation(draw))
    return draw.op("ADD", [draw.data([*rows, 5]), state])


def sparse(dense, order, blocks, compressed):
    """`blocks` maps axes to block sizes; `compressed` says of each level whether it is CSR."""
    split = [
        (size // blocks.get(axis, 1), blocks.get(axis, 1)) for axis, size in enumerate(dense.shape)
    ]
    places = [*range(0, 2 * dense.rank, 2), *(2 * axis + 1 for axis in blocks)]
    rest = [place for place in range(2 * dense.rank) if place not in places]
    tree = dense.values().reshape(np.ravel(split)).transpose([places[n] for n in order] + rest)
    nodes, levels = [tree], []
    for size, is_compressed in zip(tree.shape, compressed, strict=False):
        kept = [[n for n in range(size) if node[n].any() or not is_compressed] for node in nodes]
        segments = np.cumsum([0, *map(len, kept)], dtype=np.int32)
        indices = np.concatenate(kept).astype(np.int32)
        levels.append(
            SparseDimension(0, segments, indices) if is_compressed else SparseDimension(size)
        )
        nodes = [node[n] for node, children in zip(nodes, kept, strict=True) for n in children]
    sparsity = Sparsity(tuple(order), tuple(blocks), tuple(levels))
    return replace(dense, data=memoryview(np.array(nodes).tobytes()), sparsity=sparsity)


def pruned(draw, shape, dtype, scales=None):
    values = draw.rng.integers(-99, 99, shape) * (draw.rng.random(shape) < 0.3)
    values.flat[0] = 1
    return draw.constant(values, dtype, scales)


@case("fold-densify")
def densify(draw):
    shape, kind = [2 * size for size in draw.shape()], draw.pick(*REAL, "FLOAT16")
    dense = pruned(draw, shape, kind.removeprefix("q"), draw.scales(kind))
    blocks = {axis: 2 for axis in range(len(shape)) if draw.pick(True, False)}
    levels = len(shape) + len(blocks)
    order = [*draw.rng.permutation(len(shape)).tolist(), *range(len(shape), levels)]
    compressed = [draw.pick(True, False) for _ in shape] + [False] * len(blocks)
    values = draw.op("DENSIFY", [sparse(dense, order, blocks, compressed)])
    if kind != "FLOAT32":
        values = draw.result("DEQUANTIZE", [values], shape, "FLOAT32")
    return draw.op("MUL", [draw.data(shape), values])


@case("densify-weights")
def sparse_fully_connected(draw):
    units, depth = draw.number(2, 6), 4 * draw.number(2, 4)
    blocks = draw.pick({}, {1: 4})
    levels = 2 + len(blocks)
    weights = sparse(
        pruned(draw, [units, depth], "FLOAT32"),
        range(levels),
        blocks,
        [False, True, False][:levels],
    )
    inputs = [draw.data([2, depth]), weights, draw.weights([units])]
    return draw.op("FULLY_CONNECTED", inputs, [2, units], version=8)


@case("spectrum-to-matmul")
def spectrum(draw):
    frames, width, length = draw.pick(1, 3, -1), draw.number(12, 20), draw.pick(8, 16, 32)
    inputs = [draw.data([frames, 1, width]), draw.ints([1, length])]
    shape = [frames, length // 2 + 1]
    bins = draw.result("RFFT2D", inputs, [frames, 1, shape[1]], "COMPLEX64")
    flat = draw.op("RESHAPE", [bins, draw.ints(shape)], shape)
    return draw.result("COMPLEX_ABS", [flat], shape, "FLOAT32")
