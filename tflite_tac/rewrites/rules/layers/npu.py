"""Forms for the convolutions, pools and resizes that Qualcomm's NPU gets wrong."""

import math

import numpy as np

from tflite_tac.analysis.dims import dims, fixed, with_size
from tflite_tac.graph import Op, Padding, Tensor
from tflite_tac.graph.ops import POOLS
from tflite_tac.hardware.litert.qualcomm.windows import (
    dilations_of,
    padding_of,
    remainders_of,
    strides_of,
    window_of,
)
from tflite_tac.rewrites.emit.basics import clone_op, filled, float_input
from tflite_tac.rewrites.emit.slices import AxisSlice, sliced
from tflite_tac.rewrites.emit.weights import fp16_source, rearranged
from tflite_tac.rewrites.engine.builder import Builder, Declined, check_size, operands, values_of
from tflite_tac.rewrites.engine.rule import rule

_SAFE_CHANNELS = 8


@rule("pool-to-depthwise", "AVERAGE_POOL_2D", mends="npu-average-pool")
def pool_to_depthwise(op: Op, build: Builder) -> Tensor:
    """AVERAGE_POOL_2D becomes DEPTHWISE_CONV_2D, and a MUL that makes up for the padding."""
    source, shape, window = float_input(op), dims(op.outputs[0]), window_of(op)
    shares = []
    for axis, taps, stride, padding in zip(
        (1, 2), window, strides_of(op), padding_of(op), strict=True
    ):
        size, count = fixed(dims(source)[axis], shape[axis])
        firsts = stride * np.arange(count) - padding // 2
        shares.append(taps / (np.minimum(firsts + taps, size) - np.maximum(firsts, 0)))
    weights = filled(build, 1 / math.prod(window), source, (1, *window, shape[3]))
    inputs = [source, weights, filled(build, 0, source, shape[3:])]
    steps = {name: op.options[name] for name in ("stride_h", "stride_w", "padding")}
    sums = build.op("DEPTHWISE_CONV_2D", inputs, shape, depth_multiplier=1, **steps)
    factors = build.constant(np.outer(*shares)[None, :, :, None])
    return build.op("MUL", [sums, factors], shape, fused_activation_function=op.activation)


@rule("crop-before-pool", POOLS, mends="npu-pool-remainder")
def crop_before_pool(op: Op, build: Builder) -> Tensor:
    """The rows and columns that no window of a pool reaches are sliced off."""
    (source,) = operands(op, 1)
    if not any(remainders := remainders_of(op)):
        raise Declined("its windows reach every pixel")
    cuts = [AxisSlice(size) for size in dims(source)]
    for axis, size, left in zip((1, 2), fixed(*dims(source)[1:3]), remainders, strict=True):
        cuts[axis] = AxisSlice(size, 0, size - left)
    return clone_op(op, build, [sliced(build, source, cuts)])


@rule("pad-input-channels", "CONV_2D", mends="npu-narrow-convolution")
def pad_input_channels(op: Op, build: Builder) -> Tensor:
    """The input and the weights of a float CONV_2D are padded with zeros to 8 channels."""
    source, weights = float_input(op), operands(op, 2)[1]
    if weights.dtype != "FLOAT32" or not dims(source)[3] == weights.shape[3] < _SAFE_CHANNELS:
        raise Declined("its weights are quantized or grouped, or it has channels enough")
    # In front, since channels that are added at the end may hold garbage.
    edges = build.ints([[0, 0]] * 3 + [[_SAFE_CHANNELS - weights.shape[3], 0]])
    padded = (
        build.op("PAD", [each, edges], with_size(dims(each), 3, _SAFE_CHANNELS))
        for each in (source, weights)
    )
    return clone_op(op, build, [*padded, *op.inputs[2:]])


