"""Formulas whose result fits float16, though a value on the way to it may not."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tflite_tac.analysis.masks import Softmax, may_mask_a_row
from tflite_tac.analysis.normalizations import VIEWS, Normalization, squared
from tflite_tac.analysis.patterns import (
    is_float,
    readers_past,
    reduced_axes,
    scaling,
    with_scalar,
)
from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.ops import MOVERS, RESHAPES, group
from tflite_tac.hardware.float16.survey import FAINT, LARGEST, LEAST_NORMAL, Finding, Survey, named

# A sum of fewer values only overflows if the values themselves are near the limit.
_MANY = 64
# The second float16 above 0. Keras's epsilon of 1e-7 is just below.
_VANISHING = 2.0**-23
_ON_THE_WAY = group(MOVERS, "SUM MEAN AVERAGE_POOL_2D MAXIMUM STABLEHLO_REDUCE_WINDOW")


class Quotient(NamedTuple):
    """`end` divides what `start` gives: a SUM by its count, or an EXP by a total."""

    start: Op
    end: Op


class Softplus(NamedTuple):
    exp: Op
    log: Op
    addend: float


class SumOfPowers(NamedTuple):
    """`end` is the LOG of the total, or divides the powers by it."""

    exp: Op
    total: Op
    end: Op


class Vanishing(NamedTuple):
    op: Op
    reader: Op
    epsilon: float


def squares(survey: Survey) -> Iterator[Finding]:
    """The squares in a normalization or a variance leave float16's range, though its result fits.

    Values above 256 overflow, and those below 0.001 fade.
    """
    for norm in survey.normalizations:
        is_result = not norm.root and norm.reduction.type == "SUM" and norm.gain >= norm.count
        if norm.square in survey.fused or (is_result and not way_to_root(survey, norm.result)):
            continue
        ops = [op for op in norm.ops if op.type not in VIEWS]
        if survey.is_absorbed(norm.result, 1) and not norm.root:
            continue
        if found := survey.overflow(ops, "the squares", norm) or _faded(survey, norm, ops):
            yield found
    known = {norm.square for norm in survey.normalizations}
    for op in survey.subgraph.ops:
        is_other = op not in known and squared(survey.producer, op)
        path = way_to_root(survey, op.outputs[0]) if is_other else []
        if path and (found := survey.overflow([op], "the squares")):
            yield replace(found, ops=[op, *path])


def way_to_root(survey: Survey, tensor: Tensor, depth: int = 4) -> list[Op]:
    """The ops up to a root or a logarithm that soon brings large values back into range."""
    for op, _ in readers_past(survey.subgraph.consumers, tensor, _ON_THE_WAY):
        if op.type in ("SQRT", "RSQRT", "LOG", "POW"):
            return [op]
        passes = depth and (op.type in ("ADD", "SUB") or scaling(survey.producer, op))
        if passes and (rest := way_to_root(survey, op.outputs[0], depth - 1)):
            return [op, *rest]
    return []


def _faded(survey: Survey, norm: Normalization, ops: list[Op]) -> Finding | None:
    readers = readers_past(survey.subgraph.consumers, norm.result)
    divides = any(op.type == "DIV" and op.inputs[1] is read for op, read in readers)
    if not norm.root or not (norm.is_inverse or divides) or norm.least >= FAINT:
        return None
    if not (seen := survey.seen(norm.root.present_inputs[0])):
        is_large = survey.proven.of(norm.root.present_inputs[0]).low / norm.gain >= LEAST_NORMAL
        message = "the squares of small values become 0, and the epsilon is too small to help"
        return None if is_large else Finding(False, message, ops, norm)
    if (least := seen.low / norm.gain) >= LEAST_NORMAL:
        return None
    # A row of zeros is right, if the epsilon is left to divide it by.
    is_shown = least < FAINT and (least > 0 or norm.outer.value < _VANISHING)
    message = f"the mean of {named(norm.square)} falls to {least:.3g} on these inputs"
    return Finding(is_shown, f"{message}; float16 fades below {LEAST_NORMAL:.0e}", ops, norm)


def epsilons(survey: Survey) -> Iterator[Finding]:
    """An epsilon that guards a LOG or a division is 0 in float16."""
    consumers = survey.subgraph.consumers
    inside = {op for norm in survey.normalizations for op in norm.tail if norm.root}
    for op in survey.subgraph.ops:
        found = op.type in ("ADD", "MAXIMUM") and is_float(op) and with_scalar(survey.producer, op)
        if not found or not 0 < found[1] < _VANISHING or op in inside:
            continue
        seen = survey.seen(op.outputs[0])
        low, high = seen or survey.proven.of(op.outputs[0])
        if low >= LEAST_NORMAL or high <= -LEAST_NORMAL:
            continue
        for reader, read in readers_past(consumers, op.outputs[0], RESHAPES | {"SQRT"}):
            after = [each.type for each in consumers(reader.outputs[0])]
            if (
                reader.type == "RSQRT"
                or (reader.type == "LOG" and after != ["MAXIMUM"])
                or (reader.type == "DIV" and reader.inputs[1] is read)
            ):
                message = f"the epsilon {found[1]:.3g} before {named(reader)} vanishes"
                message += f", and the sum falls to {low:.3g} on these inputs" * bool(seen)
                is_shown = bool(seen) and 0 <= low < _VANISHING
                yield Finding(is_shown, message, [op, reader], Vanishing(op, reader, found[1]))


def sums(survey: Survey) -> Iterator[Finding]:
    """A mean is written as a SUM and a division, and the SUM overflows."""
    inside = {norm.reduction for norm in survey.normalizations}
    for op in survey.subgraph.ops:
        if op.type != "SUM" or not is_float(op) or op in inside or reduced_axes(op) is None:
            continue
        source, total = op.present_inputs[0], op.outputs[0]
        is_long = source.is_resizable or source.elements >= _MANY * total.elements
        for reader, read in readers_past(survey.subgraph.consumers, total):
            scaled = scaling(survey.producer, reader)
            divides = abs(scaled[1]) < 1 if scaled else reader.type == "DIV"
            fits = (
                divides and (scaled or reader.inputs[0] is read) and (is_long or survey.seen(total))
            )
            if fits and (found := survey.overflow([op], "the sum", Quotient(op, reader))):
                yield replace(found, ops=[op, reader])


def exponentials(survey: Survey) -> Iterator[Finding]:
    """An EXP overflows from 11 on, where a LOG or a division would bring it back into range.

    That is so in softplus, and in a sigmoid or softmax that is written out.
    """
    for op in survey.subgraph.ops:
        if op.type == "EXP" and is_float(op) and not survey.is_absorbed(op.outputs[0], 1):
            for ops, pattern in _uses_of_power(survey, op):
                if found := survey.overflow(ops[:-1], "the exponential", pattern):
                    yield replace(found, ops=[*found.ops, ops[-1]])


def _uses_of_power(survey: Survey, exp: Op) -> Iterator[tuple[list[Op], object]]:
    consumers, power = survey.subgraph.consumers, exp.outputs[0]
    for middle in consumers(power):
        if middle.type not in ("ADD", "SUM") or not is_float(middle) or middle.activation:
            continue
        _, addend = (middle.type == "ADD" and with_scalar(survey.producer, middle)) or (None, 0)
        for end, read in readers_past(consumers, middle.outputs[0]):
            divides = end.type == "DIV" and end.inputs[1] is read
            if end.type != "LOG" and not (divides and not end.present_inputs[0].is_constant):
                continue
            pattern: object = None
            is_own = end.type == "LOG" or end.inputs[0] is power
            if is_own and middle.type == "SUM":
                pattern = SumOfPowers(exp, middle, end)
            elif is_own and addend > 0 and end.type == "LOG":
                pattern = Softplus(exp, end, addend)
            elif is_own and addend == 1:
                pattern = Quotient(exp, end)
            yield [exp, middle, end], pattern


def masks(survey: Survey) -> Iterator[Finding]:
    """A finite mask such as -1e9 becomes -inf, so a row that is wholly masked gives NaN."""
    return (each for each, size in _masked_rows(survey) if size < float("inf"))


def infinite_masks(survey: Survey) -> Iterator[Finding]:
    """A row that is wholly masked by -inf gives NaN, in float32 and on XNNPACK too."""
    return (each for each, size in _masked_rows(survey) if size == float("inf"))


def _masked_rows(survey: Survey) -> Iterator[tuple[Finding, float]]:
    for softmax in survey.softmaxes:
        if softmax.is_guarded:
            continue
        lowest = survey.measured.row_peaks.get(softmax.logits)
        if lowest is not None:
            if lowest < -LARGEST:
                message = f"on these inputs, a whole row of {named(softmax.op)} is {lowest:.3g}"
                yield Finding(True, message, _with_carriers(softmax), softmax), -lowest
        elif softmax.masks and may_mask_a_row(survey.producer, softmax, LARGEST):
            size = max(mask.size for mask in softmax.masks)
            message = f"a row that is wholly masked by {-size:.3g} gives NaN"
            yield Finding(False, message, _with_carriers(softmax), softmax), size


def _with_carriers(softmax: Softmax) -> list[Op]:
    return [softmax.op, *softmax.carriers]
