"""Whole numbers that a graph works out in floats."""

import numpy as np

from tests.graphs import RandomGraph
from tests.rewrites.cases import declines, fires
from tests.rewrites.harness import assert_fires

RULE = "index-in-int32"


def cast(g, tensor, dtype):
    return g.op("CAST", [tensor], dtype=dtype)


def positions(g, count):
    """All of them, in a form that shows their range."""
    return g.op("FLOOR_MOD", [g.fed(np.arange(count)[None]), g.ints(count)])


@fires(RULE)
def test_a_box_from_its_place_among_all_scores(g):
    classes = g.pick(3, 46, 80)
    _, places = g.writing(
        "TOPK_V2",
        [g.data([1, 8 * classes]), g.ints(4)],
        [g.tensor([1, 4]), g.tensor([1, 4], "INT32")],
    )
    quotient = g.op("MUL", [cast(g, places, "FLOAT32"), g.constant(1 / classes)])
    return g.op("GATHER", [g.data([8, 4]), cast(g, quotient, "INT64")], [1, 4, 4])


@fires(RULE)
def test_a_floored_quotient(g):
    source = cast(g, g.fed(g.rng.integers(-9000, 9000, [1, 16])), "FLOAT32")
    quotient = g.op("DIV", [source, g.constant(g.number(2, 90))])
    return cast(g, g.op("FLOOR", [quotient]), "INT32")


def test_a_product_that_falls_short_keeps_its_result(runtime):
    """In FLOAT32, 41 * (1 / 41) is less than 1."""
    assert np.float32(41) * np.float32(1 / 41) < 1
    g = RandomGraph()
    product = g.op("MUL", [cast(g, positions(g, 4100), "FLOAT32"), g.constant(1 / 41)])
    assert_fires(runtime, g.model(cast(g, product, "INT32")), RULE, inputs=g.given)


@declines(RULE, "not computed from whole numbers")
def test_a_true_fraction_stays(g):
    return cast(g, g.op("MUL", [g.data([1, 9]), g.constant(0.25)]), "INT32")
