"""Padding and cropping."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, grown
from tflite_tac.rewrites.idioms.cuts import Cut, sliced

Margins = list[tuple[int, int]]
"""Amounts before and after each axis."""


def margins_of(op: Op) -> Margins:
    """Of PAD, PADV2 or MIRROR_PAD."""
    source, paddings = operands(op, 2)
    flat = ints_of(paddings)
    if len(flat) != 2 * source.rank or not all(0 <= amount < 2**31 for amount in flat):
        raise Declined("its paddings do not fit its input")
    return list(zip(flat[::2], flat[1::2], strict=True))


def halves(total: int) -> tuple[int, int]:
    """As SAME padding shares it out."""
    return total // 2, total - total // 2


def padded(build: Builder, source: Tensor, margins: Margins, first: int) -> Tensor:
    """With zeros around the axes from `first` on."""
    if not any(map(any, margins)):
        return source
    shape, amounts = dims(source), [(0, 0)] * source.rank
    for axis, pair in enumerate(margins, first):
        shape, amounts[axis] = grown(shape, axis, sum(pair)), pair
    return build.op("PAD", [source, build.ints(amounts)], shape)


def cropped(build: Builder, source: Tensor, margins: Margins, first: int) -> Tensor:
    """Without these margins of the axes from `first` on."""
    cuts = [Cut(size) for size in dims(source)]
    for axis, (before, after) in enumerate(margins, first):
        cuts[axis] = Cut(cuts[axis].size, before, -after or None)
    return sliced(build, source, cuts)
