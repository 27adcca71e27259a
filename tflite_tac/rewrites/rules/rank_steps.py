"""Ops above rank 4 that treat each axis by itself, and so can go a few axes at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.dims import Dims, dims, fixed, normal_axis
from tflite_tac.rewrites.grouping import around, require_high_rank, steps
from tflite_tac.rewrites.indexing import WHOLE, index_of
from tflite_tac.rewrites.op_families import PADS
from tflite_tac.rewrites.rule import Declined, rule

Step = Callable[[Tensor, list[int | None], Dims], Tensor]
"""Given a low-rank view, the old axis that each of its axes must work on, and the new shape."""


@rule("lower-rank-slice", "SLICE STRIDED_SLICE")
def lower_rank_slice(op: Op, build: Builder) -> Tensor:
    """SLICE or STRIDED_SLICE above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    source, *bounds = operands(op, len(op.inputs))
    cuts = _ranges(op, dims(source), [ints_of(bound) for bound in bounds])
    return build.reshape(_sliced(build, source, cuts), dims(op.outputs[0]))


@rule("lower-rank-pad", PADS)
def lower_rank_pad(op: Op, build: Builder) -> Tensor:
    """PAD, PADV2 or MIRROR_PAD above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    source, paddings = operands(op, 2)
    flat = ints_of(paddings)
    pads = dict(enumerate(zip(flat[::2], flat[1::2], strict=True)))
    sizes = {
        axis: size + (sum(pads[axis]) if size > 0 else -sum(pads[axis]))
        for axis, size in enumerate(dims(source))
        if any(pads[axis])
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
    tensor, axes = operands(op, 2)
    sizes = dims(tensor)
    step = _same_op(op, build, lambda old: [new for new, at in enumerate(old) if at is not None])
    # The CPU kernel reverses only axes that stand together.
    for axis in {normal_axis(axis, len(sizes)) for axis in ints_of(axes)}:
        if sizes[axis] != 1:
            tensor = build.reshape(_stepwise(build, tensor, {axis: sizes[axis]}, step), sizes)
    return tensor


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


def _same_op(
    op: Op, build: Builder, operand: Callable[[list[int | None]], Sequence[int | Sequence[int]]]
) -> Step:
    """A step that repeats the op, with a new second input."""
    if operands(op, 1)[0].quantization != op.outputs[0].quantization:
        raise Declined("its input and output are quantized differently")

    def step(view: Tensor, axes: list[int | None], shape: Dims) -> Tensor:
        result = build.tensor(shape, view)
        inputs = view, build.ints(operand(axes)), *op.inputs[2:]
        build.append(replace(op, inputs=inputs, outputs=(result,), origin=None))
        return result

    return step


def _ranges(op: Op, sizes: Dims, bounds: list[tuple[int, ...]]) -> dict[int, range]:
    """What is taken of each axis that is not taken whole."""
    entries = [entry for entry in index_of(op, sizes, bounds) if entry is not None]
    found = {}
    for axis, entry in enumerate(entries):
        if entry != WHOLE:
            every = range(*fixed(sizes[axis]))
            taken = every[entry] if isinstance(entry, slice) else every[entry:][:1]
            if taken != every:
                found[axis] = taken if len(taken) > 1 else range(taken[0], taken[0] + 1)
    return found


def _sliced(build: Builder, source: Tensor, cuts: dict[int, range]) -> Tensor:
    def step(view: Tensor, axes: list[int | None], shape: Dims) -> Tensor:
        pairs = zip(axes, view.shape, strict=True)
        taken = [range(size) if axis is None else cuts[axis] for axis, size in pairs]
        begin = build.ints([each[0] for each in taken])
        # SLICE makes a tensor dynamic if its input is resizable, and a GPU then fails to load.
        if not view.is_resizable and all(each.step == 1 for each in taken):
            return build.op("SLICE", [view, begin, build.ints(shape)], shape)
        ends = [each[-1] + (1 if each.step > 0 else -1) for each in taken]
        open_ended = [end < 0 or size < 0 for end, size in zip(ends, shape, strict=True)]
        return build.op(
            "STRIDED_SLICE",
            [view, begin, build.ints(ends), build.ints([each.step for each in taken])],
            shape,
            end_mask=sum(is_open << axis for axis, is_open in enumerate(open_ended)),
        )

    return _stepwise(build, source, {axis: len(cut) for axis, cut in cuts.items()}, step)
