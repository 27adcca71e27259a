"""Layers in the form that litert-torch gives to PyTorch's."""

from collections.abc import Sequence

import numpy as np

from scripts.default_costs.architectures import Sketch
from tflite_tac.analysis.shapes import window_count
from tflite_tac.calibration.network import Window
from tflite_tac.graph import Padding, Quantization, Tensor


class TorchSketch(Sketch):
    def weights(self, x: Tensor, shape: Sequence[int], axis: int) -> tuple[Tensor, Tensor]:
        weights, bias = super().weights(x, shape, axis)
        if self.precision != "hybrid":
            return weights, bias
        scale = Quantization((1 / 127,), (0,))
        data = weights.data[: weights.elements]
        return Tensor("", "INT8", weights.shape, quantization=scale, data=data), bias

    def image(self, side: int) -> Tensor:
        return self.transpose(self.source(1, 3, side, side), 0, 2, 3, 1)

    def padded(self, x: Tensor, by: int) -> Tensor:
        batch, height, width, channels = x.shape
        paddings = self.ints([[0, 0], [by, by], [by, by], [0, 0]])
        return self.op("PAD", [x, paddings], (batch, height + 2 * by, width + 2 * by, channels))

    def layer(self, x: Tensor, channels: int, window: Window = 1, stride: int = 1) -> Tensor:
        """PyTorch pads both sides alike, which SAME can't say with a stride."""
        if stride == 1 or window == 1:
            return self.conv(x, channels, window, stride)
        return self.conv(self.padded(x, window // 2), channels, window, stride, valid=True)

    def spatial(self, x: Tensor, window: int, stride: int) -> Tensor:
        """The same for a depthwise convolution."""
        if stride == 1:
            return self.depthwise(x, window)
        return self.depthwise(self.padded(x, window // 2), window, stride, valid=True)

    def halved(self, x: Tensor) -> Tensor:
        return self.pool(self.padded(x, 1), "MAX", 3, 2, valid=True)

    def unary(self, op_type: str, x: Tensor) -> Tensor:
        """SILU stands for its two ops, and "" for what the op before has fused."""
        if op_type == "SILU":
            return self.op("MUL", [x, self.squash("LOGISTIC", x)])
        return self.op(op_type, [x]) if op_type else x

    def averaged(self, x: Tensor) -> Tensor:
        return self.op("MEAN", [x, self.ints([1, 2])], (1, x.shape[3]), keep_dims=False)

    def part(self, x: Tensor, axis: int, start: int, size: int) -> Tensor:
        begin, shape = [0] * x.rank, list(x.shape)
        begin[axis], shape[axis] = start, size
        return self.op("SLICE", [x, self.ints(begin), self.ints(shape)], shape)

    def with_table(self, op_type: str, x: Tensor, *shape: int) -> Tensor:
        """A binary op whose second operand is a constant of that shape."""
        return self.op(op_type, [x, self.constant(np.ones(shape, np.float32))])

    def line(
        self, x: Tensor, channels: int, window: int, stride: int, valid: bool = False
    ) -> Tensor:
        """A convolution along the time of [1, 1, time, channels]."""
        weights = self.weights(x, (channels, 1, window, x.shape[3]), 0)
        padding = Padding.VALID if valid else Padding.SAME
        shape = (1, 1, window_count(x.shape[2], window, stride, padding), channels)
        return self.op(
            "CONV_2D", [x, *weights], shape, padding=padding, stride_h=1, stride_w=stride
        )

    def layer_norm(self, x: Tensor) -> Tensor:
        mean = self.mean(x, x.rank - 1)
        variance = self.mean(self.op("SQUARED_DIFFERENCE", [x, mean]), x.rank - 1)
        scale = self.op("RSQRT", [self.with_table("ADD", variance, 1)])
        shift = self.with_table("SUB", self.op("MUL", [mean, scale]), 1)
        scale, shift = (self.reshape(each, *each.shape) for each in (scale, shift))
        normal = self.op("ADD", [self.op("MUL", [x, scale]), shift])
        return self.per_channel("ADD", self.per_channel("MUL", normal))

    def heads(self, x: Tensor, count: int) -> Tensor:
        _, tokens, width = x.shape
        return self.transpose(self.reshape(x, 1, tokens, count, width // count), 0, 2, 1, 3)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, masked: bool = False) -> Tensor:
        """From [1, heads, tokens, depth] to [1, tokens, width], with the last projection."""
        _, heads, tokens, depth = query.shape
        query = self.reshape(query, heads, tokens, depth)
        key = self.reshape(self.transpose(key, 0, 1, 3, 2), heads, depth, tokens)
        scores = self.reshape(self.matmul(query, key), 1, heads, tokens, tokens)
        if masked:
            scores = self.with_table("ADD", scores, 1, 1, tokens)
        shares = self.reshape(self.squash("SOFTMAX", scores), heads, tokens, tokens)
        mixed = self.matmul(shares, self.reshape(value, heads, tokens, depth))
        mixed = self.transpose(self.reshape(mixed, 1, heads, tokens, depth), 0, 2, 1, 3)
        return self.dense(self.reshape(mixed, 1, tokens, heads * depth), heads * depth)

    def feed_forward(self, x: Tensor) -> Tensor:
        """With its normalization and its residual."""
        hidden = self.unary("GELU", self.dense(self.layer_norm(x), 4 * x.shape[2]))
        return self.op("ADD", [x, self.dense(hidden, x.shape[2])])
