"""What the driver keeps, drops and preserves."""

from dataclasses import replace

import numpy as np
import pytest

import tflite_tac
from tests.fixtures import litert_schema as litert
from tests.fixtures.models import chain, dense
from tests.rewrites.harness import rewritten, seeded
from tests.rewrites.test_ways_out import CASES, drawn
from tflite_tac.graph import Op
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.hardware.target import resolve_target
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.rewrites.passes.legalize import subgraph_passes
from tflite_tac.rewrites.rule import Rule, rule
from tflite_tac.rewrites.rules import RULES
from tflite_tac.rewrites.selection import select_rules
from tflite_tac.serde.new_model import model_bytes


def test_changes_that_only_pay_together_are_kept(runtime):
    result = rewritten(chain("ggggggcgcggg", 8), rewrite=True)
    effect = result.report.rewrite_effect

    assert (effect.before.cpu_ops, effect.after.cpu_ops) == (6, 0)
    assert sorted(op for step in result.report.rewrites for op in step.ops) == [6, 8]
    result.verify(runtime)


def stuck_behind(g, x):
    """An op that no rule mends, and after it one that is stranded whatever it becomes."""
    y = g.tensor(x.shape)
    g.ops.append(Op("CUSTOM", (x,), (y,), custom_code="Mine"))
    return g.op("ADD_N", [y] * 3)


def test_a_change_that_gains_nothing_is_dropped():
    g = GraphBuilder()
    x = g.op("TANH", [g.op("ADD_N", [g.op("TANH", [g.input([1, 8])])] * 3)])
    result = rewritten(g.model(stuck_behind(g, x)), rewrite=True)

    assert [step.ops for step in result.report.rewrites] == [[1]]
    assert result.op_types[-2:] == ["CUSTOM", "ADD_N"]


def test_a_model_with_nothing_to_gain_keeps_its_graph():
    result = rewritten(chain("ggg"), rewrite=True)
    assert (result.report.rewrites, result.after.endswith(result.before)) == ([], True)
    assert len(result.after) - len(rewritten(chain("ggg")).after) <= 64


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


def test_replacements_inherit_pins():
    result = rewritten(chain("gcg", 8), rewrite=True, pin_type="ADD_N=GPU", pin="g=CPU")
    assert [(op.op, op.device) for op in result.report.subgraphs[0].ops] == [
        ("TANH", "CPU"),
        ("ADD", "GPU"),
        ("ADD", "GPU"),
        ("TANH", "CPU"),
    ]


def test_control_dependencies_follow_their_ops(runtime):
    g = GraphBuilder()
    x = g.input([1, 8])
    model = g.model(g.op("ADD_N", [x] * 3), g.op("TANH", [x]))
    model = replace(model, subgraphs=(replace(model.subgraphs[0], control_edges=((0, 1),)),))
    result = rewritten(model, rewrite=True)

    entry = dict(litert.metadata(result.after))[b"model_control_dependencies"]
    assert (result.op_types, list(entry)) == (["ADD", "ADD", "TANH"], [1, 1, 2, 0, 4, 2, 4])
    result.verify(runtime)


def test_live_tensors_keep_their_indices_and_dead_ones_become_stubs():
    g = GraphBuilder()
    x = g.op("SQUEEZE", [g.input([1, 1, 800], name="x")], [1, 800], name="dead", squeeze_dims=[0])
    x = g.op("SQUEEZE", [x], [800], name="flat", squeeze_dims=[0])
    result = rewritten(g.model(g.op("TANH", [x], name="y")), rewrite=True)

    tensors = litert.unpack(result.after).subgraphs[0].tensors
    assert [(t.name, list(t.shape)) for t in tensors[:4]] == [
        (b"x", [1, 1, 800]),
        (b"unused_1", [1]),
        (b"flat", [800]),
        (b"y", [800]),
    ]
    assert len({tensor.name for tensor in tensors}) == len(tensors)


def test_a_shape_that_the_file_fails_to_mark_as_resizable_is_not_frozen(runtime):
    g = GraphBuilder()
    x = g.op("TANH", [g.input([-1, 1, 8])], [1, 1, 8])
    result = rewritten(g.model(g.op("SQUEEZE", [x], [1, 8], squeeze_dims=[1])), rewrite=True)
    assert not result.rules


def test_a_variable_is_not_read_later_than_it_was():
    g = GraphBuilder()
    state = g.tensor([1, 8], is_variable=True)
    flat = g.op("RESHAPE", [state, g.ints([8])], [8])
    model = g.model(g.op("RESHAPE", [flat, g.ints([2, 4])], [2, 4]))
    assert not rewritten(model, rule="merge-reshapes").rules


def test_inspect_says_which_flags_remove_a_blocker():
    g = GraphBuilder()
    x = g.op("TANH", [g.op("ADD_N", [g.op("TANH", [g.input([1, 8])])] * 3)])
    blockers = tflite_tac.inspect(model_bytes(g.model(stuck_behind(g, x)))).blockers
    assert {b.ops[0]: b.fixed_by for b in blockers} == {1: "--rewrite", 3: ""}


