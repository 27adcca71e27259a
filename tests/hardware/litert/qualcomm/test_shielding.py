"""Ops that must stay off the NPU go into CPU calls. test_verdicts shows that the plugin obeys."""

from dataclasses import replace

import numpy as np
import pytest

import tflite_tac
from tests.graphs import several
from tests.hardware.litert.qualcomm.examples import CURABLE, EXAMPLES, SHIELDED, running_total
from tflite_tac.bundles.optimize import short_report
from tflite_tac.graph.facts import is_cpu_call, shielded_subgraphs
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

NPU = {"devices": "NPU,CPU"}
PINNED = {**NPU, "enforce_plan": True, "strategy": "greedy", "pin_type": ["NEG=CPU"]}


def chain(g):
    return [g("TANH", [g("NEG", [g("ABS", ["f 2x4"])])])]


def hidden(result):
    model = read_model(result.to_bytes()).model
    return [[op.type for op in model.subgraphs[i].ops] for i in sorted(shielded_subgraphs(model))]


def outputs(runtime, data, inputs, calls=1):
    with runtime.load_cpu(data) as loaded:
        return [[*loaded.run(inputs).values()] for _ in range(calls)]


def test_a_pinned_op_is_hidden_and_the_plan_is_the_forecast():
    result = tflite_tac.annotate(model_bytes(several(chain).model), **PINNED)
    assert hidden(result) == [["NEG"]]
    report = tflite_tac.inspect(result.to_bytes())
    assert (report.stored_plan, report.forecast.cpu_ops) == ("current", 1)
    assert report.forecast.by_device["NPU"].partitions == 2
    assert (report.enforcement.cpu_calls, report.enforcement.ops_without_xnnpack) == (1, 0)
    assert all(op.device == op.forecast for each in report.subgraphs for op in each.ops)


@pytest.mark.parametrize("build", [chain, running_total])
def test_enforcing_again_nests_no_call(build):
    once = tflite_tac.annotate(model_bytes(several(build).model), **PINNED)
    assert hidden(tflite_tac.annotate(once.to_bytes(), **PINNED)) == hidden(once)


@pytest.mark.parametrize("devices", ["NPU,CPU", "NPU,GPU,CPU"])
@pytest.mark.parametrize("name", ["a spectrum", "a variable", "an op that nothing reads"])
def test_optimize_twice_gives_a_file_with_no_hazard(name, devices):
    once = tflite_tac.optimize(model_bytes(SHIELDED[name].model), devices=devices)
    twice = tflite_tac.optimize(once.to_bytes(), devices=devices)
    assert not any(each.strikes for each in twice.report.hazards)
    assert twice.report.forecast.by_device["NPU"].ops == once.report.forecast.by_device["NPU"].ops


@pytest.mark.parametrize("name", SHIELDED)
def test_the_cpu_gives_the_same_results(runtime, name):
    case, data = SHIELDED[name], model_bytes(SHIELDED[name].model)
    result = tflite_tac.optimize(data, **NPU)
    pairs = zip(
        *(outputs(runtime, d, case.inputs)[0] for d in (data, result.to_bytes())), strict=True
    )
    for expected, found in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_no_complex_tensor_is_passed_to_a_call():
    result = tflite_tac.optimize(model_bytes(SHIELDED["a spectrum"].model), **NPU)
    (call,) = filter(is_cpu_call, read_model(result.to_bytes()).model.subgraphs[0].ops)
    assert {tensor.dtype for tensor in call.tensors} == {"FLOAT32"}
    assert "Loads" in short_report(result.report, "m", [])


def test_state_is_kept_from_call_to_call(runtime):
    case = several(running_total)
    result = tflite_tac.optimize(data := model_bytes(case.model), **NPU)
    assert result.report.forecast.by_device["NPU"].ops >= 2
    expected = outputs(runtime, data, case.inputs, calls=3)
    assert not np.allclose(expected[0], expected[1])
    np.testing.assert_allclose(outputs(runtime, result.to_bytes(), case.inputs, calls=3), expected)


def test_each_result_of_a_hidden_op_is_read():
    result = tflite_tac.optimize(
        model_bytes(CURABLE["unread values"].model), **NPU, skip_rule=["read-both-results"]
    )
    main = read_model(result.to_bytes()).model.subgraphs[0]
    (call,) = filter(is_cpu_call, main.ops)
    assert len(call.outputs) == 2
    assert not any(map(main.is_unread, call.outputs))


def test_an_authors_own_call_is_obeyed_and_kept():
    model = read_model(
        tflite_tac.annotate(model_bytes(several(chain).model), **PINNED).to_bytes()
    ).model
    main, body = model.subgraphs
    own = replace(model, subgraphs=(main, replace(body, name="mine")), metadata=())
    assert tflite_tac.inspect(model_bytes(own), **NPU).forecast.by_device["NPU"].ops == 2
    assert hidden(tflite_tac.optimize(model_bytes(own), **NPU)) == [["NEG"]]


def test_optimize_writes_nothing_that_leaves_the_npu_no_op():
    with pytest.raises(tflite_tac.OptimizationError, match="does not load on the NPU"):
        tflite_tac.optimize(model_bytes(EXAMPLES["npu-constant-bound"][0].model), **NPU)


def test_a_pinned_op_is_kept_off_the_gpu_too(runtime):
    case, options = several(chain), PINNED | {"devices": "NPU,GPU,CPU"}
    once = tflite_tac.annotate(data := model_bytes(case.model), **options)
    for result in (once, tflite_tac.annotate(once.to_bytes(), **options)):
        placed = {op.op: op.forecast for each in result.report.subgraphs for op in each.ops}
        assert [placed[op] for op in ("ABS", "NEG", "TANH")] == ["NPU", "CPU", "NPU"]
        # Once LiteRT has inlined the body, its caller's name is what counts.
        subgraphs = read_model(result.to_bytes()).model.subgraphs
        (caller,) = (each for each in subgraphs if any(map(is_cpu_call, each.ops)))
        assert caller.name.startswith("VALIDATION:")
        pair = (outputs(runtime, each, case.inputs) for each in (data, result.to_bytes()))
        np.testing.assert_allclose(*pair, atol=1e-6)


def test_the_gpu_gets_back_what_was_hidden_from_the_npu():
    once = tflite_tac.annotate(model_bytes(several(chain).model), **PINNED)
    again = tflite_tac.annotate(once.to_bytes(), enforce_plan=True, strategy="greedy")
    assert (hidden(again), again.report.forecast.cpu_ops) == ([], 0)


def test_a_hidden_op_is_no_blocker_and_its_release_is_told():
    once = tflite_tac.annotate(model_bytes(several(chain).model), **PINNED).to_bytes()
    assert not tflite_tac.inspect(once).blockers
    again = tflite_tac.annotate(once, **PINNED | {"pin_type": []})
    assert any("the NPU now gets 1 op" in each for each in again.report.warnings)


def test_a_piece_pays_for_its_partition():
    data = model_bytes(several(chain).model)
    (signature,) = tflite_tac.split(data, **NPU, strategy="greedy").manifest.signatures
    assert signature.pieces[0].estimate == pytest.approx(
        tflite_tac.inspect(data, **NPU).forecast.cost, rel=1e-4
    )
