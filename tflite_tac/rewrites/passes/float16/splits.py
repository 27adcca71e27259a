"""Take a large value apart in integers, so that float16 only has to hold its small remainder."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.dims import Dims, dims, merged
from tflite_tac.analysis.patterns import floats_of, is_float, made_by, readers_past, scaling
from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.graph.edit import with_moved
from tflite_tac.graph.facts import moved
from tflite_tac.graph.ops import MOVERS, group
from tflite_tac.rewrites.emit.basics import cast
from tflite_tac.rewrites.emit.float16 import apply
from tflite_tac.rewrites.engine.builder import Builder, Declined
from tflite_tac.rewrites.engine.result import Site
from tflite_tac.rewrites.engine.rule import Rule

ANGLE, OFFSET = "split-angle", "split-offset"

_BASE = 128
_TABLES = 2
# A step between float16 values is 1/32 from here on.
_LARGE = 32
_MAX_DEPTH = 12
_VIEWS = group("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE TILE BROADCAST_TO SLICE STRIDED_SLICE")
# A whole turn more in an operand is a whole turn more or less in the result.
_KEEPING_TURNS = group(MOVERS, "ADD SUB NEG")


class _Integers(NamedTuple):
    """A float tensor that is `source` times `factor`, and then rearranged by `views`."""

    source: Tensor
    factor: float
    views: tuple[Op, ...]

    def emit(self, build: Builder) -> Tensor:
        """The same rearrangement of the integers themselves."""
        result = cast(build, self.source, "INT32")
        for view in self.views:
            output = build.tensor(dims(view.outputs[0]), "INT32")
            result = build.append(with_moved(view, [result], [output])).outputs[0]
        return result


def split_rules(model: Model, name: str) -> dict[Site, Rule]:
    """For `ANGLE` or `OFFSET`."""
    find = _angles if name == ANGLE else _offsets
    return {
        (index, subgraph.producers[op.outputs[0]]): Rule(name, frozenset({op.type}), propose)
        for index, subgraph in enumerate(model.subgraphs)
        for op, propose in find(subgraph)
    }


def _integers(subgraph: Subgraph, tensor: Tensor) -> _Integers | None:
    factor, views = 1.0, list[Op]()
    for _ in range(_MAX_DEPTH):
        op = made_by(subgraph.producer, tensor, _VIEWS | {"CAST", "MUL", "DIV"})
        if op is None:
            break
        if op.type == "CAST":
            source = op.present_inputs[0]
            is_whole = source.dtype in ("INT32", "INT64") and not source.is_quantized
            return _Integers(source, factor, tuple(reversed(views))) if is_whole else None
        if op.type in _VIEWS:
            views.append(op)
            tensor = moved(op)[0]
        elif (scaled := scaling(subgraph.producer, op)) and dims(scaled[0]) == dims(tensor):
            tensor, factor = scaled[0], factor * scaled[1]
        else:
            break
    return None


def _angles(subgraph: Subgraph) -> Iterator[tuple[Op, "partial[Tensor]"]]:
    """Products of positions and constant frequencies that only SIN and COS read."""
    if not subgraph.ops_of({"SIN", "COS"}):
        return
    for op in subgraph.ops_of({"MUL", "DIV", "BATCH_MATMUL", "FULLY_CONNECTED"}):
        if not is_float(op) or op.activation or op.input(2) or not _is_angle(subgraph, op):
            continue
        for at in (0, 1) if op.type in ("MUL", "BATCH_MATMUL") else (0,):
            positions = _integers(subgraph, op.present_inputs[at])
            rates = floats_of(subgraph.producer, op.present_inputs[1 - at])
            if positions and rates is not None and np.isfinite(rates).all() and rates.size:
                yield op, partial(_within_turns, positions, rates.astype(np.float64), at)


def _is_angle(subgraph: Subgraph, op: Op) -> bool:
    def consumers(tensor: Tensor) -> list[Op]:
        seen.append(tensor)
        return subgraph.consumers(tensor)

    seen: list[Tensor] = []
    types = {each.type for each, _ in readers_past(consumers, op.outputs[0], _KEEPING_TURNS)}
    is_clamped = any(each.activation for each in map(subgraph.producer, seen) if each)
    is_hidden = set(subgraph.outputs).isdisjoint(seen) and not is_clamped
    return bool(types) and types <= {"SIN", "COS"} and is_hidden


def _within_turns(
    positions: _Integers, rates: NDArray[np.float64], at: int, op: Op, build: Builder
) -> Tensor:
    """Each digit of a position looks its share of the angle up, less all whole turns."""
    rest, rates = _as_factors(build, op, at, positions.emit(build), rates)
    rates, shape = rates * positions.factor, dims(op.outputs[0])
    if rest.rank > len(shape) or rates.ndim > len(shape):
        raise Declined("it is no outer product")
    rest = build.reshape(rest, (1,) * (len(shape) - rest.rank) + dims(rest))
    rates = rates.reshape((1,) * (len(shape) - rates.ndim) + rates.shape)
    grid, shares = shape, []
    rates_lead = not _comes_first(dims(rest), rates.shape)
    if is_by_row := not rates_lead or _comes_first(rates.shape, dims(rest)):
        rest, rates = build.reshape(rest, (merged(dims(rest)), 1)), rates.reshape(1, -1)
        grid = (dims(rest)[0], rates.size)
    for _ in range(_TABLES):
        higher = build.op("FLOOR_DIV", [rest, build.ints(_BASE)], dims(rest))
        whole = build.op("MUL", [higher, build.ints(-_BASE)], dims(rest))
        digit = build.op("ADD", [whole, rest], dims(rest))
        shares.append((_row_of if is_by_row else _each_of)(build, digit, rates, grid))
        rest, rates = higher, _less_turns(rates * _BASE)
    angle = apply(build, "MUL", cast(build, rest, "FLOAT32"), rates)
    for share in shares:
        angle = apply(build, "ADD", angle, share)
    if is_by_row and rates_lead:
        angle = build.op("TRANSPOSE", [angle, build.ints([1, 0])], grid[::-1])
    return build.reshape(angle, shape)


def _comes_first(one: Dims, other: Dims) -> bool:
    """Whether all axes along which one operand varies come before those of the other."""
    count = max((at + 1 for at, size in enumerate(one) if size != 1), default=0)
    return all(size == 1 for size in other[:count])


def _row_of(build: Builder, digits: Tensor, rates: NDArray[np.float64], shape: Dims) -> Tensor:
    """A column of digits times a row of rates, in one kernel."""
    table = build.constant(_less_turns(np.outer(np.arange(_BASE), rates)))
    return build.op("GATHER", [table, build.reshape(digits, shape[:1])], shape)


def _each_of(build: Builder, digits: Tensor, rates: NDArray[np.float64], shape: Dims) -> Tensor:
    """Digits times rates, however the two are broadcast."""
    starts = build.ints(_BASE * np.arange(rates.size).reshape(rates.shape))
    places = build.reshape(build.op("ADD", [digits, starts], shape), [merged(shape)])
    table = build.constant(_less_turns(np.outer(rates, np.arange(_BASE))).ravel())
    return build.reshape(build.op("GATHER", [table, places], dims(places)), shape)


def _as_factors(
    build: Builder, op: Op, at: int, positions: Tensor, rates: NDArray[np.float64]
) -> tuple[Tensor, NDArray[np.float64]]:
    """The operands of a MUL that gives the same. A matrix product must have one term."""
    if op.type == "DIV" and not rates.all():
        raise Declined("it divides by 0")
    if op.type in ("MUL", "DIV"):
        return positions, rates if op.type == "MUL" else 1 / rates
    if op.type == "FULLY_CONNECTED":
        if rates.shape[1:] != (1,):
            raise Declined("it is no outer product")
        return build.reshape(positions, (*dims(op.outputs[0])[:-1], 1)), rates.ravel()
    shapes = [dims(tensor) for tensor in op.present_inputs]
    for side, name in enumerate(("adj_x", "adj_y")):
        if op.options.get(name):
            shapes[side] = (*shapes[side][:-2], shapes[side][-1], shapes[side][-2])
    if shapes[0][-1] != 1:
        raise Declined("it is no outer product")
    return build.reshape(positions, shapes[at]), rates.reshape(shapes[1 - at])


def _less_turns(angles: NDArray[np.float64]) -> NDArray[np.float64]:
    return (angles + math.pi) % math.tau - math.pi


def _offsets(subgraph: Subgraph) -> Iterator[tuple[Op, "partial[Tensor]"]]:
    """Integers less a large constant, and the parts of a large constant plus a small value."""
    for op in subgraph.ops_of({"ADD", "SUB"}):
        if (found := _shifted(subgraph, op)) and (whole := _integers(subgraph, found[0])):
            yield op, partial(_shifted_in_integers, whole, found[1])
    for op in subgraph.ops_of({"FLOOR"}):
        if is_float(op) and (chain := _clamped_sum(subgraph, op.present_inputs[0])):
            yield op, partial(_part, subgraph, chain, False)
            for reader in subgraph.consumers(op.outputs[0]):
                is_rest = reader.inputs == (op.inputs[0], op.outputs[0]) and not reader.activation
                if reader.type == "SUB" and is_rest:
                    yield reader, partial(_part, subgraph, chain, True)


def _with_constant(subgraph: Subgraph, op: Op) -> tuple[Tensor, NDArray[np.float64]] | None:
    for at in (0,) if op.type == "SUB" else (0, 1):
        values = floats_of(subgraph.producer, op.present_inputs[1 - at])
        if values is not None and values.size and float(np.abs(values).max()) < 2**31 - 2**7:
            return op.present_inputs[at], values.astype(np.float64)
    return None


def _shifted(subgraph: Subgraph, op: Op) -> tuple[Tensor, NDArray[np.float64]] | None:
    """The operand of an ADD or a SUB, and the large constant that it gains."""
    found = _with_constant(subgraph, op) if is_float(op) and not op.activation else None
    if not found or np.abs(found[1]).max() < _LARGE:
        return None
    return found[0], found[1] if op.type == "ADD" else -found[1]


def _shifted_in_integers(
    source: _Integers, offset: NDArray[np.float64], op: Op, build: Builder
) -> Tensor:
    if source.factor != 1 or source.source.dtype != "INT32":
        raise Declined("its operand is not a plain INT32")
    whole = build.op("ADD", [source.emit(build), build.ints(np.rint(offset))], dims(op.outputs[0]))
    rest, result = offset - np.rint(offset), cast(build, whole, "FLOAT32")
    return apply(build, "ADD", result, rest) if rest.any() else result


def _clamped_sum(subgraph: Subgraph, tensor: Tensor) -> list[Op]:
    """A sum with a large constant, and the clamps at whole numbers from there to this tensor."""
    op = made_by(subgraph.producer, tensor, ("ADD", "SUB", "MAXIMUM", "MINIMUM"))
    if op is None or op.type in ("ADD", "SUB"):
        return [op] if op and _shifted(subgraph, op) else []
    found = _with_constant(subgraph, op)
    is_whole = found and np.array_equal(found[1], np.rint(found[1]))
    before = _clamped_sum(subgraph, found[0]) if found and is_whole else []
    return [*before, op] if before else []


def _part(subgraph: Subgraph, chain: list[Op], is_fraction: bool, op: Op, build: Builder) -> Tensor:
    """The fraction or the whole part. `index-in-int32` keeps the latter out of floats."""
    source, offset = _shifted(subgraph, chain[0]) or (op.outputs[0], np.zeros(()))
    shape, rest = dims(chain[0].outputs[0]), offset - np.floor(offset)
    small = apply(build, "ADD", source, rest) if rest.any() else source
    floor = apply(build, "FLOOR", small)
    fraction = apply(build, "SUB", small, floor)
    whole = build.op("ADD", [cast(build, floor, "INT32"), build.ints(np.floor(offset))], shape)
    for clamp in chain[1:]:
        _, bound = _with_constant(subgraph, clamp) or (None, np.zeros(()))
        shape, inputs = dims(clamp.outputs[0]), [whole, build.ints(bound)]
        test = "GREATER_EQUAL" if clamp.type == "MAXIMUM" else "LESS"
        is_inside = cast(build, build.op(test, inputs, shape, dtype="BOOL"), "FLOAT32")
        fraction = apply(build, "MUL", fraction, is_inside)
        whole = build.op(clamp.type, inputs, shape)
    return fraction if is_fraction else cast(build, whole, "FLOAT32")
