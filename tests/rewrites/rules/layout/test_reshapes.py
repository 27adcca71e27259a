"""RESHAPE, TRANSPOSE and their kin: needless ones, and those above rank 4."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graphs.any_rank import independent_ops
from tests.graphs.generator import spanning
from tests.graphs.parts import (
    MOVABLE,
    REAL,
)
from tests.rewrites.cases import (
    BATCH,
    MATRIX,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    rewritten,
)
from tflite_tac.graph.builder import GraphBuilder


@fires("drop-idle-resize")
def test_idle_resize(g):
    shape = g.shape(4)
    source = g.op("RELU", [g.data(shape, g.pick(*REAL))])
    op_type = g.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    options = g.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return [source, g.op(op_type, [source, g.ints(shape[1:3])], **options)]


@fires("positive-permutation")
def test_negative_permutation(g):
    shape = g.shape(2, 4)
    order = g.rng.permutation(len(shape)).tolist()
    given = [order[0] - len(shape), *(g.either_end(axis, len(shape)) for axis in order[1:])]
    source = g.data(shape, g.pick(*MOVABLE))
    return g.op("TRANSPOSE", [source, g.ints(given)], [shape[axis] for axis in order])


MOVED_TYPES = ["FLOAT32", "INT8", "INT32"]


def start(shape, dtype="FLOAT32"):
    graph = GraphBuilder()
    return graph, graph.input(shape, dtype, quantization=spanning(dtype))


def reshape(graph, source, shape):
    return graph.op("RESHAPE", [source, graph.ints(shape)], shape)


def transpose(graph, source, order):
    sizes = source.shape_signature or source.shape
    return graph.op("TRANSPOSE", [source, graph.ints(order)], [sizes[axis] for axis in order])


@pytest.mark.parametrize("resizable", [False, True])
@pytest.mark.parametrize("dtype", MOVED_TYPES)
@pytest.mark.parametrize(
    ("op_type", "rule"),
    [("SQUEEZE", "squeeze-to-reshape"), ("EXPAND_DIMS", "expand-dims-to-reshape")],
)
def test_adding_or_dropping_an_axis_is_a_reshape(runtime, op_type, rule, dtype, resizable):
    ranks = range(1 + resizable, 6)
    model = independent_ops(op_type, 12, dtype=dtype, ranks=ranks, resizable=resizable)
    assert set(assert_fires(runtime, model, rule).op_types) == {"RESHAPE"}


def test_a_squeeze_that_may_drop_the_batch_is_left_alone():
    graph = GraphBuilder()
    source = replace(graph.tensor([-1, 1, 4]), shape=(2, 1, 4))
    graph.inputs.append(source)
    model = graph.model(graph.op("SQUEEZE", [source], [-1, 4]))
    assert_declines(model, "squeeze-to-reshape", "depends on a resizable dimension")


def test_two_resizable_dimensions_fit_no_reshape():
    graph, source = start([-1, -1])
    model = graph.model(graph.op("EXPAND_DIMS", [source, graph.ints(0)], [1, -1, -1]))
    assert_declines(model, "expand-dims-to-reshape", "only one resizable dimension")


@pytest.mark.parametrize("dtype", MOVED_TYPES)
@pytest.mark.parametrize("seed", range(4))
def test_a_chain_of_reshapes_becomes_one(runtime, seed, dtype):
    rng = np.random.default_rng(seed)
    batch = int(rng.choice([-1, 2]))
    graph, tensor = start([batch, 24], dtype)
    for _ in range(rng.integers(2, 5)):
        sizes = rng.permutation([2, 3, 4, 1, 1][: rng.integers(3, 6)]).tolist()
        tensor = reshape(graph, tensor, [batch, *sizes])
    assert assert_fires(runtime, graph.model(tensor), "merge-reshapes").op_types == ["RESHAPE"]


def test_a_minus_one_is_not_frozen_where_the_output_is_not_marked():
    graph, source = start([-1, 6])
    output = graph.op("RESHAPE", [reshape(graph, source, [-1, 2, 3]), graph.ints([-1, 2])], [3, 2])
    result = rewritten(graph.model(output), rule="merge-reshapes")
    assert result.subgraph.ops[-1].inputs[1].ints() == (-1, 2)


def test_a_high_rank_is_not_spread_to_more_reshapes():
    graph, source = start([1, 2, 3, 4, 5])
    model = graph.model(reshape(graph, reshape(graph, source, [6, 20]), [120]))
    assert_declines(model, "merge-reshapes", "fits no op")


@pytest.mark.parametrize("dtype", MOVED_TYPES)
@pytest.mark.parametrize("seed", range(4))
def test_moving_axes_of_size_1_is_a_reshape(runtime, seed, dtype):
    rng = np.random.default_rng(seed)
    order = rng.permutation(rng.integers(2, 6)).tolist()
    kept = sorted(axis for at, axis in enumerate(order) if axis >= max(order[: at + 1]))
    shape = [axis + 2 if axis in kept else 1 for axis in range(len(order))]
    shape[kept[0]] = int(rng.choice([-1, 3]))
    graph, source = start(shape, dtype)
    model = graph.model(transpose(graph, source, [axis - len(order) for axis in order]))
    assert assert_fires(runtime, model, "transpose-to-reshape").op_types == ["RESHAPE"]


def test_a_resizable_axis_is_not_taken_for_one_of_size_1():
    graph, source = start([-1, 4])
    model = graph.model(transpose(graph, source, [1, 0]))
    assert_declines(model, "transpose-to-reshape", "it moves data")


@pytest.mark.parametrize("dtype", MOVED_TYPES)
@pytest.mark.parametrize("seed", range(4))
def test_transposes_in_a_row_become_one(runtime, seed, dtype):
    rng = np.random.default_rng(seed)
    graph, tensor = start([-1, 2, 3, 4][: rng.integers(2, 5)], dtype)
    for shift in (0, tensor.rank, 0):
        tensor = transpose(graph, tensor, (rng.permutation(tensor.rank) - shift).tolist())
    assert len(assert_fires(runtime, graph.model(tensor), "merge-transposes").op_types) == 1


def test_a_lone_transpose_stays():
    graph, source = start([2, 4])
    model = graph.model(transpose(graph, source, [1, 0]))
    assert_declines(model, "merge-transposes", "follows no other TRANSPOSE")


@fires("squeeze-to-reshape")
def test_squeeze(g):
    return g("SQUEEZE", ["f 2x1x3"], "2x3")


@fires("expand-dims-to-reshape")
def test_expand_dims(g):
    return g("EXPAND_DIMS", ["f 2x3", 1], "2x1x3")


@fires("merge-reshapes")
def test_two_reshapes(g):
    return g.reshape(g.reshape(g.data([2, 6]), [3, 4]), [12])


@fires("transpose-to-reshape")
def test_transpose_of_a_row(g):
    return transpose(g, g.data([1, 5]), [1, 0])


@fires("merge-transposes")
def test_two_transposes(g):
    return transpose(g, transpose(g, g.data(g.shape(3)), [1, 0, 2]), [0, 2, 1])


test_the_rule_declines = declines_ops(
    ("positive-permutation", "no axis", "TRANSPOSE", [MATRIX, [1, 0]], [2, 4], {}),
    ("drop-idle-resize", "may change", "RESIZE_BILINEAR",
     [(1, -1, -1, 2), [1, 1]], [1, 1, 1, 2], {}),
    ("squeeze-to-reshape", "one resizable", "SQUEEZE",
     [(-1, -1, 1)], [-1, -1], {"squeeze_dims": [2]}),
    ("expand-dims-to-reshape", "one resizable", "EXPAND_DIMS", [(-1, -1), 0], [1, -1, -1], {}),
    ("merge-reshapes", "follows no other", "RESHAPE", [MATRIX, [8]], [8], {}),
    ("transpose-to-reshape", "it moves data", "TRANSPOSE", [BATCH, [1, 0]], [2, -1], {}),
    ("merge-transposes", "follows no other", "TRANSPOSE", [MATRIX, [1, 0]], [2, 4], {}),
)  # fmt: skip
