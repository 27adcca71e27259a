import numpy as np
import pytest

import tflite_tac
from tests.rewrites.harness import assert_declines, assert_fires, assert_reaches_gpu, seeded
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes

CASES = [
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


@pytest.mark.parametrize(("rule", "op_type", "divisor"), CASES)
def test_the_results_stay_the_same(runtime, rule, op_type, divisor):
    for rng in seeded(4):
        model, inputs = summed(rng, op_type, divisor)
        assert_fires(runtime, model, rule, inputs=inputs)


@pytest.mark.accelerator
@pytest.mark.parametrize(("rule", "op_type", "divisor"), CASES)
def test_the_gpu_no_longer_gives_nan(runtime, rule, op_type, divisor):
    for rng in seeded(3):
        model, inputs = summed(rng, op_type, divisor)
        assert "infinite-channels" in {
            h.kind for h in tflite_tac.inspect(model_bytes(model)).hazards
        }
        assert rule in assert_reaches_gpu(runtime, model, inputs=inputs).rules


def test_the_rules_decline():
    model, _ = summed(np.random.default_rng(0), "DIV", "input", divisor_shape=[1, 1])
    assert_declines(model, "compute-flattened", "an operand is broadcast")
    assert_declines(model, "div-to-mul", "not a plain constant")
