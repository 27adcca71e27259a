"""The least and the greatest value that a tensor can hold, by interval arithmetic."""

import math
from collections.abc import Callable, Iterable, Mapping
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from tflite_tac.analysis.constants import scale_and_zero
from tflite_tac.analysis.dims import dims, normal_axis
from tflite_tac.analysis.patterns import (
    Producer,
    behind_reshapes,
    is_below_peak,
    lines_up,
    made_by,
    scalar_of,
    scaling,
    with_scalar,
)
from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Activation, Op, Tensor
from tflite_tac.graph.facts import moved
from tflite_tac.graph.op import CLAMPS
from tflite_tac.graph.ops import MOVERS, POOLS, RESIZES, group
from tflite_tac.graph.tensor import NUMPY_TYPES


class Range(NamedTuple):
    """Real numbers, both included. Those of an integer tensor are Python's exact ints."""

    low: float
    high: float

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high

    def clipped(self, low: float, high: float) -> "Range":
        return Range(*(min(max(end, low), high) for end in self))


ANY_VALUE = Range(-math.inf, math.inf)
_ZERO = Range(0, 0)
_MAX_SIZE = 2**31 - 1
_MAX_DEPTH = 48
MAX_LOOK_BACK = 96
"""A bound on visits that keeps one question for each op of a graph linear."""


def type_range(dtype: str) -> Range:
    """ANY_VALUE for a type that is no integer."""
    found = NUMPY_TYPES.get(dtype)
    if found is None or found.kind not in "biu":
        return ANY_VALUE
    return Range(0, 1) if found.kind == "b" else Range(np.iinfo(found).min, np.iinfo(found).max)


def stored_range(tensor: Tensor) -> Range:
    """The real numbers that a tensor with one scale can hold."""
    scale, zero = scale_and_zero(tensor)
    return Range(*(scale * (end - zero) for end in type_range(tensor.dtype)))


class Ranges:
    """Answers for the tensors of one graph. Where nothing more is known, a range is the type's.

    It looks back through `producer`, to a limited depth and at most `max_visits` times. A
    quantized tensor counts as the real numbers that it stands for. A `measured` range takes the
    place of a proven one. Where a value is NaN, nothing is claimed of what is made from it.
    """

    def __init__(
        self,
        producer: Callable[[Tensor], Op | None],
        measured: Mapping[Tensor, Range] | None = None,
        max_visits: float = math.inf,
    ) -> None:
        self._producer = producer
        self._known = dict(measured or {})
        self._visits_left = max_visits
        self._depth = 0

    def of(self, tensor: Tensor) -> Range:
        if tensor not in self._known:
            if self._depth >= _MAX_DEPTH or self._visits_left <= 0:
                return self.of_output(None, tensor)
            self._visits_left -= 1
            self._known[tensor] = self.of_output(self._producer(tensor), tensor)
        return self._known[tensor]

    def of_output(self, op: Op | None, tensor: Tensor) -> Range:
        """For an op that need not be in the graph yet."""
        whole = type_range(tensor.dtype)
        self._depth += 1
        try:
            if tensor.is_quantized and whole is not ANY_VALUE:
                return stored_range(tensor)
            if (values := tensor.values()) is not None and values.dtype.kind != "c":
                found = Range(values.min().item() + 0, values.max().item() + 0)
            elif op is not None and op.has_operands and not tensor.is_variable:
                found = _activated(op, self._result(op, tensor))
            else:
                return whole
        except Unknown:
            return ANY_VALUE if tensor.is_quantized else whole
        finally:
            self._depth -= 1
        # An integer that overflows its type wraps around, and NaN compares with nothing.
        return found if whole.holds(found) else whole

    def _result(self, op: Op, output: Tensor) -> Range:
        inputs = op.present_inputs
        source = inputs[0]
        if op.type in MOVERS:
            adds_zeros = op.type in ("PAD", "PADV2", "SPACE_TO_BATCH_ND") and not op.operand(
                "value"
            )
            return _hull([*map(self.of, moved(op)), *[_ZERO] * adds_zeros])
        if op.type in _FIXED:
            return _FIXED[op.type]
        if op.type in _UNARY:
            return _UNARY[op.type](self.of(source))
        if op.type == "MUL" and inputs[0] is inputs[1]:
            return _square(self.of(source))
        if is_below_peak(self._producer, op):
            return Range(-math.inf, 0)
        if op.type == "DIV" and (share := _share_of_peak(self._producer, inputs[1], source)):
            return Range(-1 / share, 1 / share)
        if op.type in _BINARY:
            is_integer = type_range(output.dtype) is not ANY_VALUE
            combine = (is_integer and _INTEGER_BINARY.get(op.type)) or _BINARY[op.type]
            return combine(self.of(inputs[0]), self.of(inputs[1]))
        if op.type in _WITHIN_INPUT and source.elements:
            return self.of(source)
        if op.type == "CAST":
            return self._cast(source, output.dtype)
        if op.type in ("SUM", "CUMSUM"):
            count = _most(dims(source)[axis] for axis in _axes(op))
            return _product(self.of(source), Range(0, count))
        if op.type in ("ARG_MAX", "ARG_MIN"):
            return Range(0, _most(dims(source)[axis] for axis in _axes(op)) - 1)
        if op.type == "TOPK_V2":
            indices = Range(0, _most(dims(source)[-1:]) - 1)
            return self.of(source) if output is op.outputs[0] else indices
        if op.type in ("SHAPE", "WHERE"):
            return Range(0, max((_most([size]) for size in dims(source)), default=0))
        if op.type == "RANGE":
            # The kernel also takes the distance between the two ends.
            start, limit = map(self.of, inputs[:2])
            return _hull([start, limit, _difference(limit, start)])
        return _hull(map(self.of, inputs[2:4])) if op.type == "ONE_HOT" else ANY_VALUE

    def _cast(self, source: Tensor, dtype: str) -> Range:
        # CAST reads the stored integers of a quantized tensor.
        found = type_range(source.dtype) if source.is_quantized else self.of(source)
        truncates = type_range(source.dtype) is ANY_VALUE and type_range(dtype) is not ANY_VALUE
        return _truncated(found) if truncates else found


