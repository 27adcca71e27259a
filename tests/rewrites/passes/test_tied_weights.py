"""A table that is split, and that the last layer reads too, is stored once."""

import pytest

from tests.graphs import RandomGraph
from tests.rewrites.harness import rewritten


@pytest.mark.parametrize("is_tied", [True, False])
def test_only_tied_weights_are_shared(is_tied, runtime):
    g = RandomGraph()
    table = g.weights([512, 64])
    rows = g.op("GATHER", [table, g.fed([511, 0, 7])], [3, 64])
    inputs = [g.op("TANH", [rows]), table if is_tied else g.weights([512, 64]), g.weights([512])]
    result = rewritten(g.model(g.op("FULLY_CONNECTED", inputs, [3, 512])), rule="split-large-table")

    assert ("share-split-table" in result.rules) == is_tied
    assert len(result.after) < 1.05 * len(result.before)
    result.verify(runtime)
