"""LiteRT may let an op overwrite, through a RESHAPE, a tensor that another op still needs."""

import numpy as np
import pytest

from tests.rewrites.harness import rewritten
from tests.rewrites.ways_out.draw import Draw


def forked(kind, producer):
    """The ADD by a full constant is rewritten between RESHAPEs, and ABS shares its input."""
    draw = Draw(np.random.default_rng(0))
    source = draw.data([6, 8], kind)
    shared = draw.op("MAXIMUM", [source, draw.weights([], kind, like=source)])
    shared = draw.op(producer, [shared, draw.weights([], kind, like=source)])
    lifted = draw.op("ADD", [shared, draw.weights([6, 8], kind)])
    return draw.finish([draw.op("ABS", [lifted]), draw.op("ABS", [shared])])


@pytest.mark.parametrize("kind", ["FLOAT32", "qINT8", "INT32"])
def test_a_second_reader_keeps_its_values(runtime, kind):
    result = rewritten(forked(kind, "MUL"), rule="elementwise-at-rank-4")
    assert "RESHAPE" in result.op_types
    result.verify(runtime)


def test_nothing_is_copied_after_an_op_that_has_memory_of_its_own(runtime):
    result = rewritten(forked("FLOAT32", "MINIMUM"), rule="elementwise-at-rank-4")
    assert result.op_types == ["MAXIMUM", "MINIMUM", "RESHAPE", "ADD", "RESHAPE", "ABS", "ABS"]
    result.verify(runtime)
