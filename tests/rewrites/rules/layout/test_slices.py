"""Slices and slice updates that a GPU delegate refuses, or whose bounds it can't read."""

import numpy as np
import pytest

from tests.graphs import RandomGraph
from tests.graphs.parts import (
    MOVABLE,
    REAL,
)
from tests.rewrites.cases import (
    IMAGE,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
)


def strided_slice(g, source, index):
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
    inputs = [source, *map(g.ints, zip(*bounds, strict=True))]
    options = {f"{name}_mask": mask for name, mask in masks.items()}
    return g.op("STRIDED_SLICE", inputs, shape, **options)


def _range(g, size, strides):
    while True:
        bounds = (g.pick(None, g.number(-size - 2, size + 2)) for _ in range(2))
        found = slice(*bounds, g.pick(*strides))
        if range(size)[found]:
            return found


@fires("plain-slice")
def test_any_slice(g):
    shape = g.shape()
    index = [_range(g, size, (1, 1, 2, -1, -2)) for size in shape]
    for axis in {g.number(0, len(shape) - 1) for _ in range(2)}:
        index[axis] = g.number(-shape[axis], shape[axis] - 1)
    start = g.number(0, len(shape) - 1)
    index = g.pick(index, index[: start + 1], [*index[:start], ..., *index[start + 2 :]])
    if len(shape) < 4:
        index.insert(g.number(0, len(index)), None)
    return strided_slice(g, g.data(shape, g.pick(*MOVABLE, "BOOL")), index)


@fires("plain-slice")
def test_slice_of_resizable(g):
    first = g.pick(slice(None), slice(None, None, -1), 0, -1)
    index = [first, g.number(-5, 4), _range(g, 6, (1, 2, -1))]
    return strided_slice(g, g.data([-1, 5, 6], g.pick(*REAL)), index)


@fires("plain-slice")
def test_slice_by_lengths(g):
    begin, lengths = [g.number(0, 2), 1], [g.number(1, 3), 2]
    inputs = [g.data([5, 4]), *map(g.ints, (begin, lengths, [1, 1]))]
    return g.op("STRIDED_SLICE", inputs, lengths, offset=True, version=8)


@fires("drop-whole-slice")
def test_whole_slice(g):
    shape = g.shape()
    source = g.op("RELU", [g.data(shape, g.pick(*REAL))])
    if g.pick(True, False):
        return [source, strided_slice(g, source, [slice(0, 9)] * len(shape))]
    return [source, g.op("SLICE", [source, g.ints([0] * len(shape)), g.ints(shape)])]


@fires("slice-at-rank-4")
def test_low_rank_slice(g):
    shape = g.shape(1, 3)
    source = g.data(shape, g.pick(*MOVABLE))
    if g.pick(True, False):
        return strided_slice(g, source, [slice(1, None, 2)] * len(shape))
    lengths = [g.pick(-1, size - 1) for size in shape]
    inputs = [source, g.ints([1] * len(shape)), g.ints(lengths)]
    return g.op("SLICE", inputs, [size - 1 for size in shape])


@fires("slice-to-gather")
def test_slice_from_runtime_position(g):
    shape = g.shape()
    lengths = [g.number(1, size - (not axis)) for axis, size in enumerate(shape)]
    begin = [g.number(0, size - length) for size, length in zip(shape, lengths, strict=True)]
    inputs = [g.data(shape, g.pick(*MOVABLE)), g.fed(begin), g.ints(lengths)]
    return g.op("SLICE", inputs, lengths)


@fires("index-to-gather")
def test_runtime_index(g):
    shape = g.shape(2, 4)
    axis = g.number(0, len(shape) - 1)
    begin = g.fed([0] * axis + [g.number(-shape[axis], shape[axis] - 1)])
    inputs = [g.data(shape, g.pick(*MOVABLE)), begin, *[g.ints([1] * (axis + 1))] * 2]
    masks = {"shrink_axis_mask": 2**axis, "begin_mask": 2**axis - 1, "end_mask": 2**axis - 1}
    return g.op("STRIDED_SLICE", inputs, shape[:axis] + shape[axis + 1 :], **masks)


