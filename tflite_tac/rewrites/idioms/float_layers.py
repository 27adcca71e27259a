"""Quantized layers in float, with weights that stay small where that is safe.

Weights stay quantized behind a DEQUANTIZE, which makes them a runtime input of the layer. LiteRT's
GPU gets that right only for weights of rank 4, and only in the layers that `_keeps_weights` names.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, check_size, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.idioms.pointwise import as_kernel, pointwise_conv
from tflite_tac.rewrites.idioms.weights import at_rank, quantized_at_rank_4

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")

# Fewer weights are not worth an op of their own.
_MIN_KEPT_WEIGHTS = 1024
_ONLY_WHEN_QUANTIZED = {"quantized_bias_type": 0, "asymmetric_quantize_inputs": False}


def layer_in_float(op: Op, build: Builder, as_float: Callable[[Builder, Tensor], Tensor]) -> Tensor:
    """Append the layer, with `as_float` applied to each operand, and return its float result."""
    if op.options.get("weights_format") or op.options.get("quant_spec"):
        raise Declined("its weights are in a special format")
    kept = _keeps_weights(op)
    inputs = list(op.inputs)
    # TRANSPOSE_CONV takes the shape of its output first.
    for position in range(op.type == "TRANSPOSE_CONV", len(inputs)):
        if tensor := inputs[position]:
            is_kept = kept and position == 1
            inputs[position] = _dequantize(op, build) if is_kept else as_float(build, tensor)
    result = build.tensor(dims(op.outputs[0]), op.outputs[0], "FLOAT32")
    reset = {name: value for name, value in _ONLY_WHEN_QUANTIZED.items() if name in op.options}
    op = replace(op, inputs=tuple(inputs), outputs=(result,), options=op.options.changed(**reset))
    if kept and op.type == "FULLY_CONNECTED":
        return _as_conv(op, build)
    if kept and op.type == "BATCH_MATMUL":
        return _matmul_at_rank_4(op, build)
    build.append(op)
    return result


def _as_conv(op: Op, build: Builder) -> Tensor:
    source, kernel = operands(op, 2)
    check_size(4 * kernel.shape[0])
    bias = op.input(2) or build.constant(np.zeros(kernel.shape[0]), "FLOAT32")
    return pointwise_conv(build, replace(op, inputs=(source, kernel, bias)))


def _matmul_at_rank_4(op: Op, build: Builder) -> Tensor:
    left, right = operands(op, 2)
    shape = dims(op.outputs[0])
    product = build.tensor((1,) * (4 - len(shape)) + shape, left)
    build.append(replace(op, inputs=(at_rank(build, left, 4), right), outputs=(product,)))
    return build.reshape(product, shape)


def _keeps_weights(op: Op) -> bool:
    source, weights = operands(op, 2)
    found = weights.quantization
    if weights.data is None or weights.sparsity or found is None or found.details:
        return False
    if weights.dtype not in ("INT8", "UINT8") or weights.elements < _MIN_KEPT_WEIGHTS:
        return False
    if op.type in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        # Neither groups nor a depth multiplier.
        return source.shape[3] == weights.shape[3]
    return op.type != "TRANSPOSE_CONV" and weights.rank <= 4


def _dequantize(op: Op, build: Builder) -> Tensor:
    _, weights = operands(op, 2)
    stored = (
        as_kernel(build, weights) if op.type == "FULLY_CONNECTED" else quantized_at_rank_4(weights)
    )
    return build.op("DEQUANTIZE", [stored], stored.shape, dtype="FLOAT32")
