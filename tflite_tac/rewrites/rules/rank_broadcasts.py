"""Elementwise ops and matrix products above rank 4."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.facts import dequantizes_constant
from tflite_tac.rewrites.builder import Builder, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import Dims, dims, merged, with_size
from tflite_tac.rewrites.idioms.grouping import (
    LOW_RANK,
    Grouping,
    grouping,
    lowered,
    require_high_rank,
)
from tflite_tac.rewrites.idioms.weights import reshaped
from tflite_tac.rewrites.op_families import BROADCASTING, UNARY
from tflite_tac.rewrites.rule import rule

_TILED_TYPES = {"FLOAT32", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL"}


@rule("lower-rank-elementwise", UNARY | BROADCASTING | {"SELECT"})
def lower_rank_elementwise(op: Op, build: Builder) -> list[Tensor]:
    """An elementwise op above rank 4 runs at rank 4, broadcasting included."""
    require_high_rank(op)
    if dequantizes_constant(op):
        raise Declined("its readers reshape the weights as they need")
    sources = operands(op, len(op.inputs))
    result = dims(op.outputs[0])
    shapes = [_aligned(source, len(result)) for source in sources]
    if op.type == "SELECT" and sources[0].rank <= 1:
        # Its condition picks whole rows.
        shapes[0] = (*dims(sources[0]), *[1] * len(result))[: len(result)]
        op = replace(op, type="SELECT_V2")
    groups, inputs = _broadcast_views(build, sources, shapes, result, core=0)
    return lowered(op, build, inputs, [groups.shape(result)])


@rule("lower-rank-matmul", "BATCH_MATMUL")
def lower_rank_matmul(op: Op, build: Builder) -> list[Tensor]:
    """BATCH_MATMUL above rank 4 has its batch axes merged."""
    require_high_rank(op)
    sources = operands(op, 2)
    result = dims(op.outputs[0])
    shapes = [_aligned(source, len(result)) for source in sources]
    groups, views = _broadcast_views(build, sources, shapes, result, core=2)
    return lowered(op, build, views, [groups.shape(result)])


def _aligned(tensor: Tensor, rank: int) -> Dims:
    if tensor.rank > rank:
        raise Declined(f"{tensor.name!r} has more axes than the result")
    return (1,) * (rank - tensor.rank) + dims(tensor)


def _broadcast_views(
    build: Builder, sources: Sequence[Tensor], shapes: Sequence[Dims], result: Dims, core: int
) -> tuple[Grouping, list[Tensor]]:
    """The operands at the low rank. The last `core` axes are not broadcast, and stay."""
    wanted = list(shapes)
    while not (groups := grouping(result, _kinds(wanted, core))):
        wanted = _least_widened(sources, wanted, result, core)
    views = []
    for source, shape, wide in zip(sources, shapes, wanted, strict=True):
        if shape != wide:
            times = [1 if old == new else new for old, new in zip(shape, wide, strict=True)]
            source = build.op("TILE", [build.reshape(source, shape), build.ints(times)], wide)
        is_plain_weights = source.rank <= core and (core or source.is_constant)
        views.append(source if is_plain_weights else reshaped(build, source, groups.shape(wide)))
    return groups, views


def _kinds(shapes: Sequence[Dims], core: int) -> list[Hashable | None]:
    """Axes merge if the same operands are broadcast along them."""
    kinds: list[Hashable | None] = []
    for sizes in list(zip(*shapes, strict=True))[: len(shapes[0]) - core]:
        # A resizable axis may be 1, and so broadcast, in one operand alone.
        undecided = min(sizes) < 0 and sum(size != 1 for size in sizes) > 1
        kinds.append(None if undecided else tuple(size == 1 for size in sizes))
    return kinds + [None] * core


def _least_widened(
    sources: Sequence[Tensor], shapes: list[Dims], result: Dims, core: int
) -> list[Dims]:
    """Spell out the one broadcast that takes the least memory, so that more axes merge."""
    choices = [
        (abs(merged(shape)) * result[axis], which, axis)
        for which, shape in enumerate(shapes)
        for axis in range(len(result) - core)
        if shape[axis] == 1 < result[axis]
        and sources[which].dtype in _TILED_TYPES
        and any(size != 1 for size in shape[: len(result) - core])
    ]
    if not choices:
        raise Declined(f"its broadcast does not fit in rank {LOW_RANK}")
    _, which, axis = min(choices)
    widened = with_size(shapes[which], axis, result[axis])
    return [*shapes[:which], widened, *shapes[which + 1 :]]
