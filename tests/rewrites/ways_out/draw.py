"""Random one-op models, each for the rule that is to rewrite it."""

from dataclasses import replace

import numpy as np

from tflite_tac.graph import Quantization
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.tensor import NUMPY_TYPES

CASES = {}
"""By name: the rule, and a function from a Draw to the model's outputs."""

LOSSY = ("spectrum-to-matmul",)

MOVABLE = ("FLOAT32", "qINT8", "qUINT8", "INT32")
"""A leading q stands for quantized."""
REAL = ("FLOAT32", "qINT8")


def case(rule):
    def declare(function):
        CASES[function.__name__] = rule, function
        return function

    return declare


class Draw(GraphBuilder):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng
        self.given = {}
        """Values for the inputs that can't take just any."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def shape(self, least=1, most=4):
        return [self.number(2, 6) for _ in range(self.number(least, most))]

    def axis(self, axis, rank):
        """The axis, counted from either end."""
        return axis - self.pick(0, rank)

    def scales(self, kind):
        if not kind.startswith("q"):
            return None
        zero = 0 if kind == "qINT16" else self.number(-9, 9) + 128 * (kind == "qUINT8")
        return Quantization((self.number(16, 32) / 1024,), (zero,))

    def data(self, shape, kind="FLOAT32"):
        return self.input(shape, kind.removeprefix("q"), quantization=self.scales(kind))

    def indices(self, values, dtype="INT32", *, constant=False):
        values = np.asarray(values, NUMPY_TYPES[dtype])
        if constant:
            return self.constant(values, dtype)
        tensor = self.input(values.shape, dtype)
        self.given[tensor.name] = values
        return tensor

    def weights(self, shape, kind="FLOAT32", *, like=None, symmetric=False):
        """FLOAT16 ones are dequantized, as the converter leaves them."""
        dtype = kind.removeprefix("q")
        if dtype.startswith("FLOAT"):
            stored = self.constant(self.rng.uniform(-1, 1, shape), dtype)
            if dtype == "FLOAT32":
                return stored
            return self.result("DEQUANTIZE", [stored], shape, "FLOAT32", version=3)
        scales = like.quantization if like else self.scales(kind)
        if symmetric:
            scales = Quantization((1 / 256,), (0,))
        least = 0 if dtype in ("UINT8", "BOOL") else -100
        return self.constant(self.rng.integers(least, 100, shape), dtype, scales)

    def bias(self, size, source, weights):
        if not source.quantization:
            return self.weights([size])
        scale = source.quantization.scale[0] * weights.quantization.scale[0]
        return self.constant(
            self.rng.integers(-99, 99, size), "INT32", Quantization((scale,), (0,))
        )

    def result(self, op_type, inputs, shape, kind, *, spread=1, **options):
        """An op whose output has its own type, and a scale `spread` times the usual."""
        scales = self.scales(kind)
        scales = scales and replace(scales, scale=(scales.scale[0] * spread,))
        output = self.tensor(shape, kind.removeprefix("q"), quantization=scales)
        self.add(op_type, inputs, [output], **options)
        return output

    def finish(self, outputs):
        return self.model(*(outputs if isinstance(outputs, list) else [outputs]))
