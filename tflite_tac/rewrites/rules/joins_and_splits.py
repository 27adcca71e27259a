"""PACK, SPLIT and CONCATENATION in the forms that more devices take."""

from itertools import accumulate

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.dims import dims, fixed, normal_axis
from tflite_tac.rewrites.idioms import with_size
from tflite_tac.rewrites.rule import Declined, rule
from tflite_tac.rewrites.weights import at_rank

_MAX_SLICE_RANK = 5


@rule("pack-to-concatenation", "PACK")
def pack_to_concatenation(op: Op, build: Builder) -> Tensor:
    """PACK becomes CONCATENATION and RESHAPE."""
    parts = operands(op, len(op.inputs))
    (output,) = op.outputs
    shape = dims(parts[0])
    axis = normal_axis(op.options.get("axis", 0), len(shape) + 1)
    if not output.elements:
        raise Declined("its output is empty")
    if len(parts) == 1:
        return build.reshape(parts[0], dims(output))
    if axis == len(shape):
        # The new axis is the last, so there is no old one to join along.
        shape = (*shape, 1)
        parts = [build.reshape(part, shape) for part in parts]
    joined = with_size(shape, axis, shape[axis] * len(parts))
    return build.reshape(build.op("CONCATENATION", parts, joined, axis=axis), dims(output))


@rule("split-to-slices", "SPLIT SPLIT_V")
def split_to_slices(op: Op, build: Builder) -> list[Tensor]:
    """SPLIT and SPLIT_V become one slice for each output."""
    if op.type == "SPLIT":
        axes, source = operands(op, 2)
    else:
        source, stored_sizes, axes = operands(op, 3)
        ints_of(stored_sizes)
    axis = normal_axis(ints_of(axes)[0], source.rank)
    (whole,) = fixed(dims(source)[axis])
    sizes = [output.shape[axis] for output in op.outputs]
    if source.rank > _MAX_SLICE_RANK:
        raise Declined(f"a slice can have rank {_MAX_SLICE_RANK} at most")
    if sum(sizes) != whole or not all(output.elements for output in op.outputs):
        raise Declined("an output is empty, or the outputs don't add up to the input")
    starts = accumulate(sizes, initial=0)
    return [
        _piece(build, source, axis, start, output)
        for start, output in zip(starts, op.outputs, strict=False)
    ]


def _piece(build: Builder, source: Tensor, axis: int, start: int, like: Tensor) -> Tensor:
    shape = with_size(dims(source), axis, like.shape[axis])
    begin = build.ints(with_size((0,) * source.rank, axis, start))
    if not source.is_resizable:
        return build.op("SLICE", [source, begin, build.ints(shape)], shape, like=like)
    # The runtime would size a SLICE of a resizable tensor anew on each call, which stops a GPU.
    end = build.ints(with_size(source.shape, axis, start + shape[axis]))
    to_the_end = sum(1 << other for other, size in enumerate(shape) if size < 0)
    inputs = [source, begin, end, build.ints([1] * source.rank)]
    return build.op("STRIDED_SLICE", inputs, shape, like=like, end_mask=to_the_end)


@rule("concatenation-at-rank-4", "CONCATENATION")
def concatenation_at_rank_4(op: Op, build: Builder) -> Tensor:
    """A CONCATENATION below rank 4 runs at rank 4, between RESHAPEs."""
    (output,) = op.outputs
    if output.rank >= 4:
        raise Declined(f"its rank is {output.rank}")
    added = 4 - output.rank
    axis = normal_axis(op.options.get("axis", 0), output.rank) + added
    parts = [at_rank(build, part, 4) for part in operands(op, len(op.inputs))]
    joined = build.tensor((1,) * added + dims(output), output)
    activation = op.options.get("fused_activation_function", 0)
    build.add(op.type, parts, [joined], axis=axis, fused_activation_function=activation)
    return build.reshape(joined, dims(output))
