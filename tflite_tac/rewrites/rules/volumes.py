"""Convolutions over three spatial axes, whose tensors have rank 5 by nature."""

from tflite_tac.graph import Op, Padding, Tensor
from tflite_tac.rewrites.builder import Builder, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, merged, with_size
from tflite_tac.rewrites.idioms.basics import filled
from tflite_tac.rewrites.idioms.cuts import sliced_along
from tflite_tac.rewrites.idioms.margins import halves, padded
from tflite_tac.rewrites.idioms.weights import reshaped, transposed
from tflite_tac.rewrites.rule import rule

_SHARED_OPTIONS = (
    *("padding", "fused_activation_function"),
    *("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"),
)


@rule("conv-3d-to-2d", "CONV_3D")
def conv_3d_to_2d(op: Op, build: Builder) -> Tensor:
    """CONV_3D becomes CONV_2D on a batch of frames, with each window's frames as channels."""
    source, weights = operands(op, 2)
    (output,) = op.outputs
    if any(tensor.dtype != "FLOAT32" for tensor in op.tensors):
        raise Declined("it is not FLOAT32 throughout")
    batch, depth, height, width, channels = dims(source)
    taps, rows, columns, _, filters = fixed(*dims(weights))
    fixed(depth, height, width, channels)
    frames = build.reshape(source, (batch, depth, height * width, channels))
    windows = _windows(op, build, frames, taps)
    count = merged(dims(windows)[:2])
    kernel = transposed(build, weights, (4, 1, 2, 0, 3))
    inputs = [
        build.reshape(windows, (count, height, width, taps * channels)),
        reshaped(build, kernel, (filters, rows, columns, taps * channels)),
        op.input(2) or filled(build, 0, output, [filters]),
    ]
    options = {name: op.options[name] for name in _SHARED_OPTIONS}
    result = build.op("CONV_2D", inputs, (count, *dims(output)[2:]), **options)
    return build.reshape(result, dims(output))


def _windows(op: Op, build: Builder, frames: Tensor, taps: int) -> Tensor:
    """For each frame of the output, those that it reads, joined along the channels."""
    stride, dilation = op.options["stride_d"], op.options["dilation_d_factor"]
    if min(stride, dilation, taps) < 1:
        raise Declined("a stride, dilation or window is below 1")
    depth, reach = frames.shape[1], (taps - 1) * dilation
    starts = depth if op.options["padding"] == Padding.SAME else depth - reach
    span = (starts - 1) // stride * stride + 1
    frames = padded(build, frames, [halves(max(span + reach - depth, 0))], first=1)
    parts = [
        sliced_along(build, frames, 1, first, first + span, stride)
        for first in range(0, reach + 1, dilation)
    ]
    if taps == 1:
        return parts[0]
    shape = dims(parts[0])
    return build.op("CONCATENATION", parts, with_size(shape, 3, taps * shape[3]), axis=3)
