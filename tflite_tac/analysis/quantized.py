"""What the CPU's 8-bit kernels compute from constant inputs.

LiteRT's kernels round in several ways, so XNNPACK may differ from the builtin ones by a step.
These follow the builtin ones.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tflite_tac.analysis.op_facts import Array, OpFacts, registrar
from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Tensor
from tflite_tac.graph.op import CLAMPS
from tflite_tac.graph.tensor import NUMPY_TYPES

QUANTIZED_KERNELS: dict[str, Callable[[OpFacts, float], Array]] = {}
"""Given the output's scale, each returns the result in steps from the zero point."""
_kernel = registrar(QUANTIZED_KERNELS)

_TYPES = ("INT8", "UINT8")
# ADD and SUB bring their inputs to one scale, with this many more bits.
_HEADROOM_BITS = 20


def quantized_values(facts: OpFacts) -> Array:
    """The stored integers of the op's output. Raises Unknown for an op that is not covered."""
    op, output = facts.op, facts.op.outputs[0]
    if op.type not in QUANTIZED_KERNELS or not (op.type == "QUANTIZE" or output.dtype in _TYPES):
        raise Unknown("it computes with quantized values")
    (scale,), (zero,) = _scales(output)
    if op.activation and op.activation not in CLAMPS:
        raise Unknown("it has a fused activation")
    bounds = _nearest(np.array(CLAMPS.get(op.activation, (-math.inf, math.inf))) / scale)
    steps = np.clip(QUANTIZED_KERNELS[op.type](facts, scale), *bounds)
    limits = np.iinfo(NUMPY_TYPES[output.dtype])
    return np.asarray(np.clip(steps + zero, limits.min, limits.max), limits.dtype)


def _scales(tensor: Tensor) -> tuple[tuple[float, ...], tuple[int, ...]]:
    found = tensor.quantization
    if found is None or found.details or not all(0 < scale < 1e30 for scale in found.scale):
        raise Unknown(f"{tensor.name!r} has no plain scale")
    return found.scale, found.zero_point


def _steps(facts: OpFacts, position: int) -> tuple[Array, float]:
    """An input in steps from its zero point, and its scale."""
    tensor = facts.op.present_inputs[position]
    if tensor.dtype not in _TYPES:
        raise Unknown("it computes with quantized values of more than 8 bits")
    (scale,), (zero,) = _scales(tensor)
    return facts.value(position).astype(np.int64) - zero, scale


def _nearest(values: Array) -> Array:
    """A half goes away from zero."""
    return np.asarray(np.copysign(np.floor(np.abs(values) + 0.5), values))


def _rescaled(values: Array, factor: ArrayLike, halves_go_up: bool = False) -> Array:
    """Multiplied in fixed point, which rounds twice: after the product, and after the shift."""
    fraction, exponent = np.frexp(factor)
    left, right = (np.maximum(each, 0).astype(np.int64) for each in (exponent, -exponent))
    if right.max() > 31 or int(np.abs(values).max()) << int(left.max()) >= 2**31:
        raise Unknown("its scales are too far apart")
    product = ((values << left) * _nearest(fraction * 2**31).astype(np.int64) + 2**30) >> 31
    half = (1 << right) >> 1
    if halves_go_up:
        return np.asarray((product + half) >> right)
    return np.asarray(np.sign(product) * ((np.abs(product) + half) >> right))


@_kernel("QUANTIZE")
def _quantize(facts: OpFacts, scale: float) -> Array:
    if facts.value().dtype != np.float32:
        steps, old = _steps(facts, 0)
        return _rescaled(steps, old / scale, halves_go_up=True)
    if not np.isfinite(facts.value()).all():
        raise Unknown("a value is not a number")
    return _nearest((facts.value() / np.float32(scale)).astype(np.float64))


@_kernel("ADD SUB")
def _add(facts: OpFacts, scale: float) -> Array:
    terms = _steps(facts, 0), _steps(facts, 1)
    common = 2 * max(own for _, own in terms)
    left, right = (_rescaled(steps << _HEADROOM_BITS, own / common) for steps, own in terms)
    total = left + right if facts.op.type == "ADD" else left - right
    return _rescaled(total, common / (2**_HEADROOM_BITS * scale))


@_kernel("MUL")
def _multiply(facts: OpFacts, scale: float) -> Array:
    (left, first), (right, second) = _steps(facts, 0), _steps(facts, 1)
    return _rescaled(left * right, float(np.float32(first) * np.float32(second) / scale))


@_kernel("TANH LOGISTIC")
def _curve(facts: OpFacts, scale: float) -> Array:
    steps, own = _steps(facts, 0)
    real = steps * own
    return _nearest((np.tanh(real) if facts.op.type == "TANH" else logistic(real)) / scale)


def logistic(values: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


@_kernel("FULLY_CONNECTED")
def _fully_connected(facts: OpFacts, scale: float) -> Array:
    (steps, own), weights = _steps(facts, 0), facts.op.present_inputs[1]
    if weights.dtype not in _TYPES or facts.option("weights_format"):
        raise Unknown("its weights are not plain 8-bit ones")
    scales, zeros = _scales(weights)
    matrix = facts.value(1).astype(np.int32) - np.array(zeros, np.int32)[:, None]
    sums = steps.reshape(-1, matrix.shape[1]) @ matrix.T
    if facts.op.input(2):
        sums += facts.value(2)
    return _rescaled(sums, own * np.array(scales) / scale, halves_go_up=True)
