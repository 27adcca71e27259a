"""Which rules a run may use, from the hardware's lists and the user's flags."""

import pytest

import tflite_tac
from tests.fixtures import litert_schema as litert
from tests.fixtures.models import chain, dense
from tests.rewrites.harness import (
    rewritten,
)
from tflite_tac.graph.builder import GraphBuilder


def test_a_forced_rule_needs_no_gain_and_brings_no_other():
    g = GraphBuilder()
    x = g.op("ADD_N", [g.input([1, 8])] * 3)
    model = g.model(g.op("SQUEEZE", [x], [8]))
    assert rewritten(model, rule="Squeeze_To_Reshape", devices="cpu").op_types == [
        "ADD_N",
        "RESHAPE",
    ]


def test_a_skipped_rule_is_never_applied():
    assert "SQUEEZE" in rewritten(dense(), rewrite=True, skip_rule="squeeze-to-reshape").op_types


@pytest.mark.parametrize(
    ("names", "expected"), [("[]", set()), ("['squeeze-to-reshape']", {"squeeze-to-reshape"})]
)
def test_hardware_names_its_rules(names, expected, tmp_path):
    profile = tmp_path / "profile.toml"
    profile.write_text(f"hardware.GPU.rewrites = {names}")
    assert rewritten(dense(), rewrite=True, profile=profile).rules == expected


def test_a_lossy_rule_needs_leave_and_is_marked(declare):
    declare("rough", lambda op, build: build.op("RELU_N1_TO_1", op.inputs, [1, 8]), lossy=True)
    with pytest.raises(tflite_tac.UsageError, match="needs --allow-lossy"):
        rewritten(chain("g", 8), rule="rough")

    result = rewritten(chain("g", 8), rule="rough", allow_lossy=True)
    assert [step.lossy for step in result.report.rewrites] == [True]
    again = tflite_tac.annotate(result.after).to_bytes()
    assert b'"lossy":true' in dict(litert.metadata(again))[b"TAC_PROVENANCE"]
