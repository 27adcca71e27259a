"""Padding, PACK, SPLIT and CONCATENATION in the forms that more devices take."""

import pytest

from tests.graphs import RandomGraph
from tests.graphs.parts import (
    MOVABLE,
    REAL,
    TYPES,
)
from tests.rewrites.cases import (
    BATCH,
    IMAGE,
    RESIZABLE,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    seeded,
)


@fires("drop-empty-inputs")
def test_concatenation_with_nothing(g):
    *leading, size = g.shape(2, 4)
    parts = [g.data([*leading, size]) for _ in range(g.number(1, 2))]
    bounds = [g.ints([0] * parts[0].rank), g.ints([*leading, 0])]
    shape = [*leading, size * len(parts)]
    parts.insert(g.number(0, 1), g.op("SLICE", [parts[0], *bounds], [*leading, 0]))
    return g.op("CONCATENATION", parts, shape, axis=-1)


def _pad(g, op_type, shape, dtype, amounts=None, width="INT32", **options):
    if amounts is None:
        amounts = [[g.number(0, 1), 1], *g.rng.integers(2, size=(len(shape) - 1, 2)).tolist()]
    source = g.data(shape, dtype)
    value = [g.weights([], dtype, like=source)] if op_type == "PADV2" else []
    result = [size + sum(pair) for size, pair in zip(shape, amounts, strict=True)]
    return g.op(op_type, [source, g.constant(amounts, width), *value], result, **options)


@fires("pad-at-rank-4")
def test_low_rank_pad(g):
    op_type, width = g.pick("PAD", "PADV2", "MIRROR_PAD"), g.pick("INT32", "INT64")
    return _pad(g, op_type, g.shape(1, 3), g.pick(*REAL), width=width)


@fires("pad-at-rank-4")
def test_pad_of_resizable(g):
    return _pad(g, "PAD", [-1, 3], g.pick(*REAL), [(0, 0), (1, g.number(0, 3))])


@fires("drop-empty-pad")
def test_empty_pad(g):
    shape = g.shape()
    op_type = g.pick("PAD", "PADV2", "MIRROR_PAD")
    padded = _pad(g, op_type, shape, g.pick(*REAL), [(0, 0)] * len(shape))
    return g.op("RELU", [padded])


@fires("pad-to-concatenation")
def test_pad_of_integers_or_batch(g):
    dtype = g.pick(*MOVABLE)
    shape = g.shape() if dtype == "INT32" else [1, *g.shape(3)]
    return _pad(g, g.pick("PAD", "PADV2"), shape, dtype)


@fires("mirror-pad-to-gather")
def test_mirror_pad(g):
    shape, mode = g.shape(), g.pick(0, 1, 1)
    amounts = [(g.number(0, size - 1 + mode), 1) for size in shape]
    return _pad(g, "MIRROR_PAD", shape, g.pick(*MOVABLE), amounts, mode=mode)


@pytest.mark.parametrize("dtype", TYPES)
def test_pack(runtime, dtype):
    for rng in seeded(4):
        g, packs = RandomGraph(rng, dtype), []
        for rank in range(5):
            shape, count = g.shape(rank), int(rng.integers(1, 4))
            if rank and rng.random() < 0.4:
                shape[0] = -1
            parts = [g.data(shape) for _ in range(count)]
            for axis in range(rank + 1):
                packed = [*shape[:axis], count, *shape[axis:]]
                stored = g.either_end(axis, rank + 1)
                packs.append(g.op("PACK", parts, packed, axis=stored, values_count=count))
        result = assert_fires(runtime, g.model(*packs), "pack-to-concatenation")
        assert "PACK" not in result.op_types


def test_pack_declines_two_resizable_axes():
    g = RandomGraph()
    packed = g.op("PACK", [g.data([-1, -1]), g.data([-1, -1])], [2, -1, -1], values_count=2)
    assert_declines(g.model(packed), "pack-to-concatenation", "resizable")


