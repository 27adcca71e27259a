"""Slices that drop, add or reverse an axis, or whose bounds a GPU delegate can't read."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, with_size
from tflite_tac.rewrites.idioms.basics import cast, positions
from tflite_tac.rewrites.idioms.cuts import Cut, cuts_of, forwards, sliced
from tflite_tac.rewrites.rule import rule


@rule("drop-whole-slice", "SLICE STRIDED_SLICE", tidy=True)
def drop_whole_slice(op: Op, build: Builder) -> Tensor:
    """A slice that cuts nothing is removed."""
    (source,) = operands(op, 1)
    if source.shape != op.outputs[0].shape or op.options.get("shrink_axis_mask"):
        raise Declined("it changes the shape")
    if not all(cut.is_whole for cut in cuts_of(op)):
        raise Declined("it may cut or reverse an axis")
    return source


@rule("plain-slice", "STRIDED_SLICE")
def plain_slice(op: Op, build: Builder) -> Tensor:
    """A STRIDED_SLICE that drops, adds or reverses axes becomes REVERSE_V2, a slice and RESHAPE."""
    (source,) = operands(op, 1)
    cuts = cuts_of(op)
    if _is_plain(op, cuts):
        raise Declined("it is a plain slice already")
    result = sliced(build, *forwards(build, source, cuts))
    if not any(op.options.get(f"{name}_mask") for name in ("shrink_axis", "new_axis")):
        return result
    return build.reshape(result, dims(op.outputs[0]))


@rule("slice-at-rank-4", "SLICE STRIDED_SLICE")
def slice_at_rank_4(op: Op, build: Builder) -> Tensor:
    """A slice of rank 1 to 3 is taken at rank 4."""
    (source,) = operands(op, 1)
    if source.rank >= 4:
        raise Declined(f"its rank is {source.rank}")
    cuts = cuts_of(op)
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
    cuts = [Cut(size) for size in dims(source)]
    results = []
    for index, output in enumerate(op.outputs):
        cuts[axis] = Cut.single(cuts[axis].size, index)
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
    begin = cast(build, begin, "INT32")
    for axis, (size, length) in enumerate(zip(dims(source), ints_of(lengths), strict=True)):
        # A slice as long as its axis can only begin at 0.
        if length != size:
            first = build.op("GATHER", [begin, build.ints([axis])], [1])
            if length > 1:
                first = build.op("ADD", [first, build.ints(positions(length))], [length])
            shape = with_size(dims(source), axis, length)
            source = build.op("GATHER", [source, first], shape, axis=axis)
    return source


@rule("index-to-gather", "STRIDED_SLICE")
def index_to_gather(op: Op, build: Builder) -> Tensor:
    """A STRIDED_SLICE that picks entries by run-time indices, as x[:, i] does, becomes GATHER."""
    source, begin, _, strides = operands(op, 4)
    options, named = op.options, (1 << len(ints_of(strides))) - 1
    if begin.is_constant:
        raise Declined("it begins at a constant position")
    picked = options["shrink_axis_mask"] & named
    whole = options["begin_mask"] & options["end_mask"] & named
    is_simple = not (options["ellipsis_mask"] or options["new_axis_mask"] or options["offset"])
    covered = picked | whole == named and not picked & options["begin_mask"]
    if not is_simple or not covered or set(ints_of(strides)) != {1}:
        raise Declined("it does more than pick entries of some axes and keep the others")
    for axis in (axis for axis in range(strides.elements) if picked >> axis & 1):
        index = build.op("GATHER", [begin, build.ints([axis])], [1])
        # A negative index counts from the end.
        index = build.op("FLOOR_MOD", [index, build.ints(fixed(dims(source)[axis]))], [1])
        source = build.op("GATHER", [source, index], with_size(dims(source), axis, 1), axis=axis)
    return build.reshape(source, dims(op.outputs[0]))


def _is_plain(op: Op, cuts: list[Cut]) -> bool:
    """Whether it is just what `sliced` would make of it."""
    source, begin = operands(op, 2)
    flags = ("shrink_axis_mask", "new_axis_mask", "ellipsis_mask", "begin_mask", "offset")
    if any(map(op.options.get, flags)) or begin.elements != len(cuts):
        return False
    needs_strides = source.is_resizable or any(cut.stride > 1 for cut in cuts)
    if not needs_strides or any(cut.stride < 0 for cut in cuts):
        return False
    clamped = [cut.clamped() for cut in cuts]
    return all(
        (cut.begin or 0, cut.end, cut.stride) == (plain.begin or 0, plain.end, plain.stride)
        for cut, plain in zip(cuts, clamped, strict=True)
    )
