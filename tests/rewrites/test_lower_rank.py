"""Ops above rank 4 come down to it, and give what they gave."""

import numpy as np
import pytest

from tests.rewrites.drawn_ops import SCALES, Draw, drawn_model, each
from tests.rewrites.harness import assert_declines, assert_fires, assert_reaches_gpu, rewritten
from tflite_tac.graph.builder import GraphBuilder

MOVED = "FLOAT32 INT8 INT32"
RULES = {
    "lower-rank-elementwise": {
        "ADD MUL SUB": "FLOAT32 INT8 UINT8 INT16 INT32",
        "MAXIMUM SQUARED_DIFFERENCE SELECT SELECT_V2 ABS RELU": "FLOAT32 INT8",
        "DIV TANH GELU RSQRT ADD_N": "FLOAT32",
        "CAST": "FLOAT32 INT32 BOOL",
        "QUANTIZE DEQUANTIZE": "INT8",
    },
    "lower-rank-transpose": {"TRANSPOSE": MOVED},
    "lower-rank-slice": {"SLICE STRIDED_SLICE": MOVED},
    "lower-rank-pad": {"PAD PADV2 MIRROR_PAD": "FLOAT32 INT8"},
    "lower-rank-tile": {"TILE": MOVED},
    "lower-rank-reverse": {"REVERSE_V2": MOVED},
    "lower-rank-concatenation": {"CONCATENATION": MOVED},
    "lower-rank-split": {"SPLIT SPLIT_V": MOVED},
    "lower-rank-gather": {"GATHER": MOVED},
    "lower-rank-one-hot": {"ONE_HOT": "FLOAT32 INT32"},
    "conv-3d-to-2d": {"CONV_3D": "FLOAT32"},
    "lower-rank-update-slice": {"DYNAMIC_UPDATE_SLICE": MOVED},
    "lower-rank-cumsum": {"CUMSUM": "FLOAT32 INT32"},
    "lower-rank-arg-max": {"ARG_MAX ARG_MIN TOPK_V2": "FLOAT32 INT8"},
    "lower-rank-softmax": {"SOFTMAX LOG_SOFTMAX": "FLOAT32 INT8"},
    "lower-rank-matmul": {"BATCH_MATMUL": "FLOAT32 INT8"},
    "flatten-before-fully-connected": {"FULLY_CONNECTED": "FLOAT32 INT8"},
    "lower-rank-reduction": {
        "MEAN SUM REDUCE_MAX": "FLOAT32 INT8 UINT8 INT16 INT32",
        "REDUCE_MIN REDUCE_PROD": "FLOAT32",
        "REDUCE_ANY REDUCE_ALL": "BOOL",
    },
}
CASES = [(rule, *case) for rule, table in RULES.items() for case in each(table)]


def high_ops(subgraph):
    return [
        op for op in subgraph.ops if op.type != "RESHAPE" and max(t.rank for t in op.tensors) > 4
    ]


@pytest.mark.parametrize(("rule", "op_type", "dtype"), CASES)
def test_the_op_comes_down_and_results_stay(runtime, rule, op_type, dtype):
    result = assert_fires(runtime, drawn_model(op_type, 12, dtype=dtype), rule)
    # A TILE or TRANSPOSE that makes axes merge is left for its own rule.
    assert op_type not in {op.type for op in high_ops(result.subgraph)}


@pytest.mark.parametrize(("rule", "op_type"), [case[:2] for case in CASES if case[2] == "FLOAT32"])
def test_a_batch_stays_resizable(runtime, rule, op_type):
    result = assert_fires(runtime, drawn_model(op_type, 8, seed=1, resizable=True), rule)
    assert op_type not in {op.type for op in high_ops(result.subgraph)}


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.startswith("lower-rank")])
def test_rank_4_is_left_alone(rule):
    op_type, dtype = each(RULES[rule])[0]
    model = drawn_model(op_type, 1, dtype=dtype, ranks=(3,))
    assert_declines(model, rule, "no tensor is above rank 4")


@pytest.mark.accelerator
@pytest.mark.parametrize(
    "op_type",
    [op for _, op, dtype in CASES if dtype == "FLOAT32"] + ["PACK", "UNPACK", "BROADCAST_TO"],
)
def test_a_region_reaches_the_gpu(runtime, op_type):
    assert_reaches_gpu(runtime, drawn_model(op_type, 3, seed=2, ends="flat"))


