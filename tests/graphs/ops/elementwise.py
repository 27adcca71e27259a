"""Elementwise ops, selects and casts."""

from dataclasses import replace

import numpy as np

from tests.graphs.generator import STEP
from tests.graphs.ops.makers import (
    ANY_TYPE,
    FLOAT,
    NUMBERS,
    QUANTIZED,
    SOME_RANK,
    Unfit,
    activation,
    is_alone,
    maker,
    partner,
)
from tflite_tac.graph import Quantization
from tflite_tac.graph.ops import COMPARISONS, RELUS, group


def unit_range(x, signed=False):
    """The quantization that the CPU demands of a result within [0, 1] or [-1, 1]."""
    scale = 1 / 128 if signed else 1 / 256
    zero_points = {"INT8": 0 if signed else -128, "UINT8": 128 if signed else 0}
    if x.dtype == "INT16":
        return Quantization((1 / 32768,), (0,))
    return Quantization((scale,), (zero_points[x.dtype],)) if x.dtype in zero_points else None


@maker(group(RELUS, "HARD_SWISH ELU"))
@maker("ABS", NUMBERS)
@maker("NEG", "FLOAT32 FLOAT32 INT32 INT64")
@maker("SIN COS SQUARE", "FLOAT32 FLOAT32 FLOAT32 FLOAT16")
@maker("SIGN", "FLOAT32 INT32", weight=0)
@maker("CEIL FLOOR ROUND STABLEHLO_CBRT", FLOAT, weight=0)
@maker("EXP LOG SQRT RSQRT", "FLOAT32 FLOAT32 FLOAT32 INT8", weight=0)
@maker("LOGICAL_NOT", "BOOL")
def unary(g, op, x):
    if op in ("LOG", "SQRT", "RSQRT"):
        g.restrict(x, np.abs)
    return g.op(op, [x], **({"alpha": 0.2} if op == "LEAKY_RELU" else {}))


@maker("GELU")
def gelu(g, op, x):
    return g.op(op, [x], approximate=g.chance(0.5))


@maker("LOGISTIC TANH")
def squashing(g, op, x):
    return g.result(op, [x], x.shape, x.dtype, quantization=unit_range(x, signed=op == "TANH"))


def _coarser(x):
    return x.quantization and replace(x.quantization, scale=(2 * STEP,))


def partner_shape(g, shape):
    """A shape that broadcasts with `shape`."""
    if g.chance(0.3):
        return shape
    sizes = [1 if g.chance(0.3) else size if size > 1 else g.size() for size in shape]
    if g.chance(0.15):
        return (*g.shape(g.number(0, max(4 - len(shape), 0))), *sizes)
    return tuple(sizes[g.number(0, len(sizes)) * g.chance(0.6) :])


@maker("ADD MUL", NUMBERS, weight=6)
@maker("SUB MAXIMUM MINIMUM", NUMBERS, weight=2)
@maker("SQUARED_DIFFERENCE", NUMBERS)
@maker("DIV", "FLOAT32 FLOAT32 INT32 INT32 INT16 INT8", weight=0)
@maker("FLOOR_DIV FLOOR_MOD", "FLOAT32 FLOAT32 INT32 INT32 INT16", weight=0)
@maker("POW", "FLOAT32 FLOAT32 FLOAT32 INT32", weight=0)
@maker("RIGHT_SHIFT BITWISE_XOR", "INT32 INT32 INT16 UINT32", weight=0)
@maker("LOGICAL_AND LOGICAL_OR", "BOOL")
@maker(COMPARISONS, ANY_TYPE)
def binary(g, op, x):
    other = partner(g, partner_shape(g, x.shape), x.dtype)
    if op in ("RIGHT_SHIFT", "POW"):
        shifts = np.abs(g.values(other.shape, x.dtype)) % 5
        is_input = g.chance(0.5)
        other = g.fed(shifts, x.dtype) if is_input else None
        other = other or g.constant(shifts, x.dtype, x.quantization)
    inputs = [other, x] if g.chance(0.3) and op != "RIGHT_SHIFT" else [x, other]
    is_coarser = op in ("ADD", "SUB", "MUL") and is_alone(g) and g.chance(0.5)
    is_comparison = op in COMPARISONS
    return g.result(
        op,
        inputs,
        np.broadcast_shapes(x.shape, other.shape),
        "BOOL" if is_comparison else x.dtype,
        quantization=None if is_comparison else _coarser(x) if is_coarser else x.quantization,
        **(activation(g) if op in ("ADD", "SUB", "MUL", "DIV") else {}),
    )


