"""Folded constants are those that LiteRT would have computed."""

from dataclasses import replace

import numpy as np
import pytest

import tflite_tac
from tests.graphs import RandomGraph
from tests.graphs.any_rank import COMPARISONS, each, independent_ops
from tests.graphs.generator import stepping
from tests.graphs.parts import (
    REAL,
)
from tests.rewrites.cases import (
    MATRIX,
    declines,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    assert_reaches_gpu,
    rewritten,
)
from tflite_tac.graph import (
    Quantization,
    SparseDimension,
    Sparsity,
)
from tflite_tac.graph.builder import GraphBuilder


def sparse(dense, order, blocks, compressed):
    """`blocks` maps axes to block sizes; `compressed` says of each level whether it is CSR."""
    split = [
        (size // blocks.get(axis, 1), blocks.get(axis, 1)) for axis, size in enumerate(dense.shape)
    ]
    places = [*range(0, 2 * dense.rank, 2), *(2 * axis + 1 for axis in blocks)]
    rest = [place for place in range(2 * dense.rank) if place not in places]
    tree = dense.values().reshape(np.ravel(split)).transpose([places[n] for n in order] + rest)
    nodes, levels = [tree], []
    for size, is_compressed in zip(tree.shape, compressed, strict=False):
        kept = [[n for n in range(size) if node[n].any() or not is_compressed] for node in nodes]
        segments = np.cumsum([0, *map(len, kept)], dtype=np.int32)
        indices = np.concatenate(kept).astype(np.int32)
        levels.append(
            SparseDimension(0, segments, indices) if is_compressed else SparseDimension(size)
        )
        nodes = [node[n] for node, children in zip(nodes, kept, strict=True) for n in children]
    sparsity = Sparsity(tuple(order), tuple(blocks), tuple(levels))
    return replace(dense, data=memoryview(np.array(nodes).tobytes()), sparsity=sparsity)


def pruned(g, shape, dtype, scales=None):
    values = g.rng.integers(-99, 99, shape) * (g.rng.random(shape) < 0.3)
    values.flat[0] = 1
    return g.constant(values, dtype, scales)


@fires("fold-densify")
def test_densify(g):
    shape, dtype = [2 * size for size in g.shape()], g.pick(*REAL, "FLOAT16")
    dense = pruned(g, shape, dtype, g.quantization(dtype))
    blocks = {axis: 2 for axis in range(len(shape)) if g.pick(True, False)}
    levels = len(shape) + len(blocks)
    order = [*g.rng.permutation(len(shape)).tolist(), *range(len(shape), levels)]
    compressed = [g.pick(True, False) for _ in shape] + [False] * len(blocks)
    values = g.op("DENSIFY", [sparse(dense, order, blocks, compressed)])
    if dtype != "FLOAT32":
        values = g.result("DEQUANTIZE", [values], shape, "FLOAT32")
    return g.op("MUL", [g.data(shape), values])


@fires("densify-weights")
def test_sparse_fully_connected(g):
    units, depth = g.number(2, 6), 4 * g.number(2, 4)
    blocks = g.pick({}, {1: 4})
    levels = 2 + len(blocks)
    weights = sparse(
        pruned(g, [units, depth], "FLOAT32"),
        range(levels),
        blocks,
        [False, True, False][:levels],
    )
    inputs = [g.data([2, depth]), weights, g.weights([units])]
    return g.op("FULLY_CONNECTED", inputs, [2, units], version=8)


@pytest.mark.parametrize(
    ("segments", "indices", "reason"),
    [
        ([0, 1, 2], [0, 2], "index is out of range"),
        ([0, 2, 1], [0, 1], "segments do not fit"),
        ([0, 1], [0], "segments do not fit"),
        ([0, 2, 4], [0, 1, 0, 1], "fewer values than indices"),
    ],
)
def test_broken_sparse_indices_are_left_to_the_runtime(segments, indices, reason):
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    sound = sparse(g.constant(np.eye(2)), [0, 1], {}, [False, True])
    level = SparseDimension(0, np.int32(segments), np.int32(indices))
    sparsity = replace(sound.sparsity, dimensions=(SparseDimension(2), level))
    model = g.model(g.op("DENSIFY", [replace(sound, sparsity=sparsity)]))
    assert_declines(model, "fold-densify", reason)


FOLDED = {
    """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE CONCATENATION PACK UNPACK SPLIT
    SPLIT_V GATHER TILE BROADCAST_TO REVERSE_V2""": "FLOAT32 INT8",
    "ADD SUB MUL MAXIMUM MINIMUM NEG SUM REDUCE_PROD REDUCE_MAX MEAN": "FLOAT32 INT32 INT64",
    """DIV FLOOR_DIV FLOOR_MOD POW ADD_N ABS SIGN CUMSUM REDUCE_MIN PAD PADV2 SELECT SELECT_V2
    ZEROS_LIKE""": "FLOAT32 INT32",
    " ".join(COMPARISONS): "INT32",
    "SQUARE FLOOR CEIL ROUND SQRT RSQRT EXP LOG SIN COS TANH LOGISTIC": "FLOAT32",
    "RELU RELU6 RELU_N1_TO_1": "FLOAT32",
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL": "BOOL",
    "CAST": "FLOAT32 INT64 BOOL",
}


@pytest.mark.parametrize(("op_type", "dtype"), each(FOLDED))
def test_an_op_on_constants_becomes_one(runtime, op_type, dtype):
    model = independent_ops(op_type, 10, dtype=dtype, ranks=(1, 2, 3, 4), ends="constants")
    if op_type == "RESHAPE":
        assert_declines(model, "fold-constants", "nothing would change")
        return
    result = assert_fires(runtime, model, "fold-constants")
    # An output of the model must be written by some op.
    assert set(result.op_types) == {"RESHAPE"}


def constant_op(op_type, values, dtype, shape, out_dtype=None):
    graph = GraphBuilder()
    output = graph.tensor(shape, out_dtype or dtype)
    graph.add(op_type, [graph.constant(value, dtype) for value in values], [output])
    return graph.model(output)


@pytest.mark.parametrize(
    ("values", "dtype", "count"),
    [((7, -3, -4), "INT32", 3), ((0, 5, 1), "INT64", 5), ((0.1, 900.0, 0.3), "FLOAT32", 3000)],
)
def test_a_range_rounds_as_the_kernel_does(runtime, values, dtype, count):
    model = constant_op("RANGE", values, dtype, [count])
    assert_fires(runtime, model, "fold-constants", tolerance=0)


@pytest.mark.parametrize("seed", range(4))
def test_a_fixed_shape_and_what_is_made_from_it(runtime, seed):
    rng = np.random.default_rng(seed)
    graph = GraphBuilder()
    source = graph.input(rng.integers(1, 5, rng.integers(1, 5)).tolist())
    shape, rank = graph.tensor([source.rank], "INT32"), graph.tensor([], "INT32")
    filled = graph.tensor(source.shape)
    graph.add("SHAPE", [source], [shape], out_type=2)
    graph.add("RANK", [source], [rank])
    graph.add("FILL", [shape, graph.constant(1.5)], [filled])
    total = graph.op("ADD", [graph.op("ADD", [graph.op("ZEROS_LIKE", [source]), filled]), source])
    result = assert_fires(runtime, graph.model(total, rank), "fold-constants", static_shapes=True)
    assert result.op_types == ["RESHAPE", "ADD"]


@pytest.mark.parametrize(
    ("op_type", "values", "dtype", "reason"),
    [
        ("FLOOR_DIV", ([4], [0]), "INT32", "not well defined"),
        ("MUL", ([2**20], [2**20]), "INT32", "does not fit INT32"),
        ("MUL", ([2**40], [2**40]), "INT64", "too large"),
        ("MUL", ([1e30], [1e30]), "FLOAT32", "not well defined"),
        ("ADD", ([np.inf], [1]), "FLOAT32", "not a number"),
        ("SQRT", ([-1],), "FLOAT32", "not well defined"),
        ("GATHER", ([1, 2], [-1]), "INT32", "negative index"),
        ("GATHER", ([1, 2], [2]), "INT32", "not well defined"),
        ("RANGE", (0, 5, -1), "INT32", "does not lead to its limit"),
        ("RANGE", (0, 2**30, 1), "INT32", "the limit is"),
    ],
)
def test_what_the_kernel_might_do_otherwise_is_left_to_it(op_type, values, dtype, reason):
    size = values[1] if op_type == "RANGE" else 1
    assert_declines(constant_op(op_type, values, dtype, [size]), "fold-constants", reason)


def test_16_bit_arithmetic_is_left_alone():
    model = independent_ops("ADD", 1, dtype="INT16", ranks=(2,), ends="constants")
    assert_declines(model, "fold-constants", "quantized values")


def test_a_resizable_shape_is_left_alone():
    graph = GraphBuilder()
    shape = graph.tensor([2], "INT32")
    graph.add("SHAPE", [graph.input([-1, 4])], [shape], out_type=2)
    assert_declines(graph.model(shape), "fold-constants", "is not fixed")


def masked(shape):
    graph = GraphBuilder()
    mask = graph.tensor(shape)
    graph.add("FILL", [graph.ints(shape), graph.constant(0.5)], [mask])
    return graph.model(graph.op("MUL", [graph.input(shape), mask]))


@pytest.mark.parametrize("shape", [[1, 200, 200], [1, 50, 40, 16], [30_000]])
def test_a_large_constant_is_made_only_by_the_rule_for_it(runtime, shape):
    assert_declines(masked(shape), "fold-constants", "the file would grow")
    assert assert_fires(runtime, masked(shape), "fold-large-constants").op_types == ["MUL"]


def test_a_huge_constant_is_never_made():
    assert_declines(masked([4096, 4096]), "fold-large-constants", "the file would grow")


def halved_weights():
    graph = GraphBuilder()
    stored = graph.constant(np.random.default_rng(0).normal(size=(8, 6)), "FLOAT16")
    weights = graph.tensor([8, 6])
    graph.add("DEQUANTIZE", [stored], [weights], version=3)
    turned = graph.op("TRANSPOSE", [weights, graph.ints([1, 0])], [6, 8])
    return graph.model(graph.op("FULLY_CONNECTED", [graph.input([1, 8]), turned, None], [1, 6]))


def test_float16_weights_stay_float16(runtime):
    result = assert_fires(runtime, halved_weights(), "fold-constants")
    assert result.op_types == ["DEQUANTIZE", "FULLY_CONNECTED"]
    assert result.subgraph.ops[0].inputs[0].dtype == "FLOAT16"


@pytest.mark.accelerator
def test_folded_weights_reach_the_gpu(runtime):
    assert_reaches_gpu(runtime, halved_weights())


@fires("fold-constants")
def test_a_sum_of_constants(g):
    return g("MUL", ["f 1x4", g("ADD", ["cf 1x4", "cf 1x4"])])


@fires("fold-large-constants", gpu=False)
def test_a_large_fill(g):
    mask = g.result("FILL", [g.ints([1, 200, 200]), g.weights([])], [1, 200, 200])
    return g("MUL", ["f 1x200x200", mask])


test_the_rule_declines = declines_ops(
    ("fold-densify", "not a sparse", "DENSIFY", [[1.0, 2.0]], [2], {}),
    ("densify-weights", "not a sparse", "FULLY_CONNECTED", [MATRIX, [[1.0, 2.0]]], [4, 1], {}),
    ("fold-constants", "not well defined", "SQRT", [[-1.0]], [1], {}),
    ("fold-large-constants", "would grow", "FILL", [[4096, 4096], 0.5], [4096, 4096], {}),
)  # fmt: skip


def position_buckets(g, nearest):
    """T5's: distances below `nearest` are their own bucket, and the rest go by their logarithm."""
    size = 4 * g.size()
    distances = g.op("ABS", [g.ints(np.arange(size) - np.arange(size)[:, None])])
    scaled = g.op("MUL", [g.op("CAST", [distances], dtype="FLOAT32"), g.constant(0.3)])
    steps = g.op("MUL", [g.op("LOG", [scaled]), g.constant(2.9)])
    far = g.op("ADD", [g.op("CAST", [steps], dtype="INT32"), g.ints(4)])
    is_near = g.op("LESS", [distances, g.ints(nearest)], dtype="BOOL")
    buckets = g.op("SELECT", [is_near, distances, g.op("MINIMUM", [far, g.ints(7)])], like=far)
    inputs = [g.reshape(buckets, [size * size]), g.weights([8, 4])]
    bias = g.result("EMBEDDING_LOOKUP", inputs, [size * size, 4])
    return g.op("ADD", [g.data(bias.shape), bias])


@fires("fold-unused-infinities")
def test_position_buckets(g):
    return position_buckets(g, nearest=4)


@declines("fold-unused-infinities", "infinite, or differs between kernels")
def test_a_cast_of_infinity_that_is_kept(g):
    return position_buckets(g, nearest=0)


@fires("fold-unused-infinities")
def test_a_clamped_logarithm(g):
    logarithms = g.op("LOG", [g.constant(np.arange(g.size()))])
    return g.op("ADD", [g.data(logarithms.shape), g.op("MAXIMUM", [logarithms, g.constant(-9)])])


@fires("drop-idle-arithmetic")
def test_zeros_and_ones(g):
    source = g.op("TANH", [g.data(g.shape(4))])
    op_type, shape = g.pick("ADD", "SUB", "MUL"), source.shape[g.number(0, 4) :]
    inputs = [source, g.constant(np.full(shape, op_type == "MUL"))]
    inputs = inputs[:: 1 if op_type == "SUB" else g.pick(1, -1)]
    return g.op(op_type, inputs, source.shape, fused_activation_function=g.pick(0, 1, 3))


test_arithmetic_that_does_something = declines_ops(
    ("drop-idle-arithmetic", "broadcasts", "ADD", [(1, 2), np.zeros((3, 2))], (3, 2), {}),
    ("drop-idle-arithmetic", "broadcasts", "ADD", [(-3, 2), np.zeros((3, 2))], (-3, 2), {}),
    ("drop-idle-arithmetic", "neither", "SUB", [np.zeros(2), (2,)], (2,), {}),
    ("drop-idle-arithmetic", "neither", "ADD", [(2,), [0.0, 1e-30]], (2,), {}),
)


@pytest.mark.parametrize("dtype", ["INT8", "UINT8"])
@pytest.mark.parametrize("op_type", ["ADD", "SUB", "MUL", "TANH", "LOGISTIC", "FULLY_CONNECTED"])
def test_8_bit_ops_round_as_the_builtin_kernels_do(runtime, op_type, dtype):
    g = RandomGraph(op_type, dtype, scales=None)
    source = g.result("QUANTIZE", [g.weights([8, 64], "FLOAT32")], [8, 64])
    inputs, scales = [source], None
    if op_type == "FULLY_CONNECTED":
        weights = g.filter([64, 64], axis=0)
        inputs += [weights, g.bias(source, weights, 64)]
    elif op_type == "TANH":
        scales = stepping(dtype, 1 / 128, 0)
    elif op_type == "LOGISTIC":
        scales = stepping(dtype, 1 / 256, -128)
    else:
        inputs.append(g.weights([64]))
    options = {} if scales else {"fused_activation_function": g.pick(0, 1, 2)}
    output = g.result(op_type, inputs, [8, 64], quantization=scales, **options)
    # Whole numbers are compared exactly on the builtin kernels.
    assert assert_fires(runtime, g.model(output), "fold-constants").op_types == ["RESHAPE"]


@pytest.mark.parametrize("weights", ["FLOAT32", "FLOAT16", "INT8"])
def test_a_first_state_goes_through_compressed_weights(runtime, weights):
    g = RandomGraph(weights)
    matrix = g.weights([6, 4], weights)
    if weights != "FLOAT32":
        matrix = g.op("DEQUANTIZE", [matrix], dtype="FLOAT32", version=3)
    gates = g.op("FULLY_CONNECTED", [g.weights([1, 4]), matrix, g.weights([6])], [1, 6])
    model = g.model(g.op("ADD", [g.data([1, 6]), gates]))
    assert assert_fires(runtime, model, "fold-constants").op_types == ["ADD"]


def test_rows_of_a_quantized_table_take_their_own_scale(runtime):
    g = RandomGraph()
    scales = Quantization((0.5, 0.25, 0.125), (0, 0, 0))
    table = g.constant(g.rng.integers(-99, 99, (3, 4)), "INT8", scales)
    rows = g.result("EMBEDDING_LOOKUP", [g.ints([2, 0]), table], [2, 4], version=4)
    assert assert_fires(runtime, g.model(rows), "fold-constants").op_types == ["RESHAPE"]


@pytest.mark.parametrize("reader", ["FILL", "RESHAPE", "MEAN"])
def test_the_plan_is_current_after_the_empty_shape_of_a_scalar_is_folded(runtime, reader):
    g = RandomGraph()
    scalar, row = g.data([]), g.data([1])
    empty = g.op("SHAPE", [scalar], [0], dtype="INT32", out_type=2)
    inputs = [empty, scalar] if reader == "FILL" else [row, empty]
    output = g.op(reader, inputs, [1] if reader == "MEAN" else [], dtype="FLOAT32")
    result = rewritten(g.model(g.op("TANH", [output])), rewrite=True)
    assert "SHAPE" not in result.op_types
    assert tflite_tac.inspect(result.after).stored_plan == "current"
    result.verify(runtime)
