"""Convolutions, fully connected layers and means, in the forms that more devices take."""

from dataclasses import replace

import numpy as np

from tflite_tac.graph import Op, Padding, Quantization, Tensor
from tflite_tac.graph.builtin import TYPE_CODES
from tflite_tac.rewrites.builder import Builder, check_size, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, normal_axis
from tflite_tac.rewrites.idioms.pointwise import as_kernel, pointwise_conv
from tflite_tac.rewrites.rule import rule

_BIAS_TYPES = {"FLOAT32": "FLOAT32", "UINT8": "INT32", "INT8": "INT32", "INT16": "INT64"}


@rule("add-zero-bias", "CONV_2D DEPTHWISE_CONV_2D")
def add_zero_bias(op: Op, build: Builder) -> Tensor:
    """A convolution with no bias gets one of zeros."""
    if op.input(2):
        raise Declined("it has a bias")
    source, weights = operands(op, 2)
    (output,) = op.outputs
    build.append(replace(op, inputs=(source, weights, _zero_bias(op, build))))
    return output


def _zero_bias(op: Op, build: Builder) -> Tensor:
    source, weights = operands(op, 2)
    (channels,) = fixed(dims(op.outputs[0])[-1])
    check_size(8 * channels)
    dtype = _BIAS_TYPES[source.dtype]
    if op.options.get("quantized_bias_type") == TYPE_CODES["INT32"] and dtype == "INT64":
        dtype = "INT32"
    quantization = None
    if dtype != "FLOAT32" and source.quantization and weights.quantization:
        scales = np.multiply(weights.quantization.scale, source.quantization.scale[0], dtype="f4")
        quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales))
    return build.constant(np.zeros(channels), dtype, quantization)


@rule("fully-connected-to-conv", "FULLY_CONNECTED")
def fully_connected_to_conv(op: Op, build: Builder) -> Tensor:
    """FULLY_CONNECTED becomes a 1x1 CONV_2D between RESHAPEs."""
    source, weights = operands(op, 2)
    _check_conv_can_do(op, build)
    inputs = source, as_kernel(build, weights), op.input(2) or _zero_bias(op, build)
    return pointwise_conv(build, replace(op, inputs=inputs))


def _check_conv_can_do(op: Op, build: Builder) -> None:
    source, weights = operands(op, 2)
    found = weights.quantization
    if weights.sparsity or op.options.get("weights_format") or op.options.get("quant_spec"):
        raise Declined("its weights are sparse or in a special format")
    if source.dtype != op.outputs[0].dtype or (found and found.details):
        raise Declined("CONV_2D has no kernel for its types")
    types = source.dtype, weights.dtype
    if types in (("FLOAT32", "FLOAT32"), ("UINT8", "UINT8")):
        return
    if types not in (("FLOAT32", "INT8"), ("INT8", "INT8"), ("INT16", "INT8")):
        raise Declined("CONV_2D has no kernel for its types")
    if found is None or any(found.zero_point):
        raise Declined("CONV_2D needs INT8 weights to be symmetric")
    build.lossy("the two kernels round differently")


@rule("mean-to-average-pool", "MEAN")
def mean_to_average_pool(op: Op, build: Builder) -> Tensor:
    """MEAN over the height and width of an image becomes AVERAGE_POOL_2D."""
    source, axes = operands(op, 2)
    (output,) = op.outputs
    if source.rank != 4 or {normal_axis(axis, 4) for axis in ints_of(axes)} != {1, 2}:
        raise Declined("it is not over axes 1 and 2 of a rank-4 tensor")
    if source.dtype != "FLOAT32":
        if not source.is_quantized or _rescales(op):
            raise Declined("AVERAGE_POOL_2D needs floats, or one quantization in and out")
        build.lossy("the two kernels round differently")
    batch, height, width, channels = dims(source)
    fixed(height, width)
    pooled = build.op(
        "AVERAGE_POOL_2D",
        [source],
        (batch, 1, 1, channels),
        padding=Padding.VALID,
        stride_h=1,
        stride_w=1,
        filter_height=height,
        filter_width=width,
    )
    return build.reshape(pooled, dims(output))


@rule("mean-then-requantize", "MEAN", lossy=True)
def mean_then_requantize(op: Op, build: Builder) -> Tensor:
    """A quantized MEAN keeps its input's scale, and a QUANTIZE follows."""
    (source,) = operands(op, 1)
    (output,) = op.outputs
    if not _rescales(op):
        raise Declined("it does not change the scale")
    mean = build.tensor(dims(output), source)
    build.append(replace(op, outputs=(mean,)))
    return build.op("QUANTIZE", [mean], dims(output), like=output)


def _rescales(op: Op) -> bool:
    before, after = operands(op, 1)[0].quantization, op.outputs[0].quantization
    if before is None or after is None:
        return False
    return (before.scale, before.zero_point) != (after.scale, after.zero_point)
