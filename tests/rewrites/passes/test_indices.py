"""INT64 index arithmetic, done in INT32."""

import pytest

import tflite_tac
from tests.graphs import RandomGraph
from tests.rewrites.harness import assert_reaches_gpu, rewritten, seeded


def sampler(rng, factor=None):
    """As in grid_sample: a float position is clamped as INT64, and flattened to one index."""
    g = RandomGraph(rng)
    size = g.number(3, 9)

    def long(value):
        return g.constant(value, "INT64")

    def coordinate():
        floats = g.op("MUL", [g.data([1, 6]), g.constant(2.0 * size)])
        whole = g.op("CAST", [floats], dtype="INT64")
        if factor:
            return g.op("FLOOR_MOD", [g.op("MUL", [whole, long(factor)]), long(size)])
        return g.op("MINIMUM", [g.op("MAXIMUM", [whole, long(0)]), long(size - 1)])

    index = g.op("ADD", [g.op("MUL", [coordinate(), long(size)]), coordinate()])
    return g.model(g.op("GATHER", [g.data([size * size, 4]), index], [1, 6, 4]))


@pytest.mark.accelerator
def test_a_sampler_reaches_the_gpu(runtime):
    for rng in seeded(3):
        assert "int32-indices" in assert_reaches_gpu(runtime, sampler(rng)).rules


def test_a_hash_that_needs_64_bits_keeps_them(runtime):
    result = rewritten(sampler(0, factor=2654435761), rewrite=True)
    assert any(op.type == "MUL" and op.outputs[0].dtype == "INT64" for op in result.subgraph.ops)
    result.verify(runtime)


def test_a_pass_can_be_skipped_but_not_forced():
    assert "int32-indices" in rewritten(sampler(0), rewrite=True).rules
    skipped = rewritten(sampler(0), rewrite=True, skip_rule="int32-indices")
    assert "int32-indices" not in skipped.rules
    with pytest.raises(tflite_tac.UsageError, match="is a pass"):
        rewritten(sampler(0), rule="int32-indices")
