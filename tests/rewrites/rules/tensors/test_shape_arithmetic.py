"""Shapes that are computed at run time, of which only a part is resizable."""

import math

import numpy as np
import pytest

from tests.graphs.parts import (
    reshaped_to,
    size_of,
)
from tests.rewrites.cases import (
    BATCH,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    assert_reaches_gpu,
)
from tflite_tac.graph.builder import GraphBuilder


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT32"])
@pytest.mark.parametrize("seed", range(6))
def test_a_batch_that_is_carried_through_becomes_minus_one(runtime, seed, dtype):
    rng = np.random.default_rng(seed)
    graph = GraphBuilder()
    sizes = rng.integers(2, 5, rng.integers(2, 4)).tolist()
    source = graph.input([-1, *sizes], dtype)
    batch = size_of(graph, source, rng.choice([0, -source.rank]), rng.choice(["", "GATHER"]))
    rest = [math.prod(sizes[1:]), -1][rng.integers(2)]
    target = [batch, size_of(graph, source, 1), rest]
    output = reshaped_to(graph, graph.op("NEG", [source]), target, [-1, -1, -1])
    result = assert_fires(runtime, graph.model(graph.op("NEG", [output])), "fold-reshape-target")
    assert "SHAPE" not in result.op_types
    if "RESHAPE" in result.op_types:
        assert result.subgraph.ops[1].inputs[1].ints() == (-1, sizes[0], math.prod(sizes[1:]))


def test_two_resizable_sizes_are_left_alone():
    graph = GraphBuilder()
    source = graph.input([-1, -1, 6])
    target = [size_of(graph, source, 0), size_of(graph, source, 1), 2, 3]
    model = graph.model(reshaped_to(graph, source, target, [-1, -1, 2, 3]))
    assert_declines(model, "fold-reshape-target", "more than one of its sizes")


def test_another_tensors_batch_says_nothing_of_the_minus_one():
    graph = GraphBuilder()
    source, other = graph.input([-1, 6]), graph.input([-1, 2])
    model = graph.model(reshaped_to(graph, source, [size_of(graph, other, 0), -1], [-1, -1]))
    assert_declines(model, "fold-reshape-target", "more than one of its sizes")


@pytest.mark.parametrize("picker", ["STRIDED_SLICE", "GATHER"])
@pytest.mark.parametrize("seed", range(4))
def test_a_fixed_size_of_a_resizable_tensor_is_a_constant(runtime, seed, picker):
    rng = np.random.default_rng(seed)
    graph = GraphBuilder()
    source = graph.input([-1, *rng.integers(2, 9, 3).tolist()])
    size = size_of(graph, source, rng.choice([1, 2, 3, -2, -3]), picker)
    result = assert_fires(runtime, graph.model(size), "fold-fixed-sizes")
    assert result.op_types == ["RESHAPE"]


def test_a_resizable_size_is_no_constant():
    graph = GraphBuilder()
    model = graph.model(size_of(graph, graph.input([-1, 4]), 0))
    assert_declines(model, "fold-fixed-sizes", "is not fixed")


@pytest.mark.accelerator
def test_a_keras_reshape_reaches_the_gpu_and_stays_resizable(runtime):
    graph = GraphBuilder()
    source = graph.input([-1, 4, 8, 4])
    flat = reshaped_to(graph, source, [size_of(graph, source, 0), 4, 32], [-1, 4, 32])
    result = assert_reaches_gpu(runtime, graph.model(graph.op("TANH", [flat])))
    assert result.op_types == ["RESHAPE", "TANH"]
    assert result.subgraph.outputs[0].shape_signature == (-1, 4, 32)


@fires("fold-fixed-sizes", gpu=False)
def test_the_width_of_a_batch(g):
    return size_of(g, g.data([-1, g.size()]), 1)


@fires("fold-reshape-target")
def test_a_flattened_batch(g):
    source = g.data([-1, 4, 8])
    return g.op("TANH", [reshaped_to(g, source, [size_of(g, source, 0), 32], [-1, 32])])


test_the_rule_declines = declines_ops(
    ("fold-fixed-sizes", "is not fixed", "GATHER", [("INT32", 2), 0], [], {"dtype": "INT32"}),
    ("fold-reshape-target", "more than one", "RESHAPE", [BATCH, ("INT32", 2)], [-1, -1], {}),
)  # fmt: skip
