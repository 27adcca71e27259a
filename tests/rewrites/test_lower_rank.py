"""Ops above rank 4 come down to it, and give what they gave."""

import pytest

from tests.rewrites.drawn_ops import drawn_model, each
from tests.rewrites.harness import assert_declines, assert_fires, assert_reaches_gpu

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
    "lower-rank-update": {"DYNAMIC_UPDATE_SLICE": MOVED},
    "lower-rank-cumsum": {"CUMSUM": "FLOAT32 INT32"},
    "lower-rank-arg-max": {"ARG_MAX ARG_MIN TOPK_V2": "FLOAT32 INT8"},
    "lower-rank-softmax": {"SOFTMAX LOG_SOFTMAX": "FLOAT32 INT8"},
    "lower-rank-matmul": {"BATCH_MATMUL FULLY_CONNECTED": "FLOAT32 INT8"},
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


@pytest.mark.parametrize("rule", RULES)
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
