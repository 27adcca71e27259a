"""Broadcasting that the GPU refuses or gets wrong, also above rank 4."""

import numpy as np

from tests.graphs import RandomGraph
from tests.graphs.parts import (
    MOVABLE,
    REAL,
    binary_op,
    narrower,
    stored_as,
)
from tests.rewrites.cases import (
    BATCH,
    IMAGE,
    MATRIX,
    RESIZABLE,
    declines,
    declines_ops,
    fires,
    fires_each,
)
from tests.rewrites.harness import rewritten


@fires("broadcast-to-tile")
def test_broadcast_to(g):
    shape = g.shape()
    source = g.data(narrower(g, shape), g.pick(*MOVABLE, "BOOL"))
    return g.op("BROADCAST_TO", [source, g.ints(shape)], shape, version=3)


@fires("fill-to-tile")
def test_fill(g):
    shape, dtype = g.shape(), g.pick("FLOAT32", "INT32")
    return g.result("FILL", [g.ints(shape), g.data([], dtype)], shape, dtype)


@fires("match-operand-ranks")
def test_mixed_ranks(g):
    shape, dtype = g.shape(), g.pick(*REAL, "INT32")
    short = g.pick(g.data, g.weights)(narrower(g, shape[1:]), dtype)
    inputs = [g.data(shape, dtype), short][:: g.pick(1, -1)]
    return binary_op(g, g.pick("ADD", "SUB", "MUL"), inputs, shape, dtype)


@fires("match-operand-ranks")
def test_scalar_and_resizable(g):
    inputs = [g.data([-1, 3]), g.data([])]
    return binary_op(g, g.pick("MAXIMUM", "LESS", "SUB"), inputs, [-1, 3], "FLOAT32")


@fires("elementwise-at-rank-4")
def test_constant_along_first_axis(g):
    shape, dtype = g.shape(1, 3), g.pick(*REAL)
    stored = g.pick(dtype, "FLOAT16") if dtype == "FLOAT32" else dtype
    inputs = [g.data(narrower(g, shape), dtype), stored_as(g, shape, stored)]
    return binary_op(g, g.pick("ADD", "SUB", "MUL"), inputs[:: g.pick(1, -1)], shape, dtype)


@fires("tile-operand-batch")
def test_constant_raises_batch(g):
    shape, dtype = g.shape(4), g.pick(*REAL)
    inputs = [g.data(narrower(g, shape[1:]), dtype), g.weights(shape, dtype)]
    return binary_op(g, g.pick("ADD", "SUB", "MUL"), inputs[:: g.pick(1, -1)], shape, dtype)


@fires("broadcast-select")
def test_select_v2(g):
    shape, dtype = g.shape(2, 4), g.pick("FLOAT32", "INT32")
    condition = g.data(narrower(g, shape[1:]), "BOOL")
    branches = [
        g.data(shape, dtype),
        g.pick(g.data, g.weights)(narrower(g, shape), dtype),
    ]
    return g.result("SELECT_V2", [condition, *branches[:: g.pick(1, -1)]], shape, dtype)


@fires("broadcast-select")
def test_select_rows(g):
    shape = g.shape(2, 4)
    inputs = [g.data(shape[:1], "BOOL"), g.data(shape), g.data(shape)]
    return g.result("SELECT", inputs, shape, "FLOAT32")


@fires("repeat-integer-scalar")
def test_large_integer(g):
    inputs = [g.data(g.shape(), "INT32"), g.ints(g.pick(1, -1) * (2**25 + 1))]
    return g.op(g.pick("ADD", "SUB"), inputs)


@fires("scalar-as-vector")
def test_scalar_results(g):
    shape = g.shape()
    op_type = g.pick("SUM", "MEAN", "REDUCE_MAX")
    total = g.op(op_type, [g.data(shape), g.ints(range(len(shape)))], [])
    total = g.op("ADD", [total, g.op("TANH", [total])])
    return g.op("MUL", [g.data(shape), total])


test_the_rule_declines = declines_ops(
    ("broadcast-to-tile", RESIZABLE, "BROADCAST_TO", [BATCH, [4, 2]], MATRIX, {}),
    ("fill-to-tile", "constant", "FILL", [("INT32", 2), ()], MATRIX, {}),
    ("match-operand-ranks", "output's rank", "ADD", [MATRIX, (1, 2)], MATRIX, {}),
    ("elementwise-at-rank-4", "several values", "ADD", [MATRIX, 1.0], MATRIX, {}),
    ("scalar-as-vector", "no scalar", "SUM", [MATRIX, [0]], [2], {}),
    ("tile-operand-batch", "not broadcast", "ADD", [IMAGE, [1.0, 2.0]], IMAGE, {}),
    ("broadcast-select", RESIZABLE, "SELECT_V2", [("BOOL", -1, 2), BATCH, (2,)], BATCH, {}),
    ("repeat-integer-scalar", "no large", "ADD", [("INT32", 2), 7], [2], {}),
)  # fmt: skip


def repeated_mask(axes):
    """As in Swin, where one mask for each window is repeated for each head."""

    def build(g):
        shape = [4, 6, 16, 16]
        mask = g.weights([1 if axis in axes else size for axis, size in enumerate(shape)])
        wide = g.tensor(shape)
        g.add("BROADCAST_TO", [mask, g.ints(shape)], [wide], version=2)
        return g.op("SUB", [g.data(shape), wide] if 1 in axes else [wide, g.data(shape)])

    return build


test_a_repeated_mask_is_stored_once = fires_each(
    [("shrink-broadcast-constant", repeated_mask(axes)) for axes in ([1], [0, 3])], rewrite=True
)


@declines("shrink-broadcast-constant", "that a rule has made")
def test_a_stored_constant_keeps_its_size(g):
    return g.op("ADD", [g.data([4, 6, 16, 16]), g.constant(np.ones([4, 6, 16, 16]))])


def mask_and_bias(g, scale=1):
    terms = [g.constant(g.rng.uniform(-scale, scale, s)) for s in ([16, 1, 16, 16], [1, 8, 16, 16])]
    return g.op("ADD", [g.data([16, 8, 16, 16]), g.op("ADD", terms, [16, 8, 16, 16])])


test_a_mask_and_a_bias_stay_apart = fires("add-constants-in-turn", rewrite=True)(mask_and_bias)


@declines("add-constants-in-turn", "no large sum")
def test_a_plain_addition_stays(g):
    return g.op("ADD", [g.data([4]), g.weights([4])])


def test_two_large_terms_stay_together():
    g = RandomGraph()
    assert not rewritten(g.model(mask_and_bias(g, 1e4)), rule="add-constants-in-turn").rules
