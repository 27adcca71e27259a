"""Write a small model in one line."""

import random

import numpy as np

from tests.hardware.litert.cases import Case
from tests.hardware.litert.cases.draw import Draw
from tflite_tac.graph import Tensor

_TYPES = {
    "f": "FLOAT32",
    "h": "FLOAT16",
    "b": "BOOL",
    "i": "INT32",
    "l": "INT64",
    "q": "INT8",
    "u": "UINT8",
    "s": "INT16",
}
_DATA_POSITION = {"SELECT_V2": 1, "TRANSPOSE_CONV": 2, "ONE_HOT": 2}
STRIDE_1 = {"stride_h": 1, "stride_w": 1}


class Sketch:
    """An operand is a tensor, INT32 values, or text: "f 2x3" is an input, "cq 4" a constant.

    The types q, u and s are quantized. "cd" is the DEQUANTIZE of a float16 constant.
    """

    def __init__(self):
        self.draw = Draw(random.Random(3), alone=True)
        self.draw.fp16_weights = False

    def __call__(self, op, operands, shape=None, dtype=None, *, version=1, **options):
        inputs = [self.tensor(operand) for operand in operands]
        like = inputs[_DATA_POSITION.get(op, 0)]
        output = self.draw.like(like, shape and _shape(shape), dtype and _TYPES[dtype])
        return self.draw.add(op, inputs, [output], version=version, **options)[0]

    def tensor(self, operand):
        if operand is None or isinstance(operand, Tensor):
            return operand
        if not isinstance(operand, str):
            return self.draw.graph.ints(operand)
        kind, _, shape = operand.partition(" ")
        if kind == "cd":
            return self("DEQUANTIZE", [f"ch {shape}"], dtype="f", version=3)
        make = self.draw.constant if kind[0] == "c" else self.draw.input
        return make(_shape(shape), _TYPES[kind[-1]])

    def fed(self, values):
        """An INT32 input with these values."""
        return self.draw.input(np.shape(values), "INT32", values)

    def case(self, *outputs):
        return Case("sketch", self.draw.finish(outputs), self.draw.values)


def _shape(text):
    return tuple(int(size) for size in text.split("x") if size)


def one(op, *arguments, **options):
    """A model of one op."""
    sketch = Sketch()
    return sketch.case(sketch(op, *arguments, **options))


def several(build):
    """A model whose outputs `build` makes from a Sketch."""
    sketch = Sketch()
    return sketch.case(*build(sketch))
