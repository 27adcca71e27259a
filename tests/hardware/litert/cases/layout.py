"""Ops that move, cut, index or reduce data."""

import numpy as np

from tests.hardware.litert.cases.draw import ANY_TYPE, FLOAT, NUMBERS, SOME_RANK, Unfit, maker


@maker("RESHAPE", ANY_TYPE, weight=6)
def reshape(draw, op, x):
    shape = [1] * draw.pick([0, 1, 2, 3, 4, 4, 5] if x.elements == 1 else [1, 2, 2, 3, 3, 4, 4, 5])
    for size in x.shape if shape else ():
        shape[draw.rng.randrange(len(shape))] *= size
    # Unlike a converter, our writer gives an empty constant no buffer.
    if draw.chance(0.15) or not shape:
        return draw.op(op, [x], shape, new_shape=shape)
    return draw.op(op, [x, draw.ints(shape)], shape)


@maker("TRANSPOSE", ANY_TYPE, SOME_RANK, weight=4)
def transpose(draw, op, x):
    order = draw.rng.sample(range(x.rank), x.rank)
    spelled = [axis - x.rank * draw.rarely(0.03) for axis in order]
    return draw.op(op, [x, draw.ints(spelled)], [x.shape[axis] for axis in order])


@maker("TILE", ANY_TYPE, SOME_RANK, weight=2)
def tile(draw, op, x):
    multiples = [draw.pick([1, 1, 2, 3]) for _ in x.shape]
    return draw.op(op, [x, draw.ints(multiples, wide=0.15)], np.multiply(x.shape, multiples))


@maker("SLICE", ANY_TYPE, SOME_RANK, weight=3)
def slice_(draw, op, x):
    begin = [draw.rng.randrange(size) * draw.chance(0.6) for size in x.shape]
    room = np.subtract(x.shape, begin).tolist()
    shape = [size if draw.chance(0.4) else draw.rng.randint(1, size) for size in room]
    sizes = [-1 if s == r and draw.chance(0.3) else s for s, r in zip(shape, room, strict=True)]
    wide = 4.0 * draw.rarely(0.08)
    return draw.op(op, [x, draw.ints(begin, wide), draw.ints(sizes, wide)], shape)


@maker("STRIDED_SLICE", ANY_TYPE, SOME_RANK, weight=3)
def strided_slice(draw, op, x):
    masks = dict.fromkeys(("begin_mask", "end_mask", "shrink_axis_mask"), 0)
    bounds, slices = [], []
    for axis, size in enumerate(x.shape[: x.rank - (x.rank > 1 and draw.rarely(0.08))]):
        first = draw.rng.randrange(size)
        last = size + 3 if draw.rarely(0.04) else draw.rng.randint(first + 1, size)
        stride = -1 if draw.rarely(0.04) else draw.pick([1, 1, 1, 2, 3])
        first, last = (at - size if at < size and draw.chance(0.2) else at for at in (first, last))
        open_first, open_last, shrink = draw.chance(0.3), draw.chance(0.3), draw.rarely(0.04)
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
    operands = [draw.ints(column) for column in zip(*bounds, strict=True)]
    return draw.op(op, [x, *operands], shape, **masks)


@maker("CONCATENATION", ANY_TYPE, SOME_RANK, weight=4)
def concatenation(draw, op, x):
    axis, spelled = draw.axis(x.rank)
    inputs = [x]
    for _ in range(draw.pick([0, 1, 1, 1, 2, 3])):
        size = draw.pick([x.shape[axis], draw.size()])
        inputs.append(draw.operand(_with(x.shape, axis, size), x.dtype, 0.3))
    draw.rng.shuffle(inputs)
    shape = _with(x.shape, axis, sum(tensor.shape[axis] for tensor in inputs))
    return draw.op(op, inputs, shape, axis=spelled)


