"""A sample of the sweep of whole graphs, which scripts/sweep_graphs.py runs at length."""

import pytest

from tests.graphs.whole import whole_graph
from tests.hardware.litert.whole_graphs import RIGHT, trials


@pytest.mark.accelerator
# Each of these graphs was once wrong after --rewrite, with no hazard.
@pytest.mark.parametrize("seed", ["a-2", "a-11", "a-73", "a-75", "a-118", "b-12", "b-143", "c-2"])
def test_a_rewritten_graph_has_no_hazard_and_is_right(runtime, seed):
    found = trials(whole_graph(seed), runtime, runtime, stages=["after"])
    assert [(trial.hazards, trial.result) for trial in found] == [(set(), RIGHT)] * 2
