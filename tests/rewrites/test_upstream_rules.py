"""The rules that TensorFlow's Target Aware Conversion has."""

from dataclasses import replace

import numpy as np
import pytest

from tests.fixtures.models import running_example
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    assert_reaches_gpu,
    rewritten,
    seeded,
)
from tests.rewrites.typed_graphs import TypedGraph, either_sign, random_shape, spanning
from tflite_tac.graph import Activation
from tflite_tac.serde.new_model import model_bytes

TYPES = ["FLOAT32", "INT8", "UINT8", "INT16", "INT32"]
STRIDES = {"stride_h": 1, "stride_w": 1}


def graph(dtype="FLOAT32"):
    return TypedGraph(seeded(1)[0], dtype)


@pytest.mark.parametrize("size", [1, 100])
def test_the_running_example_ends_wholly_on_the_gpu(runtime, size):
    before = rewritten(running_example(size), profile="tac")
    assert before.report.forecast.cpu_ops == 1

    result = rewritten(running_example(size), profile="tac", rewrite=True)

    assert result.op_types == ["ADD", "MUL", "ADD", "CONCATENATION", "RESHAPE"]
    assert [op["device"] for op in result.report.to_dict()["subgraphs"][0]["ops"]] == ["GPU"] * 5
    assert result.report.forecast.cpu_ops == 0
    result.verify(runtime)


@pytest.mark.parametrize("dtype", TYPES)
def test_pack(runtime, dtype):
    for rng in seeded(4):
        g, packs = TypedGraph(rng, dtype), []
        for rank in range(5):
            shape, count = random_shape(rng, rank), int(rng.integers(1, 4))
            if rank and rng.random() < 0.4:
                shape[0] = -1
            parts = [g.data(shape) for _ in range(count)]
            for axis in range(rank + 1):
                packed = [*shape[:axis], count, *shape[axis:]]
                stored = either_sign(rng, axis, rank + 1)
                packs.append(g.op("PACK", parts, packed, axis=stored, values_count=count))
        result = assert_fires(runtime, g.model(*packs), "pack-to-concatenation")
        assert "PACK" not in result.op_types


def test_pack_declines_two_resizable_axes():
    g = graph()
    packed = g.op("PACK", [g.data([-1, -1]), g.data([-1, -1])], [2, -1, -1], values_count=2)
    assert_declines(g.model(packed), "pack-to-concatenation", "resizable")


def split(g, shape, axis, sizes):
    source, stored = g.data(shape), g.ints(either_sign(g.rng, axis, len(shape)))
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
        g, parts = TypedGraph(rng, dtype), []
        for rank in range(1, 6):
            for sizes in ([2, 2, 2], [3, 1, 2]):
                shape, axis = random_shape(rng, rank), int(rng.integers(rank))
                shape[0] = -1 if rng.random() < 0.4 else shape[0]
                shape[axis] = 6
                parts += split(g, shape, axis, sizes)
        result = assert_fires(runtime, g.model(*parts), "split-to-slices")
        assert not {"SPLIT", "SPLIT_V"} & set(result.op_types)


def test_split_declines_a_resizable_axis():
    g = graph()
    assert_declines(g.model(*split(g, [-1, 2], 0, [-1])), "split-to-slices", "resizable")


@pytest.mark.parametrize("dtype", TYPES)
def test_concatenation_at_rank_4(runtime, dtype):
    for rng in seeded(4):
        g, joined = TypedGraph(rng, dtype), []
        for rank in range(1, 4):
            shape, axis = random_shape(rng, rank), int(rng.integers(rank))
            shape[0] = -1 if axis and rng.random() < 0.5 else shape[0]
            # Only the UINT8 kernel rescales.
            parts = [g.data(shape), g.data(shape, -1, 3) if dtype == "UINT8" else g.data(shape)]
            shape[axis] *= 2
            joined.append(g.op("CONCATENATION", parts, shape, axis=either_sign(rng, axis, rank)))
        ops = assert_fires(runtime, g.model(*joined), "concatenation-at-rank-4").subgraph.ops
        assert [op.outputs[0].rank for op in ops if op.type == "CONCATENATION"] == [4, 4, 4]


