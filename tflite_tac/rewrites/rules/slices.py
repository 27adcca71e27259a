"""Slices that drop, add or reverse an axis, or whose bounds a GPU delegate can't read."""

from dataclasses import replace

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.cuts import Cut, sliced
from tflite_tac.rewrites.dims import Dims, dims, fixed
from tflite_tac.rewrites.idioms import positions, to_int32, with_size
from tflite_tac.rewrites.indexing import index_of
from tflite_tac.rewrites.rule import Declined, rule


@rule("drop-whole-slice", "SLICE STRIDED_SLICE", tidy=True)
def drop_whole_slice(op: Op, build: Builder) -> Tensor:
    """A slice that cuts nothing is removed."""
    (source,) = operands(op, 1)
    if source.shape != op.outputs[0].shape or op.options.get("shrink_axis_mask"):
        raise Declined("it changes the shape")
    if not all(cut.is_whole for cut in _cuts(op)):
        raise Declined("it may cut or reverse an axis")
    return source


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
    cuts = _cuts(op)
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


def _cuts(op: Op) -> list[Cut]:
    """One for each axis of the input. New axes cut nothing, so they are left out."""
    source, *tensors = operands(op, 3 if op.type == "SLICE" else 4)
    bounds = list(map(ints_of, tensors))
    if op.options.get("offset"):
        bounds[1] = _ends(op, bounds[0], bounds[1])
        op = replace(op, options=op.options.changed(offset=False))
    entries = [entry for entry in index_of(op, dims(source), bounds) if entry is not None]
    return [
        _single(size, at) if isinstance(at, int) else Cut(size, at.start, at.stop, at.step)
        for size, at in zip(dims(source), entries, strict=True)
    ]


def _ends(op: Op, begins: Dims, lengths: Dims) -> Dims:
    """The kernel sizes its output by the lengths alone, so they must agree with the bounds."""
    ends = tuple(begin + length for begin, length in zip(begins, lengths, strict=True))
    axes = zip(begins, ends, fixed(*dims(operands(op, 1)[0])), strict=True)
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask")
    if any(map(op.options.get, masks)) or not all(0 <= a < b <= size for a, b, size in axes):
        raise Declined("its lengths may not agree with its bounds")
    return ends


def _single(size: int, index: int) -> Cut:
    return Cut(size, index, index + 1 or None, is_dropped=True)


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