def _with(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@maker("PACK", NUMBERS)
def pack(draw, op, x):
    axis, spelled = draw.axis(x.rank + 1)
    inputs = [x, *(draw.operand(x.shape, x.dtype, 0.3) for _ in range(draw.pick([0, 1, 1, 2])))]
    shape = (*x.shape[:axis], len(inputs), *x.shape[axis:])
    return draw.op(op, inputs, shape, axis=spelled, values_count=len(inputs))


@maker("UNPACK", ANY_TYPE, SOME_RANK)
def unpack(draw, op, x):
    axis, spelled = draw.axis(x.rank)
    if x.shape[axis] > 8:
        raise Unfit
    outputs = [draw.like(x, _with(x.shape, axis)) for _ in range(x.shape[axis])]
    return draw.add(op, [x], outputs, axis=spelled, num=len(outputs))


@maker("SPLIT SPLIT_V", NUMBERS, SOME_RANK)
def split(draw, op, x):
    axis, spelled = draw.axis(x.rank)
    size = x.shape[axis]
    if op == "SPLIT":
        count = draw.pick([count for count in (1, 2, 2, 2, 3, 3, 4) if size % count == 0])
        sizes, inputs = [size // count] * count, [draw.ints(spelled), x]
    else:
        cuts = draw.rng.sample(range(1, size), min(size - 1, draw.pick([0, 1, 1, 2])))
        sizes = np.diff([0, *sorted(cuts), size]).tolist()
        stored = [*sizes[:-1], draw.pick([-1, sizes[-1]])]
        inputs = [x, draw.ints(stored, wide=0.15), draw.ints(spelled)]
    outputs = [draw.like(x, _with(x.shape, axis, size)) for size in sizes]
    return draw.add(op, inputs, outputs, num_splits=len(sizes))


@maker("PAD", NUMBERS, SOME_RANK, weight=2)
@maker("PADV2 MIRROR_PAD", NUMBERS, SOME_RANK)
def pad(draw, op, x):
    limits = [min(size - 1, 2) if op == "MIRROR_PAD" else 2 for size in x.shape]
    paddings = [
        [draw.rng.randint(0, n * on) for _ in "ab"] for n in limits for on in [draw.chance(0.5)]
    ]
    if x.rank == 4 and draw.chance(0.5):
        paddings[0] = paddings[3] = [0, 0]
    inputs = [x, draw.ints(paddings, wide=0.1)]
    if op == "PADV2":
        inputs.append(draw.operand(draw.pick([(), (1,)]), x.dtype, 0.9))
    options = {"mode": draw.rarely(0.2)} if op == "MIRROR_PAD" else {}
    return draw.op(op, inputs, np.add(x.shape, np.sum(paddings, 1)), **options)


@maker("GATHER", ANY_TYPE, SOME_RANK, weight=2)
def gather(draw, op, x):
    axis, spelled = draw.axis(x.rank)
    shape = draw.shape(draw.pick([0, 2]) if draw.rarely(0.15) else 1)
    indices = draw.ints(draw.numbers.integers(0, x.shape[axis], shape), wide=0.08, runtime=0.5)
    if draw.alone and not indices.is_constant and draw.chance(0.4):
        x = draw.constant(x.shape, x.dtype)
    return draw.op(op, [x, indices], _with(x.shape, axis, *shape), axis=spelled)


@maker("EMBEDDING_LOOKUP", "FLOAT32 FLOAT32 INT8", (2, 2, 2, 3, 4), weight=0)
def embedding_lookup(draw, op, x):
    table = draw.constant(x.shape, x.dtype) if draw.chance(0.85) else x
    rows = draw.numbers.integers(0, x.shape[0], draw.size())
    output = draw.like(x, (len(rows), *x.shape[1:]), draw.pick([FLOAT, FLOAT, x.dtype]))
    return draw.add(op, [draw.ints(rows, runtime=0.9), table], [output])


@maker("ONE_HOT", "INT32 INT32 INT32 INT64", (0, 1, 1, 2, 2, 3, 3, 4), weight=0)
def one_hot(draw, op, x):
    if x.name in draw.values:
        draw.values[x.name] = np.asarray(np.abs(draw.values[x.name]) % 4)
    depth, dtype = draw.pick([4, 6]), draw.pick([FLOAT] * 5 + ["INT32"])
    axis = draw.rng.randint(0, x.rank) if draw.chance(0.3) else -1
    at = axis % (x.rank + 1)
    inputs = [x, draw.ints(depth), draw.operand((), dtype, 0.95), draw.operand((), dtype, 0.95)]
    return draw.op(op, inputs, (*x.shape[:at], depth, *x.shape[at:]), dtype, axis=axis)


@maker("DYNAMIC_UPDATE_SLICE", ANY_TYPE, SOME_RANK, weight=0)
def dynamic_update_slice(draw, op, x):
    shape = [size if draw.chance(0.5) else draw.rng.randint(1, size) for size in x.shape]
    start = [draw.rng.randint(0, room) for room in np.subtract(x.shape, shape).tolist()]
    update = draw.operand(shape, x.dtype, 0.1)
    return draw.op(op, [x, update, draw.ints(start, wide=0.1, runtime=0.85)])


@maker("REVERSE_V2", ANY_TYPE, SOME_RANK)
def reverse(draw, op, x):
    return draw.op(op, [x, draw.ints([draw.axis(x.rank)[1]])])


@maker("MEAN SUM REDUCE_MAX", NUMBERS, SOME_RANK, weight=2)
@maker("REDUCE_MIN", NUMBERS, SOME_RANK)
@maker("REDUCE_PROD", "FLOAT32 FLOAT32 INT32", SOME_RANK, weight=0)
@maker("REDUCE_ALL REDUCE_ANY", "BOOL", SOME_RANK)
def reduction(draw, op, x):
    axes = dict(draw.axis(x.rank) for _ in range(draw.pick([1, 1, 2, 3])))
    keep = draw.chance(0.5)
    shape = np.empty(x.shape, bool).any(tuple(axes), keepdims=keep).shape
    if op == "REDUCE_PROD" and x.elements > 8 * np.prod(shape):
        raise Unfit
    spelled = list(axes.values())
    stored = spelled[0] if len(spelled) == 1 and draw.chance(0.3) else spelled
    return draw.op(op, [x, draw.ints(stored)], shape, keep_dims=keep)


def _avoid_ties(draw, x):
    """Which of two equal values comes first is not defined."""
    if x.name in draw.values:
        # Sums of one permutation for each axis differ along every axis.
        steps = np.ix_(*(draw.numbers.permutation(size) for size in x.shape))
        draw.values[x.name] = sum(steps).astype(draw.values[x.name].dtype)


@maker("ARG_MAX ARG_MIN", NUMBERS, SOME_RANK, weight=0)
def arg_max(draw, op, x):
    _avoid_ties(draw, x)
    axis, spelled = draw.axis(x.rank)
    dtype, code = ("INT64", 4) if draw.chance(0.15) else ("INT32", 2)
    inputs = [x, draw.ints(draw.pick([spelled, [spelled]]), wide=0.1)]
    return draw.op(op, inputs, _with(x.shape, axis), dtype, output_type=code)


@maker("CUMSUM", "FLOAT32 FLOAT32 FLOAT32 INT32", SOME_RANK)
def cumsum(draw, op, x):
    flags = {"exclusive": draw.rarely(0.2), "reverse": draw.rarely(0.2)}
    return draw.op(op, [x, draw.ints(draw.axis(x.rank)[1])], **flags)


@maker("TOPK_V2", "FLOAT32 FLOAT32 FLOAT32 INT8 INT32", SOME_RANK, weight=0)
def top_k(draw, op, x):
    _avoid_ties(draw, x)
    shape = (*x.shape[:-1], draw.rng.randint(1, x.shape[-1]))
    outputs = [draw.like(x, shape), draw.like(x, shape, "INT32")]
    return draw.add(op, [x, draw.ints(shape[-1])], outputs)


@maker("DEPTH_TO_SPACE SPACE_TO_DEPTH", NUMBERS, (4,))
def blocks(draw, op, x):
    batch, height, width, channels = x.shape
    block = 1 if draw.rarely(0.02) else 2
    scale = block if op == "DEPTH_TO_SPACE" else 1 / block
    shape = (batch, height * scale, width * scale, channels / scale**2)
    if any(size % 1 for size in shape):
        raise Unfit
    return draw.op(op, [x], shape, block_size=block)
