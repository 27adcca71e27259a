"""A GraphBuilder that draws shapes, values and scales from a seed."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from tflite_tac.graph import Model, Quantization, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.hardware.litert.cpu_kernels import CPU_KERNELS

STRIDE_1 = {"stride_h": 1, "stride_w": 1}
LIMITS = {"INT8": (-128, 127), "UINT8": (0, 255), "INT16": (-32768, 32767)}
"""The types that are quantized, unless they are written as "plain INT8"."""
STEP = 0.0625

_LETTERS = {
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


@dataclass(frozen=True)
class Case:
    """A model, and a value for each of its inputs."""

    name: str
    model: Model
    inputs: dict


def spanning(dtype, low=-2.0, high=2.0):
    """The quantization for this range of real numbers; None for a type that has none."""
    if dtype not in LIMITS:
        return None
    if dtype == "INT16":
        return Quantization((float(np.float32(max(-low, high) / 32767)),), (0,))
    scale = float(np.float32((high - low) / 255))
    return Quantization((scale,), (LIMITS[dtype][0] - round(low / scale),))


def stepping(dtype, step=STEP, offset=-3):
    """The quantization with this step, whose zero lies `offset` steps from the middle."""
    zero_point = {"INT8": offset, "UINT8": 128 + offset, "INT16": 0}[dtype]
    return Quantization((step,), (zero_point,))


@dataclass(eq=False)
class RandomGraph(GraphBuilder):
    """In a shape, a negative size is resizable. A method's `dtype` defaults to the graph's."""

    seed: object = 0
    """A number, a text or a numpy Generator."""
    dtype: str = "FLOAT32"
    ranks: tuple = (1, 2, 3, 4)
    sizes: tuple = (1, 2, 3, 4)
    batches: tuple = ()
    """Sizes for the first axis, if they differ from `sizes`."""
    windows: tuple = ((1, 1), (1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 2))
    strides: tuple = ((1, 1), (1, 1), (2, 2), (1, 2), (3, 1))
    filters: tuple = (1, 2, 3, 4, 8)
    """How many a convolution has for each group."""
    scales: object = spanning
    """Gives the quantization of a type. With None, each tensor draws its own."""
    ends: str = "inputs"
    """What `data` makes: "inputs", "constants", or "flat" for inputs and outputs of rank 4 with
    RESHAPEs between, as a real model has around a region of higher rank."""
    oddness: float = 0.0
    """Scales the chance of forms that are likely to be refused, such as a newer op version."""
    float16_weights: bool = False
    quantizes: bool = True
    """Whether a float layer may draw quantized weights."""
    prefix: str = ""
    """For the name of each tensor."""

    def __post_init__(self):
        super().__init__()
        is_text = isinstance(self.seed, str)
        self.rng = np.random.default_rng(zlib.crc32(self.seed.encode()) if is_text else self.seed)
        self.callees = []
        self.given = {}
        """Values for the inputs that can't take just any."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def rarely(self, probability):
        return bool(self.oddness) and self.chance(probability * self.oddness)

    def size(self):
        return self.pick(*self.sizes)

    def shape(self, rank=None, up_to=None):
        rank = self.pick(*self.ranks) if rank is None else self.number(rank, up_to or rank)
        sizes = [self.size() for _ in range(rank)]
        return [self.pick(*self.batches), *sizes[1:]] if rank and self.batches else sizes

    def either_end(self, axis, rank):
        """The axis, counted from the front or from the back."""
        return axis - self.pick(0, rank)

    def quantization(self, dtype, *span):
        if dtype not in LIMITS:
            return None
        if span:
            return spanning(dtype, *span)
        if self.scales:
            return self.scales(dtype)
        return stepping(dtype, self.number(16, 32) / 1024, self.number(-9, 9))

    def values(self, shape, dtype, quantization=None, *, positive=False):
        """Away from 0, so that they can divide."""
        signs = 1 if positive or (dtype == "UINT8" and not quantization) else [-1, 1]
        values = self.rng.uniform(0.3, 2, shape) * self.rng.choice(np.ravel(signs), shape)
        if quantization:
            stored = values / quantization.scale[0] + quantization.zero_point[0]
            values = np.clip(stored, *LIMITS[dtype])
        elif "INT" in dtype:
            values = values * 5
        return np.asarray(values > 0 if dtype == "BOOL" else values).astype(NUMPY_TYPES[dtype])

    def typed(self, shape, dtype=None, *span, name="", quantization=None):
        """A tensor for an op to write. `span` is the range of real numbers that it can hold."""
        dtype = dtype or self.dtype
        quantization = quantization or self.quantization(dtype, *span)
        return self.tensor(shape, dtype.removeprefix("plain "), name, quantization=quantization)

    def like(self, tensor, shape=None):
        return self.tensor_like(tensor.shape if shape is None else shape, tensor)

    def data(self, shape, dtype=None, *span, positive=False):
        """What the graph computes on: as a rule a new input."""
        if self.ends == "constants":
            return self.weights(shape, dtype, positive=positive)
        is_hidden = self.ends == "flat" and len(shape) > 4
        name = self._name("input")
        self.inputs.append(
            self.typed(_flat(shape) if is_hidden else shape, dtype, *span, name=name)
        )
        return self.reshape(self.inputs[-1], shape) if is_hidden else self.inputs[-1]

    def fed(self, values, dtype="INT32"):
        """An input that is to have these values."""
        tensor = self.input(np.shape(values), dtype, quantization=self.quantization(dtype))
        self.given[tensor.name] = np.asarray(values, NUMPY_TYPES[dtype])
        return tensor

    def restrict(self, tensor, change):
        """If the tensor is an input, pass its values through `change`."""
        if tensor in self.inputs:
            values = self._fed_to(tensor)
            self.given[tensor.name] = np.asarray(change(values)).astype(values.dtype)

    def weights(self, shape, dtype=None, *, like=None, positive=False, gain=1):
        """A constant, with the scale of `like`. Float16 weights come with their DEQUANTIZE."""
        dtype = dtype or self.dtype
        if dtype == "FLOAT32" and self.float16_weights:
            return self.dequantized(shape, gain)
        scales = like.quantization if like else self.quantization(dtype)
        dtype = dtype.removeprefix("plain ")
        values = self.values(shape, dtype, scales, positive=positive)
        return self.constant(values * gain if "FLOAT" in dtype else values, dtype, scales)

    def dequantized(self, shape, gain=1):
        """Float16 weights, as the converter leaves them."""
        stored = self.weights(shape, "FLOAT16", gain=gain)
        return self.op("DEQUANTIZE", [stored], dtype="FLOAT32", version=3)

    def filter(self, shape, axis=None, largest=0.3, dtype=None):
        """A layer's weights, quantized along `axis` where the type allows it."""
        dtype = dtype or self.dtype
        if dtype == "FLOAT32":
            return self.constant(self.rng.uniform(-largest, largest, shape))
        if dtype == "UINT8":
            found = spanning("UINT8", -largest, largest)
            return self.constant(self.rng.integers(0, 256, shape), "UINT8", found)
        count = 1 if axis is None else shape[axis]
        scales = np.float32(self.rng.uniform(0.5, 1, count) * largest / 127).tolist()
        found = Quantization(tuple(scales), (0,) * count, axis or 0)
        return self.constant(self.rng.integers(-127, 128, shape), "INT8", found)

    def bias(self, source, weights, count):
        values = self.rng.uniform(-0.5, 0.5, count)
        if not source.is_quantized:
            return self.constant(values, source.dtype)
        scales = np.float32(np.multiply(weights.quantization.scale, source.quantization.scale[0]))
        found = Quantization(tuple(scales.tolist()), (0,) * len(scales))
        return self.constant(
            values / scales, "INT64" if source.dtype == "INT16" else "INT32", found
        )

    def add(self, op_type, inputs, outputs, **options):
        if "version" not in options and (kernel := CPU_KERNELS.get(op_type)):
            lowest, highest = kernel.lowest_version, kernel.highest_version
            options["version"] = self.number(lowest, highest) if self.rarely(0.25) else lowest
        return super().add(op_type, inputs, outputs, **options)

    def result(self, op_type, inputs, shape, dtype=None, *, span=(), **options):
        """An op whose output has its own type and scale. Takes `name` and `quantization` too."""
        fields = {key: options.pop(key) for key in ("name", "quantization") if key in options}
        output = self.typed(shape, dtype, *span, **fields)
        self.add(op_type, inputs, [output], **options)
        return output

    def writing(self, op_type, inputs, outputs, **options):
        """An op that writes the given tensors. Returns them."""
        return list(self.add(op_type, inputs, outputs, **options).outputs)

    def custom(self, code, inputs, outputs, options):
        op = self.add("CUSTOM", inputs, outputs, version=1)
        self.ops[-1] = replace(op, custom_code=code, custom_options=memoryview(options))
        return outputs

    def reshape(self, tensor, shape):
        return self.op("RESHAPE", [tensor, self.ints(shape)], shape)

    def __call__(self, op_type, operands, shape=None, dtype=None, **options):
        """An op in shorthand: g("ADD", ["f 2x3", "cf 3"], "2x3", "f"). See `operand`."""
        inputs = [self.operand(operand) for operand in operands]
        like = inputs[_DATA_POSITION.get(op_type, 0)]
        shape = like.shape if shape is None else _sizes(shape)
        output = self.typed(shape, _LETTERS[dtype]) if dtype else self.like(like, shape)
        self.add(op_type, inputs, [output], **options)
        return output

    def operand(self, written):
        """A tensor, INT32 values, or text: "f 2x3" is an input, and "cq 4" a constant.

        The types q, u and s are quantized. "cd" is the DEQUANTIZE of a float16 constant.
        """
        if written is None or isinstance(written, Tensor):
            return written
        if not isinstance(written, str):
            return self.ints(written)
        kind, _, shape = written.partition(" ")
        if kind == "cd":
            return self.dequantized(_sizes(shape))
        return (self.weights if kind[0] == "c" else self.data)(_sizes(shape), _LETTERS[kind[-1]])

    def model(self, *outputs, callees=()):
        if self.ends == "flat":
            sizes = [list(tensor.shape_signature or tensor.shape) for tensor in outputs]
            outputs = [
                self.reshape(tensor, _flat(shape)) if len(shape) > 4 else tensor
                for tensor, shape in zip(outputs, sizes, strict=True)
            ]
        return super().model(*outputs, callees=[*self.callees, *callees])

    def case(self, *outputs, name=""):
        inputs = {tensor.name: self._fed_to(tensor) for tensor in self.inputs}
        return Case(name, self.model(*outputs), inputs)

    def _name(self, stem):
        return self.prefix + super()._name(stem)

    def _fed_to(self, tensor):
        if tensor.name in self.given:
            return self.given[tensor.name]
        return self.values(tensor.shape, tensor.dtype, tensor.quantization)


def _sizes(text):
    return tuple(int(size) for size in text.split("x") if size)


def _flat(shape):
    return [min(shape[0], 1), 1, abs(math.prod(shape[:-1])), shape[-1]]


def several(build):
    """The case whose outputs `build` makes on a new graph."""
    graph = RandomGraph(scales=stepping)
    return graph.case(*build(graph))


def one(op_type, *arguments, **options):
    """A case of one op, in shorthand."""
    return several(lambda g: [g(op_type, *arguments, **options)])
