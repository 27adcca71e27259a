"""The rules that take an op out of a form that the GPU refuses or gets wrong."""

import numpy as np
import pytest

from tests.rewrites.harness import assert_fires, assert_reaches_gpu, rewritten, seeded
from tests.rewrites.ways_out import elementwise, layers, layout  # noqa: F401 (they fill CASES)
from tests.rewrites.ways_out.draw import CASES, LOSSY, Draw
from tflite_tac.verification.inputs import sample_inputs


def drawn(name, rng):
    """The model, and the options with which to rewrite and run it."""
    rule, make = CASES[name]
    draw = Draw(rng)
    model = draw.finish(make(draw))
    options = {"allow_lossy": True, "tolerance": 1e-5} if rule in LOSSY else {}
    if draw.given:
        named = {tensor.name: tensor for tensor in draw.inputs}
        options["inputs"] = sample_inputs(model.subgraphs[0], named, "signed", rng) | draw.given
    return model, options


@pytest.mark.parametrize("name", CASES)
def test_the_rule_keeps_the_results(runtime, name):
    for rng in seeded(6):
        model, options = drawn(name, rng)
        assert_fires(runtime, model, CASES[name][0], **options)


@pytest.mark.accelerator
@pytest.mark.parametrize("name", CASES)
def test_the_gpu_runs_the_rewritten_model_rightly(runtime, name):
    for rng in seeded(2):
        model, options = drawn(name, rng)
        assert_reaches_gpu(runtime, model, **options)


def test_a_dilated_convolution_with_the_usual_margins_is_one_op():
    draw = Draw(np.random.default_rng(0))
    batches = layout.to_batches(draw, draw.data([-1, 7, 8, 3]), [2, 2], [(2, 3), (2, 2)])
    result = layers.convolution(draw, "CONV_2D", batches, draw.weights([4, 3, 3, 3]), padding=1)
    model = draw.finish(layout.from_batches(draw, result, [2, 2], [(0, 1), (0, 0)]))
    assert rewritten(model, rewrite=True).op_types == ["CONV_2D"]


def test_a_lookup_of_everything_in_order_is_a_reshape():
    draw = Draw(np.random.default_rng(0))
    indices = draw.ints(np.arange(6).reshape(1, 6, 1))
    model = draw.finish(draw.op("GATHER_ND", [draw.data([6]), indices], [1, 6]))
    assert rewritten(model, rewrite=True).op_types == ["RESHAPE"]


def test_float16_weights_stay_half_size():
    draw = Draw(np.random.default_rng(0))
    inputs = [draw.weights([3, 4], "FLOAT16"), draw.data([4, 5])]
    result = rewritten(draw.finish(draw.op("BATCH_MATMUL", inputs, [3, 5])), rewrite=True)
    weights = [t for t in result.subgraph.tensors if t.is_constant and "FLOAT" in t.dtype]
    assert [(tensor.dtype, tensor.shape) for tensor in weights] == [("FLOAT16", (4, 3))]


@pytest.mark.parametrize("op_type", ["SUB", "NOT_EQUAL"])
def test_a_tensor_against_itself_still_shows_nan_and_infinity(runtime, op_type):
    draw = Draw(np.random.default_rng(0))
    source = draw.indices([1, np.nan, np.inf, -2], "FLOAT32")
    result = draw.result(op_type, [source, source], [4], "FLOAT32" if op_type == "SUB" else "BOOL")
    assert_fires(runtime, draw.finish(result), "separate-operands", inputs=draw.given)


def test_top_k_never_picks_its_padding(runtime):
    draw = Draw(np.random.default_rng(0))
    source = draw.indices([[-np.inf, 2, -np.inf, -np.inf, -np.inf]], "FLOAT32")
    outputs = [draw.tensor([1, 5], dtype) for dtype in ("FLOAT32", "INT32")]
    draw.add("TOPK_V2", [source, draw.ints(5)], outputs)
    assert_fires(runtime, draw.finish(outputs), "pad-top-k", inputs=draw.given)


@pytest.mark.parametrize(
    ("kind", "values"), [("INT32", [5, -(2**31), 2**31 - 1, -(2**31)]), ("FLOAT32", [3, 0, 1, 0])]
)
def test_arg_min_keeps_extremes_and_the_first_of_a_tie(runtime, kind, values):
    draw = Draw(np.random.default_rng(0))
    inputs = [draw.indices([values], kind), draw.ints(-1)]
    model = draw.finish(draw.result("ARG_MIN", inputs, [1], "INT32", output_type=2))
    assert_fires(runtime, model, "arg-min-to-arg-max", inputs=draw.given)
