"""A sample of the sweep of whole graphs, which scripts/sweep_graphs.py runs at length."""

import pytest

import tflite_tac
from tests.graphs import several
from tests.graphs.whole import whole_graph
from tests.hardware.litert.whole_graphs import RIGHT, trials
from tflite_tac.serde.new_model import model_bytes


@pytest.mark.accelerator
# Each of these graphs was once wrong after --rewrite, with no hazard.
@pytest.mark.parametrize(
    "seed", ["a-2", "a-11", "a-73", "a-75", "a-118", "b-12", "b-143", "c-2", "held-614"]
)
def test_a_rewritten_graph_has_no_hazard_and_is_right(runtime, seed):
    found = trials(whole_graph(seed), runtime, runtime, stages=["after"])
    assert [(trial.hazards, trial.result) for trial in found] == [(set(), RIGHT)] * 2


def test_added_channels_are_followed_past_a_computed_alpha():
    case = several(lambda g: [g("LOG", [g("PRELU", ["f 1x2x1x2", "f 1x1x2"])])])
    report = tflite_tac.inspect(model_bytes(case.model), profile="tflite-classic")
    assert report.forecast.cpu_ops == 0
    assert "infinite-channels" not in [hazard.kind for hazard in report.hazards]
