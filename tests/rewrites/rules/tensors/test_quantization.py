"""Quantized regions that run in float."""

import numpy as np
import pytest

import tflite_tac
from tests import corpus
from tests.graphs import STRIDE_1, RandomGraph
from tests.graphs.generator import LIMITS
from tests.rewrites.cases import (
    MATRIX,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    rewritten,
    seeded,
)
from tflite_tac.errors import UsageError
from tflite_tac.graph import (
    Activation,
    Quantization,
    Tensor,
)
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.verify import verify_in

RULE = "quantized-to-float"


each_type = pytest.mark.parametrize("dtype", LIMITS)


def in_float(runtime, model, **options):
    result = assert_fires(runtime, model, RULE, allow_lossy=True, **options)
    assert all(rewrite.lossy for rewrite in result.report.rewrites if rewrite.rule == RULE)
    assert_only_edges_convert(result.subgraph)
    return result


def assert_only_edges_convert(subgraph):
    ends = {*subgraph.inputs, *subgraph.outputs}
    for op in subgraph.ops:
        for tensor in op.tensors:
            if tensor.is_quantized:
                assert op.type in ("QUANTIZE", "DEQUANTIZE"), subgraph.ops
                assert tensor.is_constant or tensor in ends, subgraph.ops


def conv(g, source, channels, span=(-4, 4), largest=0.1, **options):
    weights = g.filter([channels, 3, 3, source.shape[3]], 0, largest)
    shape = [*(source.shape_signature or source.shape)[:3], channels]
    inputs = [source, weights, g.bias(source, weights, channels)]
    return g.result("CONV_2D", inputs, shape, span=span, **STRIDE_1, **options)


def network(g, depth):
    """Its weights are large enough to stay quantized from a depth of 16."""
    batch = int(g.rng.choice([-1, 1, 2]))
    image = g.op(
        "RESHAPE", [g.data([batch, 16 * depth]), g.ints([-1, 4, 4, depth])], [batch, 4, 4, depth]
    )
    x = conv(g, image, depth, fused_activation_function=Activation.RELU)
    weights = g.filter([1, 3, 3, depth], 3)
    inputs = [x, weights, g.bias(x, weights, depth)]
    y = g.result(
        "DEPTHWISE_CONV_2D",
        inputs,
        [batch, 4, 4, depth],
        span=(-4, 4),
        depth_multiplier=1,
        **STRIDE_1,
    )
    total = g.result("ADD", [x, y], [batch, 4, 4, depth], span=(-4, 4), pot_scale_int16=False)
    joined = g.op(
        "CONCATENATION", [total, g.op("MAXIMUM", [x, y])], [batch, 4, 4, 2 * depth], axis=-1
    )
    flat = g.op("RESHAPE", [joined, g.ints([-1, 32 * depth])], [batch, 32 * depth])
    weights = g.filter([6, 32 * depth], largest=0.1)
    scores = g.result(
        "FULLY_CONNECTED", [flat, weights, g.bias(flat, weights, 6)], [batch, 6], span=(-4, 4)
    )
    return g.model(g.op("RESHAPE", [scores, g.ints([-1, 2, 3])], [batch, 2, 3]))


@each_type
@pytest.mark.parametrize("depth", [3, 16])
def test_a_network_converts_only_at_its_edges(runtime, dtype, depth):
    for rng in seeded(3):
        ops = in_float(runtime, network(RandomGraph(rng, dtype), depth)).subgraph.ops
        kept = [op for op in ops if op.type == "DEQUANTIZE" and op.inputs[0].is_constant]
        assert len(kept) == (2 if depth == 16 else 0)


