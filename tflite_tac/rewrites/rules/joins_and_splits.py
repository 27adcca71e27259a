"""PACK, SPLIT and CONCATENATION in the forms that more devices take."""

from itertools import accumulate, pairwise

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, normal_axis, with_size
from tflite_tac.rewrites.idioms.basics import again
from tflite_tac.rewrites.idioms.cuts import sliced_along
from tflite_tac.rewrites.idioms.weights import at_rank
from tflite_tac.rewrites.rule import rule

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
    ends = pairwise(accumulate(sizes, initial=0))
    return [sliced_along(build, source, axis, begin, end) for begin, end in ends]


@rule("concatenation-at-rank-4", "CONCATENATION")
def concatenation_at_rank_4(op: Op, build: Builder) -> Tensor:
    """A CONCATENATION below rank 4 runs at rank 4, between RESHAPEs."""
    (output,) = op.outputs
    if output.rank >= 4:
        raise Declined(f"its rank is {output.rank}")
    added = 4 - output.rank
    axis = normal_axis(op.options.get("axis", 0), output.rank) + added
    parts = [at_rank(build, part, 4) for part in operands(op, len(op.inputs))]
    joined = again(op, build, parts, (1,) * added + dims(output), axis=axis)
    return build.reshape(joined, dims(output))
