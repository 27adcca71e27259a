"""MEAN, CUMSUM, ARG_MAX, ARG_MIN and TOPK_V2, in forms that the GPU gets right."""

import numpy as np
import pytest

from tests.graphs import RandomGraph
from tests.graphs.any_rank import inferred
from tests.graphs.generator import spanning
from tests.graphs.parts import (
    MOVABLE,
    TYPES,
)
from tests.rewrites.cases import (
    IMAGE,
    MATRIX,
    RESIZABLE,
    declines,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    rewritten,
    seeded,
)


@fires("arg-min-to-arg-max")
def test_arg_min(g):
    shape = g.shape()
    source, axis = g.data(shape, g.pick(*MOVABLE)), g.number(0, len(shape) - 1)
    # The GPU breaks ties in its own way, so there are none along the axis.
    values = g.rng.random(shape).argsort(axis) * 9 - 20 * (source.dtype != "UINT8")
    g.given[source.name] = values.astype(source.dtype.lower())
    inputs = [source, g.ints(g.pick(g.either_end(axis, len(shape)), [axis]))]
    return g.result("ARG_MIN", inputs, shape[:axis] + shape[axis + 1 :], "INT32", output_type=2)


@fires("arg-max-off-channels")
def test_arg_max_of_negatives(g):
    shape = [*g.shape(1, 3), g.pick(3, 5, 6)]
    source = g.fed(-1 - g.rng.random(shape), "FLOAT32")
    inputs = [source, g.ints(g.either_end(len(shape) - 1, len(shape)))]
    return g.result("ARG_MAX", inputs, shape[:-1], "INT32", output_type=2)


@fires("plain-cumsum")
def test_cumsum(g):
    shape = [*g.pick([], [1]), *g.shape(1, 3)]
    axis = g.ints(g.number(-len(shape), len(shape) - 1 if len(shape) < 4 else -1))
    flags = {name: g.pick(True, False) for name in ("exclusive", "reverse")}
    source = g.data(shape)
    return g.op("ADD", [source, g.op("CUMSUM", [source, axis], **flags)])


def position_ids(g, length, **flags):
    """As RoBERTa numbers the tokens that are not padding."""
    is_token = g.op("GREATER", [g.data([g.number(1, 2), length]), g.constant(-0.5)], dtype="BOOL")
    mask = g.op("CAST", [is_token], dtype="INT32")
    return g.op("MUL", [g.op("CUMSUM", [mask, g.ints(1)], **flags), mask])


@fires("cumsum-in-float")
def test_position_ids(g):
    flags = {name: g.pick(True, False) for name in ("exclusive", "reverse")}
    return position_ids(g, g.pick(7, 32), **flags)


@pytest.mark.accelerator
def test_the_longest_sum_of_a_mask_is_exact_in_float16(runtime):
    g = RandomGraph()
    result = rewritten(g.model(position_ids(g, 2048)), rewrite=True)
    (source,) = g.inputs
    with runtime.load_gpu(result.after, cpu_fallback=False, enforce_f32=False) as loaded:
        (found,) = loaded.run({source.name: np.ones(source.shape, "f4")}).values()
    assert (found == np.arange(1, 2049)).all()


@declines("cumsum-in-float", "float16 would round")
def test_a_longer_sum(g):
    return position_ids(g, 2049)


@fires("cumsum-by-doubling")
def test_a_sum_of_unbounded_integers(g):
    shape = [*g.shape(0, 2), g.pick(2, 7, 16, 33)]
    axis = g.ints(g.number(-len(shape), len(shape) - 1))
    flags = {name: g.pick(True, False) for name in ("exclusive", "reverse")}
    source = g.data(shape, "INT32")
    return g.op("ADD", [source, g.op("CUMSUM", [source, axis], **flags)])


