"""Padding in forms that the GPU refuses or gets wrong."""

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, grown, with_size
from tflite_tac.rewrites.idioms.basics import again, filled, positions, take
from tflite_tac.rewrites.idioms.margins import margins_of
from tflite_tac.rewrites.idioms.weights import at_rank
from tflite_tac.rewrites.op_families import PADS
from tflite_tac.rewrites.rule import rule


@rule("drop-empty-pad", PADS, tidy=True)
def drop_empty_pad(op: Op, build: Builder) -> Tensor:
    """Padding by nothing is removed."""
    source, paddings = operands(op, 2)
    if any(ints_of(paddings)):
        raise Declined("it pads")
    return source


@rule("pad-at-rank-4", PADS)
def pad_at_rank_4(op: Op, build: Builder) -> Tensor:
    """Padding of rank 1 to 3, or by INT64 amounts, is done at rank 4 with INT32 ones."""
    source, paddings = operands(op, 2)
    added = 4 - source.rank
    if added < 0 or (added == 0 and paddings.dtype == "INT32"):
        raise Declined(f"its rank is {source.rank}")
    inputs = [at_rank(build, source, 4), build.ints([(0, 0)] * added + margins_of(op))]
    shape = dims(op.outputs[0])
    padded = again(op, build, [*inputs, *op.inputs[2:]], (1,) * added + shape)
    return build.reshape(padded, shape) if added else padded


@rule("pad-to-concatenation", "PAD PADV2")
def pad_to_concatenation(op: Op, build: Builder) -> Tensor:
    """Padding with a constant becomes a CONCATENATION for each padded axis."""
    (source,) = operands(op, 1)
    given, quantization = op.input(2), op.outputs[0].quantization
    zero = quantization.zero_point[0] if quantization else 0
    value = values_of(given).item() if given else zero
    for axis, (before, after) in enumerate(margins_of(op)):
        if not (before or after):
            continue
        shape = dims(source)
        first, last = (
            [filled(build, value, source, with_size(shape, axis, amount))] if amount else []
            for amount in (before, after)
        )
        shape = grown(shape, axis, before + after)
        source = build.op("CONCATENATION", [*first, source, *last], shape, axis=axis)
    return source


@rule("mirror-pad-to-gather", "MIRROR_PAD")
def mirror_pad_to_gather(op: Op, build: Builder) -> Tensor:
    """MIRROR_PAD becomes a GATHER for each padded axis."""
    (source,) = operands(op, 1)
    repeats_edge = bool(op.options.get("mode"))
    for axis, amounts in enumerate(margins_of(op)):
        if not any(amounts):
            continue
        indices = positions(dims(source)[axis])
        if max(amounts) >= len(indices) + repeats_edge:
            raise Declined("it pads by more than it can mirror")
        indices = np.pad(indices, amounts, "symmetric" if repeats_edge else "reflect")
        source = take(build, source, indices, axis)
    return source
