"""How Qualcomm's NPU rounds, as far as its simulator shows.

It holds floats in 16 bits, and has no infinity: a result stops at twice float16's largest number.
Layers and reductions add up in more bits than that.
"""

import math
from collections.abc import Callable

from tflite_tac.emulation.arithmetic import Arithmetic
from tflite_tac.emulation.totals import running_sum
from tflite_tac.graph import Op, Tensor
from tflite_tac.hardware.float16.survey import LARGEST
from tflite_tac.hardware.litert.qualcomm.hazards import LAST_EXPONENT, WIDEST_GAP

_LAST_DIVISOR = 2.0**14
_INVERSE_ROOT_OF_0 = 12856.0
_LOGISTIC_STEPS = 2.0**11
_SPOILT_BY = 65.2
_TURNS = (1 + 2.0**-11) / math.tau


def saturated(build: Arithmetic, value: Tensor) -> Tensor:
    """Halving makes room for the larger range, at the cost of the last subnormal bit."""
    half = _clamped(build, build.map("MUL", value, 0.5))
    return build.map("MUL", build.rounded(half), 2.0)


def _clamped(build: Arithmetic, value: Tensor) -> Tensor:
    return build.map("MINIMUM", build.map("MAXIMUM", value, -LARGEST), LARGEST)


def _unless_beyond(build: Arithmetic, x: Tensor, limit: float, good: Tensor, bad: float) -> Tensor:
    return build.where(build.map("LESS_EQUAL", build.map("ABS", x), limit, dtype="BOOL"), good, bad)


def _divide(build: Arithmetic, op: Op) -> Tensor:
    """It multiplies by the inverse, which is 0 where it would be subnormal. The compiler works out
    the inverse of a constant itself."""
    left, right = op.present_inputs
    if right.is_constant or op.activation:
        return op.outputs[0]
    inverse = build.rounded(_clamped(build, build.map("DIV", 1.0, right)))
    return build.map("MUL", left, _unless_beyond(build, right, _LAST_DIVISOR, inverse, 0.0))


def _exp(build: Arithmetic, op: Op) -> Tensor:
    return _unless_beyond(build, op.present_inputs[0], LAST_EXPONENT, op.outputs[0], -2 * LARGEST)


def _log(build: Arithmetic, op: Op) -> Tensor:
    return _unless_beyond(build, op.present_inputs[0], LARGEST, op.outputs[0], 0.0)


def _log_softmax(build: Arithmetic, op: Op) -> Tensor:
    """It adds up what EXP gives, garbage included. Which gaps give garbage varies, so all do."""
    (result,) = op.outputs
    lowest = build.reduced("REDUCE_MIN", result, (-1,))
    is_sound = build.map("GREATER_EQUAL", lowest, -WIDEST_GAP, dtype="BOOL")
    return build.map("SUB", result, build.where(is_sound, 0.0, _SPOILT_BY))


def _logistic(build: Arithmetic, op: Op) -> Tensor:
    """It has fixed steps, so a small result has few digits, and one below -8.3 is 0."""
    steps = build.map("ROUND", build.map("MUL", op.outputs[0], _LOGISTIC_STEPS))
    return build.map("MUL", steps, 1 / _LOGISTIC_STEPS)


def _wave(build: Arithmetic, op: Op) -> Tensor:
    """The angle is off by up to a thousandth of itself. This has the size of that error, though
    not its sign."""
    turns = saturated(build, build.map("MUL", op.present_inputs[0], _TURNS))
    return build.map(op.type, build.map("MUL", turns, math.tau))


def _inverse_root(build: Arithmetic, op: Op) -> Tensor:
    return build.map("RSQRT", build.map("MAXIMUM", op.present_inputs[0], _INVERSE_ROOT_OF_0**-2))


INSIDE: dict[str, Callable[[Arithmetic, Op], Tensor]] = {
    "COS": _wave,
    "CUMSUM": running_sum,
    "DIV": _divide,
    "EXP": _exp,
    "LOG": _log,
    "LOGISTIC": _logistic,
    "LOG_SOFTMAX": _log_softmax,
    "RSQRT": _inverse_root,
    "SIN": _wave,
}
"""As in `kernels`."""
