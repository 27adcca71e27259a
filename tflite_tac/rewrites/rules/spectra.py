"""The magnitude spectrum with which audio models begin."""

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, merged
from tflite_tac.rewrites.idioms.cuts import sliced_along
from tflite_tac.rewrites.rule import rule

# The weights grow with the square of the length: 16 MiB here.
_MAX_LENGTH = 2048


@rule("spectrum-to-matmul", "COMPLEX_ABS", lossy=True)
def spectrum_to_matmul(op: Op, build: Builder) -> Tensor:
    """The magnitude of a one-dimensional RFFT2D becomes two FULLY_CONNECTED and elementwise ops.

    The CPU transforms in double precision, so its faint bins are more exact than these.
    """
    signal, lengths = operands(_transform(op, build), 2)
    (height, length), (*leading, width) = ints_of(lengths), dims(signal)
    if height != 1 or leading[-1] != 1:
        raise Declined("the transform has two dimensions")
    if not 0 < length <= _MAX_LENGTH:
        raise Declined(f"the transform has length {length}; the limit is {_MAX_LENGTH}")
    # The transform cuts a longer signal, and pads a shorter one with zeros.
    used, bins = min(*fixed(width), length), length // 2 + 1
    frames = sliced_along(build, build.reshape(signal, (merged(leading), width)), 1, 0, used)
    angles = np.outer(np.arange(bins), np.arange(used)) * (2 * np.pi / length)
    shape = (merged(leading), bins)
    squares = []
    for wave in (np.cos(angles), np.sin(angles)):
        part = build.op("FULLY_CONNECTED", [frames, build.constant(wave, "FLOAT32"), None], shape)
        squares.append(build.op("SQUARE", [part], shape))
    magnitudes = build.op("SQRT", [build.op("ADD", squares, shape)], shape)
    return build.reshape(magnitudes, dims(op.outputs[0]))


def _transform(op: Op, build: Builder) -> Op:
    before = build.former_producer(operands(op, 1)[0])
    if before and before.type in ("RESHAPE", "SQUEEZE"):
        before = build.former_producer(operands(before, 1)[0])
    if not before or before.type != "RFFT2D":
        raise Declined("it follows no RFFT2D")
    return before