def _truncated(values: Range) -> Range:
    """With room for the rounding of the floats, which a range of real numbers does not show."""
    slack = 1 + max(map(abs, values)) / 256
    if not math.isfinite(slack):
        return ANY_VALUE
    low, high = int(values.low - slack), int(values.high + slack)
    return Range(max(low, 0) if values.low >= 0 else low, high)


def _share_of_peak(producer: Producer, bound: Tensor, source: Tensor) -> float:
    """A number k such that `bound` is positive and at least k * |source|, or 0."""
    exact = _before_power_of_two(producer, behind_reshapes(producer, bound))
    floor = made_by(producer, behind_reshapes(producer, exact or bound), ("MAXIMUM",))
    tensor, least = (floor and with_scalar(producer, floor)) or (bound, 0)
    if larger := made_by(producer, tensor, ("MAXIMUM",)):
        sizes = (made_by(producer, each, ("ABS",)) for each in larger.present_inputs)
        return float(least > 0 and not exact and any(s and s.inputs[0] is source for s in sizes))
    scale = made_by(producer, tensor, ("MUL",))
    tensor, share = (scale and scaling(producer, scale)) or (tensor, 1)
    top = made_by(producer, behind_reshapes(producer, tensor), ("REDUCE_MAX",))
    size = top and lines_up(bound, top) and made_by(producer, top.present_inputs[0], ("ABS",))
    share /= 4 if exact else 1
    return max(share, 0) if least > 0 and size and size.inputs[0] is source else 0


def _before_power_of_two(producer: Producer, tensor: Tensor) -> Tensor | None:
    """The x of POW(4, FLOOR(LOG(x) / LOG(4)))."""
    power = made_by(producer, tensor, ("POW",))
    if not power or scalar_of(producer, power.present_inputs[0]) != 4:
        return None
    whole = made_by(producer, power.present_inputs[1], ("FLOOR",))
    scale = whole and made_by(producer, whole.present_inputs[0], ("MUL",))
    scaled = scale and scaling(producer, scale)
    log = scaled and made_by(producer, scaled[0], ("LOG",))
    is_binary = scaled and math.isclose(scaled[1] * math.log(4), 1, rel_tol=1e-6)
    return log.inputs[0] if log and is_binary else None


