"""Convolutions in forms that the GPU refuses or gets wrong."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graphs import STRIDE_1, RandomGraph
from tests.graphs.parts import (
    REAL,
    TYPES,
    any_activation,
    any_image,
    convolution,
    layer_weights,
)
from tests.rewrites.cases import (
    IMAGE,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    rewritten,
)
from tflite_tac.graph import (
    Padding,
    Quantization,
    constant,
)
from tflite_tac.serde.new_model import model_bytes


@fires("slice-pointwise-stride")
def test_strided_pointwise(g):
    dtype = g.pick(*REAL)
    weights = layer_weights(g, [5, 1, 1, 4], dtype, hybrid=g.pick(True, True, False))
    options = {"stride_h": 2, "stride_w": g.number(1, 3), "padding": g.pick(*Padding)}
    return convolution(g, "CONV_2D", any_image(g, 4, dtype), weights, **options)


@fires("widen-pointwise-kernel")
def test_grouped_pointwise(g):
    groups, depth, outputs = g.shape(3)
    weights = layer_weights(g, [groups * outputs, 1, 1, depth], "INT8")
    count = weights.shape[0]
    weights = replace(weights, quantization=Quantization((1 / 256,) * count, (0,) * count))
    source = any_image(g, groups * depth, g.pick(*REAL))
    options = {"stride_w": g.number(1, 2), "padding": g.pick(*Padding)}
    return convolution(g, "CONV_2D", source, weights, **options)


@fires("split-grouped-conv")
def test_grouped_with_runtime_weights(g):
    groups, depth, outputs = g.shape(3)
    weights = g.data([groups * outputs, 2, 3, depth])
    return convolution(g, "CONV_2D", any_image(g, groups * depth), weights)


def _depthwise(g, taps, is_misstated):
    dtype, multiplier = g.pick(*REAL), g.number(2, 3)
    weights = layer_weights(g, [1, taps, taps, 3 * multiplier], dtype)
    if dtype == "FLOAT32" and g.pick(True, False):
        weights = g.data([1, 3, 3, 3 * multiplier])
    stated = 0 if is_misstated else multiplier
    source = any_image(g, 3, dtype)
    return convolution(g, "DEPTHWISE_CONV_2D", source, weights, depth_multiplier=stated)


@fires("restate-depth-multiplier")
def test_misstated_multiplier(g):
    return _depthwise(g, 3, is_misstated=True)


@fires("repeat-depthwise-channels")
def test_pointwise_multiplier(g):
    return _depthwise(g, 1, is_misstated=False)


@fires("add-bias-after")
def test_runtime_bias(g):
    bias, op_type = g.data([4]), g.pick("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    if op_type == "FULLY_CONNECTED":
        inputs = [g.data([3, 5]), g.pick(g.weights, g.data)([4, 5]), bias]
        return g.op(op_type, inputs, [3, 4], **any_activation(g))
    weights = g.weights([4 if op_type == "CONV_2D" else 1, 3, 3, 4])
    options = {} if op_type == "CONV_2D" else {"depth_multiplier": 1}
    return convolution(g, op_type, any_image(g, 4), weights, bias=bias, **options)


@fires("crop-transpose-conv")
def test_transpose_conv_of_odd_size(g):
    dtype, stride, sizes = g.pick(*REAL), g.number(2, 3), [g.pick(3, 5), g.number(2, 5)]
    source = g.data([g.pick(1, 2), *sizes, 3], dtype)
    weights = layer_weights(g, [4, 3, g.number(1, 4), 3], dtype)
    shape = [source.shape[0], *(stride * size - g.pick(0, 0, 1) for size in sizes), 4]
    inputs = [g.ints(shape), weights, source, g.bias(source, weights, 4)]
    return g.result(
        "TRANSPOSE_CONV", inputs, shape, dtype, stride_h=stride, stride_w=stride, version=3
    )


def convolutions(seed, dtype, with_zeros):
    g = RandomGraph(np.random.default_rng(seed), dtype)
    shape = g.shape(4)
    source, depth = g.data(shape), shape[3]
    full = [source, g.filter([5, 3, 3, depth], 0), None]
    depthwise = [source, g.filter([1, 3, 3, depth], 3)]
    for inputs, count in ((full, 5), (depthwise, depth)) if with_zeros else ():
        bias = g.bias(source, inputs[1], count)
        inputs[2:] = [replace(bias, data=memoryview(bytes(bias.nbytes)))]
    return g.model(
        g.result("CONV_2D", full, [*shape[:3], 5], name="full", **STRIDE_1),
        g.result(
            "DEPTHWISE_CONV_2D", depthwise, shape, name="depthwise", depth_multiplier=1, **STRIDE_1
        ),
    )


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_zero_bias(runtime, dtype):
    for seed in range(4):
        result = rewritten(convolutions(seed, dtype, with_zeros=False), rule="add-zero-bias")
        assert all(op.input(2) for op in result.subgraph.ops)
        # The CPU can't always run a convolution with no bias, so one with zeros stands in for it.
        result.before = model_bytes(convolutions(seed, dtype, with_zeros=True))
        result.verify(runtime)


def with_zeros_as_bias(model):
    (subgraph,) = model.subgraphs
    (op,) = subgraph.ops
    op = replace(op, inputs=(*op.inputs, constant(np.zeros(3), "FLOAT32")))
    return replace(model, subgraphs=(replace(subgraph, ops=(op,)),))


# On some processors, the CPU's kernel crashes without a bias.
@fires("add-zero-bias", gpu=False, stand_in=with_zeros_as_bias)
def test_depthwise_without_a_bias(g):
    inputs = [any_image(g, 3, "FLOAT32"), g.filter([1, 3, 3, 3], 3, dtype="FLOAT32")]
    return g.op("DEPTHWISE_CONV_2D", inputs, depth_multiplier=1, **STRIDE_1)


test_the_rule_declines = declines_ops(
    ("slice-pointwise-stride", "no 1x1", "CONV_2D", [IMAGE, (2, 3, 3, 2), (2,)], IMAGE, STRIDE_1),
    ("widen-pointwise-kernel", "INT8", "CONV_2D", [IMAGE, (2, 1, 1, 1), (2,)], IMAGE, STRIDE_1),
    ("split-grouped-conv", "not grouped", "CONV_2D", [IMAGE, (2, 1, 1, 2), (2,)], IMAGE, STRIDE_1),
    ("restate-depth-multiplier", "already", "DEPTHWISE_CONV_2D",
     [IMAGE, (1, 1, 1, 2)], IMAGE, {**STRIDE_1, "depth_multiplier": 1}),
    ("repeat-depthwise-channels", "is 1", "DEPTHWISE_CONV_2D",
     [IMAGE, (1, 1, 1, 2)], IMAGE, STRIDE_1),
    ("crop-transpose-conv", "not SAME", "TRANSPOSE_CONV",
     [list(IMAGE), (2, 1, 1, 2), IMAGE], IMAGE, {**STRIDE_1, "padding": 1}),
    ("add-bias-after", "constant", "CONV_2D", [IMAGE, (2, 1, 1, 2), [1.0, 2.0]], IMAGE, STRIDE_1),
    ("add-zero-bias", "has a bias", "CONV_2D", [IMAGE, (2, 1, 1, 2), (2,)], IMAGE, STRIDE_1),
)  # fmt: skip