@each_type
def test_ops_over_shapes_and_axes(runtime, dtype):
    for rng in seeded(4):
        g = RandomGraph(rng, dtype)
        shape = g.shape(rng.integers(1, 5))
        axis = int(rng.integers(len(shape)))
        axes = g.ints([g.either_end(axis, len(shape))])
        reduced = shape[:axis] + shape[axis + 1 :]
        x, y = g.data(shape), g.data(shape[-1:], g.dtype, -1, 3)
        model = g.model(
            g.result("MUL", [x, y], shape, span=(-3, 3)),
            g.result("SUB", [x, y], shape, span=(-3, 3), pot_scale_int16=False),
            g.result("MEAN", [x, axes], reduced),
            g.result("REDUCE_MAX", [x, axes], reduced),
            g.result("LEAKY_RELU", [x], shape, alpha=0.25),
            g.result("RELU6", [x], shape, span=(0, 6)),
            g.result("ARG_MAX", [x, axes], reduced, "INT32", output_type=2)
            if dtype != "INT16"
            else g.op("ABS", [x]),
        )
        in_float(runtime, model, tolerance=0.03)


@each_type
def test_other_layers(runtime, dtype):
    for rng in seeded(3):
        g = RandomGraph(rng, dtype)
        image, weights = g.data([1, 3, 3, 4]), g.filter([5, 2, 2, 4], 0)
        inputs = [g.ints([1, 6, 6, 5]), weights, image, g.bias(image, weights, 5)]
        outputs = [g.result("TRANSPOSE_CONV", inputs, [1, 6, 6, 5], stride_h=2, stride_w=2)]
        weights = g.filter([1, 3, 3, 8], 3)
        inputs = [image, weights, g.bias(image, weights, 8)]
        outputs.append(
            g.result("DEPTHWISE_CONV_2D", inputs, [1, 3, 3, 8], depth_multiplier=2, **STRIDE_1)
        )
        for depth in (4, 40) if dtype == "INT8" else ():
            rows = g.shape(rng.integers(1, 4))
            inputs = [g.data([*rows, depth]), g.filter([30, depth], largest=0.1)]
            outputs.append(g.result("BATCH_MATMUL", inputs, [*rows, 30], adj_y=True))
        in_float(runtime, g.model(*outputs))


@pytest.mark.parametrize(
    ("span", "clamp"), [((0, 6), ["RELU6"]), ((-1, 0.5), ["MAXIMUM", "MINIMUM"])]
)
def test_a_clamp_that_only_the_range_gave_is_kept(runtime, span, clamp):
    g = RandomGraph(dtype="UINT8")
    clamped = conv(g, g.data([1, 6, 6, 8]), 4, span, largest=1)
    result = in_float(runtime, g.model(conv(g, clamped, 4, span=(-8, 8))))
    assert result.op_types == ["DEQUANTIZE", "CONV_2D", *clamp, "CONV_2D", "QUANTIZE"]


def test_no_clamp_follows_an_activation_that_does_it_already(runtime):
    g = RandomGraph(dtype="INT8")
    x = conv(g, g.data([1, 4, 4, 3]), 4, (0, 6), 1, fused_activation_function=Activation.RELU6)
    x = g.op("MAX_POOL_2D", [x], filter_height=2, filter_width=2, **STRIDE_1)
    result = in_float(runtime, g.model(conv(g, x, 2)))
    assert result.op_types == ["DEQUANTIZE", "CONV_2D", "MAX_POOL_2D", "CONV_2D", "QUANTIZE"]


@pytest.mark.parametrize(
    ("op_type", "span"), [("EXP", (-99, 99)), ("RSQRT", (0, 4)), ("LOG", (0, 4))]
)
def test_a_result_that_overflows_saturates(runtime, op_type, span):
    g = RandomGraph(dtype="INT8")
    in_float(
        runtime,
        g.model(g.result(op_type, [g.data([1024], g.dtype, *span)], [1024])),
        tolerance=0.01,
    )


def test_int4_weights(runtime):
    g = RandomGraph(dtype="INT8")
    packed = memoryview(g.rng.integers(0, 256, 16, np.uint8).tobytes())
    weights = Tensor("w", "INT4", (4, 8), quantization=Quantization((0.05,), (0,)), data=packed)
    source = g.data([2, 8])
    inputs = [source, weights, g.bias(source, weights, 4)]
    in_float(runtime, g.model(g.result("FULLY_CONNECTED", inputs, [2, 4], version=10)))


