"""Slices, lookups and pads."""

import numpy as np

from tests.rewrites.ways_out.draw import MOVABLE, REAL, case
from tflite_tac.graph import Quantization


def strided_slice(draw, source, index):
    """`source[index]`, encoded as TensorFlow does."""
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks, bounds = dict.fromkeys(names, 0), []
    for position, entry in enumerate(index):
        if isinstance(entry, slice):
            flags = {"begin": entry.start is None, "end": entry.stop is None}
            bounds.append((entry.start or 0, entry.stop or 0, entry.step or 1))
        elif isinstance(entry, int):
            flags = {"shrink_axis": True}
            bounds.append((entry, entry + 1, 1))
        else:
            flags = {"new_axis" if entry is None else "ellipsis": True}
            bounds.append((0, 0, 1))
        for name, flag in flags.items():
            masks[name] |= flag << position
    declared = source.shape_signature or source.shape
    small, large = (np.zeros([n if size < 0 else size for size in declared]) for n in (20, 40))
    pairs = zip(small[tuple(index)].shape, large[tuple(index)].shape, strict=True)
    shape = [size if size == other else -1 for size, other in pairs]
    inputs = [source, *map(draw.ints, zip(*bounds, strict=True))]
    options = {f"{name}_mask": mask for name, mask in masks.items()}
    return draw.op("STRIDED_SLICE", inputs, shape, **options)


def _range(draw, size, strides):
    while True:
        bounds = (draw.pick(None, draw.number(-size - 2, size + 2)) for _ in range(2))
        found = slice(*bounds, draw.pick(*strides))
        if range(size)[found]:
            return found


@case("plain-slice")
def any_slice(draw):
    shape = draw.shape()
    index = [_range(draw, size, (1, 1, 2, -1, -2)) for size in shape]
    for axis in {draw.number(0, len(shape) - 1) for _ in range(2)}:
        index[axis] = draw.number(-shape[axis], shape[axis] - 1)
    start = draw.number(0, len(shape) - 1)
    index = draw.pick(index, index[: start + 1], [*index[:start], ..., *index[start + 2 :]])
    if len(shape) < 4:
        index.insert(draw.number(0, len(index)), None)
    return strided_slice(draw, draw.data(shape, draw.pick(*MOVABLE, "BOOL")), index)


@case("plain-slice")
def slice_of_resizable(draw):
    first = draw.pick(slice(None), slice(None, None, -1), 0, -1)
    index = [first, draw.number(-5, 4), _range(draw, 6, (1, 2, -1))]
    return strided_slice(draw, draw.data([-1, 5, 6], draw.pick(*REAL)), index)


@case("plain-slice")
def slice_by_lengths(draw):
    begin, lengths = [draw.number(0, 2), 1], [draw.number(1, 3), 2]
    inputs = [draw.data([5, 4]), *map(draw.ints, (begin, lengths, [1, 1]))]
    return draw.op("STRIDED_SLICE", inputs, lengths, offset=True, version=8)


@case("drop-whole-slice")
def whole_slice(draw):
    shape = draw.shape()
    source = draw.op("RELU", [draw.data(shape, draw.pick(*REAL))])
    if draw.pick(True, False):
        return [source, strided_slice(draw, source, [slice(0, 9)] * len(shape))]
    return [source, draw.op("SLICE", [source, draw.ints([0] * len(shape)), draw.ints(shape)])]


@case("drop-empty-inputs")
def concatenation_with_nothing(draw):
    *leading, size = draw.shape(2, 4)
    parts = [draw.data([*leading, size]) for _ in range(draw.number(1, 2))]
    bounds = [draw.ints([0] * parts[0].rank), draw.ints([*leading, 0])]
    shape = [*leading, size * len(parts)]
    parts.insert(draw.number(0, 1), draw.op("SLICE", [parts[0], *bounds], [*leading, 0]))
    return draw.op("CONCATENATION", parts, shape, axis=-1)


@case("drop-idle-resize")
def idle_resize(draw):
    shape = draw.shape(4, 4)
    source = draw.op("RELU", [draw.data(shape, draw.pick(*REAL))])
    op_type = draw.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    options = draw.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return [source, draw.op(op_type, [source, draw.ints(shape[1:3])], **options)]