def window_attention(batch, dtype):
    """Windows are cut out, split in heads, attended to under a mask, and put back."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)

    def reshape(tensor, *shape):
        return graph.op("RESHAPE", [tensor, graph.ints(shape)], shape)

    def transpose(tensor, *order):
        sizes = tensor.shape_signature or tensor.shape
        return graph.op("TRANSPOSE", [tensor, graph.ints(order)], [sizes[at] for at in order])

    x = reshape(graph.input([batch, 6, 6, 8]), batch, 2, 3, 2, 3, 8)
    x = reshape(transpose(x, 0, 1, 3, 2, 4, 5), batch, 4, 9, 2, 4)
    heads = transpose(x, 0, 1, 3, 2, 4)
    scores = graph.op(
        "BATCH_MATMUL", [heads, graph.op("TANH", [heads])], [batch, 4, 2, 9, 9], adj_y=True
    )
    mask = graph.constant(rng.normal(size=(1, 4, 1, 9, 9)), dtype)
    if dtype == "FLOAT16":
        stored, mask = mask, graph.tensor(mask.shape)
        graph.add("DEQUANTIZE", [stored], [mask], version=3)
    weights = graph.op("SOFTMAX", [graph.op("ADD", [scores, mask])], beta=1.0)
    x = graph.op("BATCH_MATMUL", [weights, heads], [batch, 4, 2, 9, 4])
    x = reshape(transpose(x, 0, 1, 3, 2, 4), batch, 2, 2, 3, 3, 8)
    return graph.model(reshape(transpose(x, 0, 1, 3, 2, 4, 5), batch, 6, 6, 8))


@pytest.mark.accelerator
@pytest.mark.parametrize(("batch", "dtype"), [(1, "FLOAT16"), (2, "FLOAT32"), (-1, "FLOAT32")])
def test_window_attention_reaches_the_gpu(runtime, batch, dtype):
    result = assert_reaches_gpu(runtime, window_attention(batch, dtype))
    assert not rewritten(result.after, rewrite=True).rules


@pytest.mark.accelerator
def test_a_quantized_region_reaches_the_gpu(runtime):
    d = Draw(np.random.default_rng(0), "INT8", ends="flat")
    quantized = d.graph.tensor([1, 2, 3, 4, 8], "INT8", quantization=SCALES["INT8"])
    d.graph.add("QUANTIZE", [d.source([1, 2, 3, 4, 8], "FLOAT32")], [quantized])
    turned = d.graph.op("TRANSPOSE", [quantized, d.graph.ints([0, 3, 2, 1, 4])], [1, 4, 3, 2, 8])
    d.op("DEQUANTIZE", [turned], dtype="FLOAT32")
    assert_reaches_gpu(runtime, d.model())


@pytest.mark.parametrize("order", [(1, 3, 0, 5, 2, 4), (5, 4, 3, 2, 1, 0), (2, 0, 4, 1, 3, 5)])
def test_a_transpose_with_nothing_to_merge_goes_in_steps(runtime, order):
    d = Draw(None)
    d.op("TRANSPOSE", [d.source([2, 3, 4, 2, 3, 5]), list(order)])
    result = assert_fires(runtime, d.model(), "lower-rank-transpose")
    assert 1 < result.op_types.count("TRANSPOSE") <= 4
    assert not high_ops(result.subgraph)


def test_float16_weights_are_not_reshaped_at_run_time(runtime):
    result = assert_fires(runtime, window_attention(1, "FLOAT16"), "lower-rank-elementwise")
    subgraph = result.subgraph
    (add,) = [op for op in subgraph.ops if op.type == "ADD"]
    assert subgraph.producer(add.inputs[1]).type == "DEQUANTIZE"


def test_two_resizable_dimensions_are_left_alone():
    d = Draw(None)
    d.op("TANH", [d.source([-1, 2, -1, 3, 4])])
    assert_declines(d.model(), "lower-rank-elementwise", "only one resizable dimension")


def test_an_update_along_every_axis_is_left_alone():
    d = Draw(None)
    d.op("DYNAMIC_UPDATE_SLICE", [d.source([3] * 5), d.source([2] * 5), d.source([5], "INT32")])
    assert_declines(d.model(), "lower-rank-update-slice", "do not fit in rank 4")


def test_a_convolution_over_a_resizable_depth_is_left_alone():
    d = Draw(np.random.default_rng(0))
    inputs = [d.source([1, -1, 4, 4, 2]), d.constant([3, 3, 3, 2, 4]), None]
    d.op("CONV_3D", inputs, stride_d=1, stride_h=1, stride_w=1)
    assert_declines(d.model(), "conv-3d-to-2d", "resizable")
