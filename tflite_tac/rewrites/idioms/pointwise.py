"""A fully connected layer, as a convolution with a window of 1x1."""

from dataclasses import replace

from tflite_tac.graph import Op, Padding, Tensor
from tflite_tac.rewrites.builder import Builder, operands
from tflite_tac.rewrites.dims import dims, fixed, merged
from tflite_tac.rewrites.idioms.weights import reshaped


def as_kernel(build: Builder, weights: Tensor) -> Tensor:
    channels, depth = fixed(*dims(weights))
    shape = (channels, 1, 1, depth)
    if weights.data is None:
        return reshaped(build, weights, shape)
    # Axis 0 stays axis 0, so scales for each channel stay right.
    return replace(weights, shape=shape, shape_signature=(), origin=None)


def pointwise_conv(build: Builder, op: Op) -> Tensor:
    """The result of a FULLY_CONNECTED that has a bias, and weights from `as_kernel`."""
    source, kernel, bias = operands(op, 3)
    (output,) = op.outputs
    channels, _, _, depth = kernel.shape
    rows = merged(dims(output)[:-1])
    # A hybrid kernel picks one scale for each batch entry, as FULLY_CONNECTED does for each row.
    is_hybrid = source.dtype == "FLOAT32" != kernel.dtype
    layout = (rows, 1, 1) if is_hybrid else (1, 1, rows)
    result = build.op(
        "CONV_2D",
        [build.reshape(source, (*layout, depth)), kernel, bias],
        (*layout, channels),
        like=output,
        padding=Padding.VALID,
        stride_h=1,
        stride_w=1,
        fused_activation_function=op.options.get("fused_activation_function", 0),
        quantized_bias_type=op.options.get("quantized_bias_type", 0),
    )
    return build.reshape(result, dims(output))
