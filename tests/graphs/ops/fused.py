"""Custom ops and composites that the GPU runs as one kernel."""

import struct

import numpy as np
from flatbuffers import flexbuffers

from tests.graphs.ops.makers import (
    FLOAT,
    Unfit,
    maker,
    partner,
)
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.ops import CUSTOM_NORMS, ROTARY_EMBEDDINGS, group

_SAME = 1


def fused(g, key, inputs, output, attributes, body=None):
    """Add a custom op or a composite. Without a `body`, the CPU computes something else."""
    kind, name = key.split(":")
    data = bytes(flexbuffers.Dumps(attributes))
    if kind == "custom":
        return g.custom(name, inputs, [output], data)
    graph = GraphBuilder(f"{name}.impl_{len(g.callees)}")
    arguments = [graph.input(tensor.shape, tensor.dtype) for tensor in inputs]
    result = body(graph, *arguments) if body else graph.op("ABS", arguments[:1])
    g.callees.append(graph.subgraph(result))
    options = {"decomposition_subgraph_index": len(g.callees), "composite_attributes": data}
    return g.writing("STABLEHLO_COMPOSITE", inputs, [output], name=name, **options)


def _mean(graph, x):
    return graph.op("MEAN", [x, graph.ints([-1])], (*x.shape[:-1], 1), keep_dims=True)


def rms_norm(graph, x, scale):
    variance = graph.op("ADD", [_mean(graph, graph.op("SQUARE", [x])), graph.constant(1e-3)])
    return graph.op("MUL", [graph.op("MUL", [x, graph.op("RSQRT", [variance])]), scale])


def layer_norm(graph, x, scale, bias):
    return graph.op("ADD", [rms_norm(graph, graph.op("SUB", [x, _mean(graph, x)]), scale), bias])


@maker(group(CUSTOM_NORMS, "composite:odml.group_norm"), FLOAT, (2, 3, 3, 4, 4), weight=0)
@maker("composite:odml.rms_norm composite:unknown", FLOAT, (1, 2, 3, 3, 4, 4))
def norm(g, key, x):
    is_rms = "group_norm" not in key and "LayerNorm" not in key and "GroupNorm" not in key
    shape = (1,) if g.rarely(0.1) else x.shape[-1:]
    operands = [partner(g, shape, FLOAT, 0.92) for _ in range(1 if is_rms else 2)]
    attributes = {"epsilon": 1e-3, "num_groups": 1}
    if "group_norm" in key:
        attributes |= g.pick({}, {"sub_type": 1}, {"sub_type": 1, "epsilon": None})
    body = rms_norm if is_rms else layer_norm
    return fused(g, key, [x, *operands], g.like(x), attributes, body)


def attention(graph, query, key, value, mask=None):
    def swap(x):
        shape = [x.shape[axis] for axis in (0, 2, 1, 3)]
        return graph.op("TRANSPOSE", [x, graph.ints([0, 2, 1, 3])], shape)

    query, key, value = swap(query), swap(key), swap(value)
    scores = graph.op("BATCH_MATMUL", [query, key], (*query.shape[:3], key.shape[2]), adj_y=True)
    scores = graph.op("MUL", [scores, graph.constant(0.5)])
    weights = graph.op("SOFTMAX", [graph.op("ADD", [scores, mask]) if mask else scores], beta=1.0)
    return swap(graph.op("BATCH_MATMUL", [weights, value], query.shape))


@maker("composite:odml.scaled_dot_product_attention", FLOAT, (4,), weight=0)
def scaled_attention(g, key, x):
    batch, queries, heads, channels = x.shape
    keys = g.size()
    inputs = [x, *(g.data((batch, keys, heads, channels), FLOAT) for _ in "kv")]
    if g.chance(0.5):
        inputs.append(partner(g, (1, 1, queries, g.pick(keys, keys, 1)), FLOAT))
    return fused(g, key, inputs, g.like(x), {"scale": 0.5}, attention)


@maker(group(ROTARY_EMBEDDINGS, "custom:custom_call.absolute_positional_embedding"), FLOAT, (4,), 0)
def positional_embedding(g, key, x):
    if x.shape[3] % 8:
        raise Unfit
    positions = g.data((x.shape[0], 1, x.shape[2] + g.chance(0.2), 1), FLOAT)
    return fused(g, key, [x, positions], g.like(x), {})


@maker("custom:custom_call.PixelShuffle", FLOAT, (4,), weight=0)
def pixel_shuffle(g, key, x):
    batch, height, width, channels = x.shape
    if channels % 4:
        raise Unfit
    output = g.like(x, (batch, height * 2, width * 2, channels // 4))
    return fused(g, key, [x], output, {"block_size": 2})


@maker("custom:Convolution2DTransposeBias", FLOAT, (4,), weight=0)
def transpose_conv(g, key, x):
    channels = g.size()
    operands = g.weights((channels, 2, 2, x.shape[3]), FLOAT), g.weights((channels,), FLOAT)
    output = g.like(x, (*np.multiply(x.shape[:3], (1, 2, 2)), channels))
    return g.custom(key[7:], [x, *operands], [output], struct.pack("<3i", _SAME, 2, 2))


@maker("custom:MaxPoolingWithArgmax2D custom:MaxUnpooling2D", FLOAT, (4,), weight=0)
def pool(g, key, x):
    options = struct.pack("<10i", _SAME, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    if "Unpooling" in key:
        indices = g.fed(np.zeros(x.shape), FLOAT)
        output = g.like(x, np.multiply(x.shape, (1, 2, 2, 1)))
        return g.custom(key[7:], [x, indices], [output], options)
    shape = np.ceil(np.divide(x.shape, (1, 2, 2, 1)))
    return g.custom(key[7:], [x], [g.like(x, shape), g.like(x, shape)], options)[:1]


@maker("custom:Resampler custom:Unknown", FLOAT, (4,), weight=0)
def resampler(g, key, x):
    warp = g.data((x.shape[0], g.size(), g.size(), 2), FLOAT)
    return g.custom(key[7:], [x, warp], [g.like(x, (*warp.shape[:3], x.shape[3]))], b"\0")