@case("slice-at-rank-4")
def low_rank_slice(draw):
    shape = draw.shape(1, 3)
    source = draw.data(shape, draw.pick(*MOVABLE))
    if draw.pick(True, False):
        return strided_slice(draw, source, [slice(1, None, 2)] * len(shape))
    lengths = [draw.pick(-1, size - 1) for size in shape]
    inputs = [source, draw.ints([1] * len(shape)), draw.ints(lengths)]
    return draw.op("SLICE", inputs, [size - 1 for size in shape])


@case("slice-to-gather")
def slice_from_runtime_position(draw):
    shape = draw.shape()
    lengths = [draw.number(1, size - (not axis)) for axis, size in enumerate(shape)]
    begin = [draw.number(0, size - length) for size, length in zip(shape, lengths, strict=True)]
    inputs = [draw.data(shape, draw.pick(*MOVABLE)), draw.indices(begin), draw.ints(lengths)]
    return draw.op("SLICE", inputs, lengths)


@case("index-to-gather")
def runtime_index(draw):
    shape = draw.shape(2, 4)
    axis = draw.number(0, len(shape) - 1)
    begin = draw.indices([0] * axis + [draw.number(-shape[axis], shape[axis] - 1)])
    inputs = [draw.data(shape, draw.pick(*MOVABLE)), begin, *[draw.ints([1] * (axis + 1))] * 2]
    masks = {"shrink_axis_mask": 2**axis, "begin_mask": 2**axis - 1, "end_mask": 2**axis - 1}
    return draw.op("STRIDED_SLICE", inputs, shape[:axis] + shape[axis + 1 :], **masks)


@case("positive-permutation")
def negative_permutation(draw):
    shape = draw.shape(2, 4)
    order = draw.rng.permutation(len(shape)).tolist()
    given = [order[0] - len(shape), *(draw.axis(axis, len(shape)) for axis in order[1:])]
    source = draw.data(shape, draw.pick(*MOVABLE))
    return draw.op("TRANSPOSE", [source, draw.ints(given)], [shape[axis] for axis in order])


@case("scatter-nd-to-gather")
def scatter_nd(draw):
    shape = draw.shape()
    depth = draw.number(1, len(shape))
    places = draw.rng.permutation(list(np.ndindex(*shape[:depth])))[: draw.number(1, 4)]
    updates = draw.data([len(places), *shape[depth:]], draw.pick("FLOAT32", "INT32"))
    inputs = [draw.ints(places), updates, draw.ints(shape)]
    return draw.result("SCATTER_ND", inputs, shape, updates.dtype)


@case("unpack-to-slices")
def unpack(draw):
    shape = draw.shape()
    source, axis = draw.data(shape, draw.pick("INT32", "BOOL")), draw.number(0, len(shape) - 1)
    outputs = [
        draw.tensor(shape[:axis] + shape[axis + 1 :], source.dtype) for _ in range(shape[axis])
    ]
    draw.add("UNPACK", [source], outputs, num=len(outputs), axis=draw.axis(axis, len(shape)))
    return outputs


def _table_and_indices(draw, shape, values):
    kind, constant = draw.pick(*MOVABLE), draw.pick("table", "indices", None)
    if constant == "indices":
        return draw.data(shape, kind), draw.indices(
            values, draw.pick("INT32", "INT64"), constant=True
        )
    table = draw.weights(shape, kind) if constant else draw.data(shape, kind)
    return table, draw.indices(values)


@case("flatten-gather")
def gather(draw):
    shape, listed = draw.shape(1, 3), draw.pick([], draw.shape(2, 2))
    axis = draw.number(0, len(shape) - 1)
    inputs = _table_and_indices(draw, shape, draw.rng.integers(shape[axis], size=listed))
    result = shape[:axis] + listed + shape[axis + 1 :]
    return draw.op("GATHER", inputs, result, axis=draw.axis(axis, len(shape)))


@case("flatten-gather")
def gather_in_batches(draw):
    shape = draw.shape(2, 4)
    axis = draw.number(1, len(shape) - 1)
    batches, listed = draw.number(1, axis), draw.shape(0, 1)
    values = draw.rng.integers(shape[axis], size=shape[:batches] + listed)
    inputs, result = (
        _table_and_indices(draw, shape, values),
        shape[:axis] + listed + shape[axis + 1 :],
    )
    batch_dims = draw.axis(batches, values.ndim) if listed else batches
    return draw.op("GATHER", inputs, result, axis=axis, batch_dims=batch_dims)


@case("flatten-gather")
def embedding_of_resizable(draw):
    table = draw.weights([50, 8], draw.pick("FLOAT32", "FLOAT16"))
    return draw.op("GATHER", [table, draw.data([-1, 7], "INT32")], [-1, 7, 8])