def _activated(op: Op, found: Range) -> Range:
    if not op.activation:
        return found
    if op.activation not in CLAMPS:
        return ANY_VALUE
    clipped = found.clipped(*CLAMPS[op.activation])
    # Some kernels ignore a fused activation.
    is_applied = op.outputs[0].dtype == "FLOAT32" and op.type not in MOVERS
    return clipped if is_applied else _hull([found, clipped])


def _axes(op: Op) -> set[int]:
    source, axes = op.present_inputs[:2]
    if (values := axes.ints()) is None:
        raise Unknown("its axes are computed at run time")
    return {normal_axis(axis, source.rank) for axis in values}


def _most(sizes: Iterable[int]) -> int:
    """How many values these dimensions can span. The runtime counts them in 32 bits."""
    sizes = list(sizes)
    return _MAX_SIZE if min(sizes, default=0) < 0 else math.prod(sizes)


def _hull(ranges: Iterable[Range]) -> Range:
    ends = [end for each in ranges for end in each]
    return Range(min(ends), max(ends))


def _difference(left: Range, right: Range) -> Range:
    return Range(left.low - right.high, left.high - right.low)


def _product(left: Range, right: Range) -> Range:
    # An infinite end stands for a large number, so 0 times it is 0.
    products = [a and b and a * b for a in left for b in right]
    return Range(min(products), max(products))


def _magnitude(values: Range) -> Range:
    return Range(max(values.low, -values.high, 0), max(values.high, -values.low))


def _square(values: Range) -> Range:
    return _product(_magnitude(values), _magnitude(values))


def _inverse(values: Range) -> Range:
    if values.low < 0 <= values.high or not values.high:
        return ANY_VALUE
    return Range(1 / values.high, 1 / values.low if values.low else math.inf)


def _root(values: Range) -> Range:
    return Range(*map(math.sqrt, values.clipped(0, math.inf)))


def _integer_quotient(left: Range, right: Range) -> Range:
    if right.low <= 0:
        return _product(left, Range(-1, 1))
    low, high = _hull(Range(a // right.low, a // right.high) for a in left)
    # One more, for a division that rounds towards zero.
    return Range(low, high + (high < 0))


def _integer_remainder(left: Range, right: Range) -> Range:
    if left.low == -_MAX_SIZE - 1 and right.low <= -1 <= right.high:
        # In 32 bits the processor would trap on the quotient, which overflows.
        return _hull([_integer_quotient(left, right), right])
    return Range(min(right.low + 1, 0), max(right.high - 1, 0))


_FIXED = {
    **dict.fromkeys(("LOGISTIC", "SOFTMAX", "RELU_0_TO_1"), Range(0, 1)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION", "SIN", "COS", "SIGN"), Range(-1, 1)),
    "LOG_SOFTMAX": Range(-math.inf, 0),
}
# Their results lie between the least and the greatest value of their first input.
_WITHIN_INPUT = group(POOLS, RESIZES, "MEAN REDUCE_MAX REDUCE_MIN DEQUANTIZE")
_UNARY: dict[str, Callable[[Range], Range]] = {
    **{Activation(code).name: methodcaller("clipped", *ends) for code, ends in CLAMPS.items()},
    "NEG": lambda x: _difference(_ZERO, x),
    **dict.fromkeys(
        ("FLOOR", "CEIL", "ROUND"), lambda x: Range(float(np.floor(x.low)), float(np.ceil(x.high)))
    ),
    "ABS": _magnitude,
    "SQUARE": _square,
    "SQRT": _root,
    "RSQRT": lambda x: _inverse(_root(x)),
    "EXP": lambda x: Range(*(math.exp(end) if end < 700 else math.inf for end in x)),
}
_BINARY: dict[str, Callable[[Range, Range], Range]] = {
    "ADD": lambda a, b: Range(a.low + b.low, a.high + b.high),
    "SUB": _difference,
    "MUL": _product,
    "DIV": lambda a, b: _product(a, _inverse(b)),
    "FLOOR_DIV": lambda a, b: _difference(_product(a, _inverse(b)), Range(0, 1)),
    "FLOOR_MOD": lambda a, b: _hull([b, _ZERO]),
    "SQUARED_DIFFERENCE": lambda a, b: _square(_difference(a, b)),
    "MAXIMUM": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high)),
    "MINIMUM": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high)),
}
_INTEGER_BINARY = {
    "DIV": _integer_quotient,
    "FLOOR_DIV": _integer_quotient,
    "FLOOR_MOD": _integer_remainder,
}
