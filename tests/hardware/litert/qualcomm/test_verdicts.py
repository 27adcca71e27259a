"""The NPU's rule book against what `make npu-sweep` recorded of Qualcomm's compiler."""

from collections import Counter
from functools import cache

import pytest

from tests.hardware.litert.qualcomm import cases, differential
from tests.hardware.litert.qualcomm.examples import CURABLE, EXAMPLES, SHIELDED, VARIANTS
from tflite_tac.hardware.litert.qualcomm.book import QUALCOMM

recorded = cache(differential.recorded)


def result_of(name):
    model, observed = recorded()[name]
    return differential.compared(differential.forecast(model), observed)


def test_the_forecast_agrees_with_the_recorded_sweep():
    counts = Counter(map(result_of, recorded()))
    assert counts.total() > 1000
    assert counts["placement differs"] <= 0.02 * counts.total()
    assert counts["not partitioned, missed"] == 0
    assert counts["does not compile, missed"] + counts["wrong, missed"] <= 0.01 * counts.total()
    # A hazard covers the whole region in which some graphs go wrong, so it has sound ones too.
    false_alarms = counts["compiles, falsely reported"] + counts["right, falsely reported"]
    assert false_alarms <= 0.04 * counts.total()


def test_the_record_has_graphs_with_several_partitions():
    assert sum((observed.partitions or 0) > 1 for _, observed in recorded().values()) > 50


def test_every_hazard_that_was_run_has_examples():
    own = {rule.name for rule in QUALCOMM.hazards if rule.name.startswith("npu-")}
    assert own - {"npu-resizable", "npu-dropped-initializer"} == set(EXAMPLES)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_hazard_is_reported_where_the_npu_goes_wrong(kind):
    assert kind in differential.forecast(recorded()[f"harmful {kind}"][0]).remarks
    assert result_of(f"harmful {kind}").endswith(", reported")
    assert result_of(f"harmless {kind}") == "right"


def test_a_bare_initializer_is_lost():
    model, _ = recorded()["harmful initializer"]
    assert differential.forecast(model).remarks.startswith("npu-dropped-initializer")
    assert result_of("harmful initializer") == "does not compile, reported"


@pytest.mark.parametrize("name", VARIANTS)
def test_other_forms_of_a_fault_are_reported_too(name):
    assert result_of(f"harmful {name}").endswith(", reported")


@pytest.mark.parametrize("name", CURABLE | SHIELDED)
def test_optimize_gives_the_ops_that_were_right_in_the_simulator(name):
    model, observed = recorded()[f"optimized {name}"]
    assert (observed.compiles, observed.wrong) == (True, False)
    assert (observed.cpu_ops > 0) == (name in SHIELDED)
    now = cases.optimized((CURABLE | SHIELDED)[name]).model
    assert differential.compared(differential.forecast(now), observed) == "right"
    assert types(now) == types(model)


def types(model):
    return [{op.type for op in subgraph.ops} for subgraph in model.subgraphs]
