"""LiteRT may let an op overwrite, through a RESHAPE, a tensor that another op still needs."""

import pytest

from tests.graphs import RandomGraph
from tests.rewrites.harness import (
    rewritten,
)


def forked(dtype, producer):
    """The ADD by a full constant is rewritten between RESHAPEs, and ABS shares its input."""
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    source = g.data([6, 8], dtype)
    shared = g.op("MAXIMUM", [source, g.weights([], dtype, like=source)])
    shared = g.op(producer, [shared, g.weights([], dtype, like=source)])
    lifted = g.op("ADD", [shared, g.weights([6, 8], dtype)])
    return g.model(g.op("ABS", [lifted]), g.op("ABS", [shared]))


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT8", "INT32"])
def test_a_second_reader_keeps_its_values(runtime, dtype):
    result = rewritten(forked(dtype, "MUL"), rule="elementwise-at-rank-4")
    assert "RESHAPE" in result.op_types
    result.verify(runtime)


def test_nothing_is_copied_after_an_op_that_has_memory_of_its_own(runtime):
    result = rewritten(forked("FLOAT32", "MINIMUM"), rule="elementwise-at-rank-4")
    assert result.op_types == ["MAXIMUM", "MINIMUM", "RESHAPE", "ADD", "RESHAPE", "ABS", "ABS"]
    result.verify(runtime)
