"""Enforced models on the classic GPU delegate."""

import tflite_tac
from tests.enforcing.graphs import small
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes


def enforce(data, **options):
    options |= {"enforce_plan": True, "strategy": "greedy", "profile": "tflite-classic"}
    return tflite_tac.annotate(data, **options).to_bytes()


def test_it_takes_a_called_partition_and_skips_a_cpu_only_one(classic):
    """It logs nothing for either. But OpenGL has no shader for SPLIT, so a
    model fails to load exactly if the delegate takes that op."""
    g = GraphBuilder()
    halves = [g.tensor([1, 4, 4, 4], name=name) for name in ("witness", "other")]
    g.add("SPLIT", [g.ints(3), g.input([1, 4, 4, 8])], halves, num_splits=2)
    x = g.op("ADD_N", [*halves, halves[0]])
    data = model_bytes(g.model(g.op("SIN", [g.op("TANH", [x])])))
    assert classic.load(data).loads
    assert not classic.load(enforce(data)).loads
    assert classic.load(enforce(data, pin={"witness|sin|tanh": "CPU"})).loads


def test_a_warning_says_that_results_are_unchecked():
    data, options = model_bytes(small("gcgg")), {"enforce_plan": True, "strategy": "greedy"}
    assert "classic" in str(
        tflite_tac.annotate(data, profile="tflite-classic", **options).report.warnings
    )
    assert "classic" not in str(tflite_tac.annotate(data, **options).report.warnings)
