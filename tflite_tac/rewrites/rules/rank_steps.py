"""Ops above rank 4 that treat each axis by itself, and so can go a few axes at a time."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import Dims, dims, fixed, grown, normal_axis
from tflite_tac.rewrites.idioms.basics import again
from tflite_tac.rewrites.idioms.cuts import Cut, cuts_of, forwards, reversed_along, sliced
from tflite_tac.rewrites.idioms.grouping import around, require_high_rank, steps
from tflite_tac.rewrites.idioms.margins import margins_of
from tflite_tac.rewrites.op_families import PADS
from tflite_tac.rewrites.rule import rule

Step = Callable[[Tensor, list[int | None], Dims], Tensor]
"""Given a low-rank view, the old axis that each of its axes must work on, and the new shape."""


@rule("lower-rank-slice", "SLICE STRIDED_SLICE")
def lower_rank_slice(op: Op, build: Builder) -> Tensor:
    """SLICE or STRIDED_SLICE above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    source, cuts = forwards(build, operands(op, 1)[0], cuts_of(op))

    def step(view: Tensor, axes: list[int | None], _: Dims) -> Tensor:
        pairs = zip(axes, dims(view), strict=True)
        return sliced(build, view, [Cut(size) if at is None else cuts[at] for at, size in pairs])

    sizes = {axis: cut.length for axis, cut in enumerate(cuts) if not cut.is_whole}
    return build.reshape(_stepwise(build, source, sizes, step), dims(op.outputs[0]))


@rule("lower-rank-pad", PADS)
def lower_rank_pad(op: Op, build: Builder) -> Tensor:
    """PAD, PADV2 or MIRROR_PAD above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    (source,), pads = operands(op, 1), margins_of(op)
    sizes = {
        axis: grown(dims(source), axis, sum(pair))[axis]
        for axis, pair in enumerate(pads)
        if any(pair)
    }
    step = _same_op(op, build, lambda axes: [(0, 0) if at is None else pads[at] for at in axes])
    return build.reshape(_stepwise(build, source, sizes, step), dims(op.outputs[0]))


@rule("lower-rank-tile", "TILE")
def lower_rank_tile(op: Op, build: Builder) -> Tensor:
    """TILE above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    source, multiples = operands(op, 2)
    times = fixed(*ints_of(multiples))
    pairs = enumerate(zip(dims(source), times, strict=True))
    sizes = {axis: size * count for axis, (size, count) in pairs if count != 1}
    step = _same_op(op, build, lambda axes: [1 if at is None else times[at] for at in axes])
    return build.reshape(_stepwise(build, source, sizes, step), dims(op.outputs[0]))


@rule("lower-rank-reverse", "REVERSE_V2")
def lower_rank_reverse(op: Op, build: Builder) -> Tensor:
    """REVERSE_V2 above rank 4 becomes one at rank 4 for each axis."""
    require_high_rank(op)
    source, axes = operands(op, 2)
    for axis in {normal_axis(axis, source.rank) for axis in ints_of(axes)}:
        if dims(source)[axis] != 1:
            source = reversed_along(build, source, axis)
    return source


def _stepwise(build: Builder, tensor: Tensor, new_sizes: dict[int, int], step: Step) -> Tensor:
    """Work on the axes of `new_sizes`. The result has the shape of the last step."""
    sizes = list(dims(tensor))
    for share in steps(sizes, list(new_sizes)):
        groups = around(sizes, share)
        view = build.reshape(tensor, groups.shape(sizes))
        for axis in share:
            sizes[axis] = new_sizes[axis]
        axes = [axis if axis in share else None for axis in groups.firsts]
        tensor = step(view, axes, groups.shape(sizes))
    return tensor


def _same_op(op: Op, build: Builder, operand: Callable[[list[int | None]], ArrayLike]) -> Step:
    """A step that repeats the op, with a new second input."""
    if operands(op, 1)[0].quantization != op.outputs[0].quantization:
        raise Declined("its input and output are quantized differently")

    def step(view: Tensor, axes: list[int | None], shape: Dims) -> Tensor:
        return again(op, build, [view, build.ints(operand(axes)), *op.inputs[2:]], shape)

    return step
