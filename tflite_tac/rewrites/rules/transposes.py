"""TRANSPOSE: needless ones, and those above rank 4."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, pairwise, permutations

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, merged, normal_axis
from tflite_tac.rewrites.idioms.basics import again
from tflite_tac.rewrites.idioms.grouping import LOW_RANK, require_high_rank
from tflite_tac.rewrites.rule import rule

Order = tuple[int, ...]

# LiteRT transposes no more axes than this, and the search for steps grows with the cube.
_MAX_RANK = 8


@rule("transpose-to-reshape", "TRANSPOSE", tidy=True)
def transpose_to_reshape(op: Op, build: Builder) -> Tensor:
    """A TRANSPOSE that moves only axes of size 1 becomes RESHAPE, or nothing."""
    source, order = _parts(op)
    sizes = dims(source)
    moved = [axis for axis in order if sizes[axis] != 1]
    if moved != sorted(moved):
        raise Declined("it moves data")
    if order == tuple(range(source.rank)):
        return source
    return build.reshape(source, [sizes[axis] for axis in order])


@rule("merge-transposes", "TRANSPOSE", tidy=True)
def merge_transposes(op: Op, build: Builder) -> Tensor:
    """Two TRANSPOSEs in a row become one, or none."""
    middle, second = _parts(op)
    before = build.producer(middle)
    if not before or before.type != "TRANSPOSE":
        raise Declined("it follows no other TRANSPOSE")
    source, first = _parts(before)
    return _transposed(build, source, [first[axis] for axis in second])


@rule("positive-permutation", "TRANSPOSE")
def positive_permutation(op: Op, build: Builder) -> Tensor:
    """The axes of a TRANSPOSE are counted from the front."""
    source, order = operands(op, 2)
    if min(ints_of(order)) >= 0:
        raise Declined("no axis is negative")
    positive = [normal_axis(axis, source.rank) for axis in ints_of(order)]
    return again(op, build, [source, build.ints(positive)])


@rule("lower-rank-transpose", "TRANSPOSE")
def lower_rank_transpose(op: Op, build: Builder) -> Tensor:
    """A TRANSPOSE above rank 4 becomes one or more at rank 4."""
    require_high_rank(op)
    tensor, order = _parts(op)
    if tensor.rank > _MAX_RANK:
        raise Declined(f"its rank is above {_MAX_RANK}")
    sizes = dims(tensor)
    wanted = tuple(axis for axis in order if sizes[axis] != 1)
    current = tuple(sorted(wanted))
    while current != wanted:
        blocks = _next_step(current, wanted)
        before = sorted(blocks, key=lambda block: current.index(block[0]))
        ones = LOW_RANK - len(blocks)
        shape = [1] * ones + [merged(sizes[axis] for axis in block) for block in before]
        step = [*range(ones), *(ones + before.index(block) for block in blocks)]
        tensor = _transposed(build, build.reshape(tensor, shape), step)
        current = sum(blocks, ())
    return build.reshape(tensor, [sizes[axis] for axis in order])


def _parts(op: Op) -> tuple[Tensor, Order]:
    source, permutation = operands(op, 2)
    order = tuple(normal_axis(axis, source.rank) for axis in ints_of(permutation))
    if sorted(order) != list(range(source.rank)):
        raise Declined("its permutation does not name each axis once")
    if source.quantization != op.outputs[0].quantization:
        raise Declined("its input and output are quantized differently")
    return source, order


def _transposed(build: Builder, source: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return source
    sizes = dims(source)
    return build.op("TRANSPOSE", [source, build.ints(order)], [sizes[axis] for axis in order])


@lru_cache(maxsize=1024)
def _next_step(current: Order, wanted: Order) -> tuple[Order, ...]:
    """Cut the axes into four blocks at most, and reorder those to leave the fewest runs.

    Some step always joins two runs, so the steps come to an end.
    """
    runs = _runs(current, wanted)
    if len(runs) <= LOW_RANK:
        return tuple(sorted(runs, key=lambda run: wanted.index(run[0])))
    choices = (
        blocks
        for cuts in combinations(range(1, len(runs)), LOW_RANK - 1)
        for blocks in permutations(sum(runs[a:b], ()) for a, b in pairwise((0, *cuts, len(runs))))
    )
    return min(choices, key=lambda blocks: len(_runs(sum(blocks, ()), wanted)))


def _runs(current: Order, wanted: Order) -> list[Order]:
    """The stretches of axes that stand together as they should."""
    follower = dict(pairwise(wanted))
    runs: list[Order] = []
    for axis in current:
        if runs and follower.get(runs[-1][-1]) == axis:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs
