"""Pieces of graphs that the tests of several rules need."""

import numpy as np

from tflite_tac.graph import (
    Activation,
    Op,
    Padding,
)

MOVABLE = ("FLOAT32", "INT8", "UINT8", "INT32")
REAL = ("FLOAT32", "INT8")
CLAMPS = (Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1)
SOME_COMPARISONS = ("LESS", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")


def narrower(g, shape):
    """A shape that broadcasts to `shape`."""
    return [g.pick(size, 1) for size in shape[g.number(0, len(shape)) :]]


def binary_op(g, op_type, inputs, shape, dtype, **options):
    dtype = "BOOL" if op_type in SOME_COMPARISONS else dtype
    return g.result(op_type, inputs, shape, dtype, span=(-12, 12), **options)


def any_activation(g):
    return {"fused_activation_function": g.pick(0, *CLAMPS)}


def layer_weights(g, shape, dtype, hybrid=False):
    if dtype == "FLOAT32" and not hybrid:
        return stored_as(g, shape, g.pick("FLOAT32", "FLOAT16"))
    return g.filter(shape, largest=0.5, dtype="INT8")


def convolution(g, op_type, source, weights, *, bias=None, **options):
    options = {"stride_h": 1, "stride_w": 1, "padding": Padding.SAME, **options}
    batch, *sizes, _ = source.shape_signature or source.shape
    if options["padding"] == Padding.VALID:
        sizes = [size - taps + 1 for size, taps in zip(sizes, weights.shape[1:3], strict=True)]
    sizes = [-(-sizes[0] // options["stride_h"]), -(-sizes[1] // options["stride_w"])]
    channels = weights.shape[0 if op_type == "CONV_2D" else 3]
    inputs = [source, weights, bias or g.bias(source, weights, channels)]
    dtype = source.dtype
    return g.result(
        op_type,
        inputs,
        [batch, *sizes, channels],
        dtype,
        span=(-6, 6),
        **options,
        **any_activation(g),
    )


def any_image(g, channels, dtype="FLOAT32"):
    return g.data([g.pick(1, 2, -1), *g.shape(2), channels], dtype)


TYPES = ["FLOAT32", "INT8", "UINT8", "INT16", "INT32"]


def size_of(graph, tensor, axis, picker="STRIDED_SLICE"):
    shape = graph.tensor([tensor.rank], "INT32")
    graph.add("SHAPE", [tensor], [shape], out_type=2)
    if picker == "GATHER":
        return graph.op("GATHER", [shape, graph.ints(axis % tensor.rank)], [])
    bounds = [graph.ints([bound]) for bound in (axis, axis + 1, 1)]
    return graph.op("STRIDED_SLICE", [shape, *bounds], [], shrink_axis_mask=1)


def reshaped_to(graph, source, sizes, declared):
    sizes = [graph.ints(size) if isinstance(size, int) else size for size in sizes]
    target = graph.op("PACK", sizes, [len(sizes)], values_count=len(sizes))
    return graph.op("RESHAPE", [source, target], declared)


def heavy(g, x):
    """A convolution that is worth moving to the GPU, if `x` is an image of some size."""
    channels = x.shape[-1]
    weights = np.random.default_rng(0).normal(0, 0.05, (channels, 3, 3, channels))
    inputs = [x, g.constant(weights, "FLOAT32"), g.constant(np.zeros(channels), "FLOAT32")]
    return g.op("CONV_2D", inputs, stride_h=1, stride_w=1)


def stuck_behind(g, x):
    """An op that no rule mends, and after it one that is stranded whatever it becomes."""
    y = g.tensor(x.shape)
    g.ops.append(Op("CUSTOM", (x,), (y,), custom_code="Mine"))
    return g.op("ADD_N", [y] * 3)


def stored_as(g, shape, dtype):
    """Weights of this type. FLOAT16 ones come with their DEQUANTIZE."""
    return g.dequantized(shape) if dtype == "FLOAT16" else g.weights(shape, dtype)
