"""Elementwise ops, selects and casts."""

from dataclasses import replace

import numpy as np

from tests.hardware.litert.cases.draw import (
    ANY_TYPE,
    FLOAT,
    NUMBERS,
    QUANTIZED,
    SCALE,
    SOME_RANK,
    Unfit,
    maker,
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
def unary(draw, op, x):
    if op in ("LOG", "SQRT", "RSQRT") and x.name in draw.values:
        draw.values[x.name] = np.asarray(np.abs(draw.values[x.name]))
    return draw.op(op, [x], **({"alpha": 0.2} if op == "LEAKY_RELU" else {}))


@maker("GELU")
def gelu(draw, op, x):
    return draw.op(op, [x], approximate=draw.chance(0.5))


@maker("LOGISTIC TANH")
def squashing(draw, op, x):
    return draw.op(op, [x], quantization=unit_range(x, signed=op == "TANH"))


def _coarser(x):
    return x.quantization and replace(x.quantization, scale=(2 * SCALE,))


def partner_shape(draw, shape):
    """A shape that broadcasts with `shape`."""
    if draw.chance(0.3):
        return shape
    sizes = [1 if draw.chance(0.3) else size if size > 1 else draw.size() for size in shape]
    if draw.chance(0.15):
        return (*draw.shape(draw.rng.randint(0, max(4 - len(shape), 0))), *sizes)
    return tuple(sizes[draw.rng.randint(0, len(sizes)) * draw.chance(0.6) :])


@maker("ADD MUL", NUMBERS, weight=6)
@maker("SUB MAXIMUM MINIMUM", NUMBERS, weight=2)
@maker("SQUARED_DIFFERENCE", NUMBERS)
@maker("DIV", "FLOAT32 FLOAT32 INT32 INT32 INT16 INT8", weight=0)
@maker("FLOOR_DIV FLOOR_MOD", "FLOAT32 FLOAT32 INT32 INT32 INT16", weight=0)
@maker("POW", "FLOAT32 FLOAT32 FLOAT32 INT32", weight=0)
@maker("RIGHT_SHIFT BITWISE_XOR", "INT32 INT32 INT16 UINT32", weight=0)
@maker("LOGICAL_AND LOGICAL_OR", "BOOL")
@maker(COMPARISONS, ANY_TYPE)
def binary(draw, op, x):
    other = draw.operand(partner_shape(draw, x.shape), x.dtype)
    if op in ("RIGHT_SHIFT", "POW"):
        shifts = np.abs(draw.array(other.shape, x.dtype)) % 5
        is_input = draw.chance(0.5)
        other = draw.input(other.shape, x.dtype, shifts) if is_input else None
        other = other or draw.graph.constant(shifts, x.dtype, x.quantization)
    inputs = [other, x] if draw.chance(0.3) and op != "RIGHT_SHIFT" else [x, other]
    return draw.op(
        op,
        inputs,
        np.broadcast_shapes(x.shape, other.shape),
        "BOOL" if op in COMPARISONS else None,
        _coarser(x) if op in ("ADD", "SUB", "MUL") and draw.alone and draw.chance(0.5) else None,
        **(draw.activation() if op in ("ADD", "SUB", "MUL", "DIV") else {}),
    )


@maker("ATAN2", FLOAT, weight=0)
@maker("ADD_N", "FLOAT32 FLOAT32 INT32")
@maker("STABLEHLO_SHIFT_LEFT STABLEHLO_REMAINDER STABLEHLO_CLAMP", "INT32", weight=0)
def same_shapes(draw, op, x):
    others = draw.pick([1, 1, 2]) if op == "ADD_N" else 1 + (op == "STABLEHLO_CLAMP")
    if op == "STABLEHLO_SHIFT_LEFT":
        return draw.op(op, [x, draw.input(x.shape, x.dtype, np.full(x.shape, 2))])
    return draw.op(op, [x, *(draw.operand(x.shape, x.dtype, 0.3) for _ in range(others))])


@maker("PRELU", ranks=SOME_RANK)
def prelu(draw, op, x):
    channels = x.shape[-1]
    shape = draw.pick([(channels,), (1, 1, channels)[-x.rank :], x.shape[1:], x.shape, (1,)])
    return draw.op(op, [x, draw.operand(shape, x.dtype, 0.9)])


@maker("SELECT SELECT_V2", ANY_TYPE)
def select(draw, op, x):
    def shape():
        if op == "SELECT" or draw.chance(0.5):
            return x.shape
        return draw.pick([(), (1,), partner_shape(draw, x.shape)])

    by_row = op == "SELECT" and draw.chance(0.25)
    condition = draw.operand(x.shape[:1] if by_row else shape(), "BOOL", 0.2)
    branches = [x, draw.operand(shape(), x.dtype)][:: draw.pick([1, -1])]
    shapes = [tensor.shape for tensor in (*branches, x if by_row else condition)]
    try:
        output = draw.like(x, np.broadcast_shapes(*shapes))
    except ValueError:
        raise Unfit from None
    return draw.add(op, [condition, *branches], [output])


@maker("CAST", ANY_TYPE, weight=3)
def cast(draw, op, x):
    types = "FLOAT32 FLOAT32 FLOAT32 INT32 INT32 BOOL"
    types += " INT64 INT16 INT8 UINT8 FLOAT16" * draw.alone
    dtype = draw.pick(types.split())
    if x.name in draw.values and dtype == "UINT8":
        draw.values[x.name] = np.asarray(np.abs(draw.values[x.name]))
    if x.quantization and x.name in draw.values and draw.alone and draw.chance(0.7):
        x = draw.graph.inputs[0] = draw.graph.tensor(x.shape, x.dtype, x.name)
    if not draw.alone and (x.quantization or (x.dtype == FLOAT and dtype != FLOAT)):
        raise Unfit  # A rounding error would flip the result.
    return draw.add(op, [x], [draw.graph.tensor(x.shape, dtype)])


@maker("BITCAST", "FLOAT32 INT32 INT16", weight=0)
def bitcast(draw, op, x):
    dtype = draw.pick(["INT32", "INT16", "UINT32"])
    shape = x.shape
    if (x.dtype == "INT16") != (dtype == "INT16"):
        if dtype != "INT16" and shape[-1:] != (2,):
            raise Unfit
        shape = (*shape, 2) if dtype == "INT16" else shape[:-1]
    return draw.add(op, [x], [draw.graph.tensor(shape, dtype)])


@maker("QUANTIZE")
def quantize(draw, op, x):
    return draw.op(
        op, [x], dtype=draw.pick(["INT8", "INT8", "UINT8", "INT16"][: 2 + 2 * draw.alone])
    )


@maker("DEQUANTIZE", QUANTIZED.replace("FLOAT32", "") + " FLOAT16", weight=3)
def dequantize(draw, op, x):
    if draw.alone and draw.chance(0.4):
        weights = draw.op(op, [draw.constant(x.shape, x.dtype)], dtype=FLOAT)[0]
        return draw.op("ADD", [draw.input(x.shape, FLOAT), weights])
    return draw.op(op, [x], dtype=FLOAT)
