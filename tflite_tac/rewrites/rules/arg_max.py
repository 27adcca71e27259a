"""ARG_MAX, which a GPU gets wrong along channels that don't fill their last group of four."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.dims import dims, merged, normal_axis
from tflite_tac.rewrites.idioms import again
from tflite_tac.rewrites.rule import Declined, rule


@rule("arg-max-off-channels", "ARG_MAX")
def arg_max_off_channels(op: Op, build: Builder) -> Tensor:
    """ARG_MAX along the last axis is taken along the width of a tensor of rank 4."""
    source, axes = operands(op, 2)
    (axis,) = ints_of(axes)
    if normal_axis(axis, source.rank) != source.rank - 1:
        raise Declined("its axis is not the last")
    *outer, size = dims(source)
    rows = merged(outer[:-1]), merged(outer[-1:])
    view = build.reshape(source, (*rows, size, 1))
    return build.reshape(again(op, build, [view, build.ints([2])], (*rows, 1)), outer)
