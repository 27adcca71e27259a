"""Slices that drop, add or reverse an axis, or whose bounds a GPU delegate can't read."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.cuts import Cut, sliced
from tflite_tac.rewrites.dims import dims, fixed
from tflite_tac.rewrites.idioms import positions, to_int32, with_size
from tflite_tac.rewrites.rule import Declined, rule


@rule("plain-slice", "STRIDED_SLICE")
def plain_slice(op: Op, build: Builder) -> Tensor:
    """A STRIDED_SLICE that drops, adds or reverses axes becomes REVERSE_V2, a slice and RESHAPE."""
    (source,) = operands(op, 1)
    cuts = _cuts(op)
    if _is_plain(op, cuts):
        raise Declined("it is a plain slice already")
    for axis, cut in enumerate(cuts):
        if cut.stride < 0:
            cuts[axis] = cut.mirrored()
            if cut.size != 1:
                # The CPU's kernel reverses only neighbouring axes at once.
                source = build.op("REVERSE_V2", [source, build.ints([axis])], dims(source))
    result = sliced(build, source, cuts)
    if not any(op.options.get(f"{name}_mask") for name in ("shrink_axis", "new_axis")):
        return result
    return build.reshape(result, dims(op.outputs[0]))


@rule("slice-at-rank-4", "SLICE STRIDED_SLICE")
def slice_at_rank_4(op: Op, build: Builder) -> Tensor:
    """A slice of rank 1 to 3 is taken at rank 4."""
    (source,) = operands(op, 1)
    if source.rank >= 4:
        raise Declined(f"its rank is {source.rank}")
    cuts = _cuts(op) if op.type == "STRIDED_SLICE" else _box(op)
    if any(cut.stride < 0 for cut in cuts):
        raise Declined("a stride is negative")
    cuts = [Cut(1)] * (4 - source.rank) + cuts
    lifted = build.reshape(source, [cut.size for cut in cuts])
    return build.reshape(sliced(build, lifted, cuts), dims(op.outputs[0]))


@rule("unpack-to-slices", "UNPACK")
def unpack_to_slices(op: Op, build: Builder) -> list[Tensor]:
    """UNPACK becomes a slice and a RESHAPE for each output."""
    (source,) = operands(op, 1)
    axis = op.options.get("axis", 0)
    results = []
    for index, output in enumerate(op.outputs):
        cuts = [Cut(size) for size in dims(source)]
        cuts[axis] = _single(cuts[axis].size, index)
        results.append(build.reshape(sliced(build, source, cuts), dims(output)))
    return results


@rule("slice-to-gather", "SLICE")
def slice_to_gather(op: Op, build: Builder) -> Tensor:
    """A SLICE of fixed size that begins at a run-time position becomes a GATHER for each axis."""
    source, begin, lengths = operands(op, 3)
    if begin.is_constant:
        raise Declined("it begins at a constant position")
    if min(ints_of(lengths)) < 1:
        raise Declined("its size depends on where it begins")
    begin = to_int32(build, begin)
    for axis, (size, length) in enumerate(zip(dims(source), ints_of(lengths), strict=True)):
        # A slice as long as its axis can only begin at 0.
        if length != size:
            first = build.op("GATHER", [begin, build.ints([axis])], [1])
            if length > 1:
                first = build.op("ADD", [first, build.ints(positions(length))], [length])
            shape = with_size(dims(source), axis, length)
            source = build.op("GATHER", [source, first], shape, axis=axis)
    return source


def _cuts(op: Op) -> list[Cut]:
    """One for each axis of the input. New axes cut nothing, so they are left out."""
    source, *bounds = operands(op, 4)
    entries = list(zip(*map(ints_of, bounds), strict=True))
    ellipsis = op.options.get("ellipsis_mask", 0)
    if ellipsis.bit_count() > 1 or ellipsis >> len(entries):
        raise Declined("it has more than one ellipsis, or one past its bounds")
    before: list[int] = []
    after: list[int] = []
    for position in range(len(entries)):
        if not (_has(op, "ellipsis", position) or _has(op, "new_axis", position)):
            (after if 0 < ellipsis < 1 << position else before).append(position)
    unnamed = source.rank - len(before) - len(after)
    # The CPU's kernel gives an ellipsis one axis or more, even if none is left for it.
    if unnamed < bool(ellipsis):
        raise Declined("it has more bounds than its input has axes")
    named = [*before, *[None] * unnamed, *after]
    return [
        Cut(size) if position is None else _cut(op, position, size, *entries[position])
        for size, position in zip(dims(source), named, strict=True)
    ]


def _cut(op: Op, position: int, size: int, begin: int, end: int, stride: int) -> Cut:
    from_edge, to_edge = _has(op, "begin", position), _has(op, "end", position)
    if _has(op, "shrink_axis", position):
        if stride < 1:
            raise Declined("an axis that it drops has no positive stride")
        return _single(size, 0 if from_edge else begin)
    if op.options.get("offset"):
        # The kernel sizes its output by the lengths alone, which agree with the rest only so.
        is_simple = not (from_edge or to_edge or op.options.get("ellipsis_mask"))
        if not (is_simple and 0 <= begin < begin + end <= fixed(size)[0]):
            raise Declined("its lengths may not agree with its bounds")
        end += begin
    return Cut(size, None if from_edge else begin, None if to_edge else end, stride)


def _single(size: int, index: int) -> Cut:
    return Cut(size, index, index + 1 or None, is_dropped=True)


def _box(op: Op) -> list[Cut]:
    """The cuts of a SLICE."""
    source, begin, lengths = operands(op, 3)
    return [
        Cut(size, first, None if length == -1 else first + length)
        for size, first, length in zip(dims(source), ints_of(begin), ints_of(lengths), strict=True)
    ]


def _has(op: Op, mask: str, position: int) -> bool:
    return bool(op.options.get(f"{mask}_mask", 0) >> position & 1)


def _is_plain(op: Op, cuts: list[Cut]) -> bool:
    """Whether it is just what `sliced` would make of it."""
    source, begin = operands(op, 2)
    flags = ("shrink_axis_mask", "new_axis_mask", "ellipsis_mask", "begin_mask", "offset")
    if any(map(op.options.get, flags)) or begin.elements != len(cuts):
        return False
    needs_strides = source.is_resizable or any(cut.stride > 1 for cut in cuts)
    return needs_strides and all(cut.stride > 0 and cut == cut.clamped() for cut in cuts)
