"""Op types that rules and shape inference treat alike."""

import math
from dataclasses import replace

from tflite_tac.graph import Activation, Op, Tensor


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNARY = family(
    """ABS CAST CEIL COMPLEX_ABS COS DEQUANTIZE ELU EXP FAKE_QUANT FLOOR GELU HARD_SWISH IMAG
    LEAKY_RELU LOG LOGICAL_NOT LOGISTIC NEG QUANTIZE REAL RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND
    RSQRT SIGN SIN SQRT SQUARE TANH"""
)
COMPARISONS = family("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
BINARY = COMPARISONS | family(
    """ADD ATAN2 BITWISE_XOR DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL POW
    RIGHT_SHIFT SQUARED_DIFFERENCE SUB"""
)
BROADCASTING = BINARY | family("ADD_N PRELU SELECT_V2")
REDUCTIONS = family("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ALL REDUCE_ANY")
RESHAPES = family("RESHAPE SQUEEZE EXPAND_DIMS")
PADS = family("PAD PADV2 MIRROR_PAD")
SLICES = family("SLICE STRIDED_SLICE")

CLAMPS: dict[int, tuple[float, float]] = {
    Activation.RELU: (0, math.inf),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}
"""The fused activations that only clamp, with their bounds. Each is also an op of that name."""

_FIRST = """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE GATHER GATHER_ND TILE
    BROADCAST_TO REVERSE_V2 UNPACK SPLIT_V PAD MIRROR_PAD SPACE_TO_DEPTH DEPTH_TO_SPACE
    SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"""

MOVERS: dict[str, slice] = {
    **dict.fromkeys(_FIRST.split(), slice(0, 1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    **dict.fromkeys(("SPLIT", "FILL"), slice(1, 2)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), slice(1, 3)),
    "PADV2": slice(0, 3, 2),
    "DYNAMIC_UPDATE_SLICE": slice(0, 2),
}
"""Ops that only move values, and the inputs that hold those. Some also add zeros."""


def moved(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.inputs[MOVERS[op.type]] if tensor is not None]


def with_moved(op: Op, values: list[Tensor], outputs: list[Tensor]) -> Op:
    """The same op on other values."""
    inputs = list(op.inputs)
    inputs[MOVERS[op.type]] = values
    return replace(op, inputs=tuple(inputs), outputs=tuple(outputs))