@pytest.fixture
def declare(monkeypatch):
    def add(name, propose, **flags):
        found = Rule(
            name,
            frozenset({"TANH"}),
            propose,
            flags.get("lossy", False),
            flags.get("canonical", False),
        )
        monkeypatch.setitem(RULES, name, found)

    return add


def test_a_rule_that_never_stops_is_capped(declare):
    def twice(op, build):
        return build.op("TANH", [build.op("TANH", op.inputs, [1, 8])], [1, 8])

    declare("for-ever", twice, canonical=True)
    assert rewritten(chain("g", 8), rewrite=True).op_types == ["TANH"]


def test_a_proposal_of_another_shape_is_turned_down(declare):
    declare("wrong", lambda op, build: build.constant(np.zeros(3), "FLOAT32"))
    (warning,) = rewritten(chain("g", 8), rule="wrong").report.warnings
    assert "differs from the stored" in warning


def test_a_lossy_rule_needs_leave_and_is_marked(declare):
    declare("rough", lambda op, build: build.op("RELU_N1_TO_1", op.inputs, [1, 8]), lossy=True)
    with pytest.raises(tflite_tac.UsageError, match="needs --allow-lossy"):
        rewritten(chain("g", 8), rule="rough")

    result = rewritten(chain("g", 8), rule="rough", allow_lossy=True)
    assert [step.lossy for step in result.report.rewrites] == [True]
    again = tflite_tac.annotate(result.after).to_bytes()
    assert b'"lossy":true' in dict(litert.metadata(again))[b"TAC_PROVENANCE"]


def test_a_long_chain_needs_no_recursion():
    result = rewritten(chain("gc" * 1500, 8), rewrite=True)
    assert result.report.forecast.cpu_ops == 0


def test_dequantized_weights_do_not_become_a_model_output(runtime):
    g = GraphBuilder()
    weights = g.tensor([1, 4])
    g.add("DEQUANTIZE", [g.constant([[1, 2, 3, 4]], "FLOAT16")], [weights], version=3)
    outputs = g.op("SQUEEZE", [weights], [4]), g.op("TANH", [g.input([1, 4])])
    result = rewritten(g.model(*outputs), rewrite=True)

    graph = result.subgraph
    assert graph.producer(graph.outputs[0]).type != "DEQUANTIZE"
    result.verify(runtime)


@pytest.mark.parametrize(("shape", "warns"), [([-1, -1, 4], True), ([-1, 3, 4], False)])
def test_fixing_a_placeholder_size_other_than_the_batch_is_pointed_out(shape, warns):
    graph = GraphBuilder()
    source, sizes, ones = (
        graph.input(shape, name="image"),
        graph.tensor([3], "INT32"),
        graph.tensor(shape),
    )
    graph.add("SHAPE", [source], [sizes], out_type=2)
    graph.add("FILL", [sizes, graph.constant(1.0)], [ones])
    model = model_bytes(graph.model(graph.op("ADD", [source, ones])))

    result = rewritten(model, rewrite=True, static_shapes=True)

    assert "static-shapes" in result.rules
    for remarks in (result.report.warnings, tflite_tac.inspect(model).notes):
        assert any("input 'image' at [1, " in remark for remark in remarks) == warns


@pytest.mark.parametrize(
    "name", [n for n, (rule, _) in CASES.items() if rule == "dilate-convolution"]
)
def test_a_trial_sees_the_ops_that_it_spares(name):
    """The rule looks back through a convolution that needs no mending itself."""
    target = resolve_target("litert", "gpu")
    for rng in seeded(4):
        stock = forecast_model(drawn(name, rng)[0], target)
        (each,) = subgraph_passes(stock, select_rules(target, (), (), allow_lossy=False))
        first = each.run()
        trial = each.run(set(range(len(each.subgraph.ops))) - first.applied.keys())
        assert [op.type for op in trial.subgraph.ops] == [op.type for op in first.subgraph.ops]


def test_a_bug_in_a_rule_is_called_a_bug(declare):
    declare("faulty", lambda op, build: op.inputs[5])
    warnings = tflite_tac.annotate(model_bytes(chain("g", 8)), rule="faulty").report.warnings
    assert any("IndexError" in each and "bug in tflite-tac" in each for each in warnings)
    assert not any("malformed" in each for each in warnings)


def test_a_malformed_op_is_no_bug(declare):
    declare("faulty", lambda op, build: op.inputs[5])
    g = GraphBuilder()
    model = g.model(g.op("TANH", [g.input([1, 8])], [1, 9]))
    assert "bug" not in "".join(rewritten(model, rule="faulty").report.warnings)


def test_a_rule_for_a_hazard_of_one_op_is_tried_first(monkeypatch):
    def by_hand(op, build):
        return RULES["pad-to-concatenation"].propose(op, build)

    monkeypatch.setitem(RULES, "mine", rule("mine", "PAD", mends="pad-rank-3")(by_hand))
    g = GraphBuilder()
    padded = g.op("PAD", [g.input([2, 3, 4]), g.ints([[0, 0], [1, 0], [0, 0]])], [2, 4, 4])
    assert rewritten(g.model(padded), rewrite=True).rules == {"mine"}
