"""`diagnose` on the real accelerator. Only the tests that say so know the list of hazards."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tflite_tac
from tests.cli import tac
from tests.diagnosis.buried import buried, hazards_off
from tests.fixtures.models import saved
from tests.graphs import Case, RandomGraph, one, several
from tests.hardware.litert.hazard_examples import EXAMPLES
from tflite_tac.diagnosis import runner
from tflite_tac.diagnosis.diagnose import diagnose_in
from tflite_tac.graph import Quantization
from tflite_tac.graph.builder import GraphBuilder, signature_of
from tflite_tac.runtime import Runtime, RuntimeFailure
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.verification.calls import Call
from tflite_tac.verification.verify import verify_in

on_gpu = pytest.mark.accelerator
REVERSED_SUM = one("CUMSUM", ["f 3x5", 1], reverse=True)


@pytest.fixture
def diagnose(runtime):
    def run(case, **options):
        with hazards_off():
            return diagnose_in(runtime, model_bytes(case.model), inputs=case.inputs, **options)

    return run


def found(diagnosis):
    return [(each.cause, *(op.op for op in each.ops)) for each in diagnosis.findings]


def squares(g, x):
    mean = g("MEAN", [g("MUL", [x, x]), [2]], "1x4x1", keep_dims=True)
    return g("MUL", [x, g("RSQRT", [g("ADD", [mean, g.constant(1e-5)])])])


def large(g):
    return g.fed(g.rng.normal(0, 400, (1, 4, 16)), "FLOAT32")


def layer_norm(g, x):
    """In the form that the accelerator fuses, and then computes without overflow."""
    return squares(g, g("SUB", [x, g("MEAN", [x, [2]], "1x4x1", keep_dims=True)]))


@on_gpu
def test_a_model_that_is_right_takes_one_run_in_each_precision(diagnose):
    result = diagnose(buried(EXAMPLES["cumsum-options"][1], filler=3).case)
    assert (result.passed, result.findings, result.gpu_runs) == (True, (), 2)
    assert [run.precision for run in result.runs] == ["float32", "float16"]


@on_gpu
def test_a_failure_to_load_and_the_wrong_output_behind_it_are_both_found(diagnose):
    model = buried(one("ABS", ["f 2x0"]), REVERSED_SUM, filler=3)
    first, second = sorted(diagnose(model.case).faults, key=lambda fault: fault.ops[0].index)
    assert [[op.index for op in f.ops] for f in (first, second)] == [[at] for at in model.starts]
    assert first.symptom != "wrong-output"
    assert first.log
    assert (second.symptom, second.precisions) == ("wrong-output", ("float16", "float32"))
    assert first.hazards == second.hazards == ()


@on_gpu
def test_a_fault_that_needs_a_fusion_keeps_the_ops_that_are_fused(diagnose):
    result = diagnose(buried(EXAMPLES["merged-padding"][0], filler=3).case, precision="float32")
    assert found(result) == [("kernel", "PAD", "MAX_POOL_2D")]


@on_gpu
def test_an_overflow_is_one_float16_problem_at_the_op_that_overflows(diagnose):
    result = diagnose(several(lambda g: [squares(g, large(g))]))
    assert found(result) == [("float16", "MUL")]
    assert result.faults[0].followers == (1, 2, 3)
    assert "float16 ends at 65,504" in str(result)


@on_gpu
def test_ops_that_go_wrong_only_when_cut_apart_are_not_blamed(diagnose):
    def build(g):
        return [g("CUMSUM", [layer_norm(g, large(g)), 2], reverse=True)]

    assert found(diagnose(several(build), precision="float16")) == [("kernel", "CUMSUM")]


@on_gpu
def test_an_overflow_that_a_later_op_absorbs_is_not_blamed(diagnose):
    def build(g):
        x = large(g)
        return [g("CUMSUM", [g("TANH", [g("MUL", [x, x])]), 2], reverse=True)]

    assert found(diagnose(several(build), precision="float16")) == [("kernel", "CUMSUM")]


@on_gpu
def test_a_near_tie_is_no_fault_but_a_wrong_winner_is(diagnose):
    def build(g):
        scores = g.fed(1 + g.rng.uniform(0, 1e-4, (16, 8)), "FLOAT32")
        return [g("ARG_MAX", [scores, 1], "16", "i", output_type=2)]

    result = diagnose(several(build))
    assert (found(result), result.passed) == ([("unstable-ranking", "ARG_MAX")], True)
    assert found(diagnose(EXAMPLES["arg-max-channels"][0])) == [("kernel", "ARG_MAX")]


@on_gpu
def test_quantization_noise_is_no_fault_and_hides_none(diagnose):
    def noisy(*last):
        """The CPU quantizes the layer's input, and one large value makes those steps coarse."""
        g = RandomGraph()
        x, weights = g.rng.uniform(-1, 1, (4, 16)), g.rng.integers(-127, 128, (8, 16))
        x[:, 0], weights[:, 0] = 60, 0
        weights = g.constant(weights, "INT8", Quantization((0.01,), (0,)))
        y = g("FULLY_CONNECTED", [g.fed(x, "FLOAT32"), weights], "4x8")
        for op_type in last:
            y = g(op_type, [y, 1], reverse=True)
        return g.case(y)

    result = diagnose(noisy(), precision="float32")
    assert (found(result), result.passed) == ([("quantization-noise",)], True)
    faults = diagnose(noisy("CUMSUM"), precision="float32").faults
    assert [[op.op for op in fault.ops] for fault in faults] == [["CUMSUM"]]


