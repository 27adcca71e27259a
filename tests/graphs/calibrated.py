"""Quantize a float case as a converter does: with the ranges that its own inputs give."""

from dataclasses import replace

import numpy as np

from tests.graphs.generator import LIMITS, spanning
from tests.graphs.ops.elementwise import unit_range
from tflite_tac.graph import Quantization, constant
from tflite_tac.graph.ops import LAYERS, MOVERS, POOLS, group

_KEEP_THEIR_SCALE = group(
    MOVERS,
    POOLS,
    "MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TOPK_V2",
)


def calibrated(case, dtype, run):
    """`run` takes a model and its inputs, and gives its outputs."""
    (graph,) = case.model.subgraphs
    made = tuple(tensor for op in graph.ops for tensor in op.outputs)
    values = {tensor: case.inputs[tensor.name] for tensor in graph.inputs}
    whole = replace(case.model, subgraphs=(replace(graph, outputs=made),), signatures=())
    values |= zip(made, run(whole, list(values.values())), strict=True)
    values |= {t: t.values() for t in graph.tensors if t.is_constant}
    new = {
        tensor: _quantized(tensor, dtype, scales)
        for tensor, scales in _scales(graph, values, dtype).items()
    }
    graph = replace(
        graph,
        inputs=tuple(new.get(t, t) for t in graph.inputs),
        outputs=tuple(new.get(t, t) for t in graph.outputs),
        ops=tuple(_in_integers(op, new, dtype) for op in graph.ops),
    )
    inputs = {
        t.name: _stored(case.inputs[t.name], t.dtype, t.quantization)
        for t in graph.inputs
        if t.is_quantized
    }
    model = replace(case.model, subgraphs=(graph,), signatures=())
    return replace(case, model=model, inputs=case.inputs | inputs)


def _scales(graph, values, dtype):
    alike = {tensor: [tensor] for tensor in values if tensor.dtype == "FLOAT32"}
    for op in graph.ops_of(_KEEP_THEIR_SCALE):
        joined = list(dict.fromkeys(each for t in op.tensors for each in alike.get(t, ())))
        alike |= dict.fromkeys(joined, joined)
    found = {}
    for tensor, members in alike.items():
        every = np.nan_to_num(np.concatenate([[0, 1e-3], *(values[t].ravel() for t in members)]))
        found[tensor] = spanning(dtype, *np.clip([every.min(), every.max()], -1e4, 1e4).tolist())
    for op in graph.ops_of({"LOGISTIC", "SOFTMAX", "TANH"}):
        scales = unit_range(replace(op.outputs[0], dtype=dtype), signed=op.type == "TANH")
        found |= dict.fromkeys(alike[op.outputs[0]], scales)
    return found


def _in_integers(op, new, dtype):
    inputs = [new.get(tensor, tensor) for tensor in op.inputs]
    weights, bias = op.operand("weights"), op.operand("bias")
    if op.type in LAYERS and op.type != "BATCH_MATMUL" and weights.is_constant:
        if dtype != "UINT8":
            inputs[1] = _by_channel(weights, 3 if op.type == "DEPTHWISE_CONV_2D" else 0)
        if bias:
            source = new[op.operand("input")].quantization.scale[0]
            steps = np.float32(np.multiply(inputs[1].quantization.scale, source)).tolist()
            scales = Quantization(tuple(steps), (0,) * len(steps))
            wide = "INT64" if dtype == "INT16" else "INT32"
            inputs[op.inputs.index(bias)] = _quantized(bias, wide, scales)
    return replace(op, inputs=tuple(inputs), outputs=tuple(new.get(t, t) for t in op.outputs))


def _by_channel(weights, axis):
    rows = np.moveaxis(weights.values(), axis, 0).reshape(weights.shape[axis], -1)
    steps = np.float32(np.abs(rows).max(1) / 127).tolist()
    return _quantized(weights, "INT8", Quantization(tuple(steps), (0,) * len(steps), axis))


def _quantized(tensor, dtype, scales):
    if not tensor.is_constant:
        return replace(tensor, dtype=dtype, quantization=scales)
    stored = constant(_stored(tensor.values(), dtype, scales), dtype, tensor.name)
    return replace(stored, quantization=scales)


def _stored(values, dtype, scales):
    along = [-1 if axis == scales.axis else 1 for axis in range(values.ndim)]
    steps = np.rint(values / np.reshape(scales.scale, along)) + scales.zero_point[0]
    return np.asarray(np.clip(steps, *LIMITS.get(dtype, (-(2**30), 2**30))), dtype.lower())
