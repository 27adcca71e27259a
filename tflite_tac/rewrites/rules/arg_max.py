"""ARG_MIN, which a GPU lacks, and ARG_MAX and TOPK_V2, which it gets wrong along the channels."""

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, grown, merged, normal_axis
from tflite_tac.rewrites.idioms.basics import again, filled, lowest_value, take
from tflite_tac.rewrites.rule import rule


@rule("arg-min-to-arg-max", "ARG_MIN")
def arg_min_to_arg_max(op: Op, build: Builder) -> Tensor:
    """ARG_MIN becomes ARG_MAX of the negated values."""
    source, axis = operands(op, 2)
    (output,) = op.outputs
    if source.dtype == "INT32":
        # The least integer has no negative, but -1 - x never overflows.
        negated = build.op("SUB", [build.ints(-1), source], dims(source))
    else:
        if source.dtype != "FLOAT32":
            convert = "DEQUANTIZE" if source.is_quantized else "CAST"
            source = build.op(convert, [source], dims(source), dtype="FLOAT32")
        negated = build.op("NEG", [source], dims(source))
    inputs = [negated, build.ints(normal_axis(ints_of(axis)[0], source.rank))]
    return build.op("ARG_MAX", inputs, dims(output), like=output, **op.options)


@rule("arg-max-off-channels", "ARG_MAX")
def arg_max_off_channels(op: Op, build: Builder) -> Tensor:
    """ARG_MAX along the last axis is taken along the width of a tensor of rank 4."""
    source, axes = operands(op, 2)
    (axis,) = ints_of(axes)
    if normal_axis(axis, source.rank) != source.rank - 1 or dims(source)[-1] == 1:
        raise Declined("its axis is not the last, or has size 1")
    *outer, size = dims(source)
    rows = merged(outer[:-1]), merged(outer[-1:])
    view = build.reshape(source, (*rows, size, 1))
    return build.reshape(again(op, build, [view, build.ints([2])], (*rows, 1)), outer)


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
    longer = build.op(
        "CONCATENATION", [source, tail], grown(dims(source), last, missing), axis=last
    )
    outputs = [build.tensor(dims(output), output) for output in op.outputs]
    build.add(op.type, [longer, count], outputs)
    return outputs
