"""Ops above rank 4 that treat each axis by itself, and so can go a few axes at a time."""

from collections.abc import Callable, Iterable

from numpy.typing import ArrayLike

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.cuts import Cut, sliced
from tflite_tac.rewrites.dims import Dims, dims, fixed, normal_axis
from tflite_tac.rewrites.grouping import around, require_high_rank, steps
from tflite_tac.rewrites.idioms import again
from tflite_tac.rewrites.indexing import index_of
from tflite_tac.rewrites.op_families import PADS
from tflite_tac.rewrites.rule import Declined, rule

Step = Callable[[Tensor, list[int | None], Dims], Tensor]
"""Given a low-rank view, the old axis that each of its axes must work on, and the new shape."""


@rule("lower-rank-slice", "SLICE STRIDED_SLICE")
def lower_rank_slice(op: Op, build: Builder) -> Tensor:
    """SLICE or STRIDED_SLICE above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    source, *bounds = operands(op, len(op.inputs))
    cuts = _cuts(op, dims(source), [ints_of(bound) for bound in bounds])
    backwards = [axis for axis, cut in cuts.items() if cut.stride < 0]
    source = _reversed(build, source, backwards)
    cuts |= {axis: cuts[axis].mirrored() for axis in backwards}

    def step(view: Tensor, axes: list[int | None], _: Dims) -> Tensor:
        pairs = zip(axes, dims(view), strict=True)
        return sliced(build, view, [Cut(size) if at is None else cuts[at] for at, size in pairs])

    sizes = {axis: cut.length for axis, cut in cuts.items()}
    return build.reshape(_stepwise(build, source, sizes, step), dims(op.outputs[0]))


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
    source, axes = operands(op, 2)
    return _reversed(build, source, {normal_axis(axis, source.rank) for axis in ints_of(axes)})


def _reversed(build: Builder, tensor: Tensor, axes: Iterable[int]) -> Tensor:
    sizes = dims(tensor)
    # The CPU's kernel reverses only neighbouring axes at once.
    for axis in axes:
        if sizes[axis] != 1:
            groups = around(sizes, [axis])
            view = groups.view(build, tensor)
            view = build.op("REVERSE_V2", [view, build.ints([groups.axis(axis)])], dims(view))
            tensor = build.reshape(view, sizes)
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


def _same_op(op: Op, build: Builder, operand: Callable[[list[int | None]], ArrayLike]) -> Step:
    """A step that repeats the op, with a new second input."""
    if operands(op, 1)[0].quantization != op.outputs[0].quantization:
        raise Declined("its input and output are quantized differently")

    def step(view: Tensor, axes: list[int | None], shape: Dims) -> Tensor:
        return again(op, build, [view, build.ints(operand(axes)), *op.inputs[2:]], shape)

    return step


def _cuts(op: Op, sizes: Dims, bounds: list[tuple[int, ...]]) -> dict[int, Cut]:
    """Those of the axes that are not taken whole."""
    entries = [entry for entry in index_of(op, sizes, bounds) if entry is not None]
    cuts = [
        Cut(size, entry.start, entry.stop, entry.step)
        if isinstance(entry, slice)
        else Cut(size, entry, entry + 1 or None, is_dropped=True)
        for size, entry in zip(sizes, entries, strict=True)
    ]
    return {axis: cut for axis, cut in enumerate(cuts) if not cut.is_whole}