@case("gather-nd-to-gather")
def gather_nd(draw):
    shape = draw.shape()
    depth = draw.number(max(1, len(shape) - 2), len(shape))
    listed = draw.shape(0, 2)
    values = draw.rng.integers(shape[:depth], size=[*listed, depth])
    return draw.op("GATHER_ND", _table_and_indices(draw, shape, values), listed + shape[depth:])


@case("gather-nd-to-gather")
def gather_nd_of_resizable(draw):
    inputs = [draw.data([-1, 4, 5], draw.pick(*REAL)), draw.indices([[0, 3], [0, 1]])]
    return draw.op("GATHER_ND", inputs, [2, 5])


@case("embedding-lookup-to-gather")
def embedding(draw):
    shape = draw.shape(2, 4)
    table = draw.pick(draw.weights, draw.data)(shape)
    return draw.result(
        "EMBEDDING_LOOKUP", [draw.data([3], "INT32"), table], [3, *shape[1:]], "FLOAT32"
    )


@case("embedding-scale-per-row")
def quantized_embedding(draw):
    shape = draw.shape(2, 4)
    table = draw.constant(draw.rng.integers(-99, 99, shape), "INT8", Quantization((0.02,), (0,)))
    return draw.result(
        "EMBEDDING_LOOKUP", [draw.data([3], "INT32"), table], [3, *shape[1:]], "FLOAT32"
    )


@case("reverse-to-gather")
def reverse(draw):
    shape = [*draw.shape(0, 3), draw.pick(5, 6, 7)]
    axes = draw.pick([-1], [len(shape) - 1], range(len(shape)))
    return draw.op("REVERSE_V2", [draw.data(shape, draw.pick(*MOVABLE)), draw.ints(axes)])


def _pad(draw, op_type, shape, kind, amounts=None, dtype="INT32", **options):
    if amounts is None:
        amounts = [[draw.number(0, 1), 1], *draw.rng.integers(2, size=(len(shape) - 1, 2)).tolist()]
    source = draw.data(shape, kind)
    value = [draw.weights([], kind, like=source)] if op_type == "PADV2" else []
    result = [size + sum(pair) for size, pair in zip(shape, amounts, strict=True)]
    return draw.op(op_type, [source, draw.constant(amounts, dtype), *value], result, **options)


@case("pad-at-rank-4")
def low_rank_pad(draw):
    op_type, dtype = draw.pick("PAD", "PADV2", "MIRROR_PAD"), draw.pick("INT32", "INT64")
    return _pad(draw, op_type, draw.shape(1, 3), draw.pick(*REAL), dtype=dtype)


@case("pad-at-rank-4")
def pad_of_resizable(draw):
    return _pad(draw, "PAD", [-1, 3], draw.pick(*REAL), [(0, 0), (1, draw.number(0, 3))])


@case("drop-empty-pad")
def empty_pad(draw):
    shape = draw.shape()
    op_type = draw.pick("PAD", "PADV2", "MIRROR_PAD")
    padded = _pad(draw, op_type, shape, draw.pick(*REAL), [(0, 0)] * len(shape))
    return draw.op("RELU", [padded])


@case("pad-to-concatenation")
def pad_of_integers_or_batch(draw):
    kind = draw.pick(*MOVABLE)
    shape = draw.shape() if kind == "INT32" else [1, *draw.shape(3, 3)]
    return _pad(draw, draw.pick("PAD", "PADV2"), shape, kind)


@case("mirror-pad-to-gather")
def mirror_pad(draw):
    shape, mode = draw.shape(), draw.pick(0, 1, 1)
    amounts = [(draw.number(0, size - 1 + mode), 1) for size in shape]
    return _pad(draw, "MIRROR_PAD", shape, draw.pick(*MOVABLE), amounts, mode=mode)


@case("plain-cumsum")
def cumsum(draw):
    shape = [*draw.pick([], [1]), *draw.shape(1, 3)]
    axis = draw.ints(draw.number(-len(shape), len(shape) - 1 if len(shape) < 4 else -1))
    flags = {name: draw.pick(True, False) for name in ("exclusive", "reverse")}
    source = draw.data(shape)
    return draw.op("ADD", [source, draw.op("CUMSUM", [source, axis], **flags)])