@fires("unpack-to-slices")
def test_unpack(g):
    shape = g.shape()
    source, axis = g.data(shape, g.pick("INT32", "BOOL")), g.number(0, len(shape) - 1)
    outputs = [g.tensor(shape[:axis] + shape[axis + 1 :], source.dtype) for _ in range(shape[axis])]
    g.add("UNPACK", [source], outputs, num=len(outputs), axis=g.either_end(axis, len(shape)))
    return outputs


def _update(g, shape, source, update):
    start = g.fed([g.number(0, size) for size in shape])
    part = [g.number(1, size - 1) for size in shape]
    return g.op("DYNAMIC_UPDATE_SLICE", [source(shape), update(part), start])


@fires("update-slice-at-rank-4")
def test_low_rank_update(g):
    return _update(g, g.shape(1, 3), g.data, g.data)


@fires("compute-update-constants")
def test_update_with_constants(g):
    makers = g.pick((g.weights, g.data), (g.data, g.weights), [g.weights] * 2)
    return _update(g, g.shape(), *makers)


def with_entry(g, shape, dtype="FLOAT32", step=1):
    """TensorFlow's way to set entry i of a list, if `step` is 1."""
    index, rest = g.fed(g.number(0, shape[0] - step), "INT32"), len(shape) - 1

    def bounds(first, others):
        parts = [g.op("RESHAPE", [first, g.ints([1])], [1]), g.ints([others] * rest)]
        return g.op("CONCATENATION", parts, [len(shape)])

    whole, after = g.data(shape, dtype), g.op("ADD", [index, g.ints(step)])
    zeros, to_the_end = g.ints([0] * len(shape)), g.ints([-1] * len(shape))
    head = g.op("SLICE", [whole, zeros, bounds(index, -1)], [-1] * len(shape))
    tail = g.op("SLICE", [whole, bounds(after, 0), to_the_end], [-1, *shape[1:]])
    entry = g.input([1, *shape[1:]], whole.dtype, quantization=whole.quantization)
    return g.op("CONCATENATION", [head, entry, tail], shape)


@fires("concatenation-to-update-slice")
def test_list_entry(g):
    return with_entry(g, g.shape(2, 4), g.pick("FLOAT32", "INT8", "INT32", "BOOL"))


@pytest.mark.parametrize("step", [0, 2])
def test_slices_that_leave_out_more_or_less_than_one_entry_stay(step):
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    model = g.model(with_entry(g, [5, 3], step=step))
    assert_declines(model, "concatenation-to-update-slice", "fits no op")


test_the_rule_declines = declines_ops(
    ("drop-whole-slice", "reverse", "STRIDED_SLICE", [(4,), [3], [-5], [-1]], [4], {}),
    ("plain-slice", "constant", "STRIDED_SLICE", [(4,), ("INT32", 1), [3], [1]], [2], {}),
    ("plain-slice", "empty", "STRIDED_SLICE", [(4,), [3], [1], [1]], [0], {}),
    ("slice-at-rank-4", "one resizable", "SLICE", [(-1, -1), [0, 1], [-1, -1]], [-1, -1], {}),
    ("slice-to-gather", "size depends", "SLICE", [(4,), ("INT32", 1), [-1]], [2], {}),
    ("index-to-gather", "does more", "STRIDED_SLICE", [(4,), ("INT32", 1), [3], [1]], [2], {}),
    ("unpack-to-slices", "one resizable", "UNPACK", [(1, -1, -1)], [-1, -1], {"num": 1}),
    ("update-slice-at-rank-4", "rank is 4", "DYNAMIC_UPDATE_SLICE",
     [IMAGE, IMAGE, ("INT32", 4)], IMAGE, {}),
    ("compute-update-constants", "not constant", "DYNAMIC_UPDATE_SLICE",
     [(4,), (2,), ("INT32", 1)], [4], {}),
    ("concatenation-to-update-slice", "no SLICE", "CONCATENATION", [(1,), (1,), (1,)], [3], {}),
)  # fmt: skip