def rounded(g, source):
    """As quantization-aware training leaves it."""
    return g.result(
        "DEQUANTIZE", [g.result("QUANTIZE", [source], source.shape)], source.shape, "FLOAT32"
    )


def test_a_models_own_pair_stays():
    g = RandomGraph(dtype="INT8")
    model = g.model(g.op("TANH", [rounded(g, g.op("SIN", [g.input([1, 64, 64, 16])]))]))
    for profile in ("litert", "tflite-classic", "tac"):
        assert not rewritten(model, rewrite=True, allow_lossy=True, profile=profile).rules
    for rule in (RULE, "join-float-regions"):
        assert_declines(model, rule, "fits no op", allow_lossy=True)


def test_a_pair_that_the_gpu_refuses_becomes_a_clamp(runtime):
    g = RandomGraph(dtype="INT16")
    model = g.model(g.op("TANH", [rounded(g, g.op("EXP", [g.input([1, 64])]))]))
    result = rewritten(model, rewrite=True, allow_lossy=True)
    assert result.op_types == ["EXP", "MINIMUM", "TANH"]
    result.verify(runtime, tolerance=1e-4)


def test_a_model_with_float_ends_loses_every_conversion(runtime):
    g = RandomGraph(dtype="INT16")
    x = conv(g, g.result("QUANTIZE", [g.input([1, 4, 4, 3])], [1, 4, 4, 3]), 4)
    model = g.model(g.result("DEQUANTIZE", [x], x.shape, "FLOAT32"))
    result = rewritten(model, rewrite=True, allow_lossy=True)
    assert result.report.forecast.cpu_ops == 0
    assert not any(tensor.is_quantized for op in result.subgraph.ops for tensor in op.tensors)
    result.verify(runtime, tolerance=1e-3)


def test_it_needs_allow_lossy():
    model = network(RandomGraph(dtype="INT16"), 3)
    assert RULE not in rewritten(model, rewrite=True).rules
    with pytest.raises(UsageError, match="--allow-lossy"):
        rewritten(model, rule=RULE)


def test_it_declines_floats_and_plain_integers():
    g = RandomGraph(dtype="FLOAT32")
    model = g.model(g.op("ABS", [g.input([4], "INT16")]), g.op("ABS", [g.data([4])]))
    assert_declines(model, RULE, "no quantized tensor", allow_lossy=True)


def test_it_declines_an_output_with_no_scale():
    g = RandomGraph(dtype="INT8")
    output = g.tensor([4], "INT8")
    g.add("MAXIMUM", [g.data([4]), g.data([4])], [output])
    assert_declines(g.model(output), RULE, "no scale", allow_lossy=True)


def test_profile_tac_takes_a_quantized_network_to_the_gpu(runtime):
    result = rewritten(
        network(RandomGraph(dtype="INT8"), 16), rewrite=True, allow_lossy=True, profile="tac"
    )
    assert result.report.forecast.cpu_ops == 0
    assert_only_edges_convert(result.subgraph)
    result.verify(runtime)


def assert_only_edges_stay_on_the_cpu(runtime, model):
    result = rewritten(model, rewrite=True, allow_lossy=True)
    assert (result.report.forecast.cpu_ops, result.report.hazards) == (2, [])
    assert_only_edges_convert(result.subgraph)
    assert rewritten(result.after, rewrite=True, allow_lossy=True).op_types == result.op_types
    return result


@pytest.mark.accelerator
@pytest.mark.parametrize("depth", [3, 16])
def test_int16_on_the_accelerator(runtime, depth):
    result = assert_only_edges_stay_on_the_cpu(runtime, network(RandomGraph(dtype="INT16"), depth))
    result.verify(runtime, gpu=True, tolerance=2e-3)


@pytest.mark.corpus
@pytest.mark.accelerator
def test_dscnn(runtime):
    result = assert_only_edges_stay_on_the_cpu(runtime, corpus.model("dscnn_int16").read_bytes())
    result.verify(runtime, gpu=True, tolerance=2e-3)


