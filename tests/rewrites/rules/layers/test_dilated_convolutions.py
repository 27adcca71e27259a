"""SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND, with which TensorFlow spells a dilated convolution."""

import numpy as np

from tests.graphs import RandomGraph
from tests.graphs.parts import (
    MOVABLE,
    REAL,
    convolution,
    layer_weights,
)
from tests.rewrites.cases import (
    IMAGE,
    RESIZABLE,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    rewritten,
)
from tflite_tac.graph import (
    Padding,
)


@fires("dilate-convolution")
def test_convolution_in_batches(g):
    dtype, blocks = g.pick(*REAL), [g.number(2, 3), g.number(1, 3)]
    sizes = [g.number(7, 10) for _ in blocks]
    paddings, crops = [], []
    for size, block in zip(sizes, blocks, strict=True):
        margin = g.pick(block, block, 0, 1)
        extra = -(size + 2 * margin) % block
        paddings.append((margin, margin + extra))
        crops.append((g.pick(0, 0, 1), extra))
    batches = to_batches(g, g.data([g.pick(1, 2, -1), *sizes, 3], dtype), blocks, paddings)
    op_type, padding = g.pick("CONV_2D", "DEPTHWISE_CONV_2D"), g.pick(*Padding)
    weights = layer_weights(g, [4 if op_type == "CONV_2D" else 1, 3, g.pick(2, 3), 3], dtype)
    options = {} if op_type == "CONV_2D" else {"depth_multiplier": 1}
    result = convolution(g, op_type, batches, weights, padding=padding, **options)
    return from_batches(g, result, blocks, crops)


@fires("dilate-convolution")
def test_sequence_convolution_in_batches(g):
    dtype, block, size = g.pick(*REAL), g.number(2, 4), g.number(9, 14)
    margin, batch = g.pick(block, 0, 1), g.pick(1, 2, -1)
    extra = -(size + 2 * margin) % block
    source = g.data([batch, size, 3], dtype)
    batches = to_batches(g, source, [block], [(margin, margin + extra)])
    count, width, _ = batches.shape_signature or batches.shape
    image = g.op("EXPAND_DIMS", [batches, g.ints(-3)], [count, 1, width, 3])
    weights = layer_weights(g, [4, 1, g.pick(2, 3), 3], dtype)
    result = convolution(g, "CONV_2D", image, weights, padding=g.pick(*Padding))
    shape = [count, *result.shape[2:]]
    sequence = g.op("RESHAPE", [result, g.ints(shape)], shape)
    return from_batches(g, sequence, [block], [(0, extra)])


def to_batches(g, source, blocks, paddings):
    batch, *sizes, channels = source.shape_signature or source.shape
    sizes = [(s + sum(p)) // b for s, p, b in zip(sizes, paddings, blocks, strict=True)]
    shape = [max(batch * int(np.prod(blocks)), -1), *sizes, channels]
    return g.op("SPACE_TO_BATCH_ND", [source, g.ints(blocks), g.ints(paddings)], shape)


def from_batches(g, source, blocks, crops):
    batch, *sizes, channels = source.shape_signature or source.shape
    sizes = [s * b - sum(c) for s, c, b in zip(sizes, crops, blocks, strict=True)]
    shape = [batch // int(np.prod(blocks)), *sizes, channels]
    return g.op("BATCH_TO_SPACE_ND", [source, g.ints(blocks), g.ints(crops)], shape)


@fires("space-to-batch-to-transpose")
def test_space_to_batch(g):
    sizes = g.shape(1, 2)
    blocks = [g.number(1, 3) for _ in sizes]
    paddings = [(1, -(size + 1) % block) for size, block in zip(sizes, blocks, strict=True)]
    source = g.data([g.pick(1, 2, -1), *sizes, 3], g.pick(*REAL, "UINT8"))
    return to_batches(g, source, blocks, paddings)


@fires("batch-to-space-to-transpose")
def test_batch_to_space(g):
    sizes = g.shape(1, 2)
    blocks = [g.number(1, 3) for _ in sizes]
    source = g.data([g.pick(1, 2) * int(np.prod(blocks)), *sizes, 3], g.pick(*MOVABLE))
    return from_batches(g, source, blocks, [g.pick((0, 1), (1, 0)) for _ in sizes])


def test_a_dilated_convolution_with_the_usual_margins_is_one_op():
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    batches = to_batches(g, g.data([-1, 7, 8, 3]), [2, 2], [(2, 3), (2, 2)])
    result = convolution(g, "CONV_2D", batches, g.weights([4, 3, 3, 3]), padding=1)
    model = g.model(from_batches(g, result, [2, 2], [(0, 1), (0, 0)]))
    assert rewritten(model, rewrite=True).op_types == ["CONV_2D"]


test_the_rule_declines = declines_ops(
    ("space-to-batch-to-transpose", "not divide", "SPACE_TO_BATCH_ND",
     [IMAGE, [3, 1], [[0, 0]] * 2], IMAGE, {}),
    ("batch-to-space-to-transpose", RESIZABLE, "BATCH_TO_SPACE_ND",
     [(-1, 2, 2), [2], [[0, 0]]], [-1, 4, 2], {}),
    ("dilate-convolution", "no convolution", "BATCH_TO_SPACE_ND",
     [(2, 2, 2), [2], [[0, 0]]], [1, 4, 2], {}),
)  # fmt: skip