@case("pad-top-k")
def top_k(draw):
    *leading, size = *draw.shape(1, 2), draw.pick(3, 5, 6, 7)
    source, count = draw.data([*leading, size]), draw.number(1, size)
    outputs = [draw.tensor([*leading, count], dtype) for dtype in ("FLOAT32", "INT32")]
    draw.add("TOPK_V2", [source, draw.ints(count)], outputs)
    return outputs


def _update(draw, shape, source, update):
    start = draw.indices([draw.number(0, size) for size in shape])
    part = [draw.number(1, size - 1) for size in shape]
    return draw.op("DYNAMIC_UPDATE_SLICE", [source(shape), update(part), start])


@case("update-slice-at-rank-4")
def low_rank_update(draw):
    return _update(draw, draw.shape(1, 3), draw.data, draw.data)


@case("compute-update-constants")
def update_with_constants(draw):
    makers = draw.pick((draw.weights, draw.data), (draw.data, draw.weights), [draw.weights] * 2)
    return _update(draw, draw.shape(), *makers)


@case("one-hot-to-select")
def one_hot(draw):
    shape, depth, kind = draw.shape(0, 3), draw.number(2, 6), draw.pick("FLOAT32", "INT32")
    axis = draw.number(0, len(shape))
    indices = draw.indices(draw.rng.integers(-1, depth + 1, shape))
    values = [draw.pick(draw.weights, draw.data)([], kind) for _ in range(2)]
    inputs, result = [indices, draw.ints(depth), *values], [*shape[:axis], depth, *shape[axis:]]
    return draw.result("ONE_HOT", inputs, result, kind, axis=-1 if axis == len(shape) else axis)


def to_batches(draw, source, blocks, paddings):
    batch, *sizes, channels = source.shape_signature or source.shape
    sizes = [(s + sum(p)) // b for s, p, b in zip(sizes, paddings, blocks, strict=True)]
    shape = [max(batch * int(np.prod(blocks)), -1), *sizes, channels]
    return draw.op("SPACE_TO_BATCH_ND", [source, draw.ints(blocks), draw.ints(paddings)], shape)


def from_batches(draw, source, blocks, crops):
    batch, *sizes, channels = source.shape_signature or source.shape
    sizes = [s * b - sum(c) for s, c, b in zip(sizes, crops, blocks, strict=True)]
    shape = [batch // int(np.prod(blocks)), *sizes, channels]
    return draw.op("BATCH_TO_SPACE_ND", [source, draw.ints(blocks), draw.ints(crops)], shape)


@case("space-to-batch-to-transpose")
def space_to_batch(draw):
    sizes = draw.shape(1, 2)
    blocks = [draw.number(1, 3) for _ in sizes]
    paddings = [(1, -(size + 1) % block) for size, block in zip(sizes, blocks, strict=True)]
    source = draw.data([draw.pick(1, 2, -1), *sizes, 3], draw.pick(*REAL, "qUINT8"))
    return to_batches(draw, source, blocks, paddings)


@case("batch-to-space-to-transpose")
def batch_to_space(draw):
    sizes = draw.shape(1, 2)
    blocks = [draw.number(1, 3) for _ in sizes]
    source = draw.data([draw.pick(1, 2) * int(np.prod(blocks)), *sizes, 3], draw.pick(*MOVABLE))
    return from_batches(draw, source, blocks, [draw.pick((0, 1), (1, 0)) for _ in sizes])


def with_entry(draw, shape, dtype="FLOAT32", step=1):
    """TensorFlow's way to set entry i of a list, if `step` is 1."""
    index, rest = draw.indices(draw.number(0, shape[0] - step), "INT32"), len(shape) - 1

    def bounds(first, others):
        parts = [draw.op("RESHAPE", [first, draw.ints([1])], [1]), draw.ints([others] * rest)]
        return draw.op("CONCATENATION", parts, [len(shape)])

    whole, after = draw.data(shape, dtype), draw.op("ADD", [index, draw.ints(step)])
    zeros, to_the_end = draw.ints([0] * len(shape)), draw.ints([-1] * len(shape))
    head = draw.op("SLICE", [whole, zeros, bounds(index, -1)], [-1] * len(shape))
    tail = draw.op("SLICE", [whole, bounds(after, 0), to_the_end], [-1, *shape[1:]])
    entry = draw.input([1, *shape[1:]], whole.dtype, quantization=whole.quantization)
    return draw.op("CONCATENATION", [head, entry, tail], shape)


@case("concatenation-to-update-slice")
def list_entry(draw):
    return with_entry(draw, draw.shape(2, 4), draw.pick("FLOAT32", "qINT8", "INT32", "BOOL"))
