"""Find the tensors that hold a normalization's result, by multiplying out the ops after its root.

Converters spread (x - mean) * r * scale + shift over the ops in many ways. PyTorch's LayerNorm, for
one, arrives as x * r + (0 - r * mean).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.normalizations import Normalization
from tflite_tac.analysis.patterns import behind_reshapes, floats_of, is_float, kept_shape
from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.ops import RESHAPES, group

Array = NDArray[Any]
_ONE = np.ones(())
_OPS = group(RESHAPES, "BROADCAST_TO TILE ADD SUB MUL DIV NEG")
_MAX_DEPTH = 12


class Normalized(NamedTuple):
    """But for its activation, `op` gives scale * (source - centre) / root + shift."""

    op: Op
    scale: Array
    shift: Array


class _Polynomial(NamedTuple):
    terms: dict[str, Array]
    """By sorted letters: x is the source, m its mean, s the root, and r is 1 / s."""
    rows: Array | None = None
    """For each element, the number of the row whose mean or root it holds."""


def normalized(subgraph: Subgraph, norm: Normalization) -> Iterator[Normalized]:
    if not norm.root or norm.views or norm.is_pool or norm.offset:
        return
    expansion = _Expansion(subgraph, norm)
    seen, waiting = set[Op](), [norm.result]
    while waiting:
        for op in subgraph.consumers(waiting.pop()):
            if op in seen or not (found := expansion.of_op(op, _MAX_DEPTH)):
                continue
            seen.add(op)
            if result := expansion.as_result(op, found):
                yield result
            else:
                waiting.append(op.outputs[0])


class _Expansion:
    def __init__(self, subgraph: Subgraph, norm: Normalization) -> None:
        self.producer, self.norm = subgraph.producer, norm
        self.source = behind_reshapes(self.producer, norm.source)
        self.known: dict[Tensor, _Polynomial | None] = {}
        for tensor, letter in ((norm.centre, "m"), (norm.result, "r" if norm.is_inverse else "s")):
            if tensor:
                rows = np.arange(tensor.elements, dtype=np.int32).reshape(tensor.shape)
                self.known[tensor] = _Polynomial({letter: _ONE}, rows)

    def as_result(self, op: Op, found: _Polynomial) -> Normalized | None:
        terms, source = dict(found.terms), self.norm.source
        scale, shift = terms.pop("rx", None), terms.pop("", np.zeros(()))
        if scale is None or found.rows is None:
            return None
        if (self.norm.centre and np.any(terms.pop("mr", 0) + scale)) or terms:
            return None
        kept = kept_shape(source.shape, self.norm.axes)
        rows = np.arange(np.prod(kept), dtype=np.int32).reshape(kept)
        wanted = np.broadcast_to(rows, source.shape).ravel()
        is_aligned = np.array_equal(np.broadcast_to(found.rows, op.outputs[0].shape).flat, wanted)
        return Normalized(op, scale, shift) if is_aligned else None

    def of(self, tensor: Tensor, depth: int) -> _Polynomial | None:
        if tensor not in self.known:
            op, found = self.producer(tensor), None
            if (values := floats_of(self.producer, tensor)) is not None:
                found = _Polynomial({"": values.astype(np.float64)})
            elif behind_reshapes(self.producer, tensor) is self.source:
                found = _Polynomial({"x": _ONE})
            elif op and not op.activation and depth:
                found = self.of_op(op, depth - 1)
            self.known[tensor] = found
        return self.known[tensor]

    def of_op(self, op: Op, depth: int) -> _Polynomial | None:
        if op.type not in _OPS or not is_float(op):
            return None
        inputs, output = op.present_inputs, op.outputs[0]
        operands = inputs[:2] if op.type in ("ADD", "SUB", "MUL", "DIV") else inputs[:1]
        parts = [part for each in operands if (part := self.of(each, depth))]
        has_source = any("x" in key for part in parts for key in part.terms)
        if len(parts) < len(operands) or (has_source and output.elements != self.source.elements):
            return None
        try:
            if op.type == "TILE":
                # It raises unless the op only repeats axes of size 1, as broadcasting does.
                np.broadcast_shapes(inputs[0].shape, output.shape)
            if op.type in RESHAPES:
                return _reshaped(parts[0], inputs[0].shape, output.shape)
            if len(parts) == 2:
                return _combined(op.type, *parts)
        except ValueError:
            # The stored shapes don't fit each other.
            return None
        return _negated(parts[0]) if op.type == "NEG" else parts[0]


def _reshaped(found: _Polynomial, old: tuple[int, ...], new: tuple[int, ...]) -> _Polynomial:
    def moved(array: Array) -> Array:
        return array.reshape(()) if array.size == 1 else np.broadcast_to(array, old).reshape(new)

    terms = {key: moved(factor) for key, factor in found.terms.items()}
    return _Polynomial(terms, None if found.rows is None else moved(found.rows))


def _negated(found: _Polynomial) -> _Polynomial:
    return _Polynomial({key: -factor for key, factor in found.terms.items()}, found.rows)


def _combined(op_type: str, left: _Polynomial, right: _Polynomial) -> _Polynomial | None:
    if left.rows is not None and right.rows is not None and np.any(left.rows != right.rows):
        return None
    rows = right.rows if left.rows is None else left.rows
    if op_type == "DIV":
        (key, factor), *more = right.terms.items()
        if more or key not in ("", "s") or not factor.all():
            return None
        right = _Polynomial({key and "r": 1 / factor})
    if op_type in ("ADD", "SUB"):
        added = (right if op_type == "ADD" else _negated(right)).terms
        parts = [*left.terms.items(), *added.items()]
    else:
        pairs = ((a, b) for a in left.terms.items() for b in right.terms.items())
        parts = [("".join(sorted(a + b)), x * y) for (a, x), (b, y) in pairs]
    terms: dict[str, Array] = {}
    for key, factor in parts:
        terms[key] = terms.get(key, 0) + factor
    is_linear = all(len(set(key)) == len(key) for key in terms)
    return _Polynomial(terms, rows) if is_linear else None
