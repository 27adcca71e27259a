"""CAST, and integers that the GPU mistakes or refuses: narrow ones, and INT64 that fits INT32."""

import numpy as np
import pytest

from tests.graphs import RandomGraph
from tests.graphs.parts import heavy
from tests.rewrites.cases import (
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    FREE_GPU,
    assert_declines,
    assert_fires,
    rewritten,
    seeded,
)


@fires("widen-to-int32")
def test_narrow_constant(g):
    shape, dtype = g.shape(), g.pick("plain INT16", "INT16", "plain INT8", "plain UINT8")
    source = g.data(shape, dtype)
    inputs = [source, g.weights(shape, dtype, like=source)]
    if g.pick(True, False):
        return g.op("MAXIMUM", inputs)
    return g.op("CONCATENATION", inputs, [*shape[:-1], 2 * shape[-1]], axis=-1)


@fires("cast-stored-values")
def test_cast_8_bit(g):
    kinds = [
        ("plain UINT8", "plain INT8"),
        ("UINT8", "plain INT8"),
        ("INT8", "plain UINT8"),
        ("INT8", "INT32"),
    ]
    before, after = g.pick(*kinds, ("UINT8", "FLOAT32"))
    shape = g.shape()
    return g.result("CAST", [g.data(shape, before)], shape, after)


RULE = "int64-to-int32"


INT64_CODE = 4


def cast(g, tensor, dtype="INT64"):
    output = g.tensor(tensor.shape_signature or tensor.shape, dtype)
    g.add("CAST", [tensor], [output])
    return output


def longs(g, values):
    return g.constant(values, "INT64")


def arg_max(g, shape, op_type="ARG_MAX", axis=-1):
    reduced = [size for at, size in enumerate(shape) if at != axis % len(shape)]
    return g.result(op_type, [g.input(shape), longs(g, [axis])], reduced, output_type=INT64_CODE)


def long_ops(result):
    return [op.type for op in result.subgraph.ops if any(t.dtype == "INT64" for t in op.tensors)]


@pytest.mark.parametrize("op_type", ["ARG_MAX", "ARG_MIN"])
def test_a_model_output_keeps_its_type(runtime, op_type):
    for rng in seeded(6):
        g = RandomGraph(rng, "INT64")
        shape = g.shape(rng.integers(1, 5))
        shape[0] = -1 if rng.random() < 0.4 else shape[0]
        axis = g.either_end(int(rng.integers(len(shape))), len(shape))
        result = assert_fires(runtime, g.model(arg_max(g, shape, op_type, axis)), RULE)
        assert long_ops(result) == ["CAST"]