@pytest.mark.corpus
@pytest.mark.accelerator
def test_attention(runtime):
    """LiteRT's own INT16 kernel ignores scales for each channel, so numpy is the judge."""
    data = corpus.model("attn_einsum_int16").read_bytes()
    result = assert_only_edges_stay_on_the_cpu(runtime, data)
    product = read_model(data).model.subgraphs[0].ops[1]
    source, weights, output = (np.array(t.quantization.scale) for t in product.tensors)
    values = seeded(1)[0].integers(-9000, 9000, [8, 100, 32, 4], np.int16)
    exact = values.reshape(8, 100, 128) * source @ (product.inputs[1].values() * weights) / output

    with runtime.load_gpu(result.after) as loaded:
        (found,) = loaded.run({"args_0": values}).values()

    assert np.abs(found - exact.clip(*LIMITS["INT16"])).max() < 1


def matmul(dtype, scales):
    g = RandomGraph()
    source = g.input([1, 3, 8], dtype, "x", quantization=Quantization((0.1,), (0,)))
    weights = g.constant(np.ones([8, 4]), "INT8", Quantization(scales, (0,) * len(scales), axis=1))
    return g.model(g.op("BATCH_MATMUL", [source, weights], [1, 3, 4]))


@pytest.mark.accelerator
def test_a_plan_keeps_a_product_off_the_cpu_that_makes_it_zero(runtime):
    result = rewritten(matmul("INT8", (0.01, 0.02, 0.03, 0.04)), enforce_plan=True)
    assert "The GPU is needed" in tflite_tac.inspect(result.before).render()
    with runtime.load_gpu(result.after) as loaded:
        (found,) = loaded.run({"x": np.full([1, 3, 8], 100, "i1")}).values()
    assert found[0, 0].tolist() == [8, 16, 24, 32]


@pytest.mark.parametrize("dtype", ["INT8", "INT16"])
@pytest.mark.parametrize("scales", [(0.01,), (0.01, 0.02, 0.03, 0.04)])
def test_a_product_that_the_cpu_makes_zero_is_a_hazard(runtime, dtype, scales):
    model, is_wrong = matmul(dtype, scales), len(scales) > 1
    result = rewritten(model, rule=RULE, allow_lossy=True, devices="CPU")
    for data, is_zero in ((result.before, is_wrong), (result.after, False)):
        kinds = [each.kind for each in tflite_tac.inspect(data, devices="CPU").hazards]
        assert kinds == ["per-channel-matmul"] * is_zero
        with runtime.load_cpu(data) as loaded:
            (found,) = loaded.run({"x": np.full([1, 3, 8], 100, dtype.lower())}).values()
        assert found[0, 0, 0] == (0 if is_zero else 8)
    notes = verify_in(runtime, result.before, result.after).notes
    assert any("itself wrong on the CPU" in note for note in notes) == is_wrong


@each_type
def test_neighbours_in_float_share_one_region(runtime, dtype):
    g = RandomGraph(dtype=dtype)
    model = g.model(conv(g, conv(g, g.data([1, 48, 48, 16]), 32), 32))
    assert "join-float-regions" in in_float(runtime, model).rules


@fires(RULE, gpu=False, allow_lossy=True)
def test_a_quantized_op(g):
    return g("ABS", ["q 2x4"])


@fires("join-float-regions", gpu=False, rewrite=True, allow_lossy=True)
def test_two_ops_that_the_gpu_takes_only_in_float(g):
    g.dtype = "INT16"
    return conv(g, conv(g, g.data([1, 48, 48, 16]), 32), 32)


test_the_lossy_rule_declines = declines_ops(
    ("quantized-to-float", "no quantized tensor", "ABS", [MATRIX], MATRIX, {}),
    ("join-float-regions", "fits no op", "DEQUANTIZE", [("INT8", 2)], [2], {}),
    allow_lossy=True,
)  # fmt: skip
