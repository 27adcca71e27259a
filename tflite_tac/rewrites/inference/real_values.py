"""The real numbers that a quantized tensor stands for."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.graph import Activation, Op, Quantization, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.rewrites.builder import Builder, check_size, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.op_families import CLAMPS, MOVERS, moved

Range = tuple[float, float]

ANY_VALUE: Range = (-math.inf, math.inf)
_OP_RANGES: dict[str, Range] = {
    **{Activation(code).name: found for code, found in CLAMPS.items()},
    **dict.fromkeys(("LOGISTIC", "SOFTMAX", "RELU_0_TO_1"), (0, 1)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION"), (-1, 1)),
    **dict.fromkeys(("ABS", "EXP", "SQRT", "RSQRT", "SQUARED_DIFFERENCE"), (0, math.inf)),
    "LOG_SOFTMAX": (-math.inf, 0),
}
# Their results lie between the least and the greatest value of their first input.
_AVERAGING = {
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "REDUCE_MAX", "REDUCE_MIN"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
_MAX_LOOK_BACK = 32


def scale_and_zero(tensor: Tensor) -> tuple[float, int]:
    found = _plain_quantization(tensor)
    if found.per_channel:
        raise Declined(f"{tensor.name!r} is not quantized per tensor")
    return found.scale[0], found.zero_point[0]


def stored_range(tensor: Tensor) -> Range:
    """The least and the greatest number that it can hold."""
    scale, zero = scale_and_zero(tensor)
    limits = np.iinfo(NUMPY_TYPES[tensor.dtype])
    return scale * (limits.min - zero), scale * (limits.max - zero)


def dequantized(tensor: Tensor) -> NDArray[Any]:
    """A constant's values as floats."""
    found = _plain_quantization(tensor)
    check_size(4 * tensor.elements)
    along = [-1 if found.per_channel and axis == found.axis else 1 for axis in range(tensor.rank)]
    if found.per_channel and tensor.rank == 1:
        # Old converters give a depthwise bias the axis of its weights.
        along = [-1]
    scale, zero = (np.reshape(np.array(x, "f4"), along) for x in (found.scale, found.zero_point))
    with np.errstate(all="ignore"):
        return np.asarray((_stored_values(tensor).astype("f4") - zero) * scale)


def _stored_values(tensor: Tensor) -> NDArray[Any]:
    if tensor.dtype != "INT4" or tensor.data is None or tensor.sparsity:
        return values_of(tensor)
    # Two to a byte, the first in the low half.
    packed = np.frombuffer(tensor.data, np.int8, tensor.nbytes)
    halves = np.stack([packed << 4 >> 4, packed >> 4], axis=1)
    return halves.ravel()[: tensor.elements].reshape(tensor.shape)


def _plain_quantization(tensor: Tensor) -> Quantization:
    found = tensor.quantization
    if found is None or found.details or not found.scale or not found.zero_point:
        raise Declined(f"{tensor.name!r} has no plain scale and zero point")
    if not all(0 <= scale < 1e30 for scale in found.scale):
        raise Declined(f"{tensor.name!r} has a scale that is negative or not finite")
    return found


def known_range(build: Builder, tensor: Tensor, budget: int = _MAX_LOOK_BACK) -> Range:
    """Bounds of a float tensor that hold zero too, from at most `budget` of the ops before it."""
    op = build.producer(tensor) if budget > 0 else None
    if op is None:
        return ANY_VALUE
    low, high = _own_range(op)
    if sources := _bounding_inputs(op):
        found = [known_range(build, source, (budget - 1) // len(sources)) for source in sources]
        low = max(low, min(least for least, _ in found))
        high = min(high, max(greatest for _, greatest in found))
    return min(low, 0), max(high, 0)


def _own_range(op: Op) -> Range:
    source, limit = op.input(0), _limit(op)
    if op.type == "DEQUANTIZE" and source and source.is_quantized and not source.is_constant:
        return stored_range(source)
    if limit is not None:
        return (limit, math.inf) if op.type == "MAXIMUM" else (-math.inf, limit)
    fused = op.options.get("fused_activation_function", 0)
    return CLAMPS.get(fused) or _OP_RANGES.get(op.type, ANY_VALUE)


def _bounding_inputs(op: Op) -> list[Tensor]:
    """The inputs whose ranges, with zero, hold the op's results."""
    if op.type in MOVERS:
        return moved(op)
    keeps = op.type in _AVERAGING or op.type == "RELU" or _limit(op) is not None
    return op.present_inputs[:1] if keeps else []


def _limit(op: Op) -> float | None:
    """The bound of a MAXIMUM or MINIMUM that only moves values towards zero."""
    bound = op.input(1) if op.type in ("MAXIMUM", "MINIMUM") else None
    if bound is None or bound.elements != 1 or (values := bound.values()) is None:
        return None
    value = float(values.ravel()[0])
    return value if (value <= 0 if op.type == "MAXIMUM" else value >= 0) else None
