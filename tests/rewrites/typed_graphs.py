"""Small graphs whose tensors differ in type and scale."""

import numpy as np

from tflite_tac.graph import Quantization
from tflite_tac.graph.builder import GraphBuilder

LIMITS = {"INT8": (-128, 127), "UINT8": (0, 255), "INT16": (-32768, 32767)}


def spanning(dtype, low=-2.0, high=2.0):
    """The quantization for this range of real numbers; None for a type that has none."""
    if dtype not in LIMITS:
        return None
    if dtype == "INT16":
        return Quantization((float(np.float32(max(-low, high) / 32767)),), (0,))
    scale = float(np.float32((high - low) / 255))
    return Quantization((scale,), (LIMITS[dtype][0] - round(low / scale),))


class TypedGraph(GraphBuilder):
    def __init__(self, rng, dtype="FLOAT32"):
        super().__init__()
        self.rng, self.dtype = rng, dtype

    def data(self, shape, *span):
        return self.input(shape, self.dtype, quantization=spanning(self.dtype, *span))

    def to(self, op_type, inputs, shape, dtype=None, span=(), name="", **options):
        """An op whose output has its own type and range."""
        dtype = dtype or self.dtype
        output = self.tensor(shape, dtype, name, quantization=spanning(dtype, *span))
        self.add(op_type, inputs, [output], **options)
        return output

    def weights(self, shape, axis=None, largest=0.3):
        """Quantized along `axis`, where the type allows it."""
        if self.dtype == "FLOAT32":
            return self.constant(self.rng.uniform(-largest, largest, shape))
        if self.dtype == "UINT8":
            found = spanning("UINT8", -largest, largest)
            return self.constant(self.rng.integers(0, 256, shape), "UINT8", found)
        count = 1 if axis is None else shape[axis]
        scales = np.float32(self.rng.uniform(0.5, 1, count) * largest / 127).tolist()
        found = Quantization(tuple(scales), (0,) * count, axis or 0)
        return self.constant(self.rng.integers(-127, 128, shape), "INT8", found)

    def bias(self, source, weights, count):
        values = self.rng.uniform(-0.5, 0.5, count)
        if self.dtype == "FLOAT32":
            return self.constant(values)
        scales = np.float32(np.multiply(weights.quantization.scale, source.quantization.scale[0]))
        found = Quantization(tuple(scales.tolist()), (0,) * len(scales))
        return self.constant(values / scales, "INT64" if self.dtype == "INT16" else "INT32", found)


def random_shape(rng, rank):
    return rng.integers(1, 5, rank).tolist()


def either_sign(rng, axis, rank):
    return axis - rank * int(rng.integers(2))
