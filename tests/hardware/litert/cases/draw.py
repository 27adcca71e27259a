"""Random choices for one model, and the table of the functions that add an op to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tests.fixtures.models import cpu_versions
from tflite_tac.graph import Quantization
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.ops import group
from tflite_tac.graph.tensor import NUMPY_TYPES

SCALE = 0.0625
FLOAT = "FLOAT32"
QUANTIZED = "FLOAT32 FLOAT32 FLOAT32 FLOAT32 INT8 INT8 UINT8 INT16"
NUMBERS = f"{QUANTIZED} INT32 INT32 INT32 INT64 FLOAT16"
ANY_TYPE = f"{NUMBERS} BOOL"
ANY_RANK = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
SOME_RANK = ANY_RANK[1:]


class Unfit(Exception):
    """The op can't be built on this tensor. Raised before the op is added."""


@dataclass(frozen=True)
class Maker:
    make: Callable
    types: list[str]
    ranks: tuple[int, ...]
    weight: int
    """How often small graphs use it. 0 for an op that is not defined on every value."""

    def fits(self, tensor):
        return tensor.dtype in self.types and tensor.rank in self.ranks


MAKERS = {}


def maker(ops, types=QUANTIZED, ranks=ANY_RANK, weight=1):
    def declare(make):
        MAKERS.update(dict.fromkeys(sorted(group(ops)), Maker(make, types.split(), ranks, weight)))
        return make

    return declare


class Draw:
    def __init__(self, rng, alone):
        self.rng = rng
        self.pick = rng.choice
        self.alone = alone
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self.graph = GraphBuilder()
        self.callees = []
        self.values = {}
        self.fp16_weights = self.chance(0.15)
        self.zero_point = self.pick([0, -3])

    def chance(self, probability):
        return self.rng.random() < probability

    def rarely(self, probability):
        """For a form that is likely to be refused, of which a graph needs fewer."""
        return self.chance(probability if self.alone else probability / 4)

    def size(self):
        return self.pick([1, 2, 3, 4, 5, 6, 8])

    def shape(self, rank):
        return tuple(1 if at == 0 and self.chance(0.3) else self.size() for at in range(rank))

    def axis(self, rank):
        """An axis, and how the op spells it."""
        axis = self.rng.randrange(rank)
        return axis, axis - rank * self.chance(0.3)

    def activation(self):
        return {"fused_activation_function": self.pick([0, 0, 0, 0, 1, 2, 3])}

    def quantization(self, dtype):
        zero_points = {"INT8": self.zero_point, "UINT8": 128 + self.zero_point, "INT16": 0}
        return Quantization((SCALE,), (zero_points[dtype],)) if dtype in zero_points else None

    def array(self, shape, dtype):
        """Values away from 0, so that they can divide."""
        values = self.numbers.uniform(0.3, 2, shape) * self.numbers.choice([-1, 1], shape)
        if quantization := self.quantization(dtype):
            values = values / SCALE + quantization.zero_point[0]
        elif "INT" in dtype:
            values = values * 5
        return np.asarray(values > 0 if dtype == "BOOL" else values).astype(NUMPY_TYPES[dtype])

    def input(self, shape, dtype, values=None):
        tensor = self.graph.input(shape, dtype, quantization=self.quantization(dtype))
        values = self.array(shape, dtype) if values is None else values
        self.values[tensor.name] = np.asarray(values, NUMPY_TYPES[dtype])
        return tensor

    def first_input(self, maker):
        shape, dtype = self.shape(self.pick(maker.ranks)), self.pick(maker.types)
        return self.constant(shape, dtype) if self.chance(0.03) else self.input(shape, dtype)

    def constant(self, shape, dtype):
        if dtype == FLOAT and self.fp16_weights:
            stored = self.graph.constant(self.array(shape, "FLOAT16"), "FLOAT16")
            return self.op("DEQUANTIZE", [stored], shape, FLOAT, version=3)[0]
        return self.graph.constant(self.array(shape, dtype), dtype, self.quantization(dtype))

    def operand(self, shape, dtype, constant=0.45):
        """A constant, a new input, or a tensor that the graph already has."""
        if self.chance(constant):
            return self.constant(shape, dtype)
        known = self.graph.inputs + [t for op in self.graph.ops for t in op.outputs]
        alike = [t for t in known if (t.shape, t.dtype) == (tuple(shape), dtype)]
        if alike and self.chance(0.08 if self.alone else 0.7):
            return self.pick(alike)
        return self.input(shape, dtype)

    def ints(self, values, wide=0.0, runtime=0.02):
        """An operand such as axes or a shape: as a rule an INT32 constant."""
        dtype = "INT64" if self.rarely(wide) else "INT32"
        if self.rarely(runtime):
            return self.input(np.shape(values), dtype, values)
        return self.graph.constant(values, dtype)

    def like(self, tensor, shape=None, dtype=None, quantization=None):
        if quantization is None:
            quantization = self.quantization(dtype) if dtype else tensor.quantization
        shape = tensor.shape if shape is None else [int(size) for size in shape]
        return self.graph.tensor(shape, dtype or tensor.dtype, quantization=quantization)

    def op(self, op, inputs, shape=None, dtype=None, quantization=None, **options):
        """Add an op with one output, which is like its first input unless told otherwise."""
        return self.add(op, inputs, [self.like(inputs[0], shape, dtype, quantization)], **options)

    def add(self, op, inputs, outputs, **options):
        versions = cpu_versions().get(op, [1])
        options.setdefault("version", self.pick(versions) if self.rarely(0.25) else versions[0])
        self.graph.add(op, inputs, outputs, **options)
        return outputs

    def custom(self, code, inputs, outputs, options):
        op = self.graph.add("CUSTOM", inputs, outputs)
        self.graph.ops[-1] = replace(op, custom_code=code, custom_options=memoryview(options))
        return outputs

    def finish(self, outputs):
        return self.graph.model(*outputs, callees=self.callees)
