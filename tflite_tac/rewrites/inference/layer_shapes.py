"""The output shapes of convolutions, matrix products and other layers."""

import math
from collections.abc import Callable

import numpy as np

from tflite_tac.graph import Padding
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.inference.call import Call, Shape, registrar

LAYER_SHAPES: dict[str, Callable[[Call], Shape | list[Shape]]] = {}
_shape_of = registrar(LAYER_SHAPES)


@_shape_of("CONV_2D DEPTHWISE_CONV_2D")
def _convolution(call: Call) -> Shape:
    weights = call.shape(1)
    channels = weights[0 if call.op.type == "CONV_2D" else 3]
    return *_windows(call, "hw", weights[1:3]), channels


@_shape_of("CONV_3D")
def _convolution_3d(call: Call) -> Shape:
    weights = call.shape(1)
    return *_windows(call, "dhw", weights[:3]), weights[4]


@_shape_of("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D")
def _pool(call: Call) -> Shape:
    window = call.option("filter_height"), call.option("filter_width")
    return *_windows(call, "hw", window), call.shape()[3]


def _windows(call: Call, letters: str, window: Shape) -> Shape:
    """The batch, then how often the window fits along each spatial axis."""
    batch, *sizes, _ = call.shape()
    counts = []
    for letter, size, width in zip(letters, sizes, window, strict=True):
        reach = (width - 1) * call.option(f"dilation_{letter}_factor", 1)
        starts = size - reach if call.option("padding") == Padding.VALID else size
        counts.append(-(-starts // call.option(f"stride_{letter}")))
    return batch, *counts


@_shape_of("FULLY_CONNECTED")
def _fully_connected(call: Call) -> Shape:
    width, depth = call.shape(1)
    if call.option("keep_num_dims"):
        return *call.shape()[:-1], width
    return exactly(math.prod(call.shape()), depth), width


@_shape_of("BATCH_MATMUL")
def _matmul(call: Call) -> Shape:
    left, right = call.all_shapes()
    rows = left[-1 if call.option("adj_x") else -2]
    columns = right[-2 if call.option("adj_y") else -1]
    return *np.broadcast_shapes(left[:-2], right[:-2]), rows, columns


@_shape_of("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(call: Call) -> Shape:
    batch, _, _, channels = call.shape()
    height, width = call.ints(1)
    return batch, height, width, channels


@_shape_of("DEPTH_TO_SPACE")
def _depth_to_space(call: Call) -> Shape:
    batch, height, width, channels = call.shape()
    block = call.option("block_size")
    return batch, height * block, width * block, exactly(channels, block**2)


@_shape_of("SPACE_TO_DEPTH")
def _space_to_depth(call: Call) -> Shape:
    batch, height, width, channels = call.shape()
    block = call.option("block_size")
    return batch, exactly(height, block), exactly(width, block), channels * block**2


@_shape_of("SPACE_TO_BATCH_ND")
def _space_to_batch(call: Call) -> Shape:
    batch, *sizes, channels = call.shape()
    axes = zip(sizes, call.ints(1), call.pairs(2), strict=True)
    sizes = [exactly(size + sum(padding), block) for size, block, padding in axes]
    return batch * math.prod(call.ints(1)), *sizes, channels


@_shape_of("BATCH_TO_SPACE_ND")
def _batch_to_space(call: Call) -> Shape:
    batch, *sizes, channels = call.shape()
    axes = zip(sizes, call.ints(1), call.pairs(2), strict=True)
    sizes = [size * block - sum(crop) for size, block, crop in axes]
    return exactly(batch, math.prod(call.ints(1))), *sizes, channels


@_shape_of("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence_lstm(call: Call) -> Shape:
    return *call.shape()[:-1], call.shape(8)[1]


@_shape_of("UNIDIRECTIONAL_SEQUENCE_RNN")
def _sequence_rnn(call: Call) -> Shape:
    return *call.shape()[:-1], call.shape(1)[0]


@_shape_of("RFFT2D")
def _fourier(call: Call) -> Shape:
    height, width = call.ints(1)
    return *call.shape()[:-2], height, width // 2 + 1


def exactly(size: int, parts: int) -> int:
    if size % parts:
        raise Declined(f"{parts} does not divide {size}")
    return size // parts