def split(g, shape, axis, sizes):
    source, stored = g.data(shape), g.ints(g.either_end(axis, len(shape)))
    shapes = [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]
    parts = [g.tensor(part, g.dtype, quantization=source.quantization) for part in shapes]
    if len(set(sizes)) == 1:
        g.add("SPLIT", [stored, source], parts, num_splits=len(sizes))
    else:
        g.add("SPLIT_V", [source, g.ints([-1, *sizes[1:]]), stored], parts, num_splits=len(sizes))
    return parts


@pytest.mark.parametrize("dtype", TYPES)
def test_split(runtime, dtype):
    for rng in seeded(4):
        g, parts = RandomGraph(rng, dtype), []
        for rank in range(1, 6):
            for sizes in ([2, 2, 2], [3, 1, 2]):
                shape, axis = g.shape(rank), int(rng.integers(rank))
                shape[0] = -1 if rng.random() < 0.4 else shape[0]
                shape[axis] = 6
                parts += split(g, shape, axis, sizes)
        result = assert_fires(runtime, g.model(*parts), "split-to-slices")
        assert not {"SPLIT", "SPLIT_V"} & set(result.op_types)


def test_split_declines_a_resizable_axis():
    g = RandomGraph()
    assert_declines(g.model(*split(g, [-1, 2], 0, [-1])), "split-to-slices", "resizable")


@pytest.mark.parametrize("dtype", TYPES)
def test_concatenation_at_rank_4(runtime, dtype):
    for rng in seeded(4):
        g, joined = RandomGraph(rng, dtype), []
        for rank in range(1, 4):
            shape, axis = g.shape(rank), int(rng.integers(rank))
            shape[0] = -1 if axis and rng.random() < 0.5 else shape[0]
            # Only the UINT8 kernel rescales.
            parts = [
                g.data(shape),
                g.data(shape, g.dtype, -1, 3) if dtype == "UINT8" else g.data(shape),
            ]
            shape[axis] *= 2
            joined.append(g.op("CONCATENATION", parts, shape, axis=g.either_end(axis, rank)))
        ops = assert_fires(runtime, g.model(*joined), "concatenation-at-rank-4").subgraph.ops
        assert [op.outputs[0].rank for op in ops if op.type == "CONCATENATION"] == [4, 4, 4]


def test_concatenation_declines_rank_4():
    g = RandomGraph()
    joined = g.op("CONCATENATION", [g.data([1, 2, 2, 2]), g.data([1, 2, 2, 2])], [2, 2, 2, 2])
    assert_declines(g.model(joined), "concatenation-at-rank-4", "rank is 4")


@fires("pack-to-concatenation")
def test_pack_of_inputs(g):
    return g("PACK", ["f 2x3", "f 2x3"], "2x2x3", values_count=2)


@fires("split-to-slices")
def test_split_in_three(g):
    return split(g, [2, 6], 1, g.pick([2, 2, 2], [3, 1, 2]))


@fires("concatenation-at-rank-4")
def test_concatenation_of_matrices(g):
    return g("CONCATENATION", ["f 2x3", "f 2x4"], "2x7", axis=1)


test_the_rule_declines = declines_ops(
    ("drop-empty-pad", "it pads", "PAD", [(4,), [[0, 1]]], [5], {}),
    ("pad-at-rank-4", "one resizable", "PAD", [(-1, -1), [[0, 1], [0, 0]]], [-1, -1], {}),
    ("pad-to-concatenation", RESIZABLE, "PAD", [BATCH, [[0, 0], [0, 1]]], [-1, 3], {}),
    ("mirror-pad-to-gather", "more than it can", "MIRROR_PAD", [(4,), [[0, 4]]], [8], {}),
    ("drop-empty-inputs", "no empty input", "CONCATENATION", [BATCH, BATCH], BATCH, {}),
    ("pack-to-concatenation", "resizable", "PACK", [(-1, -1)], [1, -1, -1], {"values_count": 1}),
    ("split-to-slices", "resizable", "SPLIT", [0, BATCH], BATCH, {"num_splits": 1}),
    ("concatenation-at-rank-4", "rank is 4", "CONCATENATION", [IMAGE, IMAGE], [2, 4, 4, 2], {}),
)  # fmt: skip