@rule("pad-beforehand", "CONV_2D", mends="npu-padded-row")
def pad_beforehand(op: Op, build: Builder) -> Tensor:
    """The padding of a float CONV_2D becomes a PAD."""
    source = float_input(op)
    fixed(*dims(source)[1:3])
    if not any(amounts := padding_of(op)):
        raise Declined("it does not pad")
    edges = [[0, 0], *([amount // 2, (amount + 1) // 2] for amount in amounts), [0, 0]]
    shape = [size + sum(edge) for size, edge in zip(dims(source), edges, strict=True)]
    padded = build.op("PAD", [source, build.ints(edges)], shape)
    return clone_op(op, build, [padded, *op.inputs[1:]], padding=Padding.VALID)


@rule("dilate-weights", "DEPTHWISE_CONV_2D", mends="npu-long-depthwise")
def dilate_weights(op: Op, build: Builder) -> Tensor:
    """A float DEPTHWISE_CONV_2D has zeros between its weights, in place of a dilation."""
    source, weights, (down, across) = float_input(op), operands(op, 2)[1], dilations_of(op)
    if weights.dtype != "FLOAT32" or max(down, across) == 1:
        raise Declined("its weights are quantized, or it has no dilation")
    values = values_of(fp16_source(build, weights))
    _, height, width, channels = values.shape
    shape = 1, (height - 1) * down + 1, (width - 1) * across + 1, channels
    check_size(math.prod(shape) * values.itemsize)
    spread = np.zeros(shape, values.dtype)
    spread[:, ::down, ::across] = values
    inputs = [source, rearranged(build, weights, spread), *op.inputs[2:]]
    return clone_op(op, build, inputs, dilation_h_factor=1, dilation_w_factor=1)


@rule(
    "stride-by-slice", "DEPTHWISE_CONV_2D MAX_POOL_2D", mends="npu-strided-depthwise npu-max-pool"
)
def stride_by_slice(op: Op, build: Builder) -> Tensor:
    """A window moves by one pixel, and a STRIDED_SLICE keeps the results that its strides gave."""
    (source,), shape = operands(op, 1), dims(op.outputs[0])
    if strides_of(op) == (1, 1):
        raise Declined("it has no stride")
    is_padded, cuts = op.options["padding"] == Padding.SAME, [AxisSlice(size) for size in shape]
    for axis, taps, stride, gap, padding in zip(
        (1, 2), window_of(op), strides_of(op), dilations_of(op), padding_of(op), strict=True
    ):
        (size, count), reach = fixed(dims(source)[axis], shape[axis]), (taps - 1) * gap
        whole, first = (size, reach // 2 - padding // 2) if is_padded else (size - reach, 0)
        cuts[axis] = AxisSlice(whole, first, first + (count - 1) * stride + 1, stride)
    dense = clone_op(op, build, op.inputs, [cut.size for cut in cuts], stride_h=1, stride_w=1)
    return sliced(build, dense, cuts)


@rule("nearest-to-gather", "RESIZE_NEAREST_NEIGHBOR", mends="npu-nearest-tie")
def nearest_to_gather(op: Op, build: Builder) -> Tensor:
    """RESIZE_NEAREST_NEIGHBOR becomes a GATHER of the rows, and one of the columns."""
    (result,), (output,) = operands(op, 1), op.outputs
    if result.quantization != output.quantization:
        raise Declined("its output has another scale")
    corners, centres = (op.options.get(name) for name in ("align_corners", "half_pixel_centers"))
    for axis in (1, 2):
        old, new = fixed(dims(result)[axis], dims(output)[axis])
        # The CPU's kernel works in float32, which decides the ties.
        scale = np.float32((old - 1) / (new - 1) if corners and new > 1 else old / new)
        places = (np.arange(new, dtype="f4") + np.float32(0.5 if centres else 0)) * scale
        nearest = np.floor(places.astype("f8") + (0.5 if corners else 0))
        inputs = [result, build.ints(np.minimum(nearest, old - 1))]
        result = build.op("GATHER", inputs, with_size(dims(result), axis, new), axis=axis)
    return result
