"""Proven ranges hold what LiteRT computes, and are tight enough to be of use."""

import math

import numpy as np
import pytest

import tflite_tac
from tflite_tac.analysis.ranges import ANY_VALUE, Range, Ranges
from tflite_tac.graph import Activation
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes

UNARY = ["ABS", "NEG", "SQUARE", "TANH", "LOGISTIC", "RELU", "RELU6", "EXP", "SQRT", "RSQRT", "SIN"]
BINARY = ["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_MOD"]


@pytest.mark.parametrize("seed", range(12))
def test_every_value_lies_in_its_range(seed, runtime):
    rng, g = np.random.default_rng(seed), GraphBuilder()
    x = g.input([8, 32], name="x")
    pool = [x, g.op("TANH", [x])]
    for _ in range(40):
        first, second = (pool[at] for at in rng.integers(len(pool), size=2))
        if rng.random() < 0.5:
            pool.append(g.op(str(rng.choice(UNARY)), [first]))
        else:
            second = g.constant(rng.normal(size=32) * 3) if rng.random() < 0.5 else second
            pool.append(g.op(str(rng.choice(BINARY)), [first, second]))
    model = g.model(*pool[1:])
    with runtime.load_cpu(model_bytes(model), xnnpack=False) as loaded:
        outputs = loaded.run({"x": rng.normal(size=(8, 32)).astype("f4") * 4})
    ranges = Ranges(model.subgraphs[0].producer)
    is_sound = np.full((8, 32), True)
    for tensor in pool[1:]:
        low, high = ranges.of(tensor)
        values = outputs[tensor.name][is_sound & (np.abs(outputs[tensor.name]) < 1e30)]
        is_sound = is_sound & ~np.isnan(outputs[tensor.name])
        assert (values >= low - 1e-5 * (1 + abs(low))).all(), tensor
        assert (values <= high + 1e-5 * (1 + abs(high))).all(), tensor
    assert sum(ranges.of(tensor) != ANY_VALUE for tensor in pool) > 10


def test_ranges_follow_arithmetic_and_fused_activations():
    g = GraphBuilder()
    x = g.input([1, 4])
    shifted = g.op("ADD", [g.op("MUL", [g.op("TANH", [x]), g.constant(3)]), g.constant(1)])
    clamped = g.op("SUB", [x, x], fused_activation_function=Activation.RELU6)
    square = g.op("MUL", [x, x])
    ranges = Ranges(g.subgraph().producer)
    assert list(map(ranges.of, (x, shifted, clamped, square))) == [
        ANY_VALUE,
        (-2, 4),
        (0, 6),
        (0, math.inf),
    ]


def test_an_integer_that_may_overflow_has_its_types_range():
    g = GraphBuilder()
    small = g.op("CAST", [g.input([4], "UINT8")], dtype="INT32")
    fits, wraps = (g.op("MUL", [small, g.ints(factor)]) for factor in (1000, 2**24))
    ranges = Ranges(g.subgraph().producer)
    assert (ranges.of(fits), ranges.of(wraps)) == ((0, 255_000), (-(2**31), 2**31 - 1))


def test_a_measured_range_takes_the_place_of_a_proven_one():
    g = GraphBuilder()
    x = g.input([1, 4])
    square = g.op("SQUARE", [x])
    assert Ranges(g.subgraph().producer, {x: Range(-3, 2)}).of(square) == (0, 9)


@pytest.mark.parametrize(("before", "kinds"), [("SOFTMAX", []), ("TANH", ["pow-negative-base"])])
def test_a_hazard_asks_the_same_analysis(before, kinds):
    g = GraphBuilder()
    base = g.op(before, [g.input([1, 8])], **({"beta": 1.0} if before == "SOFTMAX" else {}))
    report = tflite_tac.inspect(model_bytes(g.model(g.op("POW", [base, g.constant(4)]))))
    assert [hazard.kind for hazard in report.hazards] == kinds