@pytest.mark.accelerator
def test_large_integers_are_summed_exactly_in_float16(runtime):
    g = RandomGraph()
    model = g.model(g.op("CUMSUM", [g.input([1, 100], "INT32", name="x"), g.ints(1)]))
    x = np.arange(100, dtype=np.int32)[None] * 100_003
    after = rewritten(model, rewrite=True).after
    with runtime.load_gpu(after, cpu_fallback=False, enforce_f32=False) as loaded:
        (sums,) = loaded.run({"x": x}).values()
    assert np.array_equal(sums, x.cumsum(axis=1))


@fires("pad-top-k")
def test_top_k(g):
    *leading, size = *g.shape(1, 2), g.pick(3, 5, 6, 7)
    source, count = g.data([*leading, size]), g.number(1, size)
    outputs = [g.tensor([*leading, count], dtype) for dtype in ("FLOAT32", "INT32")]
    g.add("TOPK_V2", [source, g.ints(count)], outputs)
    return outputs


def test_top_k_never_picks_its_padding(runtime):
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    source = g.fed([[-np.inf, 2, -np.inf, -np.inf, -np.inf]], "FLOAT32")
    outputs = [g.tensor([1, 5], dtype) for dtype in ("FLOAT32", "INT32")]
    g.add("TOPK_V2", [source, g.ints(5)], outputs)
    assert_fires(runtime, g.model(*outputs), "pad-top-k", inputs=g.given)


@pytest.mark.parametrize(
    ("dtype", "values"), [("INT32", [5, -(2**31), 2**31 - 1, -(2**31)]), ("FLOAT32", [3, 0, 1, 0])]
)
def test_arg_min_keeps_extremes_and_the_first_of_a_tie(runtime, dtype, values):
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    inputs = [g.fed([values], dtype), g.ints(-1)]
    model = g.model(g.result("ARG_MIN", inputs, [1], "INT32", output_type=2))
    assert_fires(runtime, model, "arg-min-to-arg-max", inputs=g.given)


def mean(g, axes, span=(), keeps=True):
    batch, height, width, depth = g.shape(4)
    batch = -1 if batch == 1 else batch
    inputs = [g.data([batch, height, width, depth]), g.ints(axes)]
    shape = [batch, 1, 1, depth] if keeps else [batch, depth]
    return g.result("MEAN", inputs, shape, span=span, keep_dims=keeps)


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_mean_to_average_pool(runtime, dtype):
    for rng in seeded(4):
        g = RandomGraph(rng, dtype)
        axes = ([1, 2], [2, 1], [-3, -2], [1, -2, 2])
        model = g.model(*(mean(g, each, keeps=bool(rng.integers(2))) for each in axes))
        lossy = dtype != "FLOAT32"
        result = assert_fires(runtime, model, "mean-to-average-pool", allow_lossy=lossy)
        assert result.op_types.count("AVERAGE_POOL_2D") == 4


@pytest.mark.parametrize(("span", "reason"), [((-1, 1), "one quantization"), ((), "lossy")])
def test_mean_to_average_pool_declines_quantized_tensors(span, reason):
    g = RandomGraph(dtype="INT8")
    assert_declines(g.model(mean(g, [1, 2], span)), "mean-to-average-pool", reason)


@pytest.mark.parametrize("dtype", ["INT8", "UINT8", "INT16"])
def test_mean_then_requantize(runtime, dtype):
    options = {"allow_lossy": True, "skip_rule": "quantized-to-float"}
    for rng in seeded(4):
        g = RandomGraph(rng, dtype)
        model = g.model(mean(g, [1, -2], (-1.5, 1), keeps=bool(rng.integers(2))))
        result = assert_fires(runtime, model, "mean-then-requantize", **options)
        assert result.op_types == ["MEAN", "QUANTIZE"]
        assert result.subgraph.ops[0].outputs[0].quantization == spanning(dtype)


