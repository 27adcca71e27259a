"""Ops that work along an axis or by position, in forms that the GPU gets right."""

from dataclasses import replace

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, check_size, ints_of, operands
from tflite_tac.rewrites.cuts import sliced_along
from tflite_tac.rewrites.dims import dims, fixed, merged, normal_axis
from tflite_tac.rewrites.idioms import (
    again,
    filled,
    grown,
    lowest_value,
    positions,
    take,
    with_size,
)
from tflite_tac.rewrites.rule import Declined, rule
from tflite_tac.rewrites.weights import at_rank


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
        values = build.op("REVERSE_V2", [values, build.ints([axis])], shape)
    if exclusive:
        # Subtracting each value from the inclusive sum would lose the small ones before it.
        values = _shifted(build, values, axis)
    values = build.op("CUMSUM", [values, build.ints(axis)], shape)
    if reverse:
        values = build.op("REVERSE_V2", [values, build.ints([axis])], shape)
    return build.reshape(values, dims(source)) if source.rank < 4 else values


@rule("positive-permutation", "TRANSPOSE")
def positive_permutation(op: Op, build: Builder) -> Tensor:
    """The axes of a TRANSPOSE are counted from the front."""
    source, order = operands(op, 2)
    if min(ints_of(order)) >= 0:
        raise Declined("no axis is negative")
    positive = [normal_axis(axis, source.rank) for axis in ints_of(order)]
    return again(op, build, [source, build.ints(positive)])


@rule("arg-max-off-channels", "ARG_MAX")
def arg_max_off_channels(op: Op, build: Builder) -> Tensor:
    """ARG_MAX along the last axis runs along an inner one."""
    source, axes = operands(op, 2)
    *leading, size = dims(source)
    if size == 1 or normal_axis(ints_of(axes)[0], source.rank) != len(leading):
        raise Declined("its axis is not the last, or has size 1")
    inputs = [build.reshape(source, (1, merged(leading), size, 1)), build.ints(2)]
    return build.reshape(again(op, build, inputs, (1, merged(leading), 1)), dims(op.outputs[0]))


@rule("pad-top-k", "TOPK_V2")
def pad_top_k(op: Op, build: Builder) -> list[Tensor]:
    """The input of TOPK_V2 is padded to a multiple of 4 with the lowest value."""
    source, count = operands(op, 2)
    missing = -fixed(dims(source)[-1])[0] % 4
    if not missing:
        raise Declined("its last axis is a multiple of 4")
    # Ties go to the lower index, so the padding is never chosen.
    # It is made from the input: the GPU's PADV2 turns -inf into NaN, and no constant is resizable.
    last = source.rank - 1
    tail = take(build, source, np.zeros(missing, np.int32), last)
    tail = build.op("MINIMUM", [tail, filled(build, lowest_value(source), source)], dims(tail))
    padded = build.op(
        "CONCATENATION", [source, tail], grown(dims(source), last, missing), axis=last
    )
    outputs = [build.tensor(dims(output), output) for output in op.outputs]
    build.add(op.type, [padded, count], outputs)
    return outputs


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


@rule("embedding-rows", "EMBEDDING_LOOKUP")
def embedding_rows(op: Op, build: Builder) -> Tensor:
    """The quantized table of EMBEDDING_LOOKUP becomes a matrix with a scale for each row."""
    indices, table = operands(op, 2)
    scales, rows = table.quantization, table.shape[0]
    if not scales or scales.details or table.data is None or table.dtype == op.outputs[0].dtype:
        raise Declined("it does not dequantize a constant table by rows")
    if table.rank == 2 and len(scales.scale) == rows:
        raise Declined("its table is such a matrix already")
    if (scales.axis and scales.per_channel) or any(scales.zero_point):
        raise Declined("its table has zero points, or scales along another axis")
    check_size(12 * rows)
    repeats = rows // len(scales.scale)
    per_row = replace(scales, scale=scales.scale * repeats, zero_point=(0,) * rows, axis=0)
    width = table.elements // rows
    matrix = Tensor(table.name, table.dtype, (rows, width), (), per_row, table.data)
    found = again(op, build, [indices, matrix], (*dims(indices), width))
    return build.reshape(found, dims(op.outputs[0]))


def _shifted(build: Builder, source: Tensor, axis: int) -> Tensor:
    """By one place along the axis, with a zero in front."""
    paddings = build.ints([(each == axis, 0) for each in range(source.rank)])
    padded = build.op("PAD", [source, paddings], grown(dims(source), axis, 1))
    return sliced_along(build, padded, axis, 0, -1)