def random_step(g, x, largest):
    """An op on INT64 whose result has the shape of `x`, which is a matrix."""
    rng, (rows, columns) = g.rng, x.shape
    number = longs(g, rng.integers(-largest, largest, columns))
    axis = g.ints([rng.integers(-2, 2)])
    kind = rng.choice(["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "FLOOR_MOD", *"abcdefg"])
    if kind == "a":
        return g.op("CUMSUM", [x, axis])
    if kind == "b":
        return g.op("NEG", [x])
    if kind == "c":
        return g.result(
            "SELECT_V2", [g.result("LESS", [x, number], x.shape, "BOOL"), x, number], x.shape
        )
    if kind == "d":
        padded = g.op("PAD", [x, longs(g, [[1, 0], [0, 0]])], [rows + 1, columns])
        return g.op("SLICE", [padded, longs(g, [0, 0]), longs(g, [rows, -1])], x.shape)
    if kind in "ef":
        reduction = "SUM" if kind == "e" else "REDUCE_MAX"
        row = g.op(reduction, [x, g.ints([-2])], [1, columns], keep_dims=True)
        return g.op("TILE", [row, longs(g, [rows, 1])], x.shape)
    if kind == "g":
        return g.op("GATHER", [x, longs(g, rng.permutation(columns))], axis=-1)
    divisor = longs(g, rng.choice([-7, 5, largest], columns))
    return g.op(str(kind), [x, divisor if kind == "FLOOR_MOD" else number])


def random_chain(g, dtype, largest, steps):
    source = g.input(g.shape(2), dtype, name="x")
    x = cast(g, source)
    for _ in range(steps):
        x = random_step(g, x, largest)
    return source, x


def extremes(rng, source):
    limits = np.iinfo(source.dtype.lower())
    return rng.choice([limits.min, limits.max, 1], source.shape).astype(limits.dtype)


def test_small_values_leave_no_int64(runtime):
    for rng in seeded(25):
        g = RandomGraph(rng, "INT64")
        _, x = random_chain(g, rng.choice(["BOOL", "UINT8", "INT8"]), 9, 5)
        result = assert_fires(runtime, g.model(cast(g, x, "FLOAT32")), RULE)
        assert long_ops(result) == []


def test_values_near_the_limit_never_wrap(runtime):
    narrowed = kept = 0
    for rng in seeded(40):
        g = RandomGraph(rng, "INT64")
        source, x = random_chain(g, rng.choice(["INT16", "INT32"]), int(rng.choice([3, 2**16])), 3)
        result = rewritten(g.model(x), rule=RULE)
        result.verify(runtime, inputs={"x": extremes(rng, source)})
        narrowed += long_ops(result) == ["CAST"]
        kept += long_ops(result) != ["CAST"]
    assert min(narrowed, kept) >= 10


@pytest.mark.parametrize(("factor", "fits"), [(2**16, True), (2**16 + 1, False), (-(2**16), False)])
def test_the_limit_is_exact(factor, fits):
    g = RandomGraph(dtype="INT64")
    model = g.model(g.op("MUL", [cast(g, g.input([4], "INT16")), longs(g, factor)]))
    assert (RULE in rewritten(model, rule=RULE).rules) == fits


def test_it_declines_a_models_int64_input():
    g = RandomGraph(dtype="INT64")
    assert_declines(g.model(g.op("ADD", [g.data([4]), longs(g, 1)])), RULE, "may not fit")


def test_it_declines_a_lone_constant_that_a_float_would_round():
    g = RandomGraph(dtype="INT64")
    model = g.model(g.op("MUL", [cast(g, g.input([4], "BOOL")), longs(g, 2**24 + 1)]))
    assert_declines(model, RULE, "would round")


def test_it_declines_a_remainder_that_would_trap():
    g = RandomGraph(dtype="INT64")
    pair = [cast(g, g.input([4], "INT32")), longs(g, [3, -1, 3, 3])]
    assert_declines(g.model(g.op("FLOOR_MOD", pair)), RULE, "may not fit")


def test_it_declines_one_hot_whose_indices_may_wrap_into_range():
    g = RandomGraph(dtype="INT64")
    inputs = [g.data([4]), g.ints(3), g.constant(1), g.constant(0)]
    assert_declines(
        g.model(g.result("ONE_HOT", inputs, [4, 3], "FLOAT32", axis=-1)), RULE, "not fit"
    )


def test_constant_operands(runtime):
    for rng in seeded(4):
        g = RandomGraph(rng, "FLOAT32")
        rows, columns = shape = [size + 1 for size in g.shape(2)]
        x = g.data(shape)
        model = g.model(
            g.op("PAD", [x, longs(g, [[1, 0], [0, 2]])], [rows + 1, columns + 2]),
            g.op("MIRROR_PAD", [x, longs(g, [[1, 0], [0, 1]])], [rows + 1, columns + 1]),
            g.op("SLICE", [x, longs(g, [1, 0]), longs(g, [-1, 1])], [rows - 1, 1]),
            g.op("TILE", [x, longs(g, [2, 1])], [2 * rows, columns]),
            g.op("BROADCAST_TO", [x, longs(g, [2, *shape])], [2, *shape], version=2),
            g.op("GATHER_ND", [x, longs(g, [[1], [0]])], [2, columns]),
            g.op("DYNAMIC_UPDATE_SLICE", [x, g.data([1, 1]), longs(g, [1, 9])], version=2),
            g.result("FILL", [longs(g, shape), g.data([])], shape),
        )
        assert long_ops(assert_fires(runtime, model, RULE)) == []


def embedding(g, indices, rows=40):
    table = g.constant(g.rng.uniform(-1, 1, [rows, 8]))
    return g.op("GATHER", [table, indices], [*indices.shape, 8])


def test_indices_made_from_floats(runtime):
    g = RandomGraph(dtype="INT64")
    result = assert_fires(runtime, g.model(embedding(g, cast(g, g.input([6])))), RULE)
    assert (result.op_types, long_ops(result)) == (["CAST", "GATHER"], [])


def test_merge_casts(runtime):
    for rng in seeded(12):
        g = RandomGraph(rng, "INT64")
        first = rng.choice(["BOOL", "UINT8", "INT8", "INT16", "INT32"])
        x = cast(g, g.input(g.shape(rng.integers(5)), first))
        model = g.model(*(cast(g, x, last) for last in ("BOOL", "UINT8", "INT32", "FLOAT32")))
        assert long_ops(assert_fires(runtime, model, "merge-casts")) == []


def test_narrowing_moves_ahead_of_arithmetic_that_wraps(runtime):
    g = RandomGraph(dtype="INT64")
    x = g.op("MUL", [g.input([4], "INT64", name="x"), longs(g, 2**33 + 70001)])
    model = g.model(cast(g, g.op("SUB", [longs(g, -(2**40) + 5), x], [4]), "INT32"))
    inputs = {"x": np.array([2**20 + 3, -(2**29), 7, 2**31 // 70001 + 1])}
    assert long_ops(assert_fires(runtime, model, "merge-casts", inputs=inputs)) == ["CAST"]


def test_merge_casts_declines_a_cast_that_truncates():
    g = RandomGraph(dtype="INT64")
    model = g.model(cast(g, cast(g, g.input([4])), "FLOAT32"))
    assert_declines(model, "merge-casts", "no widening CAST")


def test_widen_last(runtime):
    for rng in seeded(6):
        g = RandomGraph(rng, "INT64")
        shape = g.shape(rng.integers(1, 5))
        order = rng.permutation(len(shape))
        x = cast(g, g.input(shape, rng.choice(["BOOL", "INT8", "INT32"])))
        x = g.op("TRANSPOSE", [x, g.ints(order)], [shape[axis] for axis in order])
        model = g.model(g.op("RESHAPE", [x, g.ints([-1])], [x.elements]))
        assert long_ops(assert_fires(runtime, model, "cast-to-int64-last")) == ["CAST"]


def test_widen_last_declines_a_models_input():
    g = RandomGraph(dtype="INT64")
    model = g.model(g.op("RESHAPE", [g.data([4]), g.ints([2, 2])], [2, 2]))
    assert_declines(model, "cast-to-int64-last", "no widening CAST")


def token_model():
    """As PyTorch exports one: token ids in, positions from a mask, a class out."""
    g = RandomGraph(dtype="INT64")
    ids = g.op("RESHAPE", [g.input([1, 8], "INT64", name="ids"), g.ints([8])], [8])
    mask = cast(g, g.result("GREATER", [g.input([8], name="mask"), g.constant([0])], [8], "BOOL"))
    positions = g.op("ADD", [g.op("MUL", [mask, longs(g, np.arange(8))]), longs(g, [2])])
    parts = [embedding(g, ids), embedding(g, ids), embedding(g, positions)]
    total = g.op("MUL", [g.op("ADD", parts[:2]), parts[2]])
    best = g.result("ARG_MAX", [total, longs(g, [-1])], [8], output_type=INT64_CODE)
    # Real work, beside which a few more casts cost the CPU nothing.
    features = heavy(g, g.input([1, 32, 32, 32], "FLOAT32", name="image"))
    return g.model(g.op("MUL", [best, mask]), features)


def test_only_one_cast_for_each_int64_end_stays_on_the_cpu(runtime):
    result = rewritten(token_model(), rewrite=True, profile=FREE_GPU)
    assert (long_ops(result), result.report.forecast.cpu_ops) == (["CAST", "CAST"], 2)
    result.verify(runtime)


@pytest.mark.accelerator
def test_the_accelerator_agrees(runtime):
    rewritten(token_model(), rewrite=True, profile=FREE_GPU).verify(runtime, gpu=True)


@fires("int64-to-int32")
def test_a_mask_in_int64(g):
    return cast(g, g.op("ADD", [cast(g, g.data(g.shape(), "BOOL")), longs(g, [2])]), "FLOAT32")


@fires("merge-casts")
def test_a_round_trip_through_int64(g):
    return cast(g, cast(g, g.data(g.shape(), "INT32")), "FLOAT32")


@fires("cast-to-int64-last", gpu=False)
def test_a_reshape_of_widened_values(g):
    return g.reshape(cast(g, g.data([2, 3], "INT32")), [6])


test_the_rule_declines = declines_ops(
    ("widen-to-int32", "without a scale", "TILE", [("INT8", 2), [2]], [4], {}),
    ("cast-stored-values", "not quantized", "CAST", [("plain INT8", 2)], [2], {}),
    ("int64-to-int32", "may not fit", "NEG", [("INT64", 4)], [4], {"dtype": "INT64"}),
    ("merge-casts", "no widening CAST", "CAST", [("INT64", 4)], [4], {}),
    ("cast-to-int64-last", "no widening CAST", "RESHAPE",
     [("INT64", 4), [2, 2]], [2, 2], {"dtype": "INT64"}),
)  # fmt: skip