def test_mean_then_requantize_declines_equal_scales():
    g = RandomGraph(dtype="INT8")
    model = g.model(mean(g, [1, 2]))
    assert_declines(model, "mean-then-requantize", "does not change", allow_lossy=True)


def arg_max(rng, shape, axis, dtype="FLOAT32"):
    g = RandomGraph(rng, dtype)
    return g.model(*inferred(g, "ARG_MAX", [g.data(shape), [axis]], dtype="INT32", output_type=2))


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT8", "INT32"])
@pytest.mark.parametrize("seed", range(5))
def test_the_indices_stay_the_same(runtime, seed, dtype):
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice([-1, 3])), *rng.integers(2, 7, rng.integers(4)).tolist()]
    assert_fires(
        runtime,
        arg_max(rng, shape, int(rng.choice([-1, len(shape) - 1])), dtype),
        "arg-max-off-channels",
    )


def test_another_axis_is_left_alone():
    assert_declines(arg_max(None, [2, 3, 5], 1), "arg-max-off-channels", "not the last")


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [[1, 6, 5, 21], [3, 4, 2], [2, 7]])
def test_the_gpu_finds_the_greatest_of_negative_values(runtime, shape):
    rng = np.random.default_rng(0)
    inputs = {"input_1": rng.uniform(-2, -1, shape).astype(np.float32)}
    result = assert_fires(runtime, arg_max(rng, shape, -1), "arg-max-off-channels")
    assert result.report.forecast.cpu_ops == 0
    result.verify(runtime, gpu=True, inputs=inputs)


@fires("mean-to-average-pool")
def test_mean_of_an_image(g):
    return mean(g, [1, 2])


@fires("mean-then-requantize", gpu=False, allow_lossy=True, skip_rule="quantized-to-float")
def test_mean_with_a_scale_of_its_own(g):
    inputs = [g.data([1, 3, 3, 4], "INT8", -2, 2), g.ints([1, 2])]
    return g.result("MEAN", inputs, [1, 4], "INT8", span=(-1.5, 1))


test_the_rule_declines = declines_ops(
    ("plain-cumsum", "already", "CUMSUM", [IMAGE, 1], IMAGE, {}),
    ("cumsum-by-doubling", "not INT32", "CUMSUM", [IMAGE, 1], IMAGE, {}),
    ("pad-top-k", RESIZABLE, "TOPK_V2", [(2, -1), 1], [2, 1], {}),
    ("arg-min-to-arg-max", "out of range", "ARG_MIN", [MATRIX, 2], [4], {}),
    ("arg-max-off-channels", "not the last", "ARG_MAX", [MATRIX, 0], [2], {}),
    ("mean-to-average-pool", "axes 1 and 2", "MEAN", [IMAGE, [1, 3]], [1, 4], {}),
)  # fmt: skip


test_the_lossy_rule_declines = declines_ops(
    ("mean-then-requantize", "does not change", "MEAN", [IMAGE, [1, 2]], [1, 2], {}),
    allow_lossy=True,
)  # fmt: skip


def top_two(g, source):
    shape = (*source.shape[:-1], 2)
    return g.writing(
        "TOPK_V2", [source, g.ints(2)], [g.like(source, shape), g.tensor(shape, "INT32")]
    )


@fires("top-k-at-rank-2", gpu=False)
def test_the_top_of_a_quantized_vector(g):
    return top_two(g, g.fed(g.rng.permutation(8) * 9, "INT8"))


@declines("top-k-at-rank-2", "not a vector")
def test_the_top_of_a_matrix_stays(g):
    return top_two(g, g.data([2, 8]))


def test_a_sum_that_no_rule_mends_is_explained():
    g = RandomGraph()
    model = g.model(g.op("CUMSUM", [g.input([1, 8], "INT32"), g.ints(1)]))
    result = rewritten(model, rewrite=True, skip_rule="cumsum-by-doubling")
    assert "rule cumsum-in-float declines" in " ".join(result.report.render().split())
