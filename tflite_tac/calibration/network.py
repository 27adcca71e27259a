"""Build runnable networks layer by layer, in any precision, with shapes worked out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.shapes import window_count
from tflite_tac.graph import Activation, Padding, Quantization, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.tensor import NUMPY_TYPES

Window = int | tuple[int, int]

# The type of activations, the number of their steps above zero, and their zero point.
_INTEGERS = {"int8": ("INT8", 128, 0), "uint8": ("UINT8", 128, 128), "int16": ("INT16", 32768, 0)}
# No power of two, for which int16 ADD has a kernel that converted models don't use.
_ACTIVATION_RANGE = 6.0


class Network(GraphBuilder):
    """Images are NHWC. Weights are noise, scaled so that values neither vanish nor overflow."""

    def __init__(self, precision: str = "float") -> None:
        super().__init__()
        self.precision = precision
        self._random = np.random.RandomState(0)  # This generator's stream never changes.

    def source(self, *shape: int) -> Tensor:
        dtype = _INTEGERS[self.precision][0] if self.precision in _INTEGERS else "FLOAT32"
        return self.input(shape, dtype, quantization=self.spanning(_ACTIVATION_RANGE))

    def spanning(self, high: float, *, signed: bool = True) -> Quantization | None:
        """How activations from -high, or from 0, up to high are quantized."""
        if self.precision not in _INTEGERS:
            return None
        dtype, steps, zero_point = _INTEGERS[self.precision]
        if signed or dtype == "INT16":
            return Quantization((high / steps,), (zero_point,))
        return Quantization((high / steps / 2,), (zero_point - steps,))

    def conv(
        self, x: Tensor, channels: int, window: Window = 1, stride: int = 1, *, valid: bool = False
    ) -> Tensor:
        window = (window, window) if isinstance(window, int) else window
        weights = self.weights(x, (channels, *window, x.shape[3]), 0)
        shape, options = _slide(x, window, stride, valid)
        return self._activated("CONV_2D", [x, *weights], (*shape, channels), **options)

    def depthwise(
        self, x: Tensor, window: int = 3, stride: int = 1, dilation: int = 1, *, valid: bool = False
    ) -> Tensor:
        weights = self.weights(x, (1, window, window, x.shape[3]), 3)
        shape, options = _slide(x, (window, window), stride, valid)
        options |= {"depth_multiplier": 1}
        options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
        return self._activated("DEPTHWISE_CONV_2D", [x, *weights], (*shape, x.shape[3]), **options)

    def dense(self, x: Tensor, channels: int) -> Tensor:
        weights = self.weights(x, (channels, x.shape[-1]), 0)
        shape = (*x.shape[:-1], channels)
        return self._activated("FULLY_CONNECTED", [x, *weights], shape, keep_num_dims=x.rank > 2)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return self.op("BATCH_MATMUL", [left, right], (*left.shape[:-1], right.shape[-1]))

    def pool(
        self, x: Tensor, kind: str, window: int, stride: int, *, valid: bool = False
    ) -> Tensor:
        shape, options = _slide(x, (window, window), stride, valid)
        options |= {"filter_height": window, "filter_width": window}
        return self.op(f"{kind}_POOL_2D", [x], (*shape, x.shape[3]), **options)

    def mean(self, x: Tensor, *axes: int) -> Tensor:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.op("MEAN", [x, self.ints(axes)], shape, keep_dims=True)

    def concat(self, *parts: Tensor) -> Tensor:
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        return self.op("CONCATENATION", parts, shape, axis=len(shape) - 1)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.op("RESHAPE", [x, self.ints(shape)], shape)

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        return self.op("TRANSPOSE", [x, self.ints(order)], [x.shape[axis] for axis in order])

    def resize(self, x: Tensor, side: int) -> Tensor:
        shape = (x.shape[0], side, side, x.shape[3])
        return self.op("RESIZE_BILINEAR", [x, self.ints([side, side])], shape)

    def per_channel(self, op_type: str, x: Tensor) -> Tensor:
        """A binary op whose second operand is a constant, one value to a channel."""
        values = self.noise((x.shape[-1],)) / 512 + 1
        if x.quantization:
            values = values / x.quantization.scale[0] + x.quantization.zero_point[0]
        return self.op(op_type, [x, self.constant(values, x.dtype, x.quantization)])

    def squash(self, op_type: str, x: Tensor) -> Tensor:
        """LOGISTIC, TANH or SOFTMAX, whose quantized kernels insist on one output scale."""
        out = self.tensor(x.shape, x.dtype, quantization=self.spanning(1, signed=op_type == "TANH"))
        options: dict[str, Any] = {"beta": 1.0} if op_type == "SOFTMAX" else {}
        self.add(op_type, [x], [out], **options)
        return out

    def weights(self, x: Tensor, shape: Sequence[int], axis: int) -> tuple[Tensor, Tensor]:
        """A filter for `x` with its output channels along `axis`, and a bias."""
        channels, values = shape[axis], self.noise(shape)
        scale = math.sqrt(channels / math.prod(shape)) / 64
        if self.precision == "float":
            return self.constant(values * np.float32(scale)), self.constant([0.1] * channels)
        if self.precision == "uint8":
            scales: tuple[float, ...] = (scale,)
            weights = self.constant(values.view(np.uint8), "UINT8", Quantization(scales, (128,)))
        else:
            scales = (scale,) * (channels if len(shape) > 2 else 1)
            weights = self.constant(values, "INT8", Quantization(scales, (0,) * len(scales), axis))
        if x.quantization is None:
            return weights, self.constant([0.1] * channels)
        products = tuple(each * x.quantization.scale[0] for each in scales)
        dtype = "INT64" if self.precision == "int16" else "INT32"
        bias = np.zeros(channels, NUMPY_TYPES[dtype])
        return weights, self.constant(bias, dtype, Quantization(products, (0,) * len(scales)))

    def noise(self, shape: Sequence[int]) -> NDArray[np.int8]:
        return self._random.randint(-127, 128, tuple(shape), np.int8)

    def _activated(
        self, op_type: str, inputs: Sequence[Tensor], shape: Sequence[int], **options: Any
    ) -> Tensor:
        quantization = self.spanning(_ACTIVATION_RANGE)
        out = self.tensor(shape, inputs[0].dtype, quantization=quantization)
        self.add(op_type, inputs, [out], fused_activation_function=Activation.RELU6, **options)
        return out


def _slide(
    x: Tensor, window: tuple[int, int], stride: int, valid: bool
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The output's batch, height and width, and the options that give them."""
    padding = Padding.VALID if valid else Padding.SAME
    pairs = zip(x.shape[1:3], window, strict=True)
    sides = [window_count(side, reach, stride, padding) for side, reach in pairs]
    return (x.shape[0], *sides), {"padding": padding, "stride_h": stride, "stride_w": stride}