@on_gpu
def test_a_fault_is_followed_into_the_subgraph_that_an_op_calls(diagnose):
    g, branch, other = GraphBuilder(), GraphBuilder("then"), GraphBuilder("else")
    sums = branch.op(
        "CUMSUM", [branch.op("SIN", [branch.input([3, 5])]), branch.ints(1)], reverse=True
    )
    flag, x, y = g.input([1], "BOOL", "flag"), g.input([3, 5], name="x"), g.tensor([3, 5])
    g.add("IF", [flag, g.op("COS", [x])], [y], then_subgraph_index=1, else_subgraph_index=2)
    callees = [branch.subgraph(sums), other.subgraph(other.op("ABS", [other.input([3, 5])]))]
    case = Case("", g.model(y, callees=callees), {"flag": [True]})
    (fault,) = diagnose(case, precision="float32").faults
    assert (fault.subgraph, [op.index for op in fault.ops]) == (1, [1])


@on_gpu
def test_each_signature_is_examined(diagnose):
    good, bad = one("SIN", ["f 3x5"]).model, REVERSED_SUM.model.subgraphs[0]
    both = replace(
        good,
        subgraphs=(*good.subgraphs, bad),
        signatures=(*good.signatures, signature_of(bad, "second", 1)),
    )
    assert [f.subgraph for f in diagnose(Case("", both, None), precision="float32").faults] == [1]


@on_gpu
def test_the_command_names_the_hazard_and_writes_a_model_that_shows_it(tmp_path, runtime):
    path, folder = saved(buried(REVERSED_SUM, filler=3).case.model, tmp_path), tmp_path / "out"
    done = tac("diagnose", path, "-o", folder)
    assert done.status == 1
    assert "Known as cumsum-options" in done.out
    assert "narrowed to 1 op" in done.err
    (entry,) = json.loads((folder / "diagnosis.json").read_text())["findings"]
    small = folder / entry["example"]
    shown = verify_in(runtime, small, gpu=True, inputs=small.with_suffix(".npz"))
    assert (shown.passed, shown.gpu.ops) == (False, 1)
    again = tac("diagnose", path, "-o", folder)
    assert (again.status, "choose another folder" in again.err) == (2, True)


@on_gpu
def test_the_time_limit_keeps_what_was_found_and_is_no_pass(diagnose, monkeypatch):
    steps, clock = [], runner.time.monotonic
    late = type("Late", (), {"monotonic": lambda: clock() + 1e4 * ("narrowed" in "".join(steps))})
    monkeypatch.setattr(runner, "time", late)
    model = buried(REVERSED_SUM, filler=3)
    result = diagnose(model.case, progress=steps.append)
    (fault,) = result.faults
    assert not fault.is_narrowed
    assert model.starts[0] in [op.index for op in fault.ops]
    assert "time limit" in result.problems[0]
    assert not diagnose(one("SIN", ["f 4"]), time_limit=1e-6).passed


@on_gpu
def test_a_model_that_the_cpu_cannot_run_does_not_pass(diagnose):
    g = RandomGraph()
    case = g.case(*g.custom("Unheard", [g("SIN", ["f 2x4"])], [g.tensor([2, 4])], b""))
    result = diagnose(case, precision="float32")
    assert "the CPU can't run it" in result.problems[0]
    assert (found(result), result.passed) == ([("model", "Unheard")], False)


@on_gpu
def test_an_output_that_no_op_writes_is_named(diagnose):
    result = diagnose(several(lambda g: [g.operand("f 2x4")]), precision="float32")
    assert found(result) == [("kernel",)]
    assert "No op writes output 'input_1'" in str(result)


