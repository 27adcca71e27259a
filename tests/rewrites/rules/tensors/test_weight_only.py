"""Weights that stay in 8 bits, and that the CPU unpacks only once."""

import numpy as np
import pytest

from tests.rewrites.cases import MATRIX, declines_ops, fires, fires_each
from tests.rewrites.harness import rewritten
from tflite_tac.graph import Quantization
from tflite_tac.graph.builder import GraphBuilder


def weights(g, shape, axis=0, dtype="INT8", zero=0):
    """With `axis` None, they have one scale."""
    rng, count = np.random.default_rng(0), 1 if axis is None else shape[axis]
    scales = tuple(rng.uniform(0.004, 0.008, count).astype("f4").tolist())
    zeros = tuple(zero and zero + index % 3 for index in range(count))
    stored = g.constant(rng.integers(0, 255, shape) - 127 * (dtype == "INT8"), dtype)
    stored = g.constant(stored.values(), dtype, Quantization(scales, zeros, axis or 0))
    return g.op("DEQUANTIZE", [stored], dtype="FLOAT32")


def dense(g, x, matrix, bias=True):
    units = matrix.shape[0]
    inputs = [x, matrix, g.constant(np.linspace(-1, 1, units), "FLOAT32") if bias else None]
    return g.op("FULLY_CONNECTED", inputs, [*x.shape[:-1], units], keep_num_dims=True)


def matmul(left, right, axis, **options):
    def build(g):
        columns = right[-2 if options.get("adj_y") else -1]
        inputs = [g.data(left), weights(g, right, axis)]
        return g.op("BATCH_MATMUL", inputs, [*left[:-1], columns], **options)

    return build


def lookup(op_type, axis, **quantized):
    def build(g):
        table = weights(g, [11, 8], axis, **quantized)
        ids = g.input([5], "INT32")
        g.given[ids.name] = np.array([10, 0, 3, 3, 7], np.int32)
        inputs = [table, ids] if op_type == "GATHER" else [ids, table]
        return g.op(op_type, inputs, [5, 8], like=table)

    return build


test_a_product_takes_rank_4 = fires_each(
    [
        ("read-weights-at-rank-4", build)
        for build in (
            lambda g: dense(g, g.data([2, 3, 96]), weights(g, [48, 96])),
            lambda g: dense(
                g, g.data([3, 96]), weights(g, [48, 96], None, "UINT8", 120), bias=False
            ),
            matmul([2, 3, 96], [96, 48], 1),
            matmul([2, 3, 96], [2, 48, 96], 1, adj_y=True),
        )
    ],
    rewrite=True,
)

test_a_lookup_takes_quantized_rows = fires_each(
    ("look-up-before-dequantize", build)
    for build in (
        lookup("EMBEDDING_LOOKUP", 0),
        lookup("GATHER", 0, zero=5),
        lookup("GATHER", 1, zero=5),
        lookup("GATHER", None, zero=5),
        lookup("EMBEDDING_LOOKUP", None, dtype="UINT8", zero=120),
    )
)


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("axis", "dtype", "zero"),
    [(0, "INT8", 0), (0, "UINT8", 120), (1, "INT8", 5), (None, "INT8", 5)],
)
def test_a_lookup_with_a_resizable_batch_and_length_never_unpacks_the_table(
    runtime, axis, dtype, zero
):
    g = GraphBuilder()
    inputs = [weights(g, [512, 16], axis, dtype, zero), g.input([-1, -4], "INT32", name="ids")]
    result = rewritten(g.model(g.op("TANH", [g.op("GATHER", inputs, [-1, -4, 16])])), rewrite=True)
    ids = np.random.default_rng(0).integers(0, 512, (3, 7), np.int32)

    assert not any(op.inputs[0].is_constant for op in result.subgraph.ops if op.type != "GATHER")
    assert not result.report.hazards
    result.verify(runtime, inputs={"ids": ids})
    result.verify(runtime, inputs={"ids": ids[:1, :4]}, gpu=True)


@fires("move-quantized-weights")
def test_transposed_weights(g):
    matrix = g.op("TRANSPOSE", [weights(g, [96, 48], 1), g.ints([1, 0])], [48, 96])
    return dense(g, g.data([3, 96]), matrix)


@fires("move-quantized-weights")
def test_sliced_weights(g):
    inputs = [weights(g, [64, 96], zero=2), g.ints([8, 0]), g.ints([48, 96])]
    return dense(g, g.data([3, 96]), g.op("SLICE", inputs, [48, 96]))


@fires("fuse-dequantized-weights", allow_lossy=True)
def test_a_layer_becomes_hybrid(g):
    return dense(g, g.data([3, 8]), weights(g, [6, 8]))


test_the_rule_declines = declines_ops(
    ("read-weights-at-rank-4", "no DEQUANTIZE", "BATCH_MATMUL", [MATRIX, (2, 2)], MATRIX, {}),
    ("fuse-dequantized-weights", "no DEQUANTIZE", "FULLY_CONNECTED", [MATRIX, (2, 2)], MATRIX, {}),
    ("look-up-before-dequantize", "no DEQUANTIZE", "GATHER", [MATRIX, ("INT32", 4)], MATRIX, {}),
    ("move-quantized-weights", "no DEQUANTIZE", "TRANSPOSE", [MATRIX, [0, 1]], MATRIX, {}),
    allow_lossy=True,
)  # fmt: skip


@pytest.mark.parametrize("allow_lossy", [False, True])
def test_a_network_keeps_its_size_and_no_op_stands_between_weights_and_reader(allow_lossy):
    g = GraphBuilder()
    table, shared = weights(g, [512, 256]), weights(g, [256, 256])
    x = g.op("EMBEDDING_LOOKUP", [g.input([4], "INT32"), table], [4, 256], like=table)
    x = dense(g, dense(g, dense(g, x, shared), shared), table, bias=False)
    result = rewritten(g.model(x), rewrite=True, allow_lossy=allow_lossy)
    graph = result.subgraph
    unpacked = [op.outputs[0] for op in graph.ops if op.type == "DEQUANTIZE"]

    assert (result.report.forecast.cpu_ops, result.report.hazards) == (0, [])
    assert len(result.after) < 1.15 * len(result.before)
    assert len(unpacked) == (0 if allow_lossy else 2)
    assert {op.type for tensor in unpacked for op in graph.consumers(tensor)} <= {"CONV_2D"}


def test_many_small_layers_keep_their_size():
    g = GraphBuilder()
    x = g.input([1, 8, 64])
    for _ in range(12):
        x = dense(g, x, weights(g, [64, 64]))
    result = rewritten(g.model(x), rewrite=True)
    assert (result.report.forecast.cpu_ops, result.report.hazards) == (0, [])
    assert len(result.after) < 1.15 * len(result.before)
