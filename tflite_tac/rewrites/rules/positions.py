"""Ops that work along an axis or by position, in forms that the GPU gets right."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, merged, normal_axis, with_size
from tflite_tac.rewrites.idioms.basics import again, filled, positions
from tflite_tac.rewrites.idioms.cuts import reversed_along, sliced_along
from tflite_tac.rewrites.idioms.margins import padded
from tflite_tac.rewrites.idioms.weights import at_rank
from tflite_tac.rewrites.rule import rule


@rule("plain-cumsum", "CUMSUM")
def plain_cumsum(op: Op, build: Builder) -> Tensor:
    """CUMSUM runs forwards and inclusively along a positive axis, at rank 4."""
    source, axes = operands(op, 2)
    (given,) = ints_of(axes)
    exclusive, reverse = op.options.get("exclusive"), op.options.get("reverse")
    if dims(source)[normal_axis(given, source.rank)] == 1:
        return filled(build, 0, source, dims(source)) if exclusive else source
    if source.rank >= 4 and given >= 0 and not (exclusive or reverse):
        raise Declined("it is such a CUMSUM already")
    values = at_rank(build, source, max(source.rank, 4))
    axis, shape = normal_axis(given, source.rank) + values.rank - source.rank, dims(values)
    if reverse:
        values = reversed_along(build, values, axis)
    if exclusive:
        # Subtracting each value from the inclusive sum would lose the small ones before it.
        values = sliced_along(build, padded(build, values, [(1, 0)], axis), axis, 0, -1)
    values = build.op("CUMSUM", [values, build.ints(axis)], shape)
    if reverse:
        values = reversed_along(build, values, axis)
    return build.reshape(values, dims(source)) if source.rank < 4 else values


@rule("update-slice-at-rank-4", "DYNAMIC_UPDATE_SLICE")
def update_slice_at_rank_4(op: Op, build: Builder) -> Tensor:
    """DYNAMIC_UPDATE_SLICE of rank 1 to 3 is done at rank 4."""
    source, update, start = operands(op, 3)
    if not 0 < source.rank < 4:
        raise Declined(f"its rank is {source.rank}")
    zeros = filled(build, 0, start, [4 - source.rank])
    start = build.op("CONCATENATION", [zeros, start], [4])
    lifted = at_rank(build, source, 4)
    updated = again(op, build, [lifted, at_rank(build, update, 4), start], dims(lifted))
    return build.reshape(updated, dims(source))


@rule("one-hot-to-select", "ONE_HOT")
def one_hot_to_select(op: Op, build: Builder) -> Tensor:
    """ONE_HOT becomes EQUAL and SELECT_V2."""
    indices, depth, on_value, off_value = operands(op, 4)
    (classes,) = ints_of(depth)
    axis = normal_axis(op.options.get("axis", 0), indices.rank + 1)
    before, after = merged(dims(indices)[:axis]), merged(dims(indices)[axis:])
    # The GPU works on four values of the last axis at once, so that one should be long.
    shape = (1, 1, before, classes) if after == 1 else (1, before, classes, after)
    place = 3 if after == 1 else 2
    labels = positions(classes).reshape(with_size((1, 1, 1, 1), place, classes))
    inputs = [
        build.reshape(indices, with_size(shape, place, 1)),
        build.constant(labels, indices.dtype),
    ]
    is_hot = build.op("EQUAL", inputs, shape, dtype="BOOL")
    values = [build.reshape(value, [1]) for value in (on_value, off_value)]
    chosen = build.op("SELECT_V2", [is_hot, *values], shape, like=op.outputs[0])
    return build.reshape(chosen, dims(op.outputs[0]))