@maker("ATAN2", FLOAT, weight=0)
@maker("ADD_N", "FLOAT32 FLOAT32 INT32")
@maker("STABLEHLO_SHIFT_LEFT STABLEHLO_REMAINDER STABLEHLO_CLAMP", "INT32", weight=0)
def same_shapes(g, op, x):
    others = g.pick(1, 1, 2) if op == "ADD_N" else 1 + (op == "STABLEHLO_CLAMP")
    if op == "STABLEHLO_SHIFT_LEFT":
        return g.op(op, [x, g.fed(np.full(x.shape, 2), x.dtype)])
    return g.op(op, [x, *(partner(g, x.shape, x.dtype, 0.3) for _ in range(others))])


@maker("PRELU", ranks=SOME_RANK)
def prelu(g, op, x):
    channels = x.shape[-1]
    shape = g.pick((channels,), (1, 1, channels)[-x.rank :], x.shape[1:], x.shape, (1,))
    return g.op(op, [x, partner(g, shape, x.dtype, 0.9)])


@maker("SELECT SELECT_V2", ANY_TYPE)
def select(g, op, x):
    def shape():
        if op == "SELECT" or g.chance(0.5):
            return x.shape
        return g.pick((), (1,), partner_shape(g, x.shape))

    by_row = op == "SELECT" and g.chance(0.25)
    condition = partner(g, x.shape[:1] if by_row else shape(), "BOOL", 0.2)
    branches = [x, partner(g, shape(), x.dtype)][:: g.pick(1, -1)]
    shapes = [tensor.shape for tensor in (*branches, x if by_row else condition)]
    try:
        output = g.like(x, np.broadcast_shapes(*shapes))
    except ValueError:
        raise Unfit from None
    return g.writing(op, [condition, *branches], [output])


@maker("CAST", ANY_TYPE, weight=3)
def cast(g, op, x):
    types = "FLOAT32 FLOAT32 FLOAT32 INT32 INT32 BOOL"
    types += " INT64 INT16 INT8 UINT8 FLOAT16" * is_alone(g)
    dtype = g.pick(*types.split())
    if dtype == "UINT8":
        g.restrict(x, np.abs)
    if x.quantization and x in g.inputs and is_alone(g) and g.chance(0.7):
        x = g.inputs[0] = g.tensor(x.shape, x.dtype, x.name)
    if not is_alone(g) and (x.quantization or (x.dtype == FLOAT and dtype != FLOAT)):
        raise Unfit  # A rounding error would flip the result.
    return g.writing(op, [x], [g.tensor(x.shape, dtype)])


@maker("BITCAST", "FLOAT32 INT32 INT16", weight=0)
def bitcast(g, op, x):
    dtype = g.pick("INT32", "INT16", "UINT32")
    shape = x.shape
    if (x.dtype == "INT16") != (dtype == "INT16"):
        if dtype != "INT16" and shape[-1:] != (2,):
            raise Unfit
        shape = (*shape, 2) if dtype == "INT16" else shape[:-1]
    return g.writing(op, [x], [g.tensor(shape, dtype)])


@maker("QUANTIZE")
def quantize(g, op, x):
    dtype = g.pick(*["INT8", "INT8", "UINT8", "INT16"][: 2 + 2 * is_alone(g)])
    return g.result(op, [x], x.shape, dtype)


@maker("DEQUANTIZE", QUANTIZED.replace("FLOAT32", "") + " FLOAT16", weight=3)
def dequantize(g, op, x):
    if is_alone(g) and g.chance(0.4):
        weights = g.op(op, [g.weights(x.shape, x.dtype)], dtype=FLOAT)
        return g.op("ADD", [g.data(x.shape, FLOAT), weights])
    return g.op(op, [x], dtype=FLOAT)