def test_without_a_gpu_it_does_not_pass(monkeypatch):
    monkeypatch.setattr(Runtime, "adapter", lambda _: None)
    result = tflite_tac.diagnose(model_bytes(REVERSED_SUM.model))
    assert not result.passed
    assert "mesa-lavapipe" in str(result)


@pytest.mark.parametrize(
    "options",
    [{"precision": "int8"}, {"time_limit": 0}, {"seed": -1}, {"inputs": {"no": np.zeros(1)}}],
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(tflite_tac.UsageError):
        tflite_tac.diagnose(model_bytes(REVERSED_SUM.model), **options)


@on_gpu
def test_a_wait_that_times_out_is_no_fault_of_the_model_and_no_pass(diagnose, monkeypatch):
    def outputs(call, loaded):
        if loaded in on_the_gpu:
            raise RuntimeFailure("Timed out waiting for future: 1")
        return real_outputs(call, loaded)

    def load_gpu(*arguments, **options):
        on_the_gpu.append(real_load(*arguments, **options))
        return on_the_gpu[-1]

    on_the_gpu, real_outputs, real_load = [], Call.outputs, Runtime.load_gpu
    monkeypatch.setattr(Call, "outputs", outputs)
    monkeypatch.setattr(Runtime, "load_gpu", load_gpu)
    result = diagnose(one("SIN", ["f 4"]), precision="float32")
    assert (result.findings, "too slow" in result.problems[0]) == ((), True)


@on_gpu
def test_a_fault_that_repeats_is_found_each_time_and_its_harmless_like_is_not(diagnose):
    def build(g):
        x = g.operand("f 3x5")
        for reverse in (True, True, False, True):
            x = g("CUMSUM", [g("SIN", [x]), 1], reverse=reverse)
        return [x]

    faults = diagnose(several(build), precision="float32").faults
    assert [[op.index for op in fault.ops] for fault in faults] == [[1], [3], [7]]


@on_gpu
def test_a_near_tie_does_not_excuse_an_output_that_it_does_not_reach(diagnose):
    def build(g):
        scores = g.fed(1 + g.rng.uniform(0, 1e-4, (16, 8)), "FLOAT32")
        return [g("ARG_MAX", [scores, 1], "16", "i", output_type=2), g.operand("f 2x4")]

    result = diagnose(several(build), precision="float16")
    assert (found(result), result.passed) == ([("unstable-ranking", "ARG_MAX"), ("kernel",)], False)


@on_gpu
def test_a_near_tie_in_one_call_does_not_hide_a_fault_in_another(runtime):
    def build(g):
        tied = g("ARG_MAX", [g.input([16, 8], name="tied"), 1], "16", "i", output_type=2)
        return [tied, g("ARG_MAX", [g.input([4, 7], name="low"), 1], "4", "i", output_type=2)]

    tied = 1 + np.arange(8) * np.reshape([1e-5, 1], (2, 1, 1)) * np.ones((16, 1))
    low = np.tile(np.arange(1.0, 8), (2, 4, 1))
    low[1, 0] *= -1
    model, inputs = model_bytes(several(build).model), {"tied": tied, "low": low}
    result = diagnose_in(runtime, model, inputs=inputs, precision="float16")
    assert sorted(found(result)) == [("kernel", "ARG_MAX"), ("unstable-ranking", "ARG_MAX")]


@on_gpu
def test_one_large_value_does_not_make_ties_of_all_the_others(diagnose):
    def build(g):
        x = g.rng.uniform(-1, 1, (5, 6))
        x[0, 0] = -1e4
        return [g("GREATER", [g.fed(x, "FLOAT32"), "cf 5x6"], "5x6", "b")]

    assert found(diagnose(several(build))) == [("kernel", "GREATER")]


@on_gpu
def test_a_signature_that_the_gpu_could_not_be_given_does_not_pass(runtime):
    good, g = one("SIN", ["f 3x5"]).model, GraphBuilder("second")
    resizable = g.subgraph(g.op("COS", [g.input([-1, 5], name="z")]))
    signatures = (*good.signatures, signature_of(resizable, "second", 1))
    both = replace(good, subgraphs=(*good.subgraphs, resizable), signatures=signatures)
    model, options = model_bytes(both), {"inputs": {"z": np.ones((3, 5))}, "precision": "float32"}
    for result in (
        diagnose_in(runtime, model, **options),
        verify_in(runtime, model, gpu=True, **options),
    ):
        assert not result.passed
        assert "could not run signature 'second' on the GPU" in result.problems[0]
