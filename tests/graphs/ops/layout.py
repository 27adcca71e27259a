"""Ops that move, cut, index or reduce data."""

import numpy as np

from tests.graphs.ops.makers import (
    ANY_TYPE,
    FLOAT,
    NUMBERS,
    SOME_RANK,
    Unfit,
    any_axis,
    integers,
    is_alone,
    maker,
    partner,
)


@maker("RESHAPE", ANY_TYPE, weight=6)
def reshape(g, op, x):
    shape = [1] * g.pick(*[0, 1, 2, 3, 4, 4, 5] if x.elements == 1 else [1, 2, 2, 3, 3, 4, 4, 5])
    for size in x.shape if shape else ():
        shape[g.number(0, len(shape) - 1)] *= size
    # Unlike a converter, our writer gives an empty constant no buffer.
    if g.chance(0.15) or not shape:
        return g.op(op, [x], shape, new_shape=shape)
    return g.op(op, [x, integers(g, shape)], shape)


@maker("TRANSPOSE", ANY_TYPE, SOME_RANK, weight=4)
def transpose(g, op, x):
    order = g.rng.permutation(x.rank).tolist()
    spelled = [axis - x.rank * g.rarely(0.03) for axis in order]
    return g.op(op, [x, integers(g, spelled)], [x.shape[axis] for axis in order])


@maker("TILE", ANY_TYPE, SOME_RANK, weight=2)
def tile(g, op, x):
    multiples = [g.pick(1, 1, 2, 3) for _ in x.shape]
    return g.op(op, [x, integers(g, multiples, wide=0.15)], np.multiply(x.shape, multiples))


@maker("SLICE", ANY_TYPE, SOME_RANK, weight=3)
def slice_(g, op, x):
    begin = [g.number(0, size - 1) * g.chance(0.6) for size in x.shape]
    room = np.subtract(x.shape, begin).tolist()
    shape = [size if g.chance(0.4) else g.number(1, size) for size in room]
    sizes = [-1 if s == r and g.chance(0.3) else s for s, r in zip(shape, room, strict=True)]
    wide = 4.0 * g.rarely(0.08)
    return g.op(op, [x, integers(g, begin, wide), integers(g, sizes, wide)], shape)


@maker("STRIDED_SLICE", ANY_TYPE, SOME_RANK, weight=3)
def strided_slice(g, op, x):
    masks = dict.fromkeys(("begin_mask", "end_mask", "shrink_axis_mask"), 0)
    bounds, slices = [], []
    for axis, size in enumerate(x.shape[: x.rank - (x.rank > 1 and g.rarely(0.08))]):
        first = g.number(0, size - 1)
        last = size + 3 if g.rarely(0.04) else g.number(first + 1, size)
        stride = -1 if g.rarely(0.04) else g.pick(1, 1, 1, 2, 3)
        first, last = (at - size if at < size and g.chance(0.2) else at for at in (first, last))
        open_first, open_last, shrink = g.chance(0.3), g.chance(0.3), g.rarely(0.04)
        if shrink:
            open_first, open_last, last, stride = False, False, first + 1, 1
        for name, bit in zip(masks, (open_first, open_last, shrink), strict=True):
            masks[name] |= bit << axis
        bounds.append((first, last, stride))
        cut = slice(None if open_first else first, None if open_last else last, stride)
        slices.append(first if shrink else cut)
    shape = np.empty(x.shape)[tuple(slices)].shape
    if 0 in shape:
        raise Unfit
    operands = [integers(g, column) for column in zip(*bounds, strict=True)]
    return g.op(op, [x, *operands], shape, **masks)


@maker("CONCATENATION", ANY_TYPE, SOME_RANK, weight=4)
def concatenation(g, op, x):
    axis, spelled = any_axis(g, x.rank)
    inputs = [x]
    for _ in range(g.pick(0, 1, 1, 1, 2, 3)):
        size = g.pick(x.shape[axis], g.size())
        inputs.append(partner(g, _with(x.shape, axis, size), x.dtype, 0.3))
    g.rng.shuffle(inputs)
    shape = _with(x.shape, axis, sum(tensor.shape[axis] for tensor in inputs))
    return g.op(op, inputs, shape, axis=spelled)