def test_concatenation_declines_rank_4():
    g = graph()
    joined = g.op("CONCATENATION", [g.data([1, 2, 2, 2]), g.data([1, 2, 2, 2])], [2, 2, 2, 2])
    assert_declines(g.model(joined), "concatenation-at-rank-4", "rank is 4")


DIFFERENCES = [("SUB", "sub-to-add"), ("SQUARED_DIFFERENCE", "squared-difference-to-mul")]


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT32"])
@pytest.mark.parametrize(("op_type", "rule"), DIFFERENCES)
def test_differences(runtime, op_type, rule, dtype):
    for rng in seeded(4):
        g, results = TypedGraph(rng, dtype), []
        for rank in range(5):
            shape = random_shape(rng, rank)
            other = [size if rng.random() < 0.6 else 1 for size in shape[rng.integers(rank + 1) :]]
            fixed = g.constant(rng.uniform(-9, 9, other), dtype)
            pair = [g.data(shape), fixed if rng.random() < 0.5 else g.data(other)]
            fused = {"fused_activation_function": int(rng.integers(4))} if op_type == "SUB" else {}
            results.append(g.op(op_type, pair[:: rng.choice([1, -1])], shape, **fused))
        assert op_type not in assert_fires(runtime, g.model(*results), rule).op_types


@pytest.mark.parametrize(("op_type", "rule"), DIFFERENCES)
def test_differences_decline_quantized_tensors(op_type, rule):
    g = graph("INT8")
    assert_declines(g.model(g.op(op_type, [g.data([4]), g.data([4])])), rule, "rounded to INT8")


def convolutions(seed, dtype, with_zeros):
    g = TypedGraph(np.random.default_rng(seed), dtype)
    shape = random_shape(g.rng, 4)
    source, depth = g.data(shape), shape[3]
    full = [source, g.weights([5, 3, 3, depth], 0), None]
    depthwise = [source, g.weights([1, 3, 3, depth], 3)]
    for inputs, count in ((full, 5), (depthwise, depth)) if with_zeros else ():
        bias = g.bias(source, inputs[1], count)
        inputs[2:] = [replace(bias, data=memoryview(bytes(bias.nbytes)))]
    return g.model(
        g.to("CONV_2D", full, [*shape[:3], 5], name="full", **STRIDES),
        g.to(
            "DEPTHWISE_CONV_2D", depthwise, shape, name="depthwise", depth_multiplier=1, **STRIDES
        ),
    )


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_zero_bias(runtime, dtype):
    for seed in range(4):
        result = rewritten(convolutions(seed, dtype, with_zeros=False), rule="add-zero-bias")
        assert all(op.input(2) for op in result.subgraph.ops)
        # The CPU can't always run a convolution with no bias, so one with zeros stands in for it.
        result.before = model_bytes(convolutions(seed, dtype, with_zeros=True))
        result.verify(runtime)


def test_zero_bias_declines_a_convolution_with_one():
    g = graph()
    inputs = [g.data([1, 2, 2, 3]), g.weights([3, 1, 1, 3]), g.constant([1, 2, 3])]
    assert_declines(g.model(g.op("CONV_2D", inputs, **STRIDES)), "add-zero-bias", "has a bias")


