"""Arithmetic and activations that the GPU refuses or gets wrong, spelled with simpler ops."""

import numpy as np
import pytest

import tflite_tac
from tests.graphs import RandomGraph
from tests.graphs.parts import (
    CLAMPS,
    REAL,
    binary_op,
    layer_weights,
    narrower,
)
from tests.rewrites.cases import (
    MATRIX,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    assert_reaches_gpu,
    seeded,
)
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes


@fires("add-n-to-adds")
def test_add_n(g):
    shape, dtype = g.shape(0, 4), g.pick("FLOAT32", "INT32")
    inputs = [g.data(shape, dtype) for _ in range(g.number(2, 4))]
    return g.op("ADD_N", [*inputs, g.pick(inputs[0], g.weights(shape, dtype))])


@fires("compute-left-constant")
def test_integer_constant_first(g):
    shape = g.shape()
    right = g.fed(g.rng.integers(1, 20, narrower(g, shape)))
    left = g.ints(g.rng.integers(1, 50, shape))
    op_type = g.pick("SUB", "LESS", "GREATER_EQUAL", "FLOOR_DIV", "FLOOR_MOD")
    return binary_op(g, op_type, [left, right], shape, "INT32")


@fires("square-constant-base")
def test_power_of_a_constant(g):
    exponent = g.data(g.shape())
    return g.op("POW", [g.constant(g.pick(1.5, 2, 3)), exponent], like=exponent)


@fires("expand-relu-0-to-1")
def test_relu_0_to_1(g):
    shape, dtype = g.shape(0, 4), g.pick(*REAL, "UINT8")
    source = g.data(shape, dtype)
    if dtype == "FLOAT32":
        g.given[source.name] = np.float32(g.rng.uniform(-2, 2, shape))
    return g.result("RELU_0_TO_1", [source], shape, dtype, span=g.pick((-0.4, 0.4), ()))


@fires("unfuse-activation")
def test_integer_activation(g):
    shape = g.shape()
    inputs = [g.fed(g.rng.integers(-5, 5, shape)) for _ in range(2)]
    op_type = g.pick("ADD", "SUB", "MUL")
    return g.op(op_type, inputs, fused_activation_function=g.pick(*CLAMPS))


@fires("prelu-alpha-per-channel")
def test_prelu_with_one_alpha(g):
    shape, dtype = g.shape(2, 4), g.pick(*REAL)
    alpha = g.weights([1] * g.number(1, len(shape)), dtype)
    return g.result("PRELU", [g.data(shape, dtype), alpha], shape, dtype, span=(-12, 12))


@fires("expand-prelu")
def test_prelu(g):
    shape = g.shape(2, 4)
    alpha = g.pick(g.data, g.weights)([shape[-2], g.pick(1, shape[-1])])
    return g.op("PRELU", [g.data(shape), alpha])


@fires("pow-to-products")
def test_whole_power(g):
    shape = g.shape()
    base = g.fed(g.rng.uniform(0.8, 1.2, shape) * g.rng.choice([-1, 1], shape), "FLOAT32")
    power = g.op("POW", [base, g.constant(g.pick(-3, -1, 0, 1, 4, 7, 32))])
    return g.op("ADD", [power, base])


@fires("unfuse-activation")
def test_transpose_conv_activation(g):
    dtype, size = g.pick(*REAL), 2 * g.number(1, 3)
    shape = [1, 2 * size, 2 * size, 4]
    inputs = [
        g.ints(shape),
        layer_weights(g, [4, 3, 3, 3], dtype),
        g.data([1, size, size, 3], dtype),
    ]
    options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": g.pick(*CLAMPS)}
    return g.result("TRANSPOSE_CONV", inputs, shape, dtype, version=4, **options)


DIFFERENCES = [("SUB", "sub-to-add"), ("SQUARED_DIFFERENCE", "squared-difference-to-mul")]


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT32"])
@pytest.mark.parametrize(("op_type", "rule"), DIFFERENCES)
def test_differences(runtime, op_type, rule, dtype):
    for rng in seeded(4):
        g, results = RandomGraph(rng, dtype), []
        for rank in range(5):
            shape = g.shape(rank)
            other = [size if rng.random() < 0.6 else 1 for size in shape[rng.integers(rank + 1) :]]
            fixed = g.constant(rng.uniform(-9, 9, other), dtype)
            pair = [g.data(shape), fixed if rng.random() < 0.5 else g.data(other)]
            fused = {"fused_activation_function": int(rng.integers(4))} if op_type == "SUB" else {}
            results.append(g.op(op_type, pair[:: rng.choice([1, -1])], shape, **fused))
        assert op_type not in assert_fires(runtime, g.model(*results), rule).op_types


@pytest.mark.parametrize(("op_type", "rule"), DIFFERENCES)
def test_differences_decline_quantized_tensors(op_type, rule):
    g = RandomGraph(dtype="INT8")
    assert_declines(g.model(g.op(op_type, [g.data([4]), g.data([4])])), rule, "rounded to INT8")


