"""The values that an integer tensor can hold, whatever a model's inputs are."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.op_families import MOVERS, moved

Bounds = tuple[int, int]
"""The least value and the greatest."""

_MAX_SIZE = 2**31 - 1
_MAX_DEPTH = 24
_MAX_VISITS = 96
_ADDS_ZEROS = ("PAD", "PADV2", "SPACE_TO_BATCH_ND")
_EXTREMES = ("REDUCE_MAX", "REDUCE_MIN")


def type_bounds(dtype: str) -> Bounds | None:
    """None for a type that is no integer."""
    found = NUMPY_TYPES.get(dtype)
    if found is None or found.kind not in "biu":
        return None
    return (0, 1) if found.kind == "b" else (int(np.iinfo(found).min), int(np.iinfo(found).max))


def fits(bounds: Bounds, dtype: str) -> bool:
    limits = type_bounds(dtype)
    return limits is not None and limits[0] <= bounds[0] and bounds[1] <= limits[1]


class IntegerBounds:
    """Looks at a limited number of producers. Past those, a tensor holds what its type can."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._known: dict[Tensor, Bounds] = {}
        self._depth = 0

    def of(self, tensor: Tensor) -> Bounds:
        if tensor not in self._known:
            self._known[tensor] = self.of_output(self._producer(tensor), tensor)
        return self._known[tensor]

    def of_output(self, op: Op | None, tensor: Tensor) -> Bounds:
        whole = type_bounds(tensor.dtype)
        if whole is None:
            raise Declined(f"{tensor.name!r} is {tensor.dtype}, whose values have no bounds")
        if (values := tensor.values()) is not None:
            return int(values.min()), int(values.max())
        self._depth += 1
        try:
            found = self._result(op, tensor) if op and not tensor.is_quantized else None
        except Declined:
            found = None
        finally:
            self._depth -= 1
        # A result that overflows its type wraps around.
        return found if found and fits(found, tensor.dtype) else whole

    def _producer(self, tensor: Tensor) -> Op | None:
        in_reach = self._depth < _MAX_DEPTH and len(self._known) < _MAX_VISITS
        return self._build.producer(tensor) if in_reach else None

    def _result(self, op: Op, output: Tensor) -> Bounds | None:
        if op.type in MOVERS:
            zeros = [(0, 0)] if op.type in _ADDS_ZEROS else []
            return _hull([*map(self.of, moved(op)), *zeros])
        if op.type in _BINARY:
            found = _BINARY[op.type](*map(self.of, operands(op, 2)))
            # Each fused activation moves values towards zero.
            return _hull([found, (0, 0)]) if op.options.get("fused_activation_function") else found
        (source,) = operands(op, 1)
        if op.type in ("ARG_MAX", "ARG_MIN"):
            return 0, _most([dims(source)[ints_of(operands(op, 2)[1])[0]]]) - 1
        if op.type == "TOPK_V2":
            return self.of(source) if output is op.outputs[0] else (0, _most(dims(source)[-1:]) - 1)
        if op.type in ("SHAPE", "WHERE"):
            return 0, max((_most([size]) for size in dims(source)), default=0)
        if op.type in ("SUM", "CUMSUM"):
            axes = {axis % source.rank for axis in ints_of(operands(op, 2)[1])}
            return _product(self.of(source), (0, _most(dims(source)[axis] for axis in axes)))
        if op.type == "RANGE":
            # The kernel also takes the distance between the two ends.
            start, limit = map(self.of, operands(op, 2))
            return _hull([start, limit, _BINARY["SUB"](limit, start)])
        if op.type == "ONE_HOT":
            return _hull(map(self.of, operands(op, 4)[2:]))
        if op.type == "NEG":
            return _product(self.of(source), (-1, -1))
        # A reduction of nothing gives the type's own limit.
        is_picked = op.type == "CAST" or (op.type in _EXTREMES and source.elements)
        return self.of(source) if is_picked else None


def _most(sizes: Iterable[int]) -> int:
    """How many values these dimensions can span. The runtime counts them in 32 bits."""
    sizes = list(sizes)
    return _MAX_SIZE if min(sizes, default=0) < 0 else math.prod(sizes)


def _hull(bounds: Iterable[Bounds]) -> Bounds:
    ends = [end for pair in bounds for end in pair]
    return min(ends), max(ends)


def _product(left: Bounds, right: Bounds) -> Bounds:
    return _hull((a * right[0], a * right[1]) for a in left)


def _quotient(left: Bounds, right: Bounds) -> Bounds:
    if right[0] > 0:
        # One more, for a division that rounds towards zero.
        low, high = _hull((a // right[0], a // right[1]) for a in left)
        return low, high + (high < 0)
    return _product(left, (-1, 1))


def _remainder(left: Bounds, right: Bounds) -> Bounds:
    if left[0] == -_MAX_SIZE - 1 and right[0] <= -1 <= right[1]:
        # In 32 bits the processor would trap on the quotient, which overflows.
        return _hull([_quotient(left, right), right])
    return min(right[0] + 1, 0), max(right[1] - 1, 0)


_BINARY: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "ADD": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "SUB": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "MUL": _product,
    "DIV": _quotient,
    "FLOOR_DIV": _quotient,
    "FLOOR_MOD": _remainder,
    "MAXIMUM": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "MINIMUM": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
}