def fully_connected(g):
    rng = g.rng
    rows, depth, units = random_shape(rng, rng.integers(1, 4)), *rng.integers(2, 70, 2).tolist()
    keeps = bool(rng.integers(2))
    rows[0] = -1 if rng.random() < 0.3 else rows[0]
    source, weights = g.data([*rows, depth]), g.weights([units, depth], rng.choice([0, None]))
    bias = g.bias(source, weights, units) if rng.random() < 0.7 else None
    flat = -1 if -1 in rows else source.elements // depth
    return g.to(
        "FULLY_CONNECTED",
        [source, weights, bias],
        [*rows, units] if keeps else [flat, units],
        span=(-4, 4),
        keep_num_dims=keeps,
        fused_activation_function=int(rng.choice([Activation.NONE, Activation.RELU6])),
    )


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_fully_connected(runtime, dtype):
    is_lossy = dtype in ("INT8", "INT16")
    for rng in seeded(6):
        g = TypedGraph(rng, dtype)
        model = g.model(*(fully_connected(g) for _ in range(5)))
        result = assert_fires(runtime, model, "fully-connected-to-conv", allow_lossy=is_lossy)
        assert result.op_types.count("CONV_2D") == 5
        assert any(rewrite.lossy for rewrite in result.report.rewrites) == is_lossy


def test_fully_connected_with_quantized_weights_alone(runtime):
    g = graph("INT8")
    inputs = [g.input([3, 20]), g.weights([6, 20], 0), g.constant(range(6))]
    model = g.model(g.op("FULLY_CONNECTED", inputs, [3, 6], asymmetric_quantize_inputs=True))
    assert_declines(model, "fully-connected-to-conv", "--allow-lossy")
    assert_fires(runtime, model, "fully-connected-to-conv", allow_lossy=True, tolerance=0.01)


@pytest.mark.accelerator
def test_uint8_fully_connected_reaches_the_gpu_with_no_loss(runtime):
    g = graph("UINT8")
    result = assert_reaches_gpu(runtime, g.model(*(fully_connected(g) for _ in range(4))))
    assert "fully-connected-to-conv" in result.rules


def mean(g, axes, span=(), keeps=True):
    batch, height, width, depth = random_shape(g.rng, 4)
    batch = -1 if batch == 1 else batch
    inputs = [g.data([batch, height, width, depth]), g.ints(axes)]
    shape = [batch, 1, 1, depth] if keeps else [batch, depth]
    return g.to("MEAN", inputs, shape, span=span, keep_dims=keeps)


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_mean_to_average_pool(runtime, dtype):
    for rng in seeded(4):
        g = TypedGraph(rng, dtype)
        axes = ([1, 2], [2, 1], [-3, -2], [1, -2, 2])
        model = g.model(*(mean(g, each, keeps=bool(rng.integers(2))) for each in axes))
        lossy = dtype != "FLOAT32"
        result = assert_fires(runtime, model, "mean-to-average-pool", allow_lossy=lossy)
        assert result.op_types.count("AVERAGE_POOL_2D") == 4


@pytest.mark.parametrize(("span", "reason"), [((-1, 1), "one quantization"), ((), "lossy")])
def test_mean_to_average_pool_declines_quantized_tensors(span, reason):
    g = graph("INT8")
    assert_declines(g.model(mean(g, [1, 2], span)), "mean-to-average-pool", reason)


def test_mean_to_average_pool_declines_other_axes():
    g = graph()
    model = g.model(g.op("MEAN", [g.data([1, 2, 3, 4]), g.ints([1, 3])], [1, 3]))
    assert_declines(model, "mean-to-average-pool", "axes 1 and 2")


@pytest.mark.parametrize("dtype", ["INT8", "UINT8", "INT16"])
def test_mean_then_requantize(runtime, dtype):
    options = {"allow_lossy": True, "skip_rule": "quantized-to-float"}
    for rng in seeded(4):
        g = TypedGraph(rng, dtype)
        model = g.model(mean(g, [1, -2], (-1.5, 1), keeps=bool(rng.integers(2))))
        result = assert_fires(runtime, model, "mean-then-requantize", **options)
        assert result.op_types == ["MEAN", "QUANTIZE"]
        assert result.subgraph.ops[0].outputs[0].quantization == spanning(dtype)


def test_mean_then_requantize_declines_equal_scales():
    g = graph("INT8")
    model = g.model(mean(g, [1, 2]))
    assert_declines(model, "mean-then-requantize", "does not change", allow_lossy=True)