def _with(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@maker("PACK", NUMBERS)
def pack(g, op, x):
    axis, spelled = any_axis(g, x.rank + 1)
    inputs = [x, *(partner(g, x.shape, x.dtype, 0.3) for _ in range(g.pick(0, 1, 1, 2)))]
    shape = (*x.shape[:axis], len(inputs), *x.shape[axis:])
    return g.op(op, inputs, shape, axis=spelled, values_count=len(inputs))


@maker("UNPACK", ANY_TYPE, SOME_RANK)
def unpack(g, op, x):
    axis, spelled = any_axis(g, x.rank)
    if x.shape[axis] > 8:
        raise Unfit
    outputs = [g.like(x, _with(x.shape, axis)) for _ in range(x.shape[axis])]
    return g.writing(op, [x], outputs, axis=spelled, num=len(outputs))


@maker("SPLIT SPLIT_V", NUMBERS, SOME_RANK)
def split(g, op, x):
    axis, spelled = any_axis(g, x.rank)
    size = x.shape[axis]
    if op == "SPLIT":
        count = g.pick(*[count for count in (1, 2, 2, 2, 3, 3, 4) if size % count == 0])
        sizes, inputs = [size // count] * count, [integers(g, spelled), x]
    else:
        cuts = g.rng.permutation(np.arange(1, size))[: g.pick(0, 1, 1, 2)]
        sizes = np.diff([0, *sorted(cuts), size]).tolist()
        stored = [*sizes[:-1], g.pick(-1, sizes[-1])]
        inputs = [x, integers(g, stored, wide=0.15), integers(g, spelled)]
    outputs = [g.like(x, _with(x.shape, axis, size)) for size in sizes]
    return g.writing(op, inputs, outputs, num_splits=len(sizes))


@maker("PAD", NUMBERS, SOME_RANK, weight=2)
@maker("PADV2 MIRROR_PAD", NUMBERS, SOME_RANK)
def pad(g, op, x):
    limits = [min(size - 1, 2) if op == "MIRROR_PAD" else 2 for size in x.shape]
    paddings = [[g.number(0, n * on) for _ in "ab"] for n in limits for on in [g.chance(0.5)]]
    if x.rank == 4 and g.chance(0.5):
        paddings[0] = paddings[3] = [0, 0]
    inputs = [x, integers(g, paddings, wide=0.1)]
    if op == "PADV2":
        inputs.append(partner(g, g.pick((), (1,)), x.dtype, 0.9))
    options = {"mode": g.rarely(0.2)} if op == "MIRROR_PAD" else {}
    return g.op(op, inputs, np.add(x.shape, np.sum(paddings, 1)), **options)


@maker("GATHER", ANY_TYPE, SOME_RANK, weight=2)
def gather(g, op, x):
    axis, spelled = any_axis(g, x.rank)
    shape = g.shape(g.pick(0, 2) if g.rarely(0.15) else 1)
    indices = integers(g, g.rng.integers(0, x.shape[axis], shape), wide=0.08, runtime=0.5)
    if is_alone(g) and not indices.is_constant and g.chance(0.4):
        x = g.weights(x.shape, x.dtype)
    return g.op(op, [x, indices], _with(x.shape, axis, *shape), axis=spelled)


@maker("EMBEDDING_LOOKUP", "FLOAT32 FLOAT32 INT8", (2, 2, 2, 3, 4), weight=0)
def embedding_lookup(g, op, x):
    table = g.weights(x.shape, x.dtype) if g.chance(0.85) else x
    rows = g.rng.integers(0, x.shape[0], g.size())
    output = g.typed((len(rows), *x.shape[1:]), g.pick(FLOAT, FLOAT, x.dtype))
    return g.writing(op, [integers(g, rows, runtime=0.9), table], [output])


@maker("ONE_HOT", "INT32 INT32 INT32 INT64", (0, 1, 1, 2, 2, 3, 3, 4), weight=0)
def one_hot(g, op, x):
    g.restrict(x, lambda values: np.abs(values) % 4)
    depth, dtype = g.pick(4, 6), g.pick(*[FLOAT] * 5 + ["INT32"])
    axis = g.number(0, x.rank) if g.chance(0.3) else -1
    at = axis % (x.rank + 1)
    inputs = [x, integers(g, depth), partner(g, (), dtype, 0.95), partner(g, (), dtype, 0.95)]
    return g.result(op, inputs, (*x.shape[:at], depth, *x.shape[at:]), dtype, axis=axis)


@maker("DYNAMIC_UPDATE_SLICE", ANY_TYPE, SOME_RANK, weight=0)
def dynamic_update_slice(g, op, x):
    shape = [size if g.chance(0.5) else g.number(1, size) for size in x.shape]
    start = [g.number(0, room) for room in np.subtract(x.shape, shape).tolist()]
    update = partner(g, shape, x.dtype, 0.1)
    return g.op(op, [x, update, integers(g, start, wide=0.1, runtime=0.85)])


@maker("REVERSE_V2", ANY_TYPE, SOME_RANK)
def reverse(g, op, x):
    return g.op(op, [x, integers(g, [any_axis(g, x.rank)[1]])])


@maker("MEAN SUM REDUCE_MAX", NUMBERS, SOME_RANK, weight=2)
@maker("REDUCE_MIN", NUMBERS, SOME_RANK)
@maker("REDUCE_PROD", "FLOAT32 FLOAT32 INT32", SOME_RANK, weight=0)
@maker("REDUCE_ALL REDUCE_ANY", "BOOL", SOME_RANK)
def reduction(g, op, x):
    axes = dict(any_axis(g, x.rank) for _ in range(g.pick(1, 1, 2, 3)))
    keep = g.chance(0.5)
    shape = np.empty(x.shape, bool).any(tuple(axes), keepdims=keep).shape
    if op == "REDUCE_PROD" and x.elements > 8 * np.prod(shape):
        raise Unfit
    spelled = list(axes.values())
    stored = spelled[0] if len(spelled) == 1 and g.chance(0.3) else spelled
    return g.op(op, [x, integers(g, stored)], shape, keep_dims=keep)


def _avoid_ties(g, x):
    """Which of two equal values comes first is not defined."""
    # Sums of one permutation for each axis differ along every axis.
    g.restrict(x, lambda _: sum(np.ix_(*(g.rng.permutation(size) for size in x.shape))))


@maker("ARG_MAX ARG_MIN", NUMBERS, SOME_RANK, weight=0)
def arg_max(g, op, x):
    _avoid_ties(g, x)
    axis, spelled = any_axis(g, x.rank)
    dtype, code = ("INT64", 4) if g.chance(0.15) else ("INT32", 2)
    inputs = [x, integers(g, g.pick(spelled, [spelled]), wide=0.1)]
    return g.result(op, inputs, _with(x.shape, axis), dtype, output_type=code)


@maker("CUMSUM", "FLOAT32 FLOAT32 FLOAT32 INT32", SOME_RANK)
def cumsum(g, op, x):
    flags = {"exclusive": g.rarely(0.2), "reverse": g.rarely(0.2)}
    return g.op(op, [x, integers(g, any_axis(g, x.rank)[1])], **flags)


@maker("TOPK_V2", "FLOAT32 FLOAT32 FLOAT32 INT8 INT32", SOME_RANK, weight=0)
def top_k(g, op, x):
    _avoid_ties(g, x)
    shape = (*x.shape[:-1], g.number(1, x.shape[-1]))
    outputs = [g.like(x, shape), g.tensor(shape, "INT32")]
    return g.writing(op, [x, integers(g, shape[-1])], outputs)


@maker("DEPTH_TO_SPACE SPACE_TO_DEPTH", NUMBERS, (4,))
def blocks(g, op, x):
    batch, height, width, channels = x.shape
    block = 1 if g.rarely(0.02) else 2
    scale = block if op == "DEPTH_TO_SPACE" else 1 / block
    shape = (batch, height * scale, width * scale, channels / scale**2)
    if any(size % 1 for size in shape):
        raise Unfit
    return g.op(op, [x], shape, block_size=block)