UNPADDING = [
    ("compute-flattened", "LOG", None),
    ("compute-flattened", "RSQRT", None),
    ("compute-flattened", "DIV", "input"),
    ("div-to-mul", "DIV", "constant"),
]


def summed(rng, op_type, divisor, divisor_shape=None):
    """The op along a last axis that is no multiple of 4, then a FULLY_CONNECTED along it."""
    g = GraphBuilder()
    channels = int(rng.choice([2, 3, 5, 7]))
    shape = [1, *rng.integers(2, 5, rng.integers(0, 3)).tolist(), channels]
    operands = [g.input(shape)]
    if divisor == "input":
        operands.append(g.input(divisor_shape or shape))
    elif divisor:
        operands.append(g.constant(rng.uniform(1, 2, channels)))
    inputs = [g.op(op_type, operands), g.constant(rng.normal(size=(4, channels))), None]
    model = g.model(
        g.op("FULLY_CONNECTED", inputs, [*shape[:-1], 4], version=6, keep_num_dims=True)
    )
    return model, {tensor.name: rng.uniform(1, 2, tensor.shape) for tensor in g.inputs}


@pytest.mark.parametrize(("rule", "op_type", "divisor"), UNPADDING)
def test_the_results_stay_the_same(runtime, rule, op_type, divisor):
    for rng in seeded(4):
        model, inputs = summed(rng, op_type, divisor)
        assert_fires(runtime, model, rule, inputs=inputs)


@pytest.mark.accelerator
@pytest.mark.parametrize(("rule", "op_type", "divisor"), UNPADDING)
def test_the_gpu_no_longer_gives_nan(runtime, rule, op_type, divisor):
    for rng in seeded(3):
        model, inputs = summed(rng, op_type, divisor)
        assert "infinite-channels" in {
            h.kind for h in tflite_tac.inspect(model_bytes(model)).hazards
        }
        # That rule mends every such op, and may be the cheaper one.
        result = assert_reaches_gpu(runtime, model, inputs=inputs, skip_rule="clear-added-channels")
        assert rule in result.rules


def test_the_rules_decline():
    model, _ = summed(np.random.default_rng(0), "DIV", "input", divisor_shape=[1, 1])
    assert_declines(model, "compute-flattened", "an operand is broadcast")
    assert_declines(model, "div-to-mul", "not a plain constant")


@fires("sub-to-add")
def test_difference_of_inputs(g):
    return g("SUB", ["f 2x3", "f 2x3"])


@fires("squared-difference-to-mul")
def test_squared_difference_of_inputs(g):
    return g("SQUARED_DIFFERENCE", ["f 2x3", "f 2x3"])


@fires("compute-flattened")
def test_logarithm_before_a_sum(g):
    return g("SUM", [g("LOG", [g.fed(g.rng.uniform(1, 2, (2, 6)), "FLOAT32")]), [1]], "2")


@fires("div-to-mul")
def test_division_before_a_sum(g):
    return g("SUM", [g("DIV", ["f 2x6", "cf 6"]), [1]], "2")


test_the_rule_declines = declines_ops(
    ("add-n-to-adds", "missing", "ADD_N", [MATRIX, MATRIX, None], MATRIX, {}),
    ("compute-left-constant", "not INT32", "SUB", [[1.0, 2.0], MATRIX], MATRIX, {}),
    ("expand-relu-0-to-1", "missing", "RELU_0_TO_1", [None], [2], {}),
    ("unfuse-activation", "not INT32", "ADD",
     [MATRIX, MATRIX], MATRIX, {"fused_activation_function": 1}),
    ("prelu-alpha-per-channel", "no single alpha", "PRELU", [MATRIX, [1.0, 2.0]], MATRIX, {}),
    ("expand-prelu", "not FLOAT32", "PRELU", [("INT8", 2), ("INT8", 2)], [2], {}),
    ("square-constant-base", "not a positive float", "POW", [-2.0, MATRIX], MATRIX, {}),
    ("pow-to-products", "whole number", "POW", [MATRIX, 1.5], MATRIX, {}),
    ("pow-to-products", "at most 32", "POW", [MATRIX, 500.0], MATRIX, {}),
    ("squared-difference-to-mul", "rounded to INT8", "SQUARED_DIFFERENCE",
     [("INT8", 4), ("INT8", 4)], [4], {"dtype": "INT8"}),
    ("sub-to-add", "rounded to INT8", "SUB", [("INT8", 4), ("INT8", 4)], [4], {"dtype": "INT8"}),
    ("compute-flattened", "an operand is broadcast", "DIV", [MATRIX, (1, 1)], MATRIX, {}),
    ("div-to-mul", "not a plain constant", "DIV", [MATRIX, MATRIX], MATRIX, {}),
)  # fmt: skip
