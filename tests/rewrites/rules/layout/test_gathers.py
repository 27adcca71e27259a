"""Lookups, in the one form that the GPU has: GATHER with a vector of INT32 indices."""

import numpy as np

from tests.graphs import RandomGraph
from tests.graphs.parts import (
    MOVABLE,
    REAL,
    stored_as,
)
from tests.rewrites.cases import (
    BATCH,
    MATRIX,
    RESIZABLE,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    rewritten,
)
from tflite_tac.graph import (
    Quantization,
)


@fires("scatter-nd-to-gather")
def test_scatter_nd(g):
    shape = g.shape()
    depth = g.number(1, len(shape))
    places = g.rng.permutation(list(np.ndindex(*shape[:depth])))[: g.number(1, 4)]
    updates = g.data([len(places), *shape[depth:]], g.pick("FLOAT32", "INT32"))
    inputs = [g.ints(places), updates, g.ints(shape)]
    return g.result("SCATTER_ND", inputs, shape, updates.dtype)


@fires("scatter-nd-to-pad")
def test_scatter_nd_into_a_box(g):
    shape = g.shape()
    depth = g.number(1, len(shape))
    box = [g.number(1, size) for size in shape[:depth]]
    corner = [g.number(0, size - side) for size, side in zip(shape, box, strict=False)]
    places = np.moveaxis(np.indices(box), 0, -1) + corner
    inputs = [g.ints(places), g.data([*box, *shape[depth:]]), g.ints(shape)]
    return g.result("SCATTER_ND", inputs, shape, "FLOAT32")


def _table_and_indices(g, shape, values):
    dtype, constant = g.pick(*MOVABLE), g.pick("table", "indices", None)
    if constant == "indices":
        return g.data(shape, dtype), g.constant(values, g.pick("INT32", "INT64"))
    table = g.weights(shape, dtype) if constant else g.data(shape, dtype)
    return table, g.fed(values)


@fires("flatten-gather")
def test_gather(g):
    shape, listed = g.shape(1, 3), g.pick([], g.shape(2))
    axis = g.number(0, len(shape) - 1)
    inputs = _table_and_indices(g, shape, g.rng.integers(shape[axis], size=listed))
    result = shape[:axis] + listed + shape[axis + 1 :]
    return g.op("GATHER", inputs, result, axis=g.either_end(axis, len(shape)))


@fires("flatten-gather")
def test_gather_in_batches(g):
    shape = g.shape(2, 4)
    axis = g.number(1, len(shape) - 1)
    batches, listed = g.number(1, axis), g.shape(0, 1)
    values = g.rng.integers(shape[axis], size=shape[:batches] + listed)
    inputs, result = (
        _table_and_indices(g, shape, values),
        shape[:axis] + listed + shape[axis + 1 :],
    )
    batch_dims = g.either_end(batches, values.ndim) if listed else batches
    return g.op("GATHER", inputs, result, axis=axis, batch_dims=batch_dims)


@fires("flatten-gather")
def test_embedding_of_resizable(g):
    table = stored_as(g, [50, 8], g.pick("FLOAT32", "FLOAT16"))
    return g.op("GATHER", [table, g.data([-1, 7], "INT32")], [-1, 7, 8])


@fires("gather-nd-to-gather")
def test_gather_nd(g):
    shape = g.shape()
    depth = g.number(max(1, len(shape) - 2), len(shape))
    listed = g.shape(0, 2)
    values = g.rng.integers(shape[:depth], size=[*listed, depth])
    return g.op("GATHER_ND", _table_and_indices(g, shape, values), listed + shape[depth:])


@fires("gather-nd-to-gather")
def test_gather_nd_of_resizable(g):
    inputs = [g.data([-1, 4, 5], g.pick(*REAL)), g.fed([[0, 3], [0, 1]])]
    return g.op("GATHER_ND", inputs, [2, 5])


@fires("embedding-lookup-to-gather")
def test_embedding(g):
    shape = g.shape(2, 4)
    table = g.pick(g.weights, g.data)(shape)
    return g.result("EMBEDDING_LOOKUP", [g.data([3], "INT32"), table], [3, *shape[1:]], "FLOAT32")


@fires("embedding-scale-per-row")
def test_quantized_embedding(g):
    shape = g.shape(2, 4)
    table = g.constant(g.rng.integers(-99, 99, shape), "INT8", Quantization((0.02,), (0,)))
    return g.result("EMBEDDING_LOOKUP", [g.data([3], "INT32"), table], [3, *shape[1:]], "FLOAT32")


@fires("reverse-to-gather")
def test_reverse(g):
    shape = [*g.shape(0, 3), g.pick(5, 6, 7)]
    axes = g.pick([-1], [len(shape) - 1], range(len(shape)))
    return g.op("REVERSE_V2", [g.data(shape, g.pick(*MOVABLE)), g.ints(axes)])


@fires("one-hot-to-select")
def test_one_hot(g):
    shape, depth, dtype = g.shape(0, 3), g.number(2, 6), g.pick("FLOAT32", "INT32")
    axis = g.number(0, len(shape))
    indices = g.fed(g.rng.integers(-1, depth + 1, shape))
    values = [g.pick(g.weights, g.data)([], dtype) for _ in range(2)]
    inputs, result = [indices, g.ints(depth), *values], [*shape[:axis], depth, *shape[axis:]]
    return g.result("ONE_HOT", inputs, result, dtype, axis=-1 if axis == len(shape) else axis)


def test_a_lookup_of_everything_in_order_is_a_reshape():
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    indices = g.ints(np.arange(6).reshape(1, 6, 1))
    model = g.model(g.op("GATHER_ND", [g.data([6]), indices], [1, 6]))
    assert rewritten(model, rewrite=True).op_types == ["RESHAPE"]


test_the_rule_declines = declines_ops(
    ("flatten-gather", "out of range", "GATHER", [MATRIX, [[-1]]], [1, 1, 2], {}),
    ("flatten-gather", RESIZABLE, "GATHER",
     [BATCH, ("INT32", -1)], [-1], {"axis": 1, "batch_dims": 1}),
    ("gather-nd-to-gather", RESIZABLE, "GATHER_ND", [(2, -1), [[1, 0]]], [1], {}),
    ("gather-nd-to-gather", "out of range", "GATHER_ND", [MATRIX, [[1, -1]]], [1], {}),
    ("scatter-nd-to-gather", "several updates", "SCATTER_ND", [[[1], [1]], (2,), [4]], [4], {}),
    ("scatter-nd-to-pad", "box in order", "SCATTER_ND", [[[2], [1]], (2,), [4]], [4], {}),
    ("scatter-nd-to-pad", "box in order", "SCATTER_ND", [[[0], [2]], (2,), [4]], [4], {}),
    ("scatter-nd-to-pad", "box in order", "SCATTER_ND", [[[3], [4]], (2,), [4]], [4], {}),
    ("embedding-lookup-to-gather", "dequantizes", "EMBEDDING_LOOKUP",
     [("INT32", 1), ("INT8", 4, 2)], [1, 2], {}),
    ("embedding-scale-per-row", "does not dequantize", "EMBEDDING_LOOKUP",
     [("INT32", 1), MATRIX], [1, 2], {}),
    ("reverse-to-gather", RESIZABLE, "REVERSE_V2", [BATCH, [0]], BATCH, {}),
    ("one-hot-to-select", "constant", "ONE_HOT", [("INT32", 2), ("INT32",), 1.0, 0.0], [2, 3], {}),
)  # fmt: skip
